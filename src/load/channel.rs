//! One channel of a connection: its publisher or consumer, and the frames that come for them.

use anyhow::{Context as _, Result, bail, ensure};

use super::client::Context;
use super::consumer::{Consumer, Cursor, Delivery};
use super::publisher::Publisher;
use super::stream;
use crate::message::frame::{self, ContentHeader, Frame};
use crate::protocol::amqp091::client::unexpected;
use crate::protocol::amqp091::codec::method::ChannelFlowOk;
use crate::protocol::amqp091::codec::{Encode, Method};

/// A message whose frames did not come in one piece.
#[derive(Default)]
struct Partial {
    tag: Option<u64>,
    is_returned: bool,
    /// Known once the header has come.
    body_bytes: Option<u64>,
    properties: Vec<u8>,
    body: Vec<u8>,
}

pub struct Channel {
    id: u16,
    pub publisher: Option<Publisher>,
    pub consumer: Option<Consumer>,
    partial: Partial,
    is_assembling: bool,
    pub is_flow_stopped: bool,
}

impl Channel {
    pub fn new(id: u16, publisher: Option<Publisher>, consumer: Option<Consumer>) -> Self {
        let partial = Partial::default();
        Self { id, publisher, consumer, partial, is_assembling: false, is_flow_stopped: false }
    }

    /// Whether it has sent or received as many messages as it was to.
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

    /// Takes its own whole frames from the front of `rest`. Gives whether it stopped early because
    /// its consumer is slowed.
    pub fn receive(
        &mut self,
        rest: &mut &[u8],
        frame_max: usize,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) -> Result<bool> {
        let mut cursor = self.consumer.as_mut().map(|c| c.begin(context.now)).unwrap_or_default();
        let result = self.receive_frames(rest, frame_max, &mut cursor, out, context);
        self.consumer.iter_mut().for_each(|consumer| consumer.finish(cursor, context));
        result
    }

    fn receive_frames(
        &mut self,
        rest: &mut &[u8],
        frame_max: usize,
        cursor: &mut Cursor,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) -> Result<bool> {
        loop {
            if let Some(consumer) = &mut self.consumer {
                if !self.is_assembling {
                    *rest = stream::take(rest, self.id, consumer, cursor, out, context)?;
                }
                if cursor.is_full() && !consumer.is_done() {
                    return Ok(!rest.is_empty());
                }
            }
            let frame = Frame::parse(rest, frame_max)?.filter(|frame| frame.channel == self.id);
            let Some(frame) = frame else { return Ok(false) };
            *rest = &rest[frame.wire_bytes()..];
            match frame.kind {
                frame::METHOD => self.on_method(Method::decode(frame.payload)?, out, context)?,
                _ => self.on_content(frame, cursor, out, context)?,
            }
        }
    }

    fn on_method(
        &mut self,
        method: Method,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) -> Result<()> {
        match (method, &mut self.publisher) {
            (Method::BasicDeliver(m), _) => self.assemble(Some(m.delivery_tag), false)?,
            (Method::BasicGetOk(m), _) => self.assemble(Some(m.delivery_tag), false)?,
            (Method::BasicPublish(_), _) if context.plan.is_relayed => {
                self.assemble(None, false)?
            }
            (Method::BasicReturn(_), Some(publisher)) => {
                context.tally.returned += 1;
                publisher.write_off(1, context);
                self.assemble(None, true)?;
            }
            (Method::BasicAck(m), Some(publisher)) => {
                publisher.on_confirm(m.delivery_tag, m.multiple, true, context)?;
            }
            (Method::BasicNack(m), Some(publisher)) => {
                publisher.on_confirm(m.delivery_tag, m.multiple, false, context)?;
            }
            (Method::TxCommitOk(_), Some(publisher)) => publisher.on_commit(context)?,
            (Method::TxCommitOk(_), None) if context.plan.workload.ctxsize.is_some() => {}
            (Method::BasicGetEmpty(_), _) => {
                self.consumer.iter_mut().for_each(|consumer| consumer.on_answer(context.now));
            }
            (Method::ChannelFlow(flow), _) => {
                self.is_flow_stopped = !flow.active;
                ChannelFlowOk { active: flow.active }.encode(self.id, out);
            }
            (other, _) => return Err(unexpected(other)),
        }
        Ok(())
    }

    fn assemble(&mut self, tag: Option<u64>, is_returned: bool) -> Result<()> {
        ensure!(!self.is_assembling, "the broker began a message inside another");
        let partial = &mut self.partial;
        (partial.tag, partial.is_returned, partial.body_bytes) = (tag, is_returned, None);
        partial.body.clear();
        self.is_assembling = true;
        Ok(())
    }

    fn on_content(
        &mut self,
        frame: Frame,
        cursor: &mut Cursor,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) -> Result<()> {
        let partial = &mut self.partial;
        let (body, body_bytes) = match (self.is_assembling, frame.kind, partial.body_bytes) {
            (true, frame::HEADER, None) => {
                let header = ContentHeader::decode(frame.payload)?;
                header.properties.clone_into(&mut partial.properties);
                (&[][..], *partial.body_bytes.insert(header.body_bytes))
            }
            (true, frame::BODY, Some(all)) if partial.body.is_empty() && fills(frame, all) => {
                (frame.payload, all)
            }
            (true, frame::BODY, Some(all)) => {
                partial.body.extend_from_slice(frame.payload);
                (&partial.body[..], all)
            }
            (_, kind, _) => bail!("the broker sent a frame of type {kind} out of turn"),
        };
        ensure!(body.len() as u64 <= body_bytes, "a body is longer than its header says");
        self.is_assembling = (body.len() as u64) < body_bytes;
        if self.is_assembling || partial.is_returned {
            return Ok(());
        }
        let consumer = self.consumer.as_mut().context("the broker delivered to a publisher")?;
        if cursor.is_full() {
            return Ok(());
        }
        let delivery = Delivery { tag: partial.tag, properties: &partial.properties, body };
        consumer.accept(cursor, delivery, out, context)
    }
}

fn fills(body: Frame, body_bytes: u64) -> bool {
    body.payload.len() as u64 == body_bytes
}
