//! Whether the memory account has room for more of what queues know of their messages.
//!
//! That has three uses. Each may always take its own share, and borrows what the other two leave.
//!
//! | Room | What happens |
//! |---|---|
//! | *Short*: a use has no more | New lanes and ids are refused, and retry times are rounded further |
//! | *Exhausted*: what cannot be refused has taken as much again | Large backlogs block publishers, and queues in which much waits hold new messages back |

use std::fmt::Display;

use super::Store;
use super::extent::Extent;
use super::log::Log;
use super::record::LogKey;
use crate::base::limits::KIB;
use crate::base::memory::{Account, Charge, Use};

pub const USES: [Use; 3] = [Use::Indexes, Use::Retries, Use::Deduplication];
/// A shard may always take this much for each use, so that one that has little is not refused for
/// what the others have. It is a part of [`crate::base::limits::CORE_BYTES`].
pub const FREE_BYTES: usize = 512 * KIB;
/// What a lane takes beside its log: itself, its TTLs, its delivery mark, and its places in the store's maps.
pub const LANE_BYTES: usize = 448;
const LOG_BYTES: usize = size_of::<Log>() + LANE_BYTES;
/// With its part of a B-tree, or with a span that it shares.
const EXTENT_BYTES: usize = size_of::<Extent>() * 7 / 4;
/// How often a shard may log that it is short of room.
const WARNING_INTERVAL_MS: u64 = 60_000;

/// What the three uses have taken together, and their shares.
fn totals(account: &Account) -> (usize, usize) {
    let (pool, sum) = (account.pool(), |bytes: [usize; 3]| bytes.iter().sum());
    (sum(USES.map(|it| pool.lent_bytes(it))), sum(USES.map(|it| pool.share_bytes(it))))
}

pub fn has_room(account: &Account, usage: Use, bytes: usize) -> bool {
    let can_borrow = || {
        let (lent_bytes, share_bytes) = totals(account);
        lent_bytes + bytes <= share_bytes / 4 * 3
    };
    account.used_bytes(usage) + bytes <= FREE_BYTES
        || account.has_room(usage, bytes)
        || can_borrow()
}

pub fn is_exhausted(account: &Account, usage: Use) -> bool {
    !has_room(account, usage, 0) && {
        let (lent_bytes, share_bytes) = totals(account);
        lent_bytes > 2 * share_bytes
    }
}

pub(super) struct Room {
    /// For the logs and their extents.
    charge: Charge,
    /// Set while publishers wait: how many extents there were when that began.
    blocking_extents: Option<usize>,
    next_warning_ms: u64,
}

impl Room {
    pub(super) fn new(account: &Account) -> Self {
        Self { charge: account.charge(Use::Indexes), blocking_extents: None, next_warning_ms: 0 }
    }
}

impl Store {
    pub(super) fn charge_indexes(&mut self) {
        let extents_bytes = self.segments.extent_count() * EXTENT_BYTES;
        self.room.charge.set(self.logs.len() * LOG_BYTES + extents_bytes);
    }

    /// Opens a log that holds nothing, for messages that are numbered from `first_seq`.
    pub fn open_from(&mut self, key: LogKey, first_seq: u64) -> &Log {
        if !self.logs.contains_key(&key) {
            self.open(key, key.lane.is_durable());
            self.logs.entry(key).or_default().state.next_seq = first_seq;
            self.charge_indexes();
        }
        self.open(key, key.lane.is_durable())
    }

    pub fn has_room_for_log(&self) -> bool {
        has_room(&self.account, Use::Indexes, LOG_BYTES)
    }

    /// Whether an empty durable log may be deleted although its queue stays. Checkpoints then no
    /// longer say that it is empty, so no journal of an earlier epoch must say otherwise.
    pub fn may_delete_durable_logs(&self) -> bool {
        self.old_journals.is_empty()
    }

    /// Decides whether the backlog may grow. Once it may not, an eighth must go.
    pub(super) fn check_index(&mut self) {
        let extents = self.segments.extent_count();
        let share_bytes = self.account.pool().share_bytes(Use::Indexes);
        let is_large = extents * EXTENT_BYTES
            > FREE_BYTES.max(share_bytes / usize::from(self.journal.shards()));
        self.room.blocking_extents.take_if(|before| extents < *before / 8 * 7);
        if self.room.blocking_extents.is_none()
            && is_large
            && is_exhausted(&self.account, Use::Indexes)
        {
            tracing::warn!(
                "the index of the stored messages fills its part of the memory limit, which counts \
                 as a full disk: consume messages, or raise --memory-limit"
            );
            self.room.blocking_extents = Some(extents);
        }
    }

    /// Whether publishers must wait, as there is no memory to index more messages.
    pub fn is_index_full(&self) -> bool {
        self.room.blocking_extents.is_some()
    }

    /// Logs what a queue does for want of memory, unless the shard has lately logged such a thing.
    pub fn warn_of_shortage(&mut self, queue: impl Display, what: &str, now_ms: u64) {
        if now_ms >= self.room.next_warning_ms {
            self.room.next_warning_ms = now_ms + WARNING_INTERVAL_MS;
            tracing::warn!(
                "{:?} {what}, for want of memory: raise --memory-limit",
                queue.to_string()
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::*;

    #[test]
    fn a_backlog_whose_index_exhausts_the_memory_blocks_publishers_until_an_eighth_has_gone() {
        const COUNT: usize = FREE_BYTES / EXTENT_BYTES + 100;
        let mut test = TestStore::new();
        test.store.account = Account::new(crate::base::memory::Pool::new(0));
        test.store.room = Room::new(&test.store.account);
        test.store.budget.extent_bytes = 1;
        test.store.budget.queue_bytes = 0;
        test.append(COUNT);
        test.checkpoint();
        test.idle();
        assert!(test.store.is_index_full());
        test.settle(0..COUNT as u64 / 10);
        test.idle();
        assert!(test.store.is_index_full());
        test.settle(COUNT as u64 / 10..COUNT as u64 / 7);
        test.idle();
        assert!(!test.store.is_index_full());
    }
}
