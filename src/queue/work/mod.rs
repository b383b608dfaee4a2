//! A work queue, classic or quorum: each message goes to one consumer, and stays until settled.

mod admit;
mod consumers;
mod credit_requests;
mod dead_letters;
mod dispatch;
mod expiry;
mod length;
mod order;
mod purge;
mod redrive;
mod requeue;
mod retry;
mod single_active;

use std::sync::Arc;

use self::consumers::Consumers;
use self::dead_letters::DeadLetters;
use self::dispatch::{Dispatcher, Trigger};
use self::length::Room;
pub(super) use self::purge::PurgeId;
use self::purge::Purges;
use self::redrive::Redrive;
use self::requeue::Requeuer;
use self::retry::{Retries, ReturnKind};
use super::common::Common;
use super::context::{Context, MustWait};
use super::credit::AckMode;
use super::forward::{ForwardCause, ForwardOutcome, OutgoingRange};
use super::incoming::IncomingBatch;
use super::lane::Lane;
use super::lanes::Lanes;
use super::lifecycle::Phase;
use super::outgoing::{Finished, OfferResult};
use super::row::Row;
use crate::base::ids::{LaneId, SessionAddr};
use crate::command::{Delivery, Outcome, RedriveCommand, RedriveProgress, SeqRange, count_get};
use crate::message::Batch;
use crate::store::{DeathReason, MarkWait, Store};
use crate::topology::{QueueDef, QueueSettings};

pub(super) struct WorkQueue {
    dispatcher: Dispatcher,
    retries: Retries,
    dead_letters: DeadLetters,
    purges: Purges,
    /// The latest redrive, which may have ended.
    redrive: Option<Box<Redrive>>,
}

impl WorkQueue {
    pub(super) fn new(def: &QueueDef) -> Self {
        Self {
            dispatcher: Dispatcher::new(def),
            retries: Retries::default(),
            dead_letters: DeadLetters::default(),
            purges: Purges::default(),
            redrive: None,
        }
    }

    pub(super) fn consumers(&self) -> &Consumers {
        self.dispatcher.consumers()
    }

    pub(super) fn consumers_mut(&mut self) -> &mut Consumers {
        self.dispatcher.consumers_mut()
    }

    pub(super) fn dead_letters(&self) -> &DeadLetters {
        &self.dead_letters
    }

    pub(super) fn dead_letters_mut(&mut self) -> &mut DeadLetters {
        &mut self.dead_letters
    }

    pub(super) fn retries_bytes(&self) -> usize {
        self.retries.bytes()
    }

    /// When a message that waits for a retry is ready again.
    pub(super) fn retry_due_ms(&self, lane: LaneId, seq: u64) -> Option<u64> {
        self.retries.due_ms(lane, seq)
    }

    pub(super) fn purges(&self) -> &Purges {
        &self.purges
    }

    /// Takes out of a recovered lane's ready messages those that were dead or waited for a retry.
    pub(super) fn recover(&mut self, lane: &mut Lane, settings: &QueueSettings, cx: &Context) {
        self.dead_letters.recover(lane, settings, cx.store);
        if let Some(rule) = settings.retry {
            self.retries.recover(rule, lane, cx);
        }
    }

    pub(super) fn note_redefined(&mut self, old: Arc<QueueDef>) {
        self.dead_letters.note_redefined(old);
    }

    /// How many messages are ready. Those over the length limit are as good as dropped, though
    /// that may wait for a read.
    pub(super) fn length(&self, common: &Common) -> u64 {
        let excess = Room::excess(common, &self.dead_letters).map_or(0, |it| it.count);
        common.lanes.ready().count.saturating_sub(excess)
    }

    /// How many live messages are neither ready nor unacknowledged.
    pub(super) fn count_outside_lanes(&self) -> u64 {
        self.retries.count() + self.dead_letters.outgoing().total().count + self.purges.count()
    }

    /// Whether the queue is empty but for dead letters that it must keep if their target refuses
    /// them, which is not yet known.
    pub(super) fn is_emptiness_undecided(&self, common: &Common) -> bool {
        self.length(common) == 0
            && self.dead_letters.outgoing().refused_count() == 0
            && self.dead_letters.kept().count > 0
    }

    /// Takes as much of a batch as the length limit lets in. `index` is that of its first message.
    #[inline]
    pub(super) fn admit(
        &mut self,
        batch: Batch,
        index: u64,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) {
        admit::admit(
            batch,
            index,
            incoming,
            &mut self.dispatcher,
            &mut self.dead_letters,
            common,
            cx,
        );
    }

    /// Delivers what can be delivered, and only then applies the TTL and the length limit.
    #[inline]
    pub(super) fn advance(&mut self, common: &mut Common, cx: &mut Context) {
        self.retries.make_due_ready(common, cx);
        self.dispatcher.dispatch(Trigger::Other, &mut self.dead_letters, common, cx);
        if !self.dispatcher.is_head_protected(common, cx) {
            expiry::expire(cx.now_ms, &mut self.dead_letters, common, cx);
            length::drop_excess(self.dispatcher.order(), &mut self.dead_letters, common, cx);
        }
    }

    /// What a consumer that has credit waits for, if its delivery mark is not yet on disk.
    pub(super) fn awaited_mark(&self) -> Option<MarkWait> {
        self.dispatcher.awaited_mark()
    }

    /// Serves a `basic.get`. `None` says that the queue is empty.
    pub(super) fn get(
        &mut self,
        session: SessionAddr,
        ack_mode: AckMode,
        common: &mut Common,
        cx: &mut Context,
    ) -> Result<Option<Delivery>, MustWait> {
        if Room::excess(common, &self.dead_letters).is_some() {
            return Err(MustWait);
        }
        let delivery =
            self.dispatcher.get(session, ack_mode, &mut self.dead_letters, common, cx)?;
        // The next message is at the head now, and no command need come to wake the queue.
        if !self.dispatcher.is_head_protected(common, cx) {
            expiry::expire(cx.now_ms, &mut self.dead_letters, common, cx);
        }
        count_get(&mut common.counts, delivery.as_ref());
        Ok(delivery)
    }

    #[inline]
    pub(super) fn settle(
        &mut self,
        session: SessionAddr,
        range: SeqRange,
        outcome: Outcome,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let lane = common.lanes.get(range.lane);
        lane.take_unacked(session, &range);
        match outcome {
            Outcome::Accept | Outcome::Written => lane.settle(range, cx.store),
            Outcome::Unwritten => requeue::restore(range, lane, cx.store),
            Outcome::Reject => {
                self.dead_letters.dead_letter(range, DeathReason::Rejected, common, cx)
            }
            Outcome::Release { failed } => {
                let kind = if failed { ReturnKind::Failed } else { ReturnKind::Returned };
                self.requeuer().requeue(range, kind, common, cx);
            }
        }
    }

    /// Takes back all that a session has. Returns false if the turn ends first.
    pub(super) fn requeue_unacked(
        &mut self,
        session: SessionAddr,
        common: &mut Common,
        cx: &mut Context,
    ) -> bool {
        self.requeuer().requeue_unacked(session, common, cx)
    }

    fn requeuer(&mut self) -> Requeuer<'_> {
        Requeuer::new(&mut self.retries, &mut self.dead_letters)
    }

    /// Dead-letters what had expired by `at_ms` and what is over the length limit, so that a purge
    /// or the end of the queue does not take it. Returns false if that must wait.
    pub(super) fn dead_letter_overdue(
        &mut self,
        at_ms: u64,
        common: &mut Common,
        cx: &mut Context,
    ) -> bool {
        if common.def.settings.dead_lettering.is_none() || cx.is_stopping {
            return true;
        }
        if self.dispatcher.is_head_protected(common, cx) {
            return false;
        }
        let has_expired_all = expiry::expire(at_ms, &mut self.dead_letters, common, cx);
        length::drop_excess(self.dispatcher.order(), &mut self.dead_letters, common, cx);
        has_expired_all && Room::excess(common, &self.dead_letters).is_none()
    }

    /// Whether an ending queue has yet to dead-letter messages that are over its length limit.
    pub(super) fn has_excess_to_dead_letter(&self, common: &Common) -> bool {
        matches!(common.lifecycle.phase(), Phase::Expiring { .. })
            && Room::excess(common, &self.dead_letters).is_some()
    }

    /// Removes the messages that are ready, wait for a retry or were refused as dead letters.
    /// Returns the purge's id, and the number of messages to tell the client.
    pub(super) fn purge(&mut self, common: &mut Common, cx: &mut Context) -> (PurgeId, u64) {
        let (retries, refused) =
            (std::mem::take(&mut self.retries), self.dead_letters.withdraw_refused());
        let unready = retries.count() + refused.iter().map(Row::count).sum::<u64>();
        let (messages, count) =
            (self.length(common) + unready, common.lanes.ready().count + unready);
        let ready: Vec<_> = common.lanes.iter_mut().map(Lane::take_all_ready).collect();
        let refused = refused.into_iter().flat_map(Row::into_ranges).map(|it| it.range);
        let ranges = ready.into_iter().flatten().chain(retries.into_ranges()).chain(refused);
        let id = self.purges.begin(count, ranges);
        self.continue_purges(common, cx);
        (id, messages)
    }

    #[inline]
    pub(super) fn continue_purges(&mut self, common: &mut Common, cx: &mut Context) {
        self.purges.advance(common, cx);
    }

    /// Sends on the dead letters of a queue that is ending. Returns true when none is left to wait
    /// for. Those of a damaged queue may be unreadable, and are not waited for.
    pub(super) fn drain(&mut self, common: &mut Common, cx: &mut Context) -> bool {
        let is_damaged = common.lanes.damaged(cx.store).is_some();
        if let Phase::Expiring { until_ms } = common.lifecycle.phase() {
            self.consumers_mut().stop_awaiting_all_credit();
            if !(is_damaged || self.dead_letter_overdue(until_ms, common, cx)) {
                self.dead_letters.forward(common, cx);
                return false;
            }
            // The dead letters may need the room on the disk that the other messages take. Those
            // stay while a crash could bring the queue back, unless the catalog needs the room too.
            let may_purge = common.def.is_retired() || cx.is_disk_full;
            if may_purge && !self.dead_letters.outgoing().is_empty() {
                common.lifecycle.begin_draining();
                self.purge(common, cx);
            }
        }
        let is_drained = is_damaged || self.dead_letters.outgoing().is_empty();
        if !is_drained {
            self.dead_letters.forward(common, cx);
        }
        is_drained
    }

    /// Returns how many dead letters were dropped, as they were unroutable or refused.
    pub(super) fn forwarded(
        &mut self,
        mut sent: OutgoingRange,
        outcome: &ForwardOutcome,
        common: &mut Common,
        cx: &mut Context,
    ) -> u64 {
        let mut dropped = 0;
        while let Some(finished) = self.dead_letters.next_finished(&mut sent, outcome, common, cx) {
            self.dead_letters.note_finished(&finished, &common.def);
            let Finished { range, cause, result, .. } = finished;
            let lane = common.lanes.get(range.lane);
            if cause == ForwardCause::Redriven {
                let redrive = self.redrive.as_mut().expect("a redrive runs until all is answered");
                redrive.finish(range, result, lane, cx.store);
            } else {
                dropped += if result == OfferResult::Taken { 0 } else { range.count() };
                lane.settle(range, cx.store);
            }
        }
        dropped
    }

    /// Returns the progress of the latest redrive. For a start, `None` says that one is running.
    pub(super) fn redrive(
        &mut self,
        command: RedriveCommand,
        lanes: &Lanes,
        store: &Store,
    ) -> Option<RedriveProgress> {
        match (command, &mut self.redrive) {
            (RedriveCommand::Start(_), Some(latest)) if latest.is_running() => return None,
            (RedriveCommand::Start(request), latest) => {
                *latest = Some(Redrive::new(*request, lanes, store).into());
            }
            (RedriveCommand::Cancel, Some(latest)) => latest.cancel(),
            (RedriveCommand::Cancel | RedriveCommand::Report, _) => {}
        }
        self.redrive.as_ref().map(|redrive| redrive.progress())
    }

    #[inline]
    pub(super) fn continue_redrive(&mut self, common: &mut Common, cx: &mut Context) {
        if let Some(redrive) = &mut self.redrive {
            redrive.advance(&mut self.dead_letters, &mut common.lanes, cx);
            self.dead_letters.forward(common, cx);
        }
    }
}
