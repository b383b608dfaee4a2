//! One channel of a connection: its publisher or consumer, and the frames that come for them.

use anyhow::{Context as _, Result, bail, ensure};

use super::consumer::{Consumer, ReadState, ReceivedMessage};
use super::context::WorkerContext;
use super::fast_path;
use super::publisher::Publisher;
use crate::load::verify::arrivals::Delivery;
use crate::message::frame::{self, ContentHeader, Frame};
use crate::protocol::amqp091::client::unexpected;
use crate::protocol::amqp091::codec::method::ChannelFlowOk;
use crate::protocol::amqp091::codec::{Encode, Method};

/// Why a channel stopped taking frames from the input.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// The next frame is incomplete, or belongs to another channel.
    Exhausted,
    /// A slowed consumer has had its share, and must be offered the rest later.
    Paused,
}

/// The method that a message's content follows.
#[derive(Clone, Copy)]
enum ContentOf {
    Delivery { tag: Option<u64>, redelivered: bool },
    Return,
}

/// A message whose frames did not come in one piece.
#[derive(Default)]
struct PartialMessage {
    /// `None` between messages.
    method: Option<ContentOf>,
    /// Known once the header has come.
    body_bytes: Option<u64>,
    properties: Vec<u8>,
    body: Vec<u8>,
}

pub struct LoadChannel {
    id: u16,
    publisher: Option<Publisher>,
    consumer: Option<Consumer>,
    partial: PartialMessage,
    is_flow_stopped: bool,
}

impl LoadChannel {
    pub fn new(id: u16, publisher: Option<Publisher>, consumer: Option<Consumer>) -> Self {
        let partial = PartialMessage::default();
        Self { id, publisher, consumer, partial, is_flow_stopped: false }
    }

    pub fn publisher(&self) -> Option<&Publisher> {
        self.publisher.as_ref()
    }

    pub fn publisher_mut(&mut self) -> Option<&mut Publisher> {
        self.publisher.as_mut()
    }

    pub fn consumer(&self) -> Option<&Consumer> {
        self.consumer.as_ref()
    }

    pub fn consumer_mut(&mut self) -> Option<&mut Consumer> {
        self.consumer.as_mut()
    }

    /// Whether the broker has stopped the publisher with `channel.flow`.
    pub fn is_flow_stopped(&self) -> bool {
        self.is_flow_stopped
    }

    /// Whether the channel has sent or received as many messages as it was to.
    pub fn is_done(&self) -> bool {
        match &self.publisher {
            Some(publisher) => publisher.is_done(),
            None => self.consumer.as_ref().is_some_and(Consumer::is_done),
        }
    }

    /// Sends the acks that are owed. Whatever is delivered from now on is dropped.
    pub fn stop_consuming(&mut self, out: &mut Vec<u8>) {
        if let Some(consumer) = &mut self.consumer {
            consumer.stop(out);
        }
    }

    /// Becomes as a channel that has just been opened, but for what it has sent and received.
    pub fn disconnect(&mut self, context: &WorkerContext) {
        (self.partial, self.is_flow_stopped) = (PartialMessage::default(), false);
        self.publisher.iter_mut().for_each(|publisher| publisher.disconnect(context));
        self.consumer.iter_mut().for_each(|consumer| consumer.disconnect(context));
    }

    /// Takes this channel's whole frames from the front of `rest`.
    pub fn receive(
        &mut self,
        rest: &mut &[u8],
        frame_max: usize,
        out: &mut Vec<u8>,
        context: &mut WorkerContext,
    ) -> Result<Reading> {
        let mut read = self.consumer.as_mut().map(|c| c.begin(context.now)).unwrap_or_default();
        let result = self.receive_frames(rest, frame_max, &mut read, out, context);
        self.consumer.iter_mut().for_each(|consumer| consumer.finish(read, context));
        result
    }

    fn receive_frames(
        &mut self,
        rest: &mut &[u8],
        frame_max: usize,
        read: &mut ReadState,
        out: &mut Vec<u8>,
        context: &mut WorkerContext,
    ) -> Result<Reading> {
        loop {
            if let Some(consumer) = &mut self.consumer {
                if self.partial.method.is_none() {
                    *rest = fast_path::consume_whole_deliveries(
                        rest, self.id, consumer, read, out, context,
                    )?;
                }
                if read.is_full() && !consumer.is_done() {
                    return Ok(if rest.is_empty() { Reading::Exhausted } else { Reading::Paused });
                }
            }
            let frame = Frame::parse(rest, frame_max)?.filter(|frame| frame.channel == self.id);
            let Some(frame) = frame else { return Ok(Reading::Exhausted) };
            *rest = &rest[frame.wire_bytes()..];
            match frame.kind {
                frame::METHOD => self.on_method(Method::decode(frame.payload)?, out, context)?,
                _ => self.on_content(frame, read, out, context)?,
            }
        }
    }

    fn on_method(
        &mut self,
        method: Method,
        out: &mut Vec<u8>,
        context: &mut WorkerContext,
    ) -> Result<()> {
        match (method, &mut self.publisher) {
            (Method::BasicDeliver(m), _) => {
                let (tag, redelivered) = (Some(m.delivery_tag), m.redelivered);
                self.begin_content(ContentOf::Delivery { tag, redelivered })?
            }
            (Method::BasicGetOk(m), _) => {
                let (tag, redelivered) = (Some(m.delivery_tag), m.redelivered);
                self.begin_content(ContentOf::Delivery { tag, redelivered })?
            }
            (Method::BasicPublish(_), _) if context.plan.is_relayed => {
                self.begin_content(ContentOf::Delivery { tag: None, redelivered: false })?
            }
            (Method::BasicReturn(_), Some(publisher)) => {
                context.measurements.returned += 1;
                publisher.stop_awaiting(1, context);
                self.begin_content(ContentOf::Return)?;
            }
            (Method::BasicAck(m), Some(publisher)) => {
                publisher.on_ack(m, context)?;
            }
            (Method::BasicNack(m), Some(publisher)) => {
                publisher.on_nack(m, context)?;
            }
            (Method::TxCommitOk(_), Some(publisher)) => publisher.on_commit(context)?,
            (Method::TxCommitOk(_), None) if context.plan.workload.ctxsize.is_some() => {}
            (Method::BasicGetEmpty(_), _) => {
                self.consumer.iter_mut().for_each(|consumer| consumer.on_get_reply(context.now));
            }
            (Method::ChannelFlow(flow), _) => {
                self.is_flow_stopped = !flow.active;
                ChannelFlowOk { active: flow.active }.encode(self.id, out);
            }
            (other, _) => return Err(unexpected(other)),
        }
        Ok(())
    }

    fn begin_content(&mut self, method: ContentOf) -> Result<()> {
        ensure!(self.partial.method.is_none(), "the broker began a message inside another");
        let partial = &mut self.partial;
        (partial.method, partial.body_bytes) = (Some(method), None);
        partial.body.clear();
        Ok(())
    }

    fn on_content(
        &mut self,
        frame: Frame,
        read: &mut ReadState,
        out: &mut Vec<u8>,
        context: &mut WorkerContext,
    ) -> Result<()> {
        let partial = &mut self.partial;
        let (body, body_bytes) = match (partial.method, frame.kind, partial.body_bytes) {
            (Some(_), frame::HEADER, None) => {
                let header = ContentHeader::decode(frame.payload)?;
                header.properties.clone_into(&mut partial.properties);
                (&[][..], *partial.body_bytes.insert(header.body_bytes))
            }
            (Some(_), frame::BODY, Some(all)) if partial.body.is_empty() && fills(frame, all) => {
                (frame.payload, all)
            }
            (Some(_), frame::BODY, Some(all)) => {
                partial.body.extend_from_slice(frame.payload);
                (&partial.body[..], all)
            }
            (_, kind, _) => bail!("the broker sent a frame of type {kind} out of turn"),
        };
        ensure!(body.len() as u64 <= body_bytes, "a body is longer than its header says");
        let finished = partial.method.take_if(|_| body.len() as u64 == body_bytes);
        let Some(ContentOf::Delivery { tag, redelivered }) = finished else { return Ok(()) };
        let consumer = self.consumer.as_mut().context("the broker delivered to a publisher")?;
        if read.is_full() {
            return Ok(());
        }
        consumer.expect(read, Delivery::of_flag(redelivered));
        consumer.mark(&partial.properties);
        let delivery = ReceivedMessage { tag, properties: &partial.properties, body };
        consumer.accept(read, delivery, out, context)
    }
}

fn fills(body: Frame, body_bytes: u64) -> bool {
    body.payload.len() as u64 == body_bytes
}
