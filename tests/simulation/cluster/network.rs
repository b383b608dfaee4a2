//! The links between nodes, as `runtime::links` makes them behave: ordered lanes that stall, break
//! and come back, with reliable packets that outlast a break.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use leveret::base::encoding::{decode, encode};
use leveret::command::cluster::{Body, LinkEvent, Packet, Process, Route, ShardPacket, ToOrigin};

use super::ClusterEvent;
use crate::sim::{Event, SECOND, Sim};

/// A link is broken once it has been silent for this long.
const SILENCE_MAX: u64 = 2 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub from: Process,
    pub to: Process,
    is_bulk: bool,
}

#[derive(Default)]
struct InFlight {
    packets: VecDeque<(Route, Bytes)>,
    is_moving: bool,
}

/// What a process knows of the process of another machine.
struct Link {
    peer: Process,
    is_up: bool,
    is_known_dead: bool,
    silent_since: Option<u64>,
}

/// How a machine looks from another.
#[derive(Clone, Copy)]
pub enum Sight {
    Silent,
    /// Its address refuses connections.
    Refusing,
    Answering(Process),
}

#[derive(Default)]
pub struct Network {
    lanes: BTreeMap<Lane, InFlight>,
    /// By a process and a machine.
    links: BTreeMap<(Process, usize), Link>,
    forgotten: BTreeSet<(Process, Process)>,
}

impl Network {
    fn links_of(&self, process: Process) -> impl Iterator<Item = &Link> {
        self.links.range((process, 0)..=(process, usize::MAX)).map(|(_, link)| link)
    }

    pub fn send(&mut self, sim: &Sim, from: Process, route: Route, packet: &Packet) {
        if let Packet::Shard(ShardPacket { body: Body::ToOrigin(_, ToOrigin::Resign), .. }) = packet
        {
            sim.history.borrow_mut().resignations += 1;
        }
        let to = match route {
            Route::Control(node) | Route::Bulk(node) => {
                self.links_of(from).find(|it| it.is_up && it.peer.node == node).map(|it| it.peer)
            }
            Route::Reliable(to) => Some(to).filter(|&to| !self.forgotten.contains(&(from, to))),
        };
        let Some(to) = to else { return };
        let lane = Lane { from, to, is_bulk: !matches!(route, Route::Control(_)) };
        let in_flight = self.lanes.entry(lane).or_default();
        in_flight.packets.push_back((route, encode(packet)));
        in_flight.move_soon(sim, lane);
    }

    /// Some of the packets at the front of a lane.
    pub fn take_arrived(&mut self, sim: &Sim, lane: Lane) -> Vec<Packet> {
        let is_open = self
            .links_of(lane.from)
            .any(|it| it.peer == lane.to && it.is_up && it.silent_since.is_none());
        let Some(in_flight) = self.lanes.get_mut(&lane) else { return Vec::new() };
        in_flight.is_moving = false;
        if !is_open {
            return Vec::new();
        }
        let count = sim.fragment(in_flight.packets.len());
        let arrived = in_flight
            .packets
            .drain(..count)
            .map(|(_, it)| decode(&it).expect("a sound packet"))
            .collect();
        in_flight.move_soon(sim, lane);
        arrived
    }

    pub fn forget(&mut self, from: Process, gone: Process) {
        self.forgotten.insert((from, gone));
        self.retain(from, gone, |route| !matches!(route, Route::Reliable(_)));
    }

    fn retain(&mut self, from: Process, to: Process, is_kept: impl Fn(Route) -> bool) {
        for is_bulk in [false, true] {
            self.lanes
                .entry(Lane { from, to, is_bulk })
                .or_default()
                .packets
                .retain(|it| is_kept(it.0));
        }
    }

    /// What it had sent, and has not arrived, is lost.
    pub fn end(&mut self, process: Process) {
        self.lanes.retain(|lane, _| lane.from != process);
        self.links.retain(|&(own, _), _| own != process);
    }

    /// Breaks one process's link. Returns what it is told.
    pub fn reset(&mut self, own: Process, machine: usize) -> Option<LinkEvent> {
        let link = self.links.get_mut(&(own, machine)).filter(|it| it.is_up)?;
        link.is_up = false;
        let process = link.peer;
        self.retain(own, process, |route| matches!(route, Route::Reliable(_)));
        Some(LinkEvent::Down { process, is_dead: false })
    }

    /// Brings a link in line with what is there. Returns what its process is told.
    pub fn observe(
        &mut self,
        sim: &Sim,
        own: Process,
        machine: usize,
        sight: Sight,
    ) -> Vec<LinkEvent> {
        let mut events = Vec::new();
        match (self.links.get_mut(&(own, machine)), sight) {
            (None, _) => {}
            (Some(link), Sight::Silent) => {
                if sim.now() >= *link.silent_since.get_or_insert(sim.now()) + SILENCE_MAX {
                    events.extend(self.reset(own, machine));
                }
            }
            (Some(link), Sight::Answering(peer)) if peer == link.peer => link.silent_since = None,
            (Some(link), _) if !link.is_known_dead => {
                (link.is_up, link.is_known_dead) = (false, true);
                events.push(LinkEvent::Down { process: link.peer, is_dead: true });
            }
            (Some(_), _) => {}
        }
        if let Sight::Answering(peer) = sight {
            if self.links.get(&(own, machine)).is_none_or(|it| !it.is_up) {
                self.links.insert(
                    (own, machine),
                    Link { peer, is_up: true, is_known_dead: false, silent_since: None },
                );
                events.push(LinkEvent::Up(peer));
            }
            for is_bulk in [false, true] {
                let lane = Lane { from: own, to: peer, is_bulk };
                self.lanes.get_mut(&lane).into_iter().for_each(|it| it.move_soon(sim, lane));
            }
        }
        events
    }
}

impl InFlight {
    fn move_soon(&mut self, sim: &Sim, lane: Lane) {
        if !self.packets.is_empty() && !std::mem::replace(&mut self.is_moving, true) {
            sim.schedule(
                sim.now() + 50 + sim.latency(),
                Event::Cluster(ClusterEvent::Arrival(lane)),
            );
        }
    }
}
