//! A client with its socket: reads into the one, and writes what comes out of it.

use std::io::{ErrorKind, Write};

use anyhow::{Context as _, Result};

use super::client::{Client, Context};
use super::clock::{Clock, NEVER, Nanos};
use crate::base::limits::LOAD_IO_BYTES;
use crate::protocol::amqp091::client::Transport;

pub struct Link {
    /// `None` once it is closed or broken.
    pub stream: Option<Transport>,
    pub client: Client,
    /// What the last read left: part of a frame, or more if the client is behind.
    unread: Vec<u8>,
}

impl Link {
    pub fn new(stream: Transport, client: Client, unread: Vec<u8>) -> Self {
        Self { stream: Some(stream), client, unread }
    }

    /// One read and one batch at the most, so that no link keeps the others waiting. Gives the
    /// time at which to be called again.
    pub fn exchange(
        &mut self,
        is_readable: bool,
        buffer: &mut Vec<u8>,
        clock: Clock,
        context: &mut Context,
    ) -> Result<Nanos> {
        let Self { stream: Some(stream), client, unread } = self else { return Ok(NEVER) };
        if is_readable || stream.has_buffered_input() && !client.is_behind() {
            if let Some(input) = stream.receive(unread, buffer, LOAD_IO_BYTES)? {
                context.now = clock.now();
                let taken = client.receive(input, context)?;
                input[taken..].clone_into(unread);
            }
        } else if client.is_behind() {
            let taken = client.receive(unread, context)?;
            unread.drain(..taken);
        }

        if client.is_publishing() {
            context.now = clock.now();
        }
        let wake_at = client.advance(context);
        while !client.output().is_empty() && !client.is_closed() {
            let offered = client.output().len();
            match stream.write(client.output()) {
                Ok(bytes) => {
                    client.wrote(bytes, context.now);
                    if bytes < offered {
                        break;
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // A broker that closes says why first, and the next read gets that.
                Err(_) if !is_readable => return self.exchange(true, buffer, clock, context),
                Err(error) => return Err(error).context("the connection broke"),
            }
        }
        Ok(if stream.has_buffered_input() && !client.is_behind() { context.now } else { wake_at })
    }
}
