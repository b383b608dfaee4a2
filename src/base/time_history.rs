//! What the stamps of the past mean, although the time of day has been set and the broker has been
//! down since. See [`super::timeline`] for the broker's time, in which stamps are made.
//!
//! Suppose that the broker stops at its time 100, which is 10:00, and starts at 12:00 on a machine
//! whose clock nobody vouches for yet. Its time goes on from 100, so from there the time of day
//! leads by two hours more. Once a time server confirms the clock, all stamps before 100 count as
//! two hours older. The broker's time itself must not leap: the messages that have come since the
//! start would expire two hours early.

use serde::{Deserialize, Serialize};

use super::limits::{CLOCK_JITTER_MS, TIME_HISTORY_MAX};

/// From `from_ms` on, the time of day was `lead_ms` ahead of the broker's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Period {
    from_ms: u64,
    lead_ms: i64,
}

/// Time that passed while the broker's time stood at `at_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Downtime {
    at_ms: u64,
    length_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeHistory {
    /// In ascending order. The first is from 0, and each lasts until the next.
    periods: Vec<Period>,
    /// In ascending order.
    downtimes: Vec<Downtime>,
}

impl Default for TimeHistory {
    /// The broker's time begins as the time of day.
    fn default() -> Self {
        Self { periods: vec![Period::default()], downtimes: Vec::new() }
    }
}

impl TimeHistory {
    /// Notes the lead that was seen at `now_ms`, after a look at `before_ms`. Returns whether it is
    /// new. Where a stamp's lead is in doubt it gets the greater, so that a reader skips nothing.
    pub(super) fn note_lead(&mut self, lead_ms: i64, before_ms: u64, now_ms: u64) -> bool {
        let last = *self.periods.last().expect("there is always a period");
        if lead_ms.abs_diff(last.lead_ms) <= CLOCK_JITTER_MS {
            return false;
        }
        let from_ms = if lead_ms > last.lead_ms { before_ms } else { now_ms };
        assert!(from_ms >= last.from_ms, "the periods are in order");
        self.periods.push(Period { from_ms, lead_ms });
        if self.periods.len() > TIME_HISTORY_MAX {
            self.join_closest_periods();
        }
        true
    }

    /// The present period is left out, as its lead must stay exact.
    fn join_closest_periods(&mut self) {
        let periods = &mut self.periods;
        let step_ms = |&index: &usize| periods[index].lead_ms.abs_diff(periods[index - 1].lead_ms);
        let index = (1..periods.len() - 1).min_by_key(step_ms).expect("there are many");
        let later = periods.remove(index);
        periods[index - 1].lead_ms = periods[index - 1].lead_ms.max(later.lead_ms);
    }

    /// To forget a downtime only makes messages wait longer.
    pub(crate) fn note_downtime(&mut self, at_ms: u64, length_ms: u64) {
        assert!(self.downtimes.last().is_none_or(|last| last.at_ms <= at_ms));
        if self.downtimes.len() == TIME_HISTORY_MAX {
            self.downtimes.remove(0);
        }
        self.downtimes.push(Downtime { at_ms, length_ms });
    }

    /// The first stamp that was made when the time of day was `wall_ms` or later.
    pub fn first_stamp_at(&self, wall_ms: u64) -> u64 {
        let wall_ms = wall_ms.saturating_sub(CLOCK_JITTER_MS);
        let ends = self.periods.iter().skip(1).map(|next| next.from_ms).chain([u64::MAX]);
        let within = |(period, end_ms): (&Period, u64)| {
            let stamp_ms = wall_ms.saturating_sub_signed(period.lead_ms).max(period.from_ms);
            (stamp_ms < end_ms).then_some(stamp_ms)
        };
        self.periods.iter().zip(ends).find_map(within).unwrap_or(u64::MAX)
    }

    /// How much older a stamp is than the broker's time says.
    #[inline]
    pub fn downtime_since_ms(&self, stamp_ms: u64) -> u64 {
        let later = self.downtimes.iter().rev().take_while(|it| it.at_ms > stamp_ms);
        later.map(|it| it.length_ms).sum()
    }

    /// The stamp from which the broker's time gives the true age of `stamp_ms`.
    pub fn backdated_ms(&self, stamp_ms: u64) -> u64 {
        stamp_ms.saturating_sub(self.downtime_since_ms(stamp_ms))
    }

    /// The first stamp that is at most `age_ms` old.
    pub fn first_stamp_within(&self, age_ms: u64, now_ms: u64) -> u64 {
        self.downtimes.iter().rev().fold(now_ms.saturating_sub(age_ms), |stamp_ms, it| {
            (stamp_ms + it.length_ms).min(it.at_ms).max(stamp_ms)
        })
    }

    pub fn has_same_downtimes(&self, other: &Self) -> bool {
        self.downtimes == other.downtimes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_stamps<const N: usize>(history: &TimeHistory, walls_ms: [u64; N]) -> [u64; N] {
        walls_ms.map(|wall_ms| history.first_stamp_at(wall_ms + CLOCK_JITTER_MS))
    }

    #[test]
    fn a_stamp_keeps_its_time_of_day_when_the_lead_grows() {
        let mut history = TimeHistory::default();
        assert!(history.note_lead(500, 1000, 1000) && !history.note_lead(501, 1000, 2000));
        assert_eq!(first_stamps(&history, [900, 1200, 1600]), [900, 1000, 1100]);
    }

    #[test]
    fn a_time_of_day_that_came_twice_means_the_first() {
        let mut history = TimeHistory::default();
        history.note_lead(-500, 900, 1000);
        assert_eq!(first_stamps(&history, [950, 1100]), [950, 1600]);
    }

    #[test]
    fn a_full_history_skips_no_stamp_and_keeps_its_large_steps() {
        let mut history = TimeHistory::default();
        let lead_ms = |step: u64| 1_000_000 + step * 10;
        let steps = 1..=3 * TIME_HISTORY_MAX as u64;
        for step in steps.clone() {
            history.note_lead(lead_ms(step) as i64, step * 1000, step * 1000);
            history.note_downtime(step * 1000, 10);
        }
        assert_eq!([history.periods.len(), history.downtimes.len()], [TIME_HISTORY_MAX; 2]);
        assert_eq!(first_stamps(&history, [500]), [500]);
        for (step, stamp_ms) in steps.map(|step| (step, step * 1000 + 500)) {
            assert!(history.first_stamp_at(stamp_ms + lead_ms(step)) <= stamp_ms);
        }
    }

    #[test]
    fn a_downtime_ages_only_the_stamps_before_it() {
        let mut history = TimeHistory::default();
        history.note_downtime(1000, 300);
        history.note_downtime(2000, 50);
        assert_eq!([999, 1000, 2000].map(|it| history.backdated_ms(it)), [649, 950, 2000]);
        let firsts = [500, 1020, 1100, 2200, 2400].map(|it| history.first_stamp_within(it, 3000));
        assert_eq!(firsts, [2500, 2000, 1950, 1000, 950]);
    }
}
