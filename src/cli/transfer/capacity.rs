//! How much may be taken from the source, so that nothing is pushed out of the target, and nothing
//! goes back to a quorum queue again and again until its delivery limit drops it.

use anyhow::{Result, ensure};

use super::message::SourceDelivery;
use crate::message::{Table, Value};

/// Neither broker can be set to take a larger message.
const MESSAGE_MAX_BYTES: u64 = 512 << 20;

/// The kinds of source queue that a move must treat differently.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SourceKind {
    Classic,
    /// A quorum queue drops a message that has come back too often.
    Quorum,
    /// A stream is copied, as reading removes nothing.
    Stream,
    /// An auto-delete queue would vanish with its messages if its consumer were cut off.
    AutoDelete,
}

/// What the target queue may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct QueueLimits {
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
    pub message_bytes: Option<u64>,
    /// Whether the queue is known to nack what does not fit, and to drop nothing.
    pub rejects: bool,
}

/// A message that would not fit even if the target queue were empty.
#[derive(Debug, thiserror::Error)]
#[error("a message has {body_bytes} bytes; raise the target's {setting}")]
pub(super) struct TooLarge {
    body_bytes: u64,
    setting: &'static str,
}

impl QueueLimits {
    pub(super) fn check_size(&self, body_bytes: u64) -> Result<(), TooLarge> {
        let limits = [(self.message_bytes, "max-message-size"), (self.bytes, "max-length-bytes")];
        match limits.into_iter().find(|(most, _)| most.is_some_and(|most| body_bytes > most)) {
            Some((_, setting)) => Err(TooLarge { body_bytes, setting }),
            None => Ok(()),
        }
    }

    /// From the headers with which leveret answers the choice of a queue.
    pub(super) fn from_headers(headers: Table) -> Self {
        let number = |name| headers.get(name)?.as_integer()?.try_into().ok();
        Self {
            messages: number("x-max-length"),
            bytes: number("x-max-length-bytes"),
            message_bytes: number("x-max-message-size"),
            rejects: headers.get("x-reject-publish") == Some(Value::Bool(true)),
        }
    }
}

pub(super) struct Capacity {
    limits: QueueLimits,
    /// Whether the source counts it against a message that it comes back.
    counts_returns: bool,
    /// AMQP does not tell a queue's bytes, so this is known only from when it was last empty.
    free_bytes: Option<u64>,
    /// Whether the next message may have been refused before. Then it is taken alone, so that
    /// those behind it are not returned with it once more.
    takes_one: bool,
}

impl Capacity {
    pub(super) fn new(mut limits: QueueLimits, source: SourceKind) -> Self {
        let counts_returns = source == SourceKind::Quorum;
        // The limits of a stream are its retention, which is meant to drop old messages.
        if source == SourceKind::Stream {
            limits = QueueLimits { message_bytes: limits.message_bytes, ..Default::default() };
        }
        // Where a try harms neither side, the target's own answer is the better measure.
        if limits.rejects && !counts_returns {
            limits.bytes = None;
        }
        Self { limits, counts_returns, free_bytes: None, takes_one: true }
    }

    /// How many messages to take next, at least one, if the target now has `held`.
    pub(super) fn next_batch(&mut self, held: u64) -> Result<u64> {
        let mut count = self.limits.messages.map_or(u64::MAX, |it| it.saturating_sub(held));
        ensure!(count > 0, "the target queue is full; let it drain or raise its limit");
        if held == 0 {
            self.free_bytes = self.limits.bytes;
        }
        ensure!(
            self.free_bytes.is_some() || self.limits.bytes.is_none(),
            "the target queue has a limit in bytes and is not empty, so it may be full; let it \
             drain or lift the limit"
        );
        if self.counts_returns {
            let largest_bytes = self.limits.message_bytes.unwrap_or(MESSAGE_MAX_BYTES).max(1);
            let sure = self.free_bytes.map_or(u64::MAX, |free| free / largest_bytes);
            count = if self.takes_one { 1 } else { count.min(sure.max(1)) };
        }
        Ok(count)
    }

    /// Reserves the space for a message, if there is enough.
    pub(super) fn reserve(&mut self, delivery: &SourceDelivery) -> Result<()> {
        let body_bytes = delivery.facts.body_bytes;
        self.takes_one = delivery.is_redelivered;
        self.limits.check_size(body_bytes)?;
        if let Some(free_bytes) = &mut self.free_bytes {
            ensure!(
                body_bytes <= *free_bytes,
                "the target queue is too full for a message of {body_bytes} bytes; let it drain \
                 or raise its limit"
            );
            *free_bytes -= body_bytes;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::SourceKind::{Classic, Quorum};
    use super::*;
    use crate::cli::transfer::message::MessageFacts;

    fn sized(body_bytes: u64) -> SourceDelivery {
        let facts = MessageFacts { body_bytes, ..Default::default() };
        SourceDelivery { tag: 1, is_redelivered: false, facts, properties: Vec::new() }
    }

    #[test]
    fn no_more_is_taken_than_the_target_has_places_for() {
        let mut capacity =
            Capacity::new(QueueLimits { messages: Some(10), ..Default::default() }, Classic);
        assert_eq!(capacity.next_batch(7).unwrap(), 3);
        assert!(capacity.next_batch(10).is_err());
    }

    #[test]
    fn limit_in_bytes_is_counted_from_an_empty_target() {
        let limits = QueueLimits { bytes: Some(10), rejects: true, ..Default::default() };
        assert!(Capacity::new(limits, Classic).next_batch(1).is_ok());
        let mut capacity = Capacity::new(limits, Quorum);
        assert!(capacity.next_batch(1).is_err());
        capacity.next_batch(0).unwrap();
        capacity.reserve(&sized(6)).unwrap();
        assert_eq!(capacity.next_batch(1).unwrap(), 1);
        assert!(capacity.reserve(&sized(5)).is_err());
        capacity.next_batch(0).unwrap();
        capacity.reserve(&sized(5)).unwrap();
    }

    #[test]
    fn messages_that_have_come_back_to_a_quorum_queue_are_taken_one_by_one() {
        let mut capacity =
            Capacity::new(QueueLimits { messages: Some(9), ..Default::default() }, Quorum);
        assert_eq!(capacity.next_batch(0).unwrap(), 1);
        capacity.reserve(&SourceDelivery { is_redelivered: true, ..sized(0) }).unwrap();
        assert_eq!(capacity.next_batch(1).unwrap(), 1);
        capacity.reserve(&sized(0)).unwrap();
        assert_eq!(capacity.next_batch(2).unwrap(), 7);
    }
}
