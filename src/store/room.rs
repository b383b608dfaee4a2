//! Whether the memory account has room for more of what queues know of their messages.
//!
//! That has three uses. Each may always take its own share, and borrows what the other two leave.
//!
//! | Room | What happens |
//! |---|---|
//! | *Short*: a use has no more | New lanes and ids are refused, and retry times are rounded further |
//! | *Exhausted*: what cannot be refused has taken as much again | Large backlogs block publishers, and queues in which much waits hold new messages back |

use std::collections::BTreeMap;
use std::fmt::Display;

use super::Store;
use super::extent::{Extent, SharedSpan};
use super::log::Log;
use super::record::{LogKey, Record};
use crate::base::limits::{KIB, MIB};
use crate::base::memory::{Account, Charge, Use};
use crate::base::settings::Settings;

pub const USES: [Use; 3] = [Use::Indexes, Use::Retries, Use::Deduplication];
/// A shard may always take this much for each use, so that one that has little is not refused for
/// what the others have. It is a part of [`crate::base::limits::CORE_BYTES`].
pub const FREE_BYTES: usize = 512 * KIB;
/// What a lane takes beside its log: itself, its TTLs, its delivery mark, and its places in the store's maps.
pub const LANE_BYTES: usize = 448;
const LOG_BYTES: usize = size_of::<Log>() + LANE_BYTES;
/// With its part of a B-tree.
const EXTENT_BYTES: usize = size_of::<Extent>() * 7 / 4;
/// How often a shard may log that it is short of room.
const WARNING_INTERVAL_MS: u64 = 60_000;

fn index_bytes(extents: usize, spans: usize) -> usize {
    extents * EXTENT_BYTES + spans * size_of::<SharedSpan>()
}

/// Keeps a replay from gathering an index that the memory limit has no room for.
pub(super) struct ReplayedIndex {
    share_bytes: usize,
    room_bytes: usize,
    logs: BTreeMap<LogKey, usize>,
    bytes: usize,
    /// Whether the records are from a broker that had no more room than this one, and so must fit.
    has_fitted: bool,
    /// The largest that the index has been, once it has not fitted.
    excessive_bytes: Option<usize>,
}

/// How large the index gets before it blocks publishers.
fn index_room_bytes(settings: &Settings) -> usize {
    let share_bytes: usize = USES.iter().map(|&it| settings.shares().bytes(it)).sum();
    2 * share_bytes + usize::from(settings.shards) * FREE_BYTES
}

impl ReplayedIndex {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            share_bytes: settings.shares().bytes(Use::Indexes),
            room_bytes: index_room_bytes(settings),
            logs: BTreeMap::new(),
            bytes: 0,
            has_fitted: false,
            excessive_bytes: None,
        }
    }

    /// Counts the record's extents, and takes them out of it once there are too many.
    pub(super) fn admit(&mut self, record: &mut Record) {
        match record {
            Record::IndexShare { bytes } => self.has_fitted = *bytes <= self.share_bytes as u64,
            Record::State { log, extents, .. } => {
                let spans = extents.iter().map(|extent| extent.shared.len()).sum();
                let bytes = index_bytes(extents.len(), spans);
                self.bytes = self.bytes + bytes - self.logs.insert(*log, bytes).unwrap_or(0);
                if self.excessive_bytes.is_some()
                    || self.bytes > self.room_bytes && !self.has_fitted
                {
                    self.excessive_bytes = self.excessive_bytes.max(Some(self.bytes));
                    *extents = Vec::new();
                }
            }
            _ => {}
        }
    }

    /// The memory limit that would do, in MiB, unless that of `settings` has.
    pub(super) fn needed_limit_mib(&self, settings: &Settings) -> Option<usize> {
        let bytes = self.excessive_bytes?;
        (settings.memory_limit_bytes / MIB + 1..).find(|mib| {
            index_room_bytes(&Settings { memory_limit_bytes: mib * MIB, ..settings.clone() })
                >= bytes
        })
    }
}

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
    /// Set while publishers wait: how large the index was when that began.
    blocking_bytes: Option<usize>,
    next_warning_ms: u64,
}

impl Room {
    pub(super) fn new(account: &Account) -> Self {
        Self { charge: account.charge(Use::Indexes), blocking_bytes: None, next_warning_ms: 0 }
    }
}

impl Store {
    /// What the extents take in memory.
    pub(super) fn index_bytes(&self) -> usize {
        index_bytes(self.segments.extent_count(), self.segments.span_count())
    }

    pub(super) fn charge_indexes(&mut self) {
        self.room.charge.set(self.logs.len() * LOG_BYTES + self.index_bytes());
    }

    /// Tells a later start how much room the index had that a checkpoint is about to record.
    pub(super) fn record_index_share(&mut self) {
        let bytes = self.account.pool().share_bytes(Use::Indexes) as u64;
        self.journal.append(&Record::IndexShare { bytes }, None);
    }

    /// Opens a log that holds nothing, for messages that are numbered from `first_seq`.
    pub fn open_from(&mut self, key: LogKey, first_seq: u64) -> &Log {
        if self.proposed.has(key.queue) {
            self.open_copy(key);
            return self.proposed.open(key, &self.logs[&key], first_seq);
        }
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
        !self.removals.has_inherited()
    }

    /// Whether the index has more than this shard's part of the share.
    pub(super) fn is_index_large(&self) -> bool {
        let share_bytes = self.account.pool().share_bytes(Use::Indexes);
        self.index_bytes() > FREE_BYTES.max(share_bytes / usize::from(self.journal.shards()))
    }

    /// Decides whether the backlog may grow. Once it may not, an eighth must go.
    pub(super) fn check_index(&mut self) {
        let bytes = self.index_bytes();
        self.room.blocking_bytes.take_if(|before| bytes < *before / 8 * 7);
        if self.room.blocking_bytes.is_none()
            && self.is_index_large()
            && is_exhausted(&self.account, Use::Indexes)
        {
            tracing::warn!(
                "the index of the stored messages fills its part of the memory limit, which blocks \
                 publishers: consume messages, or raise --memory-limit"
            );
            self.room.blocking_bytes = Some(bytes);
        }
    }

    /// Whether publishers must wait, as there is no memory to index more messages.
    pub fn is_index_full(&self) -> bool {
        self.room.blocking_bytes.is_some()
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
    fn start_without_room_for_the_index_names_a_limit_that_does_and_the_writers_always_does() {
        let written_under = |limit_bytes| {
            let mut test = TestStore::new();
            test.store.account = Account::new(crate::base::memory::Pool::new(limit_bytes));
            test.store.budget.extent_bytes = 1;
            test.append(2 * FREE_BYTES / EXTENT_BYTES);
            test.checkpoint();
            test.flush();
            test.folder
        };
        assert!(TestStore::recover_within(written_under(MIB), MIB).is_ok());
        let folder = written_under(64 * MIB);
        let copy = MemoryFolder(folder.0.clone());
        let Err(crate::store::RecoveryError::IndexTooLarge { limit_mib }) =
            TestStore::recover_within(copy, MIB)
        else {
            panic!("the start is not refused");
        };
        assert!(limit_mib < 64 && TestStore::recover_within(folder, limit_mib * MIB).is_ok());
    }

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
