//! What the catalog of a node sends its shards, and when.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Driver;
use crate::base::ids::{GroupId, ShardId, Version};
use crate::catalog::reply::Reply;
use crate::catalog::versions::Versions;
use crate::command::cluster::{Alarms, GroupReport, GroupStatus, News};
use crate::command::{Command, Envelope, ToShard};
use crate::topology::Change;
use crate::topology::roster::Roster;

pub(super) struct Shards {
    count: u16,
    versions: Versions,
    /// The indexes that they have been sent and have yet to apply, each with its last version.
    sent: VecDeque<(u64, Version)>,
    applied_index: u64,
    /// Each waits until every serving node has applied the catalog to its index.
    held: VecDeque<(u64, Reply)>,
    alarms: BTreeMap<ShardId, Alarms>,
    others_alarms: Alarms,
    groups: BTreeMap<ShardId, GroupReport>,
}

impl Shards {
    pub(super) fn new(count: u16) -> Self {
        let (sent, applied_index, held, alarms, groups, others_alarms) = Default::default();
        Self {
            count,
            versions: Versions::new(count),
            sent,
            applied_index,
            held,
            alarms,
            groups,
            others_alarms,
        }
    }

    pub(super) fn count(&self) -> u16 {
        self.count
    }

    /// How far all have applied the catalog.
    pub(super) fn applied_index(&self) -> u64 {
        self.applied_index
    }

    pub(super) fn tell(&self, news: impl Fn() -> News, driver: &mut impl Driver) {
        (0..self.count)
            .for_each(|shard| driver.send(ShardId(shard), Envelope::Cluster(news().into())));
    }

    /// Sends what leads to the catalog as of `index`.
    pub(super) fn broadcast(
        &mut self,
        changes: Vec<Change>,
        index: u64,
        roster: &Arc<Roster>,
        driver: &mut impl Driver,
    ) {
        let mut envelopes = Vec::new();
        self.versions.broadcast(changes, &mut |shard, envelope| envelopes.push((shard, envelope)));
        let version = self.versions.latest();
        self.tell(|| News::Applied { index, version, roster: roster.clone() }, driver);
        envelopes.into_iter().for_each(|(shard, envelope)| driver.send(shard, envelope));
        self.sent.push_back((index, version));
        self.count_applied();
    }

    pub(super) fn note_applied(&mut self, shard: ShardId, version: Version) {
        self.versions.note_applied(shard, version);
        self.count_applied();
    }

    fn count_applied(&mut self) {
        while let Some((index, _)) = self.sent.pop_front_if(|it| self.versions.is_applied(it.1)) {
            self.applied_index = index;
        }
    }

    /// For what concerns no other node.
    pub(super) fn reply(&mut self, reply: Reply) {
        self.versions.hold([reply]);
    }

    pub(super) fn hold(&mut self, index: u64, reply: Reply) {
        self.held.push_back((index, reply));
    }

    /// Every serving node has applied the catalog to `index`.
    pub(super) fn send_due_replies(&mut self, index: u64, driver: &mut impl Driver) {
        while let Some((_, reply)) = self.held.pop_front_if(|it| it.0 <= index) {
            self.reply(reply);
        }
        self.versions.send_due_replies(&mut |shard, envelope| driver.send(shard, envelope));
    }

    pub(super) fn note_alarms(&mut self, shard: ShardId, alarms: Alarms) {
        self.alarms.insert(shard, alarms);
    }

    /// Returns whether the other nodes should hear of it at once.
    pub(super) fn note_groups(&mut self, shard: ShardId, report: GroupReport) -> bool {
        let known = self.groups.entry(shard).or_default();
        let is_news = known.led != report.led || known.damaged != report.damaged;
        *known = report;
        is_news
    }

    pub(super) fn groups(&self) -> Vec<GroupStatus> {
        self.groups.values().flat_map(|it| &it.led).cloned().collect()
    }

    pub(super) fn damaged(&self) -> Vec<GroupId> {
        self.groups.values().flat_map(|it| &it.damaged).copied().collect()
    }

    pub(super) fn applied_entries(&self) -> u64 {
        self.groups.values().map(|it| it.applied_entries).sum()
    }

    pub(super) fn alarms(&self) -> Alarms {
        self.alarms.values().copied().collect()
    }

    /// Publishers are blocked while a node that serves has no room, as their queues may have a copy there.
    pub(super) fn note_others_alarms(&mut self, others: &[Alarms], driver: &mut impl Driver) {
        // The node's own shards tell each other of a full disk or index.
        let Alarms { is_disk_full, is_index_full, .. } = others.iter().copied().collect();
        let is_choked = Alarms::is_cluster_choked(others.iter().copied().chain([self.alarms()]));
        let alarms = Alarms { is_disk_full, is_index_full, is_choked, ..Alarms::default() };
        let before = std::mem::replace(&mut self.others_alarms, alarms);
        for shard in (0..self.count).map(ShardId).filter(|_| alarms != before) {
            let changes = [
                (is_disk_full != before.is_disk_full).then_some(ToShard::DiskFull(is_disk_full)),
                (is_index_full != before.is_index_full)
                    .then_some(ToShard::IndexFull(is_index_full)),
                (is_choked != before.is_choked).then_some(ToShard::Choked(is_choked)),
            ];
            let commands = changes.into_iter().flatten().map(Command::Shard).collect();
            driver.send(shard, Envelope::Commands { version: Version(0), commands });
        }
    }
}
