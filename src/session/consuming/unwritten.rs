//! Deliveries that need no acknowledgement, until the socket has taken them.
//!
//! Their queue still has them. A message counts as delivered once its last byte is written, and
//! goes back if the connection ends before that.

use std::collections::VecDeque;

use crate::base::ids::{ConnectionAddr, LaneId, QueueAddr};
use crate::command::outbox::Outbox;
use crate::command::{Delivery, Outcome, SeqRange};
use crate::message::Batch;

/// Where the first message of such a delivery lies.
#[derive(Clone, Copy, Debug)]
pub struct NoAckSource {
    queue: QueueAddr,
    lane: LaneId,
    seq: u64,
}

impl NoAckSource {
    /// `None` for a delivery that the client is to acknowledge.
    #[inline]
    pub(super) fn of(delivery: &Delivery) -> Option<Self> {
        let &Delivery { queue, lane, seq, no_ack, .. } = delivery;
        no_ack.then_some(Self { queue, lane, seq })
    }

    fn range(self, count: u64, body_bytes: u64) -> SeqRange {
        SeqRange { lane: self.lane, seqs: self.seq..self.seq + count, body_bytes }
    }

    /// The socket has taken the whole delivery.
    #[inline]
    pub fn settle(self, batch: &Batch, connection: ConnectionAddr, outbox: &mut Outbox) {
        let range = self.range(batch.count().into(), batch.body_bytes());
        outbox.settle_no_ack(connection, self.queue, range, Outcome::Written);
    }
}

/// Consecutive messages of one size.
#[derive(Clone, Copy)]
pub struct RowSize {
    pub count: u64,
    /// Of each message: its body, and all that is written for it.
    pub body_bytes: u64,
    pub wire_bytes: u64,
}

/// Such messages, and where they are in their queue and in the output.
struct Row {
    first: NoAckSource,
    count: u64,
    body_bytes: u64,
    wire_bytes: u64,
    /// Where the last ends, among all bytes that the connection has to write.
    end: u64,
}

/// In the order of the output.
#[derive(Default)]
pub struct Unwritten(VecDeque<Row>);

impl Unwritten {
    /// Adds a batch whose last byte is before `end`. `sizes` has each of its rows.
    pub fn add(&mut self, mut first: NoAckSource, end: u64, sizes: impl Iterator<Item = RowSize>) {
        let (rows, mut end) = (self.0.len(), end);
        for RowSize { count, body_bytes, wire_bytes } in sizes {
            self.0.push_back(Row { first, count, body_bytes, wire_bytes, end });
            first.seq += count;
        }
        for row in self.0.range_mut(rows..).rev() {
            row.end = end;
            end = end.saturating_sub(row.count * row.wire_bytes);
        }
    }

    /// Settles the messages that lie within the first `written` bytes.
    pub fn advance(&mut self, written: u64, connection: ConnectionAddr, outbox: &mut Outbox) {
        while let Some(row) = self.0.front_mut() {
            let left = row.end.saturating_sub(written).div_ceil(row.wire_bytes).min(row.count);
            let count = row.count - left;
            if count > 0 {
                let range = row.first.range(count, count * row.body_bytes);
                outbox.settle_no_ack(connection, row.first.queue, range, Outcome::Written);
                (row.first.seq, row.count) = (row.first.seq + count, left);
            }
            if left > 0 {
                return;
            }
            self.0.pop_front();
        }
        self.0.shrink_to(0);
    }

    pub fn give_back(&mut self, connection: ConnectionAddr, outbox: &mut Outbox) {
        for Row { first, count, body_bytes, .. } in std::mem::take(&mut self.0) {
            let range = first.range(count, count * body_bytes);
            outbox.settle_no_ack(connection, first.queue, range, Outcome::Unwritten);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{QueueId, ShardId};
    use crate::command::{Command, Settlement, ToQueue};

    #[test]
    fn a_message_goes_back_unless_its_last_byte_was_written() {
        let (connection, outbox) = (ConnectionAddr::OPERATOR, &mut Outbox::new(ShardId(0), 1));
        let queue = QueueAddr::new(ShardId(0), QueueId(1));
        let mut unwritten = Unwritten::default();
        // Three messages end at 150, 200 and 250, and a fourth at 350.
        let first = NoAckSource { queue, lane: LaneId(0), seq: 10 };
        unwritten.add(
            first,
            350,
            [(3, 5, 50), (1, 55, 100)].into_iter().map(|(count, body_bytes, wire_bytes)| RowSize {
                count,
                body_bytes,
                wire_bytes,
            }),
        );
        unwritten.advance(249, connection, outbox);
        unwritten.give_back(connection, outbox);
        let settled = std::iter::from_fn(|| outbox.next_local()).map(|command| match command {
            Command::Queue(_, ToQueue::Settle(_, Settlement { range, outcome, .. })) => {
                (range.seqs, range.body_bytes, outcome)
            }
            other => panic!("{other:?}"),
        });
        let (written, back) = (Outcome::Written, Outcome::Unwritten);
        assert_eq!(
            Vec::from_iter(settled),
            [(10..12, 10, written), (12..13, 5, back), (13..14, 55, back)]
        );
    }
}
