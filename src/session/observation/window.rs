//! How much of the notices of one cause may be on its way to queues.
//!
//! Whatever causes them waits while the window is closed. Queues spill, so it opens again as fast as
//! the disk writes. Only a store that is full can keep it closed, and what waits may be the very
//! consumer or deletion that would make room. So a window that then stands still is given up.

use crate::base::limits::{STALL_MS, TICK_MS};
use crate::session::Gauges;

pub(super) struct Window {
    limit_bytes: usize,
    used_bytes: usize,
    /// For how long it has been closed while nothing came back.
    still_ms: u64,
    /// The same, counted only while the store is full.
    stuck_ms: u64,
}

impl Window {
    pub(super) fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, used_bytes: 0, still_ms: 0, stuck_ms: 0 }
    }

    /// Queues hold back no window for a full index, though each message adds to it.
    #[inline]
    fn is_open(&self, gauges: &Gauges) -> bool {
        self.used_bytes <= self.limit_bytes && !gauges.is_index_full()
    }

    #[inline]
    pub(super) fn holds_up(&self, gauges: &Gauges) -> bool {
        !self.is_open(gauges) && self.stuck_ms < STALL_MS
    }

    /// Whether notices are dropped, so that their cause can go on.
    pub(super) fn is_given_up(&self, gauges: &Gauges) -> bool {
        !self.is_open(gauges) && self.stuck_ms >= STALL_MS
    }

    pub(super) fn stands_still(&self) -> bool {
        self.still_ms >= STALL_MS
    }

    pub(super) fn take(&mut self, bytes: usize) {
        self.used_bytes += bytes;
    }

    pub(super) fn give_back(&mut self, bytes: usize) {
        self.used_bytes = self.used_bytes.strict_sub(bytes);
        (self.still_ms, self.stuck_ms) = (0, 0);
    }

    pub(super) fn tick(&mut self, gauges: &Gauges) {
        let is_closed = !self.is_open(gauges);
        let longer = |ms, goes_on| if goes_on { ms + TICK_MS } else { 0 };
        self.still_ms = longer(self.still_ms, is_closed);
        self.stuck_ms = longer(self.stuck_ms, is_closed && gauges.is_store_full());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(window: &mut Window, ms: u64, gauges: &Gauges) {
        (0..ms / TICK_MS).for_each(|_| window.tick(gauges));
    }

    #[test]
    fn a_slow_disk_holds_up_for_as_long_as_it_takes() {
        let (window, gauges) = (&mut Window::new(10), &Gauges::default());
        window.take(11);
        wait(window, 10 * STALL_MS, gauges);
        assert!(window.holds_up(gauges) && !window.is_given_up(gauges) && window.stands_still());
        window.give_back(1);
        assert!(!window.holds_up(gauges));
    }

    #[test]
    fn a_full_disk_gives_it_up_only_while_nothing_moves() {
        let (window, gauges) = (&mut Window::new(10), &mut Gauges::default());
        gauges.note_disk(true);
        window.take(20);
        for _ in 0..3 {
            wait(window, STALL_MS - TICK_MS, gauges);
            assert!(window.holds_up(gauges));
            window.give_back(1);
        }
        wait(window, STALL_MS, gauges);
        assert!(window.is_given_up(gauges) && !window.holds_up(gauges));
        window.give_back(1);
        assert!(window.holds_up(gauges));
    }
}
