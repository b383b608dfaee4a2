//! What a queue keeps in memory for its messages, beside the messages themselves.

use super::common::Common;
use super::machine::Machine;
use crate::base::limits::KIB;
use crate::base::memory::Use;
use crate::store::{Store, room};

/// A queue whose waiting messages take less than this is never held back for what others take.
const HELD_BACK_MIN_BYTES: usize = 64 * KIB;

/// The parts that are measured now and then. Lanes, retries and the store's ids are charged as they
/// are made, as they can grow much faster.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// The numbers of its messages in each state.
    pub ranges_bytes: usize,
    /// The messages that are on their way to other queues.
    pub outgoing_bytes: usize,
    /// The ids of the messages whose senders an exchange has yet to confirm.
    pub ids_bytes: usize,
}

/// Frees what the queue no longer needs, and measures the rest.
///
/// Messages that wait for a retry or for another queue can neither be refused nor spill. So if they
/// exhaust the memory, the queue lets no further ones begin to wait.
pub(super) fn shrink(
    machine: &mut Machine,
    common: &mut Common,
    store: &mut Store,
    now_ms: u64,
) -> Footprint {
    let (mut footprint, retries_bytes) = match machine {
        Machine::Work(work) => {
            let outgoing_bytes = work.dead_letters_mut().shrink();
            (Footprint { outgoing_bytes, ..Footprint::default() }, work.retries_bytes())
        }
        Machine::Stream(_) => Default::default(),
        Machine::Delay(buffer) => (buffer.shrink(), 0),
    };
    footprint.ranges_bytes = common.lanes.iter_mut().map(|lane| lane.shrink(store)).sum();
    common.is_held_back = footprint.outgoing_bytes + retries_bytes > HELD_BACK_MIN_BYTES
        && room::is_exhausted(store.account(), Use::Retries);
    if common.is_held_back {
        let what = "holds messages back while others wait for a retry or for another queue";
        store.warn_of_shortage(common.def.resource(), what, now_ms);
    }
    footprint
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Outcome;
    use crate::queue::rig::{Rig, dead_lettering};

    #[test]
    fn a_queue_whose_dead_letters_exhaust_the_memory_delivers_again_once_they_have_left() {
        let rig = &mut Rig::new(|def| def.settings.dead_lettering = dead_lettering());
        rig.publish(&["a"; 1000].join(" "));
        rig.consume(1, 0);
        // In this order, no two dead letters share a row.
        rig.settle_singly((0..1000).rev().map(|seq| (seq, Outcome::Reject)));
        rig.take_commands();
        let _taken = rig.take_room(Use::Retries);
        rig.upkeep();
        rig.publish("b");
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "");
        rig.take_forwards();
        rig.upkeep();
        rig.advance_to(0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "b");
    }
}
