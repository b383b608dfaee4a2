//! What the main thread of a node does about its standing in the cluster.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail};
use crossbeam_channel::Receiver;
use signal_hook::iterator::Signals;

use super::{WAIT_NOTICE_INTERVAL, refusal};
use crate::catalog::cluster::Standing;
use crate::runtime::data_folder::OUTDATED_FOLDER;

/// How often a node that waits looks for a signal.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub(in crate::runtime) struct StandingWatch {
    reports: Receiver<Standing>,
    latest: Standing,
}

impl StandingWatch {
    /// Returns with it what the catalog reports to. A standing that ends the incarnation ends the `signals` too.
    pub(in crate::runtime) fn new(signals: &Signals) -> (Self, impl Fn(Standing) + Send + use<>) {
        let ((sender, reports), signals) = (crossbeam_channel::unbounded(), signals.handle());
        let report = move |standing| {
            let is_end = standing != Standing::Serving;
            _ = sender.send(standing);
            if is_end {
                signals.close();
            }
        };
        (Self { reports, latest: Standing::Joining }, report)
    }

    /// Returns whether the node serves, once it does, never will, or `must_stop`.
    pub(in crate::runtime) fn await_serving(
        &mut self,
        mut must_stop: impl FnMut() -> bool,
    ) -> bool {
        let mut notice_at = Instant::now() + WAIT_NOTICE_INTERVAL;
        while self.latest == Standing::Joining && !must_stop() {
            self.latest = self.reports.recv_timeout(SIGNAL_INTERVAL).unwrap_or_default();
            if Instant::now() >= notice_at {
                notice_at += WAIT_NOTICE_INTERVAL;
                tracing::info!("waiting for a majority of the cluster's nodes");
            }
        }
        self.latest == Standing::Serving
    }

    /// Says why the node stops by itself, if it does. Returns how it is to start again, if at all.
    pub(in crate::runtime) fn rejoining(self) -> Result<Option<Rejoining>> {
        match self.reports.try_iter().last().unwrap_or(self.latest) {
            Standing::Refused(reason) => bail!(refusal(&reason)),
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

/// Replaces the process with a new start of the same command. Nothing of an incarnation outlives it,
/// and its supervisor sees no exit.
pub(in crate::runtime) fn start_again() -> Error {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    crate::runtime::log::flush();
    let error = std::process::Command::new("/proc/self/exe").arg0(name).args(arguments).exec();
    Error::new(error).context("cannot start again")
}
