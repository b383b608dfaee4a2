//! A blocking connection that is read frame by frame.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::amqp::Properties;
use crate::amqp::frame::{self, Frame};
use crate::amqp::method::*;
use crate::load::session::{GOODBYE, Session, unexpected};
use crate::load::transport::Transport;
use crate::load::{Address, Workload};

pub const CHANNEL: u16 = 1;
pub const BUFFER_BYTES: usize = 128 << 10;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Link {
    name: String,
    stream: Transport,
    pub is_leveret: bool,
    pub frame_max: usize,
    pub out: Vec<u8>,
    input: Vec<u8>,
    /// How much of the input has been dealt with.
    taken: usize,
    is_channel_closed: bool,
}

impl Link {
    pub fn open(address: &Address, vhost: Option<&str>) -> Result<Self> {
        let vhost = vhost.unwrap_or(&address.vhost).into();
        let address = Address { vhost, ..address.clone() };
        // Either side may rightly be silent while the other is slow.
        let terms =
            Workload { heartbeat: Some(0), patience: PATIENCE.as_secs_f64(), ..Default::default() };
        let session = Session::open(&address, &terms, "leveret move")?;
        let (name, frame_max) = (address.to_string(), session.tuning.frame_max);
        let is_leveret = session.product.split(' ').next() == Some(env!("CARGO_PKG_NAME"));
        let (stream, input) = session.into_stream()?;
        let out = Vec::new();
        Ok(Self {
            name,
            stream,
            is_leveret,
            frame_max,
            out,
            input,
            taken: 0,
            is_channel_closed: false,
        })
    }

    pub fn send(&mut self, method: impl Encode) {
        method.encode(CHANNEL, &mut self.out);
    }

    pub fn publish_empty(&mut self, publish: BasicPublish) {
        self.send(publish);
        frame::write_header(&mut self.out, CHANNEL, 0, |out| Properties::default().encode(out));
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = self.stream.write_all(&self.out);
        self.out.clear();
        written.with_context(|| format!("cannot write to {}", self.name))
    }

    pub fn call(&mut self, method: impl Encode) -> Result<Method<'_>> {
        self.send(method);
        self.method()
    }

    /// A queue's ready messages, and its consumers.
    pub fn counts(&mut self, queue: &[u8]) -> Result<(u64, u32)> {
        match self.call(QueueDeclare { queue, passive: true, ..Default::default() })? {
            Method::QueueDeclareOk(it) => Ok((it.message_count.into(), it.consumer_count)),
            other => Err(unexpected(other)),
        }
    }

    /// Opens the channel again if the broker has closed it.
    pub fn reopen(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_channel_closed) {
            self.send(ChannelCloseOk {});
            self.call(ChannelOpen {})?;
        }
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        GOODBYE.encode(0, &mut self.out);
        while self.frame()?.channel != 0 {}
        Ok(())
    }

    pub fn method(&mut self) -> Result<Method<'_>> {
        let payload = self.next_frame()?.2;
        let method = Method::decode(&self.input[payload])?;
        self.is_channel_closed |= matches!(method, Method::ChannelClose(_));
        match method {
            Method::ChannelClose(_) | Method::ConnectionClose(_) => {
                Err(unexpected(method).context(self.name.clone()))
            }
            Method::ConnectionBlocked(_) => bail!("{} blocks publishers", self.name),
            _ => Ok(method),
        }
    }

    pub fn frame(&mut self) -> Result<Frame<'_>> {
        let (kind, channel, payload) = self.next_frame()?;
        Ok(Frame { kind, channel, payload: &self.input[payload] })
    }

    /// The kind and channel of the next frame, and where in the input its payload is.
    fn next_frame(&mut self) -> Result<(u8, u16, std::ops::Range<usize>)> {
        loop {
            let Some(frame) = Frame::parse(&self.input[self.taken..], self.frame_max)? else {
                ensure!(self.read_within(PATIENCE)?, "{} does not answer", self.name);
                continue;
            };
            let start = self.taken + frame::HEAD_BYTES;
            self.taken += frame.wire_bytes();
            if frame.kind != frame::HEARTBEAT {
                return Ok((frame.kind, frame.channel, start..self.taken - 1));
            }
        }
    }

    pub fn speaks_within(&mut self, time: Duration) -> Result<bool> {
        Ok(self.taken < self.input.len() || self.read_within(time)?)
    }

    fn read_within(&mut self, time: Duration) -> Result<bool> {
        self.flush()?;
        self.stream.socket.set_read_timeout(Some(time))?;
        self.input.drain(..std::mem::take(&mut self.taken));
        let mut buffer = [0; BUFFER_BYTES];
        loop {
            match self.stream.read(&mut buffer) {
                Ok(0) => bail!("{} hung up", self.name),
                Ok(bytes) => break self.input.extend_from_slice(&buffer[..bytes]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => bail!("cannot read from {}: {error}", self.name),
            }
        }
        Ok(true)
    }
}
