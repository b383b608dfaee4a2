//! What can go wrong on a link, and a log that says each thing once.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{hello, lock};
use crate::tls::SharedKey;

/// Strangers can cause this many lines in [`REMEMBERED_FOR`], and no more.
const LINES_MAX: usize = 1024;
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

/// Each reads on from "the peer at 10.0.0.2".
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The ordinary end of a connection, which is not logged.
    #[error("is cut off")]
    Broken,
    #[error("has another cluster key; give every node the same cluster-key-file")]
    WrongKey,
    #[error("does not speak the protocol of leveret's cluster port")]
    Garbage,
    #[error("speaks version {0} of the cluster's protocol, and this node {own}", own = hello::VERSION)]
    Version(u64),
    #[error("is another process that also calls itself {0:?}; stop one, or change its --node")]
    SameName(String),
    #[error("runs on a copy of this node's data folder; start it with an empty one")]
    SameFolder,
    #[error(
        "sent a message above this node's limit, which is dropped; give every node the same max-message-size"
    )]
    Oversized,
    #[error("sent a message that this node cannot decode, which is dropped")]
    Undecodable,
    #[error("is not sent a message that is too large or cannot be encoded")]
    Unsendable,
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

impl From<rustls::Error> for Fault {
    fn from(error: rustls::Error) -> Self {
        if SharedKey::is_mismatch(&error) { Self::WrongKey } else { Self::Garbage }
    }
}

#[derive(Default)]
pub(super) struct FaultLog {
    /// Each line, and when it was written.
    lines: Mutex<HashMap<String, Instant>>,
}

impl FaultLog {
    /// The line has no port, so that it is the same for each retry and whichever end dialled.
    pub(super) fn report(&self, ip: IpAddr, fault: &Fault) {
        if !matches!(fault, Fault::Broken) {
            self.warn_once(format!("the peer at {} {fault}", ip.to_canonical()));
        }
    }

    pub(super) fn warn_once(&self, line: String) {
        let mut lines = lock(&self.lines);
        if lines.len() == LINES_MAX {
            lines.retain(|_, written| written.elapsed() < REMEMBERED_FOR);
        }
        if lines.len() < LINES_MAX && !lines.contains_key(&line) {
            tracing::warn!("{line}");
            lines.insert(line, Instant::now());
        }
    }

    #[cfg(test)]
    pub(super) fn lines(&self) -> Vec<String> {
        lock(&self.lines).keys().cloned().collect()
    }
}
