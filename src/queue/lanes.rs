//! A queue's lanes, and which of them a published message enters.
//!
//! Each priority has a lane, so that each log is consumed from its front. Persistent and transient
//! messages never share a lane, so a restart drops whole lanes and leaves no holes in the others.

use super::context::Context;
use super::incoming::IncomingBatch;
use super::lane::Lane;
use super::rank::{Durability, lane_id, priority_rank, rank};
use super::split::Amount;
use crate::base::ids::{LaneId, QueueId};
use crate::command::{Offer, SeqRange};
use crate::message::{Batch, BatchMeta};
use crate::store::{LogKey, Stamp, Store};
use crate::topology::{QueueDef, QueueKind};

/// A quorum queue has two priorities, and this is where the high one begins.
const QUORUM_HIGH_PRIORITY: u8 = 5;

/// A queue may have this many lanes whatever the memory: all that it needs without priorities.
const FREE_LANES: usize = 2;

/// Which of a queue's messages survive a restart.
#[derive(Clone, Copy)]
enum Stored {
    Nothing,
    Persistent,
    /// Also those that their sender keeps until they are taken, as an exchange may take that over.
    PersistentAndKept,
    All,
}

pub(super) struct Lanes {
    queue: QueueId,
    stored: Stored,
    /// Sorted by id. A lane is made for its first message, and stays while it has any.
    lanes: Vec<Lane>,
    /// A new lane's numbers begin here, above all of any lane that has been removed.
    first_seq: u64,
    /// Whether a read has been begun to learn when a lane's oldest message came.
    is_loading_oldest_times: bool,
}

impl Lanes {
    pub(super) fn new(def: &QueueDef) -> Self {
        let stored = match def.kind {
            _ if def.is_replicated() => Stored::All,
            QueueKind::Quorum | QueueKind::Stream => Stored::All,
            QueueKind::Classic if !def.is_stored() => Stored::Nothing,
            QueueKind::Classic if def.delays() => Stored::All,
            QueueKind::Classic if def.hidden_queue_of.is_some() => Stored::PersistentAndKept,
            QueueKind::Classic => Stored::Persistent,
        };
        Self {
            queue: def.id,
            stored,
            lanes: Vec::new(),
            first_seq: 0,
            is_loading_oldest_times: false,
        }
    }

    /// Whether such a message survives a restart in this queue.
    pub(super) fn stores(&self, meta: BatchMeta) -> bool {
        match self.stored {
            Stored::Nothing => false,
            Stored::Persistent | Stored::PersistentAndKept => meta.persistent,
            Stored::All => true,
        }
    }

    /// The same, for a message that comes on these terms.
    pub(super) fn stores_offered(&self, meta: BatchMeta, offer: Offer) -> bool {
        self.stores(meta) || matches!(self.stored, Stored::PersistentAndKept) && !offer.is_final()
    }

    /// The lane of this rank that such a message belongs in.
    pub(super) fn id_at_rank(&self, rank: u16, meta: BatchMeta) -> LaneId {
        lane_id(rank, if self.stores(meta) { Durability::Durable } else { Durability::Transient })
    }

    /// The lane that such a message belongs in by its priority.
    pub(super) fn id_for(&self, def: &QueueDef, meta: BatchMeta) -> LaneId {
        let priority = match def.kind {
            QueueKind::Quorum => u8::from(meta.priority >= QUORUM_HIGH_PRIORITY),
            _ => meta.priority.min(def.settings.max_priority),
        };
        self.id_at_rank(priority_rank(priority), meta)
    }

    /// Appends a batch to the lane of its priority. Its messages are not yet ready.
    pub(super) fn append(
        &mut self,
        def: &QueueDef,
        batch: Batch,
        incoming: &mut IncomingBatch,
        cx: &mut Context,
    ) -> SeqRange {
        self.append_to(self.id_for(def, batch.meta), def, batch, incoming, cx)
    }

    pub(super) fn append_to(
        &mut self,
        id: LaneId,
        def: &QueueDef,
        batch: Batch,
        incoming: &mut IncomingBatch,
        cx: &mut Context,
    ) -> SeqRange {
        // A transient batch notes how many persistent messages of its priority came before it, by
        // which `work::order` merges the two lanes.
        let durable =
            self.find(lane_id(rank(id), Durability::Durable)).filter(|_| !id.is_durable());
        let order = durable.map_or(0, |lane| cx.store.log(lane.key()).next_seq());
        let lane = self.open(id, cx.store);
        lane.set_ttl(def.settings.message_ttl_ms, cx.store);
        let stamp = Stamp { at_ms: cx.now_ms, order };
        lane.append(batch, stamp, incoming.charge.clone(), incoming.sender.as_mut(), cx.store)
    }

    /// Finds a lane, or makes it.
    pub(super) fn open(&mut self, id: LaneId, store: &mut Store) -> &mut Lane {
        let index = self.position(id).unwrap_or_else(|index| {
            self.lanes.reserve_exact(1);
            let key = LogKey { queue: self.queue, lane: id };
            self.lanes.insert(index, Lane::open(key, self.first_seq, store));
            self.first_seq = self.first_seq.max(store.log(key).next_seq());
            index
        });
        &mut self.lanes[index]
    }

    /// Whether the lane is there, or may be made. If not, the caller refuses its messages.
    pub(super) fn admits(&self, id: LaneId, def: &QueueDef, cx: &mut Context) -> bool {
        let admits =
            self.len() < FREE_LANES || self.find(id).is_some() || cx.store.has_room_for_log();
        if !admits {
            let what = "refuses messages of further priorities or delays";
            cx.store.warn_of_shortage(def.resource(), what, cx.now_ms);
        }
        admits
    }

    /// Removes empty lanes, if there are many. Returns false if it must be asked again later.
    ///
    /// The durable lane with the highest number stays, so that no restart uses a number again.
    pub(super) fn remove_empty(&mut self, store: &mut Store) -> bool {
        if self.len() <= FREE_LANES || store.is_led(self.queue) {
            return true;
        }
        if !store.may_delete_durable_logs() {
            return false;
        }
        let durable = self.iter().filter(|lane| lane.id().is_durable());
        let highest = durable.max_by_key(|lane| store.log(lane.key()).next_seq()).map(Lane::id);
        self.lanes.retain(|lane| {
            let log = store.log(lane.key());
            let stays = !log.live().is_empty() || Some(lane.id()) == highest;
            if !stays {
                self.first_seq = self.first_seq.max(log.next_seq());
                store.delete(lane.key());
            }
            stays
        });
        self.lanes.shrink_to_fit();
        true
    }

    fn position(&self, id: LaneId) -> Result<usize, usize> {
        self.lanes.binary_search_by_key(&id, Lane::id)
    }

    pub(super) fn find(&self, id: LaneId) -> Option<&Lane> {
        self.position(id).ok().map(|index| &self.lanes[index])
    }

    pub(super) fn get(&mut self, id: LaneId) -> &mut Lane {
        let index = self.position(id).expect("a lane stays while it has messages");
        &mut self.lanes[index]
    }

    #[inline]
    pub(super) fn ready(&self) -> Amount {
        self.iter().map(Lane::ready_amount).sum()
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        self.iter().any(|lane| !lane.ready().is_empty())
    }

    pub(super) fn live_count(&self, store: &Store) -> u64 {
        self.iter().map(|lane| store.log(lane.key()).live().count()).sum()
    }

    /// A lane in which the store has found damage.
    pub(super) fn damaged(&self, store: &Store) -> Option<LaneId> {
        let suspects = if store.has_found_damage() { &self.lanes[..] } else { &[] };
        suspects.iter().find(|lane| store.damage(lane.key()).is_some()).map(Lane::id)
    }

    /// Learns when each lane's oldest message came. Returns false if that has begun a read.
    pub(super) fn load_oldest_times(&mut self, store: &mut Store) -> bool {
        let is_done = self.iter_mut().all(|lane| lane.load_oldest_time(store));
        self.is_loading_oldest_times = !is_done;
        is_done
    }

    #[inline]
    pub(super) fn continue_loading_oldest_times(&mut self, store: &mut Store) {
        if self.is_loading_oldest_times {
            self.load_oldest_times(store);
        }
    }
}

impl std::ops::Deref for Lanes {
    type Target = [Lane];

    fn deref(&self) -> &[Lane] {
        &self.lanes
    }
}

impl std::ops::DerefMut for Lanes {
    fn deref_mut(&mut self) -> &mut [Lane] {
        &mut self.lanes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::memory::Use;
    use crate::command::Outcome;
    use crate::queue::rig::Rig;

    #[test]
    fn without_room_a_further_priority_is_refused_until_empty_lanes_have_gone() {
        let rig = &mut Rig::new(|def| def.settings.max_priority = 9);
        let publish = |rig: &mut Rig, priority| rig.publish_with("a", |it| it.priority = priority);
        (0..3).for_each(|priority| _ = publish(rig, priority));
        let _taken = rig.take_room(Use::Indexes);
        assert_eq!([publish(rig, 2), publish(rig, 3)], [vec![], vec![0]]);
        rig.consume(1, 0);
        rig.settle_deliveries(Outcome::Accept);
        rig.upkeep();
        assert!(publish(rig, 3).is_empty());
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a");
    }

    #[test]
    fn a_lane_that_is_made_again_keeps_the_order_of_its_priority() {
        let rig = &mut Rig::new(|def| (def.durable, def.settings.max_priority) = (true, 9));
        let publish = |rig: &mut Rig, words, priority, persistent| {
            rig.publish_with(words, |it| (it.priority, it.persistent) = (priority, persistent))
        };
        publish(rig, "A B C", 1, true);
        publish(rig, "a b", 0, true);
        publish(rig, "c", 0, false);
        for _ in 0..5 {
            rig.get_and_accept();
        }
        rig.upkeep();
        assert_eq!(rig.with(|queue, _| queue.common.lanes.len()), 2);
        publish(rig, "d", 0, true);
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "c d");
    }

    #[test]
    fn a_classic_queue_stores_only_persistent_messages_and_only_if_it_is_durable() {
        let stores = |kind, durable| {
            let lanes = Lanes::new(&QueueDef { kind, durable, ..QueueDef::default() });
            [false, true]
                .map(|persistent| lanes.stores(BatchMeta { persistent, ..Default::default() }))
        };
        assert_eq!(stores(QueueKind::Classic, false), [false, false]);
        assert_eq!(stores(QueueKind::Classic, true), [false, true]);
        assert_eq!(stores(QueueKind::Quorum, true), [true, true]);
    }
}
