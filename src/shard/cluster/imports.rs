//! Deliveries that have come from one group's leader on another node, until it is told that they have found room.
//!
//! They count against the leader's room for deliveries meanwhile. So consumers that do not read
//! stop their queues wherever those are, and are closed for it as on a single broker.

use std::sync::Arc;

use crate::base::lease::{Lease, leased};
use crate::base::memory::{Pool, Use, WaitingDeliveries};
use crate::base::settings::Budget;
use crate::base::transit::has_room_to_import;
use crate::message::Batch;

#[derive(Default)]
pub(super) struct Imports {
    count: usize,
    bytes: usize,
    /// Whether the leader is to be told as soon as there is room.
    is_due: bool,
    /// Set while there is none.
    waiting: Option<WaitingDeliveries>,
}

impl Imports {
    /// The shard has so many `outlets`. A large message gets a lease if it can, and then holds up no small one.
    pub(super) fn add(
        &mut self,
        batch: &mut Batch,
        outlets: usize,
        budget: &Budget,
        pool: &Arc<Pool>,
    ) {
        let bytes = batch.frames().len();
        (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
        self.is_due |= self.bytes > budget.delivering_bytes / 4 / outlets;
        if batch.count() == 1
            && bytes >= budget.large_bytes
            && !pool.has_waiting_leases()
            && let Some(lent_max_bytes) = pool.share_bytes(Use::LargeMessages).checked_sub(bytes)
            && let Some(lease) = Lease::at_once(pool, bytes, lent_max_bytes)
        {
            *batch = Batch::leased(leased(batch.frames().clone(), lease), batch.meta);
        }
    }

    /// A few are not worth a packet until then.
    pub(super) fn tick(&mut self) {
        self.is_due = self.count > 0;
    }

    /// How many the leader is to be told of now. Their connections must have been charged for them.
    pub(super) fn take_due(&mut self, pool: &Arc<Pool>) -> Option<usize> {
        if self.is_due && has_room_to_import(pool) {
            return Some(std::mem::take(self).count);
        }
        if self.is_due {
            self.waiting.get_or_insert_with(|| WaitingDeliveries::begin(pool));
        }
        None
    }

    pub(super) fn deadline_ms(&self, pool: &Pool, now_ms: u64) -> Option<u64> {
        self.is_due.then(|| if has_room_to_import(pool) { 0 } else { now_ms + 1 })
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Settings;
    use crate::message::tests::batch_of;

    #[test]
    fn the_leader_hears_of_deliveries_only_once_their_node_has_room() {
        let (settings, mut imports) = (Settings::default(), Imports::default());
        let (pool, budget) = (&Pool::of(&settings), &settings.budget());
        (0..2).for_each(|_| imports.add(&mut batch_of(&["a"]), 6, budget, pool));
        assert_eq!(imports.take_due(pool), None);
        imports.tick();
        let share_bytes = pool.share_bytes(Use::Output);
        pool.lend(Use::Output, 0, share_bytes);
        assert!(imports.take_due(pool).is_none() && pool.has_waiting_deliveries());
        pool.lend(Use::Output, share_bytes, 0);
        assert!(imports.take_due(pool) == Some(2) && !pool.has_waiting_deliveries());
    }
}
