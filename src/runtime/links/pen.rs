//! Turning a backlog into bytes on a wire.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::backlog::Backlog;
use super::faults::Fault;
use super::frame::{self, BUFFER_KEPT_BYTES, Frame, Kind};
use super::wire::Wire;

/// How much is encrypted for one system call. It fits the processor's cache.
const WRITE_BYTES: usize = 256 << 10;
pub(super) const KEEP_ALIVE: Duration = Duration::from_millis(500);
/// The reader answers only when something comes, so a keep-alive fetches the last acknowledgement.
const KEEP_ALIVE_UNACKNOWLEDGED: Duration = Duration::from_millis(25);

/// The dialler's end of a connection, whose socket does not block.
pub(super) struct Pen {
    wire: Wire,
    message_max_bytes: usize,
    /// Whole frames, of which the wire has had `written_bytes`.
    batch: Vec<u8>,
    written_bytes: usize,
    keep_alive_at: Instant,
}

impl Pen {
    pub(super) fn new(wire: Wire, message_max_bytes: usize) -> Self {
        let keep_alive_at = Instant::now();
        Self { wire, message_max_bytes, batch: Vec::new(), written_bytes: 0, keep_alive_at }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.wire.is_blocked()
    }

    /// Whether the socket has all that it has encoded.
    pub(super) fn is_done(&self) -> bool {
        self.batch.is_empty() && !self.is_blocked()
    }

    pub(super) fn keep_alive_at(&self) -> Instant {
        self.keep_alive_at
    }

    /// Writes the next piece of the backlog, or a keep-alive that is due. It `report`s the messages
    /// that cannot be sent.
    pub(super) fn write<M: Serialize>(
        &mut self,
        backlog: &mut Backlog<M>,
        report: impl Fn(&Fault),
    ) -> Result<(), Fault> {
        self.wire.flush()?;
        if self.wire.is_blocked() {
            return Ok(());
        }
        if self.batch.is_empty() {
            while backlog.has_unsent() && self.batch.len() < WRITE_BYTES {
                let encoded = backlog.encode_next(&mut self.batch, self.message_max_bytes);
                encoded.unwrap_or_else(|fault| report(&fault));
            }
            self.keep_alive(backlog.awaits_ack());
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

    fn keep_alive(&mut self, awaits_ack: bool) {
        let now = Instant::now();
        if self.batch.is_empty() {
            if now < self.keep_alive_at {
                return;
            }
            self.batch.extend(frame::ack(0));
        }
        self.keep_alive_at = now + if awaits_ack { KEEP_ALIVE_UNACKNOWLEDGED } else { KEEP_ALIVE };
    }

    pub(super) fn read_acks<M: Serialize>(
        &mut self,
        backlog: &mut Backlog<M>,
    ) -> Result<(), Fault> {
        self.wire.receive()?;
        while let Some(frame) = self.wire.next_frame()? {
            let Frame { kind: Kind::Ack, number, .. } = frame else { return Err(Fault::Garbage) };
            backlog.acknowledge(number)?;
        }
        Ok(())
    }

    pub(super) fn shrink(&mut self) {
        self.batch.shrink_to(BUFFER_KEPT_BYTES);
    }
}
