//! Turns the target's confirms into acks for the source.

use crate::protocol::amqp091::codec::method::BasicAck;

/// The target's answer to the publish numbered `number`, or to all up to it.
pub(super) struct Confirm {
    pub number: u64,
    pub multiple: bool,
    pub is_ack: bool,
}

struct Unconfirmed {
    number: u64,
    delivery_tag: u64,
}

#[derive(Default)]
pub(super) struct AckTracker {
    published: u64,
    /// In the order of publishing, which is also that of the delivery tags.
    unconfirmed: Vec<Unconfirmed>,
    /// The tags of messages that the target has, and that the source has had no ack for.
    confirmed: Vec<u64>,
    /// The lowest tag of a message that must stay at the source.
    first_failed: Option<u64>,
    moved: u64,
}

impl AckTracker {
    pub(super) fn expect(&mut self, delivery_tag: u64) {
        self.published += 1;
        self.unconfirmed.push(Unconfirmed { number: self.published, delivery_tag });
    }

    pub(super) fn is_awaiting(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.first_failed.is_some()
    }

    /// How many messages the target has confirmed.
    pub(super) fn moved(&self) -> u64 {
        self.moved
    }

    /// Begins afresh on a new channel.
    pub(super) fn restart(&mut self) {
        *self = Self { moved: self.moved, ..Self::default() };
    }

    pub(super) fn record(&mut self, Confirm { number, multiple, is_ack }: Confirm) {
        let is_meant = |it: &mut Unconfirmed| it.number == number || multiple && it.number < number;
        for Unconfirmed { delivery_tag: tag, .. } in self.unconfirmed.extract_if(.., is_meant) {
            if is_ack {
                self.confirmed.push(tag);
                self.moved += 1;
            } else {
                self.first_failed = Some(self.first_failed.map_or(tag, |first| first.min(tag)));
            }
        }
    }

    /// Stops waiting: the unconfirmed messages stay at the source.
    pub(super) fn give_up(&mut self) {
        self.record(Confirm { number: self.published, multiple: true, is_ack: false });
    }

    /// Acks for exactly the messages that the target has. They are as few as can be, since of many
    /// acks just before a close, RabbitMQ's quorum queues apply only the first few.
    pub(super) fn take_acks(&mut self) -> Vec<BasicAck> {
        assert!(!self.is_awaiting(), "a multiple ack must not cover an unconfirmed message");
        let first_failed = self.first_failed.unwrap_or(u64::MAX);
        let (before, after): (Vec<_>, Vec<_>) =
            self.confirmed.drain(..).partition(|tag| *tag < first_failed);
        let ack = |multiple| move |delivery_tag| BasicAck { delivery_tag, multiple };
        let all_before = before.into_iter().max().map(ack(true));
        all_before.into_iter().chain(after.into_iter().map(ack(false))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_ack_covers_a_message_that_was_nacked_or_never_confirmed() {
        let mut confirms = AckTracker::default();
        (11..=15).for_each(|tag| confirms.expect(tag));
        confirms.record(Confirm { number: 3, multiple: false, is_ack: false });
        confirms.record(Confirm { number: 4, multiple: true, is_ack: true });
        confirms.give_up();
        let acks: Vec<_> =
            confirms.take_acks().iter().map(|ack| (ack.delivery_tag, ack.multiple)).collect();
        assert_eq!(acks, [(12, true), (14, false)]);
        assert_eq!(confirms.moved(), 3);
    }
}
