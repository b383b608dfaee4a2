//! One life of the broker: the real shards and catalog, driven as the event loop drives them.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::rc::Rc;

use bytes::Bytes;
use leveret::catalog::Catalog;
use leveret::config::TICK_MS;
use leveret::ids::{ConnectionAddr, ShardId};
use leveret::letter::{Mail, ToCatalog};
use leveret::shard::{Driver, Shard};
use leveret::store::{Job, Purpose, RecoveryError, Step};

use crate::boot;
use crate::disk::Disk;
use crate::pipe::Pipe;
use crate::sim::{BrokerEvent, Event, SECOND, Sim, trace};

/// What one thread has sent. Mail keeps its order only between two threads.
struct Outbox {
    /// When the last mail arrives at each shard, and then at the catalog.
    arrivals: Vec<u64>,
    letters: usize,
}

impl Outbox {
    fn post(&mut self, sim: &Sim, receiver: usize, event: BrokerEvent) {
        let arrival = &mut self.arrivals[receiver];
        *arrival = (sim.now() + sim.latency()).max(*arrival);
        sim.schedule(*arrival, Event::Broker(event));
    }

    fn send(&mut self, sim: &Sim, shard: ShardId, mail: Mail) {
        self.letters += boot::count_letters(&mail);
        self.post(sim, shard.index(), BrokerEvent::Mail(shard.index(), mail));
    }
}

/// A shard's surroundings.
struct Io {
    sim: Rc<Sim>,
    index: usize,
    outbox: Outbox,
    pipes: BTreeMap<ConnectionAddr, Rc<Pipe>>,
    readable: Vec<ConnectionAddr>,
    /// Each track's jobs, and how many steps of the first have been taken.
    tracks: [(VecDeque<Job>, usize); 3],
    done: Vec<(Purpose, io::Result<Bytes>)>,
    /// The last thing that the shard did.
    output: Option<&'static str>,
}

impl Driver for Io {
    fn write(&mut self, connection: ConnectionAddr, slices: &[IoSlice]) -> usize {
        self.output = Some("wrote to a socket");
        self.pipes[&connection].write(&self.sim, slices)
    }

    fn resume_reading(&mut self, connection: ConnectionAddr) {
        self.output = Some("resumed reading");
        self.readable.push(connection);
    }

    fn close(&mut self, connection: ConnectionAddr) {
        self.output = Some("closed a socket");
        self.pipes.remove(&connection).expect("a socket is closed once").close(&self.sim);
    }

    fn send(&mut self, shard: ShardId, mail: Mail) {
        self.output = Some("sent mail");
        self.outbox.send(&self.sim, shard, mail);
    }

    fn tell_catalog(&mut self, letters: Vec<ToCatalog>) {
        self.output = Some("wrote to the catalog");
        self.outbox.post(&self.sim, self.sim.shards.get(), BrokerEvent::ToCatalog(letters));
    }

    fn start(&mut self, job: Job) {
        self.output = Some("started a disk job");
        let track = job.track() as usize;
        if self.tracks[track].0.is_empty() {
            self.sim.soon(Event::Broker(BrokerEvent::Disk(self.index, track)));
        }
        self.tracks[track].0.push_back(job);
    }
}

struct Core {
    shard: Shard,
    io: Io,
    /// When its next turn is. Any other `Turn` on the agenda is void.
    turn_at: u64,
    stalled_until: u64,
    /// By track.
    disk_stalled_until: [u64; 3],
    next_inspection_ms: u64,
}

impl Core {
    fn wake(&mut self, at: u64) {
        let at = at.max(self.stalled_until);
        if at < self.turn_at {
            self.turn_at = at;
            self.io.sim.schedule(at, Event::Broker(BrokerEvent::Turn(self.io.index)));
        }
    }

    fn wake_soon(&mut self) {
        self.wake(self.io.sim.now() + self.io.sim.latency());
    }

    fn turn(&mut self, sim: &Sim, disk: &Disk) {
        let (shard, io, now_ms) = (&mut self.shard, &mut self.io, sim.clock_ms());
        shard.set_time(now_ms);
        if now_ms >= self.next_inspection_ms {
            self.next_inspection_ms = now_ms + TICK_MS;
            shard.set_free_disk(disk.free_bytes());
            let dead =
                io.pipes.iter().filter(|it| it.1.is_paused.get() && it.1.client_has_left.get());
            dead.for_each(|(&addr, _)| shard.lose_if_blocked(addr));
        }
        for (purpose, outcome) in io.done.drain(..) {
            shard.complete(purpose, outcome);
            shard.set_free_disk(disk.free_bytes());
        }
        for addr in std::mem::take(&mut io.readable) {
            let Some(pipe) = io.pipes.get(&addr) else { continue };
            pipe.is_paused.set(!shard.wants_input(addr));
            let mut count = 0;
            if !pipe.is_paused.get() {
                shard.read(addr, |buffer| pipe.read(sim, buffer).inspect(|&read| count = read));
            }
            io.readable.extend((count > 0).then_some(addr));
        }
        shard.turn(io);

        // The next tick would hide a lost wake-up, so a turn that is not due must find no work.
        if sim.plan.checks_deadlines && shard.deadline_ms() > now_ms && !shard.has_stopped() {
            io.output = None;
            shard.turn(io);
            assert_eq!(io.output, None, "shard {} would have slept with work to do", io.index);
        }
        match sim.time_of(shard.deadline_ms()) {
            at if at > sim.now() && io.readable.is_empty() => self.wake(at),
            _ => self.wake_soon(),
        }
    }

    fn next_step(&self, track: usize) -> Option<&Step> {
        let (jobs, taken) = &self.io.tracks[track];
        jobs.front().map(|job| &job.steps[*taken])
    }

    fn take_step(&mut self, sim: &Sim, track: usize, disk: &mut Disk) {
        let step = self.next_step(track).expect("a track with an event has a job");
        let outcome = disk.take(step);
        trace!(sim, "{} {:?}", describe(step), outcome.as_ref().err().map(io::Error::kind));
        let (jobs, taken) = &mut self.io.tracks[track];
        *taken += 1;
        let ended = jobs.pop_front_if(|job| outcome.is_err() || *taken == job.steps.len());
        if !jobs.is_empty() {
            sim.soon(Event::Broker(BrokerEvent::Disk(self.io.index, track)));
        }
        if let Some(job) = ended {
            *taken = 0;
            self.io.done.push((job.purpose, outcome));
            self.wake_soon();
        }
    }
}

fn describe(step: &Step) -> String {
    match step {
        Step::Write { file, offset, bytes } => format!("write {file} {offset}+{}", bytes.len()),
        Step::Read { file, offset, bytes } => format!("read {file} {offset}+{bytes}"),
        Step::Sync(file) => format!("sync {file}"),
        Step::SyncFolder => "sync the folder".into(),
        Step::Remove(file) => format!("remove {file}"),
    }
}

/// Ends the process just before a disk step: the one after this many that are counted.
#[derive(Clone, Copy)]
pub struct Fuse {
    pub steps: u64,
    pub counts: fn(&Step) -> bool,
}

pub struct Process {
    sim: Rc<Sim>,
    cores: Vec<Core>,
    catalog: Catalog,
    catalog_inbox: Vec<ToCatalog>,
    catalog_outbox: Outbox,
    pub fuse: Option<Fuse>,
    pub has_crashed: bool,
}

impl Process {
    pub fn start(sim: &Rc<Sim>, disk: &mut Disk) -> Result<Self, RecoveryError> {
        let (catalog, shards) = boot::start(sim, disk)?;
        let outbox = || Outbox { arrivals: vec![0; sim.shards.get() + 1], letters: 0 };
        let cores = shards.into_iter().enumerate().map(|(index, shard)| {
            let (pipes, readable, tracks, done, output) = Default::default();
            let (sim, outbox) = (sim.clone(), outbox());
            Core {
                shard,
                io: Io { sim, index, outbox, pipes, readable, tracks, done, output },
                turn_at: u64::MAX,
                stalled_until: 0,
                disk_stalled_until: [0; 3],
                next_inspection_ms: 0,
            }
        });
        let mut process = Self {
            sim: sim.clone(),
            cores: cores.collect(),
            catalog,
            catalog_inbox: Vec::new(),
            catalog_outbox: outbox(),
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
            BrokerEvent::Mail(index, mail) => {
                self.cores[index].shard.receive(mail);
                self.cores[index].wake_soon();
            }
            BrokerEvent::ToCatalog(letters) => {
                self.catalog_inbox.extend(letters);
                sim.soon(Event::Broker(BrokerEvent::CatalogTurn));
            }
            BrokerEvent::CatalogTurn if self.catalog_inbox.is_empty() => {}
            BrokerEvent::CatalogTurn => self.run_catalog(disk),
            BrokerEvent::CatalogUpkeep => {
                sim.schedule(sim.now() + SECOND, Event::Broker(BrokerEvent::CatalogUpkeep));
                self.run_catalog(disk);
            }
            BrokerEvent::Turn(index) => {
                let core = &mut self.cores[index];
                if core.turn_at == sim.now() && !core.shard.has_stopped() {
                    core.turn_at = u64::MAX;
                    match core.stalled_until > sim.now() {
                        true => core.wake_soon(),
                        false => core.turn(sim, disk),
                    }
                }
            }
            BrokerEvent::Disk(index, track) => self.step_disk(index, track, disk),
            BrokerEvent::Accept(pipe) => {
                let core = &mut self.cores[pipe.shard];
                let addr = boot::accept(&mut core.shard);
                pipe.addr.set(Some(addr));
                core.io.pipes.insert(addr, pipe.clone());
                self.handle(BrokerEvent::Readable(pipe), disk);
            }
            BrokerEvent::Readable(pipe) => {
                self.cores[pipe.shard].io.readable.extend(pipe.addr.get());
                self.cores[pipe.shard].wake_soon();
            }
            BrokerEvent::Writable(pipe) => {
                if let (Some(addr), true) = (pipe.addr.get(), pipe.is_full.take()) {
                    self.cores[pipe.shard].shard.writable(addr);
                    self.cores[pipe.shard].wake_soon();
                }
            }
        }
    }

    fn run_catalog(&mut self, disk: &mut Disk) {
        let letters = std::mem::take(&mut self.catalog_inbox);
        letters.iter().for_each(|letter| trace!(self.sim, "catalog: {letter:?}"));
        let send = |shard, mail| self.catalog_outbox.send(&self.sim, shard, mail);
        boot::run_catalog(&mut self.catalog, letters, disk, send);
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
                if let (&Step::Sync(file), true) = (step, sim.percent(30)) {
                    trace!(sim, "syncing {file} fails");
                    disk.fail_sync(file);
                }
                return self.has_crashed = true;
            }
            fuse.steps -= 1;
        }
        core.take_step(sim, track, disk);
    }

    /// After a jump of the clock, timers are due at other times.
    pub fn wake_all(&mut self) {
        self.cores.iter_mut().for_each(Core::wake_soon);
    }

    /// Stalls a shard, one of its disk tracks, or its mail to one receiver.
    pub fn stall_something(&mut self, until: u64) {
        let core = &mut self.cores[self.sim.index(0..self.sim.shards.get())];
        let stalled_until = match self.sim.index(0..7) {
            track @ 0..3 => &mut core.disk_stalled_until[track],
            3 | 4 => &mut core.stalled_until,
            _ => &mut core.io.outbox.arrivals[self.sim.index(0..self.sim.shards.get() + 1)],
        };
        *stalled_until = until.max(*stalled_until);
    }

    pub fn begin_stop(&self) {
        self.sim.soon(Event::Broker(BrokerEvent::Mail(0, boot::stop_mail())));
    }

    pub fn has_stopped(&self) -> bool {
        self.cores.iter().all(|core| core.shard.has_stopped())
    }

    /// Whether it has no client, and nothing is stalled or on its way.
    pub fn is_deserted(&self) -> bool {
        use BrokerEvent::{Accept, CatalogTurn, Mail, ToCatalog};
        let is_travelling = |event: &Event| {
            matches!(event, Event::Broker(Accept(_) | CatalogTurn | Mail(..) | ToCatalog(_)))
        };
        let is_free = |core: &Core| {
            let stalls = core.disk_stalled_until.iter().chain([&core.stalled_until]);
            core.io.pipes.is_empty() && stalls.max() < Some(&self.sim.now())
        };
        self.cores.iter().all(is_free) && !self.sim.has_event(is_travelling)
    }

    pub fn residue(&self) -> Option<String> {
        self.cores.iter().find_map(|core| boot::residue(&core.shard))
    }

    /// How many letters have crossed between shards.
    pub fn letters(&self) -> usize {
        self.cores.iter().map(|core| core.io.outbox.letters).sum()
    }

    pub fn end(self, disk: &mut Disk) {
        for core in &self.cores {
            (0..3).filter_map(|track| core.next_step(track)).for_each(|step| disk.interrupt(step));
            core.io.pipes.values().for_each(|pipe| pipe.close(&self.sim));
        }
    }
}
