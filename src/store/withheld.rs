//! Messages that queues have taken while the journal had no room for them.
//!
//! Such a batch is in its log and is delivered like any other, but its sender gets no receipt, and so
//! keeps it. The receipt comes once the batch has been journalled after all, or has been settled, in which
//! case it is never written. So no message takes the reserve, and a backlog that leaves by dead-lettering
//! or by a delay drains from a full disk as fast as its targets are consumed.
//!
//! Senders' windows bound what is withheld. A log's withheld messages are always its last, and a
//! checkpoint leaves them out.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::cache::parts_within;
use super::journal::Journal;
use super::log::Log;
use super::record::{BatchPosition, LogKey, LogState};
use super::seen::{BatchIds, SeenByQueue, SeenId, WithheldIds};
use super::space::Space;
use crate::base::ids::{IdMap, LaneId, QueueId};
use crate::base::ranges::Ranges;
use crate::message::Batch;

type Logs = IdMap<LogKey, Box<Log>>;

/// The sender of a batch that is entering a queue, if it can wait.
#[derive(Debug)]
pub struct Sender {
    /// By which [`Answer`]s name the batch.
    batch_key: usize,
    /// Whether another queue has the messages until the receipt.
    is_queue: bool,
    withheld_count: u64,
    /// Set if it has sent a duplicate whose original may be in the journal, but not yet synced.
    awaits_sync: bool,
}

impl Sender {
    pub fn new(batch_key: usize, is_queue: bool) -> Self {
        Self { batch_key, is_queue, withheld_count: 0, awaits_sync: false }
    }

    /// How many [`Answer`]s will follow.
    pub fn withheld_count(&self) -> u64 {
        self.withheld_count
    }

    /// Whether the receipt waits for the next sync, whatever those say.
    pub fn awaits_sync(&self) -> bool {
        self.awaits_sync
    }

    /// Memory cannot spill either, so what queues send on waits for consumers even if it is transient.
    pub(super) fn waits_for(&self, log: &Log) -> bool {
        log.durable || self.is_queue
    }
}

/// What has become of one withheld append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub batch_key: usize,
    /// If so, the receipt waits for the next sync.
    pub is_journalled: bool,
}

struct Append {
    place: BatchPosition,
    batch: Batch,
    batch_key: usize,
    live: u64,
}

impl Append {
    fn seqs(&self) -> Range<u64> {
        self.place.seq..self.place.seq + u64::from(self.batch.count())
    }
}

#[derive(Default)]
pub(super) struct Withheld {
    /// In the order of arrival, in which a batch that several logs have is journalled once.
    appends: BTreeMap<u64, Append>,
    /// Their numbers, by the log and the end of their messages.
    numbers: BTreeMap<(LogKey, u64), u64>,
    last_number: u64,
    answers: VecDeque<Answer>,
    ids: WithheldIds,
    /// Those that are no longer withheld, and have yet to be journalled.
    due_ids: Vec<(QueueId, BatchIds)>,
}

impl Withheld {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.appends.is_empty()
    }

    pub(super) fn insert(&mut self, place: BatchPosition, batch: Batch, sender: &mut Sender) {
        let append =
            Append { place, live: batch.count().into(), batch, batch_key: sender.batch_key };
        sender.withheld_count += 1;
        self.last_number += 1;
        self.numbers.insert((place.log, append.seqs().end), self.last_number);
        self.appends.insert(self.last_number, append);
    }

    #[inline]
    pub(super) fn has_any_of(&self, queue: QueueId) -> bool {
        let first = (LogKey { queue, lane: LaneId(0) }, 0);
        !self.is_empty()
            && self.numbers.range(first..).next().is_some_and(|((log, _), _)| log.queue == queue)
    }

    fn overlapping(&self, log: LogKey, seqs: Range<u64>) -> impl Iterator<Item = (u64, &Append)> {
        let later = self.numbers.range((log, seqs.start + 1)..=(log, u64::MAX));
        let later = later.map(|(_, number)| (*number, &self.appends[number]));
        later.take_while(move |(_, append)| append.place.seq < seqs.end)
    }

    pub(super) fn first_seq(&self, log: LogKey) -> Option<u64> {
        self.overlapping(log, 0..u64::MAX).next().map(|(_, append)| append.place.seq)
    }

    /// The size of the bodies of the log's withheld messages that are in `live` and before `end`.
    fn body_bytes(&self, log: LogKey, end: u64, live: &Ranges) -> u64 {
        let mut wanted = Ranges::default();
        live.within(self.first_seq(log).unwrap_or(end)..end).for_each(|(it, ())| wanted.insert(it));
        let parts = self
            .overlapping(log, 0..end)
            .flat_map(|(_, it)| parts_within(it.place.seq, it.batch.clone(), &wanted));
        parts.map(|(_, part)| part.body_bytes()).sum()
    }

    /// The log's state without its withheld messages, as a checkpoint records it.
    pub(super) fn journalled_state(&self, log: LogKey, state: &LogState) -> LogState {
        let mut state = state.clone();
        if let Some(first) = self.first_seq(log) {
            let withheld_bytes = self.body_bytes(log, u64::MAX, &state.live);
            state.body_bytes = state.body_bytes.saturating_sub(withheld_bytes);
            state.live.remove(first..u64::MAX);
            state.next_seq = first;
        }
        state
    }

    /// Takes note that `seqs` are about to leave `live`. Returns those of them that are not withheld,
    /// and their part of `body_bytes`.
    #[inline]
    pub(super) fn settle(
        &mut self,
        log: LogKey,
        seqs: Range<u64>,
        body_bytes: u64,
        live: &Ranges,
    ) -> (Range<u64>, u64) {
        let first = if self.is_empty() { None } else { self.first_seq(log) };
        let Some(first) = first.filter(|&it| it < seqs.end) else { return (seqs, body_bytes) };
        let stored = seqs.start..first.max(seqs.start);
        let stored_bytes = match stored.is_empty() {
            true => 0,
            false => body_bytes.saturating_sub(self.body_bytes(log, seqs.end, live)),
        };
        self.remove_settled(log, seqs, live);
        (stored, stored_bytes)
    }

    #[cold]
    fn remove_settled(&mut self, log: LogKey, seqs: Range<u64>, live: &Ranges) {
        for number in Vec::from_iter(self.overlapping(log, seqs.clone()).map(|it| it.0)) {
            let append = self.appends.get_mut(&number).expect("it was just found");
            let Range { start, end } = append.seqs();
            append.live -= live.count_within(start.max(seqs.start)..end.min(seqs.end));
            if append.live == 0 {
                self.remove(number, false);
            }
        }
    }

    /// Whether the next to be journalled is larger than all the room that there is.
    pub(super) fn is_stuck(&self, space: &Space) -> bool {
        let oldest = self.appends.values().next();
        oldest.is_some_and(|it| it.batch.frames().len() as u64 > space.usable_bytes())
    }

    /// Journals the oldest batches. `has_room` is asked once for all the logs that have one.
    pub(super) fn journal_while(
        &mut self,
        has_room: impl Fn(&Batch, &Journal) -> bool,
        logs: &Logs,
        journal: &mut Journal,
    ) {
        let mut last_key = None;
        while let Some((&number, next)) = self.appends.first_key_value()
            && (last_key.replace(next.batch_key) == Some(next.batch_key)
                || has_room(&next.batch, journal))
        {
            self.journal(number, logs, journal);
        }
    }

    /// Journals all of one log, to which a batch is about to be added that cannot wait.
    pub(super) fn journal_log(&mut self, log: LogKey, logs: &Logs, journal: &mut Journal) {
        if logs[&log].durable {
            let numbers = Vec::from_iter(self.overlapping(log, 0..u64::MAX).map(|it| it.0));
            numbers.into_iter().for_each(|number| self.journal(number, logs, journal));
        }
    }

    /// That of a transient log is only answered.
    fn journal(&mut self, number: u64, logs: &Logs, journal: &mut Journal) {
        let log = &logs[&self.appends[&number].place.log];
        let Append { place, batch, .. } = self.remove(number, log.durable);
        for (seq, part) in parts_within(place.seq, batch, log.live()).filter(|_| log.durable) {
            journal.enqueue(BatchPosition { seq, ..place }, &part);
        }
    }

    fn remove(&mut self, number: u64, is_journalled: bool) -> Append {
        let append = self.appends.remove(&number).expect("it is withheld");
        self.numbers.remove(&(append.place.log, append.seqs().end));
        let (queue, batch_key) = (append.place.log.queue, append.batch_key);
        self.answers.push_back(Answer { batch_key, is_journalled });
        if let Some(ids) = self.ids.note_answered((queue, batch_key), is_journalled) {
            let answer =
                |&batch_key: &usize| Answer { batch_key, is_journalled: ids.is_journalled };
            self.answers.extend(ids.duplicates.iter().map(answer));
            self.due_ids.push((queue, ids));
        }
        append
    }

    /// Takes the durable ids of the messages that a queue has just appended. Returns false if none of
    /// those is withheld.
    pub(super) fn withhold_ids(
        &mut self,
        queue: QueueId,
        seen_ids: &[SeenId],
        capacity: u64,
        sender: Option<&Sender>,
    ) -> bool {
        let batch_key = sender.map(|it| it.batch_key);
        let is_own = |it: &&Append| it.place.log.queue == queue && Some(it.batch_key) == batch_key;
        let appends = self.appends.values().rev().take_while(is_own).count();
        match batch_key.filter(|_| appends > 0) {
            Some(batch_key) => self.ids.insert((queue, batch_key), appends, seen_ids, capacity),
            None => self.ids.remove(queue, seen_ids),
        }
        appends > 0
    }

    /// Has the sender of a duplicate wait for its original.
    pub(super) fn await_original(
        &mut self,
        queue: QueueId,
        id: [u8; 16],
        are_others_synced: bool,
        sender: &mut Sender,
    ) {
        match self.ids.add_duplicate(queue, id, sender.batch_key) {
            true => sender.withheld_count += 1,
            false => sender.awaits_sync |= !are_others_synced,
        }
    }

    #[inline]
    pub(super) fn journal_due_ids(&mut self, seen: &mut SeenByQueue, journal: &mut Journal) {
        self.due_ids.drain(..).for_each(|(queue, ids)| seen.record(queue, ids, journal));
    }

    pub(super) fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    pub(super) fn take_answer(&mut self) -> Option<Answer> {
        self.answers.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::*;

    fn withhold(test: &mut TestStore, log: LogKey, batch_key: usize) -> u64 {
        let (batch, mut sender) = (batch(1), Sender::new(batch_key, true));
        let charge = test.store.charge(&batch);
        test.store.open(log, true);
        test.store.append(log, batch, Default::default(), charge, Some(&mut sender));
        sender.withheld_count()
    }

    /// Messages 0 to 2 are journalled, and two appends of one message each are withheld.
    fn on_a_full_disk() -> TestStore {
        let mut test = TestStore::new();
        test.append(3);
        test.flush();
        test.store.set_free_disk(0);
        for batch_key in [7, 8] {
            assert_eq!(withhold(&mut test, LOG, batch_key), 1);
        }
        test.flush();
        test
    }

    #[test]
    fn message_that_is_settled_first_is_never_written_and_the_others_are_once_there_is_room() {
        let mut test = on_a_full_disk();
        assert_eq!(test.store.take_answer(), None);
        test.settle(2..4);
        assert_eq!(test.store.take_answer(), Some(Answer { batch_key: 7, is_journalled: false }));
        test.store.set_free_disk(u64::MAX);
        test.idle();
        assert_eq!(test.store.take_answer(), Some(Answer { batch_key: 8, is_journalled: true }));
        let body_bytes = test.store.log(LOG).body_bytes();
        let test = TestStore::recover(test.folder).unwrap();
        assert_eq!((test.live(), test.store.log(LOG).body_bytes()), (vec![0, 1, 4], body_bytes));
    }

    #[test]
    fn append_that_cannot_wait_takes_only_its_own_logs_withheld_messages_into_the_reserve() {
        let (mut test, other) = (on_a_full_disk(), logs(2)[1]);
        withhold(&mut test, other, 9);
        test.broadcast(&[other], 1);
        assert_eq!(test.store.take_answer(), Some(Answer { batch_key: 9, is_journalled: true }));
        assert_eq!(test.store.take_answer(), None);
    }

    #[test]
    fn id_and_duplicate_of_a_withheld_message_wait_until_that_is_journalled_or_settled() {
        let cures: [fn(&mut TestStore); 3] =
            [|_| {}, |it| it.settle(4..5), |it| it.store.set_free_disk(u64::MAX)];
        for (number, cure) in cures.into_iter().enumerate() {
            let (mut test, id) = (on_a_full_disk(), [1; 16]);
            let (seen_ids, mut duplicate) =
                (vec![SeenId { id, until_ms: None }], Sender::new(9, true));
            test.store.remember(LOG.queue, seen_ids, 10, true, Some(&Sender::new(8, true)));
            test.store.await_original(LOG.queue, id, &mut duplicate);
            assert!(test.store.has_seen(LOG.queue, &id, 0) && duplicate.withheld_count() == 1);
            cure(&mut test);
            test.checkpoint();
            test.idle();
            let is_answered =
                std::iter::from_fn(|| test.store.take_answer()).any(|it| it.batch_key == 9);
            let is_kept =
                TestStore::recover(test.folder).unwrap().store.has_seen(LOG.queue, &id, 0);
            assert_eq!([is_answered, is_kept], [number > 0; 2]);
        }
    }

    #[test]
    fn checkpoint_leaves_withheld_messages_out() {
        let mut test = on_a_full_disk();
        test.settle(0..3);
        test.checkpoint();
        test.idle();
        assert!(!test.store.checkpoint.is_running());
        assert!(TestStore::recover(test.folder).unwrap().live().is_empty());
    }
}
