//! One client: bytes in, letters and bytes out.

mod access;
mod arrival;
mod backlog;
mod balances;
mod channel;
mod chore;
mod closing;
mod confirms;
mod consume;
mod context;
mod declare;
mod flow;
mod footprint;
mod handshake;
mod heartbeat;
mod input;
mod log;
mod login;
mod methods;
mod moving;
mod output;
mod prefetch;
mod properties;
mod publish;
mod reply_to;
mod report;
mod seat;
mod settle;
mod staging;
mod stragglers;
mod timeout;
mod transaction;
mod transfer;
mod unacked;
mod unwritten;
mod waiting;
mod writer;

pub use self::backlog::Socket;
use self::channel::Channel;
pub use self::context::{Context, Entropy};
use self::flow::Flow;
pub use self::flow::{Gauges, Pause};
use self::footprint::Footprint;
pub use self::handshake::RABBITMQ_LEVEL;
use self::handshake::Session;
use self::heartbeat::{Heartbeat, Pulse};
use self::moving::Moving;
use self::output::Output;
pub use self::properties::routing_keys;
pub use self::reply_to::send_replies;
use self::seat::Seating;
use self::stragglers::Stragglers;
pub use self::writer::Scratch;
use crate::amqp::method::*;
use crate::amqp::{Exception, MethodId};
use crate::config::{HANDSHAKE_TIMEOUT_MS, INSIDE_FRAME_BYTES, TICK_MS};
use crate::ids::{ChannelAddr, ConnectionAddr, ConsumerId, IdMap, Name};
use crate::letter::{ReplyAddr, ToChannel};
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
    /// The client has been sent the last word, and is the one to close the socket. If the broker did, a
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
    footprint: Footprint,
    /// Consumers whose windows are refilled once the output is written.
    refills: Vec<(u16, ConsumerId)>,
    /// Whether the catalog may have exclusive queues of this connection.
    may_own_queues: bool,
    moving: Moving,
}

pub struct Connection {
    link: Link,
    state: State,
    /// How long it has been in a state that has a time limit.
    state_ms: u64,
    channels: IdMap<u16, Box<Channel>>,
    channel_generation: u32,
    stragglers: Stragglers,
    heartbeat: Heartbeat,
    seating: Seating,
    /// Read, but not yet acted on.
    unparsed: Input,
    /// How much of that counts as staged.
    staged_input_bytes: usize,
}

impl Connection {
    pub fn new(addr: ConnectionAddr, peer: Peer) -> Self {
        let link = Link {
            addr,
            peer,
            session: Session::default(),
            output: Output::default(),
            flow: Flow::default(),
            footprint: Footprint::default(),
            refills: Vec::new(),
            may_own_queues: false,
            moving: Moving::Undecided,
        };
        Self {
            link,
            state: State::AwaitingHeader,
            state_ms: 0,
            channels: IdMap::default(),
            channel_generation: 0,
            stragglers: Stragglers::default(),
            heartbeat: Heartbeat::default(),
            seating: Seating::default(),
            unparsed: Input::default(),
            staged_input_bytes: 0,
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

    /// After a flush, whether what it paused for has come: the turn's end, or the client's reading.
    pub fn can_go_on(&self) -> bool {
        match self.pause() {
            Some(Pause::Output) => self.link.output.is_empty(),
            pause => pause == Some(Pause::Turn),
        }
    }

    /// Whether its socket is to be closed.
    pub fn is_done(&self) -> bool {
        self.state == State::Dead || self.state == State::Finished && self.link.output.is_empty()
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
    pub fn reply(&mut self, to: ReplyAddr, run: Run, cx: &mut Context) -> bool {
        let channel = self.channels.get_mut(&to.channel.number);
        channel.is_some_and(|channel| channel.take_reply(to, run, &mut self.link, cx))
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
            self.stragglers.expect(number);
        }
    }

    fn enter(&mut self, state: State) {
        (self.state, self.state_ms) = (state, 0);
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
            return is_overdue || self.tick_login(cx);
        }
        self.stragglers.tick();
        self.stay_if_blocked(cx);
        let is_held_up = self.pause().is_some_and(|pause| pause != Pause::Output);
        match self.heartbeat.tick(is_held_up) {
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
        self.close_if_distrusted(cx);
        self.state != State::Open
            || self.link.output.has_news()
            || !self.link.refills.is_empty()
            || self.pause().is_some()
    }

    /// Writes what it can.
    pub fn flush(&mut self, socket: &mut impl Socket, scratch: &mut Scratch, cx: &mut Context) {
        self.stage_unparsed(cx);
        let mut confirms = self.channels.values().filter_map(|channel| channel.confirms.as_ref());
        self.link.notify_blocked(|| confirms.any(|it| it.has_flights()), cx);
        self.update_seat(cx);
        while let Some(number) = self.link.output.unconfirmed.pop() {
            if let Some(channel) = self.channels.get_mut(&number) {
                channel.send_confirms(&mut self.link);
            }
        }
        if self.link.output.has_news() {
            self.heartbeat.note_sent();
        }
        let Link { addr, session, output, flow, .. } = &mut self.link;
        // Its heartbeats lie behind the request that waits, so its reading must stand for them.
        if output.write_backlog(socket) && flow.pause == Some(Pause::Output) {
            self.heartbeat.note_received();
        }
        output.flush(*addr, session.frame_max, socket, scratch, &mut cx.post);
        if self.state == State::Dead {
            output.give_back(*addr, &mut cx.post);
        } else if output.has_caught_up() {
            self.link.refills.retain(|&(number, id)| {
                self.channels.get_mut(&number).is_some_and(|channel| !channel.refill(id, cx))
            });
        }
        self.link.flow.steps = 0;
        self.weigh(cx);
    }
}
