//! A node's catalog, driven as its thread drives it.

use std::rc::Rc;

use leveret::base::ids::ShardId;
use leveret::catalog::cluster::{Driver, Formation, Member};
use leveret::catalog::{Storage, Write};
use leveret::command::cluster::{LinkEvent, Packet, Process, Route};
use leveret::command::{Envelope, ToCatalog};
use leveret::topology::roster::Roster;

use super::{ClusterEvent, NodeEvent};
use crate::disk::Disk;
use crate::process::CatalogThread;
use crate::sim::{Event, MS, SECOND, Sim, trace};

#[derive(Default)]
pub struct Io {
    envelopes: Vec<(ShardId, Envelope)>,
    pub packets: Vec<(Route, Packet)>,
    /// The commit under way, and when the disk has it once that is known.
    commit: Option<(Vec<Write>, Option<u64>)>,
    pub gone: Vec<Process>,
    pub roster: Roster,
}

impl Driver for Io {
    fn send(&mut self, shard: ShardId, envelope: Envelope) {
        self.envelopes.push((shard, envelope));
    }

    fn send_to_node(&mut self, route: Route, packet: Packet) {
        self.packets.push((route, packet));
    }

    fn commit(&mut self, writes: Vec<Write>) {
        assert!(self.commit.replace((writes, None)).is_none(), "two commits are under way");
    }

    fn follow_roster(&mut self, old: &Roster, new: &Roster) {
        self.gone.extend(Process::all_serving(old).filter(|it| !it.serves_in(new)));
        self.roster = new.clone();
    }
}

pub struct NodeCatalog {
    sim: Rc<Sim>,
    pub member: Member,
    pub io: Io,
    pub link_events: Vec<LinkEvent>,
    /// When its next turn is due.
    turn_at: u64,
}

impl NodeCatalog {
    pub fn start(sim: &Rc<Sim>, formation: Formation, link_events: Vec<LinkEvent>) -> Self {
        let mut io = Io::default();
        let member = Member::start(formation, usize::MAX, sim.clock_ms(), &mut io)
            .expect("the catalog is sound");
        Self { sim: sim.clone(), member, io, link_events, turn_at: 0 }
    }

    pub fn wake(&mut self, at: u64) {
        if at < self.turn_at || self.turn_at <= self.sim.now() {
            self.turn_at = at;
            self.sim.schedule(at, Event::Cluster(ClusterEvent::Node(NodeEvent::CatalogTurn)));
        }
    }

    pub fn is_due(&self) -> bool {
        self.turn_at <= self.sim.now()
    }

    /// A crash may come after the disk has a commit, and before the catalog hears of that.
    pub fn end(&mut self, disk: &mut Disk) {
        if let Some((writes, _)) = self.io.commit.take().filter(|_| self.sim.percent(50)) {
            _ = disk.commit(&writes);
        }
    }
}

impl CatalogThread for NodeCatalog {
    fn run(
        &mut self,
        commands: Vec<ToCatalog>,
        disk: &mut Disk,
        mut send: impl FnMut(ShardId, Envelope),
    ) {
        let Self { sim, member, io, link_events, .. } = self;
        member.set_time(sim.clock_ms());
        if let Some((writes, _)) = io.commit.take_if(|it| it.1.is_some_and(|at| at <= sim.now())) {
            match disk.commit(&writes) {
                Ok(()) => member.finish_commit(io),
                Err(_) => io.commit = Some((writes, Some(sim.now() + SECOND))),
            }
        }
        for event in link_events.drain(..) {
            if !matches!(event, LinkEvent::Received(..)) {
                trace!(sim, "link: {event:?}");
            }
            member.note_link(event, io);
        }
        commands.into_iter().for_each(|command| member.handle(command));
        member.turn(io);
        io.envelopes.drain(..).for_each(|(shard, envelope)| send(shard, envelope));
        let stored_at = io
            .commit
            .as_mut()
            .map(|it| *it.1.get_or_insert_with(|| sim.now() + MS / 10 + sim.latency()));
        let at =
            sim.time_of(member.deadline_ms()).min(stored_at.unwrap_or(u64::MAX)).max(sim.now() + 1);
        self.wake(at);
    }
}
