//! Messages that their targets have refused, and when each is offered again.
//!
//! They are offered in rounds, oldest first. A round is small until the targets take what it
//! offers, so a million messages that wait for a full queue cost no more than a hundred do. After
//! a round of which nothing was taken comes a sweep, which tries a part further back: those may be
//! bound for other queues.

use std::collections::BTreeMap;

use super::dead_letters::Departure;
use crate::base::limits::{KIB, REOFFER_PAUSE_MAX_MS, REOFFER_PAUSE_MIN_MS};

/// How many messages a round offers at least and at most, and how many a sweep does.
const ROUND_MIN: u64 = 64;
const ROUND_MAX: u64 = 16 * 1024;
const SWEEP: u64 = 1024;
/// Larger messages count as several.
const MESSAGE_BYTES: u64 = 4 * KIB as u64;

struct Round {
    is_sweep: bool,
    offered: u64,
    answered: u64,
    taken: u64,
}

pub(super) struct Refused {
    /// Those that are not in the present round, by their [`Departure::place`].
    waiting: BTreeMap<u64, Departure>,
    /// Those and the unanswered ones of the round.
    count: u64,
    round: Option<Round>,
    round_size: u64,
    is_sweep_next: bool,
    /// The place at which the next sweep begins.
    sweep_place: u64,
    pause_ms: u64,
    due_ms: u64,
}

impl Refused {
    pub(super) fn new(now_ms: u64) -> Self {
        Self {
            waiting: BTreeMap::new(),
            count: 0,
            round: None,
            round_size: ROUND_MIN,
            is_sweep_next: false,
            sweep_place: 0,
            pause_ms: REOFFER_PAUSE_MIN_MS,
            due_ms: now_ms + REOFFER_PAUSE_MIN_MS,
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn add(&mut self, mut departure: Departure) {
        self.count += departure.range.count();
        departure.is_repeat = true;
        let end = departure.place + departure.range.count();
        if self.waiting.get(&end).is_some_and(|next| departure.absorb(next)) {
            self.waiting.remove(&end);
        }
        let before = self.waiting.range_mut(..departure.place).next_back();
        if !before.is_some_and(|(_, before)| before.absorb(&departure)) {
            self.waiting.insert(departure.place, departure);
        }
    }

    /// When the next round begins, unless one is under way.
    pub(super) fn due_ms(&self) -> Option<u64> {
        (self.round.is_none() && !self.waiting.is_empty()).then_some(self.due_ms)
    }

    /// Returns what is to be offered. Each message must be reported to [`Refused::answered`].
    pub(super) fn begin_round(&mut self, now_ms: u64) -> Vec<Departure> {
        let is_sweep = std::mem::take(&mut self.is_sweep_next);
        let (mut place, size) =
            if is_sweep { (self.sweep_place, SWEEP) } else { (0, self.round_size) };
        let (mut offers, mut offered, mut room) = (Vec::new(), 0, size);
        while room > 0
            && let Some(mut first) = self.take_from(place)
        {
            let weight = (first.range.body_bytes / first.range.count()).div_ceil(MESSAGE_BYTES);
            let count = first.range.count().min(room.div_ceil(weight.max(1)));
            let offer = first.split_to(count);
            if first.range.count() > 0 {
                self.waiting.insert(first.place, first);
            }
            room = room.saturating_sub(count * weight.max(1));
            (place, offered) = (offer.place + count, offered + count);
            offers.push(offer);
        }
        let has_more = self.waiting.last_key_value().is_some_and(|(&last, _)| last >= place);
        if is_sweep {
            self.sweep_place = if has_more { place } else { 0 };
        } else {
            self.sweep_place = self.sweep_place.max(place);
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

    /// Takes out the first waiting messages at or after `place` that lie together.
    fn take_from(&mut self, place: u64) -> Option<Departure> {
        if let Some((_, before)) = self.waiting.range_mut(..place).next_back()
            && before.place + before.range.count() > place
        {
            let front = before.split_to(place - before.place);
            return Some(std::mem::replace(before, front));
        }
        let (&first, _) = self.waiting.range(place..).next()?;
        self.waiting.remove(&first)
    }

    /// Messages of the round have been taken or not. Those that were not are added again.
    pub(super) fn answered(&mut self, count: u64, are_taken: bool, now_ms: u64) {
        let round = self.round.as_mut().expect("only a round repeats an offer");
        self.count -= count;
        round.answered += count;
        round.taken += if are_taken { count } else { 0 };
        let Some(round) = self.round.take_if(|round| round.answered == round.offered) else {
            return;
        };
        self.due_ms = now_ms;
        if round.taken > 0 {
            self.pause_ms = REOFFER_PAUSE_MIN_MS;
        }
        match (round.is_sweep, round.taken) {
            (false, 0) => (self.round_size, self.is_sweep_next) = (ROUND_MIN, true),
            (false, taken) => self.round_size = (2 * taken).clamp(ROUND_MIN, ROUND_MAX),
            (true, 0) => self.pause(now_ms),
            (true, _) => {}
        }
    }

    /// Takes out all that are not in the present round.
    pub(super) fn take_waiting(&mut self) -> impl Iterator<Item = Departure> + use<> {
        self.count = self.round.as_ref().map_or(0, |round| round.offered - round.answered);
        std::mem::take(&mut self.waiting).into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::LaneId;
    use crate::command::SeqRange;
    use crate::queue::Cause;

    fn refused(count: u64, message_bytes: u64) -> Refused {
        let range = SeqRange { lane: LaneId(0), seqs: 0..count, body_bytes: count * message_bytes };
        let (cause, mut refused) = (Cause::Released, Refused::new(0));
        refused.add(Departure { range, cause, refusers: None, place: 0, is_repeat: false });
        refused
    }

    /// Batches the rounds that are due by `until_ms`. Returns the numbers offered, and those taken.
    fn offer(refused: &mut Refused, until_ms: u64, takes: impl Fn(u64) -> bool) -> (u64, Vec<u64>) {
        let (mut offered, mut taken) = (0, Vec::new());
        while let Some(now_ms) = refused.due_ms().filter(|&ms| ms <= until_ms) {
            for mut departure in refused.begin_round(now_ms) {
                while departure.range.count() > 0 {
                    let one = departure.split_to(1);
                    let is_taken = takes(one.place);
                    offered += 1;
                    refused.answered(1, is_taken, now_ms);
                    if is_taken { taken.push(one.place) } else { refused.add(one) }
                }
            }
        }
        (offered, taken)
    }

    #[test]
    fn a_full_target_is_offered_about_a_thousand_a_second_however_many_wait() {
        let refused = &mut refused(1_000_000, 100);
        assert!(offer(refused, 10_000, |_| false).0 < 20_000);
        assert_eq!((refused.count(), refused.waiting.len()), (1_000_000, 1));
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
        assert_eq!(offer(refused, 5000, |place| place >= 4000).1.len(), 1000);
    }
}
