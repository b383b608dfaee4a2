//! One shard, driven as the event loop drives it.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::rc::Rc;

use bytes::Bytes;
use leveret::base::ids::{ConnectionAddr, ShardId};
use leveret::base::limits::TICK_MS;
use leveret::base::memory::Use;
use leveret::command::cluster::{Packet, Route};
use leveret::command::{Envelope, ToCatalog};
use leveret::shard::{Driver, MigratingConnection, Shard};
use leveret::store::{DiskOp, Job, JobToken};

use crate::boot;
use crate::disk::Disk;
use crate::sim::{BrokerEvent, Event, Sim, trace};
use crate::socket::Socket;

/// What one thread sends. Envelopes keep their order only between one pair of threads.
pub struct Outbox {
    /// When the last envelope arrives at each shard, by index, and as the last entry at the
    /// catalog.
    pub arrivals: Vec<u64>,
    pub commands: usize,
}

impl Outbox {
    pub fn new(sim: &Sim) -> Self {
        Self { arrivals: vec![0; sim.shards.get() + 1], commands: 0 }
    }

    fn enqueue(&mut self, sim: &Sim, receiver: usize, event: BrokerEvent) {
        let arrival = &mut self.arrivals[receiver];
        *arrival = (sim.now() + sim.latency()).max(*arrival);
        sim.schedule(*arrival, Event::Broker(event));
    }

    pub fn send(&mut self, sim: &Sim, shard: ShardId, envelope: Envelope) {
        self.commands += boot::count_commands(&envelope);
        self.enqueue(sim, shard.index(), BrokerEvent::Envelope(shard.index(), envelope));
    }
}

/// A shard's sockets, disk jobs and outbox.
pub struct Io {
    sim: Rc<Sim>,
    index: usize,
    pub outbox: Outbox,
    pub sockets: BTreeMap<ConnectionAddr, Rc<Socket>>,
    /// The sockets of connections that are migrating from here, each with the shard that it goes
    /// to.
    pub leaving: Vec<(usize, Rc<Socket>)>,
    pub readable: Vec<ConnectionAddr>,
    /// For other nodes.
    pub packets: Vec<(Route, Packet)>,
    /// Each track's jobs, and how many steps of the first have been taken.
    tracks: [(VecDeque<Job>, usize); 3],
    done: Vec<(JobToken, io::Result<Bytes>)>,
    /// The last thing that the shard did.
    output: Option<&'static str>,
}

impl Driver for Io {
    fn write(&mut self, addr: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        self.output = Some("wrote to a socket");
        self.sockets[&addr].write(&self.sim, slices)
    }

    fn resume_reading(&mut self, addr: ConnectionAddr) {
        self.output = Some("resumed reading");
        self.readable.push(addr);
    }

    fn close(&mut self, addr: ConnectionAddr) {
        self.output = Some("closed a socket");
        self.sockets.remove(&addr).expect("a socket is closed once").close(&self.sim);
    }

    fn hand_over(&mut self, addr: ConnectionAddr, shard: ShardId, migrating: MigratingConnection) {
        self.output = Some("handed a connection over");
        let socket = self.sockets.remove(&addr).expect("a connection has a socket");
        socket.addr.set(None);
        self.leaving.push((shard.index(), socket));
        let arrival = BrokerEvent::Migrate { from: self.index, to: shard.index(), migrating };
        self.outbox.enqueue(&self.sim, shard.index(), arrival);
    }

    fn send(&mut self, shard: ShardId, envelope: Envelope) {
        self.output = Some("sent an envelope");
        self.outbox.send(&self.sim, shard, envelope);
    }

    fn send_to_node(&mut self, route: Route, packet: Packet) {
        self.output = Some("sent a packet");
        self.packets.push((route, packet));
    }

    fn tell_catalog(&mut self, commands: Vec<ToCatalog>) {
        self.output = Some("wrote to the catalog");
        self.outbox.enqueue(&self.sim, self.sim.shards.get(), BrokerEvent::ToCatalog(commands));
    }

    fn start(&mut self, job: Job) {
        self.output = Some("started a disk job");
        trace!(self.sim, "shard {} starts to {}", self.index, describe(&job.steps[0]));
        let track = job.track() as usize;
        if self.tracks[track].0.is_empty() {
            self.sim.soon(Event::Broker(BrokerEvent::Disk { shard: self.index, track }));
        }
        self.tracks[track].0.push_back(job);
    }
}

pub struct ShardThread {
    pub shard: Shard,
    pub io: Io,
    /// When the shard's next turn is. Any other `Turn` in the event queue is void.
    turn_at: u64,
    pub stalled_until: u64,
    /// By track.
    pub disk_stalled_until: [u64; 3],
    next_tick_ms: u64,
    /// Its part of [`Sim::connections_max`].
    connections_max: usize,
}

impl ShardThread {
    pub fn new(sim: &Rc<Sim>, index: usize, shard: Shard) -> Self {
        let (sockets, leaving, readable, packets, tracks, done, output) = Default::default();
        let (sim, outbox) = (sim.clone(), Outbox::new(sim));
        Self {
            shard,
            io: Io {
                sim,
                index,
                outbox,
                sockets,
                leaving,
                readable,
                packets,
                tracks,
                done,
                output,
            },
            turn_at: u64::MAX,
            stalled_until: 0,
            disk_stalled_until: [0; 3],
            next_tick_ms: 0,
            connections_max: 0,
        }
    }

    fn wake(&mut self, at: u64) {
        let at = at.max(self.stalled_until);
        if at < self.turn_at {
            self.turn_at = at;
            self.io.sim.schedule(at, Event::Broker(BrokerEvent::Turn(self.io.index)));
        }
    }

    pub fn wake_soon(&mut self) {
        self.wake(self.io.sim.now() + self.io.sim.latency());
    }

    pub fn turn_if_due(&mut self, sim: &Sim, disk: &Disk) {
        if self.turn_at <= sim.now() && !self.shard.has_stopped() {
            self.turn_at = u64::MAX;
            if self.stalled_until > sim.now() { self.wake_soon() } else { self.turn(sim, disk) }
        }
    }

    fn turn(&mut self, sim: &Sim, disk: &Disk) {
        let (shard, io, now_ms) = (&mut self.shard, &mut self.io, sim.clock_ms());
        shard.set_time(now_ms);
        if now_ms >= self.next_tick_ms {
            self.next_tick_ms = now_ms + TICK_MS;
            shard.set_wall_clock(sim.clock.clocks(sim.now_ms()).wall_ms);
            shard.set_time_history(sim.clock.observe(sim.now_ms()));
            shard.set_free_disk(disk.free_bytes());
            let dead =
                io.sockets.iter().filter(|it| it.1.is_paused.get() && it.1.client_has_left.get());
            dead.for_each(|(&addr, _)| shard.lose_if_blocked(addr));
        }
        for (token, outcome) in io.done.drain(..) {
            shard.complete(token, outcome);
            shard.set_free_disk(disk.free_bytes());
        }
        let more = io.sockets.len().saturating_sub(self.connections_max);
        self.connections_max += more;
        sim.connections_max.update(|it| it + more);
        for addr in std::mem::take(&mut io.readable) {
            let Some(socket) = io.sockets.get(&addr) else { continue };
            socket.is_paused.set(!shard.wants_input(addr));
            let mut count = 0;
            if !socket.is_paused.get() {
                shard.read(addr, |buffer| socket.read(sim, buffer).inspect(|&read| count = read));
            }
            io.readable.extend((count > 0).then_some(addr));
        }
        shard.turn(io);
        let excess =
            crate::audit::account_within_limit(shard, sim.connections_max.get(), &sim.plan);
        assert_eq!(excess, None, "on shard {}", io.index);
        if !sim.history.borrow().has_index_filled_memory && crate::audit::index_fills_memory(shard)
        {
            let (bytes, count) =
                (shard.account().used_bytes(Use::Indexes), shard.stored_messages());
            let count: u64 = count.map(|(_, count)| count).sum();
            trace!(sim, "shard {} has {bytes} bytes of index for {count} messages", io.index);
            sim.history.borrow_mut().has_index_filled_memory = true;
        }

        // The next tick would hide a lost wake-up, so a turn that is not due must find no work.
        if sim.plan.checks_deadlines && shard.deadline_ms() > now_ms && !shard.has_stopped() {
            assert!(
                !shard.holds_up_needlessly(),
                "shard {} would have left a publisher to the next tick",
                io.index
            );
            io.output = None;
            shard.turn(io);
            assert_eq!(io.output, None, "shard {} would have slept with work to do", io.index);
        }
        match sim.time_of(shard.deadline_ms()) {
            at if at > sim.now() && io.readable.is_empty() => self.wake(at),
            _ => self.wake_soon(),
        }
    }

    pub fn next_step(&self, track: usize) -> Option<&DiskOp> {
        let (jobs, taken) = &self.io.tracks[track];
        jobs.front().map(|job| &job.steps[*taken])
    }

    pub fn take_step(&mut self, sim: &Sim, track: usize, disk: &mut Disk) {
        let step = self.next_step(track).expect("a track with an event has a job");
        let outcome = disk.execute(step);
        trace!(sim, "{} {:?}", describe(step), outcome.as_ref().err().map(io::Error::kind));
        let (jobs, taken) = &mut self.io.tracks[track];
        *taken += 1;
        let ended = jobs.pop_front_if(|job| outcome.is_err() || *taken == job.steps.len());
        if !jobs.is_empty() {
            sim.soon(Event::Broker(BrokerEvent::Disk { shard: self.io.index, track }));
        }
        if let Some(job) = ended {
            *taken = 0;
            self.io.done.push((job.token, outcome));
            self.wake_soon();
        }
    }
}

fn describe(step: &DiskOp) -> String {
    match step {
        DiskOp::Write { file, offset, parts } => {
            format!("write {file} {offset}+{}", parts.iter().map(Bytes::len).sum::<usize>())
        }
        DiskOp::Rename { from, to } => format!("rename {from} to {to}"),
        DiskOp::Read { file, offset, bytes } => format!("read {file} {offset}+{bytes}"),
        DiskOp::Sync(file) => format!("sync {file}"),
        DiskOp::SyncFolder => "sync the folder".into(),
        DiskOp::Remove(file) => format!("remove {file}"),
        DiskOp::Close(file) => format!("close {file}"),
    }
}
