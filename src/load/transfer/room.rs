//! How much may be taken from the source, so that nothing is pushed out of the target, and nothing
//! goes back to a quorum queue again and again until its delivery limit drops it.

use anyhow::{Result, ensure};

use crate::amqp::{Table, Value};

/// Neither broker can be set to take a larger message.
const MESSAGE_MAX_BYTES: u64 = 512 << 20;

/// What the target queue may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
    pub message_bytes: Option<u64>,
    /// Whether it is known to answer an excess with a nack, and with nothing else.
    pub rejects: bool,
}

impl Limits {
    /// From the headers with which leveret answers the choice of a queue.
    pub(super) fn told(headers: Table) -> Self {
        let number = |name| headers.get(name)?.as_integer()?.try_into().ok();
        Self {
            messages: number("x-max-length"),
            bytes: number("x-max-length-bytes"),
            message_bytes: number("x-max-message-size"),
            rejects: headers.get("x-reject-publish") == Some(Value::Bool(true)),
        }
    }
}

pub(super) struct Room {
    limits: Limits,
    /// Whether the source counts it against a message that it comes back.
    counts_returns: bool,
    /// AMQP does not tell a queue's bytes, so this is known only from when it was last empty.
    free_bytes: Option<u64>,
    /// Whether the next message may have been refused before. Then it is taken alone, so that
    /// those behind it are not returned with it once more.
    is_wary: bool,
}

impl Room {
    pub(super) fn new(mut limits: Limits, counts_returns: bool) -> Self {
        // Where a try harms neither side, the target's own answer is the better measure.
        if limits.rejects && !counts_returns {
            limits.bytes = None;
        }
        Self { limits, counts_returns, free_bytes: None, is_wary: true }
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
            count = if self.is_wary { 1 } else { count.min(sure.max(1)) };
        }
        Ok(count)
    }

    /// Takes the room for a message, if there is enough.
    pub(super) fn admit(&mut self, body_bytes: u64, is_redelivered: bool) -> Result<()> {
        self.is_wary = is_redelivered;
        ensure!(
            self.limits.message_bytes.is_none_or(|most| body_bytes <= most),
            "a message has {body_bytes} bytes; raise the target's max-message-size"
        );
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
    use super::*;

    #[test]
    fn no_more_is_taken_than_the_target_has_places_for() {
        let mut room = Room::new(Limits { messages: Some(10), ..Default::default() }, false);
        assert_eq!(room.next_batch(7).unwrap(), 3);
        assert!(room.next_batch(10).is_err());
    }

    #[test]
    fn limit_in_bytes_is_counted_from_an_empty_target() {
        let limits = Limits { bytes: Some(10), rejects: true, ..Default::default() };
        assert!(Room::new(limits, false).next_batch(1).is_ok());
        let mut room = Room::new(limits, true);
        assert!(room.next_batch(1).is_err());
        room.next_batch(0).unwrap();
        room.admit(6, false).unwrap();
        assert_eq!(room.next_batch(1).unwrap(), 1);
        assert!(room.admit(5, false).is_err());
        room.next_batch(0).unwrap();
        room.admit(5, false).unwrap();
    }

    #[test]
    fn messages_that_have_come_back_to_a_quorum_queue_are_taken_one_by_one() {
        let mut room = Room::new(Limits { messages: Some(9), ..Default::default() }, true);
        assert_eq!(room.next_batch(0).unwrap(), 1);
        room.admit(0, true).unwrap();
        assert_eq!(room.next_batch(1).unwrap(), 1);
        room.admit(0, false).unwrap();
        assert_eq!(room.next_batch(2).unwrap(), 7);
    }
}
