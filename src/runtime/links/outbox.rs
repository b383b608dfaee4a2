//! Where any thread leaves messages for one channel to one incarnation. It outlives connections.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;

use super::backlog::{Backlog, Entry, QUEUE_KEPT};
use super::faults::Fault;
use super::lock;
use super::pen::Pen;

/// If the writer is asleep, the sender writes a message up to this size itself. Waking a thread takes
/// longer than encrypting that much.
const DIRECT_BYTES_MAX: usize = 16 << 10;

pub(super) struct Outbox<M> {
    /// Locked before `queue`. Senders only try it, so they never wait for encoding.
    desk: Mutex<Desk<M>>,
    queue: Mutex<Queue<M>>,
}

struct Desk<M> {
    backlog: Backlog<M>,
    pen: Option<Pen>,
}

struct Queue<M> {
    entries: VecDeque<Entry<M>>,
    /// The eventfd of the one writer, while there is a connection.
    writer: Option<Arc<OwnedFd>>,
    is_writer_asleep: bool,
}

/// What the writer is to do.
pub(super) enum Next {
    Write,
    AwaitRoom,
    /// Or until it is woken.
    SleepUntil(Instant),
}

impl<M: Serialize> Outbox<M> {
    pub(super) fn new() -> Self {
        let queue = Queue { entries: VecDeque::new(), writer: None, is_writer_asleep: false };
        Self { desk: Desk { backlog: Backlog::new(), pen: None }.into(), queue: queue.into() }
    }

    pub(super) fn push(&self, entry: Entry<M>) {
        let mut queue = lock(&self.queue);
        let is_small = queue.is_writer_asleep
            && entry.encoded_bytes().is_some_and(|it| it <= DIRECT_BYTES_MAX);
        if queue.writer.is_some() || entry.is_reliable() {
            queue.entries.push_back(entry);
        }
        if std::mem::take(&mut queue.is_writer_asleep)
            && let Some(eventfd) = queue.writer.clone()
        {
            drop(queue);
            if !(is_small && self.write_directly()) {
                rustix::io::write(&eventfd, &1u64.to_ne_bytes())
                    .expect("the count is far from full");
            }
        }
    }

    /// Returns whether the writer may sleep on. If the connection has broken, it will meet that too.
    fn write_directly(&self) -> bool {
        let Ok(mut desk) = self.desk.try_lock() else { return false };
        let is_alone = lock(&self.queue).entries.len() == 1;
        is_alone && matches!(self.write_at(&mut desk, |_| {}), Ok(Next::SleepUntil(_)))
    }

    /// See [`Pen::write`].
    pub(super) fn write(&self, report: impl Fn(&Fault)) -> Result<Next, Fault> {
        self.write_at(&mut lock(&self.desk), report)
    }

    fn write_at(&self, desk: &mut Desk<M>, report: impl Fn(&Fault)) -> Result<Next, Fault> {
        let Desk { backlog, pen: Some(pen) } = desk else { return Err(Fault::Broken) };
        let mut queue = lock(&self.queue);
        backlog.refill(&mut queue.entries);
        queue.is_writer_asleep = false;
        drop(queue);
        pen.write(backlog, report)?;
        let mut queue = lock(&self.queue);
        queue.is_writer_asleep = pen.is_done() && !backlog.has_unsent() && queue.entries.is_empty();
        Ok(match queue.is_writer_asleep {
            true => Next::SleepUntil(pen.keep_alive_at()),
            false if pen.is_blocked() => Next::AwaitRoom,
            false => Next::Write,
        })
    }

    pub(super) fn read_acks(&self) -> Result<(), Fault> {
        let Desk { backlog, pen } = &mut *lock(&self.desk);
        pen.as_mut().ok_or(Fault::Broken)?.read_acks(backlog)
    }

    /// False if there is a writer already.
    pub(super) fn attach(&self, eventfd: &Arc<OwnedFd>) -> bool {
        Arc::ptr_eq(lock(&self.queue).writer.get_or_insert_with(|| eventfd.clone()), eventfd)
    }

    /// The attached writer's connection is ready.
    pub(super) fn connect(&self, pen: Pen) {
        lock(&self.desk).pen = Some(pen);
    }

    pub(super) fn detach(&self) {
        let (mut desk, mut queue) = (lock(&self.desk), lock(&self.queue));
        desk.backlog.rewind();
        queue.entries.retain(Entry::is_reliable);
        (desk.pen, queue.writer, queue.is_writer_asleep) = (None, None, false);
    }

    pub(super) fn drop_reliable(&self) {
        let (mut desk, mut queue) = (lock(&self.desk), lock(&self.queue));
        desk.backlog.drop_reliable();
        queue.entries.retain(|entry| !entry.is_reliable());
        queue.entries.shrink_to_fit();
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        let (desk, queue) = (lock(&self.desk), lock(&self.queue));
        !desk.backlog.has_unsent() && !desk.backlog.awaits_ack() && queue.entries.is_empty()
    }

    pub(super) fn shrink(&self) {
        let mut desk = lock(&self.desk);
        desk.backlog.shrink(QUEUE_KEPT);
        desk.pen.iter_mut().for_each(Pen::shrink);
        lock(&self.queue).entries.shrink_to(QUEUE_KEPT);
    }
}
