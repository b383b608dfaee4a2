//! A client's connection: the handshake, and sorting frames by channel.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use leveret::message::frame::{self, ContentHeader, Frame};
use leveret::message::{LongStr, TableBuf, Value};
use leveret::protocol::amqp091::codec::PROTOCOL_HEADER;
use leveret::protocol::amqp091::codec::method::*;

use crate::boot;
use crate::history::id_of;
use crate::sim::{Event, Sim, trace};
use crate::socket::Socket;

/// Why a channel is of no more use.
#[derive(Debug)]
pub enum ClientError {
    /// The connection has ended, for a reason that the run has caused.
    ConnectionLost,
    ChannelClosed(u16, String),
}

/// A method, with its content if it has any.
#[derive(Default)]
pub struct Incoming {
    payload: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
    missing_bytes: usize,
}

impl Incoming {
    pub fn method(&self) -> Method<'_> {
        Method::decode(&self.payload).expect("the broker sends sound methods")
    }

    /// The id of the message that this carries, whose body must be as it was published.
    pub fn message_id(&self, sim: &Sim) -> usize {
        let id = id_of(&self.body);
        let published = sim.history.borrow().messages.get(id).map(|it| it.body(id));
        assert!(published.as_ref() == Some(&self.body), "the body of message {id} has changed");
        id
    }
}

#[derive(Default)]
struct Inbox {
    whole: VecDeque<Incoming>,
    partial: Option<Incoming>,
}

impl Inbox {
    fn add(&mut self, frame: Frame) {
        use Method::{BasicDeliver, BasicGetOk, BasicReturn};
        let (incoming, is_whole) = match (frame.kind, self.partial.take()) {
            (frame::METHOD, None) => {
                let it = Incoming { payload: frame.payload.into(), ..Incoming::default() };
                let has_content =
                    matches!(it.method(), BasicDeliver(_) | BasicGetOk(_) | BasicReturn(_));
                (it, !has_content)
            }
            (frame::HEADER, Some(mut it)) if it.properties.is_empty() => {
                let header = ContentHeader::decode(frame.payload).expect("a sound header");
                (it.properties, it.missing_bytes) =
                    (header.properties.into(), header.body_bytes as usize);
                (it, header.body_bytes == 0)
            }
            (frame::BODY, Some(mut it)) if frame.payload.len() <= it.missing_bytes => {
                it.body.extend_from_slice(frame.payload);
                it.missing_bytes -= frame.payload.len();
                let is_whole = it.missing_bytes == 0;
                (it, is_whole)
            }
            _ => panic!("a frame is out of place: {frame:?}"),
        };
        if is_whole { self.whole.push_back(incoming) } else { self.partial = Some(incoming) }
    }
}

/// What a client asks for in its handshake.
#[derive(Clone, Copy)]
pub struct ConnectOptions<'a> {
    pub vhost: &'a str,
    pub has_heartbeats: bool,
}

impl Default for ConnectOptions<'_> {
    fn default() -> Self {
        Self { vhost: "/", has_heartbeats: false }
    }
}

pub struct Connection {
    pub sim: Rc<Sim>,
    pub frame_max: usize,
    id: u64,
    pub socket: Rc<Socket>,
    pub heartbeats_heard: Cell<u64>,
    is_blocked: Cell<bool>,
    unparsed: RefCell<Vec<u8>>,
    /// By the numbers that are in use.
    inboxes: RefCell<BTreeMap<u16, Inbox>>,
}

impl Connection {
    pub async fn to_any_shard(sim: &Rc<Sim>) -> Result<Rc<Self>, ClientError> {
        Self::with_options(sim, ConnectOptions::default()).await
    }

    pub async fn to_shard(sim: &Rc<Sim>, shard: usize) -> Result<Rc<Self>, ClientError> {
        Self::open(sim, shard, ConnectOptions::default()).await
    }

    pub async fn with_options(
        sim: &Rc<Sim>,
        options: ConnectOptions<'_>,
    ) -> Result<Rc<Self>, ClientError> {
        Self::open(sim, sim.index(0..sim.shards.get()), options).await
    }

    /// A connection that other clients may be using too.
    pub async fn shared(sim: &Rc<Sim>) -> Result<Rc<Self>, ClientError> {
        let last = sim.connections.borrow().last().and_then(|connection| connection.upgrade());
        if let Some(connection) = last.filter(|connection| !connection.is_over() && sim.percent(40))
        {
            return Ok(connection);
        }
        let options =
            ConnectOptions { has_heartbeats: sim.percent(40), ..ConnectOptions::default() };
        let connection = Self::with_options(sim, options).await?;
        connection.socket.is_well_behaved.set(true);
        sim.connections.borrow_mut().push(Rc::downgrade(&connection));
        Ok(connection)
    }

    async fn open(
        sim: &Rc<Sim>,
        shard: usize,
        options: ConnectOptions<'_>,
    ) -> Result<Rc<Self>, ClientError> {
        let connection = Rc::new(Self {
            sim: sim.clone(),
            frame_max: sim.pick(&[4096, 131_072]),
            id: sim.serial(),
            socket: Socket::connect(sim, shard),
            heartbeats_heard: 0.into(),
            is_blocked: false.into(),
            unparsed: RefCell::default(),
            inboxes: BTreeMap::from([(0, Inbox::default())]).into(),
        });
        trace!(sim, "connection {} goes to shard {shard}", connection.id);
        connection.send_bytes(PROTOCOL_HEADER);
        connection.next(0, None).await?;
        let capabilities = TableBuf::default()
            .with("consumer_cancel_notify", Value::Bool(true))
            .with("connection.blocked", Value::Bool(true));
        let properties =
            TableBuf::default().with("capabilities", Value::Table(capabilities.as_table()));
        let start = ConnectionStartOk {
            client_properties: properties.as_table(),
            mechanism: b"PLAIN",
            response: LongStr(boot::LOGIN),
            locale: b"en_US",
        };
        connection.send(0, &start);
        connection.next(0, None).await?;
        connection.send(
            0,
            &ConnectionTuneOk {
                channel_max: 0,
                frame_max: connection.frame_max as u32,
                heartbeat: options.has_heartbeats.into(),
            },
        );
        connection.send(0, &ConnectionOpen { vhost: options.vhost.as_bytes() });
        connection.socket.sends_heartbeats.set(options.has_heartbeats);
        connection.socket.clone().keep_sending_heartbeats(sim);
        connection.next(0, None).await?;
        Ok(connection)
    }

    /// The lowest free channel number, so that numbers are used again at once.
    pub fn claim_number(&self) -> u16 {
        let mut inboxes = self.inboxes.borrow_mut();
        let number = (1..).find(|it| !inboxes.contains_key(it)).expect("some number is free");
        inboxes.insert(number, Inbox::default());
        number
    }

    pub fn free_number(&self, number: u16) {
        let late =
            self.inboxes.borrow_mut().remove(&number).and_then(|mut it| it.whole.pop_front());
        assert_eq!(late.as_ref().map(Incoming::method), None, "it came after its channel's end");
    }

    pub fn send(&self, number: u16, method: &(impl Encode + std::fmt::Debug)) {
        trace!(self.sim, "connection {}/{number} > {method:?}", self.id);
        let mut bytes = Vec::new();
        method.encode(number, &mut bytes);
        self.send_bytes(&bytes);
    }

    pub fn send_bytes(&self, bytes: &[u8]) {
        self.socket.send(&self.sim, bytes);
    }

    /// A channel's next method, or `None` if there is none by `deadline`.
    pub async fn next(
        &self,
        number: u16,
        deadline: Option<u64>,
    ) -> Result<Option<Incoming>, ClientError> {
        let mut alarm = deadline;
        poll_fn(|_| {
            self.read();
            let next =
                self.inboxes.borrow_mut().get_mut(&number).and_then(|it| it.whole.pop_front());
            if next.is_none() && self.is_over() {
                return Poll::Ready(Err(ClientError::ConnectionLost));
            }
            if next.is_some() || deadline.is_some_and(|at| at <= self.sim.now()) {
                return Poll::Ready(Ok(next));
            }
            if let Some(at) = alarm.take() {
                self.sim.schedule(at, Event::Task(self.sim.task.get()));
            }
            Poll::Pending
        })
        .await
    }

    fn is_over(&self) -> bool {
        self.socket.client_has_left.get() || self.socket.broker_has_left.get()
    }

    fn read(&self) {
        let (sim, mut unparsed, mut at) = (&self.sim, self.unparsed.borrow_mut(), 0);
        self.socket.receive(sim, &mut unparsed);
        while let Some(frame) =
            Frame::parse(&unparsed[at..], self.frame_max).expect("a sound frame")
        {
            at += frame.wire_bytes();
            let method = (frame.kind == frame::METHOD).then(|| Method::decode(frame.payload));
            if let Some(Ok(method)) = method {
                trace!(sim, "connection {}/{} < {method:?}", self.id, frame.channel);
                if self.handle_unsolicited(method) {
                    continue;
                }
            } else if frame.kind == frame::HEARTBEAT {
                self.heartbeats_heard.update(|it| it + 1);
                continue;
            }
            let mut inboxes = self.inboxes.borrow_mut();
            let inbox = inboxes.get_mut(&frame.channel);
            inbox.unwrap_or_else(|| panic!("a closed channel got {method:?}")).add(frame);
        }
        if at > 0 {
            let digest = &mut sim.history.borrow_mut().digest;
            let mut sum = crc32fast::Hasher::new_with_initial(*digest ^ sim.now() as u32);
            sum.update(&unparsed[..at]);
            *digest = sum.finalize();
            unparsed.drain(..at);
        }
    }

    /// Handles what the broker says unasked about the connection. Returns whether the method was
    /// such.
    fn handle_unsolicited(&self, method: Method) -> bool {
        let disk_has_failed = || self.sim.history.borrow().disk_has_failed;
        match method {
            Method::ConnectionClose(close) => {
                let is_expected = close.reply_code == 320
                    || close.reply_code == 506 && (disk_has_failed() || self.socket.has_stalled());
                assert!(is_expected, "{}", String::from_utf8_lossy(close.reply_text));
                self.send(0, &ConnectionCloseOk {});
                self.socket.disconnect(&self.sim, false);
            }
            Method::ConnectionBlocked(blocked) => {
                let reason = String::from_utf8_lossy(blocked.reason);
                let history = self.sim.history.borrow();
                let has_cause = match &*reason {
                    "low on disk" => history.disk_has_failed,
                    "low on memory" => history.has_index_filled_memory,
                    _ => reason.contains("max-stored-bytes") && history.has_had_quota,
                };
                assert!(has_cause, "blocked for no cause: {reason}");
                assert!(!self.is_blocked.replace(true), "it was blocked already");
            }
            Method::ConnectionUnblocked(_) => assert!(self.is_blocked.take(), "it was not blocked"),
            _ => return false,
        }
        true
    }

    pub async fn close(&self) -> Result<(), ClientError> {
        self.send(0, &ConnectionClose { reply_code: 200, ..Default::default() });
        self.next(0, None).await.map(drop)
    }

    pub fn reset(&self) {
        trace!(self.sim, "connection {} is reset", self.id);
        self.socket.disconnect(&self.sim, true);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.socket.disconnect(&self.sim, false);
        }
    }
}
