//! A connection with its socket: feeds it what is read, and writes what it has to send.

use std::io::{ErrorKind, Write};

use anyhow::{Context as _, Result};

use super::redial::{Dial, Lost, Redialled};
use crate::base::limits::LOAD_IO_BYTES;
use crate::load::clock::{NEVER, Nanos, RunClock};
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::context::WorkerContext;
use crate::protocol::amqp091::client::Transport;

/// Whether epoll has reported that a socket can be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Readiness {
    Readable,
    Unknown,
}

pub struct ClientSocket {
    /// `None` once the socket is closed or broken.
    transport: Option<Transport>,
    connection: LoadConnection,
    /// What the last read left: part of a frame, or more if the connection is behind.
    unread: Vec<u8>,
    /// `None` if the run does not reconnect.
    dial: Option<Dial>,
}

impl ClientSocket {
    pub fn new(transport: Transport, connection: LoadConnection, unread: Vec<u8>) -> Self {
        Self { transport: Some(transport), connection, unread, dial: None }
    }

    pub fn with_dial(self, dial: Option<Dial>) -> Self {
        Self { dial, ..self }
    }

    pub(super) fn dial(&self) -> Option<Dial> {
        self.dial
    }

    /// Goes on with a new socket in place of the lost one.
    pub(super) fn reconnect(&mut self, found: Redialled, context: &WorkerContext) -> Result<()> {
        let Redialled { dial, tuning, transport, unread } = found;
        self.connection.reconnect(tuning, context)?;
        (self.transport, self.unread, self.dial) = (Some(transport), unread, Some(dial));
        Ok(())
    }

    pub(super) fn transport(&self) -> Option<&Transport> {
        self.transport.as_ref()
    }

    pub(super) fn connection(&self) -> &LoadConnection {
        &self.connection
    }

    pub(super) fn connection_mut(&mut self) -> &mut LoadConnection {
        &mut self.connection
    }

    pub(super) fn into_connection(self) -> LoadConnection {
        self.connection
    }

    /// Returns whether the socket was still open.
    pub(super) fn close(&mut self) -> bool {
        self.transport.take().is_some()
    }

    /// Does at most one read and one burst, so that no socket keeps the others waiting. Returns the
    /// time at which to be called again.
    pub(super) fn read_and_write(
        &mut self,
        readiness: Readiness,
        buffer: &mut Vec<u8>,
        clock: RunClock,
        context: &mut WorkerContext,
    ) -> Result<Nanos> {
        let Self { transport: Some(transport), connection, unread, .. } = self else {
            return Ok(NEVER);
        };
        let is_readable = readiness == Readiness::Readable;
        if is_readable || transport.has_buffered_input() && !connection.is_behind() {
            let received = transport.receive(unread, buffer, LOAD_IO_BYTES);
            if let Some(input) = received.map_err(Lost::wrap)? {
                context.now = clock.now();
                let taken = connection.receive(input, context)?;
                input[taken..].clone_into(unread);
            }
        } else if connection.is_behind() {
            let taken = connection.receive(unread, context)?;
            unread.drain(..taken);
        }

        if connection.is_publishing() {
            context.now = clock.now();
        }
        let wake_at = connection.advance(context);
        while !connection.output().is_empty() && !connection.is_closed() {
            let offered = connection.output().len();
            match transport.write(connection.output()) {
                Ok(bytes) => {
                    connection.wrote(bytes, context.now);
                    if bytes < offered {
                        break;
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // A broker that closes says why first, and the next read gets that.
                Err(_) if !is_readable => {
                    return self.read_and_write(Readiness::Readable, buffer, clock, context);
                }
                Err(error) => {
                    return Err(error).context("the connection broke").map_err(Lost::wrap);
                }
            }
        }
        Ok(if transport.has_buffered_input() && !connection.is_behind() {
            context.now
        } else {
            wake_at
        })
    }
}
