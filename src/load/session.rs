//! A blocking connection, for what comes before and after a run: logging in and declaring.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::address::Address;
use super::clock::Nanos;
use super::transport::Transport;
use super::workload::Workload;
use crate::message::frame::{self, Frame};
use crate::message::{LongStr, Table, TableBuf, Value};
use crate::protocol::amqp091::codec::PROTOCOL_HEADER;
use crate::protocol::amqp091::codec::method::*;

pub const GOODBYE: ConnectionClose =
    ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };

/// An answer that takes longer than this is not much delayed by our waking up.
const SPIN: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Tuning {
    pub frame_max: usize,
    pub heartbeat_seconds: u16,
}

/// The broker closed our channel or connection.
#[derive(Debug, thiserror::Error)]
#[error("the broker closed the {what}: {code} {text}")]
pub struct Refusal {
    what: &'static str,
    pub code: u16,
    text: String,
}

/// The error for a method that ends a run.
pub fn unexpected(method: Method) -> anyhow::Error {
    let (what, code, text) = match method {
        Method::ChannelClose(close) => ("channel", close.reply_code, close.reply_text),
        Method::ConnectionClose(close) => ("connection", close.reply_code, close.reply_text),
        Method::BasicCancel(_) => return anyhow!("the broker cancelled the consumer"),
        other => return anyhow!("the broker sent {} out of turn", other.name()),
    };
    Refusal { what, code, text: printable(text) }.into()
}

/// A broker's text, without anything that would command a terminal.
fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}

pub fn connect(address: &Address, patience_seconds: f64) -> Result<Transport> {
    let patience = Some(Duration::from_secs_f64(patience_seconds));
    let attempt = |peer: SocketAddr| {
        let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // Loopback has no congestion, and where BBR is the default its pacing timers would cost
        // the generator much of its speed. Every user may choose Reno.
        if peer.ip().is_loopback() {
            net::sockopt::set_tcp_congestion(&socket, "reno")?;
        }
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(patience)?;
        // It bounds `connect` as well.
        stream.set_write_timeout(patience)?;
        match net::connect(&stream, &peer) {
            Err(Errno::INPROGRESS) => Err(io::Error::from(ErrorKind::TimedOut)),
            other => Ok(other.map(|()| stream)?),
        }
    };
    let context = || format!("cannot connect to {address}");
    let peers = address.endpoint.to_socket_addrs().with_context(context)?;
    let none = Err(ErrorKind::AddrNotAvailable.into());
    let stream = peers
        .fold(none, |outcome, peer| outcome.or_else(|_| attempt(peer)))
        .with_context(context)?;
    let Some((config, host)) = &address.tls else { return Ok(Transport::plain(stream)) };
    Transport::encrypted(stream, config.clone(), host).with_context(context)
}

/// A connection whose first channel is open.
pub struct Session {
    stream: Transport,
    pub tuning: Tuning,
    /// The broker's name and version.
    pub product: String,
    /// How long the broker has been waited for.
    pub waited: Nanos,
    /// How long to poll for an answer before sleeping.
    spin: Duration,
    /// Requests, which are written when an answer is awaited.
    out: Vec<u8>,
    input: Vec<u8>,
    /// How much of the input has been dealt with.
    taken: usize,
    /// Deliveries to one channel that came while another was still being set up.
    early: Vec<u8>,
    /// How many answers are still to come.
    pending: usize,
}

impl Session {
    pub fn open(address: &Address, workload: &Workload, name: &str) -> Result<Self> {
        let stream = connect(address, workload.patience)?;
        let tuning = Tuning { frame_max: 128 << 10, heartbeat_seconds: 0 };
        let mut session = Self {
            stream,
            tuning,
            product: String::new(),
            waited: 0,
            spin: if workload.spin && workload.churn.is_some() { SPIN } else { Duration::ZERO },
            out: Vec::new(),
            input: Vec::new(),
            taken: 0,
            early: Vec::new(),
            pending: 0,
        };
        let context = || match address.is_external {
            true => format!("cannot log in to {address} by certificate"),
            false => format!("cannot log in to {address} as {:?}", address.user),
        };
        session.log_in(address, workload, name).with_context(context)?;
        Ok(session)
    }

    fn log_in(&mut self, address: &Address, workload: &Workload, name: &str) -> Result<()> {
        self.out.extend_from_slice(PROTOCOL_HEADER);
        let Method::ConnectionStart(start) = self.receive()? else { bail!("it is not AMQP 0-9-1") };
        self.product = product(start.server_properties);

        let capabilities =
            ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"];
        let capabilities = (capabilities.iter().chain(&["basic.nack", "publisher_confirms"]))
            .fold(TableBuf::default(), |table, name| table.with(name, Value::Bool(true)));
        let properties = TableBuf::default()
            .with("product", "leveret perf")
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("connection_name", name)
            .with("capabilities", Value::Table(capabilities.as_table()));
        let response = if address.is_external {
            String::new()
        } else {
            format!("\0{}\0{}", address.user, address.password)
        };
        let start_ok = ConnectionStartOk {
            client_properties: properties.as_table(),
            mechanism: if address.is_external { b"EXTERNAL" } else { b"PLAIN" },
            response: LongStr(response.as_bytes()),
            locale: b"en_US",
        };
        self.send(0, start_ok);
        let Method::ConnectionTune(tune) = self.receive()? else { bail!("it did not send tune") };

        let limits = [tune.frame_max, workload.framemax.unwrap_or(0)];
        let frame_max = limits.into_iter().filter(|limit| *limit > 0).min().unwrap_or(128 << 10);
        ensure!(frame_max >= 4096, "its frame_max, {frame_max}, is below the protocol's minimum");
        let (channel_max, most) = (workload.channels.max(2), tune.channel_max);
        ensure!(most == 0 || channel_max <= most, "it allows only {most} channels on a connection");
        let heartbeat = workload.heartbeat.unwrap_or(tune.heartbeat);
        self.tuning = Tuning { frame_max: frame_max as usize, heartbeat_seconds: heartbeat };
        self.send(0, ConnectionTuneOk { channel_max, frame_max, heartbeat });
        self.call(0, ConnectionOpen { vhost: address.vhost.as_bytes() })
            .with_context(|| format!("opening the vhost, with frame_max {frame_max}"))?;
        self.call(1, ChannelOpen {}).map(drop)
    }

    fn send(&mut self, channel: u16, method: impl Encode) {
        method.encode(channel, &mut self.out);
    }

    /// Sends a request whose answer a later call awaits, so that many share a round trip.
    pub fn request(&mut self, channel: u16, method: impl Encode) -> Result<()> {
        const PENDING_MAX: usize = 256;
        if self.pending == PENDING_MAX {
            self.settle()?;
        }
        self.pending += 1;
        self.send(channel, method);
        Ok(())
    }

    /// Awaits the answer to every request.
    pub fn settle(&mut self) -> Result<()> {
        (0..std::mem::take(&mut self.pending)).try_for_each(|_| self.receive().map(drop))
    }

    pub fn call(&mut self, channel: u16, method: impl Encode) -> Result<Method<'_>> {
        self.settle()?;
        self.send(channel, method);
        self.receive()
    }

    /// Asks by a passive declare whether something exists.
    pub fn exists(&mut self, declare: impl Encode) -> Result<bool> {
        match self.call(1, declare).map(drop) {
            Err(error) if error.downcast_ref().is_some_and(|r: &Refusal| r.code == 404) => {
                self.send(1, ChannelCloseOk {});
                self.call(1, ChannelOpen {}).map(|_| false)
            }
            other => other.map(|()| true),
        }
    }

    pub fn close(&mut self) -> Result<()> {
        self.call(0, GOODBYE).map(drop)
    }

    /// Gives up the socket, with what has been read from it and is no answer.
    pub fn into_stream(mut self) -> Result<(Transport, Vec<u8>)> {
        self.settle()?;
        self.early.extend_from_slice(&self.input[self.taken..]);
        Ok((self.stream, self.early))
    }

    fn receive(&mut self) -> Result<Method<'_>> {
        let payload = loop {
            let (start, rest) = (self.taken, &self.input[self.taken..]);
            ensure!(!rest.starts_with(b"AMQP"), "it speaks another version of AMQP");
            let frame =
                Frame::parse(rest, self.tuning.frame_max).context("it is not AMQP 0-9-1")?;
            let Some(frame) = frame else {
                self.exchange()?;
                continue;
            };
            self.taken += frame.wire_bytes();
            let method = (frame.kind == frame::METHOD).then(|| Method::decode(frame.payload));
            match method.transpose()? {
                Some(Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_)) => {}
                None | Some(Method::BasicDeliver(_)) => {
                    self.early.extend_from_slice(&rest[..frame.wire_bytes()]);
                }
                Some(close @ (Method::ChannelClose(_) | Method::ConnectionClose(_))) => {
                    return Err(unexpected(close));
                }
                Some(_) => break start + frame::HEAD_BYTES..self.taken - 1,
            }
        };
        Ok(Method::decode(&self.input[payload])?)
    }

    /// Writes the requests, and waits for more input.
    fn exchange(&mut self) -> Result<()> {
        self.stream.write_all(&self.out)?;
        self.out.clear();
        self.input.drain(..std::mem::take(&mut self.taken));

        let (began, mut buffer) = (Instant::now(), [0; 4096]);
        while began.elapsed() < self.spin && !self.stream.has_unread() {
            let mut socket = [PollFd::new(&self.stream, PollFlags::IN)];
            if poll(&mut socket, Some(&Timespec::default())) != Ok(0) {
                break;
            }
        }
        match self.stream.read(&mut buffer) {
            Ok(0) => bail!("the broker hung up"),
            Ok(bytes) => self.input.extend_from_slice(&buffer[..bytes]),
            Err(error) => match error.kind() {
                ErrorKind::Interrupted => {}
                ErrorKind::UnexpectedEof => bail!("the broker hung up"),
                ErrorKind::WouldBlock => {
                    bail!("the broker did not answer in time (see --patience)")
                }
                _ => bail!(error),
            },
        }
        self.waited += began.elapsed().as_nanos() as Nanos;
        Ok(())
    }
}

fn product(properties: Table) -> String {
    let text = |name| properties.get(name)?.as_string().map(printable);
    let version = text("product_version").or_else(|| text("version"));
    [text("product"), version].into_iter().flatten().collect::<Vec<_>>().join(" ")
}
