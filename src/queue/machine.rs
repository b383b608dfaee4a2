//! The three types of queue, and the operations that more than one of them has.

use super::common::Common;
use super::context::Context;
use super::credit::Credit;
use super::deduplication::{Deduplicator, Part};
use super::delay::DelayBuffer;
use super::incoming::IncomingBatch;
use super::outgoing::Outgoing;
use super::stream::Stream;
use super::work::WorkQueue;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConsumerAddr, SessionAddr};
use crate::command::{Settlement, Subscription};
use crate::message::Batch;
use crate::store::Store;
use crate::topology::{QueueDef, QueueKind};

pub(super) enum Machine {
    Work(WorkQueue),
    Stream(Stream),
    Delay(DelayBuffer),
}

/// The error for an operation that the type of the queue does not have.
pub(super) fn unsupported(operation: &str, def: &QueueDef) -> Error {
    ErrorKind::PreconditionFailed
        .because(format_args!("{operation} not supported by {}", def.resource()))
}

impl Machine {
    pub(super) fn new(def: &QueueDef) -> Self {
        match def.kind {
            _ if def.hidden_queue_of.is_some() => Self::Delay(DelayBuffer::default()),
            QueueKind::Stream => Self::Stream(Stream::default()),
            QueueKind::Classic | QueueKind::Quorum => Self::Work(WorkQueue::new(def)),
        }
    }

    #[inline]
    pub(super) fn enqueue(
        &mut self,
        batch: Batch,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) {
        match common.def.settings.deduplication {
            None => self.admit(batch, 0, incoming, common, cx),
            Some(_) => self.admit_unseen(batch, incoming, common, cx),
        }
    }

    /// Admits the messages that are no duplicates.
    fn admit_unseen(
        &mut self,
        batch: Batch,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let def = common.def.clone();
        let is_durable = common.lanes.stores_offered(batch.meta, incoming.offer);
        let mut deduplicator = Deduplicator::new(batch, &def, is_durable);
        while let Some((index, part)) = deduplicator
            .next_part(|id| matches!(&*self, Self::Delay(it) if it.awaits_resend(id)), cx)
        {
            match (part, &mut *self) {
                (Part::Unseen { batch, ids }, _) => {
                    self.admit(batch, index, incoming, common, cx);
                    deduplicator.remember(index, ids, incoming, cx.store);
                }
                (Part::Duplicate(id), machine) => {
                    incoming.duplicates.insert(index..index + 1);
                    if let Some(sender) = &mut incoming.sender {
                        cx.store.await_original(def.id, id, sender);
                    }
                    if let Self::Delay(buffer) = machine {
                        buffer.confirm_with_original(&id, index, incoming);
                    }
                }
                (Part::Unremembered, _) => {
                    incoming.refused.insert(index..index + 1);
                    let what = "refuses messages with new deduplication ids";
                    cx.store.warn_of_shortage(def.resource(), what, cx.now_ms);
                }
            }
        }
    }

    /// Takes a part of the incoming batch. `index` is that of the part's first message.
    #[inline]
    fn admit(
        &mut self,
        part: Batch,
        index: u64,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) {
        match self {
            Self::Work(work) => work.admit(part, index, incoming, common, cx),
            Self::Stream(_) => _ = common.lanes.append(&common.def, part, incoming, cx),
            Self::Delay(buffer) => buffer.admit(part, index, incoming, common, cx),
        }
    }

    #[inline]
    pub(super) fn settle(
        &mut self,
        session: SessionAddr,
        settlement: Settlement,
        common: &mut Common,
        cx: &mut Context,
    ) {
        settlement.count(&mut common.counts);
        let Settlement { consumer, range, outcome } = settlement;
        if let Some(id) = consumer {
            self.update_credit(ConsumerAddr { session, id }, |it| it.settle(range.count()));
        }
        // To a stream, a settlement of any kind is only credit.
        if let Self::Work(work) = self {
            work.settle(session, range, outcome, common, cx);
        }
    }

    /// Whether a consumer would get a message that came now before any other, and free its memory.
    pub(super) fn is_awaited(&self, common: &Common, store: &Store) -> bool {
        matches!(self, Self::Work(_))
            && self.consumer_count() > 0
            && common.lanes.live_count(store) == 0
    }

    /// How many messages a client is told that the queue has.
    pub(super) fn length(&self, common: &Common, store: &Store) -> u64 {
        match self {
            Self::Work(work) => work.length(common),
            Self::Stream(_) | Self::Delay(_) => common.lanes.live_count(store),
        }
    }

    pub(super) fn add_consumer(
        &mut self,
        session: SessionAddr,
        terms: Subscription,
        common: &mut Common,
        store: &mut Store,
    ) -> Result<(), Error> {
        let addr = ConsumerAddr { session, id: terms.id };
        match self {
            Self::Work(work) => work.consumers_mut().add(addr, &terms, &common.def),
            Self::Stream(stream) => stream.add_consumer(addr, terms, common, store),
            Self::Delay(_) => Err(unsupported("basic.consume", &common.def)),
        }
    }

    /// Returns whether there was such a consumer.
    pub(super) fn remove_consumer(&mut self, addr: ConsumerAddr) -> bool {
        match self {
            Self::Work(work) => work.consumers_mut().remove(addr),
            Self::Stream(stream) => stream.remove_consumer(addr),
            Self::Delay(_) => false,
        }
    }

    pub(super) fn remove_consumers(
        &mut self,
        is_meant: impl Fn(&ConsumerAddr) -> bool,
    ) -> Vec<ConsumerAddr> {
        let mut removed = Vec::new();
        self.for_each_consumer(|addr, _| removed.extend(Some(addr).filter(&is_meant)));
        removed.iter().for_each(|&addr| _ = self.remove_consumer(addr));
        removed
    }

    pub(super) fn for_each_consumer(&self, visit: impl FnMut(ConsumerAddr, &Credit)) {
        match self {
            Self::Work(work) => work.consumers().set().for_each(visit),
            Self::Stream(stream) => stream.consumers().for_each(visit),
            Self::Delay(_) => {}
        }
    }

    pub(super) fn consumer_count(&self) -> usize {
        match self {
            Self::Work(work) => work.consumers().set().len(),
            Self::Stream(stream) => stream.consumers().len(),
            Self::Delay(_) => 0,
        }
    }

    pub(super) fn has_had_consumers(&self) -> bool {
        match self {
            Self::Work(work) => work.consumers().set().has_had_any(),
            Self::Stream(stream) => stream.consumers().has_had_any(),
            Self::Delay(_) => false,
        }
    }

    /// Changes a consumer's credit, unless the consumer has left.
    #[inline]
    pub(super) fn update_credit(&mut self, addr: ConsumerAddr, change: impl FnOnce(&mut Credit)) {
        match self {
            Self::Work(work) => work.consumers_mut().update_credit(addr, change),
            Self::Stream(stream) => stream.update_credit(addr, change),
            Self::Delay(_) => {}
        }
    }

    /// Notes that no credit from the consumer's session is about to arrive.
    pub(super) fn stop_awaiting_credit(&mut self, addr: ConsumerAddr) {
        if let Self::Work(work) = self {
            work.consumers_mut().stop_awaiting_credit(addr);
        }
    }

    /// Hands the shard the messages that are to go to other queues.
    #[inline]
    pub(super) fn forward(&mut self, common: &mut Common, cx: &mut Context) {
        match self {
            Self::Work(work) => work.dead_letters_mut().forward(common, cx),
            Self::Stream(_) => {}
            Self::Delay(buffer) => buffer.forward(common, cx),
        }
    }

    pub(super) fn outgoing(&self) -> Option<&Outgoing> {
        match self {
            Self::Work(work) => Some(work.dead_letters().outgoing()),
            Self::Stream(_) => None,
            Self::Delay(buffer) => Some(buffer.outgoing()),
        }
    }

    pub(super) fn has_transient_outgoing(&self) -> bool {
        self.outgoing().is_some_and(Outgoing::has_transient)
    }

    pub(super) fn refused_outgoing_count(&self) -> u64 {
        self.outgoing().map_or(0, Outgoing::refused_count)
    }
}
