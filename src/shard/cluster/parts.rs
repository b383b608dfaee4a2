//! What the groups and hosts of a shard work with in a turn, and do not own.

use super::host::InletIds;
use super::post::Post;
use crate::base::ids::{GroupId, QueueId, ShardId};
use crate::command::ToCatalog;
use crate::command::cluster::Process;
use crate::raft::Executor;
use crate::session::Context;
use crate::shard::forwarder::Forwarder;
use crate::shard::queues::Queues;
use crate::store::Effects;

/// What the shard lends its part in the cluster.
pub(in crate::shard) struct Local<'a> {
    pub queues: &'a mut Queues,
    pub forwarder: &'a mut Forwarder,
    pub cx: &'a mut Context,
}

/// What that lends a group or a host.
pub(super) struct Parts<'a> {
    pub queues: &'a mut Queues,
    pub forwarder: &'a mut Forwarder,
    pub cx: &'a mut Context,
    pub post: &'a mut Post,
    pub inlet_ids: &'a mut InletIds,
    pub for_catalog: &'a mut Vec<ToCatalog>,
    pub executor: &'a Executor,
    pub reachable: &'a [Process],
    pub applied_catalog_index: u64,
}

impl Parts<'_> {
    pub(super) fn queues_of(&self, group: GroupId) -> Vec<QueueId> {
        self.cx.routing.topology.queues_on(ShardId::of_group(group)).map(|def| def.id).collect()
    }

    /// Whether a read has met damage in this node's copy of the group.
    pub(super) fn is_damaged(&self, group: GroupId) -> bool {
        let (topology, shard) = (&self.cx.routing.topology, ShardId::of_group(group));
        let mut logs = self.queues.store().damaged_logs();
        logs.any(|key| topology.queue(key.queue).is_some_and(|def| def.shard == shard))
    }

    pub(super) fn drop_copy(&mut self, group: GroupId) {
        let queues = self.queues_of(group);
        if self.queues.store().has_copy(group, &queues) {
            self.queues.store_mut().drop_copy(group, queues);
        }
    }

    pub(super) fn apply(&mut self, effects: Effects) {
        self.queues.store_mut().apply(effects, |id| self.cx.routing.topology.queue(id).is_some());
    }
}

/// The fields of [`super::Cluster`] that it lends.
pub(super) struct Shared {
    pub post: Post,
    pub inlet_ids: InletIds,
    pub for_catalog: Vec<ToCatalog>,
    pub executor: Executor,
    pub reachable: Vec<Process>,
    pub applied_catalog_index: u64,
}

impl Shared {
    pub(super) fn lend<'a>(&'a mut self, local: &'a mut Local) -> Parts<'a> {
        Parts {
            queues: local.queues,
            forwarder: local.forwarder,
            cx: local.cx,
            post: &mut self.post,
            inlet_ids: &mut self.inlet_ids,
            for_catalog: &mut self.for_catalog,
            executor: &self.executor,
            reachable: &self.reachable,
            applied_catalog_index: self.applied_catalog_index,
        }
    }
}
