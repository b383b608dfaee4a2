//! True time, what the machine's clocks show of it, and the broker's time that follows from those.

use std::cell::{Cell, RefCell};

use leveret::base::time_history::TimeHistory;
use leveret::base::timeline::{Clocks, Reading, Timeline};

pub const HOUR_MS: u64 = 3_600_000;
pub const YEAR_MS: u64 = 365 * 24 * HOUR_MS;
/// The true time of day when a run begins.
const BEGINNING_MS: u64 = 1_700_000_000_000;

#[derive(Default)]
pub struct Clock {
    /// True time that has passed outside the event queue, while the machine was suspended.
    skipped_ms: Cell<u64>,
    boots: Cell<u64>,
    booted_ms: Cell<u64>,
    /// How far the time of day is ahead of the truth.
    error_ms: Cell<i64>,
    is_synchronised: Cell<bool>,
    /// The broker's timeline, and what it has last stored of it.
    running: RefCell<Option<Timeline>>,
    stored: RefCell<Option<Timeline>>,
}

/// `simulated_ms` is always the time of the event queue.
impl Clock {
    /// True time since the run began.
    pub fn elapsed_ms(&self, simulated_ms: u64) -> u64 {
        simulated_ms + self.skipped_ms.get()
    }

    pub fn clocks(&self, simulated_ms: u64) -> Clocks {
        let elapsed_ms = self.elapsed_ms(simulated_ms);
        Clocks {
            boot_id: Some(self.boots.get().into()),
            uptime_ms: elapsed_ms - self.booted_ms.get(),
            wall_ms: (BEGINNING_MS + elapsed_ms).saturating_add_signed(self.error_ms.get()),
            is_synchronised: self.is_synchronised.get(),
        }
    }

    pub fn reading(&self, simulated_ms: u64) -> Reading {
        let running = self.running.borrow();
        running.as_ref().expect("the broker has started").latest().at(self.clocks(simulated_ms))
    }

    /// Has the broker look at the clocks, and store what that changes.
    pub fn observe(&self, simulated_ms: u64) -> TimeHistory {
        let mut running = self.running.borrow_mut();
        let timeline = running.as_mut().expect("the broker has started");
        if timeline.observe(self.clocks(simulated_ms)) {
            self.stored.replace(Some(timeline.clone()));
        }
        timeline.history().clone()
    }

    /// Takes the reading with which a broker starts, and stores it.
    pub fn start(&self, simulated_ms: u64) {
        self.running
            .replace(Some(Timeline::at_start(self.stored.take(), self.clocks(simulated_ms))));
        self.store(simulated_ms);
    }

    /// Keeps the broker's reading for its next start, as the data folder does.
    pub fn store(&self, simulated_ms: u64) {
        self.observe(simulated_ms);
        self.stored.replace(self.running.borrow().clone());
    }

    pub fn skip(&self, ms: u64) {
        self.skipped_ms.update(|it| it + ms);
    }

    pub fn set_error(&self, error_ms: i64) {
        self.error_ms.set(error_ms);
        self.is_synchronised.set(error_ms == 0);
    }

    pub fn reboot(&self, simulated_ms: u64) {
        self.boots.update(|it| it + 1);
        self.booted_ms.set(self.elapsed_ms(simulated_ms));
    }
}
