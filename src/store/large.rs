//! The store's part in sharing out the room for large messages.
//!
//! A read of one waits for a lease, and so does the copy that forwarding makes. In return the store
//! lets go of the large messages that it has whenever anybody waits.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::Store;
use super::cache::Backing;
use super::load::LoadRequest;
use super::log::Span;
use super::record::LogKey;
use crate::base::ids::QueueId;
use crate::base::lease::Lease;
use crate::base::limits::{HEADROOM_WARNING_MS, SHORTAGE_WAIT_MS};
use crate::base::memory::{Pool, Shortage, Use};
use crate::message::Batch;

/// How often a queue that has no room for a copy tries again, and how often a store that has large
/// messages looks whether another shard needs their room.
const RETRY_MS: u64 = 10;

/// There is no room now. [`Store::take_woken`] will name the queue.
pub struct NoRoom;

/// The right to go beyond the share for large messages, which passing uses must first make room for.
///
/// The shares leave room for that. If the kernel finds none all the same, the overdraft waits, and keeps
/// caches and windows small, until anything has been freed.
#[derive(Default)]
struct Overdraft {
    /// With the times at which room was first and last found lacking.
    shortage: Option<(Shortage, Range<u64>)>,
}

impl Overdraft {
    fn is_allowed(&mut self, pool: &Arc<Pool>, bytes: usize, now_ms: u64) -> bool {
        let share_bytes = pool.share_bytes(Use::LargeMessages);
        if pool.lent_bytes(Use::LargeMessages) > share_bytes {
            return false;
        }
        let (bytes, headroom_bytes) = (bytes.min(share_bytes), pool.headroom_bytes());
        let is_free = pool.free_bytes() >= bytes;
        // Passing uses may yet grow.
        if is_free && headroom_bytes / 2 >= share_bytes.min(2 * bytes) {
            return true;
        }
        let (_, times_ms) =
            self.shortage.get_or_insert_with(|| (Shortage::begin(pool), now_ms..now_ms));
        let waited_ms =
            std::mem::replace(&mut times_ms.end, now_ms) - times_ms.start..now_ms - times_ms.start;
        if waited_ms.contains(&HEADROOM_WARNING_MS) && headroom_bytes < bytes {
            tracing::warn!(
                "a message of {bytes} bytes waits for memory to be read or sent on: close idle \
                 connections, delete queues, or raise --memory-limit"
            );
        }
        if waited_ms.end < SHORTAGE_WAIT_MS {
            is_free && headroom_bytes >= bytes + share_bytes / 8
        } else {
            headroom_bytes >= bytes
        }
    }

    fn expire(&mut self, now_ms: u64) {
        self.shortage.take_if(|(_, times_ms)| now_ms > times_ms.end + SHORTAGE_WAIT_MS);
    }
}

#[derive(Default)]
pub(super) struct LargeMessages {
    /// The logs that may have some in memory.
    holders: BTreeSet<LogKey>,
    waiting_loads: Vec<(LoadRequest, Lease)>,
    running_loads: Vec<LogKey>,
    awaiting_copy: BTreeSet<QueueId>,
    overdraft: Overdraft,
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
    /// queue would hold the original meanwhile, and so might all the others in that line.
    #[inline]
    pub fn room_to_copy(
        &mut self,
        key: LogKey,
        batch: &Batch,
        now_ms: u64,
    ) -> Result<Option<Lease>, NoRoom> {
        let bytes = batch.frames().len();
        if batch.count() > 1 || bytes < self.budget.large_bytes {
            return Ok(None);
        }
        let pool = self.account.pool();
        let share_bytes = pool.share_bytes(Use::LargeMessages);
        let lease = Lease::at_once(pool, bytes, share_bytes.saturating_sub(bytes)).or_else(|| {
            let is_allowed = self.large.overdraft.is_allowed(pool, bytes, now_ms);
            is_allowed.then(|| Lease::at_once(pool, bytes, share_bytes)).flatten()
        });
        self.large.awaiting_copy.extend(lease.is_none().then_some(key.queue));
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
        self.large.overdraft.expire(now_ms);
        if self.large_deadline_ms().is_none() {
            return;
        }
        let is_due = now_ms >= self.large.next_retry_ms;
        if is_due {
            self.large.next_retry_ms = now_ms + RETRY_MS;
            self.woken.extend(std::mem::take(&mut self.large.awaiting_copy));
        }
        self.start_large_loads(is_due, now_ms);
        self.release_large_messages();
    }

    fn start_large_loads(&mut self, is_due: bool, now_ms: u64) {
        let is_out_of_room = self.is_out_of_room();
        let Self { large, account, .. } = self;
        let changes = Some(account.pool().lease_changes());
        if std::mem::replace(&mut large.polled_changes, changes) == changes && !is_due {
            return;
        }
        let granted = large.waiting_loads.extract_if(.., |(load, lease)| {
            // What has the room then cannot leave memory before this load has ended.
            let is_stuck = || {
                is_out_of_room
                    || account.pool().has_hoards()
                    || large.holders.iter().any(is_other_lane(load.key))
            };
            lease.poll()
                || is_stuck()
                    && large.overdraft.is_allowed(account.pool(), lease.bytes(), now_ms)
                    && lease.overdraw()
        });
        for (load, lease) in Vec::from_iter(granted) {
            self.large.running_loads.push(load.key);
            self.start_load(load, Some(lease.into()));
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
    use crate::base::lease::leased;
    use crate::base::limits::MIB;

    #[test]
    fn overdraft_waits_for_as_long_as_it_would_pass_the_limit_and_no_longer() {
        let (pool, mut overdraft) = (Pool::new(64 * MIB), Overdraft::default());
        let mut is_ever_allowed = |from_ms: u64| {
            (from_ms..from_ms + 60_000).step_by(10).any(|ms| overdraft.is_allowed(&pool, MIB, ms))
        };
        let lease = Lease::at_once(&pool, 4 * MIB, 0).unwrap();
        pool.set_headroom(5 * MIB - 1);
        assert!(!is_ever_allowed(0) && pool.is_short());
        let _filled = leased(vec![0; 4 * MIB], lease);
        assert_eq!(pool.headroom_bytes(), MIB - 1, "the kernel's figure is from before that");
        pool.set_headroom(MIB - 1);
        assert!(!is_ever_allowed(60_000));
        pool.set_headroom(MIB);
        assert!(is_ever_allowed(120_000));
    }
}
