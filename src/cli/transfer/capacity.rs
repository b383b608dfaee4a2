//! How much may be taken from the source, so that what is taken is likely to fit into the target.

use anyhow::{Result, bail, ensure};

use crate::message::{Table, Value};

/// What the target queue may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct QueueLimits {
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
    pub message_bytes: Option<u64>,
    /// Whether the queue is known to nack what does not fit, and to drop nothing.
    pub rejects: bool,
}

impl QueueLimits {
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

    /// The limits of a stream are its retention, which is meant to drop old messages.
    pub(super) fn without_retention(self) -> Self {
        Self { message_bytes: self.message_bytes, ..Self::default() }
    }

    /// Counting cannot keep a move from pushing messages out, as others may publish meanwhile.
    pub(super) fn check_drops_nothing(&self) -> Result<()> {
        ensure!(
            self.rejects || self.messages.or(self.bytes).is_none(),
            "the target queue drops messages when it is full; for the move, set its overflow to \
             reject-publish or lift its limit, both there and in the definitions"
        );
        Ok(())
    }

    pub(super) fn check_size(&self, body_bytes: u64) -> Result<()> {
        let limits = [(self.message_bytes, "max-message-size"), (self.bytes, "max-length-bytes")];
        match limits.into_iter().find(|(most, _)| most.is_some_and(|most| body_bytes > most)) {
            Some((_, setting)) => {
                bail!("a message has {body_bytes} bytes; raise the target's {setting}")
            }
            None => Ok(()),
        }
    }

    /// How many more messages the queue has places for, at least one, if it has `held`.
    pub(super) fn free_places(&self, held: u64) -> Result<u64> {
        let count = self.messages.map_or(u64::MAX, |it| it.saturating_sub(held));
        ensure!(count > 0, "the target queue is full; let it drain or raise its limit");
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_more_is_taken_than_the_target_has_places_for() {
        let limits = QueueLimits { messages: Some(10), ..Default::default() };
        assert_eq!(limits.free_places(7).unwrap(), 3);
        assert!(limits.free_places(10).is_err());
    }

    #[test]
    fn a_queue_with_a_limit_must_reject_what_does_not_fit() {
        let limits = QueueLimits { bytes: Some(10), ..Default::default() };
        let all = [limits, QueueLimits { rejects: true, ..limits }, limits.without_retention()];
        assert_eq!(all.map(|it| it.check_drops_nothing().is_ok()), [false, true, true]);
    }
}
