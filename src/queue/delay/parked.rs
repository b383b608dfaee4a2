//! Delayed messages that wait out their delay where they lie, instead of hopping.
//!
//! A hop reads its message and writes it again. A large message may have to wait long for the room to be
//! read, and on a full disk none can be written. Such a message leaves the order of its lane, so that it
//! holds nobody up, and its due time is kept in memory. A restart finds it in its lane again.

use std::collections::BTreeMap;

use crate::base::ids::LaneId;
use crate::base::memory::{Account, Charge, Use};
use crate::command::SeqRange;
use crate::store::room;

/// What a range takes in a B-tree whose nodes are half full.
const RANGE_BYTES: usize = 2 * size_of::<(Key, Size)>();
/// A buffer may park this many ranges whatever the memory, so that it always drains.
const FREE_RANGES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    due_ms: u64,
    lane: LaneId,
    seq: u64,
}

/// That of a part of one batch.
#[derive(Clone, Copy)]
struct Size {
    count: u32,
    body_bytes: u32,
}

/// Messages by their due times. Those of one lane and one time keep their order.
#[derive(Default)]
pub(super) struct Parked {
    ranges: BTreeMap<Key, Size>,
    count: u64,
    charge: Option<Charge>,
}

fn range_of((key, size): (&Key, &Size)) -> SeqRange {
    let seqs = key.seq..key.seq + u64::from(size.count);
    SeqRange { lane: key.lane, seqs, body_bytes: size.body_bytes.into() }
}

impl Parked {
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// A large message need not ask, as its extent takes more of the memory than this does.
    pub(super) fn has_room(&self, account: &Account) -> bool {
        self.ranges.len() < FREE_RANGES || room::has_room(account, Use::Retries, RANGE_BYTES)
    }

    pub(super) fn insert(&mut self, due_ms: u64, range: SeqRange, account: &Account) {
        let size = Size { count: range.count() as u32, body_bytes: range.body_bytes as u32 };
        let old = self.ranges.insert(Key { due_ms, lane: range.lane, seq: range.seqs.start }, size);
        assert!(old.is_none(), "a message is parked once");
        self.count += range.count();
        let charge = self.charge.get_or_insert_with(|| account.charge(Use::Retries));
        charge.set(self.ranges.len() * RANGE_BYTES);
    }

    pub(super) fn has_any_due_at(&self, due_ms: u64) -> bool {
        let next = self.ranges.range(Key { due_ms, lane: LaneId(0), seq: 0 }..).next();
        next.is_some_and(|(key, _)| key.due_ms == due_ms)
    }

    pub(super) fn first(&self) -> Option<(u64, SeqRange)> {
        self.ranges.first_key_value().map(|it| (it.0.due_ms, range_of(it)))
    }

    pub(super) fn pop_first(&mut self) -> SeqRange {
        let (key, size) = self.ranges.pop_first().expect("the caller has seen one");
        self.count -= u64::from(size.count);
        self.charge.iter_mut().for_each(|it| it.set(self.ranges.len() * RANGE_BYTES));
        range_of((&key, &size))
    }
}
