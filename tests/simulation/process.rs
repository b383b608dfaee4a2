//! One life of the broker: the real shards and catalog, and the events that reach them.

use std::rc::Rc;

use leveret::base::ids::ConnectionAddr;
use leveret::catalog::Catalog;
use leveret::command::{ToCatalog, ToShard};
use leveret::shard::Shard;
use leveret::store::{DiskOp, RecoveryError};
use leveret::topology::{Change, Entity};

use crate::boot;
use crate::core::{Core, SentMail};
use crate::disk::Disk;
use crate::pipe::Pipe;
use crate::sim::{BrokerEvent, Event, SECOND, Sim, trace};

/// Ends the process just before a disk step: the one after this many that are counted.
#[derive(Clone, Copy)]
pub struct Fuse {
    pub steps: u64,
    pub counts: fn(&DiskOp) -> bool,
}

pub struct Process {
    sim: Rc<Sim>,
    cores: Vec<Core>,
    pub catalog: Catalog,
    catalog_inbox: Vec<ToCatalog>,
    catalog_outbox: SentMail,
    pub fuse: Option<Fuse>,
    pub has_crashed: bool,
}

impl Process {
    pub fn start(sim: &Rc<Sim>, disk: &mut Disk) -> Result<Self, RecoveryError> {
        let (catalog, shards) = boot::start(sim, disk)?;
        let cores = shards.into_iter().enumerate().map(|(index, it)| Core::new(sim, index, it));
        disk.keep_reserve();
        let mut process = Self {
            sim: sim.clone(),
            cores: cores.collect(),
            catalog,
            catalog_inbox: Vec::new(),
            catalog_outbox: SentMail::new(sim),
            fuse: None,
            has_crashed: false,
        };
        process.wake_all();
        sim.schedule(sim.now() + SECOND, Event::Broker(BrokerEvent::CatalogUpkeep));
        Ok(process)
    }

    pub fn handle(&mut self, event: BrokerEvent, disk: &mut Disk) {
        let sim = &*self.sim;
        match event {
            BrokerEvent::Envelope(index, mail) => {
                self.cores[index].shard.receive(mail);
                self.cores[index].wake_soon();
            }
            BrokerEvent::ToCatalog(commands) => {
                self.catalog_inbox.extend(commands);
                sim.soon(Event::Broker(BrokerEvent::CatalogTurn));
            }
            BrokerEvent::Inquire(name, inquiry) => {
                let def = self.catalog.snapshot().into_iter().find_map(|change| match change {
                    Change::Add(Entity::Queue(def)) if *def.name == *name.as_bytes() => Some(def),
                    _ => None,
                });
                let def = def.expect("only a queue of the plan is asked about");
                let mail = boot::admin_mail(ToShard::AdminRequest(inquiry(def.id)));
                self.handle(BrokerEvent::Envelope(def.shard.index(), mail), disk);
            }
            BrokerEvent::CatalogTurn if self.catalog_inbox.is_empty() => {}
            BrokerEvent::CatalogTurn => self.run_catalog(disk),
            BrokerEvent::CatalogUpkeep => {
                sim.schedule(sim.now() + SECOND, Event::Broker(BrokerEvent::CatalogUpkeep));
                disk.keep_reserve();
                self.run_catalog(disk);
            }
            BrokerEvent::Turn(index) => self.cores[index].turn_if_due(sim, disk),
            BrokerEvent::Disk(index, track) => self.step_disk(index, track, disk),
            BrokerEvent::Accept(pipe) => {
                let addr = boot::accept(&mut self.cores[pipe.shard].shard);
                self.plug_in(addr, pipe, disk);
            }
            BrokerEvent::Arrive([from, to], connection_in_transit) => {
                let leaving = &mut self.cores[from].io.leaving;
                let (_, pipe) = leaving.remove(leaving.iter().position(|it| it.0 == to).unwrap());
                let addr = self.cores[to].shard.adopt(connection_in_transit);
                trace!(sim, "a connection moves from shard {from} to {addr:?}");
                self.plug_in(addr, pipe, disk);
            }
            BrokerEvent::Readable(pipe) => {
                if let Some(addr) = pipe.addr.get() {
                    self.cores[addr.shard.index()].io.readable.push(addr);
                    self.cores[addr.shard.index()].wake_soon();
                }
            }
            BrokerEvent::Writable(pipe) => {
                if let (Some(addr), true) = (pipe.addr.get(), pipe.is_full.take()) {
                    self.cores[addr.shard.index()].shard.writable(addr);
                    self.cores[addr.shard.index()].wake_soon();
                }
            }
        }
    }

    fn plug_in(&mut self, addr: ConnectionAddr, pipe: Rc<Pipe>, disk: &mut Disk) {
        pipe.addr.set(Some(addr));
        pipe.is_full.set(false);
        self.cores[addr.shard.index()].io.pipes.insert(addr, pipe.clone());
        self.handle(BrokerEvent::Readable(pipe), disk);
    }

    fn run_catalog(&mut self, disk: &mut Disk) {
        let commands = std::mem::take(&mut self.catalog_inbox);
        commands.iter().for_each(|command| trace!(self.sim, "catalog: {command:?}"));
        let send = |shard, mail| self.catalog_outbox.send(&self.sim, shard, mail);
        self.catalog.handle(commands, disk, send);
    }

    fn step_disk(&mut self, index: usize, track: usize, disk: &mut Disk) {
        let (sim, core) = (&*self.sim, &mut self.cores[index]);
        if core.disk_stalled_until[track] > sim.now() {
            let event = Event::Broker(BrokerEvent::Disk(index, track));
            return sim.schedule(core.disk_stalled_until[track], event);
        }
        if let (Some(fuse), Some(step)) = (&mut self.fuse, core.next_step(track))
            && (fuse.counts)(step)
        {
            if fuse.steps == 0 {
                if let (&DiskOp::Sync(file), true) = (step, sim.percent(30)) {
                    trace!(sim, "syncing {file} fails");
                    disk.fail_sync(file);
                }
                return self.has_crashed = true;
            }
            fuse.steps -= 1;
        }
        core.take_step(sim, track, disk);
    }

    /// After a suspend, timers are due at other times.
    pub fn wake_all(&mut self) {
        self.cores.iter_mut().for_each(Core::wake_soon);
    }

    /// Stalls a shard, one of its disk tracks, or one thread's mail to another.
    pub fn stall_something(&mut self, until: u64) {
        let (sim, shards) = (&self.sim, self.cores.len());
        let core = &mut self.cores[sim.index(0..shards)];
        let stalled_until = match sim.index(0..8) {
            track @ 0..3 => &mut core.disk_stalled_until[track],
            3 | 4 => &mut core.stalled_until,
            5 | 6 => &mut core.io.outbox.arrivals[sim.index(0..shards + 1)],
            _ => &mut self.catalog_outbox.arrivals[sim.index(0..shards)],
        };
        *stalled_until = until.max(*stalled_until);
    }

    pub fn pipes(&self) -> impl Iterator<Item = &Rc<Pipe>> {
        self.cores.iter().flat_map(|core| core.io.pipes.values())
    }

    pub fn begin_stop(&self) {
        self.sim.soon(Event::Broker(BrokerEvent::Envelope(0, boot::admin_mail(ToShard::Stop))));
    }

    pub fn has_stopped(&self) -> bool {
        self.cores.iter().all(|core| core.shard.has_stopped())
    }

    /// Whether it has no client, and nothing is stalled or on its way.
    pub fn is_deserted(&self) -> bool {
        use BrokerEvent::{Accept, Arrive, CatalogTurn, Envelope, ToCatalog};
        let is_travelling = |event: &Event| {
            matches!(
                event,
                Event::Broker(Accept(_) | Arrive(..) | CatalogTurn | Envelope(..) | ToCatalog(_))
            )
        };
        let is_free = |core: &Core| {
            let stalls = core.disk_stalled_until.iter().chain([&core.stalled_until]);
            core.io.pipes.is_empty() && stalls.max() < Some(&self.sim.now())
        };
        self.cores.iter().all(is_free) && !self.sim.has_event(is_travelling)
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.cores.iter().map(|core| &core.shard)
    }

    /// How many commands have crossed between shards.
    pub fn commands(&self) -> usize {
        self.cores.iter().map(|core| core.io.outbox.commands).sum()
    }

    pub fn end(self, disk: &mut Disk) {
        for core in &self.cores {
            (0..3).filter_map(|track| core.next_step(track)).for_each(|step| disk.interrupt(step));
            let leaving = core.io.leaving.iter().map(|(_, pipe)| pipe);
            core.io.pipes.values().chain(leaving).for_each(|pipe| pipe.close(&self.sim));
        }
    }
}
