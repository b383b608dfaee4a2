//! The store's part in sharing out the room for large messages.
//!
//! A read of one waits for a lease, and so does the copy that forwarding makes. In return the store
//! lets go of the large messages that it has whenever anybody waits.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Store;
use super::cache::Backing;
use super::load::LoadRequest;
use super::log::Span;
use super::record::LogKey;
use crate::base::ids::QueueId;
use crate::base::lease::Lease;
use crate::base::memory::{Pool, Use};
use crate::message::Batch;

/// How often a queue that has no room for a copy tries again, and how often a store that has large
/// messages looks whether another shard needs their room.
const RETRY_MS: u64 = 10;

/// There is no room now. [`Store::take_woken`] will name the queue.
pub struct NoRoom;

#[derive(Default)]
pub(super) struct LargeMessages {
    /// The logs that may have some in memory.
    holders: BTreeSet<LogKey>,
    waiting_loads: Vec<(LoadRequest, Lease)>,
    running_loads: Vec<LogKey>,
    awaiting_copy: BTreeSet<QueueId>,
    /// [`Pool::lease_changes`] when the waiting loads were last polled. They are polled anyway at
    /// `next_retry_ms`.
    polled_changes: Option<u64>,
    next_retry_ms: u64,
}

/// The order of a queue's messages can depend on the heads of two lanes, so it needs both at once.
fn is_other_lane(key: LogKey) -> impl Fn(&LogKey) -> bool {
    move |other| other.queue == key.queue && *other != key
}

impl LargeMessages {
    pub(super) fn note_held(&mut self, key: LogKey) {
        self.holders.insert(key);
    }

    pub(super) fn await_room(&mut self, load: LoadRequest, pool: &Arc<Pool>) {
        let lease = Lease::request(pool, load.extent.total_bytes());
        self.waiting_loads.push((load, lease));
        self.polled_changes = None;
    }

    pub(super) fn note_load_ended(&mut self, key: LogKey) {
        self.holders.insert(key);
        let index = self.running_loads.iter().position(|it| *it == key);
        self.running_loads.swap_remove(index.expect("it has been given room"));
    }
}

impl Store {
    /// The span of the live message `seq`, if that is a large one. This needs no read.
    #[inline]
    pub fn large_span(&self, key: LogKey, seq: u64) -> Option<Span> {
        let is_large = |it: &Span| it.stored_bytes >= self.budget.large_bytes as u64;
        self.span_from(key, seq).filter(|it| it.seqs == (seq..seq + 1) && is_large(it))
    }

    /// A lease for a copy of the batch, if it is a large message. It does not wait in line, as the
    /// queue would hold the original meanwhile, and so might all the others in that line. If the
    /// share is spent it takes the overdraft, so it waits only for another that has that.
    #[inline]
    pub fn room_to_copy(
        &mut self,
        key: LogKey,
        seq: u64,
        batch: &Batch,
    ) -> Result<Option<Lease>, NoRoom> {
        let bytes = batch.frames().len();
        if batch.count() > 1 || bytes < self.budget.large_bytes {
            return Ok(None);
        }
        let pool = self.account.pool();
        let lease = Lease::at_once(pool, bytes, pool.share_bytes(Use::LargeMessages));
        if lease.is_none() {
            self.large.awaiting_copy.insert(key.queue);
            self.logs.get_mut(&key).expect("a lane's log is open").uncopied = Some(seq);
        }
        lease.map(Some).ok_or(NoRoom)
    }

    /// Whether the live message `seq` must stay in memory, as it is in no segment and the disk has no room.
    pub fn is_stranded(&self, key: LogKey, seq: u64) -> bool {
        let is_unsaved =
            || self.log(key).cache.overlapping(seq..seq + 1).any(|it| it.backing != Backing::Saved);
        self.is_out_of_room() && is_unsaved()
    }

    /// Whether a lease has gone beyond the share. No other can until that ends.
    pub fn is_overdrawn(&self) -> bool {
        let pool = self.account.pool();
        pool.lent_bytes(Use::LargeMessages) > pool.share_bytes(Use::LargeMessages)
    }

    /// Starts the loads that have their room, and gives up room that others need.
    pub(super) fn poll_large_messages(&mut self, now_ms: u64) {
        if self.large_deadline_ms().is_none() {
            return;
        }
        let is_due = now_ms >= self.large.next_retry_ms;
        self.start_large_loads(is_due);
        self.release_large_messages();
        // This comes last, as a queue that has been woken keeps its messages.
        if is_due {
            self.large.next_retry_ms = now_ms + RETRY_MS;
            self.woken.extend(std::mem::take(&mut self.large.awaiting_copy));
        }
    }

    fn start_large_loads(&mut self, is_due: bool) {
        let is_out_of_room = self.is_out_of_room();
        let Self { large, account, logs, .. } = self;
        let changes = Some(account.pool().lease_changes());
        if std::mem::replace(&mut large.polled_changes, changes) == changes && !is_due {
            return;
        }
        let granted = large.waiting_loads.extract_if(.., |(load, lease)| {
            // A read for a copy would take the very overdraft that the copy needs, and keep
            // transactions from the room with which they can finish.
            let is_for_copy = || {
                let uncopied = logs.get(&load.key).and_then(|log| log.uncopied);
                uncopied.is_some_and(|seq| load.extent.seqs.contains(&seq))
            };
            // What has the room then cannot leave memory before this load has ended.
            let is_stuck = || {
                is_out_of_room
                    || account.pool().has_hoards() && !is_for_copy()
                    || large.holders.iter().any(is_other_lane(load.key))
            };
            lease.poll() || is_stuck() && lease.overdraw()
        });
        for (load, lease) in Vec::from_iter(granted) {
            self.large.running_loads.push(load.key);
            self.start_load(load, Some(lease.into()));
        }
    }

    /// Starts a read of the log that waits for a lease, without one. It then counts as any other.
    pub(super) fn read_without_lease(&mut self, key: LogKey) {
        let waiting = &mut self.large.waiting_loads;
        if let Some(index) = waiting.iter().position(|(load, _)| load.key == key) {
            let (load, _) = waiting.remove(index);
            self.start_load(load, None);
        }
    }

    /// Large messages spill once half of their room is taken, so that a publisher seldom waits.
    /// Those that were read are dropped only when somebody does.
    fn release_large_messages(&mut self) {
        if !self.is_large_room_scarce() {
            return;
        }
        let is_overdrawn = self.is_overdrawn();
        let is_needed = is_overdrawn || self.account.pool().has_waiting_leases();
        let LargeMessages { holders, running_loads, waiting_loads, awaiting_copy, .. } =
            &mut self.large;
        holders.retain(|&key| {
            let Some(log) = self.logs.get_mut(&key) else { return false };
            // A queue keeps one message while it waits for room for a second only if it can overdraw.
            // Otherwise two queues could wait for each other.
            let awaits_more = || {
                awaiting_copy.contains(&key.queue)
                    || waiting_loads.iter().map(|it| &it.0.key).any(is_other_lane(key))
            };
            let is_in_use = || {
                self.woken.contains(&key.queue)
                    || running_loads.iter().any(is_other_lane(key))
                    || !is_overdrawn && awaits_more()
            };
            if is_needed && !is_in_use() {
                log.evict_saved();
            }
            if log.spill_below != Some(log.state.next_seq) {
                self.spills.request(key, log);
            }
            log.cache.overlapping(0..u64::MAX).any(|chunk| chunk.batch.is_leased())
        });
    }

    fn is_large_room_scarce(&self) -> bool {
        let (pool, usage) = (self.account.pool(), Use::LargeMessages);
        !self.large.holders.is_empty()
            && (pool.has_waiting_leases() || pool.lent_bytes(usage) > pool.share_bytes(usage) / 2)
    }

    /// Forgets the logs that have come to hold too little for a large message.
    pub(super) fn prune_large_holders(&mut self) {
        let holds_enough = |key: &LogKey| {
            self.logs.get(key).is_some_and(|log| log.cached_bytes() >= self.budget.large_bytes)
        };
        self.large.holders.retain(holds_enough);
    }

    pub(super) fn large_deadline_ms(&self) -> Option<u64> {
        let LargeMessages { waiting_loads, awaiting_copy, next_retry_ms, .. } = &self.large;
        if !waiting_loads.is_empty()
            && self.large.polled_changes != Some(self.account.pool().lease_changes())
        {
            return Some(0);
        }
        (!waiting_loads.is_empty() || !awaiting_copy.is_empty() || self.is_large_room_scarce())
            .then_some(*next_retry_ms)
    }

    /// Whether a read waits for room, which a lease that ends on any thread may bring.
    pub fn awaits_large_room(&self) -> bool {
        !self.large.waiting_loads.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::lease::Hoard;
    use crate::store::testing::*;

    #[test]
    fn a_copy_has_room_however_full_all_else_is_and_the_next_waits_only_for_that_one() {
        let mut test = TestStore::new();
        test.store.budget.large_bytes = 1;
        let pool = test.store.account.pool().clone();
        let shares = Use::all().map(|usage| (usage, pool.share_bytes(usage)));
        let others = shares.into_iter().filter(|it| it.0 != Use::LargeMessages);
        others.for_each(|(usage, bytes)| pool.lend(usage, 0, 2 * bytes));
        let _original = Lease::at_once(&pool, pool.lease_max_bytes(), 0).unwrap();
        let batch = batch(1);
        let copy = test.store.room_to_copy(LOG, 0, &batch).ok().flatten();
        assert!(copy.is_some() && test.store.room_to_copy(LOG, 0, &batch).is_err());
        drop(copy);
        assert!(test.store.room_to_copy(LOG, 0, &batch).is_ok());
    }

    #[test]
    fn an_original_that_has_the_overdraft_gives_it_up_and_then_waits_in_line() {
        let mut test = TestStore::new();
        (test.store.budget.large_bytes, test.store.budget.queue_bytes) = (1000, 0);
        test.append(1);
        test.idle();
        test.store.logs.get_mut(&LOG).unwrap().evict_saved();
        let pool = test.store.account.pool().clone();
        let hoard = (Hoard::new(&pool), Lease::at_once(&pool, pool.lease_max_bytes(), 0));
        // Whether it has the copy after some tries, and how many of them ended with the overdraft taken.
        let mut forward = || {
            let (mut is_copied, mut overdrawn) = (false, 0);
            for _ in 0..10 {
                is_copied |= test.store.take_to_forward(LOG, 0..1, usize::MAX).is_some()
                    && test.store.room_to_copy(LOG, 0, &batch(1)).is_ok();
                test.poll().into_iter().for_each(|job| test.complete(job));
                overdrawn += usize::from(test.store.is_overdrawn());
                test.store.woken.clear();
            }
            (is_copied, overdrawn)
        };
        let tried = forward();
        assert!(matches!(tried, (false, 1..=2)), "{tried:?}");
        drop(hoard);
        assert_eq!(forward(), (true, 0));
    }
}
