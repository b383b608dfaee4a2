//! The real shards and catalog on one thread, with sockets, a disk and a clock in memory.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice, Read};
use std::net::SocketAddr;

use bytes::Bytes;
use leveret::base::ids::{ConnectionAddr, ShardId, Version};
use leveret::base::limits::TICK_MS;
use leveret::base::memory::Pool;
use leveret::base::peer::Peer;
use leveret::base::settings::Settings;
use leveret::catalog::{Catalog, Defaults};
use leveret::command::{Command, Envelope, ToCatalog, ToShard};
use leveret::message::{LongStr, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use leveret::protocol::amqp091::codec::{Encode, PROTOCOL_HEADER};
use leveret::shard::{Driver, MigratingConnection, Shard, Start};
use leveret::store::{self, Job, RecoveryError};

use crate::disk::Disk;
use crate::output::Output;

/// While the clock stands still, any input leaves less work than this.
const ROUNDS_MAX: usize = 200_000;
/// Longer than any wait that a client can put on another.
const PATIENCE_MS: u64 = 30_000;

/// Identifies a socket, and stays the same when its connection migrates to another shard.
#[derive(Clone, Copy)]
pub struct SocketId(usize);

#[derive(Default)]
pub struct Socket {
    /// The address of its connection, while a shard has that.
    addr: Option<ConnectionAddr>,
    pub unread: VecDeque<u8>,
    /// The most that each of the next reads yields.
    pub cuts: Vec<usize>,
    /// How much more it takes, if its client has stopped reading.
    pub room_bytes: Option<usize>,
    pub output: Output,
    pub is_closed: bool,
    is_full: bool,
    is_paused: bool,
}

#[derive(Default)]
struct Io {
    sockets: Vec<Socket>,
    migrating: Vec<(SocketId, ShardId, MigratingConnection)>,
    envelopes: Vec<(ShardId, Envelope)>,
    for_catalog: Vec<ToCatalog>,
    /// The disk jobs of the shard whose turn it is.
    jobs: Vec<Job>,
}

impl Io {
    fn find(&self, addr: ConnectionAddr) -> SocketId {
        SocketId(self.sockets.iter().position(|it| it.addr == Some(addr)).expect("it is open"))
    }

    fn socket(&mut self, addr: ConnectionAddr) -> &mut Socket {
        let id = self.find(addr);
        &mut self.sockets[id.0]
    }
}

impl Driver for Io {
    fn write(&mut self, addr: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        let (socket, mut taken) = (self.socket(addr), 0);
        for slice in slices {
            let part = &slice[..slice.len().min(socket.room_bytes.unwrap_or(usize::MAX))];
            socket.output.receive(part);
            socket.room_bytes = socket.room_bytes.map(|bytes| bytes - part.len());
            socket.is_full |= part.len() < slice.len();
            taken += part.len();
        }
        Some(taken)
    }

    fn resume_reading(&mut self, addr: ConnectionAddr) {
        self.socket(addr).is_paused = false;
    }

    fn close(&mut self, addr: ConnectionAddr) {
        let socket = self.socket(addr);
        (socket.addr, socket.is_closed) = (None, true);
    }

    fn hand_over(&mut self, addr: ConnectionAddr, shard: ShardId, connection: MigratingConnection) {
        self.migrating.push((self.find(addr), shard, connection));
        let socket = self.socket(addr);
        (socket.addr, socket.is_paused) = (None, false);
    }

    fn send(&mut self, shard: ShardId, envelope: Envelope) {
        self.envelopes.push((shard, envelope));
    }

    fn tell_catalog(&mut self, commands: Vec<ToCatalog>) {
        self.for_catalog.extend(commands);
    }

    fn start(&mut self, job: Job) {
        self.jobs.push(job);
    }
}

pub struct Broker {
    pub disk: Disk,
    pub now_ms: u64,
    shards: Vec<Shard>,
    /// By shard: whether it has been told something since its last turn.
    needs_turn: Vec<bool>,
    catalog: Catalog,
    io: Io,
}

impl Broker {
    pub const EPOCH_MS: u64 = 1_800_000_000_000;

    pub fn start(mut disk: Disk, settings: &Settings, now_ms: u64) -> Result<Self, RecoveryError> {
        let (catalog, topology) = Catalog::open(&mut disk, settings.shards, &Defaults::default())?;
        let recovered = store::recover(&mut disk, settings, |queue| catalog.placement(queue))?;
        let memory = Pool::of(settings);
        let start = |(id, recovered)| {
            let (seed, settings, topology) = ([id as u8; 32], settings.clone(), &topology);
            Shard::new(Start {
                id: ShardId(id),
                settings,
                topology,
                memory: memory.clone(),
                recovered,
                seed,
                now_ms,
            })
        };
        let shards: Vec<_> = (0..).zip(recovered).map(start).collect();
        let needs_turn = vec![true; shards.len()];
        Ok(Self { disk, now_ms, shards, needs_turn, catalog, io: Io::default() })
    }

    /// Connections go to the shards round robin.
    pub fn accept(&mut self) -> SocketId {
        let index = self.io.sockets.len() % self.shards.len();
        let loopback = SocketAddr::from(([127, 0, 0, 1], 5672));
        let addr = self.shards[index].accept(Peer::plain(loopback, loopback));
        self.io.sockets.push(Socket { addr: Some(addr), ..Socket::default() });
        SocketId(self.io.sockets.len() - 1)
    }

    /// A connection that is logged in, with channels 1 and 2 open.
    pub fn connect(&mut self, frame_max: u32) -> SocketId {
        let id = self.accept();
        self.socket(id).output.frame_max = Some(frame_max as usize);
        self.socket(id).unread.extend(handshake(frame_max, 0));
        id
    }

    pub fn socket(&mut self, id: SocketId) -> &mut Socket {
        &mut self.io.sockets[id.0]
    }

    pub fn call(&mut self, id: SocketId, channel: u16, method: impl Encode) {
        let mut bytes = Vec::new();
        method.encode(channel, &mut bytes);
        self.socket(id).unread.extend(bytes);
    }

    pub fn hang_up(&mut self, id: SocketId) {
        self.deliver();
        self.socket(id).room_bytes = None;
        if let Some(addr) = self.socket(id).addr {
            self.shards[addr.shard.index()].hang_up(addr, "the client has gone");
        }
    }

    /// Gives each part one chance to act. Returns whether any did.
    pub fn round(&mut self) -> bool {
        let has_commands = !self.io.for_catalog.is_empty();
        if has_commands {
            self.run_catalog();
        }
        self.deliver();
        self.serve_sockets();
        let mut has_acted = has_commands;
        for (shard, needs_turn) in self.shards.iter_mut().zip(&mut self.needs_turn) {
            if !shard.has_stopped() && (*needs_turn || shard.deadline_ms() <= self.now_ms) {
                shard.turn(&mut self.io);
                (*needs_turn, has_acted) = (!self.io.jobs.is_empty(), true);
            }
            for Job { steps, token } in self.io.jobs.drain(..) {
                let outcome = steps.iter().try_fold(Bytes::new(), |_, step| self.disk.take(step));
                shard.complete(token, outcome);
            }
        }
        has_acted
    }

    fn deliver(&mut self) {
        for (to, envelope) in self.io.envelopes.drain(..) {
            self.shards[to.index()].receive(envelope);
            self.needs_turn[to.index()] = true;
        }
        for (id, to, connection) in self.io.migrating.drain(..) {
            self.io.sockets[id.0].addr = Some(self.shards[to.index()].adopt(connection));
            self.needs_turn[to.index()] = true;
        }
    }

    fn run_catalog(&mut self) {
        let Io { envelopes, for_catalog, .. } = &mut self.io;
        let commands = std::mem::take(for_catalog);
        self.catalog.handle(commands, &mut self.disk, |to, it| envelopes.push((to, it)));
    }

    fn serve_sockets(&mut self) {
        for socket in &mut self.io.sockets {
            let Some(addr) = socket.addr else { continue };
            let shard = &mut self.shards[addr.shard.index()];
            if socket.room_bytes != Some(0) && std::mem::take(&mut socket.is_full) {
                shard.writable(addr);
            }
            if socket.unread.is_empty() || socket.is_paused {
                continue;
            }
            socket.is_paused = !shard.wants_input(addr);
            if !socket.is_paused {
                let cut = socket.cuts.pop().unwrap_or(usize::MAX);
                shard.read(addr, |buffer| -> io::Result<_> {
                    let count = cut.min(buffer.len());
                    socket.unread.read(&mut buffer[..count])
                });
                self.needs_turn[addr.shard.index()] = true;
            }
        }
    }

    pub fn settle(&mut self) {
        assert!((0..ROUNDS_MAX).any(|_| !self.round()), "the broker comes to rest");
    }

    pub fn wait(&mut self, ms: u64) {
        self.now_ms += ms;
        self.shards.iter_mut().for_each(|shard| shard.set_time(self.now_ms));
        self.run_catalog();
        self.settle();
    }

    /// Lets time pass until something is so.
    #[track_caller]
    pub fn expect(&mut self, what: &str, is_so: impl Fn(&mut Self) -> bool) {
        let deadline_ms = self.now_ms + PATIENCE_MS;
        self.settle();
        while !is_so(self) {
            assert!(self.now_ms < deadline_ms, "it never comes about that {what}");
            self.wait(TICK_MS);
        }
    }

    /// Whether nothing is charged to connections any more.
    pub fn has_no_charges(&self) -> bool {
        let mut sums = BTreeMap::<_, i64>::new();
        for shard in &self.shards {
            shard.balances(&mut |name, amount| *sums.entry(name).or_default() += amount);
        }
        let charges = ["bytes being published", "bytes staged", "bytes of delivery records"];
        charges.iter().chain(&["consumers", "full disks"]).all(|name| sums[name] == 0)
    }

    pub fn stop(&mut self) {
        let commands = vec![Command::Shard(ToShard::Stop)];
        self.io.envelopes.push((ShardId(0), Envelope::Commands { version: Version(0), commands }));
        self.expect("the broker stops", |it| it.shards.iter().all(Shard::has_stopped));
    }
}

/// All that a client sends to log in and to open channels 1 and 2.
pub fn handshake(frame_max: u32, heartbeat: u16) -> Vec<u8> {
    let mut capabilities = TableBuf::default();
    for name in ["consumer_cancel_notify", "connection.blocked", "authentication_failure_close"] {
        capabilities.push(name, Value::Bool(true));
    }
    let properties =
        TableBuf::default().with("capabilities", Value::Table(capabilities.as_table()));
    let mut bytes = PROTOCOL_HEADER.to_vec();
    let start = ConnectionStartOk {
        client_properties: properties.as_table(),
        mechanism: b"PLAIN",
        response: LongStr(b"\0guest\0guest"),
        locale: b"",
    };
    start.encode(0, &mut bytes);
    ConnectionTuneOk { channel_max: 4, frame_max, heartbeat }.encode(0, &mut bytes);
    ConnectionOpen { vhost: b"/" }.encode(0, &mut bytes);
    (1..=2).for_each(|channel| ChannelOpen {}.encode(channel, &mut bytes));
    bytes
}
