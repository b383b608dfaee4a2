//! The two ends of a mailbox, and how a sender wakes a sleeping receiver.
//!
//! The doorbell is a socket pair that the receiver polls with its other sockets. Ringing it takes
//! a system call, so a sender rings only if the receiver has set `is_asleep`:
//!
//! ```text
//! sender                      receiver
//! 1. push the item            A. set is_asleep
//! 2. ring if is_asleep        B. sleep if there is no item
//! ```
//!
//! If 1 comes before B, the receiver sees the item and stays awake. Otherwise A came before 2, and
//! the sender rings. The fence on each side keeps its two steps in order, so both cannot miss.
//!
//! The channel, atomics and sockets are imported from the parent module, so that the model checker
//! can run this very code on its own stand-ins.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{AtomicBool, Receiver, Sender, UnixStream, fence, unbounded};

/// The sending end.
pub struct MailboxSender<T> {
    sender: Sender<T>,
    is_asleep: Arc<AtomicBool>,
    bell: UnixStream,
}

/// The receiving end.
pub struct Mailbox<T> {
    receiver: Receiver<T>,
    is_asleep: Arc<AtomicBool>,
    /// Becomes readable when the bell is rung.
    pub bell: UnixStream,
}

pub fn mailbox<T>() -> io::Result<(MailboxSender<T>, Mailbox<T>)> {
    let ((sender, receiver), (ringer, bell)) = (unbounded(), UnixStream::pair()?);
    ringer.set_nonblocking(true)?;
    let is_asleep = Arc::new(AtomicBool::new(false));
    Ok((
        MailboxSender { sender, is_asleep: is_asleep.clone(), bell: ringer },
        Mailbox { receiver, is_asleep, bell },
    ))
}

impl<T> MailboxSender<T> {
    /// Never blocks. What is sent to a receiver that has stopped is dropped.
    pub fn send(&self, item: T) {
        _ = self.sender.send(item);
        // With the fence in `may_sleep`: either this sees the flag, or the receiver sees the item.
        fence(Ordering::SeqCst);
        if self.is_asleep.load(Ordering::Relaxed) && self.is_asleep.swap(false, Ordering::Relaxed) {
            // The write fails only if the bell is full of earlier rings, or nobody listens any
            // more.
            _ = (&self.bell).write(&[0]);
        }
    }
}

impl<T> Mailbox<T> {
    pub fn try_receive(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }

    pub fn is_empty(&self) -> bool {
        self.receiver.is_empty()
    }

    /// Asks senders to ring the bell. Returns false if an item has come meanwhile.
    pub fn may_sleep(&self) -> bool {
        // Here and below a store would do, but loom cannot order one against a sender's swap.
        self.is_asleep.swap(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.is_empty()
    }

    pub fn note_awake(&self) {
        self.is_asleep.swap(false, Ordering::Relaxed);
    }
}
