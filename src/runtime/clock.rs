//! The broker's time.

use std::time::{Duration, Instant, SystemTime};

/// The time of day at the start, moved on by the monotonic clock. Setting the system's clock so
/// expires no message and no heartbeat.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    start: Instant,
    start_ms: u64,
}

impl Clock {
    pub(super) fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { start: Instant::now(), start_ms: since_epoch.as_millis() as u64 }
    }

    pub(super) fn now_ms(self) -> u64 {
        self.ms_at(Instant::now())
    }

    pub(super) fn ms_at(self, instant: Instant) -> u64 {
        self.start_ms + (instant - self.start).as_millis() as u64
    }

    pub(super) fn until(self, at_ms: u64) -> Duration {
        Duration::from_millis(at_ms.saturating_sub(self.start_ms))
            .saturating_sub(self.start.elapsed())
    }
}
