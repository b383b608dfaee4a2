//! Whole clusters in one thread: the real shards and catalogs, openraft included, on machines that
//! crash, pause and lose their disks, and links that stall and break.

mod catalog;
mod faults;
mod network;
mod node;
pub mod scenario;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use leveret::catalog::cluster::Standing;
use leveret::command::cluster::{LinkEvent, Packet, Process};
use leveret::shard::Shard;
use leveret::topology::Copies;
use leveret::topology::roster::Roster;

use self::network::{Lane, Network, Sight};
use self::node::Node;
use crate::disk::Disk;
use crate::plan::Weather;
use crate::sim::{BrokerEvent, Event, MS, SECOND, Sim, trace};

/// How often links are dialled, and nodes started and stopped.
const TEND_INTERVAL: u64 = 50 * MS;

pub enum ClusterEvent {
    Tend,
    Arrival(Lane),
    /// For the process to which the event belongs.
    Node(NodeEvent),
}

pub enum NodeEvent {
    CatalogTurn,
    Link(LinkEvent),
    Packet(Process, Packet),
}

pub struct Cluster {
    sim: Rc<Sim>,
    nodes: Vec<Node>,
    network: Network,
    /// Until when nothing passes between two machines, of which the lower is first.
    cuts: BTreeMap<(usize, usize), u64>,
    /// The processes that have ended or been dropped. What their clients had sent last may be lost.
    lost: BTreeSet<Process>,
    /// Whether a disk has been lost, damaged or put back to an earlier state.
    has_spoilt_disk: bool,
    /// An earlier state of the victim's disk, and the generation that it has at most.
    snapshot: Option<(Disk, u64)>,
    /// The machine that the operator has asked to remove.
    removed: Option<usize>,
}

fn note_loss(sim: &Sim, node: &Node) {
    let (tick, history) = (sim.timestamp().tick, &mut *sim.history.borrow_mut());
    history.loss_ticks.push(tick);
    let is_home = |name| node.process().is_some_and(|it| it.find_queue(name).is_some());
    let queues =
        sim.plan.queues.iter().enumerate().filter(|(_, it)| it.has_one_copy && is_home(&it.name));
    history.lost_homes.extend(queues.map(|(queue, _)| (queue, tick)));
}

impl Cluster {
    pub fn new(sim: &Rc<Sim>) -> Self {
        let nodes = (0..sim.plan.nodes)
            .map(|index| Node::new(sim, index, Disk::new(sim.clone())))
            .collect();
        let (network, cuts, lost, has_spoilt_disk, snapshot, removed) = Default::default();
        sim.soon(Event::Cluster(ClusterEvent::Tend));
        Self { sim: sim.clone(), nodes, network, cuts, lost, has_spoilt_disk, snapshot, removed }
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.nodes.iter().filter_map(Node::process).flat_map(|process| process.shards())
    }

    /// Whether every node that is not down for good serves, and knows that just those do. If none
    /// is missing, every group must have its members too, with sound copies, and a leader.
    fn is_settled(&self) -> bool {
        let up =
            || self.nodes.iter().filter(|node| node.id().is_some() || node.start_at != u64::MAX);
        let serving = BTreeSet::from_iter(up().filter_map(Node::id));
        let is_whole = self
            .nodes
            .iter()
            .enumerate()
            .all(|(index, it)| it.id().is_some() || self.removed == Some(index));
        let overview = up().find_map(Node::process).map(|it| it.catalog.member.overview());
        let groups = overview.into_iter().flat_map(|it| it.statuses).flat_map(|it| it.1.groups);
        let served = BTreeSet::from_iter(groups.filter(|it| it.is_serving).map(|it| it.id));
        let has_settled = |roster: &Roster| {
            let is_sound = |it: &Copies| !roster.nodes.keys().any(|&node| it.is_damaged(node));
            roster.staying_nodes().count() == roster.nodes.len()
                && !self.shards().any(Shard::has_found_damage)
                && roster.replicated_groups().all(|(id, _)| served.contains(&id))
                && roster
                    .replicated_groups()
                    .all(|(_, it)| it.unsettled_epoch().is_none() && is_sound(it))
        };
        up().all(|node| {
            let roster = node.process().map(|it| &it.catalog.io.roster);
            node.serves()
                && node.paused_until < self.sim.now()
                && roster.is_some_and(|it| {
                    BTreeSet::from_iter(Process::all_serving(it)) == serving
                        && (!is_whole || has_settled(it))
                })
        })
    }

    pub fn handle(&mut self, event: Event) {
        let sim = self.sim.clone();
        let owner = match &event {
            Event::Fault => return faults::inject(self),
            Event::Cluster(ClusterEvent::Tend) => return self.tend(),
            &Event::Cluster(ClusterEvent::Arrival(lane)) => {
                for packet in self.network.take_arrived(&sim, lane) {
                    self.deliver(
                        lane.to,
                        Event::Cluster(ClusterEvent::Node(NodeEvent::Packet(lane.from, packet))),
                    );
                }
                return;
            }
            Event::Broker(BrokerEvent::Accept(socket)) => {
                socket.process.set(socket.process.get().or_else(|| self.any_serving()));
                let is_refused =
                    !self.nodes.iter().any(|it| it.serves() && it.id() == socket.process.get());
                if is_refused {
                    return socket.close(&sim);
                }
                socket.process.get()
            }
            Event::Broker(BrokerEvent::Readable(socket) | BrokerEvent::Writable(socket)) => {
                socket.process.get()
            }
            Event::Broker(BrokerEvent::AdminRequest(name, _)) => self
                .nodes
                .iter()
                .find(|it| it.process().is_some_and(|it| it.find_queue(name).is_some()))
                .and_then(Node::id),
            _ => sim.process.get().or_else(|| self.any_serving()),
        };
        owner.into_iter().zip([event]).for_each(|(owner, event)| self.deliver(owner, event));
    }

    fn any_serving(&self) -> Option<Process> {
        let serving = Vec::from_iter(self.nodes.iter().filter(|it| it.serves()).map(Node::id));
        if serving.is_empty() { None } else { self.sim.pick(&serving) }
    }

    fn deliver(&mut self, to: Process, event: Event) {
        let Some(node) = self.nodes.iter_mut().find(|it| it.id() == Some(to)) else {
            if let Event::Broker(BrokerEvent::Accept(socket)) = event {
                socket.close(&self.sim);
            }
            return;
        };
        // What has waited for the end of a pause comes before what is new at that moment.
        if node.paused_until > self.sim.now() {
            self.sim.process.set(Some(to));
            return self.sim.schedule(node.paused_until, event);
        }
        node.enter(&mut self.network, |node| match event {
            Event::Broker(event) => node.handle_broker(event),
            Event::Cluster(ClusterEvent::Node(event)) => node.handle(event),
            _ => unreachable!("it is for no node"),
        });
    }

    fn tend(&mut self) {
        let sim = self.sim.clone();
        sim.schedule(sim.now() + TEND_INTERVAL, Event::Cluster(ClusterEvent::Tend));
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            if node.paused_until > sim.now() {
                continue;
            }
            match node.standing().cloned() {
                Some(Standing::Refused(_)) if self.removed == Some(index) => {
                    self.end(index, true, u64::MAX)
                }
                Some(Standing::Refused(reason)) => panic!("node {index} is refused: {reason}"),
                Some(Standing::Outdated) => {
                    assert!(node.is_spoilt, "node {index} has its latest disk, and is outdated");
                    self.end(index, true, 0);
                    self.nodes[index].wipe();
                }
                Some(Standing::Dropped(reason))
                    if self.lost.insert(node.id().expect("it runs")) =>
                {
                    trace!(sim, "node {index} is dropped: {reason}");
                    note_loss(&sim, node);
                    let may_be = [Some(Weather::Storm), Some(Weather::OneVictim(index))]
                        .contains(&sim.plan.weather);
                    assert!(may_be, "node {index} was sound, and is dropped, as {reason}");
                    node.enter(&mut self.network, Node::begin_stop);
                }
                _ if node.has_stopped() => self.end(
                    index,
                    true,
                    if sim.is_fault_free.get() { 0 } else { sim.log_uniform(SECOND) },
                ),
                _ if node.id().is_none() && sim.now() >= node.start_at => {
                    node.enter(&mut self.network, |it| it.start(sim.pick(&[1, 1, 2, 3])))
                }
                _ => {
                    let mut statuses = Vec::new();
                    node.enter(&mut self.network, |it| statuses = it.advance_formation());
                    statuses
                        .iter()
                        .zip(node.id().into_iter().cycle())
                        .for_each(|((route, it), own)| self.network.send(&sim, own, *route, it));
                }
            }
        }
        self.observe_links();
    }

    fn observe_links(&mut self) {
        let count = self.nodes.len();
        for (own, other) in (0..count).flat_map(|own| (0..count).map(move |other| (own, other))) {
            let Some(id) = self.nodes[own].id().filter(|_| own != other) else { continue };
            let cut_until = self.cuts.get(&(own.min(other), own.max(other))).copied().unwrap_or(0);
            let silent_until =
                cut_until.max(self.nodes[own].paused_until).max(self.nodes[other].paused_until);
            let sight = match self.nodes[other].id() {
                _ if silent_until > self.sim.now() || !self.nodes[other].is_powered() => {
                    Sight::Silent
                }
                Some(peer) => Sight::Answering(peer),
                None => Sight::Refusing,
            };
            for event in self.network.observe(&self.sim, id, other, sight) {
                self.tell(id, event);
            }
        }
    }

    fn tell(&mut self, to: Process, event: LinkEvent) {
        self.deliver(to, Event::Cluster(ClusterEvent::Node(NodeEvent::Link(event))));
    }

    /// The node starts again after `pause`.
    fn end(&mut self, index: usize, is_powered: bool, pause: u64) {
        let node = &mut self.nodes[index];
        let Some(id) = node.id() else { return };
        note_loss(&self.sim, node);
        node.enter(&mut self.network, |it| it.end(is_powered));
        node.start_at = self.sim.now().saturating_add(pause);
        self.network.end(id);
        self.lost.insert(id);
        self.observe_links();
    }
}
