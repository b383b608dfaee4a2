//! The real shards on one thread with no sockets and no disk, for transient traffic.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::SocketAddr;

use leveret::base::ids::{ConnectionAddr, ShardId};
use leveret::base::memory::Pool;
use leveret::base::peer::Peer;
use leveret::base::settings::Settings;
use leveret::catalog::{Catalog, Defaults, Storage, Write};
use leveret::command::{Envelope, ToCatalog};
use leveret::message::{LongStr, Properties, frame};
use leveret::protocol::amqp091::codec::method::*;
use leveret::protocol::amqp091::codec::{Encode, PROTOCOL_HEADER};
use leveret::shard::{Driver, MigratingConnection, Shard, Start};
use leveret::store::{Job, Recovered};

/// A catalog and a message folder that are empty, and keep nothing.
struct NoStorage;

impl Storage for NoStorage {
    fn scan(&mut self, _: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        Ok(())
    }

    fn commit(&mut self, _: &[Write]) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Io {
    envelopes: VecDeque<(ShardId, Envelope)>,
    for_catalog: Vec<ToCatalog>,
    written_bytes: usize,
}

impl Driver for Io {
    fn write(&mut self, _: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        let bytes = slices.iter().map(|slice| slice.len()).sum();
        self.written_bytes += bytes;
        Some(bytes)
    }

    fn resume_reading(&mut self, _: ConnectionAddr) {}

    fn close(&mut self, _: ConnectionAddr) {
        panic!("the broker has closed a connection");
    }

    fn hand_over(&mut self, _: ConnectionAddr, _: ShardId, _: MigratingConnection) {
        panic!("a fixed connection has moved");
    }

    fn send(&mut self, shard: ShardId, envelope: Envelope) {
        self.envelopes.push_back((shard, envelope));
    }

    fn tell_catalog(&mut self, commands: Vec<ToCatalog>) {
        self.for_catalog.extend(commands);
    }

    fn start(&mut self, job: Job) {
        panic!("transient traffic has needed the disk: {job:?}");
    }
}

pub struct Rig {
    shards: Vec<Shard>,
    catalog: Catalog,
    io: Io,
}

impl Rig {
    pub fn new(shards: u16) -> Self {
        let (catalog, topology) =
            Catalog::open(&mut NoStorage, shards, &Defaults::default()).unwrap();
        let settings = Settings { shards, fixed_connections: true, ..Settings::default() };
        let memory = Pool::of(&settings);
        let start = |id| {
            let (id, settings, topology) = (ShardId(id), settings.clone(), &topology);
            Shard::new(Start {
                id,
                recovered: Recovered::empty(1, id, settings.shards),
                settings,
                topology,
                memory: memory.clone(),
                seed: [id.0 as u8; 32],
                now_ms: 1,
            })
        };
        Self { shards: (0..settings.shards).map(start).collect(), catalog, io: Io::default() }
    }

    /// A connection on that shard, with channel 1 open.
    pub fn connect(&mut self, shard: usize) -> ConnectionAddr {
        let loopback = SocketAddr::from(([127, 0, 0, 1], 5672));
        let client = self.shards[shard].accept(Peer::plain(loopback, loopback));
        let (mut bytes, response) = (PROTOCOL_HEADER.to_vec(), LongStr(b"\0guest\0guest"));
        ConnectionStartOk { mechanism: b"PLAIN", response, ..Default::default() }
            .encode(0, &mut bytes);
        ConnectionTuneOk::default().encode(0, &mut bytes);
        ConnectionOpen { vhost: b"/" }.encode(0, &mut bytes);
        ChannelOpen {}.encode(1, &mut bytes);
        self.send(client, &bytes);
        client
    }

    pub fn call(&mut self, client: ConnectionAddr, method: impl Encode) {
        let mut bytes = Vec::new();
        method.encode(1, &mut bytes);
        self.send(client, &bytes);
    }

    /// A new connection with a queue on its own shard, which is bound to `amq.fanout`.
    pub fn subscriber(&mut self, shard: usize, consume: Option<BasicConsume>) -> ConnectionAddr {
        let client = self.connect(shard);
        self.call(client, QueueDeclare { exclusive: true, ..Default::default() });
        self.call(client, QueueBind { exchange: b"amq.fanout", ..Default::default() });
        consume.into_iter().for_each(|consume| self.call(client, consume));
        client
    }

    /// Works until nothing is left to do. Returns how many bytes the broker wrote, to anybody.
    pub fn send(&mut self, client: ConnectionAddr, mut bytes: &[u8]) -> usize {
        while !bytes.is_empty() {
            let shard = &mut self.shards[client.shard.index()];
            assert!(shard.wants_input(client));
            shard.read(client, |buffer| io::Read::read(&mut bytes, buffer));
            self.settle();
        }
        std::mem::take(&mut self.io.written_bytes)
    }

    fn settle(&mut self) {
        loop {
            let Io { envelopes, for_catalog, .. } = &mut self.io;
            if !for_catalog.is_empty() {
                self.catalog.handle(std::mem::take(for_catalog), &mut NoStorage, |to, it| {
                    envelopes.push_back((to, it))
                });
            }
            envelopes
                .drain(..)
                .for_each(|(to, envelope)| self.shards[to.index()].receive(envelope));
            let Some(shard) = self.shards.iter_mut().find(|shard| shard.deadline_ms() <= 1) else {
                return;
            };
            shard.turn(&mut self.io);
        }
    }
}

/// The frames that publish `count` messages to `amq.fanout`.
pub fn publishes(count: usize, body_bytes: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    BasicPublish { exchange: b"amq.fanout", ..Default::default() }.encode(1, &mut bytes);
    frame::write_header(&mut bytes, 1, body_bytes, |out| Properties::default().encode(out));
    frame::write_body(&mut bytes, 1, &vec![7; body_bytes], 131_072);
    bytes.repeat(count)
}
