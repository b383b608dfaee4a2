//! A shard's queues: making and removing them, and giving each its turn.

use std::collections::{BTreeSet, VecDeque};

use super::Shard;
use crate::base::ids::{ConnectionAddr, IdMap, IdSet, QueueId};
use crate::base::limits::{HEAD_AGE_READS_MAX, REPORT_ROWS};
use crate::command::{Answer, Command, Question, ToCatalog, ToQueue, ToSession};
use crate::queue::{self, Queue, TurnBudget};
use crate::stats::Activity;
use crate::store::Store;
use crate::topology::{Change, Entity};

struct Slot {
    queue: Queue,
    /// Its entry in `timers`.
    timer_ms: Option<u64>,
    is_touched: bool,
    /// Whether it is in `unfinished`, and in `awaiting_room`.
    is_parked: bool,
    awaits_room: bool,
    is_unreported: bool,
}

#[derive(Default)]
pub(super) struct Queues {
    slots: IdMap<QueueId, Box<Slot>>,
    /// To be advanced in this turn.
    touched: VecDeque<QueueId>,
    /// They used up their allowance, and go on in the next turn.
    unfinished: Vec<QueueId>,
    /// They have messages for the forwarder, which had no room for them.
    awaiting_room: VecDeque<QueueId>,
    timers: BTreeSet<(u64, QueueId)>,
    /// They have acted since their last report, so an idle queue costs a scrape nothing.
    unreported: BTreeSet<QueueId>,
    /// How many have had to read in this sweep.
    dating_reads: usize,
    /// The exclusive queues that each closing connection still waits for.
    closing_exclusive: IdMap<ConnectionAddr, IdSet<QueueId>>,
}

impl Queues {
    pub(super) fn deadline_ms(&self) -> Option<u64> {
        self.timers.first().map(|&(at_ms, _)| at_ms)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Queue> {
        self.slots.values().map(|slot| &slot.queue)
    }

    pub(super) fn touch(&mut self, id: QueueId) {
        if self
            .slots
            .get_mut(&id)
            .is_some_and(|slot| !std::mem::replace(&mut slot.is_touched, true))
        {
            self.touched.push_back(id);
        }
    }

    /// A sweep begins at 0. A queue that is undated stays unreported, for the next one.
    pub(super) fn take_reports(&mut self, from: QueueId, store: &mut Store) -> Activity {
        if from == QueueId(0) {
            self.dating_reads = 0;
        }
        let (mut activity, mut undated) = (Activity::default(), Vec::new());
        for id in self.unreported.extract_if(from.., |_| true).take(REPORT_ROWS) {
            let slot = self.slots.get_mut(&id).expect("a queue leaves the set when it goes");
            slot.is_unreported = slot.queue.lacks_oldest_time(store);
            if slot.is_unreported && self.dating_reads < HEAD_AGE_READS_MAX {
                slot.is_unreported = !slot.queue.load_oldest_time(store);
                self.dating_reads += usize::from(slot.is_unreported);
            }
            undated.extend(slot.is_unreported.then_some(id));
            activity.queues.push((id, slot.queue.report(store)));
            activity.waits.extend(slot.queue.waits().map(|waits| (id, *waits)));
        }
        activity.has_undated = !undated.is_empty();
        self.unreported.extend(undated);
        activity
    }
}

impl Shard {
    /// Lets a queue act, if it is there, and then does what it has asked for.
    #[inline]
    pub(super) fn with_queue<T>(
        &mut self,
        id: QueueId,
        act: impl FnOnce(&mut Queue, &mut queue::Context) -> T,
    ) -> Option<T> {
        let slot = self.queues.slots.get_mut(&id)?;
        let mut cx = queue::Context {
            now_ms: self.cx.now_ms,
            outbox: &mut self.cx.outbox,
            store: &mut self.store,
            forward_room_bytes: self.forwarder.room_bytes(&self.cx.budget),
            forwards: &mut self.forwarder.fresh,
            late_confirms: &mut self.admission.rulings,
            after_sync: &mut self.admission.after_sync,
            is_stopping: self.stop.has_begun(),
            budget: if slot.is_parked { TurnBudget::spent() } else { TurnBudget::default() },
        };
        let outcome = act(&mut slot.queue, &mut cx);
        if !slot.is_unreported && slot.queue.has_been_used() {
            slot.is_unreported = true;
            self.queues.unreported.insert(id);
        }
        if cx.budget.ran_out() && !std::mem::replace(&mut slot.is_parked, true) {
            self.queues.unfinished.push(id);
        }
        if cx.budget.awaits_forward_room() && !std::mem::replace(&mut slot.awaits_room, true) {
            self.queues.awaiting_room.push_back(id);
        }
        // A timer that is too early costs one idle visit, which is cheaper than moving it each time.
        if let Some(at_ms) =
            slot.queue.deadline_ms().filter(|&at_ms| slot.timer_ms.is_none_or(|set| at_ms < set))
        {
            if let Some(later_ms) = slot.timer_ms.replace(at_ms) {
                self.queues.timers.remove(&(later_ms, id));
            }
            self.queues.timers.insert((at_ms, id));
        }
        if !self.forwarder.fresh.is_empty() {
            self.forwarder.take_fresh();
        }
        if !self.admission.rulings.is_empty() {
            self.apply_rulings(id);
        }
        Some(outcome)
    }

    pub(super) fn deliver_to_queue(&mut self, id: QueueId, command: ToQueue) {
        if self.queues.slots.contains_key(&id) {
            self.with_queue(id, |queue, cx| queue.handle(command, cx));
            return self.queues.touch(id);
        }
        match command {
            ToQueue::Ask(channel, Question::Release(_) | Question::Sync | Question::Echo) => {
                self.cx.outbox.answer(channel, Answer::Done)
            }
            ToQueue::Ask(channel, _) => {
                self.cx.outbox.answer(channel, Answer::Gone { queue: id, messages: 0 })
            }
            ToQueue::Credit { consumer, reserved, .. } => {
                self.cx.outbox.to_session(consumer.channel, ToSession::CreditUsed(reserved))
            }
            _ => {}
        }
    }

    fn can_forward_more(&self) -> bool {
        !self.queues.awaiting_room.is_empty() && self.forwarder.room_bytes(&self.cx.budget) > 0
    }

    pub(super) fn has_queue_work(&self) -> bool {
        !self.queues.touched.is_empty()
            || !self.queues.unfinished.is_empty()
            || self.can_forward_more()
    }

    /// Returns false if no queue had anything to do.
    pub(super) fn advance_next_queue(&mut self) -> bool {
        if self.can_forward_more()
            && let Some(id) = self.queues.awaiting_room.pop_front()
        {
            self.queues.slots.entry(id).and_modify(|slot| slot.awaits_room = false);
            self.with_queue(id, Queue::advance);
            return true;
        }
        let Some(id) = self.queues.touched.pop_front() else { return false };
        if let Some(slot) = self.queues.slots.get_mut(&id) {
            slot.is_touched = false;
        }
        self.with_queue(id, Queue::advance);
        true
    }

    /// Touches the queues whose timer is due, whose read has ended, or whose work is unfinished.
    pub(super) fn wake_queues(&mut self) {
        let queues = &mut self.queues;
        while let Some(&(_, id)) =
            queues.timers.first().filter(|(at_ms, _)| *at_ms <= self.cx.now_ms)
        {
            queues.timers.pop_first();
            queues.slots.get_mut(&id).expect("a timer goes with its queue").timer_ms = None;
            queues.touch(id);
        }
        while let Some(id) = self.store.take_woken() {
            queues.touch(id);
        }
        for id in std::mem::take(&mut queues.unfinished) {
            queues.slots.entry(id).and_modify(|slot| slot.is_parked = false);
            queues.touch(id);
        }
    }

    pub(super) fn apply_to_queues(&mut self, change: &Change) {
        match change {
            Change::Add(Entity::Queue(def)) if def.shard == self.cx.outbox.shard() => {
                self.cx.counters.queues_created += u64::from(def.holds_for.is_none());
                let queue = Queue::new(def.clone(), self.cx.now_ms);
                self.queues.slots.insert(
                    def.id,
                    Slot {
                        queue,
                        timer_ms: None,
                        is_touched: false,
                        is_parked: false,
                        awaits_room: false,
                        is_unreported: false,
                    }
                    .into(),
                );
                self.queues.touch(def.id);
            }
            Change::Replace { new: Entity::Queue(def), .. } => {
                self.with_queue(def.id, |queue, cx| queue.redefine(def.clone(), cx.now_ms));
                self.queues.touch(def.id);
            }
            Change::Remove(Entity::Queue(def)) => {
                let is_ours = self.with_queue(def.id, Queue::remove).is_some();
                self.cx.counters.queues_deleted += u64::from(is_ours && def.holds_for.is_none());
                self.queues.unreported.remove(&def.id);
                def.owner.into_iter().for_each(|owner| self.note_exclusive_gone(owner, def.id));
                if let Some(at_ms) =
                    self.queues.slots.remove(&def.id).and_then(|slot| slot.timer_ms)
                {
                    self.queues.timers.remove(&(at_ms, def.id));
                }
            }
            _ => {}
        }
    }

    /// Has them send their dead letters and ask for their own removal, newest first.
    pub(super) fn close_exclusive(&mut self, owner: ConnectionAddr, mut ids: Vec<QueueId>) {
        ids.retain(|id| self.queues.slots.contains_key(id));
        if ids.is_empty() {
            return self.cx.outbox.catalog.push(ToCatalog::DeleteExclusive(owner));
        }
        self.queues.closing_exclusive.insert(owner, ids.iter().copied().collect());
        let close = |id| (owner.shard, Command::Queue(id, ToQueue::Close));
        self.cx.outbox.send_paced(ids.into_iter().rev().map(close));
    }

    fn note_exclusive_gone(&mut self, owner: ConnectionAddr, id: QueueId) {
        let closing = &mut self.queues.closing_exclusive;
        if closing.get_mut(&owner).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            closing.remove(&owner);
            self.cx.outbox.catalog.push(ToCatalog::DeleteExclusive(owner));
        }
    }

    pub(super) fn adopt_recovered(&mut self) {
        for key in self.store.log_keys().collect::<Vec<_>>() {
            self.with_queue(key.queue, |queue, cx| queue.adopt(key.lane, cx));
        }
    }
}
