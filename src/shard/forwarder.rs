//! Sending on what queues give up: dead letters, and what an exchange's hidden queue releases.

use std::collections::VecDeque;

use slab::Slab;

use super::Shard;
use super::reroute::Scratch;
use crate::base::ids::QueueId;
use crate::base::limits::{ENQUEUE_STEPS, SOCKET_BATCH_BYTES, TURN_ROUTE_STEPS};
use crate::base::settings::Budget;
use crate::command::batcher::{Frames, Input, PublishNumbers, numbers_at};
use crate::command::{Offer, Publisher, Receipt, ReceiptId};
use crate::message::Batch;
use crate::queue::{Forward, ForwardOutcome, OutgoingRange};

/// What rewriting a message takes, in steps of routing.
const REWRITE_STEPS: usize = 128;

/// A part of a [`Forward`], until every queue that it went to has answered.
struct Transfer {
    source: QueueId,
    departure: OutgoingRange,
    reception: ForwardOutcome,
    receipts: usize,
}

/// A batch of a transfer. Its numbers are sequence numbers in the source.
struct Flight {
    transfer: usize,
    numbers: PublishNumbers,
    shards: usize,
}

#[derive(Default)]
pub(super) struct Forwarder {
    /// Left by the queue that has just acted.
    pub fresh: Vec<Forward>,
    unrouted: VecDeque<Forward>,
    unrouted_bytes: usize,
    /// Its window: sent, and not yet taken by queues.
    sent_bytes: usize,
    /// The work that routing has taken in this turn.
    steps: usize,
    /// Set once the shard has told the others that it will send nothing more.
    is_halted: bool,
    transfers: Slab<Transfer>,
    flights: Slab<Flight>,
    pub scratch: Scratch,
    /// Dead letters that had nowhere to go, were refused, or went round in a cycle.
    pub dropped: u64,
}

impl Forwarder {
    /// How many more bytes of messages it takes from queues.
    pub(super) fn room_bytes(&self, budget: &Budget) -> usize {
        let room_bytes =
            budget.forwarding_bytes.saturating_sub(self.unrouted_bytes + self.sent_bytes);
        if self.is_halted { 0 } else { room_bytes }
    }

    pub(super) fn take_fresh(&mut self) {
        self.unrouted_bytes += self.fresh.iter().map(|it| it.batch.frames().len()).sum::<usize>();
        self.unrouted.extend(self.fresh.drain(..));
    }

    /// Whether it has messages to route, and the window to send them.
    pub(super) fn has_work(&self, budget: &Budget) -> bool {
        !self.unrouted.is_empty() && self.sent_bytes < budget.forwarding_bytes && !self.is_halted
    }

    pub(super) fn begin_turn(&mut self) {
        self.steps = 0;
    }

    pub(super) fn halt(&mut self) {
        self.is_halted = true;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.transfers.is_empty() && self.unrouted.is_empty()
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes of the forwarder's window", (self.sent_bytes + self.unrouted_bytes) as i64);
        note("transfers", (self.transfers.len() + self.flights.len()) as i64);
    }
}

impl Shard {
    /// Routes and sends the next batch, or as much of it as the turn has time for. Returns false if
    /// there was nothing that it could do.
    pub(super) fn forward_next(&mut self) -> bool {
        if !self.forwarder.has_work(&self.cx.budget) || self.forwarder.steps > TURN_ROUTE_STEPS {
            return false;
        }
        let mut forward = self.forwarder.unrouted.pop_front().expect("it has work");
        let (seqs, mut reception) =
            (forward.outgoing.range.seqs.clone(), ForwardOutcome::default());
        let mut count = 0;
        for (seq, message) in seqs.zip(forward.batch.messages()) {
            let meta = self.reroute(message, &forward);
            let (queues, frames) = (&self.cx.routes.queues, &self.forwarder.scratch.frames);
            self.forwarder.steps += REWRITE_STEPS + self.cx.routes.steps();
            if !queues.is_empty() {
                let batches = self.cx.batcher.len();
                let group = self.cx.batcher.group(queues, meta, frames.len());
                self.forwarder.steps +=
                    (self.cx.batcher.len() - batches) * ENQUEUE_STEPS * queues.len();
                self.cx.batcher.add(group, Frames::Borrowed(frames), message.body_bytes, seq);
            }
            if let Some(bytes) = self.send_direct_replies(&forward, meta) {
                self.forwarder.sent_bytes += bytes;
                reception.targets.set(seq..seq + 1, 1);
            }
            count += 1;
            if self.forwarder.steps > TURN_ROUTE_STEPS {
                break;
            }
        }
        self.forwarder.scratch.frames.shrink_to(SOCKET_BATCH_BYTES);
        self.forwarder.unrouted_bytes -= forward.batch.split_to(count, usize::MAX).frames().len();
        let (source, offer) = (forward.source.id, forward.offer);
        let departure = forward.outgoing.split_to(count);
        if forward.batch.count() > 0 {
            self.forwarder.unrouted.push_front(forward);
        }
        self.begin_transfer(Transfer { source, departure, reception, receipts: 0 }, offer);
        true
    }

    /// Sends what the batcher has gathered.
    fn begin_transfer(&mut self, transfer: Transfer, offer: Offer) {
        let Forwarder { transfers, flights, sent_bytes, .. } = &mut self.forwarder;
        let index = transfers.insert(transfer);
        let (transfer, publisher) =
            (&mut transfers[index], Publisher::Forwarder(self.cx.outbox.shard()));
        let launch = |numbers: PublishNumbers, shards, (_, queues): (&Batch, usize)| {
            numbers.iter().for_each(|seqs| transfer.reception.targets.set(seqs.clone(), queues));
            transfer.receipts += shards;
            Some(ReceiptId(flights.insert(Flight { transfer: index, numbers, shards })))
        };
        *sent_bytes +=
            self.cx.batcher.send(&Input::default(), publisher, offer, &mut self.cx.outbox, launch);
        self.end_transfer_if_answered(index);
    }

    pub(super) fn forwarded(&mut self, receipt: Receipt) {
        let flight = &mut self.forwarder.flights[receipt.id.0];
        let (index, transfer) = (flight.transfer, &mut self.forwarder.transfers[flight.transfer]);
        for (queue, indexes) in &receipt.refusals {
            let refused = transfer.reception.refusals.entry(*queue).or_default();
            numbers_at(&flight.numbers, indexes).for_each(|seqs| refused.insert(seqs));
        }
        transfer.receipts -= 1;
        flight.shards -= 1;
        if flight.shards == 0 {
            self.forwarder.flights.remove(receipt.id.0);
        }
        self.end_transfer_if_answered(index);
    }

    fn end_transfer_if_answered(&mut self, index: usize) {
        if self.forwarder.transfers[index].receipts == 0 {
            let Transfer { source, departure, reception, .. } =
                self.forwarder.transfers.remove(index);
            self.forwarder.dropped += self
                .with_queue(source, |queue, cx| queue.forwarded(departure, &reception, cx))
                .unwrap_or(0);
            self.queues.touch(source);
        }
    }

    pub(super) fn credit_forwarder(&mut self, bytes: usize) {
        self.forwarder.sent_bytes -= bytes;
    }
}
