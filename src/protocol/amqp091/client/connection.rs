//! A blocking connection. What is sent is buffered, and written when input is awaited.

use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::address::Address;
use super::error::{Closed, unexpected};
use super::handshake::{self, Options, Tuning, WhenBlocked};
use super::transport::Transport;
use crate::message::Properties;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::PROTOCOL_HEADER;
use crate::protocol::amqp091::codec::method::*;

/// A content header cannot be split, so brokers send one that has outgrown `frame_max` all the same,
/// as when a dead letter has gained its history.
const HEADER_EXCESS_BYTES: usize = 16 << 20;

/// The channel that is open from the start.
pub const FIRST_CHANNEL: u16 = 1;

/// The `connection.close` of a client that has done its work.
pub const CLOSE: ConnectionClose =
    ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };

/// Requests that await their replies together. So few replies fit in the socket's buffer, so the
/// broker never waits for us to read while we wait for it to read.
const PIPELINE_MAX: usize = 256;
/// Reads begin small, since most connections read only a few replies, and grow when they are full.
const READ_MIN_BYTES: usize = 4 << 10;
/// The most that is read at once, and about the most content that is buffered for writing.
const BUFFER_BYTES: usize = 128 << 10;

pub struct Connection {
    transport: Transport,
    options: Options,
    tuning: Tuning,
    product: String,
    waited: Duration,
    output: Vec<u8>,
    read_buffer: Vec<u8>,
    read_bytes: usize,
    input: Vec<u8>,
    /// How much of the input has been parsed.
    parsed_bytes: usize,
    /// The frames of deliveries that came while a reply was awaited, for `into_transport`.
    early_deliveries: Vec<u8>,
    /// How many replies to `request` are still to come.
    pending_replies: usize,
}

impl Connection {
    /// Connects, logs in, and opens the vhost and [`FIRST_CHANNEL`].
    pub fn open(address: &Address, mut options: Options) -> Result<Self> {
        let error_prefix = options.error_prefix.take();
        let mut connection = Self {
            transport: Transport::connect(address, options.timeout)?,
            options,
            tuning: Tuning::DEFAULT,
            product: String::new(),
            waited: Duration::ZERO,
            output: PROTOCOL_HEADER.to_vec(),
            read_buffer: Vec::new(),
            read_bytes: READ_MIN_BYTES,
            input: Vec::new(),
            parsed_bytes: 0,
            early_deliveries: Vec::new(),
            pending_replies: 0,
        };
        connection.log_in(address).with_context(|| match address.is_external {
            true => format!("cannot log in to {address} by certificate"),
            false => format!("cannot log in to {address} as {:?}", address.user),
        })?;
        connection.options.error_prefix = error_prefix;
        Ok(connection)
    }

    fn log_in(&mut self, address: &Address) -> Result<()> {
        let Method::ConnectionStart(start) = self.reply()? else { bail!("it is not AMQP 0-9-1") };
        self.product = handshake::product(start.server_properties);
        self.options.write_start_ok(address, &mut self.output);
        let Method::ConnectionTune(tune) = self.reply()? else { bail!("it did not send tune") };
        let tune_ok @ ConnectionTuneOk { frame_max, heartbeat, .. } = self.options.tune_ok(tune)?;
        self.tuning = Tuning { frame_max: frame_max as usize, heartbeat_seconds: heartbeat };
        self.send(0, tune_ok);
        self.call(0, ConnectionOpen { vhost: address.vhost.as_bytes() })
            .with_context(|| format!("opening the vhost, with frame_max {frame_max}"))?;
        self.call(FIRST_CHANNEL, ChannelOpen {}).map(drop)
    }

    /// A second handle on the socket, by which another thread can shut it down.
    pub fn duplicate_socket(&self) -> std::io::Result<OwnedFd> {
        self.transport.as_fd().try_clone_to_owned()
    }

    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// The broker's name and version.
    pub fn product(&self) -> &str {
        &self.product
    }

    /// How long the broker has been waited for since the last call of this.
    pub fn take_waited(&mut self) -> Duration {
        std::mem::take(&mut self.waited)
    }

    /// Sends a method that has no reply, or whose reply the caller reads itself.
    pub fn send(&mut self, channel: u16, method: impl Encode) {
        method.encode(channel, &mut self.output);
    }

    /// Sends a content header with properties that are encoded already.
    pub fn send_header(&mut self, channel: u16, body_bytes: usize, properties: &[u8]) {
        frame::write_header(&mut self.output, channel, body_bytes, |out| out.extend(properties));
    }

    /// Sends the next part of a body, so that a body need never be held whole.
    pub fn send_body(&mut self, channel: u16, part: &[u8]) -> Result<()> {
        frame::write_body(&mut self.output, channel, part, self.tuning.frame_max);
        if self.output.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    /// Sends a whole message.
    pub fn publish(
        &mut self,
        channel: u16,
        method: BasicPublish,
        properties: Properties,
        body: &[u8],
    ) -> Result<()> {
        self.send(channel, method);
        frame::write_header(&mut self.output, channel, body.len(), |out| properties.encode(out));
        self.send_body(channel, body)
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = self.transport.write_all(&self.output);
        self.output.clear();
        written.map_err(|error| self.prefixed(error.into()))
    }

    /// Sends a method whose reply a later call awaits, so that many share a round trip.
    pub fn request(&mut self, channel: u16, method: impl Encode) -> Result<()> {
        if self.pending_replies == PIPELINE_MAX {
            self.await_replies()?;
        }
        self.pending_replies += 1;
        self.send(channel, method);
        Ok(())
    }

    /// Awaits the reply to every `request`.
    pub fn await_replies(&mut self) -> Result<()> {
        (0..std::mem::take(&mut self.pending_replies)).try_for_each(|_| self.reply().map(drop))
    }

    /// Sends a method, and awaits its reply.
    pub fn call(&mut self, channel: u16, method: impl Encode) -> Result<Method<'_>> {
        self.await_replies()?;
        self.send(channel, method);
        self.reply()
    }

    /// Asks by a passive declare whether something exists. If not, the broker closes the channel,
    /// which is then opened afresh.
    pub fn exists(&mut self, channel: u16, declare: impl Encode) -> Result<bool> {
        match self.call(channel, declare).map(drop) {
            Err(error) if error.downcast_ref().is_some_and(Closed::is_not_found) => {
                self.reopen(channel).map(|()| false)
            }
            other => other.map(|()| true),
        }
    }

    /// Opens a channel again after the broker has closed it.
    pub fn reopen(&mut self, channel: u16) -> Result<()> {
        self.send(channel, ChannelCloseOk {});
        self.call(channel, ChannelOpen {}).map(drop)
    }

    /// Success proves that the broker has read all that was sent. Deliveries are passed over.
    pub fn close(&mut self) -> Result<()> {
        self.await_replies()?;
        self.send(0, CLOSE);
        while !matches!(self.next_method()?, Method::ConnectionCloseOk(_)) {}
        Ok(())
    }

    /// Gives up the socket, with the bytes that have been read from it and are no reply.
    pub fn into_transport(mut self) -> Result<(Transport, Vec<u8>)> {
        self.await_replies()?;
        self.early_deliveries.extend_from_slice(&self.input[self.parsed_bytes..]);
        Ok((self.transport, self.early_deliveries))
    }

    /// The next method, after any content frames. A close by the broker is an error.
    pub fn next_method(&mut self) -> Result<Method<'_>> {
        loop {
            let at = self.read_frame()?;
            if self.frame_at(&at).kind == frame::METHOD {
                return Ok(Method::decode(self.frame_at(&at).payload)?);
            }
        }
    }

    /// The payload of the next frame, which must be a content frame of this kind.
    pub fn next_content(&mut self, kind: u8) -> Result<&[u8]> {
        let at = self.read_frame()?;
        let frame = self.frame_at(&at);
        match frame.kind == kind {
            true => Ok(frame.payload),
            false => Err(self.prefixed(anyhow!("the broker broke off a message"))),
        }
    }

    /// Whether there is input, or some comes within `time`.
    pub fn has_input_within(&mut self, time: Duration) -> Result<bool> {
        if self.parsed_bytes < self.input.len() {
            return Ok(true);
        }
        self.transport.set_read_timeout(time)?;
        let has_input = self.read_more();
        self.transport.set_read_timeout(self.options.timeout)?;
        has_input
    }

    /// The next method that is no delivery.
    fn reply(&mut self) -> Result<Method<'_>> {
        loop {
            let at = self.read_frame()?;
            let Frame { kind, payload, .. } = self.frame_at(&at);
            if kind == frame::METHOD && !matches!(Method::decode(payload)?, Method::BasicDeliver(_))
            {
                return Ok(Method::decode(self.frame_at(&at).payload)?);
            }
            self.early_deliveries.extend_from_slice(&self.input[at]);
        }
    }

    fn frame_at(&self, at: &Range<usize>) -> Frame<'_> {
        let frame = Frame::parse(&self.input[at.clone()], usize::MAX);
        frame.ok().flatten().expect("`read_frame` found a whole frame there")
    }

    /// Where in the input the next frame lies. Heartbeats, closes and blocking are handled here.
    fn read_frame(&mut self) -> Result<Range<usize>> {
        loop {
            if let Some(at) = self.parse_frame().map_err(|error| self.prefixed(error))? {
                return Ok(at);
            }
            if !self.read_more()? {
                let hint = self.options.timeout_hint;
                return Err(self.prefixed(anyhow!("the broker did not answer in time{hint}")));
            }
        }
    }

    fn parse_frame(&mut self) -> Result<Option<Range<usize>>> {
        loop {
            let (start, rest) = (self.parsed_bytes, &self.input[self.parsed_bytes..]);
            ensure!(!rest.starts_with(b"AMQP"), "it speaks another version of AMQP");
            let is_header = rest.first() == Some(&frame::HEADER);
            let frame_max = self.tuning.frame_max + if is_header { HEADER_EXCESS_BYTES } else { 0 };
            let frame = Frame::parse(rest, frame_max).context("it is not AMQP 0-9-1")?;
            let Some(frame) = frame else { return Ok(None) };
            self.parsed_bytes += frame.wire_bytes();
            let method = (frame.kind == frame::METHOD).then(|| Method::decode(frame.payload));
            match method.transpose()? {
                Some(close @ (Method::ChannelClose(_) | Method::ConnectionClose(_))) => {
                    return Err(unexpected(close));
                }
                Some(Method::ConnectionBlocked(_)) => ensure!(
                    self.options.when_blocked == WhenBlocked::Wait,
                    "the broker blocks publishers"
                ),
                Some(Method::ConnectionUnblocked(_)) => {}
                None if frame.kind == frame::HEARTBEAT => {}
                _ => return Ok(Some(start..self.parsed_bytes)),
            }
        }
    }

    /// Writes the output, and waits for input. Returns whether some came before the timeout.
    fn read_more(&mut self) -> Result<bool> {
        self.flush()?;
        self.input.drain(..std::mem::take(&mut self.parsed_bytes));
        let began = Instant::now();
        while began.elapsed() < self.options.spin && !self.transport.has_buffered_input() {
            let mut socket = [PollFd::new(&self.transport, PollFlags::IN)];
            if poll(&mut socket, Some(&Timespec::default())) != Ok(0) {
                break;
            }
        }
        let bytes = match self.transport.receive(&[], &mut self.read_buffer, self.read_bytes) {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Ok(false),
            Err(error) => return Err(self.prefixed(error)),
        };
        self.input.extend_from_slice(bytes);
        self.read_bytes = self.read_bytes.max(2 * bytes.len()).min(BUFFER_BYTES);
        self.waited += began.elapsed();
        Ok(true)
    }

    fn prefixed(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.options.error_prefix {
            Some(prefix) => error.context(prefix.clone()),
            None => error,
        }
    }
}
