//! One incarnation of the broker, from a start to an exit: the real shards and catalog, and the
//! events that reach them.

use std::rc::Rc;

use leveret::base::ids::{ConnectionAddr, QueueId, ShardId};
use leveret::catalog::Catalog;
use leveret::command::cluster::{Packet, Route};
use leveret::command::{Envelope, ToCatalog, ToShard};
use leveret::shard::Shard;
use leveret::store::{DiskOp, RecoveryError};

use crate::boot;
use crate::disk::Disk;
use crate::shard_thread::{Outbox, ShardThread};
use crate::sim::{BrokerEvent, Event, SECOND, Sim, trace};
use crate::socket::Socket;

/// Where the process crashes: at the next disk step that `counts`, after `steps` of those have
/// passed.
#[derive(Clone, Copy)]
pub struct CrashPoint {
    pub steps: u64,
    pub counts: fn(&DiskOp) -> bool,
}

/// A single broker's catalog, or a node's.
pub trait CatalogThread {
    fn run(
        &mut self,
        commands: Vec<ToCatalog>,
        disk: &mut Disk,
        send: impl FnMut(ShardId, Envelope),
    );
}

impl CatalogThread for Catalog {
    fn run(
        &mut self,
        commands: Vec<ToCatalog>,
        disk: &mut Disk,
        send: impl FnMut(ShardId, Envelope),
    ) {
        self.handle(commands, disk, send);
    }
}

pub struct Process<C = Catalog> {
    sim: Rc<Sim>,
    threads: Vec<ShardThread>,
    pub catalog: C,
    catalog_inbox: Vec<ToCatalog>,
    catalog_outbox: Outbox,
    is_catalog_held: bool,
    pub crash_point: Option<CrashPoint>,
    pub has_crashed: bool,
}

impl Process {
    pub fn start(sim: &Rc<Sim>, disk: &mut Disk) -> Result<Self, RecoveryError> {
        let (catalog, shards) = boot::start(sim, disk)?;
        sim.connections_max.set(0);
        Ok(Self::new(sim, catalog, shards, disk))
    }
}

impl<C: CatalogThread> Process<C> {
    pub fn new(sim: &Rc<Sim>, catalog: C, shards: Vec<Shard>, disk: &mut Disk) -> Self {
        let threads =
            shards.into_iter().enumerate().map(|(index, it)| ShardThread::new(sim, index, it));
        disk.keep_reserve();
        let mut process = Self {
            sim: sim.clone(),
            threads: threads.collect(),
            catalog,
            catalog_inbox: Vec::new(),
            catalog_outbox: Outbox::new(sim),
            is_catalog_held: false,
            crash_point: None,
            has_crashed: false,
        };
        process.wake_all();
        sim.schedule(sim.now() + SECOND, Event::Broker(BrokerEvent::CatalogUpkeep));
        process
    }

    pub fn handle(&mut self, event: BrokerEvent, disk: &mut Disk) {
        let sim = &*self.sim;
        match event {
            BrokerEvent::Envelope(index, envelope) => {
                if let Envelope::Cluster(_) = envelope {
                    self.threads[index].shard.set_time(sim.clock_ms());
                }
                self.threads[index].shard.receive(envelope);
                self.threads[index].wake_soon();
            }
            BrokerEvent::ToCatalog(commands) => {
                self.catalog_inbox.extend(commands);
                sim.soon(Event::Broker(BrokerEvent::CatalogTurn));
            }
            BrokerEvent::AdminRequest(name, request) => {
                let (index, id) =
                    self.find_queue(&name).expect("only a queue of the plan is asked about");
                let envelope = boot::admin_envelope(ToShard::AdminRequest(request(id)));
                self.handle(BrokerEvent::Envelope(index, envelope), disk);
            }
            BrokerEvent::CatalogTurn if self.catalog_inbox.is_empty() => {}
            BrokerEvent::CatalogTurn => self.run_catalog(disk),
            BrokerEvent::CatalogUpkeep => {
                sim.schedule(sim.now() + SECOND, Event::Broker(BrokerEvent::CatalogUpkeep));
                disk.keep_reserve();
                self.run_catalog(disk);
            }
            BrokerEvent::Turn(index) => self.threads[index].turn_if_due(sim, disk),
            BrokerEvent::Disk { shard, track } => self.step_disk(shard, track, disk),
            BrokerEvent::Accept(socket) => {
                let index = socket.shard % self.threads.len();
                let addr = boot::accept(&mut self.threads[index].shard);
                self.attach(addr, socket, disk);
            }
            BrokerEvent::Migrate { from, to, migrating } => {
                let leaving = &mut self.threads[from].io.leaving;
                let (_, socket) = leaving.remove(leaving.iter().position(|it| it.0 == to).unwrap());
                let addr = self.threads[to].shard.adopt(migrating);
                trace!(sim, "a connection moves from shard {from} to {addr:?}");
                self.attach(addr, socket, disk);
            }
            BrokerEvent::Readable(socket) => {
                if let Some(addr) = socket.addr.get() {
                    self.threads[addr.shard.index()].io.readable.push(addr);
                    self.threads[addr.shard.index()].wake_soon();
                }
            }
            BrokerEvent::Writable(socket) => {
                if let (Some(addr), true) = (socket.addr.get(), socket.is_full.take()) {
                    self.threads[addr.shard.index()].shard.writable(addr);
                    self.threads[addr.shard.index()].wake_soon();
                }
            }
        }
    }

    /// The shard that runs the queue of this name, and its id.
    pub fn find_queue(&self, name: &str) -> Option<(usize, QueueId)> {
        self.shards().enumerate().find_map(|(index, shard)| {
            let id = shard.routing().topology.queue_named(b"/", name.as_bytes()).ok()?.id;
            shard.runs_queue(id).then_some((index, id))
        })
    }

    fn attach(&mut self, addr: ConnectionAddr, socket: Rc<Socket>, disk: &mut Disk) {
        socket.addr.set(Some(addr));
        socket.is_full.set(false);
        self.threads[addr.shard.index()].io.sockets.insert(addr, socket.clone());
        self.handle(BrokerEvent::Readable(socket), disk);
    }

    /// The catalog's thread does nothing else while it makes a backup's cut.
    pub fn hold_catalog(&mut self, is_held: bool) {
        self.is_catalog_held = is_held;
        self.sim.soon(Event::Broker(BrokerEvent::CatalogTurn));
    }

    pub fn send_as_catalog(&mut self, shard: ShardId, command: ToShard) {
        self.catalog_outbox.send(&self.sim, shard, boot::admin_envelope(command));
    }

    pub fn run_catalog(&mut self, disk: &mut Disk) {
        if self.is_catalog_held {
            return;
        }
        let commands = std::mem::take(&mut self.catalog_inbox);
        commands.iter().for_each(|command| trace!(self.sim, "catalog: {command:?}"));
        let send = |shard, envelope| self.catalog_outbox.send(&self.sim, shard, envelope);
        self.catalog.run(commands, disk, send);
    }

    fn step_disk(&mut self, index: usize, track: usize, disk: &mut Disk) {
        let (sim, thread) = (&*self.sim, &mut self.threads[index]);
        if thread.disk_stalled_until[track] > sim.now() {
            let event = Event::Broker(BrokerEvent::Disk { shard: index, track });
            return sim.schedule(thread.disk_stalled_until[track], event);
        }
        if let (Some(crash_point), Some(step)) = (&mut self.crash_point, thread.next_step(track))
            && (crash_point.counts)(step)
        {
            if crash_point.steps == 0 {
                if let (&DiskOp::Sync(file), true) = (step, sim.percent(30)) {
                    trace!(sim, "syncing {file} fails");
                    disk.fail_sync(file);
                }
                return self.has_crashed = true;
            }
            crash_point.steps -= 1;
        }
        thread.take_step(sim, track, disk);
    }

    /// After a suspend, timers are due at other times.
    pub fn wake_all(&mut self) {
        self.threads.iter_mut().for_each(ShardThread::wake_soon);
    }

    /// Stalls a shard, one of its disk tracks, or the envelopes from one thread to another.
    pub fn stall_something(&mut self, until: u64) {
        let (sim, shards) = (&self.sim, self.threads.len());
        let thread = &mut self.threads[sim.index(0..shards)];
        let stalled_until = match sim.index(0..8) {
            track @ 0..3 => &mut thread.disk_stalled_until[track],
            3 | 4 => &mut thread.stalled_until,
            5 | 6 => &mut thread.io.outbox.arrivals[sim.index(0..shards + 1)],
            _ => &mut self.catalog_outbox.arrivals[sim.index(0..shards)],
        };
        *stalled_until = until.max(*stalled_until);
    }

    pub fn take_packets(&mut self) -> impl Iterator<Item = (Route, Packet)> {
        self.threads.iter_mut().flat_map(|thread| thread.io.packets.drain(..))
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Rc<Socket>> {
        self.threads.iter().flat_map(|thread| thread.io.sockets.values())
    }

    pub fn begin_stop(&self) {
        self.sim.soon(Event::Broker(BrokerEvent::Envelope(0, boot::admin_envelope(ToShard::Stop))));
    }

    pub fn has_stopped(&self) -> bool {
        self.threads.iter().all(|thread| thread.shard.has_stopped())
    }

    /// Whether the broker has no client, and nothing is stalled or in flight.
    pub fn is_idle(&self) -> bool {
        use BrokerEvent::{Accept, CatalogTurn, Envelope, Migrate, ToCatalog};
        let is_in_flight = |event: &Event| {
            matches!(
                event,
                Event::Broker(
                    Accept(_) | Migrate { .. } | CatalogTurn | Envelope(..) | ToCatalog(_)
                )
            )
        };
        let is_free = |thread: &ShardThread| {
            let stalls = thread.disk_stalled_until.iter().chain([&thread.stalled_until]);
            thread.io.sockets.is_empty() && stalls.max() < Some(&self.sim.now())
        };
        self.threads.iter().all(is_free) && !self.sim.has_event(is_in_flight)
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.threads.iter().map(|thread| &thread.shard)
    }

    /// How many commands have crossed between shards.
    pub fn commands(&self) -> usize {
        self.threads.iter().map(|thread| thread.io.outbox.commands).sum()
    }

    pub fn end(self, disk: &mut Disk) {
        for thread in &self.threads {
            (0..3)
                .filter_map(|track| thread.next_step(track))
                .for_each(|step| disk.interrupt(step));
            let leaving = thread.io.leaving.iter().map(|(_, socket)| socket);
            thread.io.sockets.values().chain(leaving).for_each(|socket| socket.close(&self.sim));
        }
    }
}
