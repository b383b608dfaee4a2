//! Messages on their way out to an exchange.
//!
//! One leaves the ready count at once, but stays in its log until the queues that it goes to have
//! it safely, so a crash can repeat it but not lose it. After a restart it goes on from there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::lane::{Lane, Shares};
use super::refused::Refused;
use super::{Context, DeathReason, Queue};
use crate::base::ids::{IdMap, QueueId};
use crate::base::limits::{SOCKET_BATCH_BYTES, TICK_MS};
use crate::base::ranges::Ranges;
use crate::command::{Offer, SeqRange};
use crate::message::Batch;
use crate::store::{Store, SyncPoint};
use crate::topology::QueueDef;

impl DeathReason {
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
    Died(DeathReason),
    /// An exchange's hidden queue has held it long enough, or has found it after a restart.
    Released,
    /// It is no duplicate, and its publisher waits to hear whether the exchange's queues take it.
    Passed,
    /// An operator sends it back to the queue in which it died.
    Redriven,
}

/// Messages that leave for one cause.
#[derive(Clone)]
pub struct Departure {
    pub range: SeqRange,
    pub cause: Cause,
    /// Once some queue has taken them, they go only to these, which have refused them.
    pub refusers: Option<Arc<[QueueId]>>,
    /// How many messages had left the queue before the first of these.
    pub place: u64,
    /// Whether they are being offered again.
    pub is_repeat: bool,
}

impl Departure {
    /// Takes the first `count` messages off. Their bytes are an estimate.
    pub fn split_to(&mut self, count: u64) -> Self {
        let start = self.range.seqs.start;
        let range = Shares::of(&self.range).take(start..start + count);
        let front = Self { range, ..self.clone() };
        self.range.seqs.start += count;
        self.range.body_bytes -= front.range.body_bytes;
        self.place += count;
        front
    }

    /// Takes in `next` if it follows directly, and is alike.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        (self.cause, &self.refusers, self.is_repeat) == (next.cause, &next.refusers, next.is_repeat)
            && self.place + self.range.count() == next.place
            && self.range.absorb(&next.range)
    }
}

/// Messages for the shard to route. It reports back through [`Queue::forwarded`].
pub struct Forward {
    pub source: Arc<QueueDef>,
    pub departure: Departure,
    pub offer: Offer,
    pub batch: Batch,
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
    fn leading(&self, seqs: Range<u64>) -> (usize, Vec<QueueId>, u64) {
        let ((targets, mut end), mut refusers) = (self.targets.leading(seqs.clone()), Vec::new());
        for (&queue, refused) in &self.refusals {
            let (is_refused, until) = refused.leading(seqs.start..end);
            refusers.extend(is_refused.map(|()| queue));
            end = until;
        }
        refusers.sort_unstable();
        (targets.unwrap_or(0), refusers, end)
    }
}

/// A number of messages, and the bytes of their bodies.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub count: u64,
    pub body_bytes: u64,
}

#[derive(Default)]
pub(super) struct DeadLetters {
    /// An `at-least-once` one waits here until its death is on disk, so that no crash can make it
    /// ready again once another queue has it.
    unstored: VecDeque<(SyncPoint, Departure)>,
    /// In the order in which they died.
    waiting: VecDeque<Departure>,
    /// How many of those a restart would drop.
    transient_count: u64,
    refused: Option<Box<Refused>>,
    /// All that are on their way out, at whatever stage.
    total: Amount,
    next_place: u64,
    /// The queue as it was when it last had a dead-letter exchange, if it has lost that since.
    former_def: Option<Arc<QueueDef>>,
}

impl DeadLetters {
    pub(super) fn total(&self) -> Amount {
        self.total
    }

    /// How many a target has refused at least once.
    pub(super) fn refused_count(&self) -> u64 {
        self.refused.as_ref().map_or(0, |refused| refused.count())
    }

    /// Whether some that a restart would drop have yet to be offered.
    pub(super) fn has_transient(&self) -> bool {
        self.transient_count > 0
    }

    pub(super) fn add(&mut self, range: SeqRange, cause: Cause) {
        let departure = self.count_in(range, cause);
        self.line_up(departure);
    }

    fn line_up(&mut self, departure: Departure) {
        if !departure.range.lane.is_durable() {
            self.transient_count += departure.range.count();
        }
        if !self.waiting.back_mut().is_some_and(|last| last.absorb(&departure)) {
            self.waiting.push_back(departure);
        }
    }

    fn count_in(&mut self, range: SeqRange, cause: Cause) -> Departure {
        let place = self.next_place;
        self.next_place += range.count();
        self.total.count += range.count();
        self.total.body_bytes += range.body_bytes;
        Departure { range, cause, refusers: None, place, is_repeat: false }
    }

    /// The bytes of a part of a range are an estimate, so the last message takes what is left.
    fn count_out(&mut self, range: &SeqRange) {
        self.total.count -= range.count();
        self.total.body_bytes = self.total.body_bytes.saturating_sub(range.body_bytes);
        if self.total.count == 0 {
            (self.total.body_bytes, self.refused, self.former_def) = (0, None, None);
        }
    }

    /// Takes over those that had not arrived by a restart.
    pub(super) fn resume(&mut self, lane: &mut Lane, store: &Store) {
        let mut shares = lane.ready_shares();
        for (seqs, reason) in store.log(lane.key).dead().among(&lane.ready).iter() {
            self.add(lane.unready_range(shares.take(seqs)), Cause::Died(reason));
        }
    }

    /// Those that have already died still go where `old` says, unless the queue has a new exchange.
    pub(super) fn outlive(&mut self, old: &Arc<QueueDef>) {
        if self.total.count > 0 && old.settings.dead_lettering.is_some() {
            self.former_def = Some(old.clone());
        }
    }

    fn take_refused(&mut self) -> Vec<Departure> {
        self.refused.iter_mut().flat_map(|refused| refused.take_waiting()).collect()
    }

    /// Takes back those that their targets have refused.
    pub(super) fn recall_refused(&mut self) -> impl Iterator<Item = SeqRange> + use<> {
        let refused = self.take_refused();
        refused.iter().for_each(|it| self.count_out(&it.range));
        refused.into_iter().map(|it| it.range)
    }

    /// Lines up all that have been refused, whether they are due or not.
    pub(super) fn offer_refused(&mut self) {
        for departure in self.take_refused() {
            self.line_up(Departure { is_repeat: false, ..departure });
        }
    }

    /// Lines up a round of refused ones if it is due. Returns when one will be, if it is not.
    fn offer_due(&mut self, now_ms: u64) -> Option<u64> {
        let refused = self.refused.as_mut()?;
        if refused.due_ms()? <= now_ms {
            refused.begin_round(now_ms).into_iter().for_each(|departure| self.line_up(departure));
        }
        self.refused.as_ref()?.due_ms()
    }
}

impl Queue {
    /// Dead-letters messages that are no longer ready or held, or drops them if there is nowhere
    /// for them to go.
    pub(super) fn kill(&mut self, range: SeqRange, reason: DeathReason, cx: &mut Context) {
        let lane = self.lanes.get(range.lane);
        if self.def.settings.dead_lettering.is_none() {
            return lane.settle(range, cx.store);
        }
        cx.store.note_death(lane.key, range.seqs.clone(), reason);
        if self.is_at_least_once() {
            let departure = self.dead_letters.count_in(range, Cause::Died(reason));
            self.dead_letters.unstored.push_back((cx.store.request_sync(), departure));
        } else {
            self.dead_letters.add(range, Cause::Died(reason));
        }
    }

    pub(super) fn is_at_least_once(&self) -> bool {
        self.settings().dead_lettering.as_ref().is_some_and(|it| it.at_least_once)
    }

    /// The dead letters that it keeps until a queue takes them. They count against the length
    /// limits, so that they cannot pile up unseen.
    pub(super) fn kept_dead_letters(&self) -> Amount {
        if self.is_at_least_once() { self.dead_letters.total } else { Amount::default() }
    }

    /// A delayed message has been confirmed long before its queues can refuse it, so it is kept too.
    fn offer_for(&self, cause: Cause) -> Offer {
        match cause {
            Cause::Redriven => Offer::Redrive,
            Cause::Released => Offer::Kept,
            Cause::Died(_) if self.is_at_least_once() => Offer::Kept,
            Cause::Died(_) | Cause::Passed => Offer::Publish,
        }
    }

    /// Has the queue look again soon, as it waits for the disk. A full one may take long.
    pub(super) fn await_disk(&mut self, cx: &Context) {
        self.wake_at(cx.now_ms + if cx.store.is_disk_full() { TICK_MS } else { 1 });
    }

    pub(super) fn forward_dead_letters(&mut self, cx: &mut Context) {
        if self.dead_letters.total.count == 0 {
            return;
        }
        let dead = &mut self.dead_letters;
        while let Some((_, departure)) = dead.unstored.pop_front_if(|it| cx.store.is_synced(it.0)) {
            dead.line_up(departure);
        }
        if !dead.unstored.is_empty() {
            self.await_disk(cx);
        }
        if !cx.halted
            && let Some(due_ms) = self.dead_letters.offer_due(cx.now_ms)
        {
            self.wake_at(due_ms);
        }
        while let Some(first) = self.dead_letters.waiting.front_mut() {
            cx.turn.awaits_room = cx.forward_room_bytes == 0;
            if cx.turn.awaits_room || !cx.turn.step() {
                return;
            }
            let SeqRange { lane, seqs, .. } = first.range.clone();
            let Some(chunk) = cx.store.chunk(self.lanes.get(lane).key, seqs.start) else { return };
            let batch = chunk.take(seqs, SOCKET_BATCH_BYTES.min(cx.forward_room_bytes));
            let mut departure = first.split_to(batch.count().into());
            departure.range.body_bytes = batch.body_bytes();
            self.dead_letters.waiting.pop_front_if(|it| it.range.seqs.is_empty());
            if !lane.is_durable() {
                self.dead_letters.transient_count -= departure.range.count();
            }
            cx.turn.spend(batch.frames().len());
            cx.forward_room_bytes = cx.forward_room_bytes.saturating_sub(batch.frames().len());
            let former = self.dead_letters.former_def.as_ref();
            let source = former.filter(|_| self.settings().dead_lettering.is_none());
            let (source, offer) =
                (source.unwrap_or(&self.def).clone(), self.offer_for(departure.cause));
            cx.forwards.push(Forward { source, departure, offer, batch });
        }
    }

    /// Returns how many it has dropped, as they were unroutable or refused.
    pub fn forwarded(
        &mut self,
        mut sent: Departure,
        reception: &Reception,
        cx: &mut Context,
    ) -> u64 {
        let mut dropped = 0;
        while !sent.range.seqs.is_empty() {
            let (targets, refusers, end) = reception.leading(sent.range.seqs.clone());
            let part = sent.split_to(end - sent.range.seqs.start);
            // Refusers that have since been deleted or unbound are owed nothing.
            let has_arrived = refusers.is_empty() && (targets > 0 || part.refusers.is_some());
            let is_kept = match part.cause {
                _ if has_arrived || self.is_ending() => false,
                Cause::Died(_) => self.is_at_least_once(),
                Cause::Released => !refusers.is_empty(),
                Cause::Passed | Cause::Redriven => false,
            };
            if let (true, Some(refused)) = (part.is_repeat, &mut self.dead_letters.refused) {
                refused.answered(part.range.count(), !is_kept, cx.now_ms);
            }
            if is_kept {
                let has_taker = refusers.len() < targets;
                let refusers = if has_taker { Some(refusers.into()) } else { part.refusers };
                let refused = &mut self.dead_letters.refused;
                let refused = refused.get_or_insert_with(|| Refused::new(cx.now_ms).into());
                refused.add(Departure { refusers, ..part });
                continue;
            }
            self.dead_letters.count_out(&part.range);
            match part.cause {
                Cause::Redriven => self.redriven(part.range, has_arrived, cx),
                Cause::Passed => self.passed(part.range, !refusers.is_empty(), cx),
                Cause::Died(_) | Cause::Released => {
                    dropped += if has_arrived { 0 } else { part.range.count() };
                    self.lanes.get(part.range.lane).settle(part.range, cx.store);
                }
            }
        }
        dropped
    }
}
