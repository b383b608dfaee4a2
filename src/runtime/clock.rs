//! Reading the machine's clocks, and keeping the broker's [`crate::base::timeline`] by them.

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

use super::database::Database;
use crate::base::timeline::{Clocks, Reading};

/// After a power loss on a machine without a time server, up to this much time goes uncounted.
const STORE_INTERVAL: Duration = Duration::from_secs(60);
/// The kernel's bound on the error of a clock that no time server corrects.
const UNSYNCHRONISED_ERROR_MICROS: libc::c_long = 16_000_000;

/// The broker's time, which advances with the machine's uptime and ignores the time of day.
#[derive(Clone, Copy)]
pub(super) struct Clock(Reading);

impl Clock {
    #[inline]
    pub(super) fn now_ms(&self) -> u64 {
        self.0.ms_at(uptime().as_millis() as u64)
    }

    pub(super) fn until(&self, at_ms: u64) -> Duration {
        let uptime_ms = self.0.clocks.uptime_ms + at_ms.saturating_sub(self.0.now_ms);
        Duration::from_millis(uptime_ms).saturating_sub(uptime())
    }
}

/// Stores the broker's time at the start, every minute and at the stop.
pub(super) struct ClockRecorder {
    clock: Clock,
    due: Instant,
}

impl ClockRecorder {
    pub(super) fn start(database: &mut Database) -> Result<Self> {
        let stored = database.clock_reading().context("cannot read the catalog")?;
        let last = stored.map(|bytes| postcard::from_bytes(&bytes)).transpose();
        let last = last.context("the catalog's record of the time is damaged")?;
        let mut recorder =
            Self { clock: Clock(Reading::at_start(last, clocks())), due: Instant::now() };
        recorder.store(database);
        Ok(recorder)
    }

    pub(super) fn clock(&self) -> Clock {
        self.clock
    }

    pub(super) fn store_if_due(&mut self, database: &mut Database) {
        if Instant::now() >= self.due {
            self.store(database);
        }
    }

    /// If the write fails, the next [`Self::store_if_due`] tries again.
    pub(super) fn store(&mut self, database: &mut Database) {
        let reading = postcard::to_stdvec(&self.clock.0.at(clocks())).expect("it is plain data");
        match database.set_clock_reading(&reading) {
            Ok(()) => self.due = Instant::now() + STORE_INTERVAL,
            Err(error) => tracing::debug!("cannot store the time: {error}"),
        }
    }
}

/// The time since boot. Unlike `Instant`, this counts the time spent in suspend.
#[inline]
fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("an uptime is not negative")
}

pub(super) fn wall_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn clocks() -> Clocks {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let boot_id = boot_id.and_then(|id| u128::from_str_radix(&id.trim().replace('-', ""), 16).ok());
    // Asked first, so that a clock which is set meanwhile is not trusted by mistake.
    let is_synchronised = is_synchronised();
    Clocks { boot_id, uptime_ms: uptime().as_millis() as u64, wall_ms: wall_ms(), is_synchronised }
}

/// The test that `timedatectl` makes. A sandbox that forbids the call counts as unsynchronised.
fn is_synchronised() -> bool {
    // SAFETY: the struct is plain numbers, and with `modes` at zero the call only fills it in.
    unsafe {
        let mut state: libc::timex = std::mem::zeroed();
        libc::adjtimex(&mut state) >= 0 && state.maxerror < UNSYNCHRONISED_ERROR_MICROS
    }
}
