//! The messages that a writer has taken on, and the numbering of the reliable ones.

use std::collections::VecDeque;

use serde::Serialize;

use super::faults::Fault;
use super::frame::{self, Kind};

/// How many messages a queue has room for after a burst.
pub(super) const QUEUE_KEPT: usize = 1024;

pub(super) enum Entry<M> {
    BestEffort(M),
    Reliable(M),
}

impl<M: Serialize> Entry<M> {
    /// `None` if it cannot be encoded.
    pub(super) fn encoded_bytes(&self) -> Option<usize> {
        let (Self::BestEffort(message) | Self::Reliable(message)) = self;
        postcard::experimental::serialized_size(message).ok()
    }

    pub(super) fn is_reliable(&self) -> bool {
        matches!(self, Self::Reliable(_))
    }
}

pub(super) struct Backlog<M> {
    /// Not yet encoded, and so without numbers.
    waiting: VecDeque<Entry<M>>,
    /// Numbered from `acknowledged + 1`. Keeping messages, not frames, spares a copy of each body.
    kept: VecDeque<M>,
    acknowledged: u64,
    /// How many of `kept` have been encoded for the present connection.
    sent: usize,
}

impl<M: Serialize> Backlog<M> {
    pub(super) fn new() -> Self {
        Self { waiting: VecDeque::new(), kept: VecDeque::new(), acknowledged: 0, sent: 0 }
    }

    /// Takes all of `entries`, once the last that it took are encoded.
    pub(super) fn refill(&mut self, entries: &mut VecDeque<Entry<M>>) {
        if self.waiting.is_empty() {
            std::mem::swap(&mut self.waiting, entries);
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.kept.len() || !self.waiting.is_empty()
    }

    pub(super) fn awaits_ack(&self) -> bool {
        !self.kept.is_empty()
    }

    /// Appends the next frame, if there is one. A message that fails is dropped and takes no number.
    pub(super) fn encode_next(&mut self, out: &mut Vec<u8>, max_bytes: usize) -> Result<(), Fault> {
        let number = self.acknowledged + self.sent as u64 + 1;
        if let Some(message) = self.kept.get(self.sent) {
            self.sent += 1;
            return frame::encode(out, Kind::Reliable, number, message, max_bytes);
        }
        match self.waiting.pop_front() {
            Some(Entry::BestEffort(message)) => {
                frame::encode(out, Kind::BestEffort, 0, &message, max_bytes)?;
            }
            Some(Entry::Reliable(message)) => {
                frame::encode(out, Kind::Reliable, number, &message, max_bytes)?;
                self.kept.push_back(message);
                self.sent += 1;
            }
            None => {}
        }
        Ok(())
    }

    /// Frees the messages up to `number`, which an earlier connection may have carried.
    pub(super) fn acknowledge(&mut self, number: u64) -> Result<(), Fault> {
        let count = number.saturating_sub(self.acknowledged) as usize;
        if count > self.kept.len() {
            return Err(Fault::Garbage);
        }
        self.release(count);
        Ok(())
    }

    fn release(&mut self, count: usize) {
        self.kept.drain(..count);
        self.acknowledged += count as u64;
        self.sent = self.sent.saturating_sub(count);
    }

    /// The connection has broken, and the next starts with what is unacknowledged.
    pub(super) fn rewind(&mut self) {
        self.waiting.retain(Entry::is_reliable);
        self.sent = 0;
    }

    pub(super) fn drop_reliable(&mut self) {
        self.waiting.retain(|entry| !entry.is_reliable());
        self.release(self.kept.len());
        self.shrink(0);
    }

    pub(super) fn shrink(&mut self, room: usize) {
        self.waiting.shrink_to(room);
        self.kept.shrink_to(room);
    }
}

#[cfg(test)]
mod tests {
    use super::Entry::{BestEffort, Reliable};
    use super::*;
    use crate::runtime::links::frame::Decoder;

    /// The next frames, each as its number and text.
    fn take(backlog: &mut Backlog<&str>, count: usize) -> Vec<String> {
        let (mut out, mut decoder) = (Vec::new(), Decoder::new(9));
        (0..count).for_each(|_| _ = backlog.encode_next(&mut out, 9));
        decoder.push(&out);
        let next = || {
            let frame = decoder.next_frame().unwrap()?;
            Some(format!("{}{}", frame.number, postcard::from_bytes::<&str>(frame.body?).unwrap()))
        };
        std::iter::from_fn(next).collect()
    }

    fn backlog_of<const N: usize>(entries: [Entry<&str>; N]) -> Backlog<&str> {
        let mut backlog = Backlog::new();
        backlog.refill(&mut entries.into());
        backlog
    }

    #[test]
    fn after_a_break_only_unacknowledged_reliable_messages_go_and_keep_their_numbers() {
        let mut backlog = backlog_of([
            Reliable("a"),
            BestEffort("b"),
            Reliable("c"),
            BestEffort("d"),
            Reliable("e"),
        ]);
        assert_eq!(take(&mut backlog, 3), ["1a", "0b", "2c"]);
        backlog.acknowledge(1).unwrap();
        backlog.rewind();
        assert_eq!(take(&mut backlog, 9), ["2c", "3e"]);
        backlog.rewind();
        backlog.acknowledge(2).unwrap();
        assert_eq!(take(&mut backlog, 9), ["3e"]);
        assert!(backlog.acknowledge(4).is_err());
    }

    #[test]
    fn a_message_that_is_too_large_leaves_no_gap() {
        let mut backlog = backlog_of([Reliable("far too large"), Reliable("a")]);
        assert_eq!(take(&mut backlog, 9), ["1a"]);
    }

    #[test]
    fn a_late_ack_of_dropped_messages_is_harmless() {
        let mut backlog = backlog_of([Reliable("a"), Reliable("b"), BestEffort("c")]);
        assert_eq!(take(&mut backlog, 1), ["1a"]);
        backlog.drop_reliable();
        backlog.acknowledge(1).unwrap();
        assert_eq!(take(&mut backlog, 9), ["0c"]);
    }
}
