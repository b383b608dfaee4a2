//! One open connection while the run lasts, as a state machine: bytes in, bytes out.

use anyhow::{Context as _, Result, ensure};

use super::channel::{LoadChannel, Reading};
use super::consumer::Consumer;
use super::context::WorkerContext;
use super::publisher::Publisher;
use super::shared::Phase;
use crate::base::limits::LOAD_IO_BYTES;
use crate::load::clock::{NEVER, Nanos, nanos};
use crate::load::workload::plan::{RunPlan, SkipReason};
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::client::{CLOSE, Tuning, unexpected};
use crate::protocol::amqp091::codec::{Encode, Method};

#[derive(Clone, Copy, PartialEq)]
enum ConnectionState {
    Open,
    /// We have sent `connection.close`. Its answer proves that the broker read all before it.
    Closing,
    Closed,
    /// The socket is lost, and another may take its place.
    Disconnected,
}

/// When and why a connection was lost.
pub struct Loss {
    pub at: Nanos,
    pub cause: String,
}

pub struct LoadConnection {
    name: String,
    /// The channels, from number 1 on. All publish or all consume; an idle connection has none.
    channels: Vec<LoadChannel>,
    /// The channel that is the next to send, so that none is starved.
    next_channel: usize,
    state: ConnectionState,
    tuning: Tuning,
    /// All that is to be sent, except a lone publisher's burst, which is sent first and uncopied.
    out: Vec<u8>,
    is_blocked: bool,
    /// Whether input may be waiting: what came while connecting, or what a slowed consumer left.
    is_behind: bool,
    last_read: Nanos,
    last_write: Nanos,
    first_loss: Option<Loss>,
    reconnections: u64,
}

impl LoadConnection {
    pub fn new(name: String, tuning: Tuning, channels: Vec<LoadChannel>) -> Self {
        Self {
            name,
            channels,
            next_channel: 0,
            state: ConnectionState::Open,
            tuning,
            out: Vec::new(),
            is_blocked: false,
            is_behind: true,
            last_read: 0,
            last_write: 0,
            first_loss: None,
            reconnections: 0,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn start(&mut self, plan: &RunPlan, now: Nanos) {
        (self.last_read, self.last_write) = (now, now);
        let publishers = self.channels.iter_mut().filter_map(LoadChannel::publisher_mut);
        publishers.for_each(|publisher| publisher.start(plan, now));
    }

    pub fn publishers(&self) -> impl Iterator<Item = &Publisher> {
        self.channels.iter().filter_map(LoadChannel::publisher)
    }

    pub fn consumers(&self) -> impl Iterator<Item = &Consumer> {
        self.channels.iter().filter_map(LoadChannel::consumer)
    }

    pub fn first_loss(&self) -> Option<&Loss> {
        self.first_loss.as_ref()
    }

    pub fn reconnections(&self) -> u64 {
        self.reconnections
    }

    /// Why messages may rightly be missing, now that the connection has been lost.
    pub fn loss_skip_reason(&self, plan: &RunPlan) -> SkipReason {
        self.first_loss.as_ref().and(self.channels.first())?;
        if self.is_publishing() { plan.lost_with_publisher() } else { plan.lost_with_consumer() }
    }

    /// Forgets all that belonged to the lost socket.
    pub fn disconnect(&mut self, cause: String, context: &mut WorkerContext) {
        self.state = ConnectionState::Disconnected;
        self.first_loss.get_or_insert(Loss { at: context.now, cause });
        self.out.clear();
        self.set_blocked(false, context);
        self.channels.iter_mut().for_each(|channel| channel.disconnect(context));
    }

    /// Goes on with a new socket, on which the channels have been set up again.
    pub fn reconnect(&mut self, tuning: Tuning, context: &WorkerContext) -> Result<()> {
        assert!(self.state == ConnectionState::Disconnected);
        let is_fitting = tuning.frame_max >= self.tuning.frame_max;
        ensure!(is_fitting, "the next node has a smaller frame_max (see --framemax)");
        (self.state, self.tuning, self.is_behind) = (ConnectionState::Open, tuning, true);
        (self.last_read, self.last_write) = (context.now, context.now);
        self.reconnections += 1;
        if self.loss_skip_reason(context.plan).is_some() {
            let write_off = |publisher| context.shared.write_off(publisher, context.worker);
            match self.is_publishing() {
                true => self.publishers().map(Publisher::index).for_each(write_off),
                false => (0..context.plan.workload.producers).for_each(write_off),
            }
        }
        Ok(())
    }

    pub fn is_publishing(&self) -> bool {
        self.channels.first().is_some_and(|channel| channel.publisher().is_some())
    }

    pub fn is_closed(&self) -> bool {
        self.state == ConnectionState::Closed
    }

    /// How many of its publishers or consumers have reached their count.
    pub fn done(&self) -> usize {
        self.channels.iter().filter(|channel| channel.is_done()).count()
    }

    /// Whether the connection should be given its unread input again, rather than more.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Takes whole frames from the front of `input`, and returns how many bytes those were.
    pub fn receive(&mut self, input: &[u8], context: &mut WorkerContext) -> Result<usize> {
        (self.last_read, self.is_behind) = (context.now, false);
        let (mut rest, frame_max) = (input, self.tuning.frame_max);
        while let Some(frame) = Frame::parse(rest, frame_max)?.filter(|_| !self.is_behind) {
            let Some(index) = frame.channel.checked_sub(1) else {
                rest = &rest[frame.wire_bytes()..];
                self.on_connection_frame(frame, context)?;
                continue;
            };
            let channel = self.channels.get_mut(usize::from(index));
            let channel = channel.context("the broker sent a frame on a channel not in use")?;
            let reading = channel.receive(&mut rest, frame_max, &mut self.out, context)?;
            self.is_behind = reading == Reading::Paused;
        }
        Ok(input.len() - rest.len())
    }

    fn on_connection_frame(&mut self, frame: Frame, context: &mut WorkerContext) -> Result<()> {
        if frame.kind == frame::HEARTBEAT {
            return Ok(());
        }
        ensure!(frame.kind == frame::METHOD, "the broker sent content on channel 0");
        match Method::decode(frame.payload)? {
            Method::ConnectionBlocked(_) => self.set_blocked(true, context),
            Method::ConnectionUnblocked(_) => self.set_blocked(false, context),
            Method::ConnectionCloseOk(_) if self.state == ConnectionState::Closing => {
                self.state = ConnectionState::Closed;
            }
            other => return Err(unexpected(other)),
        }
        Ok(())
    }

    fn set_blocked(&mut self, is_blocked: bool, context: &mut WorkerContext) {
        match (std::mem::replace(&mut self.is_blocked, is_blocked), is_blocked) {
            (false, true) => {
                context.measurements.blocks += 1;
                context.shared.add_blocked();
            }
            (true, false) => context.shared.remove_blocked(),
            _ => {}
        }
    }

    /// Prepares output, and returns the time at which to be called again.
    pub fn advance(&mut self, context: &mut WorkerContext) -> Nanos {
        if self.state != ConnectionState::Open {
            return NEVER;
        }
        if context.phase >= Phase::Closing {
            self.channels.iter_mut().for_each(|channel| channel.stop_consuming(&mut self.out));
            self.is_behind = false;
            self.state = if context.plan.is_relayed {
                ConnectionState::Closed
            } else {
                ConnectionState::Closing
            };
            CLOSE.encode(0, &mut self.out);
            return NEVER;
        }
        if self.is_publishing() {
            return self.publish(context);
        }
        let consumers = self.channels.iter_mut().filter_map(LoadChannel::consumer_mut);
        let wake_at = match (self.is_behind, context.plan.workload.polling) {
            (true, _) => consumers.map(|consumer| consumer.free_at()).min(),
            (false, true) => consumers.map(|each| each.poll(context.now, &mut self.out)).min(),
            (false, false) => None,
        };
        wake_at.unwrap_or(NEVER)
    }

    fn publish(&mut self, context: &mut WorkerContext) -> Nanos {
        if !self.output().is_empty() {
            return context.now;
        }
        let (count, mut wake_at) = (self.channels.len(), NEVER);
        for _ in 0..count {
            if self.out.len() >= LOAD_IO_BYTES {
                return context.now;
            }
            let channel = &mut self.channels[self.next_channel];
            self.next_channel =
                if self.next_channel + 1 < count { self.next_channel + 1 } else { 0 };
            let is_paused = self.is_blocked || channel.is_flow_stopped();
            let Some(publisher) = channel.publisher_mut() else { continue };
            if !is_paused {
                wake_at = wake_at.min(publisher.advance(context));
            }
            // Copying the bursts of several channels costs less than a write for each.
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
        if timeout == 0 || self.state != ConnectionState::Open {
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
        let publisher = self.channels.first().and_then(LoadChannel::publisher);
        publisher.map(Publisher::output).filter(|burst| !burst.is_empty()).unwrap_or(&self.out)
    }

    pub fn wrote(&mut self, bytes: usize, now: Nanos) {
        self.last_write = now;
        let publisher = self.channels.first_mut().and_then(LoadChannel::publisher_mut);
        match publisher.filter(|publisher| !publisher.output().is_empty()) {
            Some(publisher) => publisher.wrote(bytes),
            None => drop(self.out.drain(..bytes)),
        }
    }
}
