//! The `connection` target: up to four clients send anything to a whole broker.
//!
//! All that the broker writes must be well formed, and it must come to rest after each step. In
//! the end a bystander must be served, a client that asks to close must be let go, no credit may
//! be outstanding, and what was stored must pass `leveret check`.

use leveret::base::limits::{FRAME_MIN_BYTES, KIB, MIB};
use leveret::base::settings::Settings;
use leveret::message::{Properties, Table, frame};
use leveret::protocol::amqp091::codec::Encode;
use leveret::protocol::amqp091::codec::method::*;

use crate::broker::{Broker, SocketId};
use crate::disk::Disk;
use crate::script::payload;
use crate::{steps, storage};

/// What one input may publish in all. That is more than its queues may hold in memory.
const PUBLISHED_MAX_BYTES: usize = 512 * KIB;
const RESTARTS_MAX: usize = 3;
/// In a step's first byte: the broker gets one round before the next step, not all that it needs.
pub const NO_WAIT: u8 = 0x80;

/// What a step does, by the low half of its first byte. The next two bits say which client does
/// it. Its second byte is `n`. The lengths that a step leaves out are filled in, so that most
/// mutations get past the framing.
#[derive(Clone, Copy)]
pub enum Action {
    /// Sends the rest as it is.
    Raw,
    /// Sends a frame on channel `n`: its type, and its payload.
    Frame,
    /// Sends a method on channel `n`. The fields gathered so far replace an empty last table.
    Method,
    /// Gathers a field of type `n`: its name, `=`, and its value.
    Field,
    /// Sets the properties of the next messages.
    Properties,
    /// Publishes on channel `n`, with the gathered fields as headers: how many messages, the
    /// root of their size, and the method's payload.
    Publish,
    /// Moves the clock on by `2^n` milliseconds.
    Wait,
    /// Drops the connection. Unless `n` is 0, the next one begins before its handshake.
    HangUp,
    /// Cuts the client's next reads to the sizes that follow.
    Cut,
    /// Has the client read `n²` more bytes and then stall, or with 255 read on for ever.
    Stall,
    /// Fills the disk if `n` is odd, and otherwise makes room.
    FillDisk,
    /// Stops the broker if `n` is odd, and otherwise kills it. It returns with 1 to 3 shards.
    Restart,
    /// Answers on channel `n` the last message that asked this client for a reply.
    Reply,
}

const ACTIONS: [Action; 13] = {
    use Action::*;
    [
        Raw, Frame, Method, Field, Properties, Publish, Wait, HangUp, Cut, Stall, FillDisk,
        Restart, Reply,
    ]
};

/// How the broker ends before a restart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Stop,
    Kill,
}

struct Client {
    id: SocketId,
    /// Whether all that it has sent is whole frames.
    is_framed: bool,
}

pub struct Player {
    pub broker: Broker,
    shard_memory_bytes: usize,
    clients: [Option<Client>; 4],
    bystander: SocketId,
    fields: Vec<u8>,
    properties: Vec<u8>,
    published_bytes: usize,
    restarts: usize,
}

pub fn run(input: &[u8]) {
    let mut player = Player::new(512 * KIB);
    player.play(input);
    player.end();
}

pub fn settings(shards: u16, shard_memory_bytes: usize) -> Settings {
    let memory_limit_bytes = usize::from(shards) * shard_memory_bytes;
    Settings { shards, memory_limit_bytes, message_max_bytes: 60 * KIB, ..Settings::default() }
}

/// A client that consumes from a queue whose name no other knows.
fn bystander(broker: &mut Broker) -> SocketId {
    let id = broker.connect(FRAME_MIN_BYTES as u32);
    broker.call(id, 1, QueueDeclare { exclusive: true, ..Default::default() });
    broker.call(id, 1, BasicConsume { no_ack: true, ..Default::default() });
    broker.call(id, 1, ConfirmSelect::default());
    broker.settle();
    id
}

impl Player {
    pub fn new(shard_memory_bytes: usize) -> Self {
        let settings = settings(2, shard_memory_bytes);
        let mut broker = Broker::start(Disk::default(), &settings, Broker::EPOCH_MS).unwrap();
        Self {
            bystander: bystander(&mut broker),
            broker,
            shard_memory_bytes,
            clients: Default::default(),
            fields: Vec::new(),
            properties: vec![0, 0],
            published_bytes: 0,
            restarts: 0,
        }
    }

    pub fn play(&mut self, input: &[u8]) {
        for ([first, n], rest) in steps::split(input) {
            if let Some(&action) = ACTIONS.get(usize::from(first & 15)) {
                self.perform(action, usize::from(first >> 4 & 3), n, rest);
            }
            if first & NO_WAIT == 0 { self.broker.settle() } else { _ = self.broker.round() }
        }
    }

    /// A client connects when it first acts. The odd ones take only small frames.
    fn client(&mut self, index: usize) -> &mut Client {
        let frame_max = [128 * KIB, FRAME_MIN_BYTES][index % 2] as u32;
        self.clients[index]
            .get_or_insert_with(|| Client { id: self.broker.connect(frame_max), is_framed: true })
    }

    fn perform(&mut self, action: Action, index: usize, n: u8, rest: &[u8]) {
        let (id, channel, mut out) = (self.client(index).id, u16::from(n), Vec::new());
        match (action, rest) {
            (Action::Raw, _) => {
                self.client(index).is_framed = false;
                out.extend(rest);
            }
            (Action::Frame, [kind, payload @ ..]) => {
                frame::write(&mut out, *kind, channel, |out| out.extend(payload))
            }
            (Action::Method, _) => self.write_method(channel, rest, &mut out),
            (Action::Field, _) => self.gather(n, rest),
            (Action::Properties, _) => self.properties = rest.into(),
            (Action::Publish, [count, root, method @ ..]) => {
                let message = self.message(channel, method, usize::from(*root).pow(2));
                let room = (PUBLISHED_MAX_BYTES - self.published_bytes) / message.len();
                out = message.repeat(room.min((*count).into()));
                self.published_bytes += out.len();
            }
            (Action::Reply, _) => {
                let routing_key = &self.broker.socket(id).output.reply_to;
                let method = payload(BasicPublish { routing_key, ..Default::default() });
                out = self.message(channel, &method, rest.len());
            }
            (Action::Wait, _) => self.broker.wait(1 << (n % 40)),
            (Action::HangUp, _) => {
                self.broker.hang_up(id);
                self.clients[index] =
                    (n > 0).then(|| Client { id: self.broker.accept(), is_framed: false });
            }
            (Action::Cut, _) => {
                self.broker.socket(id).cuts = rest.iter().map(|&it| usize::from(it) + 1).collect()
            }
            (Action::Stall, _) => {
                self.broker.socket(id).room_bytes = (n < 255).then(|| usize::from(n).pow(2))
            }
            (Action::FillDisk, _) => self.broker.disk.is_full = n % 2 == 1,
            (Action::Restart, _) if self.restarts < RESTARTS_MAX => {
                let exit = if n % 2 == 1 { Exit::Stop } else { Exit::Kill };
                return self.restart(exit, u16::from(n / 2 % 3 + 1));
            }
            _ => {}
        }
        self.broker.socket(id).unread.extend(out);
    }

    fn gather(&mut self, kind: u8, field: &[u8]) {
        let mut parts = field.splitn(2, |&byte| byte == b'=');
        let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        self.fields.extend([&[name.len() as u8], name, &[kind]].concat());
        if b"SxAF".contains(&kind) {
            self.fields.extend((value.len() as u32).to_be_bytes());
        }
        self.fields.extend(value);
    }

    fn write_method(&mut self, channel: u16, payload: &[u8], out: &mut Vec<u8>) {
        let fields = std::mem::take(&mut self.fields);
        let length = (fields.len() as u32).to_be_bytes();
        frame::write(out, frame::METHOD, channel, |out| match payload.strip_suffix(&[0; 4]) {
            Some(before) => out.extend([before, &length, &fields].concat()),
            None => out.extend(payload),
        });
    }

    fn message(&mut self, channel: u16, method: &[u8], body_bytes: usize) -> Vec<u8> {
        let (fields, mut out) = (std::mem::take(&mut self.fields), Vec::new());
        frame::write(&mut out, frame::METHOD, channel, |out| out.extend(method));
        frame::write_header(&mut out, channel, body_bytes, |out| {
            match (Properties::decode(&self.properties), Table::parse(&fields)) {
                (Ok(properties), Ok(headers)) if !headers.is_empty() => {
                    Properties { headers: Some(headers), ..properties }.encode(out)
                }
                _ => out.extend(&self.properties),
            }
        });
        let frame_max = if body_bytes.is_multiple_of(2) { FRAME_MIN_BYTES } else { MIB };
        frame::write_body(&mut out, channel, &vec![b'.'; body_bytes], frame_max);
        out
    }

    fn restart(&mut self, exit: Exit, shards: u16) {
        self.broker.disk.is_full = false;
        if exit == Exit::Stop {
            self.broker.stop();
        }
        let disk = std::mem::take(&mut self.broker.disk);
        let settings = settings(shards, self.shard_memory_bytes);
        self.broker = Broker::start(disk, &settings, self.broker.now_ms).expect("it recovers");
        self.bystander = bystander(&mut self.broker);
        (self.clients, self.restarts) = (Default::default(), self.restarts + 1);
    }

    /// What the broker has refused the present clients.
    #[cfg(test)]
    pub fn refusals(&mut self) -> Vec<String> {
        let clients = self.clients.iter().flatten();
        clients.flat_map(|it| self.broker.socket(it.id).output.refusals.clone()).collect()
    }

    fn end(self) {
        let Self { mut broker, clients, bystander, .. } = self;
        broker.disk.is_full = false;
        let (socket, mut bytes) = (broker.socket(bystander), Vec::new());
        BasicPublish { routing_key: &socket.output.queue, ..Default::default() }
            .encode(1, &mut bytes);
        frame::write_header(&mut bytes, 1, 0, |out| Properties::default().encode(out));
        socket.unread.extend(bytes);
        broker.expect("the bystander is served", |broker| {
            let output = &broker.socket(bystander).output;
            (output.acks, output.deliveries, output.refusals.len()) == (1, 1, 0)
        });

        for Client { id, is_framed } in clients.into_iter().flatten() {
            if is_framed {
                broker.socket(id).room_bytes = None;
                broker.call(id, 0, ConnectionClose::default());
            } else {
                broker.hang_up(id);
            }
            broker.expect("a client is let go", |broker| broker.socket(id).is_closed);
        }
        broker.hang_up(bystander);
        broker.expect("all credit is back", |broker| broker.has_no_charges());
        broker.stop();
        let faults = storage::check(&mut broker.disk).expect("it can be checked").faults;
        assert_eq!(faults.first().map(|fault| &fault.damage), None);
    }
}
