//! The operator's signals: SIGTERM and SIGINT stop the broker, and SIGHUP reloads.

use std::io;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

pub(super) struct StopSignal {
    signals: Signals,
    has_come: bool,
}

impl StopSignal {
    pub(super) fn register() -> io::Result<Self> {
        Ok(Self { signals: Signals::new([SIGTERM, SIGINT, SIGHUP])?, has_come: false })
    }

    /// Once true, it stays so.
    pub(super) fn has_come(&mut self) -> bool {
        self.has_come |= self.signals.pending().any(|signal| signal != SIGHUP);
        self.has_come
    }

    /// Closing this ends [`StopSignal::wait`] too.
    pub(super) fn handle(&self) -> Handle {
        self.signals.handle()
    }

    pub(super) fn wait(&mut self, reload: impl Fn()) {
        let mut signals = self.signals.forever();
        while !self.has_come {
            match signals.next() {
                Some(SIGHUP) => reload(),
                Some(_) => self.has_come = true,
                None => return,
            }
        }
    }
}
