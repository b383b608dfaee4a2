//! An open transaction: publishes and settlements that wait in their session until the commit.
//!
//! As in RabbitMQ, a message is routed when it is published, and a commit is not atomic.
//! `sliced.rs` carries it out.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::consuming::Tags;
use super::publishing::{Disposition, Publishing};
use super::{Client, Context};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::QueueAddr;
use crate::base::limits::{ENQUEUE_STEPS, TURN_ROUTE_STEPS};
use crate::command::Outcome;
use crate::message::BatchMeta;
use crate::topology::Topology;

/// One message, and where its frames and its queues lie in its slice.
struct Publish {
    disposition: Disposition,
    meta: BatchMeta,
    /// Empty for a large message.
    frames: Range<usize>,
    queues: Range<usize>,
}

/// As many publishes as a commit sends in one turn.
#[derive(Default)]
pub(super) struct PublishSlice {
    publishes: Vec<Publish>,
    frames: Vec<u8>,
    /// A large message is the last of its slice, and stays in its own buffer.
    leased: Option<Bytes>,
    queues: Vec<QueueAddr>,
}

impl PublishSlice {
    fn bytes(&self) -> usize {
        self.frames.len() + size_of_val(&self.publishes[..]) + size_of_val(&self.queues[..])
    }

    fn unstage(&self, client: &mut Client, cx: &mut Context) {
        client.staging.unstage(self.bytes(), &mut cx.gauges);
        client.staging.unstage_large(self.leased.as_ref().map_or(0, Bytes::len), &mut cx.gauges);
    }

    fn is_full(&self, cx: &Context) -> bool {
        self.leased.is_some()
            || self.frames.len() >= cx.budget.read_bytes
            || ENQUEUE_STEPS * self.queues.len() >= TURN_ROUTE_STEPS
    }

    /// Whether one of its messages has lost a queue that it was routed to.
    fn lacks_queues(&self, topology: &Topology) -> bool {
        let is_gone =
            |queue: &QueueAddr| topology.queue(queue.id()).is_none_or(|it| it.is_retired());
        let mut queued = self.publishes.iter().filter(|it| it.disposition == Disposition::Queued);
        queued.any(|it| self.queues[it.queues.clone()].iter().any(is_gone))
    }

    /// Returns how many receipts will come for it.
    pub(super) fn send(
        self,
        publishing: &mut Publishing,
        client: &mut Client,
        cx: &mut Context,
    ) -> usize {
        self.unstage(client, cx);
        cx.batcher.set_leased(self.leased.clone());
        for Publish { disposition, meta, frames, queues } in self.publishes {
            cx.routes.queues.clear();
            cx.routes.queues.extend_from_slice(&self.queues[queues]);
            let leased = self.leased.as_deref().filter(|_| frames.is_empty());
            publishing.dispose(
                disposition,
                meta,
                leased.unwrap_or(&self.frames[frames]),
                client,
                cx,
            );
        }
        cx.batcher.set_leased(None);
        publishing.send_committed(client, cx)
    }
}

/// What a transaction held when it ended.
#[derive(Default)]
pub(super) struct Contents {
    pub slices: VecDeque<PublishSlice>,
    /// Their tags are reserved, so there are no more of these than unacknowledged deliveries.
    pub settlements: VecDeque<(Tags, Outcome)>,
}

#[derive(Default)]
pub(super) struct Transaction {
    contents: Contents,
}

impl Transaction {
    pub(super) fn check_queues(&self, topology: &Topology) -> Result<(), Error> {
        if self.contents.slices.iter().any(|slice| slice.lacks_queues(topology)) {
            let reason =
                "failed to deliver message: one of its queues was deleted after it was published";
            return Err(ErrorKind::ResourceExhausted.because(reason));
        }
        Ok(())
    }

    pub(super) fn has_publishes(&self) -> bool {
        !self.contents.slices.is_empty()
    }

    pub(super) fn publish_count(&self) -> usize {
        self.contents.slices.iter().map(|slice| slice.publishes.len()).sum()
    }

    pub(super) fn settlement_count(&self) -> usize {
        self.contents.settlements.len()
    }

    /// Keeps a message for the queues in [`Context::routes`].
    pub(super) fn add_publish(
        &mut self,
        disposition: Disposition,
        meta: BatchMeta,
        frames: &[u8],
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let slices = &mut self.contents.slices;
        let mut slice = slices.pop_back_if(|last| !last.is_full(cx)).unwrap_or_default();
        let (before, frames_at, queues_at) =
            (slice.bytes(), slice.frames.len(), slice.queues.len());
        slice.leased = cx.batcher.leased(frames).cloned();
        match slice.leased {
            Some(_) => client.staging.stage_large(frames.len()),
            None => slice.frames.extend_from_slice(frames),
        }
        slice.queues.extend_from_slice(&cx.routes.queues);
        let (frames, queues) = (frames_at..slice.frames.len(), queues_at..slice.queues.len());
        slice.publishes.push(Publish { disposition, meta, frames, queues });
        if slice.is_full(cx) {
            slice.frames.shrink_to_fit();
            slice.publishes.shrink_to_fit();
        }
        client.staging.stage(slice.bytes() - before, &mut cx.gauges);
        // A large message was checked before it came, and is still counted as arriving.
        let checked =
            if slice.leased.is_some() { Ok(()) } else { client.staging.check_room(0, cx) };
        slices.push_back(slice);
        checked
    }

    pub(super) fn add_settlement(&mut self, tags: Tags, outcome: Outcome) {
        self.contents.settlements.push_back((tags, outcome));
    }

    /// Ends the transaction, and begins the next. Each slice stays staged until it is sent.
    pub(super) fn take(&mut self) -> Contents {
        std::mem::take(&mut self.contents)
    }

    /// The same with nothing sent. Returns whether it had any settlements.
    pub(super) fn discard(&mut self, client: &mut Client, cx: &mut Context) -> bool {
        let Contents { slices, settlements } = self.take();
        slices.iter().for_each(|slice| slice.unstage(client, cx));
        !settlements.is_empty()
    }
}
