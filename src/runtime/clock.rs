//! Reading the machine's clocks, and keeping the broker's [`crate::base::timeline`] by them.

use std::fs;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

use super::MailboxSender;
use super::database::Database;
use super::event_loop::ShardInput;
use crate::base::timeline::{Clocks, Reading, Timeline};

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

/// Watches the clocks, and tells the shards what their stamps mean. Stores the timeline at the
/// start, when its history changes, every minute and at the stop.
pub(super) struct ClockRecorder {
    timeline: Timeline,
    shards: Arc<[MailboxSender<ShardInput>]>,
    due: Instant,
}

impl ClockRecorder {
    pub(super) fn start(
        database: &mut Database,
        shards: Arc<[MailboxSender<ShardInput>]>,
    ) -> Result<Self> {
        let stored = database.clock_reading().context("cannot read the catalog")?;
        let last = stored.map(|bytes| postcard::from_bytes(&bytes)).transpose();
        let last = last.context("the catalog's record of the time is damaged")?;
        let mut recorder =
            Self { timeline: Timeline::at_start(last, clocks()), shards, due: Instant::now() };
        recorder.tell_shards();
        recorder.store(database);
        Ok(recorder)
    }

    pub(super) fn clock(&self) -> Clock {
        Clock(self.timeline.latest())
    }

    /// If the write fails, the next call tries again.
    pub(super) fn store_if_due(&mut self, database: &mut Database) {
        if self.timeline.observe(clocks()) {
            self.tell_shards();
            self.due = Instant::now();
        }
        if Instant::now() >= self.due {
            let timeline = postcard::to_stdvec(&self.timeline).expect("it is plain data");
            match database.set_clock_reading(&timeline) {
                Ok(()) => self.due = Instant::now() + STORE_INTERVAL,
                Err(error) => tracing::debug!("cannot store the time: {error}"),
            }
        }
    }

    pub(super) fn store(&mut self, database: &mut Database) {
        self.due = Instant::now();
        self.store_if_due(database);
    }

    fn tell_shards(&self) {
        for shard in self.shards.iter() {
            shard.send(ShardInput::TimeHistory(self.timeline.history().clone()));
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
    static BOOT_ID: LazyLock<Option<u128>> = LazyLock::new(|| {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        u128::from_str_radix(&id.trim().replace('-', ""), 16).ok()
    });
    let boot_id = *BOOT_ID;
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
