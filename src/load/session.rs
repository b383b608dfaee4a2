//! A blocking connection, for what comes before and after a run: logging in and declaring.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::address::Address;
use super::client::CHANNEL;
use super::transport::Transport;
use super::workload::Workload;
use crate::amqp::frame::{self, Frame};
use crate::amqp::method::*;
use crate::amqp::{LongStr, PROTOCOL_HEADER, Table, TableBuf, Value};

pub const GOODBYE: ConnectionClose =
    ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };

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

/// A connection with one open channel. It reads no further than the answer that it waits for.
pub struct Session {
    pub stream: Transport,
    pub tuning: Tuning,
    /// The broker's name and version.
    pub product: String,
    input: Vec<u8>,
    /// How many answers are still to come.
    pending: usize,
}

impl Session {
    pub fn open(address: &Address, workload: &Workload, name: &str) -> Result<Self> {
        let stream = connect(address, workload.patience)?;
        let tuning = Tuning { frame_max: 128 << 10, heartbeat_seconds: 0 };
        let mut session =
            Self { stream, tuning, product: String::new(), input: Vec::new(), pending: 0 };
        let context = || match address.is_external {
            true => format!("cannot log in to {address} by certificate"),
            false => format!("cannot log in to {address} as {:?}", address.user),
        };
        session.log_in(address, workload, name).with_context(context)?;
        Ok(session)
    }

    fn log_in(&mut self, address: &Address, workload: &Workload, name: &str) -> Result<()> {
        self.stream.write_all(PROTOCOL_HEADER)?;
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
        self.send(0, start_ok)?;
        let Method::ConnectionTune(tune) = self.receive()? else { bail!("it did not send tune") };

        let limits = [tune.frame_max, workload.framemax.unwrap_or(0)];
        let frame_max = limits.into_iter().filter(|limit| *limit > 0).min().unwrap_or(128 << 10);
        ensure!(frame_max >= 4096, "its frame_max, {frame_max}, is below the protocol's minimum");
        let heartbeat = workload.heartbeat.unwrap_or(tune.heartbeat);
        self.tuning = Tuning { frame_max: frame_max as usize, heartbeat_seconds: heartbeat };
        self.send(0, ConnectionTuneOk { channel_max: CHANNEL, frame_max, heartbeat })?;
        self.send(0, ConnectionOpen { vhost: address.vhost.as_bytes() })?;
        self.receive().with_context(|| format!("opening the vhost, with frame_max {frame_max}"))?;
        self.call(ChannelOpen {}).map(drop)
    }

    fn send(&mut self, channel: u16, method: impl Encode) -> Result<()> {
        let mut out = Vec::new();
        method.encode(channel, &mut out);
        Ok(self.stream.write_all(&out)?)
    }

    /// Sends a request whose answer a later call awaits, so that many share a round trip.
    pub fn request(&mut self, method: impl Encode) -> Result<()> {
        const PENDING_MAX: usize = 256;
        self.settle(PENDING_MAX)?;
        self.pending += 1;
        self.send(CHANNEL, method)
    }

    /// Awaits answers until at most `pending` are still to come.
    pub fn settle(&mut self, pending: usize) -> Result<()> {
        while self.pending > pending {
            self.pending -= 1;
            self.receive()?;
        }
        Ok(())
    }

    pub fn call(&mut self, method: impl Encode) -> Result<Method<'_>> {
        self.settle(0)?;
        self.send(CHANNEL, method)?;
        self.receive()
    }

    /// Asks by a passive declare whether something exists.
    pub fn exists(&mut self, declare: impl Encode) -> Result<bool> {
        match self.call(declare).map(drop) {
            Err(error) if error.downcast_ref().is_some_and(|r: &Refusal| r.code == 404) => {
                self.send(CHANNEL, ChannelCloseOk {})?;
                self.call(ChannelOpen {}).map(|_| false)
            }
            other => other.map(|()| true),
        }
    }

    pub fn close(mut self) -> Result<()> {
        self.settle(0)?;
        self.send(0, GOODBYE)?;
        self.receive().map(drop)
    }

    fn receive(&mut self) -> Result<Method<'_>> {
        loop {
            self.input.clear();
            self.read(frame::HEAD_BYTES)?;
            ensure!(!self.input.starts_with(b"AMQP"), "it speaks another version of AMQP");
            Frame::parse(&self.input, self.tuning.frame_max).context("it is not AMQP 0-9-1")?;
            self.read(u32::from_be_bytes(self.input[3..].try_into()?) as usize + 1)?;
            let frame = Frame::parse(&self.input, self.tuning.frame_max)?;
            let method = frame.filter(|frame| frame.kind == frame::METHOD);
            match method.map(|frame| Method::decode(frame.payload)).transpose()? {
                None | Some(Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_)) => {}
                Some(close @ (Method::ChannelClose(_) | Method::ConnectionClose(_))) => {
                    return Err(unexpected(close));
                }
                Some(_) => break,
            }
        }
        Ok(Method::decode(&self.input[frame::HEAD_BYTES..self.input.len() - 1])?)
    }

    fn read(&mut self, bytes: usize) -> Result<()> {
        let start = self.input.len();
        self.input.resize(start + bytes, 0);
        self.stream.read_exact(&mut self.input[start..]).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => anyhow!("the broker hung up"),
            ErrorKind::WouldBlock => anyhow!("the broker did not answer in time (see --patience)"),
            _ => error.into(),
        })
    }
}

fn product(properties: Table) -> String {
    let text = |name| properties.get(name)?.as_string().map(printable);
    let version = text("product_version").or_else(|| text("version"));
    [text("product"), version].into_iter().flatten().collect::<Vec<_>>().join(" ")
}
