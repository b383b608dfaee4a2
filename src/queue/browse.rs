//! Reading a page of a queue's messages, and changing nothing.

use std::collections::VecDeque;
use std::ops::Range;

use super::lane::{Lane, Loading, rank};
use super::order::PRIORITY_RANKS;
use super::{Context, Queue, State};
use crate::base::limits::HTTP_GET_MAX_BYTES;
use crate::base::ranges::Ranges;
use crate::command::{BrowsedMessage, MessageState, Page, PageRequest, Responder};
use crate::store::{LogKey, Store};
use crate::topology::QueueKind;

/// The messages of a lane that were wanted when the page was asked for, and are not yet passed.
struct Strand {
    key: LogKey,
    seqs: Ranges,
}

impl Strand {
    fn nth(&self, mut index: u64) -> Option<u64> {
        self.seqs.iter().find_map(|(seqs, ())| {
            let found = (index < seqs.end - seqs.start).then(|| seqs.start + index);
            index = index.saturating_sub(seqs.end - seqs.start);
            found
        })
    }

    fn pass(&mut self, count: u64) {
        self.seqs.remove(0..self.nth(count).unwrap_or(u64::MAX));
    }

    /// How many of the persistent messages in `self` come before one in the transient `twin`.
    fn count_before(&self, twin: &Self, seq: u64, store: &mut Store) -> Result<u64, Loading> {
        // One that has been settled meanwhile was most likely at the head.
        if !store.log(twin.key).live().overlaps(seq..seq + 1) {
            return Ok(0);
        }
        Ok(self.seqs.count_within(0..store.chunk(twin.key, seq).ok_or(Loading)?.stamp.order))
    }
}

/// A page in the making. It may take several reads and turns.
pub(super) struct Browse {
    /// In the queue's order. None is empty.
    strands: VecDeque<Strand>,
    /// How many messages are still to be passed over.
    offset: u64,
    /// Bounds on how many of those are transient, while that is being searched for.
    search: Option<Range<u64>>,
    count: usize,
    page: Page,
    page_bytes: usize,
    responder: Responder<Page>,
}

impl Browse {
    /// The first strand, and the second if the messages of the two are interleaved.
    fn front(&mut self) -> Option<(&mut Strand, Option<&mut Strand>)> {
        while self.strands.pop_front_if(|strand| strand.seqs.is_empty()).is_some() {}
        let mut strands = self.strands.iter_mut();
        let first = strands.next()?;
        let first_rank = rank(first.key.lane);
        let is_twin = |it: &&mut Strand| rank(it.key.lane) == first_rank && !it.seqs.is_empty();
        Some((first, strands.next().filter(is_twin).filter(|_| first_rank < PRIORITY_RANKS)))
    }

    /// Passes over the offset by counting. Only interleaved lanes take reads, for a binary search.
    fn seek(&mut self, store: &mut Store) -> Result<(), Loading> {
        while self.offset > 0 {
            let (offset, mut search) = (self.offset, self.search.take());
            let Some((first, twin)) = self.front() else { break };
            let count = first.seqs.count() + twin.as_ref().map_or(0, |it| it.seqs.count());
            let offset = offset.min(count);
            let mut transient = 0;
            if let Some(twin) = twin {
                let most = offset.min(twin.seqs.count());
                let bounds = search.get_or_insert(offset.saturating_sub(first.seqs.count())..most);
                while bounds.start < bounds.end {
                    let index = bounds.start.midpoint(bounds.end);
                    let seq = twin.nth(index).expect("the bounds are within its count");
                    match first.count_before(twin, seq, store) {
                        Ok(before) if index + before < offset => bounds.start = index + 1,
                        Ok(_) => bounds.end = index,
                        Err(Loading) => {
                            self.search = search;
                            return Err(Loading);
                        }
                    }
                }
                transient = bounds.start;
                twin.pass(transient);
            }
            first.pass(offset - transient);
            self.offset -= offset;
        }
        Ok(())
    }

    /// Fails if the page needs a read or another turn.
    fn fill(&mut self, queue: &Queue, cx: &mut Context) -> Result<(), Loading> {
        self.seek(cx.store)?;
        while self.page.items.len() < self.count && self.page_bytes < HTTP_GET_MAX_BYTES {
            let Some((mut strand, twin)) = self.front() else { break };
            if !cx.turn.step() {
                return Err(Loading);
            }
            let head = |strand: &Strand| strand.nth(0).expect("it is not empty");
            if let Some(twin) = twin
                && strand.count_before(twin, head(twin), cx.store)? == 0
            {
                strand = twin;
            }
            let (key, seq) = (strand.key, head(strand));
            let (log, one) = (cx.store.log(key), seq..seq + 1);
            if log.live().leading(one.clone()).0.is_none() {
                let (_, next_live) = log.live().leading(seq..u64::MAX);
                strand.seqs.remove(seq..next_live);
                continue;
            }
            let redelivered = log.attempts().overlaps(one.clone());
            let chunk = cx.store.chunk(key, seq).ok_or(Loading)?;
            let batch = chunk.take(one.clone(), usize::MAX).detached();
            let age_ms = cx.now_ms.saturating_sub(chunk.stamp.at_ms);
            strand.seqs.remove(one);
            cx.turn.spend(batch.frames().len());
            self.page_bytes += batch.frames().len();
            let state = queue.state(queue.lanes.find(key.lane).expect("a lane stays"), seq);
            self.page.items.push(BrowsedMessage { batch, state, redelivered, age_ms });
        }
        Ok(())
    }
}

impl Queue {
    /// The responder is dropped unanswered if the queue is not open, or ceases to be.
    pub fn browse(&mut self, request: PageRequest, responder: Responder<Page>, cx: &mut Context) {
        if self.state != State::Open {
            return;
        }
        let strands = self.lanes.iter().map(|lane| Strand {
            key: lane.key,
            seqs: self.selection(lane, request.state, cx.store),
        });
        let strands: VecDeque<_> = strands.filter(|strand| !strand.seqs.is_empty()).collect();
        let page =
            Page { total: strands.iter().map(|it| it.seqs.count()).sum(), items: Vec::new() };
        let PageRequest { offset, count, .. } = request;
        self.browses.push(Browse {
            strands,
            offset,
            search: None,
            count,
            page,
            page_bytes: 0,
            responder,
        });
    }

    pub(super) fn serve_browses(&mut self, cx: &mut Context) {
        for mut browse in std::mem::take(&mut self.browses) {
            match browse.fill(self, cx) {
                Ok(()) => browse.responder.send(browse.page),
                Err(Loading) => self.browses.push(browse),
            }
        }
    }

    /// The state of all its messages, if its type decides that.
    fn fixed_standing(&self) -> Option<MessageState> {
        let held = self.def.holds_for.map(|_| MessageState::Delayed);
        held.or((self.def.kind == QueueKind::Stream).then_some(MessageState::Ready))
    }

    fn state(&self, lane: &Lane, seq: u64) -> MessageState {
        self.fixed_standing().unwrap_or_else(|| match () {
            () if lane.ready.overlaps(seq..seq + 1) => MessageState::Ready,
            () if lane.held.values().any(|it| it.seqs.overlaps(seq..seq + 1)) => {
                MessageState::Unacked
            }
            () => MessageState::Delayed,
        })
    }

    fn selection(&self, lane: &Lane, wanted: Option<MessageState>, store: &Store) -> Ranges {
        let live = store.log(lane.key).live();
        let held = lane.held.values().flat_map(|held| held.seqs.iter());
        let mut seqs = Ranges::default();
        match (wanted, self.fixed_standing()) {
            (None, _) => seqs.clone_from(live),
            (_, Some(fixed)) if wanted == Some(fixed) => seqs.clone_from(live),
            (_, Some(_)) => {}
            (Some(MessageState::Ready), None) => seqs.clone_from(&lane.ready),
            (Some(MessageState::Unacked), None) => held.for_each(|(part, ())| seqs.insert(part)),
            (Some(MessageState::Delayed), None) => {
                seqs.clone_from(live);
                lane.ready.iter().chain(held).for_each(|(part, ())| seqs.remove(part));
            }
        }
        seqs
    }
}
