//! Messages on their way out to an exchange.
//!
//! One leaves the ready count at once, but stays in its log until the queues that it goes to have
//! it safely, so a crash can repeat it but not lose it. After a restart it goes on from there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::lane::{Lane, Shares};
use super::{Context, Queue, Reason};
use crate::config::{DEAD_LETTER_RETRY_MS, SOCKET_BATCH_BYTES, TICK_MS};
use crate::ids::{IdMap, QueueId};
use crate::letter::Stretch;
use crate::message::Run;
use crate::ranges::Ranges;
use crate::store::{Store, Ticket};
use crate::topology::QueueDef;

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

/// Messages that leave for one cause.
#[derive(Clone)]
pub struct Departure {
    pub stretch: Stretch,
    pub cause: Cause,
    /// Once some queue has taken them, they go only to these, which have refused them.
    pub refusers: Option<Arc<[QueueId]>>,
}

/// Messages for the shard to route. It reports back through [`Queue::forwarded`].
pub struct Forward {
    pub source: Arc<QueueDef>,
    pub departure: Departure,
    pub run: Run,
}

/// What became of forwarded messages, by their sequence numbers.
#[derive(Default)]
pub struct Reception {
    /// To how many queues each was sent, if to any.
    pub targets: Ranges<usize>,
    pub refusals: IdMap<QueueId, Ranges>,
}

impl Reception {
    /// The first one's number of targets and those that refused it, and where within `seqs` that
    /// stops being so.
    fn stretch(&self, seqs: Range<u64>) -> (usize, Vec<QueueId>, u64) {
        let ((targets, mut end), mut refusers) = (self.targets.stretch(seqs.clone()), Vec::new());
        for (&queue, refused) in &self.refusals {
            let (is_refused, until) = refused.stretch(seqs.start..end);
            refusers.extend(is_refused.map(|()| queue));
            end = until;
        }
        refusers.sort_unstable();
        (targets.unwrap_or(0), refusers, end)
    }
}

#[derive(Default)]
pub(super) struct DeadLetters {
    /// An `at-least-once` one waits here until its death is on disk, so that no crash can make it
    /// ready again once another queue has it.
    unstored: VecDeque<(Ticket, Departure)>,
    /// In the order in which they died.
    waiting: VecDeque<Departure>,
    /// What an `at-least-once` queue could not hand over, and when it tries again.
    untaken: VecDeque<Departure>,
    retry_ms: u64,
    /// How many messages and body bytes are on their way out, at whatever stage.
    pub count: u64,
    pub body_bytes: u64,
}

impl DeadLetters {
    pub(super) fn add(&mut self, stretch: Stretch, cause: Cause) {
        let departure = self.count_in(stretch, cause);
        push(&mut self.waiting, departure);
    }

    fn count_in(&mut self, stretch: Stretch, cause: Cause) -> Departure {
        self.count += stretch.count();
        self.body_bytes += stretch.body_bytes;
        Departure { stretch, cause, refusers: None }
    }

    /// Takes over those that had not arrived by a restart.
    pub(super) fn resume(&mut self, lane: &mut Lane, store: &Store) {
        let mut shares = lane.ready_shares();
        for (seqs, reason) in store.log(lane.key).dead().among(&lane.ready).iter() {
            self.add(lane.unready_stretch(shares.take(seqs)), Cause::Died(reason));
        }
    }

    /// The bytes of a part of a stretch are an estimate, so the last message takes what is left.
    fn count_out(&mut self, stretch: &Stretch) {
        self.count -= stretch.count();
        let left_bytes = self.body_bytes.saturating_sub(stretch.body_bytes);
        self.body_bytes = if self.count == 0 { 0 } else { left_bytes };
    }
}

fn push(line: &mut VecDeque<Departure>, next: Departure) {
    let is_alike = |last: &Departure| last.cause == next.cause && last.refusers == next.refusers;
    if !line.back_mut().is_some_and(|last| is_alike(last) && last.stretch.absorb(&next.stretch)) {
        line.push_back(next);
    }
}

impl Queue {
    /// Dead-letters messages that are no longer ready or held, or drops them if there is nowhere
    /// for them to go.
    pub(super) fn kill(&mut self, stretch: Stretch, reason: Reason, cx: &mut Context) {
        let lane = self.lanes.get(stretch.lane);
        if self.def.settings.dead_lettering.is_none() {
            return lane.settle(stretch, cx.store);
        }
        cx.store.note_death(lane.key, stretch.seqs.clone(), reason);
        if self.is_at_least_once() {
            let departure = self.dead_letters.count_in(stretch, Cause::Died(reason));
            self.dead_letters.unstored.push_back((cx.store.hurry(), departure));
        } else {
            self.dead_letters.add(stretch, Cause::Died(reason));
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
        let untaken = std::mem::take(&mut self.dead_letters.untaken);
        untaken.iter().for_each(|it| self.dead_letters.count_out(&it.stretch));
        untaken.into_iter().map(|it| it.stretch)
    }

    /// Has the queue look again soon, as it waits for the disk. A full one may take long.
    pub(super) fn await_disk(&mut self, cx: &Context) {
        self.wake_at(cx.now_ms + if cx.store.is_disk_full() { TICK_MS } else { 1 });
    }

    fn line_up_stored(&mut self, cx: &Context) {
        let DeadLetters { unstored, waiting, .. } = &mut self.dead_letters;
        while let Some((_, departure)) = unstored.pop_front_if(|it| cx.store.is_stored(it.0)) {
            push(waiting, departure);
        }
        if !unstored.is_empty() {
            self.await_disk(cx);
        }
    }

    pub(super) fn forward_dead_letters(&mut self, cx: &mut Context) {
        if !self.dead_letters.unstored.is_empty() {
            self.line_up_stored(cx);
        }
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
        while let Some(first) = self.dead_letters.waiting.front_mut() {
            cx.turn.awaits_room = cx.forward_room_bytes == 0;
            if cx.turn.awaits_room || !cx.turn.step() {
                return;
            }
            let rest = &mut first.stretch;
            let (lane, start) = (rest.lane, rest.seqs.start);
            let Some(chunk) = cx.store.chunk(self.lanes.get(lane).key, start) else { return };
            let run = chunk.take(rest.seqs.clone(), SOCKET_BATCH_BYTES.min(cx.forward_room_bytes));
            rest.seqs.start += u64::from(run.count());
            let stretch =
                Stretch { lane, seqs: start..rest.seqs.start, body_bytes: run.body_bytes() };
            cx.turn.spend(run.frames().len());
            cx.forward_room_bytes = cx.forward_room_bytes.saturating_sub(run.frames().len());
            let departure = Departure { stretch, ..first.clone() };
            cx.forwards.push(Forward { source: self.def.clone(), departure, run });
            self.dead_letters.waiting.pop_front_if(|it| it.stretch.seqs.is_empty());
        }
    }

    /// Returns how many it has dropped, as they were unroutable or refused.
    pub fn forwarded(&mut self, sent: Departure, reception: &Reception, cx: &mut Context) -> u64 {
        let (mut shares, mut rest, mut dropped) = (Shares::of(&sent.stretch), sent.stretch.seqs, 0);
        while !rest.is_empty() {
            let (targets, refusers, end) = reception.stretch(rest.clone());
            let part = shares.take(std::mem::replace(&mut rest.start, end)..end);
            // Refusers that have since been deleted or unbound are owed nothing.
            let has_arrived = refusers.is_empty() && (targets > 0 || sent.refusers.is_some());
            if sent.cause == Cause::Redriven {
                self.dead_letters.count_out(&part);
                self.redriven(part, has_arrived, cx);
            } else if has_arrived || !self.is_at_least_once() {
                dropped += if has_arrived { 0 } else { part.count() };
                self.dead_letters.count_out(&part);
                self.lanes.get(part.lane).settle(part, cx.store);
            } else {
                let has_taker = refusers.len() < targets;
                let refusers =
                    if has_taker { Some(refusers.into()) } else { sent.refusers.clone() };
                self.offer_later(
                    Departure { stretch: part, cause: sent.cause, refusers },
                    cx.now_ms,
                );
            }
        }
        dropped
    }

    fn offer_later(&mut self, departure: Departure, now_ms: u64) {
        if self.dead_letters.untaken.is_empty() {
            self.dead_letters.retry_ms = now_ms + DEAD_LETTER_RETRY_MS;
        }
        push(&mut self.dead_letters.untaken, departure);
        self.wake_at(self.dead_letters.retry_ms);
    }
}
