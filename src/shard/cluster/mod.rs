//! A shard's part in a cluster. A single broker has none of this.
//!
//! A queue that is not on this node, or that is replicated, has a group's id for its shard. Commands
//! for it leave the outbox through that group's **outlet**, and reach the **host** on the shard that
//! runs the group's queues. That may be this one. What the queues answer goes back the same way.

mod claims;
mod debts;
mod group;
mod host;
mod imports;
mod leader;
mod ledger;
mod outlet;
mod parts;
mod post;
mod requests;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use self::group::Group;
pub(super) use self::group::last_effects;
use self::host::Host;
use self::ledger::Ledger;
use self::outlet::Outlet;
pub(super) use self::parts::Local;
use self::parts::{Parts, Shared};
use self::post::Post;
use super::Driver;
use crate::base::ids::{GroupId, NodeId, QueueAddr, ShardId, Version};
use crate::base::least;
use crate::command::cluster::{
    Alarms, Body, Core, GroupReport, Input, LogPosition, News, Packet, Process, ShardPacket,
    TransferStep,
};
use crate::command::{Command, DirectReplyAddr, ToCatalog, ToSession, ToShard};
use crate::raft::{Executor, Reign};
use crate::session::Context;
use crate::stats::Activity;
use crate::store::Store;
use crate::topology::roster::{GroupDef, Roster};

/// How often groups are checked for their members and their best leader. While each has a leader,
/// that waits for the shard's next turn.
const MAINTENANCE_MS: u64 = 100;
/// The same while the node hands over.
const LEAVING_MAINTENANCE_MS: u64 = 2;

pub(super) struct Cluster {
    shared: Shared,
    roster: Arc<Roster>,
    /// Later states of the catalog, each with the version that completes it.
    announced: VecDeque<(u64, Version, Arc<Roster>)>,
    /// In the order of arrival. One that waits for the catalog holds up those behind it.
    received: VecDeque<(Process, ShardPacket)>,
    outlets: BTreeMap<GroupId, Outlet>,
    groups: BTreeMap<GroupId, Group>,
    /// For the queues that are this core's own.
    hosts: BTreeMap<GroupId, Host>,
    lease_ms: u64,
    maintenance_ms: u64,
    /// What the catalog was last told.
    report: GroupReport,
    alarms: Alarms,
    is_leaving: bool,
}

impl Cluster {
    pub(super) fn new(own: Core, seed: u64, now_ms: u64) -> Self {
        let (inlet_ids, for_catalog, reachable, applied_catalog_index) = Default::default();
        let (post, executor) = (Post::new(own), Executor::new(seed, now_ms));
        let shared =
            Shared { post, inlet_ids, for_catalog, executor, reachable, applied_catalog_index };
        let (
            roster,
            announced,
            received,
            outlets,
            groups,
            hosts,
            lease_ms,
            maintenance_ms,
            report,
            alarms,
            is_leaving,
        ) = Default::default();
        Self {
            shared,
            roster,
            announced,
            received,
            outlets,
            groups,
            hosts,
            lease_ms,
            maintenance_ms,
            report,
            alarms,
            is_leaving,
        }
    }

    pub(super) fn has_lease(&self, now_ms: u64) -> bool {
        now_ms < self.lease_ms
    }

    fn is_serving(&self) -> bool {
        self.shared.post.own().process.serves_in(&self.roster)
    }

    fn may_lead(&self) -> bool {
        self.is_serving() && !self.is_leaving
    }

    pub(super) fn receive(&mut self, news: News, now_ms: u64) {
        self.shared.executor.advance_to(now_ms);
        match news {
            News::Applied { index, version, roster } => {
                self.shared.post.catalog_index = index;
                self.announced.push_back((index, version, roster));
            }
            News::Reachable(processes) => {
                self.shared.reachable = processes;
                self.tell_reachable();
            }
            News::Dead(node) => self.note_dead(node),
            News::Lease { until_ms } => self.lease_ms = until_ms,
            News::Received(from, Packet::Shard(packet)) => self.received.push_back((from, packet)),
            // One that is not reachable may run on an outdated folder, in which it is the only voter.
            News::Received(from, Packet::Raft(id, message)) => match self.groups.get(&id) {
                Some(group) if self.shared.reachable.contains(&from) => {
                    group.replica.receive(from.node, message)
                }
                _ => message
                    .refusal()
                    .into_iter()
                    .for_each(|it| self.shared.post.send_raft(from.node, id, it)),
            },
            News::Received(_, Packet::Catalog(_) | Packet::Admin(_)) => {
                unreachable!("no shard gets those")
            }
        }
    }

    fn note_dead(&self, node: NodeId) {
        self.groups.values().for_each(|it| it.replica.note_dead(node));
    }

    fn tell_reachable(&self) {
        let nodes = BTreeSet::from_iter(self.shared.reachable.iter().map(|it| it.node));
        self.groups.values().for_each(|group| group.replica.set_reachable(&nodes));
    }

    pub(super) fn is_replicated(&self, queue: QueueAddr) -> bool {
        queue.shard().group().is_some_and(|id| self.roster.copies_of(id).is_some())
    }

    /// Acts on all that has come. The shard has applied the topology up to `version`.
    pub(super) fn begin_turn(&mut self, version: Version, mut local: Local) {
        self.shared.post.now_ms = local.cx.now_ms;
        while let Some((index, _, roster)) = self.announced.pop_front_if(|it| it.1 <= version) {
            self.shared.applied_catalog_index = index;
            let old = std::mem::replace(&mut self.roster, roster);
            if !Arc::ptr_eq(&old, &self.roster) {
                let own = self.shared.post.own().process.node;
                let gone = Process::all_serving(&old).filter(|it| !it.serves_in(&self.roster));
                gone.filter(|it| it.node != own).for_each(|it| self.note_dead(it.node));
                self.follow_roster(&mut local);
            }
        }
        self.groups.values_mut().for_each(|group| group.note_synced(local.queues.store()));
        self.run_raft(&mut local);
        let is_due = local.cx.now_ms >= self.maintenance_ms;
        for outlet in self.outlets.values_mut() {
            outlet.report_imports(is_due, &mut self.shared.post, local.cx.account.pool());
        }
        self.open_packets(&mut local);
        local
            .cx
            .outbox
            .delivery_room
            .begin_turn(local.cx.budget.large_bytes, local.cx.account.pool());
        if is_due {
            self.maintenance_ms = local.cx.now_ms
                + if self.is_leaving { LEAVING_MAINTENANCE_MS } else { MAINTENANCE_MS };
            self.outlets.values_mut().for_each(|outlet| outlet.tick(local.cx));
        }
        let may_lead = self.may_lead();
        let parts = &mut self.shared.lend(&mut local);
        for (id, group) in &mut self.groups {
            if is_due {
                match self.outlets[id].host() {
                    None => group.replica.seek_leader(),
                    Some(_) => group.replica.stop_seeking_leader(),
                }
                group.maintain(&self.roster, self.is_leaving, parts);
            }
            group.work(&self.roster, may_lead, parts);
        }
        if is_due {
            let groups = || self.groups.values();
            let report = GroupReport {
                led: groups().filter_map(|it| it.status(&self.roster)).collect(),
                damaged: self.groups.keys().copied().filter(|&it| parts.is_damaged(it)).collect(),
                applied_entries: groups().map(|it| it.replica.applied_index()).sum(),
            };
            if self.report != report {
                self.report.clone_from(&report);
                parts.for_catalog.push(ToCatalog::Groups(parts.post.own().shard, report));
            }
        }
        self.hosts.values_mut().for_each(|host| host.work(|_| true, parts.queues, parts.cx));
    }

    fn run_raft(&mut self, local: &mut Local) {
        self.shared.executor.run(local.cx.now_ms);
        let parts = &mut self.shared.lend(local);
        self.groups.values_mut().for_each(|group| group.follow_raft(parts));
    }

    fn open_packets(&mut self, local: &mut Local) {
        let parts = &mut self.shared.lend(local);
        while let Some((process, packet)) =
            self.received.pop_front_if(|it| it.1.catalog_index <= parts.applied_catalog_index)
        {
            let ShardPacket { group: id, from, sent_ms, body, .. } = packet;
            let (from, lead_ms) =
                (Core { process, shard: from }, parts.cx.now_ms.wrapping_sub(sent_ms) as i64);
            let group = self.groups.get_mut(&id);
            match body {
                Body::ToHost(reign, message) => {
                    let host = group
                        .and_then(|it| it.leader.as_mut())
                        .map(|it| &mut it.host)
                        .or(self.hosts.get_mut(&id));
                    host.into_iter()
                        .zip([message])
                        .for_each(|(host, it)| host.receive(from, reign, it, lead_ms));
                }
                Body::ToOrigin(reign, mut message) if process.serves_in(&self.roster) => {
                    let outlets = self.outlets.len().max(1);
                    let outlet =
                        self.outlets.entry(id).or_insert_with(|| Outlet::new(id, parts.cx.now_ms));
                    let is_remote = process != parts.post.own().process;
                    let untold_max_bytes =
                        is_remote.then(|| parts.cx.budget.delivering_bytes / 4 / outlets);
                    outlet.import(
                        from,
                        reign,
                        &mut message,
                        untold_max_bytes,
                        parts.cx.account.pool(),
                    );
                    outlet.receive(from, reign, message, lead_ms, parts.post, parts.cx);
                }
                Body::StoredBytes(vhost, holdings) if process.serves_in(&self.roster) => {
                    parts.cx.storage_quotas.receive_from_node(from, vhost, holdings)
                }
                Body::ToOrigin(..) | Body::StoredBytes(..) => {}
                // A leader has all that is committed, so what is sent to one is from an earlier one.
                Body::Transfer(transfer, TransferStep::Begin | TransferStep::Part(_))
                    if group.as_ref().is_none_or(|it| it.leader.is_some())
                        || !parts.reachable.contains(&process) =>
                {
                    parts.post.send(from, id, Body::Transfer(transfer, TransferStep::Refused))
                }
                Body::Transfer(transfer, step) => {
                    if let Some(group) = group {
                        group.receive_transfer(from, transfer, step, lead_ms, parts);
                    }
                }
            }
        }
    }

    fn follow_roster(&mut self, local: &mut Local) {
        let (own, is_serving, roster) = (self.shared.post.own(), self.is_serving(), &*self.roster);
        let parts = &mut self.shared.lend(local);
        let (node, shards) = (own.process.node, parts.cx.settings.shards);
        let held = roster.replicated_groups().filter(|(_, it)| it.is_held_by(node)).count();
        let tail_bytes = parts.cx.settings.raft_tail_bytes(held);
        for (id, def) in roster.groups() {
            let outlet = self.outlets.entry(id).or_insert_with(|| Outlet::new(id, parts.cx.now_ms));
            outlet.follow_roster(roster);
            let has_lost_host = outlet.host().is_some_and(|it| !it.process.serves_in(roster));
            match *def {
                GroupDef::Replicated(ref copies) => {
                    if has_lost_host {
                        outlet.lose_leader(parts.cx.now_ms);
                    }
                    if id.shard_among(shards) != own.shard {
                        continue;
                    }
                    if !copies.is_held_by(node) {
                        self.groups
                            .remove(&id)
                            .and_then(|mut it| it.leader.take())
                            .into_iter()
                            .for_each(|it| it.end(parts));
                        parts.drop_copy(id);
                    // A node that does not serve may not know that it has left the group.
                    } else if is_serving || copies.founder().is_some() {
                        let founds = copies.founder() == Some(node);
                        let start = || {
                            Group::start(
                                id,
                                node,
                                founds,
                                tail_bytes,
                                parts.executor,
                                parts.queues.store_mut(),
                            )
                        };
                        self.groups.entry(id).or_insert_with(start).follow_roster(roster, parts);
                    }
                }
                GroupDef::Core { node: owner, core } => {
                    if has_lost_host || is_serving && roster.serving(owner).is_none() {
                        outlet.lose_core(parts.cx);
                    } else if outlet.host().is_none() {
                        outlet.lose_leader(parts.cx.now_ms);
                    }
                    if owner == node
                        && core % shards == own.shard.0
                        && is_serving
                        && !self.is_leaving
                    {
                        let host =
                            self.hosts.entry(id).or_insert_with(|| Host::new(id, Reign::default()));
                        host.follow_roster(roster, &Ledger::default(), parts);
                    }
                }
            }
        }
        parts.cx.storage_quotas.follow_roster(roster);
        parts.cx.public_shard =
            roster.core_group(node, own.shard.0).map_or(own.shard, ShardId::of_group);
        self.tell_reachable();
    }

    /// Sends all that is for other shards' streams and for other nodes, and proposes what the queues
    /// have done. Returns what the catalog is to hear now, of `for_catalog` and of earlier calls.
    pub(super) fn send_output(
        &mut self,
        for_catalog: Vec<ToCatalog>,
        driver: &mut impl Driver,
        mut local: Local,
    ) -> Vec<ToCatalog> {
        for_catalog.into_iter().for_each(|command| self.tell_catalog(command, &local));
        for (shard, command) in local.cx.outbox.take_remote() {
            self.route(shard, command, local.cx);
        }
        let parts = &mut self.shared.lend(&mut local);
        for (vhost, holdings) in parts.cx.storage_quotas.take_reports_for_nodes() {
            let own = parts.post.own().process;
            for to in Core::all_serving(&self.roster).filter(|it| it.process != own) {
                parts.post.send(to, GroupId(0), Body::StoredBytes(vhost.clone(), holdings));
            }
        }
        self.outlets.values_mut().for_each(|outlet| outlet.flush(parts.post, parts.cx));
        for host in self.hosts.values_mut() {
            let reports = host.take_reports();
            host.release(reports, parts.post);
        }
        self.groups.values_mut().for_each(|group| group.propose(&self.roster, parts));
        self.run_raft(&mut local);
        let (own, store) = (self.shared.post.own(), local.queues.store());
        let alarms = Alarms {
            is_disk_full: store.is_disk_full(),
            is_index_full: store.is_index_full(),
            is_choked: store.is_choked(),
            is_out_of_room: store.is_out_of_room(),
        };
        if std::mem::replace(&mut self.alarms, alarms) != alarms {
            self.shared.for_catalog.push(ToCatalog::Alarms(own.shard, alarms));
        }
        self.shared.post.flush(local.cx.settings.shards, driver, |packet| {
            let Packet::Shard(packet) = packet else { unreachable!("Raft does not call itself") };
            self.received.push_back((own.process, packet));
        });
        std::mem::take(&mut self.shared.for_catalog)
    }

    fn tell_catalog(&mut self, command: ToCatalog, local: &Local) {
        let group = match command {
            ToCatalog::RetireQueue { id, .. } | ToCatalog::QueueDrained(id, _) => {
                local.cx.routing.topology.queue(id).and_then(|def| def.shard.group())
            }
            _ => None,
        };
        match group.map(|id| self.groups.get_mut(&id).and_then(|it| it.leader.as_mut())) {
            None => self.shared.for_catalog.push(command),
            Some(Some(leader)) => leader.withhold(command),
            Some(None) => {}
        }
    }

    fn route(&mut self, shard: ShardId, command: Command, cx: &mut Context) {
        if let Some(group) = shard.group() {
            let input = match command {
                Command::Queue(queue, command) => Input::Queue(queue, command),
                Command::Shard(ToShard::Enqueue(enqueue)) => Input::Enqueue(enqueue),
                Command::Shard(ToShard::DirectReply { to, batch, publisher }) => {
                    Input::DirectReply { to, batch, publisher }
                }
                Command::Session(session, ToSession::FindRequester { secret, asker }) => {
                    Input::FindRequester { requester: DirectReplyAddr { session, secret }, asker }
                }
                other => unreachable!("{other:?} is for no group"),
            };
            // A client may have made up the group of a direct reply address.
            let is_for_session = !matches!(input, Input::Queue(..) | Input::Enqueue(_));
            if is_for_session && !self.outlets.contains_key(&group) {
                let mut nowhere = Outlet::new(group, cx.now_ms);
                nowhere.push(input);
                return nowhere.lose_core(cx);
            }
            // A queue that recovery has found may send its dead letters before the roster has come.
            let outlet = self.outlets.entry(group).or_insert_with(|| Outlet::new(group, cx.now_ms));
            return outlet.push(input);
        }
        if let Command::Session(_, command) = &command {
            command
                .delivery()
                .into_iter()
                .for_each(|it| cx.outbox.delivery_room.note_arrived(it, shard));
        }
        let Some(id) = self.shared.inlet_ids.group_of(shard) else { return };
        let leader = self.groups.get_mut(&id).and_then(|it| it.leader.as_mut());
        leader
            .map(|it| &mut it.host)
            .or(self.hosts.get_mut(&id))
            .expect("an inlet has a host")
            .push_output(shard, command, self.shared.post.own().process, cx);
    }

    pub(super) fn deadline_ms(&self, version: Version, store: &Store, now_ms: u64) -> u64 {
        let has_work = self.announced.front().is_some_and(|it| it.1 <= version)
            || self
                .received
                .front()
                .is_some_and(|it| it.1.catalog_index <= self.shared.applied_catalog_index)
            || self.hosts.values().any(Host::has_inputs);
        let may_lead = self.may_lead();
        let groups = self.groups.values().map(|group| group.deadline_ms(may_lead, store, now_ms));
        let outlets =
            self.outlets.values().map(|it| it.deadline_ms(store.account().pool(), now_ms));
        let earliest_ms = groups.chain(outlets).fold(self.shared.executor.deadline_ms(), least);
        let is_unsettled =
            self.is_leaving || self.groups.keys().any(|id| self.outlets[id].host().is_none());
        let maintenance_ms = is_unsettled.then_some(self.maintenance_ms);
        if has_work { 0 } else { least(earliest_ms, maintenance_ms).unwrap_or(u64::MAX) }
    }

    pub(super) fn log_positions(&self) -> impl Iterator<Item = (GroupId, LogPosition)> {
        self.groups.iter().map(|(&id, Group { replica, .. })| {
            (id, LogPosition { applied: replica.applied_index(), last: replica.last_index() })
        })
    }

    /// Its present leaders propose nothing before this time, whatever they were told earlier.
    pub(super) fn pause_proposals(&mut self, until_ms: u64) {
        let leaders = self.groups.values_mut().filter_map(|it| it.leader.as_mut());
        leaders.for_each(|leader| leader.pause(until_ms));
    }

    /// Adds the reigns that a report belongs to, and gives consumers the addresses that all nodes know.
    pub(super) fn complete(&self, activity: &mut Activity) {
        let leaders = || self.groups.iter().filter_map(|(&id, it)| Some((id, it.leader.as_ref()?)));
        let running = leaders().filter(|(_, it)| it.has_queues());
        activity.reigns = running.map(|(id, it)| (id, it.host.reign().0)).collect();
        let public = |shard: ShardId| {
            let mut hosts = leaders().map(|(_, it)| &it.host).chain(self.hosts.values());
            let Core { process, shard } = hosts.find_map(|it| it.origin_of(shard))?;
            self.roster.core_group(process.node, shard.0).map(ShardId::of_group)
        };
        for consumer in activity.queues.iter_mut().filter_map(|it| it.1.active_consumer.as_mut()) {
            let shard = consumer.session.connection.shard;
            let own = self.roster.core_group(self.shared.post.own().process.node, shard.0);
            consumer.session = consumer
                .session
                .on(own.map(ShardId::of_group).or_else(|| public(shard)).unwrap_or(shard));
        }
    }

    /// The node is to stop. It hands over what it leads, and leads nothing more.
    pub(super) fn begin_leaving(&mut self) {
        (self.is_leaving, self.maintenance_ms) = (true, 0);
    }

    pub(super) fn has_lacked_leader(&self) -> bool {
        let mut groups = self.roster.replicated_groups();
        groups.any(|(id, _)| self.outlets.get(&id).is_some_and(Outlet::has_given_up))
    }

    pub(super) fn leads_any(&self) -> bool {
        let own = self.shared.post.own().process.node;
        self.groups.values().any(|it| it.leader.is_some() || it.replica.leader() == Some(own))
    }

    /// Whether the groups have all that this shard's clients have said.
    pub(super) fn is_idle(&self) -> bool {
        self.outlets.values().all(|outlet| outlet.len() == 0 || outlet.host().is_none())
    }

    /// The node's clients are gone. It takes back what other nodes' clients hold of its own queues.
    pub(super) fn close_inlets(&mut self, mut local: Local) {
        let parts = &mut self.shared.lend(&mut local);
        std::mem::take(&mut self.hosts)
            .values_mut()
            .for_each(|host| host.close_inlets(|_| true, parts));
        self.groups
            .values_mut()
            .filter_map(|it| it.leader.take())
            .for_each(|leader| leader.end(parts));
    }

    /// The journal is about to be closed.
    pub(super) fn stop_groups(&mut self) {
        self.groups.clear();
        self.announced.clear();
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note(
            "inputs that streams keep",
            self.outlets.values().map(Outlet::len).sum::<usize>() as i64,
        );
    }
}
