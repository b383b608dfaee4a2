//! Messages that wait for the same thing, and when each is offered again.
//!
//! They are offered in rounds, oldest first. A round is one message until the targets take it, so a
//! million messages that wait for a full queue cost no more than ten do. After a round of which
//! nothing was taken comes a sweep: a round that tries messages further back. It is narrow, as those
//! differ only in size, unless they may be bound for other queues than the first.
//!
//! For example, 5,000 small messages wait for a full queue:
//!
//! | Offered | Taken | What follows |
//! |---|---|---|
//! | 0..1 | none | a sweep, at once |
//! | 1..9, a sweep | none | a pause of 10 ms, which doubles each time up to a second |
//! | 0..1 | none | a sweep, at once |
//! | 9..17, a sweep | none | a pause of 20 ms, in which the queue is drained |
//! | 0..1 | all | at once, a round twice as large as what was taken |
//! | 1..3 | all | the same, until none is left |

use std::collections::BTreeMap;

use crate::base::limits::{KIB, REOFFER_PAUSE_MAX_MS, REOFFER_PAUSE_MIN_MS};
use crate::queue::forward::OutgoingRange;
use crate::queue::row::Row;

/// How many messages a round offers at least and at most, and how many a sweep does.
const ROUND_MIN: u64 = 1;
const ROUND_MAX: u64 = 16 * 1024;
const NARROW_SWEEP: u64 = 8;
const WIDE_SWEEP: u64 = 1024;
/// A larger message counts as several towards the size of a round.
const MESSAGE_BYTES: u64 = 4 * KIB as u64;
/// The golden ratio's fraction of `u64::MAX`, whose multiples spread most evenly.
const SCATTER_STEP: u64 = 0x9E37_79B9_7F4A_7C15;

struct Round {
    is_sweep: bool,
    offered: u64,
    answered: u64,
    taken: u64,
}

pub(super) struct Group {
    /// The messages that are not in the present round, by their position. No two rows overlap.
    waiting: BTreeMap<u64, Row>,
    /// The waiting messages, and those of the round that have not been answered.
    count: u64,
    round: Option<Round>,
    round_size: u64,
    is_sweep_next: bool,
    /// The position at which the next sweep begins.
    sweep_position: u64,
    /// How many more messages are swept widely.
    wide_count: u64,
    /// If narrow sweeps are scattered, where the latest began, as a fraction of `u64::MAX`.
    scatter: Option<u64>,
    pause_ms: u64,
    due_ms: u64,
}

impl Group {
    pub(super) fn new(now_ms: u64) -> Self {
        Self {
            waiting: BTreeMap::new(),
            count: 0,
            round: None,
            round_size: ROUND_MIN,
            is_sweep_next: false,
            sweep_position: 0,
            wide_count: 0,
            scatter: None,
            pause_ms: REOFFER_PAUSE_MIN_MS,
            due_ms: now_ms + REOFFER_PAUSE_MIN_MS,
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn row_count(&self) -> usize {
        self.waiting.len()
    }

    /// With the first node of its B-tree, which has room for eleven rows.
    pub(super) fn bytes(&self) -> usize {
        2 * size_of::<Self>()
            + 9 * size_of::<Row>()
            + self.waiting.values().map(Row::bytes).sum::<usize>()
    }

    /// Has the sweeps be wide until they have tried each message once.
    pub(super) fn widen_sweeps(&mut self) {
        self.wide_count = self.count;
    }

    /// Has narrow sweeps sample all the messages, and so soon find a long run that can be taken.
    pub(super) fn scatter_sweeps(&mut self) {
        self.scatter.get_or_insert(0);
    }

    fn next_scattered_position(&mut self) -> Option<u64> {
        let fraction = self.scatter.as_mut()?;
        *fraction = fraction.wrapping_add(SCATTER_STEP);
        let (&start, last) = (self.waiting.keys().next()?, self.waiting.values().next_back()?);
        let span = last.end_position() - start;
        Some(start + ((u128::from(*fraction) * u128::from(span)) >> u64::BITS) as u64)
    }

    pub(super) fn add(&mut self, outgoing: OutgoingRange) {
        self.count += outgoing.range.count();
        let mut position = outgoing.position;
        self.cut_at(position);
        let row = match self.waiting.range_mut(..position).next_back() {
            Some((&start, before)) => before.absorb(Row::new(outgoing)).or_else(|| {
                position = start;
                None
            }),
            None => Some(Row::new(outgoing)),
        };
        self.waiting.extend(row.map(|row| (position, row)));
        self.join_next(position);
    }

    /// Joins the row at `position` and the next, unless the round has yet to return messages that
    /// may lie between them, and would cut them again.
    fn join_next(&mut self, position: u64) {
        let end = self.waiting[&position].end_position();
        let next = self.waiting.range(end..).next().map(|(&next, _)| next);
        if let Some(next) = next.filter(|&next| next == end || self.round.is_none())
            && let Some(later) = self.waiting.remove(&next)
            && let Some(later) = self.waiting.get_mut(&position).and_then(|it| it.absorb(later))
        {
            self.waiting.insert(next, later);
        }
    }

    /// Sees to it that no row has messages on both sides of `position`.
    fn cut_at(&mut self, position: u64) {
        if let Some((_, before)) = self.waiting.range_mut(..position).next_back()
            && before.end_position() > position
        {
            let front = before.split_before(position);
            let back = std::mem::replace(before, front);
            self.waiting.insert(back.head().position, back);
        }
    }

    /// When the next round begins, unless one is under way.
    pub(super) fn due_ms(&self) -> Option<u64> {
        (self.round.is_none() && !self.waiting.is_empty()).then_some(self.due_ms)
    }

    /// Returns what is to be offered. Each message must be reported to [`Group::note_answered`].
    pub(super) fn begin_round(&mut self, now_ms: u64) -> Vec<OutgoingRange> {
        let is_sweep = std::mem::take(&mut self.is_sweep_next);
        if is_sweep && self.wide_count == 0 && self.count > NARROW_SWEEP {
            self.sweep_position = self.next_scattered_position().unwrap_or(self.sweep_position);
        }
        let sweep_size = if self.wide_count > 0 { WIDE_SWEEP } else { NARROW_SWEEP };
        let (mut position, size) =
            if is_sweep { (self.sweep_position, sweep_size) } else { (0, self.round_size) };
        let (mut offers, mut offered, mut room) = (Vec::new(), 0, size);
        while room > 0
            && let Some(mut first) = self.take_from(position)
        {
            let range = &first.head().range;
            let weight = (range.body_bytes / range.count()).div_ceil(MESSAGE_BYTES);
            let count = range.count().min(room.div_ceil(weight.max(1)));
            let offer = first.pop_front(count);
            if first.count() > 0 {
                self.waiting.insert(first.head().position, first);
            }
            room = room.saturating_sub(count * weight.max(1));
            (position, offered) = (offer.position + count, offered + count);
            offers.push(offer);
        }
        let has_more = self.waiting.last_key_value().is_some_and(|(&last, _)| last >= position);
        if is_sweep {
            self.wide_count = self.wide_count.saturating_sub(offered);
            self.sweep_position = if has_more { position } else { 0 };
        } else {
            self.sweep_position = self.sweep_position.max(position);
        }
        self.round = (offered > 0).then_some(Round { is_sweep, offered, answered: 0, taken: 0 });
        if offered == 0 {
            self.pause(now_ms);
        }
        offers
    }

    fn pause(&mut self, now_ms: u64) {
        self.due_ms = now_ms + self.pause_ms;
        self.pause_ms = (2 * self.pause_ms).min(REOFFER_PAUSE_MAX_MS);
    }

    /// Takes out the first row of waiting messages at or after `position`.
    fn take_from(&mut self, position: u64) -> Option<Row> {
        self.cut_at(position);
        let (&first, _) = self.waiting.range(position..).next()?;
        self.waiting.remove(&first)
    }

    /// Notes that `count` messages of the round have been answered, and `taken` of them taken. The
    /// caller adds the others again.
    pub(super) fn note_answered(&mut self, count: u64, taken: u64, now_ms: u64) {
        let round = self.round.as_mut().expect("only a round repeats an offer");
        self.count -= count;
        round.answered += count;
        round.taken += taken;
        let Some(round) = self.round.take_if(|round| round.answered == round.offered) else {
            return;
        };
        self.due_ms = now_ms;
        if round.taken > 0 {
            // More like those that a sweep has found may lie behind them.
            self.wide_count += if round.is_sweep { round.taken } else { 0 };
            self.pause_ms = REOFFER_PAUSE_MIN_MS;
        }
        match (round.is_sweep, round.taken) {
            (false, 0) => (self.round_size, self.is_sweep_next) = (ROUND_MIN, true),
            (false, taken) => self.round_size = (2 * taken).clamp(ROUND_MIN, ROUND_MAX),
            (true, 0) => self.pause(now_ms),
            (true, _) => {}
        }
    }

    /// Takes out all messages that are not in the present round.
    pub(super) fn take_waiting(&mut self) -> impl Iterator<Item = Row> + use<> {
        self.count = self.round.as_ref().map_or(0, |round| round.offered - round.answered);
        std::mem::take(&mut self.waiting).into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::LaneId;
    use crate::command::SeqRange;
    use crate::queue::ForwardCause;

    fn refused(count: u64, message_bytes: u64) -> Group {
        let range = SeqRange { lane: LaneId(0), seqs: 0..count, body_bytes: count * message_bytes };
        let (cause, mut refused) = (ForwardCause::DelayEnded, Group::new(0));
        refused.add(OutgoingRange::new(range, cause, 0));
        refused
    }

    /// Runs the rounds that are due by `until_ms`. Returns how many were offered, and which taken.
    fn offer(refused: &mut Group, until_ms: u64, takes: impl Fn(u64) -> bool) -> (u64, Vec<u64>) {
        let (mut offered, mut taken) = (0, Vec::new());
        while let Some(now_ms) = refused.due_ms().filter(|&ms| ms <= until_ms) {
            for mut outgoing in refused.begin_round(now_ms) {
                while outgoing.range.count() > 0 {
                    let one = outgoing.split_to(1);
                    let is_taken = takes(one.position);
                    offered += 1;
                    refused.note_answered(1, is_taken.into(), now_ms);
                    if is_taken { taken.push(one.position) } else { refused.add(one) }
                }
            }
        }
        (offered, taken)
    }

    #[test]
    fn a_full_target_is_offered_about_ten_a_second_however_many_wait() {
        let refused = &mut refused(1_000_000, 100);
        assert!(offer(refused, 10_000, |_| false).0 < 200);
        assert_eq!((refused.count(), refused.waiting.len()), (1_000_000, 1));
    }

    #[test]
    fn scattered_messages_stay_in_few_rows_and_in_order_however_often_they_are_refused() {
        let mut refused = Group::new(0);
        for seq in (0..20_000).step_by(2) {
            let range = SeqRange { lane: LaneId(0), seqs: seq..seq + 1, body_bytes: 1 };
            refused.add(OutgoingRange::new(range, ForwardCause::DelayEnded, seq));
        }
        refused.scatter_sweeps();
        offer(&mut refused, 20_000, |_| false);
        assert!(refused.bytes() < 15_000, "{}", refused.bytes());
        assert!(offer(&mut refused, 22_000, |_| true).1.into_iter().eq((0..20_000).step_by(2)));
    }

    #[test]
    fn a_few_are_offered_once_a_second_too() {
        assert!(offer(&mut refused(3, 100), 10_000, |_| false).0 < 3 * 20);
    }

    #[test]
    fn large_messages_are_offered_one_at_a_time() {
        assert!(offer(&mut refused(1000, 16 << 20), 10_000, |_| false).0 < 40);
    }

    #[test]
    fn all_go_in_order_and_without_a_pause_once_the_target_has_room() {
        let refused = &mut refused(50_000, 100);
        offer(refused, 5000, |_| false);
        let due_ms = refused.due_ms().unwrap();
        assert_eq!(offer(refused, due_ms, |_| true).1, Vec::from_iter(0..50_000));
    }

    #[test]
    fn messages_that_nobody_takes_do_not_hold_up_the_others_for_ever() {
        let refused = &mut refused(5000, 100);
        refused.widen_sweeps();
        assert_eq!(offer(refused, 5000, |position| position >= 4000).1.len(), 1000);
    }
}
