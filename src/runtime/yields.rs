//! Whether a shard yields its core to its file threads.
//!
//! The kernel may let a busy shard keep the core for milliseconds while a file thread waits for it,
//! so the shard yields. But if another program wants that core too, each yield hands it a whole time
//! slice, and commits become ten times slower. So after a slow yield the shard makes none for a
//! while, and leaves it to the kernel.

use std::time::{Duration, Instant};

/// A file thread seldom computes for this long, and a time slice is longer.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// The pause is this many times as long as the slow yield, so such yields cost 2% of the time.
const PAUSE_FACTOR: u32 = 50;
/// A yield also seems slow if the process was stopped meanwhile.
const PAUSE_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct YieldPolicy {
    paused_until: Option<Instant>,
}

impl YieldPolicy {
    pub(super) fn yield_unless_paused(&mut self) {
        let start = Instant::now();
        if !self.is_paused(start) {
            std::thread::yield_now();
            self.note_yield(start, start.elapsed());
        }
    }

    fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until)
    }

    fn note_yield(&mut self, start: Instant, took: Duration) {
        if took > SLOW_YIELD {
            self.paused_until = Some(start + took + PAUSE_MAX.min(PAUSE_FACTOR * took));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_yield_pauses_yields_and_never_for_long() {
        let start = Instant::now();
        let is_paused = |took_micros, later_ms| {
            let (mut policy, took) = (YieldPolicy::default(), Duration::from_micros(took_micros));
            policy.note_yield(start, took);
            policy.is_paused(start + took + Duration::from_millis(later_ms))
        };
        assert!(!is_paused(20, 0));
        assert!(is_paused(3000, 100) && !is_paused(3000, 200));
        assert!(!is_paused(60_000_000, 1000));
    }
}
