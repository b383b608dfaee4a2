//! Amounts of messages, and the bytes of a part of them when the messages are not at hand.

use std::ops::Range;

use crate::base::ids::LaneId;
use crate::command::SeqRange;

/// A number of messages, and the bytes of their bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Amount {
    pub count: u64,
    pub body_bytes: u64,
}

impl std::iter::Sum for Amount {
    #[inline]
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |sum, it| Self {
            count: sum.count + it.count,
            body_bytes: sum.body_bytes + it.body_bytes,
        })
    }
}

/// Divides body bytes among parts in proportion to their counts. Each part's bytes are an estimate,
/// but the parts add up exactly.
pub(super) struct ByteSplit {
    lane: LaneId,
    rest: Amount,
}

impl ByteSplit {
    pub(super) fn new(lane: LaneId, whole: Amount) -> Self {
        Self { lane, rest: whole }
    }

    pub(super) fn of(range: &SeqRange) -> Self {
        Self::new(range.lane, Amount { count: range.count(), body_bytes: range.body_bytes })
    }

    pub(super) fn take(&mut self, seqs: Range<u64>) -> SeqRange {
        let (count, rest) = (seqs.end - seqs.start, &mut self.rest);
        debug_assert!(count <= rest.count, "the parts are no more than the whole");
        let body_bytes =
            (u128::from(rest.body_bytes) * u128::from(count) / u128::from(rest.count)) as u64;
        rest.count -= count;
        rest.body_bytes -= body_bytes;
        SeqRange { lane: self.lane, seqs, body_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_part_takes_what_rounding_has_left() {
        let mut split = ByteSplit::new(LaneId(0), Amount { count: 3, body_bytes: 10 });
        assert_eq!([0..1, 1..2, 2..3].map(|seqs| split.take(seqs).body_bytes), [3, 3, 4]);
    }
}
