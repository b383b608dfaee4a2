//! True time, what the machine's clocks show of it, and the broker's time that follows from those.

use std::cell::Cell;

use leveret::base::timeline::{Clocks, Reading};

use crate::sim::{MS, Sim, trace};

const HOUR_MS: u64 = 3_600_000;
const YEAR_MS: u64 = 365 * 24 * HOUR_MS;
/// The true time of day when a run begins.
const BEGINNING_MS: u64 = 1_700_000_000_000;

#[derive(Default)]
pub struct Clock {
    /// True time that has passed outside the agenda: in suspends, and between lives.
    skipped_ms: Cell<u64>,
    boots: Cell<u64>,
    booted_ms: Cell<u64>,
    /// How far the time of day is ahead of the truth.
    error_ms: Cell<i64>,
    is_synchronised: Cell<bool>,
    /// The broker's reading at its latest start, and the last one that it has stored.
    started: Cell<Option<Reading>>,
    stored: Cell<Option<Reading>>,
}

impl Sim {
    /// True time since the run began.
    pub fn elapsed_ms(&self) -> u64 {
        self.now() / MS + self.clock.skipped_ms.get()
    }

    pub fn clocks(&self) -> Clocks {
        let clock = &self.clock;
        Clocks {
            boot_id: Some(clock.boots.get().into()),
            uptime_ms: self.elapsed_ms() - clock.booted_ms.get(),
            wall_ms: (BEGINNING_MS + self.elapsed_ms()).saturating_add_signed(clock.error_ms.get()),
            is_synchronised: clock.is_synchronised.get(),
        }
    }

    fn reading(&self) -> Reading {
        self.clock.started.get().expect("the broker has started").at(self.clocks())
    }

    /// The broker's time.
    pub fn clock_ms(&self) -> u64 {
        self.reading().now_ms
    }

    /// When the broker's time will be `at_ms`, unless the machine is suspended.
    pub fn time_of(&self, at_ms: u64) -> u64 {
        (self.now() / MS + at_ms.saturating_sub(self.clock_ms())) * MS
    }

    pub fn start_clock(&self) {
        self.clock.started.set(Some(Reading::at_start(self.clock.stored.get(), self.clocks())));
        self.store_clock();
    }

    pub fn store_clock(&self) {
        self.clock.stored.set(Some(self.reading()));
    }

    pub fn suspend(&self) {
        let ms = if self.percent(5) { HOUR_MS } else { self.number(1..=1500) };
        trace!(self, "{ms} ms pass");
        self.clock.skipped_ms.update(|it| it + ms);
    }

    /// Sets the time of day wrong, or has a time server correct it.
    pub fn step_clock(&self) {
        let ms = self.pick(&[self.number(0..=3000), 2 * HOUR_MS, YEAR_MS]) as i64;
        let error_ms = self.pick(&[0, ms, -ms]);
        trace!(self, "the time of day is now off by {error_ms} ms");
        self.clock.error_ms.set(error_ms);
        self.clock.is_synchronised.set(error_ms == 0);
    }

    pub fn reboot(&self) {
        self.clock.boots.update(|it| it + 1);
        self.clock.booted_ms.set(self.elapsed_ms());
    }
}
