//! One client: bytes in, letters and bytes out.

mod access;
mod channel;
mod confirms;
mod consume;
mod context;
mod declare;
mod flow;
mod handshake;
mod heartbeat;
mod log;
mod methods;
mod output;
mod prefetch;
mod publish;
mod reply_to;
mod report;
mod seat;
mod settle;
mod staging;
mod transaction;
mod unacked;
mod waiting;
mod writer;

use bytes::Buf;

use self::channel::Channel;
pub use self::context::{Context, Entropy};
use self::flow::Flow;
pub use self::flow::{Gauges, Pause};
pub use self::handshake::RABBITMQ_LEVEL;
use self::handshake::Session;
use self::heartbeat::{Heartbeat, Pulse};
use self::output::Output;
pub use self::publish::routing_keys;
use self::seat::{Seating, Wish};
pub use self::writer::{Scratch, Socket};
use crate::amqp::frame::{self, Frame};
use crate::amqp::method::*;
use crate::amqp::{Exception, Method, MethodId, PROTOCOL_HEADER, ReplyCode};
use crate::config::{HANDSHAKE_TIMEOUT_MS, INSIDE_FRAME_BYTES, TICK_MS, UNSENT_REPLIES_MAX_BYTES};
use crate::ids::{ChannelAddr, ConnectionAddr, ConsumerId, IdMap, Name};
use crate::letter::{ReplyAddr, ToCatalog, ToChannel};
use crate::message::Run;
pub use crate::peer::Peer;
use crate::sorter::Input;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    AwaitingHeader,
    AwaitingStartOk,
    AwaitingTuneOk,
    AwaitingOpen,
    Open,
    /// The client has asked to close. Queues and the catalog are letting go of what it had.
    Releasing,
    /// The client has its `close-ok`, and is the one to close the socket. If the broker did, a
    /// late frame would draw a reset, which can destroy the answer before it is read.
    Parting,
    /// The broker has asked to close, and awaits the answer.
    Closing,
    /// The socket closes once the output is written.
    Finished,
    /// The socket closes now.
    Dead,
}

/// An exception and the method that caused it.
struct Fault(Exception, MethodId);

impl<E: Into<Exception>> From<E> for Fault {
    fn from(exception: E) -> Self {
        Self(exception.into(), MethodId::default())
    }
}

/// What a connection shares with its channels.
struct Link {
    addr: ConnectionAddr,
    peer: Peer,
    session: Session,
    output: Output,
    flow: Flow,
    /// Consumers whose windows are refilled once the output is written.
    refills: Vec<(u16, ConsumerId)>,
    /// Whether the catalog may have exclusive queues of this connection.
    may_own_queues: bool,
}

pub struct Connection {
    link: Link,
    state: State,
    /// How long it has been in a state that has a time limit.
    state_ms: u64,
    channels: IdMap<u16, Box<Channel>>,
    channel_generation: u32,
    heartbeat: Heartbeat,
    seating: Seating,
    /// Read, but not yet acted on.
    unparsed: Input,
}

impl Connection {
    pub fn new(addr: ConnectionAddr, peer: Peer) -> Self {
        let link = Link {
            addr,
            peer,
            session: Session::default(),
            output: Output::default(),
            flow: Flow::default(),
            refills: Vec::new(),
            may_own_queues: false,
        };
        Self {
            link,
            state: State::AwaitingHeader,
            state_ms: 0,
            channels: IdMap::default(),
            channel_generation: 0,
            heartbeat: Heartbeat::default(),
            seating: Seating::default(),
            unparsed: Input::default(),
        }
    }

    /// Opens it without a handshake, with one channel, for a user of the management API.
    pub fn open_inside(&mut self, user: Name, vhost: Name) {
        let session = &mut self.link.session;
        (session.user, session.vhost, session.is_inside) = (user, vhost, true);
        session.frame_max = INSIDE_FRAME_BYTES;
        self.enter(State::Open);
        self.add_channel(1);
    }

    pub fn addr(&self) -> ConnectionAddr {
        self.link.addr
    }

    /// Why it has stopped parsing, other than for want of bytes.
    pub fn pause(&self) -> Option<Pause> {
        self.link.flow.pause
    }

    pub fn wants_input(&self) -> bool {
        self.pause().is_none() && !matches!(self.state, State::Finished | State::Dead)
    }

    /// Whether it paused for the client to read its replies, and the client has.
    pub fn can_answer_again(&self) -> bool {
        self.pause() == Some(Pause::Output) && self.link.output.is_empty()
    }

    /// Whether its socket is to be closed.
    pub fn is_done(&self) -> bool {
        self.state == State::Dead || self.state == State::Finished && self.link.output.is_empty()
    }

    /// What the next input must begin with.
    pub fn unparsed(&self) -> &[u8] {
        &self.unparsed.bytes
    }

    /// Acts on [`Connection::unparsed`] and the bytes that followed it, given as one.
    pub fn receive(&mut self, input: &Input, cx: &mut Context) {
        self.heartbeat.note_received();
        let used = self.parse(input, cx);
        // The rest is copied, so that an idle connection pins no read buffer.
        let bytes = bytes::Bytes::copy_from_slice(&input.bytes[used..]);
        self.unparsed = Input { pinned_bytes: bytes.len(), bytes };
    }

    /// Goes on parsing, if what it was waiting for has happened.
    pub fn resume(&mut self, cx: &mut Context) {
        if self.pause().is_some() {
            let mut input = std::mem::take(&mut self.unparsed);
            input.bytes.advance(self.parse(&input, cx));
            if !input.bytes.is_empty() {
                self.unparsed = input;
            }
        }
    }

    /// Returns how many bytes it has used.
    fn parse(&mut self, input: &Input, cx: &mut Context) -> usize {
        self.link.flow.pause = None;
        let mut at = 0;
        while self.link.flow.pause.is_none() && at < input.bytes.len() {
            let before = at;
            match self.step(input, &mut at, cx) {
                Ok(()) if at == before => break,
                Ok(()) => {}
                Err(fault) => {
                    self.fail(fault, cx);
                    // A frame that could not even be delimited leaves nothing after it readable.
                    if at == before {
                        self.enter(State::Finished);
                    }
                }
            }
        }
        if matches!(self.state, State::Finished | State::Dead) { input.bytes.len() } else { at }
    }

    /// Acts on the frame at `at`, and on those of the same channel that follow it.
    fn step(&mut self, input: &Input, at: &mut usize, cx: &mut Context) -> Result<(), Fault> {
        let rest = &input.bytes[*at..];
        match self.state {
            State::Finished | State::Dead => return Ok(()),
            State::Parting => {
                *at = input.bytes.len();
                return Ok(());
            }
            _ if self.seating.asked.is_some() => {
                self.link.flow.pause = Some(Pause::Answer);
                return Ok(());
            }
            State::AwaitingHeader => {
                if let Some(header) = rest.first_chunk() {
                    *at += PROTOCOL_HEADER.len();
                    self.greet(header);
                }
                return Ok(());
            }
            _ => {}
        }
        let Some(frame) = Frame::parse(rest, self.link.session.frame_max)? else { return Ok(()) };
        if self.state == State::Open {
            if self.link.output.unsent_reply_bytes() > UNSENT_REPLIES_MAX_BYTES {
                self.link.flow.pause = Some(Pause::Output);
                return Ok(());
            }
            if let Some(channel) = self.channels.get_mut(&frame.channel) {
                let outcome = channel.receive(input, at, &mut self.link, cx);
                self.reap(frame.channel);
                return outcome;
            }
            if frame.channel == 0
                && frame.kind == frame::METHOD
                && self.channels.values().any(|it| it.is_waiting())
            {
                self.link.flow.pause = Some(Pause::Answer);
                return Ok(());
            }
        }
        *at += frame.wire_bytes();
        self.handle_frame(frame, cx)
    }

    /// A frame that is for no open channel.
    fn handle_frame(&mut self, frame: Frame, cx: &mut Context) -> Result<(), Fault> {
        let is_ending = matches!(self.state, State::Releasing | State::Closing);
        match frame.kind {
            frame::METHOD if frame.channel == 0 || !is_ending => {}
            _ if is_ending => return Ok(()),
            frame::HEARTBEAT if frame.channel == 0 => return Ok(()),
            frame::HEADER | frame::BODY if frame.channel != 0 => return Err(expected_open().into()),
            _ => return Err(unexpected_frame(frame).into()),
        }
        let (id, _) = MethodId::split(frame.payload)?;
        let outcome = match (Method::decode(frame.payload)?, frame.channel, self.state) {
            (Method::ConnectionClose(_) | Method::ConnectionCloseOk(_), 0, State::Closing) => {
                if id == ConnectionClose::ID {
                    self.link.output.method(0, &ConnectionCloseOk {});
                }
                self.enter(State::Finished);
                Ok(())
            }
            _ if is_ending => Ok(()),
            (Method::ConnectionClose(close), 0, _) => {
                self.log_goodbye(&close);
                self.enter(State::Releasing);
                self.release(cx);
                self.finish_release();
                Ok(())
            }
            (method, 0, State::Open) => self.connection_method(method),
            (method, number, State::Open) => self.open_channel(method, number, cx),
            (method, number, _) => self.handshake(method, number, cx),
        };
        outcome.map_err(|exception| Fault(exception, id))
    }

    fn connection_method(&mut self, method: Method) -> Result<(), Exception> {
        match method {
            // A password is checked once, at login. RabbitMQ's own user store ignores this too.
            Method::ConnectionUpdateSecret(_) => {
                self.link.output.method(0, &ConnectionUpdateSecretOk {})
            }
            Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_) => {}
            other => {
                let reason =
                    format!("unexpected method {} in connection state running", other.name());
                return Err(ReplyCode::ChannelError.because(reason));
            }
        }
        Ok(())
    }

    fn open_channel(
        &mut self,
        method: Method,
        number: u16,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let limit = self.link.session.channel_max;
        match method {
            Method::ChannelOpen(_) if self.channels.len() >= limit.into() => {
                return Err(ReplyCode::NotAllowed.because(format_args!(
                    "number of channels opened ({limit}) has reached the negotiated channel_max ({limit})"
                )));
            }
            Method::ChannelOpen(_) => self.wish(Wish::Channel(number), cx),
            // The end of two closes that crossed.
            Method::ChannelCloseOk(_) => {}
            _ => return Err(expected_open()),
        }
        Ok(())
    }

    fn add_channel(&mut self, number: u16) {
        self.channel_generation = self.channel_generation.wrapping_add(1);
        let addr =
            ChannelAddr { connection: self.addr(), number, generation: self.channel_generation };
        self.channels.insert(number, Channel::new(addr).into());
        self.link.output.method(number, &ChannelOpenOk {});
    }

    /// Gives the letter back if its channel is gone.
    pub fn handle(
        &mut self,
        addr: ChannelAddr,
        letter: ToChannel,
        cx: &mut Context,
    ) -> Result<(), ToChannel> {
        let Some(channel) = self.channels.get_mut(&addr.number).filter(|it| it.addr == addr) else {
            return Err(letter);
        };
        if let Err(fault) = channel.handle(letter, &mut self.link, cx) {
            self.fail(fault, cx);
        }
        self.reap(addr.number);
        self.finish_release();
        Ok(())
    }

    /// Whether the direct reply found its requester, with room to take it.
    pub fn reply(&mut self, to: ReplyAddr, run: Run) -> bool {
        let channel = self.channels.get_mut(&to.channel.number);
        channel.is_some_and(|channel| channel.take_reply(to, run, &mut self.link))
    }

    /// Gives back some of its window for publishes.
    pub fn credit(&mut self, bytes: usize) {
        self.link.flow.publishing_bytes -= bytes;
    }

    /// The catalog has deleted its exclusive queues.
    pub fn disowned(&mut self) {
        self.link.may_own_queues = false;
        self.finish_release();
    }

    fn reap(&mut self, number: u16) {
        if self.channels.get(&number).is_some_and(|channel| channel.is_closed()) {
            self.channels.remove(&number);
        }
    }

    fn enter(&mut self, state: State) {
        (self.state, self.state_ms) = (state, 0);
    }

    /// Has queues and the catalog let go of all that it has.
    fn release(&mut self, cx: &mut Context) {
        self.leave_seat(cx);
        self.channels.values_mut().for_each(|channel| channel.end(&mut self.link, cx));
        self.channels.retain(|_, channel| !channel.is_closed());
        if self.link.may_own_queues {
            cx.post.catalog.push(ToCatalog::Disown(self.addr()));
        }
    }

    fn finish_release(&mut self) {
        if self.state == State::Releasing && self.channels.is_empty() && !self.link.may_own_queues {
            self.link.output.method(0, &ConnectionCloseOk {});
            self.enter(State::Parting);
        }
    }

    /// Lets go of everything without waiting for answers.
    fn abandon(&mut self, state: State, cx: &mut Context) {
        if self.state == State::Open {
            self.release(cx);
        }
        self.leave_seat(cx);
        self.channels.clear();
        self.link.flow.pause = self.link.flow.pause.map(|_| Pause::Answer);
        self.enter(state);
    }

    fn fail(&mut self, Fault(exception, cause): Fault, cx: &mut Context) {
        if matches!(
            self.state,
            State::AwaitingHeader
                | State::Releasing
                | State::Parting
                | State::Closing
                | State::Finished
                | State::Dead
        ) {
            return self.abandon(State::Finished, cx);
        }
        self.log_failure(&exception);
        self.channels.values_mut().for_each(|channel| channel.send_confirms(&mut self.link));
        let (text, reply_code) = (exception.reply_text(), exception.code as u16);
        let MethodId { class: class_id, method: method_id } = cause;
        let close =
            ConnectionClose { reply_code, reply_text: text.as_bytes(), class_id, method_id };
        self.link.output.method(0, &close);
        self.abandon(State::Closing, cx);
    }

    /// Closes it from the broker's side.
    pub fn close(&mut self, reason: Exception, cx: &mut Context) {
        if self.state != State::Releasing {
            self.fail(reason.into(), cx);
        }
    }

    /// The socket is gone, or is to be given up.
    pub fn hang_up(&mut self, cause: &str, cx: &mut Context) {
        self.log_loss(cause);
        self.abandon(State::Dead, cx);
    }

    /// Returns whether it has something to write, or has changed.
    pub fn tick(&mut self, cx: &mut Context) -> bool {
        // Time is counted in ticks, so that a broker that was frozen blames no client for it.
        self.state_ms += TICK_MS;
        if self.state != State::Open {
            let is_overdue = self.state != State::Releasing && self.state_ms > HANDSHAKE_TIMEOUT_MS;
            if is_overdue {
                self.hang_up("its handshake took too long", cx);
            }
            return is_overdue;
        }
        match self.heartbeat.tick(self.pause().is_some()) {
            Pulse::Fine => {}
            Pulse::Due => self.link.output.heartbeat(),
            Pulse::Missed => self.hang_up("missed heartbeats from the client", cx),
        }
        for channel in self.channels.values_mut() {
            channel.check_timeouts(&mut self.link, cx);
        }
        if let Err(exception) = self.link.flow.check_staging(&cx.gauges) {
            self.close(exception, cx);
        }
        self.state != State::Open
            || self.link.output.has_news()
            || !self.link.refills.is_empty()
            || self.pause().is_some()
    }

    /// Writes what it can.
    pub fn flush(&mut self, socket: &mut impl Socket, scratch: &mut Scratch, cx: &mut Context) {
        self.link.notify_blocked(cx);
        self.update_seat(cx);
        while let Some(number) = self.link.output.unconfirmed.pop() {
            if let Some(channel) = self.channels.get_mut(&number) {
                channel.send_confirms(&mut self.link);
            }
        }
        if self.link.output.has_news() {
            self.heartbeat.note_sent();
        }
        self.link.output.flush(self.link.session.frame_max, socket, scratch);
        if self.link.output.is_empty() {
            self.link.refills.retain(|&(number, id)| {
                self.channels.get_mut(&number).is_some_and(|channel| !channel.refill(id, cx))
            });
        }
    }
}

fn expected_open() -> Exception {
    ReplyCode::ChannelError.because("expected 'channel.open'")
}

fn unexpected_frame(frame: Frame) -> Exception {
    let code = match frame.kind {
        frame::METHOD | frame::HEADER | frame::BODY | frame::HEARTBEAT => {
            ReplyCode::UnexpectedFrame
        }
        _ => ReplyCode::FrameError,
    };
    code.because(format_args!("frame of type {} on channel {}", frame.kind, frame.channel))
}
