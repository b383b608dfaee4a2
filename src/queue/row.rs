//! Outgoing messages that are alike and in order, but need not be consecutive.
//!
//! If every other message of a queue dies, a range for each would take more memory than a small
//! message does. A row keeps their numbers as bitmaps.

use super::forward::OutgoingRange;
use super::split::{Amount, ByteSplit};
use crate::base::ranges::Ranges;

/// Scattered messages of one row lie within this many numbers, so that cutting it is quick.
const SPAN_MAX: u64 = 8192;

/// The n-th of `seqs` has the n-th of `positions`.
#[derive(Default)]
struct Tail {
    seqs: Ranges,
    positions: Ranges,
    body_bytes: u64,
    end_seq: u64,
    end_position: u64,
}

pub(super) struct Row {
    /// The first consecutive messages. It is empty only if the row is.
    head: OutgoingRange,
    tail: Option<Box<Tail>>,
}

impl Row {
    pub(super) fn new(head: OutgoingRange) -> Self {
        Self { head, tail: None }
    }

    pub(super) fn head(&self) -> &OutgoingRange {
        &self.head
    }

    pub(super) fn count(&self) -> u64 {
        self.amount().count
    }

    pub(super) fn amount(&self) -> Amount {
        let (count, body_bytes) =
            self.tail.as_ref().map_or((0, 0), |it| (it.seqs.count(), it.body_bytes));
        Amount {
            count: self.head.range.count() + count,
            body_bytes: self.head.range.body_bytes + body_bytes,
        }
    }

    /// With its place in a collection that is half full.
    pub(super) fn bytes(&self) -> usize {
        let tail_bytes =
            |it: &Tail| size_of::<Tail>() + it.seqs.heap_bytes() + it.positions.heap_bytes();
        2 * size_of::<Self>() + self.tail.as_deref().map_or(0, tail_bytes)
    }

    fn end_seq(&self) -> u64 {
        self.tail.as_ref().map_or(self.head.range.seqs.end, |tail| tail.end_seq)
    }

    pub(super) fn end_position(&self) -> u64 {
        self.tail
            .as_ref()
            .map_or(self.head.position + self.head.range.count(), |it| it.end_position)
    }

    /// Takes it out of the group in which it has waited.
    pub(super) fn leave_group(&mut self) {
        self.head.group = None;
    }

    /// Takes in `next` if it comes later, is alike and lies near. If not, returns it.
    pub(super) fn absorb(&mut self, next: Self) -> Option<Self> {
        if self.tail.is_none() && next.tail.is_none() && self.head.absorb(&next.head) {
            return None;
        }
        let fits = self.head.is_alike(&next.head)
            && self.end_position() <= next.head.position
            && self.end_seq() <= next.head.range.seqs.start
            && next.end_seq() - self.head.range.seqs.start <= SPAN_MAX;
        if !fits {
            return Some(next);
        }
        let tail = self.tail.get_or_insert_default();
        for OutgoingRange { range, position, .. } in next.into_ranges() {
            (tail.end_seq, tail.end_position) = (range.seqs.end, position + range.count());
            tail.positions.insert(position..tail.end_position);
            tail.body_bytes += range.body_bytes;
            tail.seqs.insert(range.seqs);
        }
        None
    }

    /// Takes up to `count` consecutive messages off the front. Their bytes are an estimate.
    pub(super) fn pop_front(&mut self, count: u64) -> OutgoingRange {
        let front = self.head.split_to(count.min(self.head.range.count()));
        if self.head.range.seqs.is_empty()
            && let Some(tail) = &mut self.tail
            && let Some((seqs, positions)) = tail.seqs.first().zip(tail.positions.first())
        {
            let count = (seqs.end - seqs.start).min(positions.end - positions.start);
            let whole = Amount { count: tail.seqs.count(), body_bytes: tail.body_bytes };
            self.head.range =
                ByteSplit::new(front.range.lane, whole).take(seqs.start..seqs.start + count);
            self.head.position = positions.start;
            tail.body_bytes -= self.head.range.body_bytes;
            tail.seqs.remove(self.head.range.seqs.clone());
            tail.positions.remove(positions.start..positions.start + count);
            self.tail.take_if(|tail| tail.seqs.is_empty());
        }
        front
    }

    /// Takes off the messages before `position`. The row must have some on either side of it.
    pub(super) fn split_before(&mut self, position: u64) -> Self {
        assert!(self.head.position < position && position < self.end_position());
        let mut front = Self::new(self.pop_front(position - self.head.position));
        while self.head.position < position {
            let next = Self::new(self.pop_front(position - self.head.position));
            assert!(front.absorb(next).is_none(), "a part of a row is a row");
        }
        front
    }

    pub(super) fn into_ranges(mut self) -> impl Iterator<Item = OutgoingRange> {
        std::iter::from_fn(move || (self.count() > 0).then(|| self.pop_front(u64::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::ForwardCause;
    use crate::queue::rig::range;

    #[test]
    fn scattered_messages_take_little_room_and_come_back_with_their_positions() {
        let one = |n: u64| {
            Row::new(OutgoingRange::new(range(2 * n..2 * n + 1), ForwardCause::DelayEnded, 3 * n))
        };
        let mut row = one(0);
        (1..4000).for_each(|n| assert!(row.absorb(one(n)).is_none()));
        assert!(
            row.bytes() < 4000 && row.absorb(one(7)).is_some() && row.absorb(one(5000)).is_some()
        );
        let front = row.split_before(100);
        assert_eq!((front.amount().body_bytes, row.head().position), (34, 102));
        let all = front.into_ranges().chain(row.into_ranges());
        assert!(
            all.map(|it| (it.range.seqs.start, it.position)).eq((0..4000).map(|n| (2 * n, 3 * n)))
        );
    }
}
