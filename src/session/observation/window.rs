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
    /// If its cause cannot wait, it is given up as soon as it is spent.
    can_wait: bool,
    /// For how long it has been closed while the store was full and nothing came back.
    stuck_ms: u64,
}

impl Window {
    pub(super) fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, used_bytes: 0, can_wait: true, stuck_ms: 0 }
    }

    pub(super) fn without_waiting(limit_bytes: usize) -> Self {
        Self { can_wait: false, ..Self::new(limit_bytes) }
    }

    #[inline]
    fn is_spent(&self) -> bool {
        self.used_bytes > self.limit_bytes
    }

    #[inline]
    pub(super) fn holds_up(&self, gauges: &Gauges) -> bool {
        self.is_spent() && !self.is_given_up(gauges)
    }

    /// Whether notices are dropped, so that their cause can go on. Each would add to a full index,
    /// and no waiting empties that.
    pub(super) fn is_given_up(&self, gauges: &Gauges) -> bool {
        gauges.is_index_full() || self.is_spent() && (!self.can_wait || self.stuck_ms >= STALL_MS)
    }

    pub(super) fn take(&mut self, bytes: usize) {
        self.used_bytes += bytes;
    }

    /// Takes back an estimate. That is no sign that queues take anything.
    pub(super) fn correct(&mut self, estimate_bytes: usize, bytes: usize) {
        self.used_bytes = (self.used_bytes + bytes).strict_sub(estimate_bytes);
    }

    pub(super) fn give_back(&mut self, bytes: usize) {
        self.used_bytes = self.used_bytes.strict_sub(bytes);
        self.stuck_ms = 0;
    }

    pub(super) fn tick(&mut self, gauges: &Gauges) {
        let is_stuck = self.is_spent() && gauges.is_store_full();
        self.stuck_ms = if is_stuck { self.stuck_ms + TICK_MS } else { 0 };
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
        assert!(window.holds_up(gauges) && !window.is_given_up(gauges));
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
        window.correct(2, 1);
        assert!(window.is_given_up(gauges) && !window.holds_up(gauges));
        window.give_back(1);
        assert!(window.holds_up(gauges));
    }

    #[test]
    fn a_full_index_holds_nothing_up() {
        let (window, gauges) = (&mut Window::new(10), &mut Gauges::default());
        gauges.note_index(true);
        assert!(!window.holds_up(gauges));
        window.take(20);
        assert!(window.is_given_up(gauges) && !window.holds_up(gauges));
    }
}
