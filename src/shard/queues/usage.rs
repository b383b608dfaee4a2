//! Measuring the queues of the vhosts that have a `max-stored-bytes`.
//!
//! Blocking publishers does not stop a vhost from growing: a dead letter may go to many queues, and a
//! delayed message to more than were [reserved](super::reservations) for. If that happens in a vhost that
//! is [overfull](StorageQuotas::is_overfull), its queues are **paused** until it no longer is. They then
//! send on only what has been reserved for.

use std::collections::{BTreeMap, BTreeSet};

use super::reservations::{Reservations, copies_bytes};
use super::table::QueueTable;
use crate::base::ids::{Name, QueueId};
use crate::command::Holdings;
use crate::message::Message;
use crate::queue::Queue;
use crate::session::{Context, StorageQuotas};
use crate::store::{Log, Store};
use crate::topology::{Change, Entity, QueueDef, VhostDef};

/// Spills and compaction change what a queue takes without its acting, so each tick has this many
/// measured again, in turn.
const TICK_QUEUES: usize = 256;

#[derive(Default)]
struct Measured {
    vhost: Name,
    holdings: Holdings,
    reservations: Reservations,
    is_due: bool,
}

/// What the forwarder has made of some messages.
#[derive(Clone, Copy, Default)]
pub(in crate::shard) struct Routed {
    copies_bytes: u64,
    has_fanned_out: bool,
}

impl Routed {
    pub(in crate::shard) fn add(&mut self, message: Message, queues: usize) {
        self.copies_bytes += copies_bytes(message, queues);
        self.has_fanned_out |= queues > 1;
    }
}

#[derive(Default)]
pub(super) struct Usage {
    queues: BTreeMap<QueueId, Measured>,
    /// Those that have acted since they were measured.
    due: Vec<QueueId>,
    /// Whether a vhost has been given a limit, and its queues have yet to be found.
    lacks_queues: bool,
    next_in_turn: QueueId,
    /// The vhosts that are paused, with their queues that wait for the end of that.
    paused: BTreeMap<Name, BTreeSet<QueueId>>,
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

impl Measured {
    fn measure(&mut self, queue: &Queue, store: &Store, now_ms: u64) -> Holdings {
        let bytes = queue.log_keys().map(|key| stored_bytes(store.log(key))).sum();
        if bytes == 0 {
            self.reservations = Reservations::default();
        } else if !queue.has_outgoing() {
            self.reservations.lapse(now_ms);
        }
        let consumable_bytes = queue.consumable_part(bytes, store);
        Holdings { bytes: bytes.max(self.reservations.bytes()), consumable_bytes }
    }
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
            let unmeasured = || Measured { vhost: def.vhost.clone(), ..Measured::default() };
            self.queues.entry(def.id).or_insert_with(unmeasured);
            self.touch(def.id);
        }
    }

    /// For published messages that a queue has taken, if it is a hidden one.
    #[inline]
    pub(super) fn reserve<'a>(
        &mut self,
        id: QueueId,
        messages: impl Iterator<Item = Message<'a>>,
        table: &mut QueueTable,
        cx: &mut Context,
    ) {
        if let Some(measured) = self.queues.get_mut(&id)
            && let Some(def) =
                table.get(id).map(Queue::def).filter(|it| it.hidden_queue_of.is_some())
        {
            measured.reservations.reserve(messages, def, cx);
            // It may have been paused.
            table.touch(id);
        }
    }

    /// For messages of a queue that have just been routed.
    pub(super) fn note_routed(&mut self, id: QueueId, routed: Routed, quotas: &StorageQuotas) {
        if let Some(Measured { vhost, reservations, .. }) = self.queues.get_mut(&id)
            && !reservations.spend(routed.copies_bytes)
            && routed.has_fanned_out
            && quotas.is_overfull(vhost)
        {
            self.paused.entry(vhost.clone()).or_default();
        }
    }

    /// Whether the queue must send nothing on. If so, [`Usage::resume`] will touch it.
    #[inline]
    pub(super) fn pauses(&mut self, id: QueueId) -> bool {
        let unreserved = self.queues.get(&id).filter(|it| it.reservations.bytes() == 0);
        let waiting = unreserved.and_then(|it| self.paused.get_mut(&it.vhost));
        waiting.map(|it| it.insert(id)).is_some()
    }

    #[inline]
    pub(super) fn resume(&mut self, table: &mut QueueTable, quotas: &StorageQuotas) {
        let resumed = self.paused.extract_if(.., |vhost, _| !quotas.is_overfull(vhost));
        resumed.flat_map(|(_, ids)| ids).for_each(|id| table.touch(id));
    }

    pub(super) fn resume_all(&mut self, table: &mut QueueTable) {
        std::mem::take(&mut self.paused).into_values().flatten().for_each(|id| table.touch(id));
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

    pub(super) fn measure(&mut self, table: &QueueTable, store: &Store, cx: &mut Context) {
        let quotas = &mut cx.storage_quotas;
        if std::mem::take(&mut self.lacks_queues) {
            table.iter().for_each(|queue| self.add(queue.def(), quotas));
        }
        for id in self.due.drain(..) {
            let (Some(measured), queue) = (self.queues.get_mut(&id), table.get(id)) else {
                continue;
            };
            let holdings =
                queue.map(|it| measured.measure(it, store, cx.now_ms)).unwrap_or_default();
            if holdings != measured.holdings {
                quotas.note_queue(&measured.vhost, measured.holdings, holdings);
            }
            (measured.holdings, measured.is_due) = (holdings, false);
            if queue.is_none() {
                self.paused.get_mut(&measured.vhost).map(|waiting| waiting.remove(&id));
                self.queues.remove(&id);
            }
        }
    }
}
