//! How long small delayed messages wait for a large one that is due before them.
//!
//! A read from disk takes a moment, and the order of the due times is worth that. The room for a large
//! message may take as long as some other queue's slowest consumer does.

use super::common::Timer;

pub(super) const GRACE_MS: u64 = 500;

#[derive(Default)]
pub(super) struct Grace {
    /// Set from the first wait until nothing is left that waits.
    end_ms: Option<u64>,
}

impl Grace {
    /// Begins the grace unless it has begun. While it lasts, the timer is set for its end.
    pub(super) fn is_over(&mut self, timer: &mut Timer, now_ms: u64) -> bool {
        let end_ms = *self.end_ms.get_or_insert(now_ms + GRACE_MS);
        if now_ms < end_ms {
            timer.wake_at(end_ms);
        }
        now_ms >= end_ms
    }

    pub(super) fn reset(&mut self) {
        self.end_ms = None;
    }
}
