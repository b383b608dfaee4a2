//! An open transaction: publishes and settlements that wait in their session until the commit.
//!
//! As in RabbitMQ, a message is routed when it is published, and a commit is not atomic.
//! `sliced.rs` carries it out.

use std::collections::VecDeque;
use std::ops::Range;

use super::consuming::Tags;
use super::publishing::{Disposition, Publishing};
use super::{Client, Context};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::QueueAddr;
use crate::base::limits::{ENQUEUE_STEPS, SOCKET_BATCH_BYTES, TURN_ROUTE_STEPS};
use crate::command::Outcome;
use crate::message::BatchMeta;
use crate::topology::Topology;

/// One message, and where its frames and its queues lie in its slice.
struct Publish {
    disposition: Disposition,
    meta: BatchMeta,
    frames: Range<usize>,
    queues: Range<usize>,
}

/// As many publishes as a commit sends in one turn.
#[derive(Default)]
pub(super) struct PublishSlice {
    publishes: Vec<Publish>,
    frames: Vec<u8>,
    queues: Vec<QueueAddr>,
}

impl PublishSlice {
    fn bytes(&self) -> usize {
        self.frames.len() + size_of_val(&self.publishes[..]) + size_of_val(&self.queues[..])
    }

    fn is_full(&self) -> bool {
        self.frames.len() >= SOCKET_BATCH_BYTES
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
        for Publish { disposition, meta, frames, queues } in self.publishes {
            cx.routes.queues.clear();
            cx.routes.queues.extend_from_slice(&self.queues[queues]);
            publishing.dispose(disposition, meta, &self.frames[frames], client, cx);
        }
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

impl Contents {
    pub(super) fn check_queues(&self, topology: &Topology) -> Result<(), Error> {
        if self.slices.iter().any(|slice| slice.lacks_queues(topology)) {
            let reason =
                "failed to deliver message: one of its queues was deleted after it was published";
            return Err(ErrorKind::ResourceExhausted.because(reason));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Transaction {
    contents: Contents,
    staged_bytes: usize,
}

impl Transaction {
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
        let mut slice = slices.pop_back_if(|last| !last.is_full()).unwrap_or_default();
        let (before, frames_at, queues_at) =
            (slice.bytes(), slice.frames.len(), slice.queues.len());
        slice.frames.extend_from_slice(frames);
        slice.queues.extend_from_slice(&cx.routes.queues);
        let (frames, queues) = (frames_at..slice.frames.len(), queues_at..slice.queues.len());
        slice.publishes.push(Publish { disposition, meta, frames, queues });
        if slice.is_full() {
            slice.frames.shrink_to_fit();
        }
        self.staged_bytes += slice.bytes() - before;
        client.flow.stage(slice.bytes() - before, &mut cx.gauges);
        slices.push_back(slice);
        client.flow.check_staged(cx)
    }

    pub(super) fn add_settlement(&mut self, tags: Tags, outcome: Outcome) {
        self.contents.settlements.push_back((tags, outcome));
    }

    /// Ends the transaction, and begins the next.
    pub(super) fn take(&mut self, client: &mut Client, cx: &mut Context) -> Contents {
        let Self { contents, staged_bytes } = std::mem::take(self);
        client.flow.unstage(staged_bytes, &mut cx.gauges);
        contents
    }
}
