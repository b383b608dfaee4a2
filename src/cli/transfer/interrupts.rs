//! Putting signals off while the end of the process would give messages back.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::net::{Shutdown, shutdown};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use super::tell;
use crate::protocol::amqp091::client::Connection;

/// How long after a signal the target is waited for. What it has not confirmed stays in the spool.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    /// The target's socket, while signals are put off.
    target: Option<OwnedFd>,
    has_come: bool,
}

#[derive(Clone, Default)]
pub(super) struct Interrupts(Arc<Mutex<State>>);

/// Whether the process runs under `nohup`, which a handler would undo.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    mask.is_some_and(|it| it & 1 << (SIGHUP - 1) != 0)
}

impl Interrupts {
    pub(super) fn watch() -> Result<Self> {
        let hangup = (!ignores_hangups()).then_some(SIGHUP);
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGQUIT].into_iter().chain(hangup))?;
        let interrupts = Self::default();
        let watcher = interrupts.clone();
        std::thread::Builder::new()
            .spawn(move || signals.forever().for_each(|signal| watcher.handle(signal)))?;
        Ok(interrupts)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    fn handle(&self, signal: i32) {
        let mut state = self.state();
        if state.target.is_none() {
            _ = emulate_default_handler(signal);
        }
        state.has_come = true;
        drop(state);
        tell(
            "note: the move stops as soon as the messages in hand are at the target or in the spool",
        );
        std::thread::sleep(GRACE);
        if let Some(socket) = &self.state().target {
            _ = shutdown(socket, Shutdown::Both);
        }
    }

    /// From now on a signal ends only the wait for `target`, and makes [`Self::check`] fail.
    pub(super) fn put_off(&self, target: &Connection) -> Result<()> {
        self.state().target = Some(target.duplicate_socket()?);
        Ok(())
    }

    pub(super) fn allow(&self) {
        self.state().target = None;
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.state().has_come, "the move was interrupted");
        Ok(())
    }
}
