//! How a consumer settles its deliveries: singly, many at once, shuffled, or in transactions.

use crate::load::workload::settings::Workload;
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::{BasicAck, BasicNack, TxCommit};

/// A frame from a consumer that lets the broker deliver more.
pub struct CreditFrame {
    pub bytes: usize,
    pub deliveries: u64,
}

#[derive(Clone, Copy)]
enum Settlement {
    Ack,
    Nack { requeue: bool },
}

pub struct Acknowledger {
    channel: u16,
    settlement: Settlement,
    /// How many deliveries are settled together.
    group: u64,
    /// The order in which a group is settled one by one, as distances back from its last tag. If
    /// this is empty, one frame settles it.
    shuffled: Vec<u64>,
    /// How many deliveries are committed together.
    transaction: Option<u64>,
    last_tag: u64,
    unsettled: u64,
    uncommitted: u64,
}

impl Acknowledger {
    pub fn new(workload: &Workload, channel: u16) -> Self {
        let mut shuffled: Vec<_> = (0..workload.shuffle_acks.map_or(0, u64::from)).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut shuffled);
        Self {
            channel,
            settlement: match workload.nack {
                true => Settlement::Nack { requeue: workload.requeue != Some(false) },
                false => Settlement::Ack,
            },
            group: workload.settled_together(),
            shuffled,
            transaction: workload.ctxsize,
            last_tag: 0,
            unsettled: 0,
            uncommitted: 0,
        }
    }

    pub fn credit_frame(&self) -> CreditFrame {
        let mut frame = Vec::new();
        self.write(0, false, &mut frame);
        let deliveries = if self.shuffled.is_empty() { self.group } else { 1 };
        CreditFrame { bytes: frame.len(), deliveries }
    }

    /// Notes a delivery. The relay sends no tags, so its deliveries are numbered here.
    #[inline(always)]
    pub fn add(&mut self, tag: Option<u64>, out: &mut Vec<u8>) {
        self.last_tag = tag.unwrap_or(self.last_tag + 1);
        self.unsettled += 1;
        if self.unsettled == self.group {
            self.settle(out);
            if self.transaction.is_some_and(|size| self.uncommitted >= size) {
                self.commit(out);
            }
        }
    }

    /// Forgets the deliveries of a channel that is gone.
    pub fn forget(&mut self) {
        (self.last_tag, self.unsettled, self.uncommitted) = (0, 0, 0);
    }

    /// Settles and commits whatever is left.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.unsettled > 0 {
            self.settle(out);
        }
        if self.transaction.is_some() && self.uncommitted > 0 {
            self.commit(out);
        }
    }

    #[inline(always)]
    fn settle(&mut self, out: &mut Vec<u8>) {
        if self.shuffled.is_empty() {
            self.write(self.last_tag, self.unsettled > 1, out);
        } else {
            self.settle_shuffled(out);
        }
        self.uncommitted += std::mem::take(&mut self.unsettled);
    }

    /// A channel has one consumer, so the tags of a group are consecutive.
    #[inline(never)]
    fn settle_shuffled(&self, out: &mut Vec<u8>) {
        for back in self.shuffled.iter().filter(|back| **back < self.unsettled) {
            self.write(self.last_tag.wrapping_sub(*back), false, out);
        }
    }

    #[inline(always)]
    fn write(&self, delivery_tag: u64, multiple: bool, out: &mut Vec<u8>) {
        match self.settlement {
            Settlement::Ack => BasicAck { delivery_tag, multiple }.encode(self.channel, out),
            Settlement::Nack { requeue } => {
                BasicNack { delivery_tag, multiple, requeue }.encode(self.channel, out)
            }
        }
    }

    #[inline(never)]
    fn commit(&mut self, out: &mut Vec<u8>) {
        TxCommit {}.encode(self.channel, out);
        self.uncommitted = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::frame::Frame;
    use crate::protocol::amqp091::codec::Method;

    /// The tag of each ack that so many deliveries bring, with 0 for a commit.
    fn sent(workload: &Workload, deliveries: u64) -> Vec<u64> {
        let (mut acks, mut out) = (Acknowledger::new(workload, 1), Vec::new());
        (1..=deliveries).for_each(|tag| acks.add(Some(tag), &mut out));
        acks.finish(&mut out);
        let mut rest = &out[..];
        std::iter::from_fn(|| {
            let frame = Frame::parse(rest, usize::MAX).unwrap()?;
            rest = &rest[frame.wire_bytes()..];
            Some(match Method::decode(frame.payload).unwrap() {
                Method::BasicAck(ack) => ack.delivery_tag,
                Method::TxCommit(_) => 0,
                other => panic!("{}", other.name()),
            })
        })
        .collect()
    }

    #[test]
    fn shuffled_acks_cover_each_delivery_once_and_out_of_order() {
        let mut tags = sent(&Workload { shuffle_acks: Some(10), ..Workload::default() }, 25);
        assert!(!tags.is_sorted());
        tags.sort();
        assert_eq!(tags, (1..=25).collect::<Vec<_>>());
    }

    #[test]
    fn commit_follows_each_full_transaction_and_the_last_part() {
        let workload = Workload { ctxsize: Some(4), multi_ack_every: 2, ..Workload::default() };
        assert_eq!(sent(&workload, 7), [2, 4, 0, 6, 7, 0]);
    }
}
