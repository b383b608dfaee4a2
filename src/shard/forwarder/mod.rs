//! Publishing what queues give up: dead letters, delayed messages that are due, and redrives.
//!
//! The forwarder is a publisher like any session, with a window and receipts, but it keeps an order
//! only among the messages of one source. The source keeps a message until the forwarder has told
//! it what every target made of that message.

mod death;
mod reroute;

use std::sync::Arc;

use slab::Slab;

use self::reroute::Rerouter;
use super::queues::{Queues, Routed};
use crate::base::ids::{QueueId, Version};
use crate::base::limits::{ENQUEUE_STEPS, ROUTE_STEPS_MAX, TURN_ROUTE_STEPS};
use crate::command::batcher::{Frames, Input, PublishNumbers, SentBatch, numbers_at};
use crate::command::{Offer, Publisher, Receipt, ReceiptId};
use crate::queue::{Forward, ForwardOutcome, OutgoingRange};
use crate::session::Context;
use crate::topology::QueueDef;

/// What rewriting a message takes, in steps of routing.
const REWRITE_STEPS: usize = 128;
/// Messages whose route is abandoned are tried again every second, which must not fill the log.
const WARNING_PAUSE_MS: u64 = 60_000;

/// Consecutive messages of one source, until every queue that they went to has answered.
struct Transfer {
    source: QueueId,
    outgoing: OutgoingRange,
    outcome: ForwardOutcome,
    awaited_receipts: usize,
}

/// One of the batches that a transfer's messages were sorted into.
struct InFlight {
    transfer: usize,
    /// The messages' sequence numbers in the source.
    seqs: PublishNumbers,
    awaited_receipts: usize,
}

#[derive(Default)]
pub(super) struct Forwarder {
    rerouter: Rerouter,
    /// The work that routing has taken in this turn.
    steps: usize,
    /// The topology of this turn.
    version: Version,
    transfers: Slab<Transfer>,
    /// By [`ReceiptId`].
    batches: Slab<InFlight>,
    dropped_count: u64,
    next_warning_ms: u64,
}

impl Forwarder {
    pub(super) fn begin_turn(&mut self, version: Version) {
        (self.steps, self.version) = (0, version);
    }

    /// Routes and sends the next batch, or as much of it as the turn has time for. Returns false if
    /// there was nothing that it could do.
    #[inline]
    pub(super) fn forward_next(&mut self, queues: &mut Queues, cx: &mut Context) -> bool {
        let can_forward = queues.forwards().has_next() && self.steps <= TURN_ROUTE_STEPS;
        if can_forward && let Some(forward) = queues.pop_forward() {
            self.forward(forward, queues, cx);
        }
        can_forward
    }

    fn forward(&mut self, mut forward: Forward, queues: &mut Queues, cx: &mut Context) {
        let mut outcome = ForwardOutcome {
            version: self.version,
            is_tentative: forward.is_tentative,
            have_died: forward.batch.meta.has_died,
            ..ForwardOutcome::default()
        };
        let (source, mut count, mut routed) = (forward.source.id, 0, Routed::default());
        for (seq, message) in forward.outgoing.range.seqs.clone().zip(forward.batch.messages()) {
            let meta = match forward.copy_room.take() {
                Some(lease) => self.rerouter.route_large(message, &forward, lease, cx),
                None => self.rerouter.route(message, &forward, cx),
            };
            if let Some(owed) = self.rerouter.awaited_queues(&forward) {
                cx.routes.queues.clear();
                owed.iter()
                    .for_each(|&id| outcome.refusals.entry(id).or_default().insert(seq..seq + 1));
            }
            if cx.routes.queues.is_empty() && cx.routes.is_abandoned() {
                outcome.abandoned.insert(seq..seq + 1);
                self.warn_of_abandoned(&forward.source, cx.now_ms);
            }
            let (targets, frames) = (&cx.routes.queues, self.rerouter.frames());
            self.steps += REWRITE_STEPS + cx.routes.steps();
            routed.add(message, targets.len());
            if !targets.is_empty() {
                let before = cx.batcher.len();
                let batch = cx.batcher.batch_for(targets, meta, frames.len());
                self.steps += (cx.batcher.len() - before) * ENQUEUE_STEPS * targets.len();
                cx.batcher.add(batch, Frames::Borrowed(frames), message.body_bytes, Some(seq));
            }
            if let bytes @ 1.. = self.rerouter.send_direct_replies(&forward, meta, cx) {
                queues.forwards().take_window(source, bytes);
                outcome.targets.set(seq..seq + 1, 1);
            }
            count += 1;
            if self.steps > TURN_ROUTE_STEPS {
                break;
            }
        }
        self.rerouter.shrink(cx);
        queues.note_routed(source, routed, cx);
        forward.batch.split_to(count, usize::MAX);
        let outgoing = forward.outgoing.split_to(count);
        if forward.batch.count() > 0 {
            queues.forwards().put_back(forward);
        }
        self.send(Transfer { source, outgoing, outcome, awaited_receipts: 0 }, queues, cx);
    }

    #[cold]
    fn warn_of_abandoned(&mut self, source: &QueueDef, now_ms: u64) {
        if now_ms >= self.next_warning_ms {
            self.next_warning_ms = now_ms + WARNING_PAUSE_MS;
            tracing::warn!(
                "{:?} in vhost {:?} cannot send messages on, as routing one takes more than \
                 {ROUTE_STEPS_MAX} steps; remove exchanges or bindings on their way",
                source.name,
                source.vhost
            );
        }
    }

    /// Sends what the batcher has gathered.
    fn send(&mut self, transfer: Transfer, queues: &mut Queues, cx: &mut Context) {
        let Transfer { source, ref outgoing, ref outcome, .. } = transfer;
        let offer = if outcome.is_tentative { Offer::Tentative } else { outgoing.cause.offer() };
        let key = self.transfers.insert(transfer);
        let (transfer, publisher) =
            (&mut self.transfers[key], Publisher::Forwarder(cx.outbox.shard(), source));
        let track = |SentBatch { numbers: seqs, queues, shards, .. }: SentBatch| {
            seqs.iter().for_each(|seqs| transfer.outcome.targets.set(seqs.clone(), queues.len()));
            transfer.awaited_receipts += shards;
            Some(ReceiptId(self.batches.insert(InFlight {
                transfer: key,
                seqs,
                awaited_receipts: shards,
            })))
        };
        let bytes = cx.batcher.send(&Input::default(), publisher, offer, &mut cx.outbox, track);
        queues.forwards().take_window(source, bytes);
        self.finish_if_answered(key, queues, cx);
    }

    pub(super) fn take_receipt(&mut self, receipt: Receipt, queues: &mut Queues, cx: &mut Context) {
        let batch = &mut self.batches[receipt.id.0];
        let (key, transfer) = (batch.transfer, &mut self.transfers[batch.transfer]);
        for (queue, indexes) in &receipt.refusals {
            transfer.outcome.has_hidden_refuser |=
                cx.routing.topology.queue(*queue).is_some_and(|def| def.hidden_queue_of.is_some());
            let refused = transfer.outcome.refusals.entry(*queue).or_default();
            numbers_at(&batch.seqs, indexes).for_each(|seqs| refused.insert(seqs));
        }
        for (refusal, indexes) in &receipt.late_refusals {
            numbers_at(&batch.seqs, indexes)
                .for_each(|seqs| transfer.outcome.look_behind(refusal, seqs));
        }
        transfer.awaited_receipts -= 1;
        batch.awaited_receipts -= 1;
        if batch.awaited_receipts == 0 {
            self.batches.remove(receipt.id.0);
        }
        self.finish_if_answered(key, queues, cx);
    }

    fn finish_if_answered(&mut self, key: usize, queues: &mut Queues, cx: &mut Context) {
        if self.transfers[key].awaited_receipts == 0 {
            let Transfer { source, outgoing, mut outcome, .. } = self.transfers.remove(key);
            // In a cluster, a transient queue may live on while the source changes its leader.
            let outlives_source =
                |def: &Arc<QueueDef>| def.is_stored() || !cx.public_shard.is_local();
            outcome.note_stored(|id| cx.routing.topology.queue(id).is_some_and(outlives_source));
            self.dropped_count += queues
                .act(source, cx, |queue, cx| queue.forwarded(outgoing, &outcome, cx))
                .unwrap_or(0);
        }
    }

    /// These sources are not to hear of their transfers, even if this shard leads them again.
    pub(super) fn abandon(&mut self, is_gone: impl Fn(QueueId) -> bool) {
        let transfers = self.transfers.iter_mut().filter(|(_, it)| is_gone(it.source));
        // No queue has this id.
        transfers.for_each(|(_, transfer)| transfer.source = QueueId::default());
    }

    pub(super) fn is_forwarding_for(&self, is_meant: impl Fn(QueueId) -> bool) -> bool {
        self.transfers.iter().any(|(_, it)| is_meant(it.source))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Dead letters that had nowhere to go, were refused, or went round in a cycle.
    pub(super) fn dropped_count(&self) -> u64 {
        self.dropped_count
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("transfers", (self.transfers.len() + self.batches.len()) as i64);
    }
}
