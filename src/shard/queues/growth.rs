//! Keeping replicated queues from growing while a node's disk is full.
//!
//! Publishers are blocked then, but dead letters, delayed messages and traces still come, and every copy
//! must store what its leader takes. So a batch of those keeps its sender's window until each of its queues
//! is as short again as it was. They move on as fast as their queues are consumed, as on a single broker.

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
}

impl Growth {
    /// For a batch that has made these queues longer than these lengths.
    pub(super) fn hold(&mut self, publisher: Publisher, bytes: usize, grown: Vec<(QueueId, u64)>) {
        let window = Rc::new(Window { publisher, bytes });
        for (queue, length) in grown {
            self.holds.entry(queue).or_default().push(Hold { length, window: window.clone() });
        }
    }

    #[inline]
    pub(super) fn has(&self, queue: QueueId) -> bool {
        !self.holds.is_empty() && self.holds.contains_key(&queue)
    }

    /// A queue that is gone has the length 0.
    pub(super) fn note_length(&mut self, queue: QueueId, length: u64, outbox: &mut Outbox) {
        let Some(holds) = self.holds.get_mut(&queue) else { return };
        while let Some(hold) = holds.pop_if(|it| it.length >= length) {
            hold.release(outbox);
        }
        if holds.is_empty() {
            self.holds.remove(&queue);
        }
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
}
