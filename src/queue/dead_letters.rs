//! Messages on their way out to an exchange.
//!
//! One leaves the ready count at once, but stays in its log until the queues that it goes to have
//! it safely, so a crash can repeat it but not lose it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::lane::Shares;
use super::{Context, Queue};
use crate::config::{DEAD_LETTER_RETRY_MS, SOCKET_BATCH_BYTES};
use crate::letter::Stretch;
use crate::message::Run;
use crate::ranges::Ranges;
use crate::topology::QueueDef;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

impl Reason {
    pub const ALL: [Self; 4] =
        [Self::Rejected, Self::Expired, Self::MaxLength, Self::DeliveryLimit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Died(Reason),
    /// An exchange's hidden queue has held it long enough.
    Released,
    /// An operator sends it back to the queue in which it died.
    Redriven,
}

/// Messages for the shard to route. It reports back through [`Queue::forwarded`].
pub struct Forward {
    pub source: Arc<QueueDef>,
    pub stretch: Stretch,
    pub cause: Cause,
    pub run: Run,
}

#[derive(Default)]
pub(super) struct DeadLetters {
    /// In the order in which they died.
    waiting: VecDeque<(Stretch, Cause)>,
    /// What an `at-least-once` queue could not hand over, and when it tries again.
    untaken: VecDeque<(Stretch, Cause)>,
    retry_ms: u64,
    /// How many messages and body bytes are on their way out, at whatever stage.
    count: u64,
    body_bytes: u64,
}

impl DeadLetters {
    pub(super) fn add(&mut self, stretch: Stretch, cause: Cause) {
        self.count += stretch.count();
        self.body_bytes += stretch.body_bytes;
        push(&mut self.waiting, stretch, cause);
    }
}

fn push(line: &mut VecDeque<(Stretch, Cause)>, stretch: Stretch, cause: Cause) {
    if !line.back_mut().is_some_and(|(last, same)| *same == cause && last.absorb(&stretch)) {
        line.push_back((stretch, cause));
    }
}

impl Queue {
    /// Dead-letters messages that are no longer ready or held, or drops them if there is nowhere
    /// for them to go.
    pub(super) fn kill(&mut self, stretch: Stretch, reason: Reason, cx: &mut Context) {
        match self.settings().dead_lettering {
            Some(_) => self.dead_letters.add(stretch, Cause::Died(reason)),
            None => self.lanes.get(stretch.lane).settle(stretch, cx.store),
        }
    }

    fn is_at_least_once(&self) -> bool {
        self.settings().dead_lettering.as_ref().is_some_and(|it| it.at_least_once)
    }

    /// The dead letters that count against the length limits, so that they cannot pile up unseen.
    pub(super) fn undelivered_dead_letters(&self) -> (u64, u64) {
        let DeadLetters { count, body_bytes, .. } = self.dead_letters;
        if self.is_at_least_once() { (count, body_bytes) } else { (0, 0) }
    }

    /// Takes back the dead letters that an `at-least-once` queue is stuck with.
    pub(super) fn recall_untaken(&mut self) -> impl Iterator<Item = Stretch> + use<> {
        let letters = &mut self.dead_letters;
        for (stretch, _) in &letters.untaken {
            letters.count -= stretch.count();
            letters.body_bytes = letters.body_bytes.saturating_sub(stretch.body_bytes);
        }
        std::mem::take(&mut letters.untaken).into_iter().map(|(stretch, _)| stretch)
    }

    pub(super) fn forward_dead_letters(&mut self, cx: &mut Context) {
        if !self.dead_letters.untaken.is_empty() {
            let DeadLetters { waiting, untaken, retry_ms, .. } = &mut self.dead_letters;
            match *retry_ms {
                at_ms if at_ms > cx.now_ms => self.wake_at(at_ms),
                _ => {
                    untaken.append(waiting);
                    std::mem::swap(waiting, untaken);
                }
            }
        }
        while let Some((rest, cause)) = self.dead_letters.waiting.front_mut() {
            cx.turn.awaits_room = cx.forward_room_bytes == 0;
            if cx.turn.awaits_room || !cx.turn.step() {
                return;
            }
            let (lane, start) = (rest.lane, rest.seqs.start);
            let Some(chunk) = cx.store.chunk(self.lanes.get(lane).key, start) else { return };
            let run = chunk.take(rest.seqs.clone(), SOCKET_BATCH_BYTES.min(cx.forward_room_bytes));
            rest.seqs.start += u64::from(run.count());
            let stretch =
                Stretch { lane, seqs: start..rest.seqs.start, body_bytes: run.body_bytes() };
            cx.turn.spend(run.frames().len());
            cx.forward_room_bytes = cx.forward_room_bytes.saturating_sub(run.frames().len());
            cx.forwards.push(Forward { source: self.def.clone(), stretch, cause: *cause, run });
            self.dead_letters.waiting.pop_front_if(|(rest, _)| rest.seqs.is_empty());
        }
    }

    /// `untaken` are the sequence numbers of those that were unroutable or refused. Returns how
    /// many it has dropped.
    pub fn forwarded(
        &mut self,
        stretch: Stretch,
        cause: Cause,
        untaken: &Ranges,
        cx: &mut Context,
    ) -> u64 {
        let is_redriven = cause == Cause::Redriven;
        let keeps_untaken = self.is_at_least_once() && !is_redriven;
        let (mut shares, mut rest) = (Shares::of(&stretch), stretch.seqs);
        while !rest.is_empty() {
            let (is_untaken, end) = untaken.stretch(rest.clone());
            let part = shares.take(std::mem::replace(&mut rest.start, end)..end);
            let letters = &mut self.dead_letters;
            if keeps_untaken && is_untaken.is_some() {
                if letters.untaken.is_empty() {
                    letters.retry_ms = cx.now_ms + DEAD_LETTER_RETRY_MS;
                }
                push(&mut letters.untaken, part, cause);
                self.deadline_ms = Some(letters.retry_ms);
            } else {
                letters.count -= part.count();
                let left_bytes = letters.body_bytes.saturating_sub(part.body_bytes);
                letters.body_bytes = if letters.count == 0 { 0 } else { left_bytes };
                match is_redriven {
                    true => self.redriven(part, is_untaken.is_none(), cx),
                    false => self.lanes.get(part.lane).settle(part, cx.store),
                }
            }
        }
        if keeps_untaken || is_redriven { 0 } else { untaken.count() }
    }
}
