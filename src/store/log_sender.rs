//! Turning the logs of some queues into the effects that bring another copy of them up to date.
//!
//! A batch that many logs share must travel once, and be stored once. So a log is sent only as far as
//! its next shared batch, and waits there for the others. Say log 1 has batches A, X and B, and log 2 has X.
//!
//! 1. A is sent. Both logs then wait at X.
//! 2. X is sent, with an effect for each log.
//! 3. B is sent, and the states of both logs.
//!
//! Before all that, the other copy hears what it may drop, since it may need that room for the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;

use super::cache::{Chunk, MemoryCharge, parts_within};
use super::effects::{Effect, Effects};
use super::{LogKey, Store};
use crate::base::ids::{LaneId, QueueId};
use crate::base::limits::KIB;
use crate::base::ranges::Ranges;

/// How many chunks one call looks at. Each 4 KiB that it takes the checksum of count as one more.
const STEPS_MAX: usize = 4096;
/// How many logs may wait for a read at once.
const READS_MAX: usize = 64;
/// After so long, one large message is read without a lease. All leases may be with messages that wait
/// for a commit, and the commit for this copy.
const READ_WAIT_MS: u64 = 500;

struct Cursor {
    key: LogKey,
    /// What is left to send.
    seqs: Range<u64>,
}

/// The length and the checksum of a batch's frames. If two batches have the same, they only take more room.
type Fingerprint = (usize, u32);

/// The logs that wait at one batch.
struct Holders {
    at_ms: u64,
    cursors: Vec<Cursor>,
}

impl Holders {
    /// Of two batches with the same time, the one that more logs have reached is likely the earlier.
    fn turn(&self, batch: Fingerprint) -> (u64, Reverse<usize>, Fingerprint) {
        (self.at_ms, Reverse(self.cursors.len()), batch)
    }
}

#[derive(Default)]
struct Waiting {
    by_batch: BTreeMap<Fingerprint, Holders>,
    turns: BTreeSet<(u64, Reverse<usize>, Fingerprint)>,
}

impl Waiting {
    fn add(&mut self, batch: Fingerprint, at_ms: u64, cursor: Cursor) {
        let holders = self.by_batch.entry(batch).or_insert(Holders { at_ms, cursors: Vec::new() });
        self.turns.remove(&holders.turn(batch));
        holders.at_ms = holders.at_ms.min(at_ms);
        holders.cursors.push(cursor);
        self.turns.insert(holders.turn(batch));
    }

    fn pop_oldest(&mut self) -> Option<Vec<Cursor>> {
        let (.., batch) = self.turns.pop_first()?;
        self.by_batch.remove(&batch).map(|it| it.cursors)
    }
}

/// What one call has done.
#[derive(Default)]
struct Work {
    steps: usize,
    has_read: bool,
    /// The logs that wait for a read.
    unread: Vec<Cursor>,
}

impl Work {
    fn can_go_on(&self) -> bool {
        self.steps < STEPS_MAX && self.unread.len() < READS_MAX
    }
}

/// The shared batch that the last log was at. The next is likely at it too, and then finds it in
/// memory and needs no checksum.
struct KeptBatch {
    frames: Bytes,
    fingerprint: Fingerprint,
    _charge: MemoryCharge,
}

#[derive(Default)]
pub struct LogSender {
    /// The logs of which the other copy has yet to hear what it may drop.
    unpruned: Vec<LogKey>,
    /// Those that are not begun.
    queues: Vec<QueueId>,
    /// The other copy has had all messages below these numbers.
    known: BTreeMap<LogKey, u64>,
    /// A log that is begun is in one of these three. The last has those whose shared batch is being sent.
    advancing: Vec<Cursor>,
    waiting: Waiting,
    sharing: Vec<Cursor>,
    part: Effects,
    /// Since when it has done nothing but wait for reads.
    stalled_ms: Option<u64>,
    kept: Option<KeptBatch>,
}

impl LogSender {
    pub fn new(queues: Vec<QueueId>, known: BTreeMap<LogKey, u64>) -> Self {
        Self { unpruned: known.keys().copied().collect(), queues, known, ..Self::default() }
    }

    pub fn is_done(&self) -> bool {
        self.unpruned.is_empty()
            && self.queues.is_empty()
            && self.advancing.is_empty()
            && self.waiting.turns.is_empty()
            && self.sharing.is_empty()
    }

    /// The next `bytes` or so. It has less, or nothing, if messages must first be read from the disk.
    pub fn next_part(&mut self, bytes: usize, store: &mut Store, now_ms: u64) -> Effects {
        if !self.unpruned.is_empty() {
            let part = self.prune(bytes, store);
            if !part.is_empty() {
                return part;
            }
        }
        let work = &mut Work::default();
        self.fill(bytes, store, work);
        let next = self.sharing.last().or(self.advancing.last()).filter(|_| !work.has_read);
        self.stalled_ms = next.map(|_| self.stalled_ms.unwrap_or(now_ms));
        // The kept batch is most likely what is wanted, and has its room already.
        let wait_ms = if self.kept.is_some() { 1 } else { READ_WAIT_MS };
        if let Some(cursor) = next
            && self.stalled_ms.take_if(|it| now_ms >= *it + wait_ms).is_some()
        {
            store.read_without_lease(cursor.key);
        }
        if !self.sharing.is_empty() || self.part.is_empty() {
            return Effects::default();
        }
        // The next call may have to wait for the other copy.
        self.kept = None;
        std::mem::take(&mut self.part)
    }

    fn prune(&mut self, bytes: usize, store: &Store) -> Effects {
        let mut part = Effects::default();
        while part.weight_bytes() < bytes
            && let Some(key) = self.unpruned.pop()
        {
            let Some(state) = store.logs.get(&key).map(|log| &log.state) else { continue };
            let (end, mut live) = (self.known[&key].min(state.next_seq), state.live.clone());
            live.remove(end..u64::MAX);
            part.push(key, Effect::Remaining { live, end });
        }
        part
    }

    fn fill(&mut self, bytes: usize, store: &mut Store, work: &mut Work) {
        loop {
            while work.can_go_on()
                && let Some(cursor) = self.sharing.pop()
            {
                self.share(cursor, store, work);
            }
            self.sharing.append(&mut work.unread);
            while self.sharing.is_empty()
                && self.part.weight_bytes() < bytes
                && work.can_go_on()
                && let Some(cursor) = self.advancing.pop()
            {
                self.advance(cursor, bytes, store, work);
            }
            self.advancing.append(&mut work.unread);
            let is_free = self.sharing.is_empty() && self.advancing.is_empty();
            if !is_free || self.is_done() || self.part.weight_bytes() >= bytes {
                return;
            }
            match self.queues.pop() {
                Some(queue) => self.begin_queue(queue, store),
                None => self.sharing.extend(self.waiting.pop_oldest().into_iter().flatten()),
            }
        }
    }

    fn begin_queue(&mut self, queue: QueueId, store: &Store) {
        for (seen_ids, capacity) in store.seen.parts(queue) {
            let key = LogKey { queue, lane: LaneId::default() };
            self.part.push(key, Effect::Seen { seen_ids, capacity });
        }
        for key in store.copied_logs(queue) {
            let end = store.logs[&key].next_seq();
            let seqs = self.known.get(&key).map_or(0, |&it| it.min(end))..end;
            self.advancing.push(Cursor { key, seqs });
        }
    }

    /// Sends the log's next batch, or its state at the end, or has it wait at a shared batch.
    fn advance(&mut self, mut cursor: Cursor, bytes: usize, store: &mut Store, work: &mut Work) {
        work.steps += 1;
        let Some(live) = next_live(&cursor, store) else {
            return push_state(cursor.key, cursor.seqs.end, store, &mut self.part);
        };
        let Some(chunk) = store.chunk(cursor.key, live.start) else {
            return work.unread.push(cursor);
        };
        work.has_read = true;
        if chunk.is_shared() {
            let batch = self.keep(chunk, work);
            return self.waiting.add(batch, chunk.stamp.at_ms, cursor);
        }
        let batch = chunk.take(live.clone(), bytes);
        self.part.push_batch(cursor.key, live.start, chunk.stamp, &batch);
        cursor.seqs.start = live.start + u64::from(batch.count());
        self.advancing.push(cursor);
    }

    fn keep(&mut self, chunk: &Chunk, work: &mut Work) -> Fingerprint {
        let frames = chunk.batch.frames();
        self.kept.take_if(|it| !std::ptr::eq(&it.frames[..], &frames[..]));
        let take = || {
            work.steps += frames.len() / (4 * KIB);
            let fingerprint = (frames.len(), crc32fast::hash(frames));
            KeptBatch { frames: frames.clone(), fingerprint, _charge: chunk.charge.clone() }
        };
        self.kept.get_or_insert_with(take).fingerprint
    }

    /// Sends the log's next batch whole, so that it is the same for all logs, and then what this one has settled of it.
    fn share(&mut self, mut cursor: Cursor, store: &mut Store, work: &mut Work) {
        work.steps += 1;
        let key = cursor.key;
        if let Some(live) = next_live(&cursor, store) {
            let Some(chunk) = store.chunk(key, live.start) else { return work.unread.push(cursor) };
            self.keep(chunk, work);
            let (seqs, batch) = (chunk.seqs(), chunk.batch.clone());
            self.part.push_batch(key, seqs.start, chunk.stamp, &batch);
            let mut settled = Ranges::default();
            settled.insert(seqs.clone());
            store.logs[&key].live().within(seqs.clone()).for_each(|(it, ())| settled.remove(it));
            for (seq, batch) in parts_within(seqs.start, batch, &settled) {
                let seqs = seq..seq + u64::from(batch.count());
                self.part.push(key, Effect::Settled { seqs, body_bytes: batch.body_bytes() });
            }
            (cursor.seqs.start, work.has_read) = (seqs.end.min(cursor.seqs.end), true);
        }
        self.advancing.push(cursor);
    }
}

fn next_live(Cursor { key, seqs }: &Cursor, store: &Store) -> Option<Range<u64>> {
    store.logs.get(key)?.live().within(seqs.clone()).next().map(|(live, ())| live)
}

fn push_state(key: LogKey, end: u64, store: &Store, effects: &mut Effects) {
    let Some(state) = store.logs.get(&key).map(|log| &log.state) else { return };
    let returns =
        state.attempts.within(0..end).map(|(seqs, attempts)| Effect::Returned { seqs, attempts });
    let deaths = state.dead.within(0..end).map(|(seqs, death)| Effect::Died { seqs, death });
    let refusals = state.refusals.iter().flat_map(|it| it.iter());
    let refusals = refusals.map(|(seqs, by)| Effect::Refused { seqs, by: by.to_vec() });
    let first =
        [Effect::Remaining { live: state.live.clone(), end }, Effect::Ttls(state.ttls.clone())];
    first
        .into_iter()
        .chain(returns)
        .chain(deaths)
        .chain(refusals)
        .for_each(|it| effects.push(key, it));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::GroupId;
    use crate::base::lease::Lease;
    use crate::base::memory::Use;
    use crate::store::disk::JobKind;
    use crate::store::testing::*;

    #[test]
    fn batch_of_many_logs_is_sent_and_stored_once_however_much_each_has_settled() {
        let (mut from, mut to, logs) = (TestStore::new(), TestStore::new(), logs(100));
        logs.iter().for_each(|&key| from.store.open_copy(key));
        from.broadcast(&logs[..60], 30);
        from.append(3);
        from.broadcast(&logs, 20);
        from.checkpoint();
        from.flush();
        for (count, &key) in (1..20).zip(&logs) {
            from.store.settle(key, 0..count, count * BODY_BYTES as u64);
        }
        let queues = logs.iter().map(|it| it.queue).collect();
        let (mut sender, mut sent_count) = (LogSender::new(queues, BTreeMap::new()), 0);
        while !sender.is_done() {
            let part = sender.next_part(KIB, &mut from.store, 0);
            sent_count += part.batches.iter().map(|it| it.count()).sum::<u32>();
            to.store.apply(part, |_| true);
            from.flush();
        }
        assert_eq!(sent_count, 53);
        for key in logs {
            let [from, to] = [&from, &to].map(|it| it.store.log(key));
            assert!(from.live().iter().eq(to.live().iter()));
            assert_eq!(from.body_bytes(), to.body_bytes());
        }
        to.checkpoint();
        to.flush();
        assert!(to.segment_bytes() < 2 * from.segment_bytes());
        to.assert_readable();
    }

    #[test]
    fn a_log_that_grows_while_it_is_sent_has_the_same_bytes_on_both_copies_even_after_a_crash() {
        let [mut from, mut to] = [(); 2].map(|()| TestStore::new());
        for test in [&mut from, &mut to] {
            test.store.open_copy(LOG);
            test.append(4);
        }
        // As if the first had been much smaller than the others.
        from.store.settle(LOG, 0..1, 1);
        from.append(4);
        let mut sender = LogSender::new(vec![LOG.queue], BTreeMap::from([(LOG, 4)]));
        to.store.apply(sender.next_part(1, &mut from.store, 0), |_| true);
        assert_eq!(to.live(), [1, 2, 3], "it has made room before any message has come");
        to.store.apply(sender.next_part(1, &mut from.store, 0), |_| true);
        from.append(1);
        while !sender.is_done() {
            to.store.apply(sender.next_part(KIB, &mut from.store, 0), |_| true);
            from.flush();
        }
        // The group's log has the rest.
        to.append(1);
        from.store.lead(LOG.queue, GroupId(0));
        from.store.open_from(LOG, 0);
        from.store.take_effects(GroupId(0));
        from.store.recount(LOG.queue);
        to.store.apply(from.store.take_effects(GroupId(0)), |_| true);
        to.flush();
        let to = TestStore::recover(to.folder).unwrap();
        assert_eq!(to.live(), from.live());
        assert_eq!(to.store.log(LOG).body_bytes(), 9 * BODY_BYTES as u64 - 1);
    }

    #[test]
    fn a_batch_of_many_logs_is_read_once_although_memory_is_freed_between_the_calls() {
        let (mut test, logs) = (TestStore::new(), logs(100));
        logs.iter().for_each(|&key| test.store.open_copy(key));
        test.broadcast(&logs, 1);
        test.checkpoint();
        test.flush();
        let queues = logs.iter().map(|it| it.queue).collect();
        let (mut sender, mut reads) = (LogSender::new(queues, BTreeMap::new()), 0);
        while !sender.is_done() {
            sender.next_part(KIB, &mut test.store, 0);
            test.store.logs.values_mut().for_each(|log| log.evict_saved());
            while let jobs = test.poll()
                && !jobs.is_empty()
            {
                reads +=
                    jobs.iter().filter(|it| matches!(it.token.0, JobKind::LoadShared(..))).count();
                jobs.into_iter().for_each(|job| test.complete(job));
            }
        }
        assert_eq!(reads, 1);
    }

    #[test]
    fn large_message_is_sent_although_others_keep_all_leases() {
        let mut test = TestStore::new();
        (test.store.budget.large_bytes, test.store.budget.extent_bytes) = (1000, 500);
        test.store.open_copy(LOG);
        test.append(1);
        test.checkpoint();
        test.flush();
        let pool = test.store.account.pool().clone();
        let lease = || Lease::at_once(&pool, usize::MAX, pool.share_bytes(Use::LargeMessages));
        let _kept = Vec::from_iter(std::iter::from_fn(lease));
        let mut sender = LogSender::new(vec![LOG.queue], BTreeMap::new());
        let counts = [0, 1, READ_WAIT_MS, READ_WAIT_MS].map(|now_ms| {
            test.poll().into_iter().for_each(|job| test.complete(job));
            sender.next_part(KIB, &mut test.store, now_ms).batches.len()
        });
        assert_eq!(counts, [0, 0, 0, 1]);
    }
}
