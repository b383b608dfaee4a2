//! A lane: one log of a queue, and the state of each message in it.
//!
//! A message is live from when it is appended until it is settled. In a work queue each live
//! message is in exactly one state: ready, unacknowledged, waiting for a retry, outgoing to another
//! queue, or being purged. The lane keeps the first two.

use super::age::OldestTime;
use super::context::{Context, MustWait};
use super::split::{Amount, ByteSplit};
use super::unacked::Unacked;
use crate::base::ids::{LaneId, SessionAddr};
use crate::base::ranges::Ranges;
use crate::command::SeqRange;
use crate::message::{Batch, BatchMeta};
use crate::store::{LogKey, MemoryCharge, Sender, Stamp, Store, TtlHistory};

/// When a message is due, if ever.
#[derive(Clone, Copy)]
struct Deadline {
    seq: u64,
    stamp_ms: u64,
    at_ms: Option<u64>,
}

const _: () = assert!(size_of::<Lane>() < crate::store::room::LANE_BYTES);

pub(super) struct Lane {
    key: LogKey,
    ready: Ranges,
    ready_bytes: u64,
    /// The ready messages within these numbers go before the others. See [`Self::make_ready_last`].
    round: std::ops::Range<u64>,
    unacked: Unacked,
    /// That of the latest head, so that waiting for the head needs no chunk in memory.
    cached_deadline: Option<Deadline>,
    oldest_time: OldestTime,
    /// The TTL that the queue had when each message came.
    ttls: TtlHistory,
}

impl Lane {
    /// Opens the log. All that recovery has found in it is ready. A new one begins at `first_seq`.
    pub(super) fn open(key: LogKey, first_seq: u64, store: &mut Store) -> Self {
        let log = store.open_from(key, first_seq);
        Self {
            key,
            ready: log.live().clone(),
            ready_bytes: log.body_bytes(),
            round: 0..0,
            unacked: Unacked::default(),
            cached_deadline: None,
            oldest_time: OldestTime::default(),
            ttls: log.queue_ttls().clone(),
        }
    }

    pub(super) fn id(&self) -> LaneId {
        self.key.lane
    }

    pub(super) fn key(&self) -> LogKey {
        self.key
    }

    pub(super) fn ready(&self) -> &Ranges {
        &self.ready
    }

    pub(super) fn ready_amount(&self) -> Amount {
        Amount { count: self.ready.count(), body_bytes: self.ready_bytes }
    }

    pub(super) fn unacked(&self) -> &Unacked {
        &self.unacked
    }

    pub(super) fn ttls(&self) -> &TtlHistory {
        &self.ttls
    }

    /// Frees what it can. Returns what its numbers still take, with those of its log.
    pub(super) fn shrink(&mut self, store: &Store) -> usize {
        self.ready.heap_bytes() + self.unacked.shrink() + store.log(self.key).ranges_bytes()
    }

    /// Appends messages to the log. They are not yet ready.
    pub(super) fn append(
        &mut self,
        batch: Batch,
        stamp: Stamp,
        charge: MemoryCharge,
        sender: Option<&mut Sender>,
        store: &mut Store,
    ) -> SeqRange {
        let body_bytes = batch.body_bytes();
        let seqs = store.append(self.key, batch, stamp, charge, sender);
        SeqRange { lane: self.id(), seqs, body_bytes }
    }

    /// Gives the messages that come from now on the queue's present TTL.
    #[inline]
    pub(super) fn set_ttl(&mut self, ttl_ms: Option<u64>, store: &mut Store) {
        if self.ttls.is_only(ttl_ms) {
            return;
        }
        let log = store.log(self.key);
        let oldest_seq = log.live().first().map_or(log.next_seq(), |seqs| seqs.start);
        // Messages that were stored without a history count as having come under this TTL.
        let first_seq = if self.ttls.is_empty() { oldest_seq } else { log.next_seq() };
        if self.ttls.set(first_seq, ttl_ms, oldest_seq) {
            store.set_ttls(self.key, &self.ttls);
        }
    }

    pub(super) fn set_ttl_if_unknown(&mut self, ttl_ms: Option<u64>, store: &mut Store) {
        if self.ttls.is_empty() {
            self.set_ttl(ttl_ms, store);
        }
    }

    pub(super) fn make_ready(&mut self, range: SeqRange) {
        debug_assert!(!self.ready.overlaps(range.seqs.clone()), "a message is ready only once");
        self.ready.insert(range.seqs);
        self.ready_bytes += range.body_bytes;
    }

    /// Makes messages ready behind those that have yet to have their turn.
    ///
    /// If 3 comes back while 4 to 9 are ready, those become the round. What comes back or arrives
    /// during the round waits for its end, and the lane then goes on from its oldest message.
    pub(super) fn make_ready_last(&mut self, range: SeqRange, store: &Store) {
        if !self.ready.overlaps(self.round.clone()) {
            self.round = 0..store.log(self.key).next_seq();
        }
        self.round.start = range.seqs.end.clamp(self.round.start, self.round.end);
        self.make_ready(range);
    }

    /// The consecutive ready messages that leave next.
    #[inline]
    pub(super) fn head(&self) -> Option<std::ops::Range<u64>> {
        let in_round =
            (!self.round.is_empty()).then(|| self.ready.within(self.round.clone()).next());
        in_round.flatten().map(|(seqs, ())| seqs).or_else(|| self.ready.first())
    }

    /// Takes the messages of `batch`, which begin at `seq`, out of the ready ones.
    pub(super) fn take_ready(&mut self, seq: u64, batch: &Batch) -> SeqRange {
        let seqs = seq..seq + u64::from(batch.count());
        self.take_ready_range(SeqRange { lane: self.id(), seqs, body_bytes: batch.body_bytes() })
    }

    /// The range's bytes may be an estimate, so the lane's total is corrected when it empties.
    pub(super) fn take_ready_range(&mut self, range: SeqRange) -> SeqRange {
        debug_assert_eq!(self.ready.count_within(range.seqs.clone()), range.count());
        self.ready.remove(range.seqs.clone());
        let left_bytes = self.ready_bytes.saturating_sub(range.body_bytes);
        self.ready_bytes = if self.ready.is_empty() { 0 } else { left_bytes };
        range
    }

    /// Takes the first consecutive ready messages within `bounds`, without reading them.
    pub(super) fn take_first_ready(
        &mut self,
        bounds: std::ops::Range<u64>,
        split: &mut ByteSplit,
    ) -> Option<SeqRange> {
        let (seqs, ()) = self.ready.within(bounds).next()?;
        Some(self.take_ready_range(split.take(seqs)))
    }

    pub(super) fn take_all_ready(&mut self) -> impl Iterator<Item = SeqRange> + use<> {
        let mut split = self.split_ready_bytes();
        self.ready_bytes = 0;
        std::mem::take(&mut self.ready).into_ranges().map(move |seqs| split.take(seqs))
    }

    /// For those who take ready messages out without reading them.
    pub(super) fn split_ready_bytes(&self) -> ByteSplit {
        ByteSplit::new(self.id(), self.ready_amount())
    }

    /// Moves the messages of `batch`, which begin at `seq`, from ready to unacknowledged.
    #[inline]
    pub(super) fn deliver(&mut self, seq: u64, batch: &Batch, session: SessionAddr) {
        let range = self.take_ready(seq, batch);
        self.unacked.insert(session, range);
    }

    /// Gives a session back what it held under an earlier leader, as far as that is still ready.
    pub(super) fn claim(&mut self, session: SessionAddr, seqs: &Ranges, body_bytes: u64) {
        let mut split = ByteSplit::new(self.id(), Amount { count: seqs.count(), body_bytes });
        for (seqs, ()) in seqs.iter() {
            while let Some(range) = self.take_first_ready(seqs.clone(), &mut split) {
                self.unacked.insert(session, range);
            }
        }
    }

    #[inline]
    pub(super) fn take_unacked(&mut self, session: SessionAddr, range: &SeqRange) {
        self.unacked.remove(session, range);
    }

    /// Removes messages from the log for good.
    pub(super) fn settle(&self, range: SeqRange, store: &mut Store) {
        debug_assert!(!self.ready.overlaps(range.seqs.clone()), "a ready message is not settled");
        debug_assert_eq!(
            store.log(self.key).live().count_within(range.seqs.clone()),
            range.count()
        );
        store.settle(self.key, range.seqs, range.body_bytes);
    }

    /// When the first ready message is due. `rule` is given the queue's TTL for that message, and
    /// the stamp and metadata of its batch. It is not asked again until the head changes.
    pub(super) fn head_deadline(
        &mut self,
        store: &mut Store,
        rule: impl FnOnce(Option<u64>, Stamp, BatchMeta) -> Option<u64>,
    ) -> Result<Option<u64>, MustWait> {
        let Some(seq) = self.ready.first().map(|seqs| seqs.start) else { return Ok(None) };
        if let Some(cached) = self.cached_deadline.filter(|it| it.seq == seq) {
            return Ok(cached.at_ms);
        }
        let chunk = store.chunk(self.key, seq).ok_or(MustWait)?;
        let at_ms = rule(self.ttls.ttl_ms(seq), chunk.stamp, chunk.batch.meta);
        self.cached_deadline = Some(Deadline { seq, stamp_ms: chunk.stamp.at_ms, at_ms });
        Ok(at_ms)
    }

    /// The same, less the downtime that has been counted since the message came.
    pub(super) fn backdated_head_deadline(
        &mut self,
        cx: &mut Context,
        rule: impl FnOnce(Option<u64>, Stamp, BatchMeta) -> Option<u64>,
    ) -> Result<Option<u64>, MustWait> {
        let due = self.head_deadline(cx.store, rule)?.zip(self.cached_deadline);
        Ok(due.map(|(at_ms, head)| {
            at_ms.saturating_sub(cx.time_history.downtime_since_ms(head.stamp_ms))
        }))
    }

    /// When the oldest live message came. See [`OldestTime::estimate_ms`].
    pub(super) fn oldest_ms(&self, store: &Store) -> Option<u64> {
        self.oldest_time.estimate_ms(self.key, store)
    }

    pub(super) fn oldest_timestamp(&self, store: &Store) -> Option<u64> {
        self.oldest_time.timestamp(store.log(self.key))
    }

    pub(super) fn lacks_oldest_time(&self, store: &Store) -> bool {
        self.oldest_time.unknown_seq(store.log(self.key)).is_some()
    }

    /// Returns false if that has begun a read.
    pub(super) fn load_oldest_time(&mut self, store: &mut Store) -> bool {
        self.oldest_time.load(self.key, store)
    }

    /// Asserts that the ready and the unacknowledged messages are live, and that none is both.
    pub(super) fn assert_consistent(&self, store: &Store) {
        let live = store.log(self.key).live();
        let is_live =
            |seqs: &std::ops::Range<u64>| live.count_within(seqs.clone()) == seqs.end - seqs.start;
        assert!(self.ready.iter().all(|(seqs, ())| is_live(&seqs)), "a ready message is live");
        for seqs in self.unacked.ranges() {
            assert!(is_live(&seqs), "an unacknowledged message is live");
            assert!(!self.ready.overlaps(seqs), "an unacknowledged message is not ready");
        }
    }
}
