//! One open connection while the run lasts, as a state machine: bytes in, bytes out.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context as _, Result, ensure};

use super::board::{Board, Phase};
use super::channel::Channel;
use super::clock::{NEVER, Nanos, nanos};
use super::plan::Plan;
use super::publisher::Publisher;
use super::tally::Tally;
use crate::base::limits::LOAD_IO_BYTES;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::client::{CLOSE, Tuning, unexpected};
use crate::protocol::amqp091::codec::{Encode, Method};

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

pub struct Client {
    pub name: String,
    /// Numbered from 1. They all publish or all consume, and an idle connection has none.
    channels: Vec<Channel>,
    /// The channel that is the next to send, so that none is starved.
    turn: usize,
    state: State,
    tuning: Tuning,
    /// Everything to send but a lone publisher's batch, which goes first, from where it lies.
    out: Vec<u8>,
    is_blocked: bool,
    /// Whether input may be waiting: what came while connecting, or what a slowed consumer left.
    is_behind: bool,
    last_read: Nanos,
    last_write: Nanos,
}

impl Client {
    pub fn new(name: String, tuning: Tuning, channels: Vec<Channel>) -> Self {
        Self {
            name,
            channels,
            turn: 0,
            state: State::Open,
            tuning,
            out: Vec::new(),
            is_blocked: false,
            is_behind: true,
            last_read: 0,
            last_write: 0,
        }
    }

    pub fn start(&mut self, plan: &Plan, now: Nanos) {
        (self.last_read, self.last_write) = (now, now);
        let publishers = self.channels.iter_mut().filter_map(|channel| channel.publisher.as_mut());
        publishers.for_each(|publisher| publisher.start(plan, now));
    }

    pub fn publishers(&self) -> impl Iterator<Item = &Publisher> {
        self.channels.iter().filter_map(|channel| channel.publisher.as_ref())
    }

    pub fn is_publishing(&self) -> bool {
        self.channels.first().is_some_and(|channel| channel.publisher.is_some())
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// How many of its publishers or consumers have reached their count.
    pub fn done(&self) -> usize {
        self.channels.iter().filter(|channel| channel.is_done()).count()
    }

    /// Whether it should be given its unread input again, rather than more.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Takes whole frames from the front of `input`, and gives how many bytes those were.
    pub fn receive(&mut self, input: &[u8], context: &mut Context) -> Result<usize> {
        (self.last_read, self.is_behind) = (context.now, false);
        let (mut rest, frame_max) = (input, self.tuning.frame_max);
        while let Some(frame) = Frame::parse(rest, frame_max)?.filter(|_| !self.is_behind) {
            let Some(index) = frame.channel.checked_sub(1) else {
                rest = &rest[frame.wire_bytes()..];
                self.on_own_frame(frame, context)?;
                continue;
            };
            let channel = self.channels.get_mut(usize::from(index));
            let channel = channel.context("the broker sent a frame on a channel not in use")?;
            self.is_behind = channel.receive(&mut rest, frame_max, &mut self.out, context)?;
        }
        Ok(input.len() - rest.len())
    }

    fn on_own_frame(&mut self, frame: Frame, context: &mut Context) -> Result<()> {
        if frame.kind == frame::HEARTBEAT {
            return Ok(());
        }
        ensure!(frame.kind == frame::METHOD, "the broker sent content on channel 0");
        match Method::decode(frame.payload)? {
            Method::ConnectionBlocked(_) => self.set_blocked(true, context),
            Method::ConnectionUnblocked(_) => self.set_blocked(false, context),
            Method::ConnectionCloseOk(_) if self.state == State::Closing => {
                self.state = State::Closed;
            }
            other => return Err(unexpected(other)),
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

    /// Prepares output, and gives the time at which to be called again.
    pub fn advance(&mut self, context: &mut Context) -> Nanos {
        if self.state != State::Open {
            return NEVER;
        }
        if context.phase >= Phase::Closing {
            self.channels.iter_mut().for_each(|channel| channel.stop_consuming(&mut self.out));
            self.is_behind = false;
            self.state = if context.plan.is_relayed { State::Closed } else { State::Closing };
            CLOSE.encode(0, &mut self.out);
            return NEVER;
        }
        if self.is_publishing() {
            return self.publish(context);
        }
        let consumers = self.channels.iter_mut().filter_map(|channel| channel.consumer.as_mut());
        let wake_at = match (self.is_behind, context.plan.workload.polling) {
            (true, _) => consumers.map(|consumer| consumer.free_at()).min(),
            (false, true) => consumers.map(|each| each.poll(context.now, &mut self.out)).min(),
            (false, false) => None,
        };
        wake_at.unwrap_or(NEVER)
    }

    fn publish(&mut self, context: &mut Context) -> Nanos {
        if !self.output().is_empty() {
            return context.now;
        }
        let (count, mut wake_at) = (self.channels.len(), NEVER);
        for _ in 0..count {
            if self.out.len() >= LOAD_IO_BYTES {
                return context.now;
            }
            let channel = &mut self.channels[self.turn];
            self.turn = if self.turn + 1 < count { self.turn + 1 } else { 0 };
            let Some(publisher) = &mut channel.publisher else { continue };
            if context.phase == Phase::Running && !self.is_blocked && !channel.is_flow_stopped {
                wake_at = wake_at.min(publisher.advance(context));
            }
            // Copying the batches of several channels costs less than a write for each.
            if count > 1 {
                self.out.extend_from_slice(publisher.output());
                publisher.wrote(publisher.output().len());
            }
            publisher.commit(context.phase, &mut self.out);
        }
        wake_at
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
        let publisher = self.channels.first().and_then(|channel| channel.publisher.as_ref());
        publisher.map(Publisher::output).filter(|batch| !batch.is_empty()).unwrap_or(&self.out)
    }

    pub fn wrote(&mut self, bytes: usize, now: Nanos) {
        self.last_write = now;
        let publisher = self.channels.first_mut().and_then(|channel| channel.publisher.as_mut());
        match publisher.filter(|publisher| !publisher.output().is_empty()) {
            Some(publisher) => publisher.wrote(bytes),
            None => drop(self.out.drain(..bytes)),
        }
    }
}
