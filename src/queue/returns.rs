//! What becomes of a delivered message: it is acknowledged, rejected or comes back.

use super::lane::Shares;
use super::{Context, DeathReason, Queue};
use crate::base::ids::{ConsumerAddr, SessionAddr};
use crate::command::{Answer, Outcome, SeqRange, Settlement};
use crate::store::Attempts;
use crate::topology::QueueKind;

impl Queue {
    pub(super) fn settle(
        &mut self,
        channel: SessionAddr,
        settlement: Settlement,
        cx: &mut Context,
    ) {
        settlement.count(&mut self.counts);
        let Settlement { consumer, range, outcome } = settlement;
        if let Some(id) = consumer {
            self.consumers.update(ConsumerAddr { channel, id }, |it| it.unacked -= range.count());
        }
        // To a stream, any settlement is only credit.
        if self.def.kind == QueueKind::Stream {
            return;
        }
        let lane = self.lanes.get(range.lane);
        let held = lane.held.get_mut(&channel).expect("a channel settles only what it holds");
        held.seqs.remove(range.seqs.clone());
        held.body_bytes -= range.body_bytes;
        if held.seqs.is_empty() {
            lane.held.remove(&channel);
        }
        match outcome {
            Outcome::Accept | Outcome::Written => lane.settle(range, cx.store),
            Outcome::Unwritten => self.restore(range, cx),
            Outcome::Reject => self.kill(range, DeathReason::Rejected, cx),
            Outcome::Release { failed } => self.requeue(range, failed, cx),
        }
    }

    /// Requeues all that a channel holds, and then gives it `answer`.
    pub(super) fn release(&mut self, channel: SessionAddr, answer: Answer, cx: &mut Context) {
        match self.requeue_held(channel, cx) {
            true => self.reply(channel, answer, cx),
            false => self.ended.push_back((channel, answer)),
        }
    }

    /// Goes on with the releases that one turn was too short for.
    pub(super) fn requeue_ended(&mut self, cx: &mut Context) {
        while let Some(&(channel, _)) = self.ended.front()
            && self.requeue_held(channel, cx)
            && let Some((_, answer)) = self.ended.pop_front()
        {
            self.reply(channel, answer, cx);
        }
    }

    /// Works from the queue's own record, which includes deliveries that the channel never saw.
    /// Returns false if the turn ends first. In a stop it does not, as there may be no next one.
    fn requeue_held(&mut self, channel: SessionAddr, cx: &mut Context) -> bool {
        for index in 0..self.lanes.len() {
            let Some(mut held) = self.lanes[index].held.remove(&channel) else { continue };
            let lane = self.lanes[index].id();
            let mut shares = Shares { lane, count: held.seqs.count(), body_bytes: held.body_bytes };
            while let Some(seqs) = held.seqs.first() {
                if !(cx.halted || cx.turn.step()) {
                    held.body_bytes = shares.body_bytes;
                    self.lanes[index].held.insert(channel, held);
                    return false;
                }
                held.seqs.remove(seqs.clone());
                // A stop of the broker is no fault of the messages.
                match cx.halted {
                    true => self.restore(shares.take(seqs), cx),
                    false => self.requeue(shares.take(seqs), true, cx),
                }
            }
        }
        true
    }

    /// Makes messages ready and flags them as redelivered, without counting against them.
    fn restore(&mut self, range: SeqRange, cx: &mut Context) {
        self.update_attempts(range.clone(), cx, |_, _, attempts, _| attempts);
        self.lanes.get(range.lane).make_ready(range);
    }

    /// Puts messages back in their places, at once or after a delay, unless they are past the
    /// delivery limit.
    fn requeue(&mut self, range: SeqRange, failed: bool, cx: &mut Context) {
        let (retry, limit) = (self.settings().retry, self.settings().delivery_limit);
        if retry.is_none() && self.def.kind != QueueKind::Quorum {
            return self.restore(range, cx);
        }
        self.update_attempts(range, cx, |queue, part, before, cx| {
            let attempts = Attempts {
                returns: before.returns.saturating_add(1),
                failures: before.failures.saturating_add(failed.into()),
            };
            if limit.is_some_and(|limit| attempts.returns > limit) {
                queue.kill(part, DeathReason::DeliveryLimit, cx);
            } else if let Some(retry) = retry.filter(|retry| retry.applies(failed)) {
                queue.retries.add(cx.now_ms + retry.delay_ms(attempts) + 1, part);
            } else {
                queue.lanes.get(part.lane).make_ready(part);
            }
            attempts
        });
    }

    /// Calls `update` for each part of `range` whose messages have one history, and records
    /// what it returns for those that it leaves live.
    fn update_attempts(
        &mut self,
        range: SeqRange,
        cx: &mut Context,
        mut update: impl FnMut(&mut Self, SeqRange, Attempts, &mut Context) -> Attempts,
    ) {
        let key = self.lanes.get(range.lane).key;
        let (mut shares, mut rest) = (Shares::of(&range), range.seqs);
        while !rest.is_empty() {
            let (before, end) = cx.store.log(key).attempts().leading(rest.clone());
            let seqs = std::mem::replace(&mut rest.start, end)..end;
            let after = update(self, shares.take(seqs.clone()), before.unwrap_or_default(), cx);
            if before != Some(after) && cx.store.log(key).live().overlaps(seqs.clone()) {
                cx.store.set_attempts(key, seqs, after);
            }
        }
    }
}
