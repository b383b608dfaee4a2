//! Messages on their way to other queues: dead letters, redriven messages and delayed ones.
//!
//! Such a message is no longer ready, but it stays in its log until the queues that it goes to have
//! it safely. So a crash can repeat it, but cannot lose it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::common::Timer;
use super::context::Context;
use super::forward::{Forward, ForwardCause, ForwardOutcome, OutgoingRange, UniformOutcome};
use super::lanes::Lanes;
use super::reoffer::Reoffers;
use super::split::Amount;
use crate::base::limits::SOCKET_BATCH_BYTES;
use crate::command::{Offer, SeqRange};
use crate::store::SyncPoint;
use crate::topology::QueueDef;

/// How an offer of messages to their targets has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OfferResult {
    /// Every target has them.
    Taken,
    /// At least one target has refused them.
    Refused,
    Unroutable,
}

/// Messages that are no longer outgoing. The caller must settle them or make them ready.
pub(super) struct Finished {
    pub range: SeqRange,
    pub cause: ForwardCause,
    pub result: OfferResult,
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// These join `waiting` when the journal has been synced this far.
    unsynced: VecDeque<(SyncPoint, OutgoingRange)>,
    /// These are handed to the shard in this order.
    waiting: VecDeque<OutgoingRange>,
    /// How many messages of `waiting` a restart would drop.
    transient_count: u64,
    reoffers: Option<Box<Reoffers>>,
    /// The messages at all those stages, and those that the shard has not yet reported on.
    total: Amount,
    next_position: u64,
}

impl Outgoing {
    pub(super) fn total(&self) -> Amount {
        self.total
    }

    pub(super) fn is_empty(&self) -> bool {
        self.total.count == 0
    }

    /// How many messages a target has refused at least once.
    pub(super) fn refused_count(&self) -> u64 {
        self.reoffers.as_ref().map_or(0, |reoffers| reoffers.count())
    }

    /// Whether some messages that a restart would drop have yet to be offered.
    pub(super) fn has_transient(&self) -> bool {
        self.transient_count > 0
    }

    pub(super) fn transient_count(&self) -> u64 {
        self.transient_count
    }

    pub(super) fn add(&mut self, range: SeqRange, cause: ForwardCause) {
        let outgoing = self.count_in(range, cause);
        self.push_waiting(outgoing);
    }

    /// Adds messages that must not be offered until the journal has been synced to `point`.
    pub(super) fn add_after_sync(
        &mut self,
        range: SeqRange,
        cause: ForwardCause,
        point: SyncPoint,
    ) {
        let outgoing = self.count_in(range, cause);
        self.unsynced.push_back((point, outgoing));
    }

    fn push_waiting(&mut self, outgoing: OutgoingRange) {
        if !outgoing.range.lane.is_durable() {
            self.transient_count += outgoing.range.count();
        }
        if !self.waiting.back_mut().is_some_and(|last| last.absorb(&outgoing)) {
            self.waiting.push_back(outgoing);
        }
    }

    fn count_in(&mut self, range: SeqRange, cause: ForwardCause) -> OutgoingRange {
        let position = self.next_position;
        self.next_position += range.count();
        self.total.count += range.count();
        self.total.body_bytes += range.body_bytes;
        OutgoingRange::new(range, cause, position)
    }

    /// The bytes of a part of a range are an estimate, so the last message takes what is left.
    fn count_out(&mut self, range: &SeqRange) {
        self.total.count -= range.count();
        self.total.body_bytes = self.total.body_bytes.saturating_sub(range.body_bytes);
        if self.is_empty() {
            assert!(self.waiting.is_empty() && self.unsynced.is_empty() && !self.has_transient());
            (self.total.body_bytes, self.reoffers) = (0, None);
        }
    }

    fn take_refused(&mut self) -> Vec<OutgoingRange> {
        self.reoffers.iter_mut().flat_map(|reoffers| reoffers.take_waiting()).collect()
    }

    /// Gives up on the messages that wait to be offered again, and returns them.
    pub(super) fn withdraw_refused(&mut self) -> Vec<SeqRange> {
        let refused: Vec<_> = self.take_refused().into_iter().map(|it| it.range).collect();
        refused.iter().for_each(|range| self.count_out(range));
        refused
    }

    /// Offers all refused messages again, whether that is due or not.
    pub(super) fn reoffer_all(&mut self) {
        for outgoing in self.take_refused() {
            self.push_waiting(OutgoingRange { is_reoffer: false, ..outgoing });
        }
    }

    /// Begins a round of refused messages if one is due. Returns when the next one will be.
    fn reoffer_due(&mut self, now_ms: u64) -> Option<u64> {
        let reoffers = self.reoffers.as_mut()?;
        if reoffers.due_ms()? <= now_ms {
            reoffers.begin_round(now_ms).into_iter().for_each(|it| self.push_waiting(it));
        }
        self.reoffers.as_ref()?.due_ms()
    }

    /// Hands the shard as many messages as it has room for. They are routed as `source` says.
    pub(super) fn forward(
        &mut self,
        source: &Arc<QueueDef>,
        offer: impl Fn(ForwardCause) -> Offer,
        lanes: &mut Lanes,
        timer: &mut Timer,
        cx: &mut Context,
    ) {
        while let Some((_, synced)) = self.unsynced.pop_front_if(|it| cx.store.is_synced(it.0)) {
            self.push_waiting(synced);
        }
        if !self.unsynced.is_empty() {
            timer.poll_disk(cx);
        }
        if !cx.is_stopping
            && let Some(due_ms) = self.reoffer_due(cx.now_ms)
        {
            timer.wake_at(due_ms);
        }
        while let Some(first) = self.waiting.front_mut()
            && cx.budget.take_forward_step(cx.forward_room_bytes)
        {
            let SeqRange { lane, seqs, .. } = first.range.clone();
            let Some(chunk) = cx.store.chunk(lanes.get(lane).key(), seqs.start) else { return };
            let batch = chunk.take(seqs, SOCKET_BATCH_BYTES.min(cx.forward_room_bytes));
            let mut outgoing = first.split_to(batch.count().into());
            outgoing.range.body_bytes = batch.body_bytes();
            self.waiting.pop_front_if(|it| it.range.seqs.is_empty());
            if !lane.is_durable() {
                self.transient_count -= outgoing.range.count();
            }
            cx.budget.spend_bytes(batch.frames().len());
            cx.forward_room_bytes = cx.forward_room_bytes.saturating_sub(batch.frames().len());
            let offer = offer(outgoing.cause);
            cx.forwards.push(Forward { source: source.clone(), outgoing, offer, batch });
        }
    }

    /// Works through the shard's report on `sent`, up to the next messages that are finished.
    /// `keeps` says whether messages that were not taken are to be offered again.
    pub(super) fn next_finished(
        &mut self,
        sent: &mut OutgoingRange,
        outcome: &ForwardOutcome,
        now_ms: u64,
        keeps: impl Fn(ForwardCause, OfferResult) -> bool,
    ) -> Option<Finished> {
        while !sent.range.seqs.is_empty() {
            let UniformOutcome { count, targets, refused_by } =
                outcome.leading(sent.range.seqs.clone());
            let mut part = sent.split_to(count);
            let result = if !refused_by.is_empty() {
                OfferResult::Refused
            } else if targets > 0 || part.refused_by.is_some() {
                // A queue that refused and has since been deleted or unbound is owed nothing.
                OfferResult::Taken
            } else {
                OfferResult::Unroutable
            };
            let is_kept = result != OfferResult::Taken && keeps(part.cause, result);
            if let Some(reoffers) = self.reoffers.as_mut().filter(|_| part.is_reoffer) {
                reoffers.note_answered(count, if is_kept { 0 } else { count }, now_ms);
            }
            if !is_kept {
                self.count_out(&part.range);
                return Some(Finished { range: part.range, cause: part.cause, result });
            }
            if refused_by.len() < targets {
                part.refused_by = Some(refused_by.into());
            }
            self.reoffers.get_or_insert_with(|| Reoffers::new(now_ms).into()).add(part);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::QueueId;
    use crate::queue::rig::range;

    #[test]
    fn a_message_that_one_of_two_queues_refused_is_offered_again_only_to_that_one() {
        let mut outgoing = Outgoing::default();
        let mut sent = outgoing.count_in(range(0..3), ForwardCause::DelayEnded);
        let mut outcome = ForwardOutcome::default();
        outcome.targets.set(0..3, 2);
        outcome.refusals.entry(QueueId(7)).or_default().insert(1..2);
        let finished =
            std::iter::from_fn(|| outgoing.next_finished(&mut sent, &outcome, 0, |_, _| true));
        assert_eq!(Vec::from_iter(finished.map(|it| it.range.seqs)), [0..1, 2..3]);
        assert_eq!((outgoing.total().count, outgoing.refused_count()), (1, 1));
        outgoing.reoffer_all();
        assert_eq!(outgoing.waiting[0].refused_by.as_deref(), Some(&[QueueId(7)][..]));
    }
}
