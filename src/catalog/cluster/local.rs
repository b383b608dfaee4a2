//! Addresses as the cluster knows them, and as one node does.
//!
//! In the catalog every queue, and every owner of an exclusive one, has a group for its shard. A
//! node's own cores have groups too. To its shards those are plain shards, so a queue with one copy
//! costs its local clients what it costs on a single broker.

use std::sync::Arc;

use crate::base::ids::{ConnectionAddr, NodeId, QueueAddr, ShardId};
use crate::topology::roster::{GroupDef, Roster};
use crate::topology::{Change, Entity, QueueDef};

pub(super) struct LocalView {
    roster: Arc<Roster>,
    node: NodeId,
    shards: u16,
}

impl LocalView {
    pub(super) fn new(roster: Arc<Roster>, node: NodeId, shards: u16) -> Self {
        Self { roster, node, shards }
    }

    /// The node may have had more cores when the queue was declared.
    fn local(&self, shard: ShardId) -> ShardId {
        match shard.group().and_then(|id| self.roster.group(id)) {
            Some(&GroupDef::Core { node, core }) if node == self.node => {
                ShardId(core % self.shards)
            }
            _ => shard,
        }
    }

    /// The shard that stores the node's copy of a group's queues. It drops a copy that the node is
    /// no longer to have.
    pub(super) fn shard_with_copy(&self, shard: ShardId) -> Option<ShardId> {
        match shard.group().filter(|&id| self.roster.copies_of(id).is_some()) {
            Some(group) => Some(group.shard_among(self.shards)),
            None => Some(self.local(shard)).filter(|it| it.is_local()),
        }
    }

    pub(super) fn public(&self, shard: ShardId) -> ShardId {
        self.roster.core_group(self.node, shard.0).map_or(shard, ShardId::of_group)
    }

    pub(super) fn public_connection(&self, connection: ConnectionAddr) -> ConnectionAddr {
        ConnectionAddr { shard: self.public(connection.shard), ..connection }
    }

    pub(super) fn local_queue(&self, queue: QueueAddr) -> QueueAddr {
        QueueAddr::new(self.local(queue.shard()), queue.id())
    }

    fn localise(&self, entity: &mut Entity) {
        if let Entity::Queue(def) = entity
            && let shard = self.local(def.shard)
            && shard.is_local()
        {
            let owner = def.owner.map(|it| ConnectionAddr { shard: self.local(it.shard), ..it });
            *def = QueueDef { shard, owner, ..(**def).clone() }.into();
        }
    }

    pub(super) fn localise_all(&self, mut changes: Vec<Change>) -> Vec<Change> {
        for change in &mut changes {
            match change {
                Change::Add(entity) | Change::Remove(entity) => self.localise(entity),
                Change::Author(_) | Change::DecidedHere(_) => {}
                Change::Replace { old, new } => {
                    [old, new].into_iter().for_each(|it| self.localise(it))
                }
            }
        }
        changes
    }
}
