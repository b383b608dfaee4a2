//! Giving freed memory back to the system.

use crate::base::limits::{MIB, TICK_MS};

/// A thread counts as quiet if it worked no more often than this in a tick.
const QUIET_TURNS: u32 = 8;
const QUIET_TICKS: u32 = 1000 / TICK_MS as u32;

/// By default the allocator keeps free pages for a second, which at full speed is over 100 MiB.
const PURGE_DELAY_MS: std::ffi::c_long = 20;

/// Under a limit below this, even what is freed in that time is too much to keep.
const PURGE_AT_ONCE_BELOW_BYTES: usize = 512 * MIB;

pub(super) fn return_free_pages_promptly(limit_bytes: usize) {
    let delay_ms = if limit_bytes < PURGE_AT_ONCE_BELOW_BYTES { 0 } else { PURGE_DELAY_MS };
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, delay_ms);
}

/// Returns free pages after a quiet second. The allocator itself does so only while it is being
/// used, so a thread that has gone quiet after a burst would keep them.
#[derive(Default)]
pub(super) struct HeapTrimmer {
    turns: u32,
    quiet_ticks: u32,
}

impl HeapTrimmer {
    pub(super) fn note_turn(&mut self) {
        self.turns = self.turns.saturating_add(1);
    }

    pub(super) fn tick(&mut self) {
        let is_quiet = std::mem::take(&mut self.turns) <= QUIET_TURNS;
        self.quiet_ticks = if is_quiet { self.quiet_ticks + 1 } else { 0 };
        if self.quiet_ticks == QUIET_TICKS {
            self.quiet_ticks = 0;
            mimalloc::collect(true);
        }
    }
}
