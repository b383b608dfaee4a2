//! One machine of a cluster: its disk, its clock, and its process from a start to an exit.

use std::rc::Rc;
use std::sync::Arc;

use leveret::base::limits::BACKUP_PAUSE_MS;
use leveret::catalog::Defaults;
use leveret::catalog::cluster::{Formation, Profile, Standing};
use leveret::command::cluster::{
    CatalogPacket, LinkEvent, News, Packet, Process as ProcessId, Route,
};
use leveret::command::{AdminRequest, Envelope, Responder, ToShard};
use leveret::store::RecoveryError;

use super::NodeEvent;
use super::catalog::NodeCatalog;
use super::network::Network;
use crate::boot;
use crate::disk::Disk;
use crate::process::Process;
use crate::sim::{BrokerEvent, Event, SECOND, Sim, trace};

/// As long as the real broker gives a stop.
const STOP_TIMEOUT: u64 = 20 * SECOND;

enum Life {
    Down {
        is_powered: bool,
    },
    /// With what the links have said so far.
    Forming(Box<Formation>, Vec<LinkEvent>),
    Running(Box<Process<NodeCatalog>>, ProcessId),
}

pub struct Node {
    sim: Rc<Sim>,
    index: usize,
    pub disk: Disk,
    /// Whether that is damaged or outdated.
    pub is_spoilt: bool,
    life: Life,
    cores: usize,
    clock_lead_ms: u64,
    pub paused_until: u64,
    stopping_since: Option<u64>,
    /// When it starts, if it is down.
    pub start_at: u64,
}

impl Node {
    pub fn new(sim: &Rc<Sim>, index: usize, disk: Disk) -> Self {
        let (life, clock_lead_ms) = (Life::Down { is_powered: true }, sim.pick(&[0, 0, 3, 40_000]));
        let start_at = sim.now() + sim.log_uniform(SECOND / 2);
        Self {
            sim: sim.clone(),
            index,
            disk,
            is_spoilt: false,
            life,
            cores: 0,
            clock_lead_ms,
            paused_until: 0,
            stopping_since: None,
            start_at,
        }
    }

    pub fn id(&self) -> Option<ProcessId> {
        match &self.life {
            Life::Down { .. } => None,
            Life::Forming(formation, _) => Some(formation.process()),
            Life::Running(_, id) => Some(*id),
        }
    }

    pub fn is_powered(&self) -> bool {
        !matches!(self.life, Life::Down { is_powered: false })
    }

    pub fn process(&self) -> Option<&Process<NodeCatalog>> {
        if let Life::Running(process, _) = &self.life { Some(process) } else { None }
    }

    pub fn standing(&self) -> Option<&Standing> {
        self.process().map(|it| it.catalog.member.standing())
    }

    pub fn serves(&self) -> bool {
        self.standing() == Some(&Standing::Serving) && self.stopping_since.is_none()
    }

    /// The generation that it has last heard of a process.
    pub fn generation_of(&self, process: ProcessId) -> Option<u64> {
        let statuses = self.process()?.catalog.member.overview().statuses;
        statuses.into_iter().find(|it| it.0 == process).map(|it| it.1.generation)
    }

    /// It is down.
    pub fn wipe(&mut self) {
        trace!(self.sim, "node {} gets an empty disk", self.index);
        (self.disk, self.is_spoilt) = (Disk::new(self.sim.clone()), false);
    }

    /// Has `act` run as this node's process, and sends the packets that it has made.
    pub fn enter(&mut self, network: &mut Network, act: impl FnOnce(&mut Self)) {
        let sim = self.sim.clone();
        let shards = sim.shards.replace(self.cores);
        sim.process.set(self.id());
        sim.clock_lead_ms.set(self.clock_lead_ms);
        sim.is_broker_exiting.set(self.stopping_since.is_some());
        act(self);
        if let Life::Running(process, own) = &mut self.life {
            process.catalog.io.gone.drain(..).for_each(|gone| network.forget(*own, gone));
            let packets = std::mem::take(&mut process.catalog.io.packets).into_iter();
            packets
                .chain(process.take_packets())
                .for_each(|(route, it)| network.send(&sim, *own, route, &it));
        }
        sim.shards.set(shards);
        sim.process.set(None);
        sim.clock_lead_ms.set(0);
    }

    /// The rest are called inside [`Node::enter`].
    pub fn start(&mut self, cores: usize) {
        self.disk.clear_faults();
        let (sim, name) = (&self.sim, |index| format!("n{index}"));
        let listed = (0..sim.plan.nodes)
            .chain((self.index >= sim.plan.nodes).then_some(self.index))
            .map(name)
            .collect();
        let (name, address, seed) = (name(self.index), String::new(), sim.number(0..=u64::MAX));
        let profile =
            Profile { name, address, cores: cores as u16, listed, copies: sim.plan.copies, seed };
        let formation = Formation::open(&mut self.disk, profile, Defaults::default())
            .expect("the catalog is sound");
        trace!(sim, "node {} starts as {:?} with {cores} cores", self.index, formation.process());
        sim.process.set(Some(formation.process()));
        sim.shards.set(cores);
        (self.life, self.cores) = (Life::Forming(formation.into(), Vec::new()), cores);
        self.advance_formation();
    }

    /// Returns the statuses to send, if it still waits.
    pub fn advance_formation(&mut self) -> Vec<(Route, Packet)> {
        let (Life::Forming(formation, events), sim) = (&mut self.life, &self.sim) else {
            return Vec::new();
        };
        self.disk.clear_faults();
        if !formation.advance(&mut self.disk).expect("no node is refused") {
            let peers = events
                .iter()
                .filter_map(|it| if let LinkEvent::Up(peer) = it { Some(peer.node) } else { None });
            return peers
                .map(|to| {
                    (
                        Route::Control(to),
                        Packet::Catalog(CatalogPacket::Status(formation.status().into())),
                    )
                })
                .collect();
        }
        let Life::Forming(formation, events) =
            std::mem::replace(&mut self.life, Life::Down { is_powered: true })
        else {
            unreachable!()
        };
        let (id, (topology, placement)) =
            (formation.process(), formation.beginning().expect("the catalog is sound"));
        let shards = boot::recover_shards(sim, &mut self.disk, &topology, placement);
        let mut shards = match shards {
            Ok(shards) => shards,
            Err(RecoveryError::Damage(_)) if self.is_spoilt => {
                self.wipe();
                return Vec::new();
            }
            Err(error) => panic!("node {} does not start: {error}", self.index),
        };
        shards.iter_mut().for_each(|shard| shard.join_cluster(id, sim.number(0..=u64::MAX)));
        let mut process =
            Process::new(sim, NodeCatalog::start(sim, *formation, events), shards, &mut self.disk);
        process.run_catalog(&mut self.disk);
        self.life = Life::Running(process.into(), id);
        Vec::new()
    }

    pub fn handle_broker(&mut self, event: BrokerEvent) {
        if let Life::Running(process, _) = &mut self.life {
            process.handle(event, &mut self.disk);
        }
    }

    pub fn handle(&mut self, event: NodeEvent) {
        let event = match event {
            NodeEvent::Packet(from, Packet::Catalog(packet)) => {
                NodeEvent::Link(LinkEvent::Received(from, packet))
            }
            other => other,
        };
        match (&mut self.life, event) {
            (
                Life::Forming(formation, _),
                NodeEvent::Link(LinkEvent::Received(from, CatalogPacket::Status(status))),
            ) => formation.receive(from.node, *status),
            (
                Life::Forming(_, events),
                NodeEvent::Link(event @ (LinkEvent::Up(_) | LinkEvent::Down { .. })),
            ) => events.push(event),
            (Life::Running(process, _), NodeEvent::Link(event)) => {
                process.catalog.link_events.push(event);
                process.catalog.wake(self.sim.now() + self.sim.latency());
            }
            (Life::Running(process, _), NodeEvent::Packet(from, packet)) => {
                let shard = packet.shard_among(self.cores as u16).expect("it is a shard's").index();
                process.handle(
                    BrokerEvent::Envelope(
                        shard,
                        Envelope::Cluster(News::Received(from, packet).into()),
                    ),
                    &mut self.disk,
                );
            }
            (Life::Running(process, _), NodeEvent::CatalogTurn) if process.catalog.is_due() => {
                process.run_catalog(&mut self.disk)
            }
            _ => {}
        }
    }

    pub fn stall_something(&mut self, until: u64) {
        if let Life::Running(process, _) = &mut self.life {
            process.stall_something(until);
        }
    }

    /// As if another node had begun a backup, and then died.
    pub fn pause_for_backup(&mut self) {
        trace!(self.sim, "node {} pauses its proposals", self.index);
        for shard in 0..self.cores {
            let (pause_ms, responder) = (Some(BACKUP_PAUSE_MS), Responder(Arc::new(drop)));
            let request = ToShard::AdminRequest(AdminRequest::LogPositions { pause_ms, responder });
            self.sim
                .soon(Event::Broker(BrokerEvent::Envelope(shard, boot::admin_envelope(request))));
        }
    }

    pub fn begin_stop(&mut self) {
        if let (Life::Running(process, _), None) = (&mut self.life, self.stopping_since) {
            trace!(self.sim, "node {} begins to stop", self.index);
            self.stopping_since = Some(self.sim.now());
            process.catalog.member.begin_leaving();
            process.run_catalog(&mut self.disk);
            process.begin_stop();
        }
    }

    pub fn has_stopped(&self) -> bool {
        let is_late = self
            .stopping_since
            .is_some_and(|since| self.sim.now() > since.max(self.paused_until) + STOP_TIMEOUT);
        assert!(!is_late || self.sim.plan.fills_disk, "node {} does not stop", self.index);
        is_late || self.process().is_some_and(Process::has_stopped)
    }

    /// Ends the process. Without power the machine is silent, and its disk loses what is not synced.
    pub fn end(&mut self, is_powered: bool) {
        trace!(self.sim, "node {} ends; powered: {is_powered}", self.index);
        self.sim.is_broker_exiting.set(true);
        if let Life::Running(mut process, _) =
            std::mem::replace(&mut self.life, Life::Down { is_powered })
        {
            process.catalog.end(&mut self.disk);
            process.end(&mut self.disk);
        }
        if !is_powered {
            self.disk.lose_power();
        }
        (self.stopping_since, self.paused_until) = (None, 0);
    }
}
