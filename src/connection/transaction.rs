//! `tx.*`: publishes and settlements wait in the channel until the commit.
//!
//! As in RabbitMQ, a message is routed when it is published, and a commit is not atomic. Its
//! settlements wait until its publishes are safe, so a crash can repeat a message but not lose it.

use std::collections::VecDeque;
use std::ops::Range;

use super::channel::Channel;
use super::chore::Chore;
use super::publish::Fate;
use super::unacked::{Action, Tags};
use super::waiting::Then;
use super::{Context, Link};
use crate::base::ids::{IdSet, QueueAddr};
use crate::base::limits::{ENQUEUE_STEPS, SOCKET_BATCH_BYTES, TURN_ROUTE_STEPS};
use crate::command::Outcome;
use crate::command::batcher::Input;
use crate::message::BatchMeta;
use crate::protocol::amqp091::codec::method::{TxRollbackOk, TxSelectOk};
use crate::protocol::amqp091::codec::{Exception, ReplyCode};
use crate::topology::Topology;

struct Deferred {
    fate: Fate,
    meta: BatchMeta,
    frames: Range<usize>,
    queues: Range<usize>,
}

/// As many publishes as a commit sends in one turn.
#[derive(Default)]
pub(super) struct Part {
    publishes: Vec<Deferred>,
    frames: Vec<u8>,
    queues: Vec<QueueAddr>,
}

impl Part {
    fn bytes(&self) -> usize {
        self.frames.len() + size_of_val(&self.publishes[..]) + size_of_val(&self.queues[..])
    }

    /// Whether one of its messages has lost all the queues that it was routed to.
    fn has_homeless(&self, topology: &Topology) -> bool {
        let is_gone = |queue: &QueueAddr| topology.queue(queue.id()).is_none();
        let mut queued = self.publishes.iter().filter(|it| matches!(it.fate, Fate::Queued));
        queued.any(|it| self.queues[it.queues.clone()].iter().all(is_gone))
    }

    fn is_full(&self) -> bool {
        self.frames.len() >= SOCKET_BATCH_BYTES
            || ENQUEUE_STEPS * self.queues.len() >= TURN_ROUTE_STEPS
    }
}

#[derive(Default)]
pub(super) struct Transaction {
    parts: VecDeque<Part>,
    staged_bytes: usize,
    /// Their tags are reserved, so there are no more of these than unacknowledged deliveries.
    settlements: VecDeque<(Tags, Outcome)>,
}

impl Transaction {
    pub(super) fn uncommitted(&self) -> [usize; 2] {
        [self.parts.iter().map(|part| part.publishes.len()).sum(), self.settlements.len()]
    }

    /// Returns how many bytes it had staged.
    pub(super) fn clear(&mut self) -> usize {
        std::mem::take(self).staged_bytes
    }
}

impl Channel {
    pub(super) fn select_transactions(&mut self, link: &mut Link) -> Result<(), Exception> {
        if self.confirms.is_some() {
            return Err(
                ReplyCode::PreconditionFailed.because("cannot switch from confirm to tx mode")
            );
        }
        self.transaction.get_or_insert_default();
        link.output.method(self.addr.number, &TxSelectOk {});
        Ok(())
    }

    fn open_transaction(&mut self) -> Result<&mut Transaction, Exception> {
        let refusal = || ReplyCode::PreconditionFailed.because("channel is not transactional");
        self.transaction.as_deref_mut().ok_or_else(refusal)
    }

    /// Keeps a message for the queues in `cx.routes`.
    pub(super) fn defer(
        &mut self,
        fate: Fate,
        meta: BatchMeta,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let open = self.open_transaction()?;
        let mut part = open.parts.pop_back_if(|last| !last.is_full()).unwrap_or_default();
        let (before, frames_at, queues_at) = (part.bytes(), part.frames.len(), part.queues.len());
        part.frames.extend_from_slice(frames);
        part.queues.extend_from_slice(&cx.routes.queues);
        let (frames, queues) = (frames_at..part.frames.len(), queues_at..part.queues.len());
        part.publishes.push(Deferred { fate, meta, frames, queues });
        if part.is_full() {
            part.frames.shrink_to_fit();
        }
        open.staged_bytes += part.bytes() - before;
        link.stage(part.bytes() - before, cx);
        open.parts.push_back(part);
        link.check_staged(cx)
    }

    /// Keeps a settlement. Returns false if its tags are unknown.
    pub(super) fn reserve(&mut self, tags: Tags, outcome: Outcome, cx: &mut Context) -> bool {
        let Some(tags) = self.unacked.pin(tags) else { return true };
        let is_known = self.unacked.apply(tags, Action::Reserve, &mut cx.gauges, |_, _| {});
        if let (Some(open), true) = (&mut self.transaction, is_known) {
            open.settlements.push_back((tags, outcome));
        }
        is_known
    }

    pub(super) fn commit(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Exception> {
        let Transaction { parts, staged_bytes, settlements } =
            std::mem::take(self.open_transaction()?);
        link.unstage(staged_bytes, cx);
        if parts.iter().any(|part| part.has_homeless(&cx.routing.topology)) {
            let reason = "failed to deliver message: its queue was deleted after it was published";
            return Err(ReplyCode::ResourceError.because(reason));
        }
        let chore =
            Chore { parts, settlements, to_sync: Some(IdSet::default()), ..Chore::default() };
        self.begin_chore(chore, Then::Commit);
        self.go_on(link, cx)
    }

    pub(super) fn publish_part(&mut self, part: Part, link: &mut Link, cx: &mut Context) {
        for Deferred { fate, meta, frames, queues } in part.publishes {
            cx.routes.queues.clear();
            cx.routes.queues.extend_from_slice(&part.queues[queues]);
            self.dispose(fate, meta, &part.frames[frames], link, cx);
        }
        self.send_batches(&Input::default(), link, cx);
    }

    pub(super) fn roll_back(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Exception> {
        let Transaction { staged_bytes, settlements, .. } =
            std::mem::take(self.open_transaction()?);
        link.unstage(staged_bytes, cx);
        if !settlements.is_empty() {
            self.unacked.drop_reservations();
        }
        link.output.method(self.addr.number, &TxRollbackOk {});
        Ok(())
    }
}
