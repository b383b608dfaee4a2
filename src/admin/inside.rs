//! An AMQP connection from the admin thread to a shard. Whatever a client could do goes this way,
//! so it meets the same rules and permissions. Dropping it gives back all that it holds.

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::failure::Failure;
use crate::base::ids::{Name, ShardId};
use crate::base::limits::INSIDE_FRAME_BYTES;
use crate::message::Properties;
use crate::message::frame::{self, ContentHeader, Frame};
use crate::protocol::amqp091::codec::method::{
    BasicPublish, ChannelClose, ConfirmSelect, ConnectionClose,
};
use crate::protocol::amqp091::codec::{Encode, Method};
use crate::runtime::Handle;

const CHANNEL: u16 = 1;

pub(super) struct Inside {
    socket: UnixStream,
    input: BytesMut,
}

/// The payload of a method frame.
pub(super) struct Received(Bytes);

impl Received {
    pub(super) fn method(&self) -> Method<'_> {
        Method::decode(&self.0).expect("the broker wrote it")
    }
}

pub(super) struct Content {
    header: Bytes,
    pub body: Vec<u8>,
}

impl Content {
    pub(super) fn properties(&self) -> Properties<'_> {
        let header = ContentHeader::decode(&self.header).expect("the broker wrote it");
        Properties::decode(header.properties).expect("they were checked when they were published")
    }
}

impl Inside {
    pub(super) async fn open(broker: &Handle, user: Name, vhost: Name) -> Result<Self, Failure> {
        let shard = ShardId(fastrand::u16(..broker.settings.shards));
        let socket = broker.connect(shard, user, vhost).and_then(UnixStream::from_std);
        let mut inside =
            Self { socket: socket.map_err(Failure::unavailable)?, input: BytesMut::new() };
        inside.receive().await?;
        Ok(inside)
    }

    /// Sends a method that has no answer.
    pub(super) async fn send(&mut self, method: impl Encode) -> Result<(), Failure> {
        let mut frames = Vec::new();
        method.encode(CHANNEL, &mut frames);
        self.socket.write_all(&frames).await.map_err(Failure::unavailable)
    }

    pub(super) async fn call(&mut self, method: impl Encode) -> Result<Received, Failure> {
        self.send(method).await?;
        self.receive().await
    }

    /// Returns whether the message reached a queue, once each has confirmed it.
    pub(super) async fn publish(
        &mut self,
        exchange: &[u8],
        routing_key: &[u8],
        properties: &Properties<'_>,
        body: &[u8],
    ) -> Result<bool, Failure> {
        let mut frames = Vec::new();
        ConfirmSelect { no_wait: true }.encode(CHANNEL, &mut frames);
        BasicPublish { exchange, routing_key, mandatory: true, immediate: false }
            .encode(CHANNEL, &mut frames);
        frame::write_header(&mut frames, CHANNEL, body.len(), |out| properties.encode(out));
        frame::write_body(&mut frames, CHANNEL, body, INSIDE_FRAME_BYTES);
        // A broker that stops reading has said why.
        _ = self.socket.write_all(&frames).await;
        match self.receive().await?.method() {
            Method::BasicAck(_) => Ok(true),
            Method::BasicReturn(_) => Ok(false),
            _ => Err(Failure::bad("Unable to publish message. Check queue limits.")),
        }
    }

    /// What follows a `basic.get-ok`.
    pub(super) async fn content(&mut self) -> Result<Content, Failure> {
        let header = self.payload().await?;
        let body_bytes = ContentHeader::decode(&header).expect("the broker wrote it").body_bytes;
        let mut body = Vec::new();
        while (body.len() as u64) < body_bytes {
            body.extend_from_slice(&self.payload().await?);
        }
        Ok(Content { header, body })
    }

    async fn receive(&mut self) -> Result<Received, Failure> {
        let received = Received(self.payload().await?);
        if let Method::ChannelClose(ChannelClose { reply_code, reply_text, .. })
        | Method::ConnectionClose(ConnectionClose { reply_code, reply_text, .. }) =
            received.method()
        {
            let text = String::from_utf8_lossy(reply_text);
            return Err(Failure::of_code(
                reply_code,
                text.split_once(" - ").map_or(&*text, |it| it.1),
            ));
        }
        Ok(received)
    }

    async fn payload(&mut self) -> Result<Bytes, Failure> {
        loop {
            if let Some(frame) =
                Frame::parse(&self.input, usize::MAX).map_err(Failure::unavailable)?
            {
                let (payload, used) = (Bytes::copy_from_slice(frame.payload), frame.wire_bytes());
                self.input.advance(used);
                return Ok(payload);
            }
            self.input.reserve(INSIDE_FRAME_BYTES / 8);
            if self.socket.read_buf(&mut self.input).await.map_err(Failure::unavailable)? == 0 {
                return Err(Failure::unavailable("the broker is stopping"));
            }
        }
    }
}
