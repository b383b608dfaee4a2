//! Reading a page of a queue's messages without changing anything.

use std::collections::VecDeque;
use std::ops::Range;

use super::common::Common;
use super::context::{Context, MustWait};
use super::lane::Lane;
use super::machine::Machine;
use super::rank::{is_priority_lane, rank};

use crate::base::ids::LaneId;
use crate::base::ranges::Ranges;
use crate::command::{BrowsedMessage, MessageState, Page, PageRequest, Responder};
use crate::store::{LogKey, Store};
use crate::topology::{QueueDef, QueueKind};

/// The messages of a lane that had the wanted state when the page was asked for, less those that
/// have since been skipped or put on the page.
struct LaneCursor {
    key: LogKey,
    seqs: Ranges,
}

impl LaneCursor {
    fn nth(&self, mut index: u64) -> Option<u64> {
        self.seqs.iter().find_map(|(seqs, ())| {
            let found = (index < seqs.end - seqs.start).then(|| seqs.start + index);
            index = index.saturating_sub(seqs.end - seqs.start);
            found
        })
    }

    fn skip(&mut self, count: u64) {
        self.seqs.remove(0..self.nth(count).unwrap_or(u64::MAX));
    }

    /// How many of these persistent messages come before `seq` of the `transient` lane.
    fn count_before(&self, transient: &Self, seq: u64, store: &mut Store) -> Result<u64, MustWait> {
        // A message that has been settled meanwhile was most likely at the head.
        if !store.log(transient.key).live().overlaps(seq..seq + 1) {
            return Ok(0);
        }
        Ok(self.seqs.count_within(0..store.chunk(transient.key, seq).ok_or(MustWait)?.stamp.order))
    }
}

/// A page in the making. It may take several reads and turns.
struct Browse {
    /// In the order of the lanes.
    cursors: VecDeque<LaneCursor>,
    /// How many messages are still to be skipped.
    offset: u64,
    /// Bounds on how many of those are transient, while that is being searched for.
    search: Option<Range<u64>>,
    count: usize,
    page: Page,
    page_bytes: usize,
    bytes_max: usize,
    responder: Responder<Page>,
}

impl Browse {
    /// The first lane with messages left, and the transient lane of the same priority if that has
    /// some too. The messages of those two are interleaved.
    fn front(&mut self) -> Option<(&mut LaneCursor, Option<&mut LaneCursor>)> {
        while self.cursors.pop_front_if(|cursor| cursor.seqs.is_empty()).is_some() {}
        let mut cursors = self.cursors.iter_mut();
        let first = cursors.next()?;
        let first_rank = rank(first.key.lane);
        let is_same_rank =
            |it: &&mut LaneCursor| rank(it.key.lane) == first_rank && !it.seqs.is_empty();
        Some((
            first,
            cursors.next().filter(is_same_rank).filter(|_| first_rank < LaneId::PRIORITY_RANKS),
        ))
    }

    /// Skips the offset by counting. Only interleaved lanes take reads, for a binary search.
    fn seek(&mut self, store: &mut Store) -> Result<(), MustWait> {
        while self.offset > 0 {
            let (offset, mut search) = (self.offset, self.search.take());
            let Some((first, transient)) = self.front() else { break };
            let count = first.seqs.count() + transient.as_ref().map_or(0, |it| it.seqs.count());
            let offset = offset.min(count);
            let mut skipped = 0;
            if let Some(transient) = transient {
                let most = offset.min(transient.seqs.count());
                let bounds = search.get_or_insert(offset.saturating_sub(first.seqs.count())..most);
                while bounds.start < bounds.end {
                    let index = bounds.start.midpoint(bounds.end);
                    let seq = transient.nth(index).expect("the bounds are within its count");
                    match first.count_before(transient, seq, store) {
                        Ok(before) if index + before < offset => bounds.start = index + 1,
                        Ok(_) => bounds.end = index,
                        Err(MustWait) => {
                            self.search = search;
                            return Err(MustWait);
                        }
                    }
                }
                skipped = bounds.start;
                transient.skip(skipped);
            }
            first.skip(offset - skipped);
            self.offset -= offset;
        }
        Ok(())
    }

    /// Fails if the page needs a read or another turn.
    fn fill(
        &mut self,
        machine: &Machine,
        common: &Common,
        cx: &mut Context,
    ) -> Result<(), MustWait> {
        self.seek(cx.store)?;
        while self.page.items.len() < self.count && self.page_bytes < self.bytes_max {
            let Some((mut cursor, transient)) = self.front() else { break };
            if !cx.budget.take_step() {
                return Err(MustWait);
            }
            let head = |cursor: &LaneCursor| cursor.nth(0).expect("it is not empty");
            if let Some(transient) = transient
                && cursor.count_before(transient, head(transient), cx.store)? == 0
            {
                cursor = transient;
            }
            let (key, seq) = (cursor.key, head(cursor));
            let (log, one) = (cx.store.log(key), seq..seq + 1);
            if log.live().leading(one.clone()).0.is_none() {
                let (_, next_live) = log.live().leading(seq..u64::MAX);
                cursor.seqs.remove(seq..next_live);
                continue;
            }
            let redelivered = log.attempts().overlaps(one.clone());
            let chunk = cx.store.chunk(key, seq).ok_or(MustWait)?;
            let batch = chunk.take(one.clone(), usize::MAX);
            let age_ms = cx.now_ms.saturating_sub(cx.time_history.backdated_ms(chunk.stamp.at_ms));
            let due_ms = match machine {
                Machine::Work(work) => work.retry_due_ms(key.lane, seq),
                // In a lane of hops, the order is the end of the delay.
                Machine::Delay(_) if !is_priority_lane(key.lane) => Some(chunk.stamp.order),
                Machine::Delay(_) | Machine::Stream(_) => None,
            };
            let due_in_ms = due_ms.map(|ms| ms.saturating_sub(cx.now_ms));
            cursor.seqs.remove(one);
            cx.budget.spend_bytes(batch.frames().len());
            self.page_bytes += batch.frames().len();
            // A page that kept a lease could wait for the room of its next message for ever.
            let batch =
                if self.page_bytes < self.bytes_max { batch.copied() } else { batch.detached() };
            let state =
                state_of(seq, common.lanes.find(key.lane).expect("a lane stays"), &common.def);
            self.page.items.push(BrowsedMessage { batch, state, redelivered, age_ms, due_in_ms });
        }
        Ok(())
    }
}

/// The pages that a queue is making.
#[derive(Default)]
pub(super) struct Browses {
    unfinished: Vec<Browse>,
}

impl Browses {
    pub(super) fn begin(
        &mut self,
        request: PageRequest,
        responder: Responder<Page>,
        common: &Common,
        store: &Store,
    ) {
        let PageRequest { state, offset, count, bytes_max } = request;
        let cursors = common.lanes.iter().map(|lane| LaneCursor {
            key: lane.key(),
            seqs: select(state, lane, &common.def, store),
        });
        let cursors: VecDeque<_> = cursors.filter(|cursor| !cursor.seqs.is_empty()).collect();
        let page =
            Page { total: cursors.iter().map(|it| it.seqs.count()).sum(), items: Vec::new() };
        let browse = Browse {
            cursors,
            offset,
            search: None,
            count,
            page,
            page_bytes: 0,
            bytes_max,
            responder,
        };
        self.unfinished.push(browse);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }

    /// Goes on with each page, and sends those that are complete.
    #[inline]
    pub(super) fn serve(&mut self, machine: &Machine, common: &Common, cx: &mut Context) {
        if self.unfinished.is_empty() {
            return;
        }
        for mut browse in std::mem::take(&mut self.unfinished) {
            match browse.fill(machine, common, cx) {
                Ok(()) => browse.responder.send(browse.page),
                Err(MustWait) => self.unfinished.push(browse),
            }
        }
    }
}

/// The state of all of a queue's messages, if its type decides that.
fn uniform_state(def: &QueueDef) -> Option<MessageState> {
    let delayed = def.hidden_queue_of.map(|_| MessageState::Delayed);
    delayed.or((def.kind == QueueKind::Stream).then_some(MessageState::Ready))
}

fn state_of(seq: u64, lane: &Lane, def: &QueueDef) -> MessageState {
    match uniform_state(def) {
        Some(state) => state,
        None if lane.ready().overlaps(seq..seq + 1) => MessageState::Ready,
        None if lane.unacked().contains(seq) => MessageState::Unacked,
        None => MessageState::Delayed,
    }
}

/// The messages of a lane that have the wanted state, or all if none is given.
fn select(wanted: Option<MessageState>, lane: &Lane, def: &QueueDef, store: &Store) -> Ranges {
    let (live, unacked) = (store.log(lane.key()).live(), lane.unacked().ranges());
    let mut seqs = Ranges::default();
    match (wanted, uniform_state(def)) {
        (None, _) => seqs.clone_from(live),
        (_, Some(uniform)) if wanted == Some(uniform) => seqs.clone_from(live),
        (_, Some(_)) => {}
        (Some(MessageState::Ready), None) => seqs.clone_from(lane.ready()),
        (Some(MessageState::Unacked), None) => unacked.for_each(|part| seqs.insert(part)),
        (Some(MessageState::Delayed), None) => {
            seqs.clone_from(live);
            let ready = lane.ready().iter().map(|(part, ())| part);
            ready.chain(unacked).for_each(|part| seqs.remove(part));
        }
    }
    seqs
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, OnceLock};

    use super::*;
    use crate::queue::rig::{Rig, bodies};

    fn page(rig: &mut Rig, state: Option<MessageState>, offset: u64) -> String {
        let page = Arc::new(OnceLock::<Page>::new());
        let sent = page.clone();
        let responder = Responder(Arc::new(move |it| sent.set(it).unwrap()));
        rig.with(|queue, cx| {
            queue.browse(
                PageRequest { state, offset, count: 3, bytes_max: usize::MAX },
                responder,
                cx,
            )
        });
        rig.advance_to(0);
        bodies(page.get().unwrap().items.iter().map(|it| &it.batch))
    }

    #[test]
    fn a_page_at_any_offset_interleaves_persistent_and_transient_messages() {
        let rig = &mut Rig::new(|def| def.durable = true);
        for (words, persistent) in [("a b", true), ("c", false), ("d", true), ("e", false)] {
            rig.publish_with(words, |meta| meta.persistent = persistent);
        }
        let pages = [0, 1, 2, 3, 4, 5].map(|offset| page(rig, None, offset));
        assert_eq!(pages, ["a b c", "b c d", "c d e", "d e", "e", ""]);
    }

    #[test]
    fn a_page_has_only_messages_in_the_wanted_state() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b c");
        rig.consume(1, 1);
        assert_eq!(page(rig, Some(MessageState::Unacked), 0), "a");
        assert_eq!(page(rig, Some(MessageState::Ready), 0), "b c");
    }
}
