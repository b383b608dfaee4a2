//! The time of a run, and fixed schedules in it.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Nanoseconds since 1970, so that hosts whose clocks agree can compare them.
pub type Nanos = u64;

pub const NEVER: Nanos = Nanos::MAX;

pub fn nanos(seconds: f64) -> Nanos {
    (seconds * 1e9) as Nanos
}

pub fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e9
}

/// The wall clock as it stood at the start, advanced by the monotonic one: it never steps.
#[derive(Clone, Copy)]
pub struct RunClock {
    origin: Instant,
    pub start: Nanos,
}

impl RunClock {
    pub fn start() -> Self {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { origin: Instant::now(), start: since_1970.as_nanos() as Nanos }
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        self.start + self.origin.elapsed().as_nanos() as Nanos
    }
}

/// A value that holds for a time. A list of stages is gone through again and again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub value: u32,
    pub seconds: NonZeroU32,
}

impl FromStr for Stage {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (value, seconds) = text.split_once(':').context("expected VALUE:SECONDS")?;
        Ok(Self { value: value.trim().parse()?, seconds: seconds.trim().parse()? })
    }
}

impl Stage {
    fn length(&self) -> f64 {
        self.seconds.get().into()
    }

    /// The messages that it sends, if its value is a rate.
    fn count(&self) -> f64 {
        f64::from(self.value) * self.length()
    }

    /// The mean value over time, unless there are no stages.
    pub fn mean(stages: &[Self]) -> Option<f64> {
        let sum = |of: fn(&Self) -> f64| stages.iter().map(of).sum::<f64>();
        (!stages.is_empty()).then(|| sum(Self::count) / sum(Self::length))
    }

    /// Which stage holds this long after the first began.
    pub fn index_at(stages: &[Self], elapsed: Nanos) -> usize {
        locate(stages, seconds(elapsed), Self::length, Self::length).0
    }
}

/// Goes through the stages until `amount` of the measure `along` has passed. Returns the stage that
/// this ends in, and how much of the measure `other` has passed by then.
fn locate(
    stages: &[Stage],
    amount: f64,
    along: fn(&Stage) -> f64,
    other: fn(&Stage) -> f64,
) -> (usize, f64) {
    let round: f64 = stages.iter().map(along).sum();
    let (mut rest, mut passed) =
        (amount % round, (amount / round).floor() * stages.iter().map(other).sum::<f64>());
    for (index, stage) in stages.iter().enumerate() {
        if rest < along(stage) {
            return (index, passed + rest * other(stage) / along(stage));
        }
        (rest, passed) = (rest - along(stage), passed + other(stage));
    }
    (0, passed)
}

/// When each message is due, whatever became of those before it.
pub enum Schedule {
    Steady {
        first: Nanos,
        gap_nanos: f64,
    },
    /// At least one of the stages has a rate above zero.
    Staged {
        start: Nanos,
        offset: f64,
        rates: Vec<Stage>,
    },
}

impl Schedule {
    /// `offset`, from 0 to 1, staggers publishers so that they do not all send at once.
    pub fn new(start: Nanos, rate: f64, offset: f64) -> Self {
        let gap_nanos = 1e9 / rate;
        Self::Steady { first: start.saturating_add((gap_nanos * offset) as Nanos), gap_nanos }
    }

    #[inline]
    pub fn due(&self, index: u64) -> Nanos {
        match self {
            Self::Steady { first, gap_nanos } => {
                first.saturating_add((index as f64 * gap_nanos) as Nanos)
            }
            Self::Staged { start, offset, rates } => start.saturating_add(nanos(
                locate(rates, index as f64 + offset, Stage::count, Stage::length).1,
            )),
        }
    }

    /// How many messages are due at or before `now`.
    pub fn count_due(&self, now: Nanos) -> u64 {
        match self {
            Self::Steady { first, gap_nanos } => {
                now.checked_sub(*first).map_or(0, |gone| (gone as f64 / gap_nanos) as u64 + 1)
            }
            Self::Staged { start, offset, rates } => {
                let (_, count) =
                    locate(rates, seconds(now.saturating_sub(*start)), Stage::length, Stage::count);
                (count - offset).ceil() as u64
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_staged_schedule_pauses_at_a_rate_of_zero_and_begins_again() {
        let rates = Vec::from(["2:1", "0:2", "4:1"].map(|it| it.parse().unwrap()));
        assert_eq!([0.5, 1.0, 3.5, 4.0].map(|at| Stage::index_at(&rates, nanos(at))), [0, 1, 2, 0]);
        let schedule = Schedule::Staged { start: 0, offset: 0.0, rates };
        assert_eq!(
            [0, 1, 2, 3, 6, 7].map(|it| seconds(schedule.due(it))),
            [0.0, 0.5, 3.0, 3.25, 4.0, 4.5]
        );
        assert_eq!([0.6, 2.9, 3.1, 4.1].map(|at| schedule.count_due(nanos(at))), [2, 2, 3, 7]);
    }
}
