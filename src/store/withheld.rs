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

use super::Store;
use super::cache::parts_within;
use super::record::{BatchPosition, LogKey};
use crate::base::ids::{LaneId, QueueId};
use crate::base::ranges::Ranges;
use crate::message::Batch;

/// A batch that is entering queues, and whose sender can wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender {
    /// By which [`Answer`]s name the batch.
    pub batch_key: usize,
    /// Whether another queue has the messages until the receipt.
    pub is_queue: bool,
}

/// What has become of one withheld append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub batch_key: usize,
    /// If so, the receipt waits for the next sync.
    pub is_journalled: bool,
}

pub(super) struct Append {
    pub place: BatchPosition,
    pub batch: Batch,
    pub sender: Sender,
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
}

impl Withheld {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.appends.is_empty()
    }

    pub(super) fn insert(&mut self, place: BatchPosition, batch: Batch, sender: Sender) {
        let append = Append { place, live: batch.count().into(), batch, sender };
        self.last_number += 1;
        self.numbers.insert((place.log, append.seqs().end), self.last_number);
        self.appends.insert(self.last_number, append);
    }

    pub(super) fn has_any_of(&self, queue: QueueId) -> bool {
        let first = (LogKey { queue, lane: LaneId(0) }, 0);
        self.numbers.range(first..).next().is_some_and(|((log, _), _)| log.queue == queue)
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
    pub(super) fn body_bytes(&self, log: LogKey, end: u64, live: &Ranges) -> u64 {
        let mut wanted = Ranges::default();
        live.within(self.first_seq(log).unwrap_or(end)..end).for_each(|(it, ())| wanted.insert(it));
        let parts = self
            .overlapping(log, 0..end)
            .flat_map(|(_, it)| parts_within(it.place.seq, it.batch.clone(), &wanted));
        parts.map(|(_, part)| part.body_bytes()).sum()
    }

    /// Takes note that `seqs` are about to leave `live`.
    pub(super) fn settle(&mut self, log: LogKey, seqs: Range<u64>, live: &Ranges) {
        for number in Vec::from_iter(self.overlapping(log, seqs.clone()).map(|it| it.0)) {
            let append = self.appends.get_mut(&number).expect("it was just found");
            let Range { start, end } = append.seqs();
            append.live -= live.count_within(start.max(seqs.start)..end.min(seqs.end));
            if append.live == 0 {
                self.remove(number, false);
            }
        }
    }

    pub(super) fn oldest(&self) -> Option<&Append> {
        self.appends.values().next()
    }

    /// The caller journals it, if its log is durable.
    pub(super) fn pop_oldest(&mut self) -> Option<Append> {
        let (&number, append) = self.appends.first_key_value()?;
        Some(self.remove(number, append.place.log.lane.is_durable()))
    }

    fn remove(&mut self, number: u64, is_journalled: bool) -> Append {
        let append = self.appends.remove(&number).expect("it is withheld");
        self.numbers.remove(&(append.place.log, append.seqs().end));
        self.answers.push_back(Answer { batch_key: append.sender.batch_key, is_journalled });
        append
    }

    pub(super) fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    pub(super) fn take_answer(&mut self) -> Option<Answer> {
        self.answers.pop_front()
    }
}

impl Store {
    /// Whether no message can be written until something is consumed or removed.
    pub fn is_out_of_room(&self) -> bool {
        self.space.usable_bytes() == 0
    }

    /// Whether the journal can take a batch now. All shards together write no more than there is room for.
    #[inline]
    pub fn can_journal(&self, batch: &Batch) -> bool {
        let usable_bytes = self.space.usable_bytes();
        batch.frames().len() as u64 <= usable_bytes
            && self.journal.unstored_bytes() as u64 * u64::from(self.journal.shards())
                <= usable_bytes
    }

    /// If so, the queue's next appends must be withheld too.
    #[inline]
    pub fn is_withholding(&self, queue: QueueId) -> bool {
        !self.withheld.is_empty() && self.withheld.has_any_of(queue)
    }

    /// Withholds appends until [`Store::end_withholding`].
    pub fn withhold_for(&mut self, sender: Sender) {
        self.withholding = Some((sender, 0));
    }

    /// Returns how many [`Answer`]s will follow.
    #[inline]
    pub fn end_withholding(&mut self) -> u64 {
        self.withholding.take().map_or(0, |(_, count)| count)
    }

    pub fn has_answers(&self) -> bool {
        self.withheld.has_answers()
    }

    pub fn take_answer(&mut self) -> Option<Answer> {
        self.withheld.take_answer()
    }

    /// For a stop, which keeps all that queues have taken, even if that needs the reserve.
    pub fn journal_all_withheld(&mut self) {
        while !self.withheld.is_empty() {
            self.journal_oldest_withheld();
        }
    }

    pub(super) fn journal_withheld(&mut self) {
        let mut last_sender = None;
        while let Some(next) = self.withheld.oldest()
            && (last_sender.replace(next.sender) == Some(next.sender)
                || self.can_journal(&next.batch))
        {
            self.journal_oldest_withheld();
        }
    }

    pub(super) fn journal_oldest_withheld(&mut self) {
        let Append { place, batch, .. } = self.withheld.pop_oldest().expect("there is one");
        let log = &self.logs[&place.log];
        for (seq, part) in parts_within(place.seq, batch, log.live()).filter(|_| log.durable) {
            self.journal.enqueue(BatchPosition { seq, ..place }, &part);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::*;

    /// Messages 0 to 2 are journalled, and two appends of one message each are withheld.
    fn on_a_full_disk() -> TestStore {
        let mut test = TestStore::new();
        test.append(3);
        test.flush();
        test.store.set_free_disk(0);
        for batch_key in [7, 8] {
            test.store.withhold_for(Sender { batch_key, is_queue: true });
            test.append(1);
            assert_eq!(test.store.end_withholding(), 1);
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
    fn checkpoint_leaves_withheld_messages_out() {
        let mut test = on_a_full_disk();
        test.settle(0..3);
        test.checkpoint();
        test.idle();
        assert!(!test.store.checkpoint.is_running());
        assert!(TestStore::recover(test.folder).unwrap().live().is_empty());
    }
}
