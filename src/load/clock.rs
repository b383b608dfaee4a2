//! The time of a run, and fixed schedules in it.

use std::time::{Instant, SystemTime};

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

/// When each message is due, whatever became of those before it.
#[derive(Clone, Copy)]
pub struct Schedule {
    first: Nanos,
    gap_nanos: f64,
}

impl Schedule {
    /// `offset`, from 0 to 1, staggers publishers so that they do not all send at once.
    pub fn new(start: Nanos, rate: f64, offset: f64) -> Self {
        let gap_nanos = 1e9 / rate;
        Self { first: start.saturating_add((gap_nanos * offset) as Nanos), gap_nanos }
    }

    #[inline]
    pub fn due(&self, index: u64) -> Nanos {
        self.first.saturating_add((index as f64 * self.gap_nanos) as Nanos)
    }

    /// How many messages are due at or before `now`.
    pub fn count_due(&self, now: Nanos) -> u64 {
        now.checked_sub(self.first).map_or(0, |gone| (gone as f64 / self.gap_nanos) as u64 + 1)
    }
}
