//! Keeping replicated queues from growing while a node's disk is full.
//!
//! Publishers are blocked then, but dead letters, delayed messages and traces still come, and every copy
//! must store what its leader takes. So a batch of those keeps its sender's window until each of its queues
//! is as short again as it was. They move on as fast as their queues are consumed, as on a single broker.
//! While a copy is [choked](crate::store::Store::is_choked), no window comes back at all.

use std::rc::Rc;

use crate::base::ids::{IdMap, QueueId};
use crate::command::Publisher;
use crate::command::outbox::Outbox;

/// A part of a window, which all the queues of a batch hold.
struct Window {
    publisher: Publisher,
    bytes: usize,
}

struct Hold {
    /// How many messages the queue had before the batch.
    length: u64,
    window: Rc<Window>,
}

impl Hold {
    fn release(self, outbox: &mut Outbox) {
        if let Some(Window { publisher, bytes }) = Rc::into_inner(self.window) {
            outbox.return_window(publisher, bytes);
        }
    }
}

#[derive(Default)]
pub(super) struct Growth {
    /// Each queue's are in rising order of length, and it has at least one.
    holds: IdMap<QueueId, Vec<Hold>>,
    is_choked: bool,
}

impl Growth {
    /// Whether a batch must be held that has left a queue with `length` in place of `before`.
    pub(super) fn must_hold(&self, before: u64, length: u64) -> bool {
        length > before || self.is_choked && length > 0
    }

    /// For a batch whose queues have had these lengths before it.
    pub(super) fn hold(&mut self, publisher: Publisher, bytes: usize, queues: Vec<(QueueId, u64)>) {
        let window = Rc::new(Window { publisher, bytes });
        for (queue, length) in queues {
            let holds = self.holds.entry(queue).or_default();
            let index = holds.partition_point(|it| it.length <= length);
            holds.insert(index, Hold { length, window: window.clone() });
        }
    }

    /// Returns the queues whose lengths are to be noted anew.
    pub(super) fn set_choked(&mut self, is_choked: bool) -> Vec<QueueId> {
        self.is_choked = is_choked;
        self.holds.keys().copied().filter(|_| !is_choked).collect()
    }

    #[inline]
    pub(super) fn has(&self, queue: QueueId) -> bool {
        !self.holds.is_empty() && self.holds.contains_key(&queue)
    }

    pub(super) fn note_length(&mut self, queue: QueueId, length: u64, outbox: &mut Outbox) {
        let Some(holds) = self.holds.get_mut(&queue).filter(|_| !self.is_choked) else { return };
        while let Some(hold) = holds.pop_if(|it| it.length >= length) {
            hold.release(outbox);
        }
        if holds.is_empty() {
            self.holds.remove(&queue);
        }
    }

    /// The queue is gone, or is no longer led here.
    pub(super) fn forget(&mut self, queue: QueueId, outbox: &mut Outbox) {
        self.holds.remove(&queue).into_iter().flatten().for_each(|hold| hold.release(outbox));
    }

    /// The disks have room again.
    pub(super) fn release_all(&mut self, outbox: &mut Outbox) {
        let holds = std::mem::take(&mut self.holds).into_values().flatten();
        holds.for_each(|hold| hold.release(outbox));
    }

    pub(super) fn len(&self) -> usize {
        self.holds.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;
    use crate::command::{Command, ToShard};

    #[test]
    fn a_window_comes_back_once_every_queue_of_its_batch_is_as_short_as_before() {
        let (mut growth, outbox) = (Growth::default(), &mut Outbox::new(ShardId(0), 1));
        let (source, one, other) =
            (Publisher::Forwarder(ShardId(0), QueueId(1)), QueueId(2), QueueId(3));
        growth.hold(source, 100, vec![(one, 5), (other, 0)]);
        growth.hold(source, 7, vec![(one, 8)]);
        let mut returned_at = |queue, length| {
            growth.note_length(queue, length, outbox);
            match outbox.next_local() {
                Some(Command::Shard(ToShard::PublishWindow { bytes, .. })) => bytes,
                _ => 0,
            }
        };
        assert_eq!([9, 8, 5].map(|length| returned_at(one, length)), [0, 7, 0]);
        assert_eq!(returned_at(other, 0), 100);
        assert_eq!(growth.len(), 0);
    }

    #[test]
    fn no_window_comes_back_while_a_copy_is_choked() {
        let (mut growth, outbox) = (Growth::default(), &mut Outbox::new(ShardId(0), 1));
        growth.hold(Publisher::Forwarder(ShardId(0), QueueId(1)), 100, vec![(QueueId(2), 5)]);
        growth.set_choked(true);
        growth.note_length(QueueId(2), 0, outbox);
        assert!(growth.must_hold(5, 5) && !outbox.has_local());
        assert_eq!(growth.set_choked(false), [QueueId(2)]);
    }
}
