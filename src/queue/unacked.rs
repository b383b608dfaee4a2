//! The messages of one lane that have been delivered and not yet settled.
//!
//! That includes no-ack deliveries that a socket has yet to take. They are kept under
//! `ConnectionAddr::socket()`, and settling them does not advance the queue.

use std::ops::Range;

use super::split::{Amount, ByteSplit};
use crate::base::ids::{IdMap, LaneId, SessionAddr};
use crate::base::ranges::Ranges;
use crate::command::SeqRange;

#[derive(Default)]
struct OfChannel {
    seqs: Ranges,
    body_bytes: u64,
}

impl OfChannel {
    fn amount(&self) -> Amount {
        Amount { count: self.seqs.count(), body_bytes: self.body_bytes }
    }
}

#[derive(Default)]
pub(super) struct Unacked {
    /// No entry is empty.
    by_session: IdMap<SessionAddr, OfChannel>,
}

impl Unacked {
    #[inline]
    pub(super) fn insert(&mut self, session: SessionAddr, range: SeqRange) {
        let entry = self.by_session.entry(session).or_default();
        debug_assert!(!entry.seqs.overlaps(range.seqs.clone()), "a message is out only once");
        entry.seqs.insert(range.seqs);
        entry.body_bytes += range.body_bytes;
    }

    #[inline]
    pub(super) fn remove(&mut self, session: SessionAddr, range: &SeqRange) {
        const RULE: &str = "a session settles only what it was sent";
        let entry = self.by_session.get_mut(&session).expect(RULE);
        debug_assert_eq!(entry.seqs.count_within(range.seqs.clone()), range.count(), "{RULE}");
        entry.seqs.remove(range.seqs.clone());
        // After a failover, the bytes of what was claimed may be an estimate.
        entry.body_bytes = entry.body_bytes.saturating_sub(range.body_bytes);
        if entry.seqs.is_empty() {
            self.by_session.remove(&session);
        }
    }

    /// The first consecutive messages that a session has. Their bytes are an estimate.
    pub(super) fn first_of(&self, session: SessionAddr, lane: LaneId) -> Option<SeqRange> {
        let entry = self.by_session.get(&session)?;
        Some(ByteSplit::new(lane, entry.amount()).take(entry.seqs.first()?))
    }

    pub(super) fn of(&self, session: SessionAddr) -> Option<&Ranges> {
        self.by_session.get(&session).map(|it| &it.seqs)
    }

    pub(super) fn sessions(&self) -> impl Iterator<Item = SessionAddr> {
        self.by_session.keys().copied()
    }

    pub(super) fn contains(&self, seq: u64) -> bool {
        self.by_session.values().any(|it| it.seqs.overlaps(seq..seq + 1))
    }

    /// The messages of all sessions, in no order.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.by_session.values().flat_map(|it| it.seqs.iter()).map(|(seqs, ())| seqs)
    }

    pub(super) fn amount(&self) -> Amount {
        self.by_session.values().map(OfChannel::amount).sum()
    }

    /// Frees the room of sessions that have left, and returns what the others take.
    pub(super) fn shrink(&mut self) -> usize {
        self.by_session.shrink_to(2 * self.by_session.len());
        let seqs_bytes: usize = self.by_session.values().map(|it| it.seqs.heap_bytes()).sum();
        seqs_bytes + self.by_session.capacity() * size_of::<(SessionAddr, OfChannel)>()
    }

    pub(super) fn session_count(&self) -> usize {
        self.by_session.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::rig::{SESSION, range};

    #[test]
    fn a_session_is_forgotten_with_its_last_message() {
        let mut unacked = Unacked::default();
        unacked.insert(SESSION, range(0..3));
        unacked.remove(SESSION, &range(1..2));
        assert!(unacked.contains(2) && !unacked.contains(1));
        while let Some(first) = unacked.first_of(SESSION, LaneId(0)) {
            unacked.remove(SESSION, &first);
        }
        assert_eq!((unacked.session_count(), unacked.amount()), (0, Amount::default()));
    }
}
