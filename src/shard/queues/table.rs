//! A shard's queues by id, and which of them is to act next.

use std::collections::{BTreeSet, VecDeque};

use super::upkeep::{TURN_QUEUES, Upkeep};
use crate::base::ids::{IdMap, QueueId};
use crate::base::limits::{HEAD_AGE_READS_MAX, REPORT_ROWS};
use crate::base::memory::Account;
use crate::queue::{Footprint, Queue, TurnBudget};
use crate::stats::Activity;
use crate::store::Store;

/// A queue, and which of the table's collections has its id.
struct Slot {
    queue: Queue,
    timer_ms: Option<u64>,
    is_touched: bool,
    is_unfinished: bool,
    awaits_room: bool,
    is_unreported: bool,
    is_changed: bool,
    /// What has been charged for it.
    footprint: Footprint,
}
pub(super) struct QueueTable {
    slots: IdMap<QueueId, Box<Slot>>,
    /// To be advanced in this turn.
    touched: VecDeque<QueueId>,
    /// They have used up their budget, and go on in the next turn.
    unfinished: Vec<QueueId>,
    /// They have messages for the forwarder, which had no room for them.
    awaiting_room: VecDeque<QueueId>,
    timers: BTreeSet<(u64, QueueId)>,
    /// They have acted since their last report. So an idle queue costs a scrape nothing.
    unreported: BTreeSet<QueueId>,
    /// How many have had to read their oldest message for this round of reports.
    age_reads: usize,
    upkeep: Upkeep,
}

/// Sets a flag, and returns whether it was clear.
#[inline]
fn raise(flag: &mut bool) -> bool {
    !std::mem::replace(flag, true)
}

impl QueueTable {
    pub(super) fn new(account: &Account) -> Self {
        let (slots, touched, unfinished, awaiting_room, timers, unreported) = Default::default();
        let upkeep = Upkeep::new(account);
        Self { slots, touched, unfinished, awaiting_room, timers, unreported, age_reads: 0, upkeep }
    }

    pub(super) fn insert(&mut self, id: QueueId, queue: Queue) {
        let slot = Slot {
            queue,
            timer_ms: None,
            is_touched: false,
            is_unfinished: false,
            awaits_room: false,
            is_unreported: false,
            is_changed: false,
            footprint: Footprint::default(),
        };
        assert!(self.slots.insert(id, slot.into()).is_none(), "an id is never used again");
        self.touch(id);
    }

    pub(super) fn remove(&mut self, id: QueueId) {
        self.unreported.remove(&id);
        let Some(slot) = self.slots.remove(&id) else { return };
        self.upkeep.replace(slot.footprint, Footprint::default());
        if let Some(at_ms) = slot.timer_ms {
            self.timers.remove(&(at_ms, id));
        }
    }

    #[inline]
    pub(super) fn contains(&self, id: QueueId) -> bool {
        self.slots.contains_key(&id)
    }

    pub(super) fn get(&self, id: QueueId) -> Option<&Queue> {
        self.slots.get(&id).map(|slot| &slot.queue)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Queue> {
        self.slots.values().map(|slot| &slot.queue)
    }

    /// Has the queue advanced in this turn.
    #[inline]
    pub(super) fn touch(&mut self, id: QueueId) {
        if self.slots.get_mut(&id).is_some_and(|slot| raise(&mut slot.is_touched)) {
            self.touched.push_back(id);
        }
    }

    pub(super) fn touch_all(&mut self) {
        let slots = self.slots.iter_mut();
        self.touched.extend(slots.filter_map(|(id, it)| raise(&mut it.is_touched).then_some(*id)));
    }

    /// Lets a queue act, if it is there. `act` is given its budget and returns what is left of it,
    /// from which the table sees when the queue must act again.
    #[inline(always)]
    pub(super) fn act<T>(
        &mut self,
        id: QueueId,
        act: impl FnOnce(&mut Queue, TurnBudget) -> (T, TurnBudget),
    ) -> Option<T> {
        let slot = self.slots.get_mut(&id)?;
        let (outcome, budget) = act(
            &mut slot.queue,
            if slot.is_unfinished { TurnBudget::spent() } else { TurnBudget::default() },
        );
        if !slot.is_unreported && slot.queue.has_been_used() {
            slot.is_unreported = true;
            self.unreported.insert(id);
        }
        if raise(&mut slot.is_changed) {
            self.upkeep.note_change(id);
        }
        if budget.ran_out() && raise(&mut slot.is_unfinished) {
            self.unfinished.push(id);
        }
        if budget.awaits_forward_room() && raise(&mut slot.awaits_room) {
            self.awaiting_room.push_back(id);
        }
        // A timer that is too early costs one idle visit, which is cheaper than moving it each time.
        if let Some(at_ms) =
            slot.queue.deadline_ms().filter(|&at_ms| slot.timer_ms.is_none_or(|set| at_ms < set))
        {
            if let Some(later_ms) = slot.timer_ms.replace(at_ms) {
                self.timers.remove(&(later_ms, id));
            }
            self.timers.insert((at_ms, id));
        }
        Some(outcome)
    }

    /// Touches the queues whose timer is due, whose read has ended, or whose work is unfinished.
    pub(super) fn wake(&mut self, store: &mut Store, now_ms: u64) {
        while let Some(&(_, id)) = self.timers.first().filter(|(at_ms, _)| *at_ms <= now_ms) {
            self.timers.pop_first();
            self.slots.get_mut(&id).expect("a timer goes with its queue").timer_ms = None;
            self.touch(id);
        }
        while let Some(id) = store.take_woken() {
            self.touch(id);
        }
        for id in std::mem::take(&mut self.unfinished) {
            self.slots.entry(id).and_modify(|slot| slot.is_unfinished = false);
            self.touch(id);
        }
    }

    /// Lets some of the queues that have acted free memory, and charges what they keep.
    #[inline]
    pub(super) fn keep_up(&mut self, store: &mut Store, now_ms: u64) {
        for _ in 0..TURN_QUEUES {
            let Some(id) = self.upkeep.pop_due(now_ms) else { return };
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            let (footprint, must_act) = slot.queue.upkeep(store, now_ms);
            self.upkeep.replace(std::mem::replace(&mut slot.footprint, footprint), footprint);
            slot.is_changed = false;
            if must_act {
                self.touch(id);
            }
        }
    }

    pub(super) fn has_work(&self, forward_room_bytes: usize) -> bool {
        self.upkeep.has_work()
            || !self.touched.is_empty()
            || !self.unfinished.is_empty()
            || !self.awaiting_room.is_empty() && forward_room_bytes > 0
    }

    /// The next queue to be advanced in this turn. It may have been removed meanwhile.
    #[inline]
    pub(super) fn pop_next(&mut self, forward_room_bytes: usize) -> Option<QueueId> {
        if let Some(id) = self.awaiting_room.pop_front_if(|_| forward_room_bytes > 0) {
            self.slots.entry(id).and_modify(|slot| slot.awaits_room = false);
            return Some(id);
        }
        let id = self.touched.pop_front()?;
        if let Some(slot) = self.slots.get_mut(&id) {
            slot.is_touched = false;
        }
        Some(id)
    }

    pub(super) fn deadline_ms(&self) -> Option<u64> {
        self.timers.first().map(|&(at_ms, _)| at_ms)
    }

    /// A round of reports begins at id 0. A queue that does not yet know the age of its oldest
    /// message stays unreported, for the next round.
    pub(super) fn take_reports(&mut self, from: QueueId, store: &mut Store) -> Activity {
        if from == QueueId(0) {
            self.age_reads = 0;
        }
        let (mut activity, mut ageless) = (Activity::default(), Vec::new());
        for id in self.unreported.extract_if(from.., |_| true).take(REPORT_ROWS) {
            let slot = self.slots.get_mut(&id).expect("a queue leaves the set when it goes");
            slot.is_unreported = slot.queue.lacks_oldest_time(store);
            if slot.is_unreported && self.age_reads < HEAD_AGE_READS_MAX {
                slot.is_unreported = !slot.queue.load_oldest_time(store);
                self.age_reads += usize::from(slot.is_unreported);
            }
            ageless.extend(slot.is_unreported.then_some(id));
            activity.queues.push((id, slot.queue.report(store)));
            activity.waits.extend(slot.queue.waits().map(|waits| (id, *waits)));
        }
        activity.lacks_oldest_times = !ageless.is_empty();
        self.unreported.extend(ageless);
        activity
    }
}
