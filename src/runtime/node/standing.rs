//! What the main thread of a node does about its standing in the cluster.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail};
use crossbeam_channel::Receiver;

use super::{WAIT_NOTICE_INTERVAL, refusal};
use crate::catalog::cluster::Standing;
use crate::runtime::data_folder::OUTDATED_FOLDER;
use crate::runtime::stop_signal::StopSignal;

/// How often a node that waits looks for a signal.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub(in crate::runtime) struct StandingWatch {
    reports: Receiver<Standing>,
    latest: Standing,
}

impl StandingWatch {
    /// Returns with it what the catalog reports to. A standing that ends the incarnation ends the wait for the `signal` too.
    pub(in crate::runtime) fn new(signal: &StopSignal) -> (Self, impl Fn(Standing) + Send + use<>) {
        let ((sender, reports), signals) = (crossbeam_channel::unbounded(), signal.handle());
        let report = move |standing| {
            let is_end = standing != Standing::Serving;
            _ = sender.send(standing);
            if is_end {
                signals.close();
            }
        };
        (Self { reports, latest: Standing::Joining }, report)
    }

    /// Returns whether the node serves, once it does, never will, or must stop.
    pub(in crate::runtime) fn await_serving(&mut self, signal: &mut StopSignal) -> bool {
        let mut notice_at = Instant::now() + WAIT_NOTICE_INTERVAL;
        while self.latest == Standing::Joining && !signal.has_come() {
            self.latest = self.reports.recv_timeout(SIGNAL_INTERVAL).unwrap_or_default();
            if Instant::now() >= notice_at {
                notice_at += WAIT_NOTICE_INTERVAL;
                tracing::info!("waiting for a majority of the cluster's nodes");
            }
        }
        self.latest == Standing::Serving
    }

    /// Says why the node stops by itself, if it does. Returns how it is to start again, if at all.
    pub(in crate::runtime) fn rejoining(
        self,
        signal: &mut StopSignal,
    ) -> Result<Option<Rejoining>> {
        match self.reports.try_iter().last().unwrap_or(self.latest) {
            Standing::Refused(reason) => bail!(refusal(&reason)),
            _ if signal.has_come() => Ok(None),
            Standing::Dropped(reason) => {
                tracing::warn!("this node closes its clients and starts again, as {reason}");
                Ok(Some(Rejoining::WithItsData))
            }
            Standing::Outdated => {
                tracing::warn!(
                    "this node's folder is an older copy, so it starts again empty and is refilled; the old files go to `{OUTDATED_FOLDER}` in it, which you may remove"
                );
                Ok(Some(Rejoining::Empty))
            }
            Standing::Joining | Standing::Serving => Ok(None),
        }
    }
}

#[derive(PartialEq, Eq)]
pub(in crate::runtime) enum Rejoining {
    WithItsData,
    Empty,
}

/// A process that starts again passes this on, once it has served.
const HAS_SERVED: &str = "_LEVERET_HAS_SERVED";

/// Whether this process has served before it started again by itself. Nobody has then asked for
/// what a start does once, such as an import of definitions over those that are there now.
pub fn has_served() -> bool {
    std::env::var_os(HAS_SERVED).is_some()
}

/// Replaces the process with a new start of the same command. Nothing of an incarnation outlives it,
/// and its supervisor sees no exit.
pub(in crate::runtime) fn start_again(has_served: bool) -> Error {
    let mut arguments = std::env::args_os();
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command.envs(has_served.then_some((HAS_SERVED, "1")));
    crate::runtime::log::flush();
    Error::new(command.exec()).context("cannot start again")
}

/// The kernel names a process that has started again after the link that it ran.
pub(in crate::runtime) fn restore_name() {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if let Some(name) = program.file_name().and_then(|it| CString::new(it.as_bytes()).ok()) {
        _ = rustix::thread::set_name(&name);
    }
}
