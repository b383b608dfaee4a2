//! Deliveries that have come from one group's leader, until it is told that they have found room.
//!
//! They count against the leader's room for deliveries meanwhile. So consumers that do not read
//! stop their queues wherever those are, and are closed for it as on a single broker. Large messages
//! are counted apart, so that they hold up no small ones.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use crate::base::lease::{Lease, keeping};
use crate::base::memory::{Pool, WaitingDeliveries};
use crate::base::transit::has_room_to_import;
use crate::command::cluster::Imported;
use crate::message::Batch;

#[derive(Default)]
pub(super) struct Imports {
    small_count: usize,
    small_bytes: usize,
    /// Whether the leader is to be told of those as soon as there is room.
    is_due: bool,
    /// Set while there is none.
    waiting: Option<WaitingDeliveries>,
    large: VecDeque<Large>,
    /// [`Pool::lease_changes`] when the first of those was polled, unless one has come since.
    polled_at: Option<u64>,
}

/// A large message is delivered at once, and waits in line for its lease meanwhile.
#[derive(Default)]
struct Large {
    /// None if it came with one.
    lease: Option<Lease>,
    /// Where its buffer keeps the lease once that is granted.
    keeper: Weak<OnceLock<Lease>>,
}

impl Large {
    fn needs_room(&self) -> bool {
        self.keeper.strong_count() > 0
    }

    /// Returns whether it has room now, or needs none any more.
    fn poll(&mut self) -> bool {
        if let Some(keeper) = self.keeper.upgrade()
            && let Some(lease) = self.lease.take_if(|it| it.poll())
        {
            keeper.get_or_init(|| lease);
        }
        self.lease.is_none() || !self.needs_room()
    }
}

impl Imports {
    /// The leader is told at once if these come to more than `untold_max_bytes`.
    pub(super) fn add_small(&mut self, batch: &Batch, untold_max_bytes: usize) {
        self.small_count += 1;
        self.small_bytes += batch.frames().len();
        self.is_due |= self.small_bytes > untold_max_bytes;
    }

    pub(super) fn add_large(&mut self, batch: &mut Batch, pool: &Arc<Pool>) {
        if batch.is_leased() {
            return self.large.push_back(Large::default());
        }
        let (lease, keeper) = (Lease::request(pool, batch.frames().len()), Arc::default());
        self.large.push_back(Large { lease: Some(lease), keeper: Arc::downgrade(&keeper) });
        self.polled_at = None;
        *batch = Batch::leased(keeping(batch.frames().clone(), keeper), batch.meta);
    }

    /// A few small ones are not worth a packet until then.
    pub(super) fn tick(&mut self) {
        self.is_due = self.small_count > 0;
    }

    /// What the leader is to be told now. The connections must have been charged for their deliveries.
    pub(super) fn take_due(&mut self, pool: &Arc<Pool>) -> Option<Imported> {
        let mut imported = Imported::default();
        self.polled_at = (!self.large.is_empty()).then(|| pool.lease_changes());
        while self.large.pop_front_if(Large::poll).is_some() {
            imported.large_count += 1;
        }
        if self.is_due && has_room_to_import(pool) {
            imported.small_count = std::mem::take(&mut self.small_count);
            (self.small_bytes, self.is_due, self.waiting) = Default::default();
        } else if self.is_due {
            self.waiting.get_or_insert_with(|| WaitingDeliveries::begin(pool));
        }
        Some(imported).filter(|it| it.small_count + it.large_count > 0)
    }

    pub(super) fn deadline_ms(&self, pool: &Pool, now_ms: u64) -> Option<u64> {
        let may_go = |it: &Large| !it.needs_room() || self.polled_at != Some(pool.lease_changes());
        let has_news =
            self.is_due && has_room_to_import(pool) || self.large.front().is_some_and(may_go);
        if has_news {
            Some(0)
        } else {
            (self.is_due || !self.large.is_empty()).then_some(now_ms + 1)
        }
    }

    pub(super) fn len(&self) -> usize {
        self.small_count + self.large.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;
    use crate::base::memory::Use;
    use crate::message::tests::batch_of;

    #[test]
    fn the_leader_hears_of_deliveries_only_once_their_node_has_room() {
        let (pool, mut imports) = (&Pool::new(100 * MIB), Imports::default());
        (0..2).for_each(|_| imports.add_small(&batch_of(&["a"]), MIB));
        assert!(imports.take_due(pool).is_none());
        imports.tick();
        let share_bytes = pool.share_bytes(Use::Output);
        pool.lend(Use::Output, 0, share_bytes);
        assert!(imports.take_due(pool).is_none() && pool.has_waiting_deliveries());
        pool.lend(Use::Output, share_bytes, 0);
        assert_eq!(imports.take_due(pool).map(|it| it.small_count), Some(2));
        assert!(!pool.has_waiting_deliveries());
    }

    #[test]
    fn a_large_message_without_a_lease_holds_up_no_small_one() {
        let (pool, mut imports) = (&Pool::new(100 * MIB), Imports::default());
        let lease = || Lease::at_once(pool, usize::MAX, pool.share_bytes(Use::LargeMessages));
        let (others, mut large) = (Vec::from_iter(std::iter::from_fn(lease)), batch_of(&["a"]));
        imports.add_large(&mut large, pool);
        imports.add_small(&batch_of(&["a"]), 0);
        let mut take_due = || imports.take_due(pool).map(|it| (it.small_count, it.large_count));
        assert!(take_due() == Some((1, 0)) && pool.has_waiting_leases());
        drop(others);
        assert_eq!(take_due(), Some((0, 1)));
        assert_eq!(pool.lent_bytes(Use::LargeMessages), large.frames().len());
        drop(large);
        assert_eq!(pool.lent_bytes(Use::LargeMessages), 0);
    }
}
