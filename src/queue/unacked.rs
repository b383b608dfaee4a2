//! The messages of one lane that have been delivered and not yet settled.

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
    by_channel: IdMap<SessionAddr, OfChannel>,
}

impl Unacked {
    #[inline]
    pub(super) fn insert(&mut self, channel: SessionAddr, range: SeqRange) {
        let entry = self.by_channel.entry(channel).or_default();
        debug_assert!(!entry.seqs.overlaps(range.seqs.clone()), "a message is out only once");
        entry.seqs.insert(range.seqs);
        entry.body_bytes += range.body_bytes;
    }

    #[inline]
    pub(super) fn remove(&mut self, channel: SessionAddr, range: &SeqRange) {
        const RULE: &str = "a channel settles only what it was sent";
        let entry = self.by_channel.get_mut(&channel).expect(RULE);
        debug_assert_eq!(entry.seqs.count_within(range.seqs.clone()), range.count(), "{RULE}");
        entry.seqs.remove(range.seqs.clone());
        entry.body_bytes -= range.body_bytes;
        if entry.seqs.is_empty() {
            self.by_channel.remove(&channel);
        }
    }

    /// The first consecutive messages that a channel has. Their bytes are an estimate.
    pub(super) fn first_of(&self, channel: SessionAddr, lane: LaneId) -> Option<SeqRange> {
        let entry = self.by_channel.get(&channel)?;
        Some(ByteSplit::new(lane, entry.amount()).take(entry.seqs.first()?))
    }

    pub(super) fn contains(&self, seq: u64) -> bool {
        self.by_channel.values().any(|it| it.seqs.overlaps(seq..seq + 1))
    }

    /// The messages of all channels, in no order.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.by_channel.values().flat_map(|it| it.seqs.iter()).map(|(seqs, ())| seqs)
    }

    pub(super) fn amount(&self) -> Amount {
        self.by_channel.values().map(OfChannel::amount).sum()
    }

    pub(super) fn channel_count(&self) -> usize {
        self.by_channel.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::rig::{CHANNEL, range};

    #[test]
    fn a_channel_is_forgotten_with_its_last_message() {
        let mut unacked = Unacked::default();
        unacked.insert(CHANNEL, range(0..3));
        unacked.remove(CHANNEL, &range(1..2));
        assert!(unacked.contains(2) && !unacked.contains(1));
        while let Some(first) = unacked.first_of(CHANNEL, LaneId(0)) {
            unacked.remove(CHANNEL, &first);
        }
        assert_eq!((unacked.channel_count(), unacked.amount()), (0, Amount::default()));
    }
}
