//! A client with its socket: reads into the one, and writes what comes out of it.

use std::io::{ErrorKind, Read, Write};

use anyhow::{Context as _, Result, bail};

use super::client::{Client, Context};
use super::clock::{Clock, NEVER, Nanos};
use super::transport::Transport;
use crate::base::limits::LOAD_IO_BYTES;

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
        if is_readable || stream.has_unread() && !client.is_behind() {
            // Reading to the start of a cache line keeps the kernel's copy on its fast path.
            let end = unread.len().next_multiple_of(64);
            let start = end - unread.len();
            if buffer.len() < end + LOAD_IO_BYTES {
                buffer.resize(end + LOAD_IO_BYTES, 0);
            }
            match stream.read(&mut buffer[end..end + LOAD_IO_BYTES]) {
                Ok(0) => bail!("the broker hung up"),
                Ok(bytes) => {
                    buffer[start..end].copy_from_slice(unread);
                    let input = &buffer[start..end + bytes];
                    context.now = clock.now();
                    let taken = client.receive(input, context)?;
                    input[taken..].clone_into(unread);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).context("the connection broke"),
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
        Ok(if stream.has_unread() && !client.is_behind() { context.now } else { wake_at })
    }
}
