//! Messages on their way to other queues: dead letters, redriven messages and delayed ones.
//!
//! Such a message is no longer ready, but it stays in its log until the queues that it goes to have
//! it safely. So a crash can repeat it, but cannot lose it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::common::Timer;
use super::context::{Context, MustWait};
use super::forward::{Forward, ForwardCause, ForwardOutcome, OutgoingRange, UniformOutcome};
use super::grace::Grace;
use super::lanes::Lanes;
use super::rank::is_priority_lane;
use super::reoffer::{GroupKey, Reoffers};
use super::row::Row;
use super::split::Amount;
use crate::base::ids::QueueId;
use crate::base::limits::SOCKET_BATCH_BYTES;
use crate::command::{Obstacle, SeqRange};
use crate::store::{LogKey, Store, SyncPoint};
use crate::topology::QueueDef;

/// This many rows keep the forwarder busy for longer than it takes to find more.
const LONG_LINE_ROWS: usize = 1024;

/// Each tentative offer copies a large message.
const TENTATIVE_PAUSE_MS: u64 = 500;

/// How an offer of messages to their targets has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OfferResult {
    /// Every target has them.
    Taken,
    /// At least one target has refused them.
    Refused,
    Unroutable,
    /// Their route was given up for taking too many steps, so queues may be owed them.
    Abandoned,
}

/// Messages that are no longer outgoing. The caller must settle them or make them ready.
pub(super) struct Finished {
    pub range: SeqRange,
    pub cause: ForwardCause,
    pub result: OfferResult,
    /// If some queue has taken them, those that have not.
    pub refused_by: Option<Arc<[QueueId]>>,
    /// See [`ForwardOutcome::stored_refusals`].
    pub stored_refusers: Vec<QueueId>,
    pub obstacle: Obstacle,
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// These join `waiting` when the journal has been synced this far.
    unsynced: VecDeque<(SyncPoint, Row)>,
    /// These are handed to the shard in this order.
    waiting: VecDeque<Row>,
    /// These go before `waiting`, whose front they were. While the first is a large message that has no
    /// room, others may pass them.
    passed: VecDeque<Row>,
    grace: Grace,
    /// When large messages are tried again, after a tentative offer has been refused.
    large_retry_ms: u64,
    /// How many messages of those two a restart would drop.
    transient_count: u64,
    reoffers: Option<Box<Reoffers>>,
    /// The messages at all those stages, and those that the shard has not yet reported on.
    total: Amount,
    /// Those of `total` that are `at-least-once` dead letters.
    at_least_once: Amount,
    next_position: u64,
}

fn push_row(line: &mut VecDeque<Row>, row: Row) {
    let row = match line.back_mut() {
        Some(last) => last.absorb(row),
        None => Some(row),
    };
    line.extend(row);
}

fn pop_messages(line: &mut VecDeque<Row>, count: u64) -> OutgoingRange {
    let front = line[0].pop_front(count);
    line.pop_front_if(|it| it.count() == 0);
    front
}

/// Takes the first batch off a line, unless that must be committed or read first, or has no room for its copy.
fn pop_forward(
    line: &mut VecDeque<Row>,
    key: LogKey,
    source: &Arc<QueueDef>,
    cx: &mut Context,
) -> Result<Forward, MustWait> {
    let (mut seqs, mut refused_by) =
        (line[0].head().range.seqs.clone(), line[0].head().refused_by.clone());
    // Some queues may have taken them before a restart.
    if let (None, Some(refusals)) = (&refused_by, cx.store.log(key).refusals()) {
        (refused_by, seqs.end) = refusals.leading(seqs.clone());
    }
    let (seq, frame_bytes) = (seqs.start, SOCKET_BATCH_BYTES.min(cx.forward_room_bytes));
    // Until then, the group's next leader may still refuse the message whose dead letter this is.
    if matches!(line[0].head().cause, ForwardCause::Died(_)) && cx.store.awaits_commit(key, seq) {
        return Err(MustWait);
    }
    let batch = cx.store.take_to_forward(key, seqs, frame_bytes).ok_or(MustWait)?;
    let copy_room = cx.store.room_to_copy(key, seq, &batch).map_err(|_| MustWait)?;
    // Neither can spill, so unless the original gives its room up, the copy keeps the overdraft.
    let is_tentative = copy_room.is_some()
        && cx.store.is_out_of_room()
        && cx.store.is_overdrawn()
        && (cx.store.is_stranded(key, seq) || !batch.is_leased());
    let mut outgoing = OutgoingRange { refused_by, ..pop_messages(line, batch.count().into()) };
    outgoing.range.body_bytes = batch.body_bytes();
    Ok(Forward { source: source.clone(), outgoing, batch, copy_room, is_tentative })
}

impl Outgoing {
    pub(super) fn total(&self) -> Amount {
        self.total
    }

    pub(super) fn at_least_once(&self) -> Amount {
        self.at_least_once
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

    pub(super) fn has_long_line(&self) -> bool {
        self.waiting.len() >= LONG_LINE_ROWS
    }

    /// How many messages have ever become outgoing.
    pub(super) fn added_count(&self) -> u64 {
        self.next_position
    }

    /// How many of those no longer are.
    pub(super) fn finished_count(&self) -> u64 {
        self.next_position - self.total.count
    }

    /// Frees the room of messages that have left, and returns what the others take.
    pub(super) fn shrink(&mut self) -> usize {
        self.unsynced.shrink_to(2 * self.unsynced.len());
        self.waiting.shrink_to(2 * self.waiting.len());
        self.passed.shrink_to(2 * self.passed.len());
        let rows =
            self.unsynced.iter().map(|(_, row)| row).chain(&self.waiting).chain(&self.passed);
        rows.map(Row::bytes).sum::<usize>() + self.reoffers.as_ref().map_or(0, |it| it.bytes())
    }

    pub(super) fn add(&mut self, range: SeqRange, cause: ForwardCause) {
        self.add_for(range, cause, None);
    }

    /// Adds messages that go only to `refused_by`, if that is set.
    pub(super) fn add_for(
        &mut self,
        range: SeqRange,
        cause: ForwardCause,
        refused_by: Option<Arc<[QueueId]>>,
    ) {
        let outgoing = self.count_in(range, cause);
        self.push_waiting(Row::new(OutgoingRange { refused_by, ..outgoing }));
    }

    /// Adds messages that must not be offered until the journal has been synced to `point`.
    pub(super) fn add_after_sync(
        &mut self,
        range: SeqRange,
        cause: ForwardCause,
        point: SyncPoint,
    ) {
        let row = Row::new(self.count_in(range, cause));
        let row = match self.unsynced.back_mut().filter(|last| last.0 == point) {
            Some((_, last)) => last.absorb(row),
            None => Some(row),
        };
        self.unsynced.extend(row.map(|row| (point, row)));
    }

    fn push_waiting(&mut self, row: Row) {
        if !row.head().range.lane.is_durable() {
            self.transient_count += row.count();
        }
        push_row(&mut self.waiting, row);
    }

    fn count_in(&mut self, range: SeqRange, cause: ForwardCause) -> OutgoingRange {
        let position = self.next_position;
        self.next_position += range.count();
        for amount in self.amounts(cause) {
            amount.count += range.count();
            amount.body_bytes += range.body_bytes;
        }
        OutgoingRange::new(range, cause, position)
    }

    /// The amounts in which messages with this cause count.
    fn amounts(&mut self, cause: ForwardCause) -> impl Iterator<Item = &mut Amount> {
        let at_least_once = cause.is_at_least_once_death().then_some(&mut self.at_least_once);
        at_least_once.into_iter().chain([&mut self.total])
    }

    /// The bytes of a part of a range are an estimate, so the last message takes what is left.
    fn count_out(&mut self, cause: ForwardCause, gone: Amount) {
        for amount in self.amounts(cause) {
            amount.count -= gone.count;
            let left_bytes = amount.body_bytes.saturating_sub(gone.body_bytes);
            amount.body_bytes = if amount.count == 0 { 0 } else { left_bytes };
        }
        if self.is_empty() {
            assert!(self.waiting.is_empty() && self.passed.is_empty());
            assert!(self.unsynced.is_empty() && !self.has_transient());
            self.reoffers = None;
        }
    }

    fn take_refused(&mut self) -> Vec<Row> {
        self.reoffers.as_mut().map(|reoffers| reoffers.take_waiting()).unwrap_or_default()
    }

    /// Gives up on the messages that wait to be offered again, and returns them.
    pub(super) fn withdraw_refused(&mut self) -> Vec<Row> {
        let refused = self.take_refused();
        refused.iter().for_each(|row| self.count_out(row.head().cause, row.amount()));
        refused
    }

    /// Offers all refused messages again, whether that is due or not.
    pub(super) fn reoffer_all(&mut self) {
        for mut row in self.take_refused() {
            row.leave_group();
            self.push_waiting(row);
        }
    }

    /// Begins the rounds of refused messages that are due. Returns when the next one will be.
    fn reoffer_due(&mut self, now_ms: u64) -> Option<u64> {
        let reoffers = self.reoffers.as_mut()?;
        if reoffers.due_ms()? <= now_ms {
            reoffers
                .begin_due_rounds(now_ms)
                .into_iter()
                .for_each(|it| self.push_waiting(Row::new(it)));
        }
        self.reoffers.as_ref()?.due_ms()
    }

    /// Hands the shard as many messages as it has room for. They are routed as `source` says.
    pub(super) fn forward(
        &mut self,
        source: &Arc<QueueDef>,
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
        let mut is_passing = false;
        loop {
            let is_waiting_next = is_passing || self.passed.is_empty();
            let line = if is_waiting_next { &mut self.waiting } else { &mut self.passed };
            let Some(SeqRange { lane, seqs, .. }) = line.front().map(|it| it.head().range.clone())
            else {
                break;
            };
            if !cx.budget.take_forward_step(cx.forward_room_bytes) {
                return;
            }
            let key = lanes.get(lane).key();
            let is_large = cx.store.large_span(key, seqs.start).is_some();
            if is_passing && (is_large || is_priority_lane(lane)) {
                is_passing = !self.set_aside(key, is_large, cx.store);
                continue;
            }
            // A large message is routed at once, so it takes no room until it is its turn.
            if is_large && cx.must_hold_large {
                return;
            }
            let forward = if is_large && cx.now_ms < self.large_retry_ms {
                timer.wake_at(self.large_retry_ms);
                Err(MustWait)
            } else {
                pop_forward(line, key, source, cx)
            };
            let Ok(forward) = forward else {
                let may_be_passed = source.delays()
                    || source.hidden_queue_of.is_none()
                        && cx.store.is_out_of_room()
                        && !cx.store.is_stranded(key, seqs.start);
                is_passing = is_large && may_be_passed && self.grace.is_over(timer, cx.now_ms);
                if is_passing { continue } else { return }
            };
            if !lane.is_durable() {
                self.transient_count -= forward.outgoing.range.count();
            }
            cx.push_forward(forward);
        }
        if !is_passing {
            self.grace.reset();
        }
    }

    /// Moves the first span of `waiting` to `passed`. A large message that is stranded in memory has the
    /// room that the others wait for, so it goes before them all. Returns whether it was one.
    fn set_aside(&mut self, key: LogKey, is_large: bool, store: &Store) -> bool {
        let seq = self.waiting[0].head().range.seqs.start;
        let span = store.span_from(key, seq).expect("an outgoing message is live");
        let front = Row::new(pop_messages(&mut self.waiting, span.seqs.end - seq));
        let goes_first = is_large && store.is_stranded(key, seq);
        match goes_first {
            true => self.passed.push_front(front),
            false => push_row(&mut self.passed, front),
        }
        goes_first
    }

    /// Works through the shard's report on `sent`, up to the next messages that are finished.
    /// `keeps` says whether messages that were not taken are to be offered again.
    pub(super) fn next_finished(
        &mut self,
        sent: &mut OutgoingRange,
        outcome: &ForwardOutcome,
        queue: QueueId,
        cx: &mut Context,
        keeps: impl Fn(ForwardCause, OfferResult) -> bool,
    ) -> Option<Finished> {
        let now_ms = cx.now_ms;
        while !sent.range.seqs.is_empty() {
            let UniformOutcome {
                count,
                targets,
                is_abandoned,
                refused_by,
                stored_refusers,
                obstacle,
            } = outcome.leading(sent.range.seqs.clone());
            let mut part = sent.split_to(count);
            let result = if !refused_by.is_empty() {
                OfferResult::Refused
            } else if is_abandoned {
                OfferResult::Abandoned
            } else if targets > 0 || part.refused_by.is_some() {
                // A queue that refused and has since been deleted is owed nothing.
                OfferResult::Taken
            } else {
                OfferResult::Unroutable
            };
            if (1..targets).contains(&refused_by.len()) {
                part.refused_by = Some(refused_by[..].into());
                if !part.cause.offer().is_final() || outcome.is_tentative {
                    cx.store.note_refusal(
                        LogKey { queue, lane: part.range.lane },
                        part.range.seqs.clone(),
                        &stored_refusers,
                    );
                }
            }
            if outcome.is_tentative && result == OfferResult::Refused {
                self.large_retry_ms = now_ms + TENTATIVE_PAUSE_MS;
                self.transient_count += if part.range.lane.is_durable() { 0 } else { count };
                self.passed.push_front(Row::new(part));
                continue;
            }
            let is_kept = result != OfferResult::Taken && keeps(part.cause, result);
            if let Some(reoffers) = &mut self.reoffers {
                reoffers.note_answered(&part, is_kept, now_ms);
            }
            if !is_kept {
                self.count_out(part.cause, Amount { count, body_bytes: part.range.body_bytes });
                let OutgoingRange { range, cause, refused_by, .. } = part;
                return Some(Finished {
                    range,
                    cause,
                    result,
                    refused_by,
                    stored_refusers,
                    obstacle,
                });
            }
            let reoffers = self.reoffers.get_or_insert_default();
            reoffers.note_version(outcome.version);
            reoffers.add(part, obstacle, GroupKey::mixed(outcome), now_ms);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{GroupId, ShardId};
    use crate::queue::rig::{Rig, dead_lettering, range};

    #[test]
    fn a_dead_letter_leaves_only_once_its_group_has_committed_the_message() {
        let rig = &mut Rig::new(|def| {
            (def.durable, def.shard) = (true, ShardId::of_group(GroupId(0)));
            def.settings.max_length = Some(1);
            def.settings.dead_lettering = dead_lettering();
        });
        rig.with(|queue, cx| cx.store.lead(queue.def().id, GroupId(0)));
        rig.publish("a b");
        assert_eq!(rig.take_forwards(), "");
        rig.with(|_, cx| {
            let effects = cx.store.take_effects(GroupId(0));
            cx.store.apply(effects, |_| true);
            assert!(cx.store.has_woken());
        });
        rig.advance_to(0);
        assert_eq!(rig.take_forwards(), "a");
    }

    #[test]
    fn a_message_that_one_of_two_queues_refused_is_offered_again_only_to_that_one() {
        let mut outgoing = Outgoing::default();
        let mut sent = outgoing.count_in(range(0..3), ForwardCause::DelayEnded);
        let mut outcome = ForwardOutcome::default();
        outcome.targets.set(0..3, 2);
        outcome.refusals.entry(QueueId(7)).or_default().insert(1..2);
        outcome.note_stored(|_| true);
        let key = LogKey { queue: QueueId(1), lane: sent.range.lane };
        Rig::new(|_| {}).with(|_, cx| {
            cx.store.open(key, true);
            let finished = std::iter::from_fn(|| {
                outgoing.next_finished(&mut sent, &outcome, key.queue, cx, |_, _| true)
            });
            assert_eq!(Vec::from_iter(finished.map(|it| it.range.seqs)), [0..1, 2..3]);
            let stored = cx.store.log(key).refusals().unwrap().leading(1..3);
            assert_eq!(stored, (Some([QueueId(7)].into()), 2));
        });
        assert_eq!((outgoing.total().count, outgoing.refused_count()), (1, 1));
        outgoing.reoffer_all();
        assert_eq!(outgoing.waiting[0].head().refused_by.as_deref(), Some(&[QueueId(7)][..]));
    }
}
