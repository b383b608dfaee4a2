//! Messages that queues have given up for the forwarder, and the window that bounds them.

use std::collections::VecDeque;

use crate::queue::Forward;

pub(in crate::shard) struct Forwards {
    /// What the queue that is acting adds to.
    fresh: Vec<Forward>,
    unrouted: VecDeque<Forward>,
    unrouted_bytes: usize,
    /// Sent, and not yet taken by queues.
    sent_bytes: usize,
    /// For those two together.
    window_bytes: usize,
    /// Set once the shard has told the others that it will send nothing more.
    is_halted: bool,
}

impl Forwards {
    pub(super) fn new(window_bytes: usize) -> Self {
        let (fresh, unrouted) = Default::default();
        Self { fresh, unrouted, unrouted_bytes: 0, sent_bytes: 0, window_bytes, is_halted: false }
    }

    /// How many more bytes of messages it takes from queues.
    #[inline]
    pub(super) fn room_bytes(&self) -> usize {
        if self.is_halted {
            0
        } else {
            self.window_bytes.saturating_sub(self.unrouted_bytes + self.sent_bytes)
        }
    }

    /// [`Forwards::take_fresh`] must follow.
    #[inline]
    pub(super) fn fresh(&mut self) -> &mut Vec<Forward> {
        &mut self.fresh
    }

    #[inline]
    pub(super) fn take_fresh(&mut self) {
        if !self.fresh.is_empty() {
            self.unrouted_bytes +=
                self.fresh.iter().map(|it| it.batch.frames().len()).sum::<usize>();
            self.unrouted.extend(self.fresh.drain(..));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unrouted.is_empty()
    }

    /// How many of the unrouted messages a restart would drop.
    pub(super) fn transient_count(&self) -> u64 {
        let ranges = self.unrouted.iter().map(|it| &it.outgoing.range);
        ranges.filter(|it| !it.lane.is_durable()).map(|it| it.count()).sum()
    }

    /// Whether it has messages to route, and the window to send them.
    #[inline]
    pub(in crate::shard) fn has_next(&self) -> bool {
        !self.is_empty() && self.sent_bytes < self.window_bytes && !self.is_halted
    }

    pub(in crate::shard) fn pop(&mut self) -> Forward {
        let forward = self.unrouted.pop_front().expect("it has a next");
        self.unrouted_bytes -= forward.batch.frames().len();
        forward
    }

    /// Takes back the part that one turn had no time for.
    pub(in crate::shard) fn put_back(&mut self, rest: Forward) {
        self.unrouted_bytes += rest.batch.frames().len();
        self.unrouted.push_front(rest);
    }

    pub(in crate::shard) fn take_window(&mut self, bytes: usize) {
        self.sent_bytes += bytes;
    }

    pub(in crate::shard) fn return_window(&mut self, bytes: usize) {
        self.sent_bytes = self.sent_bytes.strict_sub(bytes);
    }

    pub(in crate::shard) fn halt(&mut self) {
        self.is_halted = true;
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.sent_bytes + self.unrouted_bytes
    }
}
