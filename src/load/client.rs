//! One open connection while the run lasts, as a state machine: bytes in, bytes out.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context as _, Result, bail, ensure};

use super::board::{Board, Phase};
use super::clock::{NEVER, Nanos, nanos};
use super::consumer::{Consumer, Cursor, Delivery};
use super::plan::Plan;
use super::publisher::Publisher;
use super::session::{GOODBYE, Tuning, unexpected};
use super::stream;
use super::tally::Tally;
use crate::amqp::frame::{self, ContentHeader, Frame};
use crate::amqp::method::ChannelFlowOk;
use crate::amqp::{Encode, Method};

pub const CHANNEL: u16 = 1;
pub const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

/// What a driver lends to the client whose turn it is.
pub struct Context<'a> {
    pub plan: &'a Plan,
    pub board: &'a Board,
    pub driver: usize,
    pub now: Nanos,
    pub phase: Phase,
    pub tally: Tally,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// We have sent `connection.close`. Its answer proves that the broker read all before it.
    Closing,
    Closed,
}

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

pub struct Client {
    pub name: String,
    pub publisher: Option<Publisher>,
    pub consumer: Option<Consumer>,
    state: State,
    tuning: Tuning,
    /// Frames other than the publisher's. They go out between its batches.
    out: Vec<u8>,
    partial: Partial,
    is_assembling: bool,
    is_blocked: bool,
    is_flow_stopped: bool,
    /// Whether a slowed consumer has left input unread.
    is_behind: bool,
    last_read: Nanos,
    last_write: Nanos,
}

impl Client {
    pub fn new(
        name: String,
        tuning: Tuning,
        publisher: Option<Publisher>,
        consumer: Option<Consumer>,
    ) -> Self {
        Self {
            name,
            publisher,
            consumer,
            state: State::Open,
            tuning,
            out: Vec::new(),
            partial: Partial::default(),
            is_assembling: false,
            is_blocked: false,
            is_flow_stopped: false,
            is_behind: false,
            last_read: 0,
            last_write: 0,
        }
    }

    pub fn start(&mut self, plan: &Plan, now: Nanos) {
        (self.last_read, self.last_write) = (now, now);
        self.publisher.iter_mut().for_each(|publisher| publisher.start(plan, now));
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Whether it has sent or received as many messages as it was to.
    pub fn is_done(&self) -> bool {
        match &self.publisher {
            Some(publisher) => publisher.is_done(),
            None => self.consumer.as_ref().is_some_and(Consumer::is_done),
        }
    }

    /// Whether it should be given its unread input again, rather than more.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Takes whole frames from the front of `input`, and gives how many bytes those were.
    pub fn receive(&mut self, input: &[u8], context: &mut Context) -> Result<usize> {
        self.last_read = context.now;
        let mut cursor = self.consumer.as_mut().map(|c| c.begin(context.now)).unwrap_or_default();
        let mut rest = input;
        let result = self.receive_frames(&mut rest, &mut cursor, context);
        self.consumer.iter_mut().for_each(|consumer| consumer.finish(cursor, context));
        result.map(|()| input.len() - rest.len())
    }

    fn receive_frames(
        &mut self,
        rest: &mut &[u8],
        cursor: &mut Cursor,
        context: &mut Context,
    ) -> Result<()> {
        loop {
            let consumer = self.consumer.as_mut().filter(|_| self.state == State::Open);
            self.is_behind = false;
            if let Some(consumer) = consumer {
                if !self.is_assembling {
                    *rest = stream::take(rest, consumer, cursor, &mut self.out, context)?;
                }
                if cursor.is_full() && !consumer.is_done() {
                    self.is_behind = !rest.is_empty();
                    return Ok(());
                }
            }
            let Some(frame) = Frame::parse(rest, self.tuning.frame_max)? else { return Ok(()) };
            *rest = &rest[frame.wire_bytes()..];
            match frame.kind {
                frame::HEARTBEAT => {}
                frame::METHOD => self.on_method(Method::decode(frame.payload)?, context)?,
                _ => self.on_content(frame, cursor, context)?,
            }
        }
    }

    fn on_method(&mut self, method: Method, context: &mut Context) -> Result<()> {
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
            (Method::BasicGetEmpty(_), _) => {
                self.consumer.iter_mut().for_each(|consumer| consumer.on_answer(context.now));
            }
            (Method::ConnectionBlocked(_), _) => self.set_blocked(true, context),
            (Method::ConnectionUnblocked(_), _) => self.set_blocked(false, context),
            (Method::ChannelFlow(flow), _) => {
                self.is_flow_stopped = !flow.active;
                ChannelFlowOk { active: flow.active }.encode(CHANNEL, &mut self.out);
            }
            (Method::ConnectionCloseOk(_), _) if self.state == State::Closing => {
                self.state = State::Closed;
            }
            (other, _) => return Err(unexpected(other)),
        }
        Ok(())
    }

    fn set_blocked(&mut self, is_blocked: bool, context: &mut Context) {
        match (std::mem::replace(&mut self.is_blocked, is_blocked), is_blocked) {
            (false, true) => {
                context.tally.blocks += 1;
                context.board.blocked.fetch_add(1, SeqCst);
            }
            (true, false) => drop(context.board.blocked.fetch_sub(1, SeqCst)),
            _ => {}
        }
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
        if self.is_assembling || partial.is_returned || self.state != State::Open {
            return Ok(());
        }
        let consumer = self.consumer.as_mut().context("the broker delivered to a publisher")?;
        if cursor.is_full() {
            return Ok(());
        }
        let delivery = Delivery { tag: partial.tag, properties: &partial.properties, body };
        consumer.accept(cursor, delivery, &mut self.out, context)
    }

    /// Prepares output, and gives the time at which to be called again.
    pub fn advance(&mut self, context: &mut Context) -> Nanos {
        if self.state != State::Open {
            return NEVER;
        }
        if context.phase >= Phase::Closing {
            self.consumer.iter_mut().for_each(|consumer| consumer.settle_all(&mut self.out));
            self.is_behind = false;
            self.state = if context.plan.is_relayed { State::Closed } else { State::Closing };
            GOODBYE.encode(0, &mut self.out);
            return NEVER;
        }
        let may_publish =
            context.phase == Phase::Running && !self.is_blocked && !self.is_flow_stopped;
        match (&mut self.publisher, &mut self.consumer) {
            (Some(_), _) if !may_publish => NEVER,
            (Some(_), _) if !self.out.is_empty() => context.now,
            (Some(publisher), _) => publisher.advance(context),
            (None, Some(consumer)) if self.is_behind => consumer.free_at(),
            (None, Some(consumer)) => consumer.advance(context.now, &mut self.out),
            (None, None) => NEVER,
        }
    }

    /// Sends a heartbeat if one is due, and fails if the broker's have stopped.
    pub fn keep_alive(&mut self, now: Nanos) -> Result<()> {
        let timeout = nanos(self.tuning.heartbeat_seconds.into());
        if timeout == 0 || self.state != State::Open {
            return Ok(());
        }
        if now - self.last_write >= timeout / 2 && self.output().is_empty() {
            self.out.extend_from_slice(&frame::HEARTBEAT_FRAME);
        }
        let is_alive = self.is_behind || now - self.last_read <= 2 * timeout;
        ensure!(is_alive, "the broker missed its heartbeats for {} s", 2 * timeout / nanos(1.0));
        Ok(())
    }

    pub fn output(&self) -> &[u8] {
        let batch = self.publisher.as_ref().map(Publisher::output);
        batch.filter(|batch| !batch.is_empty()).unwrap_or(&self.out)
    }

    pub fn wrote(&mut self, bytes: usize, now: Nanos) {
        self.last_write = now;
        match self.publisher.as_mut().filter(|publisher| !publisher.output().is_empty()) {
            Some(publisher) => publisher.wrote(bytes),
            None => drop(self.out.drain(..bytes)),
        }
    }
}

fn fills(body: Frame, body_bytes: u64) -> bool {
    body.payload.len() as u64 == body_bytes
}
