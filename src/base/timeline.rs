//! The broker's own time, by which messages expire and delays end.
//!
//! The time of day can be wrong, and can be set by any amount either way. So the broker's time
//! follows the machine's uptime, which counts a suspend and is never set. It begins as the time of
//! day at the folder's first start, and each later start goes on from a stored [`Timeline`].
//!
//! Suppose that a machine boots two hours behind, takes a message with an hour's TTL, is corrected,
//! and restarts its broker. The time of day has moved by two hours, and the uptime by a minute. A
//! minute is counted.

use serde::{Deserialize, Serialize};

use super::time_history::TimeHistory;

/// What the machine's clocks show at one moment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clocks {
    /// Tells whether two uptimes are of one boot, if the kernel says.
    pub boot_id: Option<u128>,
    pub uptime_ms: u64,
    /// The time of day, since the Unix epoch.
    pub wall_ms: u64,
    /// Whether the kernel reports that a time server has set the time of day.
    pub is_synchronised: bool,
}

impl Clocks {
    fn is_same_boot(&self, other: &Self) -> bool {
        self.boot_id.is_some() && self.boot_id == other.boot_id
    }
}

/// The broker's time at one moment, and the machine's clocks then.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub now_ms: u64,
    pub clocks: Clocks,
}

impl Reading {
    /// The reading at a start. It counts only such time since `last` as has surely passed.
    fn at_start(last: Option<Self>, clocks: Clocks) -> Self {
        let Some(Self { now_ms, clocks: then }) = last else {
            return Self { now_ms: clocks.wall_ms, clocks };
        };
        let by_wall_ms = clocks.wall_ms.saturating_sub(then.wall_ms);
        let passed_ms = if then.is_same_boot(&clocks) {
            // A container's time namespace can shift the uptime of one boot.
            clocks.uptime_ms.saturating_sub(then.uptime_ms).min(by_wall_ms)
        } else if then.is_synchronised && clocks.is_synchronised {
            by_wall_ms
        } else {
            0
        };
        Self { now_ms: now_ms + passed_ms, clocks }
    }

    /// The broker's time at a later uptime of the same process.
    #[inline]
    pub fn ms_at(&self, uptime_ms: u64) -> u64 {
        self.now_ms + (uptime_ms - self.clocks.uptime_ms)
    }

    /// A later reading in the same process.
    pub fn at(&self, clocks: Clocks) -> Self {
        Self { now_ms: self.ms_at(clocks.uptime_ms), clocks }
    }

    /// How far the time of day is ahead of the broker's time.
    fn lead_ms(&self) -> i64 {
        self.clocks.wall_ms as i64 - self.now_ms as i64
    }
}

/// All that the data folder keeps of the time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline {
    latest: Reading,
    /// The last reading before a reboot whose downtime is not counted yet. Its clock was
    /// synchronised, so the next synchronised one tells how long that was.
    before_downtime: Option<Reading>,
    history: TimeHistory,
}

impl Timeline {
    pub fn at_start(stored: Option<Self>, clocks: Clocks) -> Self {
        let reading = Reading::at_start(stored.as_ref().map(|it| it.latest), clocks);
        let fresh = Self { latest: reading, before_downtime: None, history: Default::default() };
        let mut timeline = stored.unwrap_or(fresh);
        let then = timeline.latest.clocks;
        if then.is_synchronised && !clocks.is_synchronised && !then.is_same_boot(&clocks) {
            timeline.before_downtime = Some(timeline.latest);
        }
        timeline.advance(reading);
        timeline
    }

    /// Takes a later look at the clocks in the same process. Returns whether the history has changed.
    pub fn observe(&mut self, clocks: Clocks) -> bool {
        self.advance(self.latest.at(clocks))
    }

    fn advance(&mut self, reading: Reading) -> bool {
        let (before_ms, lead_ms) = (self.latest.now_ms, reading.lead_ms());
        self.latest = reading;
        let ended = self.before_downtime.take_if(|_| reading.clocks.is_synchronised);
        if let Some(before) = ended {
            self.history.note_downtime(before.now_ms, (lead_ms - before.lead_ms()).max(0) as u64);
        }
        self.history.note_lead(lead_ms, before_ms, reading.now_ms) || ended.is_some()
    }

    pub fn latest(&self) -> Reading {
        self.latest
    }

    pub fn history(&self) -> &TimeHistory {
        &self.history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_MS: u64 = 3_600_000;
    const FIRST: Clocks =
        Clocks { boot_id: Some(1), uptime_ms: 5000, wall_ms: 100 * HOUR_MS, is_synchronised: true };

    fn passed_ms(first: Clocks, second: Clocks) -> u64 {
        let last = Reading::at_start(None, first);
        Reading::at_start(Some(last), second).now_ms - last.now_ms
    }

    #[test]
    fn a_restart_counts_its_downtime_but_no_step_of_the_clock() {
        let later = Clocks { uptime_ms: 6000, wall_ms: FIRST.wall_ms + 1000, ..FIRST };
        assert_eq!(passed_ms(FIRST, later), 1000);
        assert_eq!(passed_ms(FIRST, Clocks { wall_ms: 102 * HOUR_MS, ..later }), 1000);
        assert_eq!(passed_ms(FIRST, Clocks { wall_ms: 98 * HOUR_MS, ..later }), 0);
    }

    #[test]
    fn a_reboot_counts_its_downtime_only_between_two_synchronised_clocks() {
        let later =
            Clocks { boot_id: Some(2), uptime_ms: HOUR_MS, wall_ms: 102 * HOUR_MS, ..FIRST };
        assert_eq!(passed_ms(FIRST, later), 2 * HOUR_MS);
        assert_eq!(passed_ms(Clocks { is_synchronised: false, ..FIRST }, later), 0);
        assert_eq!(passed_ms(FIRST, Clocks { is_synchronised: false, ..later }), 0);
    }

    /// Reboots for two hours into a clock that is wrong, which a time server sets a second later.
    fn corrected_after_reboot(first: Clocks) -> Timeline {
        let booted = Clocks { boot_id: Some(2), wall_ms: 0, is_synchronised: false, ..FIRST };
        let mut timeline = Timeline::at_start(Some(Timeline::at_start(None, first)), booted);
        assert_eq!(timeline.history().downtime_since_ms(0), 0);
        let wall_ms = 102 * HOUR_MS + 1000;
        let set = Clocks { uptime_ms: 6000, wall_ms, is_synchronised: true, ..booted };
        assert!(timeline.observe(set) && !timeline.observe(set));
        timeline
    }

    #[test]
    fn a_downtime_counts_once_the_clock_is_synchronised_and_only_for_what_came_before() {
        let timeline = corrected_after_reboot(FIRST);
        assert_eq!(timeline.latest().now_ms, FIRST.wall_ms + 1000);
        assert_eq!(timeline.history().downtime_since_ms(FIRST.wall_ms - 1), 2 * HOUR_MS);
        assert_eq!(timeline.history().downtime_since_ms(FIRST.wall_ms), 0);
    }

    #[test]
    fn a_downtime_never_counts_if_the_clock_was_not_synchronised_before_it() {
        let timeline = corrected_after_reboot(Clocks { is_synchronised: false, ..FIRST });
        assert_eq!(timeline.history().downtime_since_ms(0), 0);
    }
}
