//! Putting SIGINT and SIGTERM off while the end of the process would give messages back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

pub(super) struct Interrupts {
    are_fatal: Arc<AtomicBool>,
    has_come: Arc<AtomicBool>,
}

impl Interrupts {
    pub(super) fn watch() -> Result<Self> {
        let (are_fatal, has_come) = (Arc::new(AtomicBool::new(true)), Arc::<AtomicBool>::default());
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, are_fatal.clone())?;
            flag::register(signal, has_come.clone())?;
        }
        Ok(Self { are_fatal, has_come })
    }

    /// While `work` runs a signal ends nothing, and only makes [`Self::check`] fail.
    pub(super) fn put_off<T>(&self, work: impl FnOnce() -> T) -> T {
        self.are_fatal.store(false, SeqCst);
        let value = work();
        self.are_fatal.store(true, SeqCst);
        value
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.has_come.load(SeqCst), "the move was interrupted");
        Ok(())
    }
}
