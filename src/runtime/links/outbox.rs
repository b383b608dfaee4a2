//! Where any thread leaves messages for one channel to one incarnation. It outlives connections.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;

use super::backlog::{Backlog, Entry, QUEUE_KEPT};
use super::lock;

pub(super) struct Outbox<M> {
    /// Locked before `queue`. Senders never take it, so they do not wait for encoding.
    backlog: Mutex<Backlog<M>>,
    queue: Mutex<Queue<M>>,
}

struct Queue<M> {
    entries: VecDeque<Entry<M>>,
    /// The eventfd of the one writer, while there is a connection.
    writer: Option<Arc<OwnedFd>>,
    is_writer_asleep: bool,
}

impl<M: Serialize> Outbox<M> {
    pub(super) fn new() -> Self {
        let queue = Queue { entries: VecDeque::new(), writer: None, is_writer_asleep: false };
        Self { backlog: Backlog::new().into(), queue: queue.into() }
    }

    pub(super) fn push(&self, entry: Entry<M>) {
        let mut queue = lock(&self.queue);
        if queue.writer.is_some() || entry.is_reliable() {
            queue.entries.push_back(entry);
        }
        if std::mem::take(&mut queue.is_writer_asleep)
            && let Some(eventfd) = queue.writer.clone()
        {
            drop(queue);
            rustix::io::write(&eventfd, &1u64.to_ne_bytes()).expect("the count is far from full");
        }
    }

    /// False if there is a writer already.
    pub(super) fn attach(&self, eventfd: &Arc<OwnedFd>) -> bool {
        Arc::ptr_eq(lock(&self.queue).writer.get_or_insert_with(|| eventfd.clone()), eventfd)
    }

    pub(super) fn detach(&self) {
        let (mut backlog, mut queue) = (self.backlog(), lock(&self.queue));
        backlog.rewind();
        queue.entries.retain(Entry::is_reliable);
        queue.writer = None;
    }

    pub(super) fn backlog(&self) -> MutexGuard<'_, Backlog<M>> {
        lock(&self.backlog)
    }

    pub(super) fn refilled_backlog(&self) -> MutexGuard<'_, Backlog<M>> {
        let (mut backlog, mut queue) = (self.backlog(), lock(&self.queue));
        backlog.refill(&mut queue.entries);
        queue.is_writer_asleep = false;
        backlog
    }

    /// Whether the writer has nothing to send, in which case the next message wakes it.
    pub(super) fn may_sleep(&self) -> bool {
        let (backlog, mut queue) = (self.backlog(), lock(&self.queue));
        queue.is_writer_asleep = !backlog.has_unsent() && queue.entries.is_empty();
        queue.is_writer_asleep
    }

    pub(super) fn drop_reliable(&self) {
        let (mut backlog, mut queue) = (self.backlog(), lock(&self.queue));
        backlog.drop_reliable();
        queue.entries.retain(|entry| !entry.is_reliable());
        queue.entries.shrink_to_fit();
    }

    pub(super) fn shrink(&self) {
        self.backlog().shrink(QUEUE_KEPT);
        lock(&self.queue).entries.shrink_to(QUEUE_KEPT);
    }
}
