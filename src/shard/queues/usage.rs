//! Measuring the queues of the vhosts that have a `max-stored-bytes`.

use std::collections::BTreeMap;

use super::table::QueueTable;
use crate::base::ids::{Name, QueueId};
use crate::session::StorageQuotas;
use crate::store::{Log, Store};
use crate::topology::{Change, Entity, QueueDef, VhostDef};

/// Spills and compaction change what a queue takes without its acting, so each tick has this many
/// measured again, in turn.
const TICK_QUEUES: usize = 256;

struct Measured {
    vhost: Name,
    bytes: u64,
    is_due: bool,
}

#[derive(Default)]
pub(super) struct Usage {
    queues: BTreeMap<QueueId, Measured>,
    /// Those that have acted since they were measured.
    due: Vec<QueueId>,
    /// Whether a vhost has been given a limit, and its queues have yet to be found.
    lacks_queues: bool,
    next_in_turn: QueueId,
}

/// What a log's messages take, properties included. Messages that lie together count until all are
/// settled, as they stay until then, but those that a consumer is working through count in part.
fn stored_bytes(log: &Log) -> u64 {
    let Some(head) = log.live().first().and_then(|it| log.span_from(it.start)) else { return 0 };
    let count = head.seqs.end - head.seqs.start;
    let settled = count - log.live().count_within(head.seqs);
    let settled_bytes = u128::from(head.stored_bytes) * u128::from(settled) / u128::from(count);
    log.stored_bytes().saturating_sub(settled_bytes as u64).max(log.body_bytes())
}

impl Usage {
    /// The queue is acting. Without any quota, this looks at nothing but an empty map.
    #[inline]
    pub(super) fn touch(&mut self, id: QueueId) {
        if self.queues.get_mut(&id).is_some_and(|it| !std::mem::replace(&mut it.is_due, true)) {
            self.due.push(id);
        }
    }

    /// Follows the vhosts' limits.
    pub(super) fn apply(&mut self, change: &Change, quotas: &mut StorageQuotas) {
        let limit = |def: &VhostDef| def.max_stored_bytes;
        let (def, old_bytes, new_bytes) = match change {
            Change::Add(Entity::Vhost(def)) => (def, None, limit(def)),
            Change::Remove(Entity::Vhost(def)) => (def, limit(def), None),
            Change::Replace { old: Entity::Vhost(old), new: Entity::Vhost(new) } => {
                (new, limit(old), limit(new))
            }
            _ => return,
        };
        if old_bytes != new_bytes {
            quotas.set_limit(&def.name, new_bytes);
            self.lacks_queues |= old_bytes.is_none();
            if new_bytes.is_none() {
                self.queues.retain(|_, queue| queue.vhost != def.name);
            }
        }
    }

    /// Takes on one of the shard's queues, if its vhost has a limit.
    pub(super) fn add(&mut self, def: &QueueDef, quotas: &StorageQuotas) {
        if quotas.is_limited(&def.vhost) {
            let unmeasured = || Measured { vhost: def.vhost.clone(), bytes: 0, is_due: false };
            self.queues.entry(def.id).or_insert_with(unmeasured);
            self.touch(def.id);
        }
    }

    pub(super) fn tick(&mut self) {
        let ids = self.queues.range(self.next_in_turn..).map(|(&id, _)| id);
        let ids: Vec<_> = ids.take(TICK_QUEUES + 1).collect();
        self.next_in_turn = ids.get(TICK_QUEUES).copied().unwrap_or_default();
        ids.into_iter().for_each(|id| self.touch(id));
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.due.is_empty() || self.lacks_queues
    }

    pub(super) fn measure(
        &mut self,
        table: &QueueTable,
        store: &Store,
        quotas: &mut StorageQuotas,
    ) {
        if std::mem::take(&mut self.lacks_queues) {
            table.iter().for_each(|queue| self.add(queue.def(), quotas));
        }
        for id in self.due.drain(..) {
            let (Some(measured), queue) = (self.queues.get_mut(&id), table.get(id)) else {
                continue;
            };
            let logs = queue.into_iter().flat_map(|queue| queue.log_keys());
            let bytes = logs.map(|key| stored_bytes(store.log(key))).sum();
            if bytes != measured.bytes {
                quotas.note_queue(&measured.vhost, measured.bytes, bytes);
            }
            (measured.bytes, measured.is_due) = (bytes, false);
            if queue.is_none() {
                self.queues.remove(&id);
            }
        }
    }
}
