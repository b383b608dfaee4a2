//! A lock-free channel into an executor, with a doorbell that is rung only if the executor sleeps.

mod doorbell;
#[cfg(test)]
mod model;

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, fence};

use crossbeam_channel::{Receiver, Sender, unbounded};

pub use self::doorbell::{Mailbox, MailboxSender, mailbox};
