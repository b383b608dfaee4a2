//! The dialler's end of a connection: it sends an outbox, and reads acknowledgements.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::faults::Fault;
use super::frame::{self, BUFFER_KEPT_BYTES, Frame, Kind};
use super::outbox::Outbox;
use super::wire::Wire;
use super::{Message, SILENCE_MAX, Shared};

/// How much is encrypted for one system call. It fits the processor's cache.
const WRITE_BYTES: usize = 256 << 10;
const KEEP_ALIVE: Duration = Duration::from_millis(250);
/// The reader answers only when something comes, so a keep-alive fetches the last acknowledgement.
const KEEP_ALIVE_UNACKNOWLEDGED: Duration = Duration::from_millis(25);
pub(super) const SHRINK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Writer<'a, M> {
    shared: &'a Shared<M>,
    wire: Wire,
    outbox: &'a Outbox<M>,
    /// Whole frames, of which the wire has had `written_bytes`.
    batch: Vec<u8>,
    written_bytes: usize,
    keep_alive_at: Instant,
}

impl<'a, M: Message> Writer<'a, M> {
    pub(super) fn new(shared: &'a Shared<M>, wire: Wire, outbox: &'a Outbox<M>) -> Self {
        let keep_alive_at = Instant::now();
        Self { shared, wire, outbox, batch: Vec::new(), written_bytes: 0, keep_alive_at }
    }

    /// `eventfd` is the one that is attached to the outbox.
    pub(super) fn run(mut self, eventfd: &OwnedFd) -> Result<Infallible, Fault> {
        self.wire.socket().set_nonblocking(true)?;
        let (mut heard_at, mut shrunk_at) = (Instant::now(), Instant::now());
        let mut was_woken = false;
        while !self.shared.is_closed() {
            self.write()?;
            // Only now, so that the message that woke this thread did not wait for it.
            if was_woken {
                _ = rustix::io::read(eventfd, &mut [0; 8]);
            }
            // The time from before the wait, so that a pause of this process is not taken for silence.
            let now = Instant::now();
            if self.batch.is_empty() && now - shrunk_at > SHRINK_INTERVAL {
                self.batch.shrink_to(BUFFER_KEPT_BYTES);
                self.outbox.shrink();
                shrunk_at = now;
            }
            let mut interest = PollFlags::IN;
            let timeout = if self.wire.is_blocked() {
                interest |= PollFlags::OUT;
                KEEP_ALIVE
            } else if self.batch.is_empty() && self.outbox.may_sleep() {
                self.keep_alive_at.saturating_duration_since(now)
            } else {
                Duration::ZERO
            };
            let mut waits =
                [PollFd::new(self.wire.socket(), interest), PollFd::new(eventfd, PollFlags::IN)];
            match poll(&mut waits, timeout.try_into().ok().as_ref()) {
                Ok(_) => was_woken = !waits[1].revents().is_empty(),
                Err(Errno::INTR) => continue,
                Err(_) => break,
            }
            if !waits[0].revents().difference(PollFlags::OUT).is_empty() {
                self.read_acks()?;
                heard_at = Instant::now();
            } else if now.saturating_duration_since(heard_at) > SILENCE_MAX {
                break;
            }
        }
        Err(Fault::Broken)
    }

    fn write(&mut self) -> Result<(), Fault> {
        self.wire.flush()?;
        if self.wire.is_blocked() {
            return Ok(());
        }
        if self.batch.is_empty() {
            self.encode_batch();
        }
        let end = self.batch.len().min(self.written_bytes + WRITE_BYTES);
        self.wire.send(&self.batch[self.written_bytes..end])?;
        self.written_bytes = end;
        if end == self.batch.len() {
            self.batch.clear();
            self.written_bytes = 0;
        }
        Ok(())
    }

    fn encode_batch(&mut self) {
        let mut backlog = self.outbox.refilled_backlog();
        while backlog.has_unsent() && self.batch.len() < WRITE_BYTES {
            if let Err(fault) = backlog.encode_next(&mut self.batch, self.shared.message_max_bytes)
            {
                self.shared.faults.report(self.wire.ip(), &fault);
            }
        }
        let now = Instant::now();
        if self.batch.is_empty() {
            if now < self.keep_alive_at {
                return;
            }
            self.batch.extend(frame::ack(0));
        }
        self.keep_alive_at =
            now + if backlog.awaits_ack() { KEEP_ALIVE_UNACKNOWLEDGED } else { KEEP_ALIVE };
    }

    fn read_acks(&mut self) -> Result<(), Fault> {
        self.wire.receive()?;
        while let Some(frame) = self.wire.next_frame()? {
            let Frame { kind: Kind::Ack, number, .. } = frame else { return Err(Fault::Garbage) };
            self.outbox.backlog().acknowledge(number)?;
        }
        Ok(())
    }
}
