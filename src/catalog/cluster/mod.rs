//! The catalog of a node in a cluster, as a state machine that does no I/O.
//!
//! It is one copy of a Raft group. Its leader checks each request and proposes the changes. Every
//! node stores them and sends them to its shards, and the reply waits until every serving node has.
//! The same log has the [`Roster`], and so says which nodes serve.

mod admission;
mod copy;
mod formation;
mod generations;
mod leader;
mod lease;
mod leaving;
mod local;
mod nodes;
mod peers;
mod requests;
mod shards;
mod state;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;

use self::admission::{Admission, BACKING_MS, Outlook};
use self::copy::{Copy, Outcome};
pub use self::formation::{Formation, Profile};
use self::leader::Leader;
use self::lease::Lease;
pub use self::lease::Standing;
pub use self::leaving::Leaving;
use self::local::LocalView;
use self::peers::Peers;
use self::requests::{OpenRequests, Request};
use self::shards::Shards;
use super::Write;
use super::connections::Connections;
use crate::base::ids::ShardId;
use crate::command::cluster::{
    CatalogPacket, Holder, LinkEvent, News, Overview, Packet, Process, Route, Status, Usage,
};
use crate::command::{Envelope, ToCatalog};
use crate::raft::{Executor, Replica};
use crate::topology::Change;
use crate::topology::roster::Roster;

/// How often a node sends its status.
pub const STATUS_MS: u64 = 200;

const OUTDATED_WITH_ONLY_COPY: &str = "its folder is an older copy, and has queues that no other node has; put the latest folder back, or start it with an empty one, which empties those queues";

/// Where the catalog's output goes. No call blocks.
pub trait Driver {
    fn send(&mut self, shard: ShardId, envelope: Envelope);
    fn send_to_node(&mut self, route: Route, packet: Packet);
    /// Makes all writes durable together, however many tries that takes, and then calls
    /// [`Member::finish_commit`].
    fn commit(&mut self, writes: Vec<Write>);
    /// The node must have links to all in the new roster, and keep nothing for a process that is gone.
    fn follow_roster(&mut self, old: &Roster, new: &Roster);
}

pub struct Member {
    own: Process,
    executor: Executor,
    copy: Copy,
    leader: Option<Leader>,
    peers: Peers,
    /// What Raft and the shards were last told.
    reachable: Vec<Process>,
    roster: Arc<Roster>,
    lease: Lease,
    requests: OpenRequests,
    connections: Connections,
    shards: Shards,
    /// The last that was sent.
    status: Status,
    maintenance_ms: u64,
    /// Packets that it has received, or sent to itself.
    inbox: VecDeque<(Process, CatalogPacket)>,
    is_leaving: bool,
}

/// What the driver tells it. [`Member::turn`] must follow.
impl Member {
    /// The shards must have been made from the formation's beginning.
    pub fn start(
        mut formation: Formation,
        definitions_bytes: usize,
        now_ms: u64,
        driver: &mut impl Driver,
    ) -> io::Result<Self> {
        let (own, status) = (formation.process, formation.status());
        let executor = Executor::new(formation.random.u64(..), now_ms);
        formation.definitions.set_memory_limit(definitions_bytes);
        let membership = formation.membership.expect("it belongs to a cluster");
        let copy = Copy::start(formation.definitions, membership, &executor)?;
        let (leader, peers, reachable, roster, lease, requests, maintenance_ms, inbox, is_leaving) =
            Default::default();
        let shards = Shards::new(status.cores);
        let mut member = Self {
            own,
            executor,
            copy,
            leader,
            peers,
            reachable,
            roster,
            lease,
            requests,
            connections: Connections::in_cluster(),
            shards,
            status,
            maintenance_ms,
            inbox,
            is_leaving,
        };
        member.peers.note_up(own);
        member.broadcast(Vec::new(), driver);
        Ok(member)
    }

    pub fn set_connection_limit(&mut self, limit: Option<u64>) {
        self.connections.set_limit(limit);
    }

    pub fn set_time(&mut self, now_ms: u64) {
        self.executor.advance_to(now_ms);
    }

    pub fn handle(&mut self, command: ToCatalog) {
        match command {
            ToCatalog::Applied(shard, version) => self.shards.note_applied(shard, version),
            // Until the others hear of it, their publishers go on filling this disk.
            ToCatalog::Alarms(shard, alarms) => {
                self.shards.note_alarms(shard, alarms);
                self.maintenance_ms = 0;
            }
            ToCatalog::Groups(shard, report) => {
                if self.shards.note_groups(shard, report) {
                    self.maintenance_ms = 0;
                }
            }
            command => {
                let reply = self.connections.track(&command, self.copy.definitions.topology());
                reply.into_iter().for_each(|reply| self.shards.reply(reply));
                let view = self.view();
                let Some((mut request, asker)) = Request::of(command, &view) else { return };
                let is_current = self.lease.holds(self.executor.now_ms());
                match is_current
                    .then(|| request.try_without_change(&mut self.copy.definitions))
                    .flatten()
                {
                    Some(answer) => asker
                        .reply(answer, &view)
                        .into_iter()
                        .for_each(|it| self.shards.hold(self.copy.index(), it)),
                    None => self.requests.push(&request, asker),
                }
            }
        }
    }

    pub fn note_link(&mut self, event: LinkEvent, driver: &mut impl Driver) {
        match event {
            LinkEvent::Up(process) => {
                self.peers.note_up(process);
                self.maintenance_ms = 0;
            }
            LinkEvent::Down { process, is_dead } => {
                self.inbox
                    .retain(|it| it.0 != process || !matches!(it.1, CatalogPacket::Status(_)));
                self.peers.note_down(process, is_dead);
                self.update_reachable(driver);
                if is_dead {
                    self.copy.replica.note_dead(process.node);
                    self.shards.tell(|| News::Dead(process.node), driver);
                }
            }
            LinkEvent::Received(from, packet) => self.inbox.push_back((from, packet)),
        }
    }

    pub fn finish_commit(&mut self, driver: &mut impl Driver) {
        let changes = self.copy.finish_commit();
        self.broadcast(changes, driver);
    }

    /// The node is to stop, so it hands the lead to another.
    pub fn begin_leaving(&mut self) {
        (self.is_leaving, self.maintenance_ms) = (true, 0);
    }
}

/// What it tells the driver.
impl Member {
    pub fn standing(&self) -> &Standing {
        self.lease.standing()
    }

    /// The changes that lead from nothing to what the shards have been sent. `None` during a commit.
    pub fn snapshot(&self) -> Option<Vec<Change>> {
        (!self.copy.is_committing())
            .then(|| self.view().localise_all(self.copy.definitions.snapshot()))
    }

    pub fn overview(&self) -> Overview {
        let (now_ms, replica) = (self.executor.now_ms(), &self.copy.replica);
        Overview {
            own: self.own,
            is_serving: self.lease.holds(now_ms),
            roster: self.roster.clone(),
            catalog_leader: replica.leader(),
            catalog_voters: replica.voters(),
            statuses: self.peers.heard(now_ms).map(|(process, it)| (process, it.clone())).collect(),
        }
    }

    /// See [`super::Catalog::weight_bytes`].
    pub fn weight_bytes(&self) -> usize {
        self.copy.definitions.weight_bytes()
    }

    /// When the next turn is due if no input comes.
    pub fn deadline_ms(&self) -> u64 {
        let status_ms = if self.inbox.is_empty() { self.maintenance_ms } else { 0 };
        self.executor.deadline_ms().map_or(status_ms, |at_ms| at_ms.min(status_ms))
    }
}

/// A turn.
impl Member {
    pub fn turn(&mut self, driver: &mut impl Driver) {
        let now_ms = self.executor.now_ms();
        // After a pause, a leader must notice that its reign is over before it renews a lease.
        self.run_raft(driver);
        while let Some((from, packet)) = self.inbox.pop_front() {
            self.open(from, packet, driver);
        }
        self.update_reachable(driver);
        self.run_raft(driver);
        let outlook = outlook(
            self.own,
            &self.copy.state.roster,
            &self.peers,
            self.copy.index(),
            &self.copy.replica,
            now_ms,
        );
        if let Some(leader) = &mut self.leader {
            leader.decide(
                &self.copy.state,
                &mut self.copy.definitions,
                &outlook,
                &self.copy.replica,
            );
            self.run_raft(driver);
        }
        if self.lease.holds(now_ms) {
            self.copy.store_generations(self.shards.applied_entries(), now_ms);
        }
        self.copy.commit_if_due(driver);
        if let Some(until_ms) =
            self.lease.update(self.own, &self.roster, self.shards.applied_index(), now_ms)
        {
            self.shards.tell(|| News::Lease { until_ms }, driver);
        }
        if let Some(leader) = self.lease.leader() {
            for packet in Vec::from_iter(self.requests.take_unsent()) {
                self.send(Route::Reliable(leader), packet, driver);
            }
        }
        self.send_status_if_due(driver);
        let usage = self.connections.quotas.take_changed_usage();
        for to in Process::all_serving(&self.roster).filter(|&it| it != self.own) {
            send_usage(to, &usage, driver);
        }
        let others = || {
            Process::all_serving(&self.roster)
                .filter(|&it| it != self.own)
                .map(|it| self.peers.status(it))
        };
        let applied_index = others()
            .map(|it| it.map_or(0, |it| it.applied_index))
            .fold(self.shards.applied_index(), u64::min);
        let alarms = Vec::from_iter(others().flatten().map(|it| it.alarms));
        self.shards.send_due_replies(applied_index, driver);
        self.shards.note_others_alarms(&alarms, driver);
    }

    fn view(&self) -> LocalView {
        LocalView::new(self.copy.state.roster.clone(), self.own.node, self.shards.count())
    }

    fn send(&mut self, route: Route, packet: CatalogPacket, driver: &mut impl Driver) {
        match route == Route::Control(self.own.node) || route == Route::Reliable(self.own) {
            true => self.inbox.push_back((self.own, packet)),
            false => driver.send_to_node(route, Packet::Catalog(packet)),
        }
    }

    fn open(&mut self, from: Process, packet: CatalogPacket, driver: &mut impl Driver) {
        let now_ms = self.executor.now_ms();
        match packet {
            CatalogPacket::Status(status) => self.receive_status(from, *status, driver),
            // A node that joins may hear this before it knows that the sender serves.
            CatalogPacket::Usage(usage)
                if from.serves_in(&self.roster) || self.standing() == &Standing::Joining =>
            {
                self.connections.quotas.note_elsewhere(from, usage)
            }
            CatalogPacket::Usage(_) => {}
            CatalogPacket::Lease { to, reign, sent_ms, index } => {
                if to == self.own.incarnation
                    && self.lease.renew(from, reign, sent_ms, index, now_ms)
                {
                    self.requests.send_again();
                }
            }
            CatalogPacket::Refusal { to, reason } => {
                if to == self.own.incarnation {
                    self.lease.give_up_joining(Standing::Refused(reason));
                }
            }
            CatalogPacket::Request { number, request } => self
                .leader
                .iter_mut()
                .for_each(|leader| leader.add_request(from, number, request.clone())),
            CatalogPacket::Raft(message) if self.peers.status(from).is_some() => {
                self.copy.replica.receive(from.node, message)
            }
            // Its folder may be outdated.
            CatalogPacket::Raft(message) => {
                if let Some(refusal) = message.refusal() {
                    self.send(Route::Control(from.node), CatalogPacket::Raft(refusal), driver);
                }
            }
        }
    }

    fn receive_status(&mut self, from: Process, status: Status, driver: &mut impl Driver) {
        if self.peers.has_rival(from) {
            if self.peers.note_clone(from, self.executor.now_ms()) {
                let Status { name, address, .. } = &status;
                tracing::warn!(
                    "{name:?} at {address:?} runs on a copy of the folder of a node that is running, and is ignored"
                );
            }
            return;
        }
        if self.peers.status(from).is_none()
            && self.copy.generations.is_outdated(from.node, status.generation)
        {
            if self.peers.note_outdated(from) {
                let name = &status.name;
                tracing::warn!("node {name:?} has started from an older copy of its folder");
            }
            return;
        }
        if status.outdated.contains(&self.own) {
            self.lease.give_up_joining(match self.copy.has_only_copy() {
                true => Standing::Refused(OUTDATED_WITH_ONLY_COPY.into()),
                false => Standing::Outdated,
            });
        }
        self.copy.generations.note(from.node, status.generation);
        self.peers.note_status(from, status, self.executor.now_ms());
        self.answer_status(from, driver);
    }

    fn answer_status(&mut self, from: Process, driver: &mut impl Driver) {
        let outlook = outlook(
            self.own,
            &self.copy.state.roster,
            &self.peers,
            self.copy.index(),
            &self.copy.replica,
            self.executor.now_ms(),
        );
        if let Some((leader, status)) = self.leader.as_mut().zip(self.peers.status(from))
            && let Some(answer) = leader.answer(from, status, &outlook)
        {
            self.send(Route::Control(from.node), answer, driver);
        }
    }

    fn update_reachable(&mut self, driver: &mut impl Driver) {
        let reachable = || self.peers.reachable(self.copy.cluster()).filter(|&it| it != self.own);
        if !reachable().eq(self.reachable.iter().copied()) {
            self.reachable = reachable().collect();
            self.copy.replica.set_reachable(&self.reachable.iter().map(|it| it.node).collect());
            self.shards.tell(|| News::Reachable(self.reachable.clone()), driver);
        }
    }

    fn run_raft(&mut self, driver: &mut impl Driver) {
        self.executor.run(self.executor.now_ms());
        let (own, mut answered) = (self.own, Vec::new());
        self.copy.follow_raft(driver, |outcome, state| match outcome {
            Outcome::Answer(process, answer) if process == own => {
                answered.push((self.requests.take_answered(), answer))
            }
            Outcome::Answer(..) => {}
            Outcome::Decided => self.leader.iter_mut().for_each(Leader::note_applied),
            Outcome::Installed => self.requests.skip_to(state.position(own)),
        });
        for (asker, answer) in answered {
            asker
                .reply(answer, &self.view())
                .into_iter()
                .for_each(|it| self.shards.hold(self.copy.index(), it));
        }
        let reign = self.copy.replica.reign();
        if reign != self.leader.as_ref().map(Leader::reign) {
            let unrenewed_ms = self.executor.now_ms() - self.lease.renewed_ms();
            self.leader = reign.map(|reign| Leader::new(reign, Admission::new(unrenewed_ms)));
            // Its leases tell the nodes where to send their requests.
            for process in
                Vec::from_iter(self.peers.heard(self.executor.now_ms()).map(|(it, _)| it))
            {
                self.answer_status(process, driver);
            }
        }
    }

    /// Sends the shards the changes that have been stored, and the roster that goes with them.
    fn broadcast(&mut self, changes: Vec<Change>, driver: &mut impl Driver) {
        let (changes, roster) = (self.view().localise_all(changes), &self.copy.state.roster);
        if !Arc::ptr_eq(&self.roster, roster) {
            driver.follow_roster(&self.roster, roster);
            let quotas = &mut self.connections.quotas;
            quotas.retain_processes(|it| it.serves_in(roster) || !it.serves_in(&self.roster));
            let is_new = |it: &Process| *it != self.own && !it.serves_in(&self.roster);
            for to in Process::all_serving(roster).filter(is_new) {
                send_usage(to, &quotas.usage(), driver);
            }
            self.roster = roster.clone();
        }
        self.shards.broadcast(changes, self.copy.index(), roster, driver);
    }

    fn send_status_if_due(&mut self, driver: &mut impl Driver) {
        let (now_ms, applied_index) = (self.executor.now_ms(), self.shards.applied_index());
        let heard = BTreeSet::from_iter(self.peers.heard(now_ms).map(|(it, _)| it.node));
        if now_ms >= self.maintenance_ms {
            self.maintenance_ms = now_ms + STATUS_MS;
            self.maintain();
        } else if applied_index == self.status.applied_index && heard == self.status.heard {
            return;
        }
        self.status.heard = heard;
        (self.status.sent_ms, self.status.applied_index) = (now_ms, applied_index);
        self.status.alarms = self.shards.alarms();
        (self.status.groups, self.status.damaged) = (self.shards.groups(), self.shards.damaged());
        let leader = self.lease.leader().filter(|_| self.lease.holds(now_ms));
        let leader = self.leader.as_ref().map(|_| self.own).or(leader);
        self.status.leader_address =
            leader.and_then(|it| Some(self.roster.nodes.get(&it.node)?.address.clone()));
        self.status.generation = self.copy.generations.own();
        // Only a majority can tell that it is not this node's own folder that is out of step.
        self.status.outdated = self.peers.outdated().filter(|_| self.lease.holds(now_ms)).collect();
        for process in Vec::from_iter(self.peers.linked()) {
            self.send(
                Route::Control(process.node),
                CatalogPacket::Status(self.status.clone().into()),
                driver,
            );
        }
    }

    fn maintain(&mut self) {
        let replica = &self.copy.replica;
        if let Some(failure) = replica.failure() {
            panic!("the catalog's group has stopped: {failure}");
        }
        if self.leader.is_some() {
            Leader::seek_members(&self.copy.state.roster, replica);
            if (self.is_leaving
                || !self.roster.is_on_duty(self.own.node) && self.standing() == &Standing::Serving)
                && let Some(node) = replica
                    .online()
                    .into_iter()
                    .find(|&it| it != self.own.node && self.roster.is_on_duty(it))
            {
                replica.hand_over(node);
            }
        }
    }
}

fn send_usage(to: Process, usage: &[(Holder, Usage)], driver: &mut impl Driver) {
    if !usage.is_empty() {
        let packet = Packet::Catalog(CatalogPacket::Usage(usage.to_vec()));
        driver.send_to_node(Route::Reliable(to), packet);
    }
}

fn outlook<'a>(
    own: Process,
    roster: &'a Roster,
    peers: &'a Peers,
    index: u64,
    replica: &Replica,
    now_ms: u64,
) -> Outlook<'a> {
    Outlook {
        own: own.node,
        roster,
        peers,
        index,
        is_backed: replica.is_backed_within(BACKING_MS),
        now_ms,
    }
}
