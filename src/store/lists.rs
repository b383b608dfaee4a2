//! Lists: the references of a wide fanout, written once for all its logs.
//!
//! When a batch that many logs have is written as a `Shared` record, an *entry* that refers to it is
//! added to a *list*, a segment that has nothing else. An entry names no log and no place. So a log whose
//! batches follow each other in a list writes no references: its extent is that part of the list.
//!
//! For example, 1,000 logs have batches A to F, and spill at different times.
//!
//! 1. The first log spills A to D. It writes them, and entries 0 to 3. Its extent is those entries.
//! 2. The second spills A to F. It writes E and F, and entries 4 and 5. Its extent is entries 0 to 5.
//! 3. The first spills E and F. Entries 4 and 5 continue its extent, which just grows.
//!
//! So there is nothing to merge. Only a repair that has lost the index needs to know from the segments
//! who has which entries. For that, each write has a `Holders` record beside its shared batches.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::disk::FileName;
use super::extent::{Extent, Location, Reference, Stored};
use super::places::Places;
use super::record::{BatchPosition, LogKey, Stamp};
use super::segments::Writer;
use crate::base::ids::QueueId;
use crate::message::BatchMeta;

/// A batch is listed if this many logs have it.
pub(super) const WIDE_LOGS: usize = 16;
/// How many lists take entries at a time, for durable logs and again for the others.
const OPEN_LISTS: usize = 8;
/// A log whose batches have not followed each other in a list uses one again once so many have.
const TRIAL_ENTRIES: u8 = 8;
/// A wide batch enters its queues in several turns. It is stored with the time at which one of them took
/// it, for all that did within so long of that.
const STAMP_TOLERANCE_MS: u64 = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ListEntry {
    /// Counts the list's messages, so that those after a damaged entry keep their places.
    pub number: u64,
    pub stamp: Stamp,
    pub reference: Reference,
    /// The log for which [`Reference::is_writer`] holds.
    pub writer: LogKey,
}

impl ListEntry {
    /// What it stands for in a log that has it at `seq`.
    pub(super) fn placed(self, log: LogKey, seq: u64) -> (BatchPosition, Stored) {
        let reference = Reference { is_writer: self.writer == log, ..self.reference };
        (BatchPosition { log, seq, stamp: self.stamp }, Stored::Shared(reference))
    }
}

/// The logs that have some entries of a list.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Holders {
    pub entries: Location,
    /// That of the first entry, and how many messages all of them have.
    pub number: u64,
    pub count: u32,
    /// Where each log has the first entry. Their stamp means nothing.
    pub places: Places,
}

/// An entry that has been written for all the frames of a `Shared` record.
#[derive(Clone, Copy)]
pub(super) struct Listing {
    pub entry: Location,
    pub number: u64,
    pub stamp: Stamp,
    pub meta: BatchMeta,
}

impl Listing {
    /// Whether it can stand for a log's batch of those frames. A stamp with an order may be a delay's,
    /// whose time must be exact.
    pub(super) fn suits(&self, stamp: Stamp, meta: BatchMeta) -> bool {
        let tolerance_ms = if stamp.order == 0 { STAMP_TOLERANCE_MS } else { 0 };
        (self.stamp.order, self.meta) == (stamp.order, meta)
            && self.stamp.at_ms.abs_diff(stamp.at_ms) <= tolerance_ms
    }
}

/// The lists among the files of a start's extents. Only in a list do two extents end at the same place.
pub(super) fn find_lists<'a>(extents: impl Iterator<Item = &'a Extent>) -> BTreeSet<FileName> {
    let mut ends = BTreeSet::new();
    let repeats = |it: &&Extent| !it.shared.is_empty() && !ends.insert((it.file, it.end_offset()));
    extents.filter(repeats).map(|it| it.file).collect()
}

#[derive(Clone, Copy, Default)]
struct Slot {
    audience: Option<QueueId>,
    next_number: u64,
}

/// Gives each fanout a list of its own, as far as there are lists.
///
/// A fanout is known by its *audience*, the queue that made its batch wide. Queues take a batch oldest
/// first, so that stays the same while newer ones come and go.
#[derive(Default)]
pub(super) struct OpenLists {
    /// By whether the logs are durable.
    slots: [[Slot; OPEN_LISTS]; 2],
    last_taken: usize,
}

impl OpenLists {
    /// The list for an entry of `count` messages, and the entry's number.
    pub(super) fn add(
        &mut self,
        audience: QueueId,
        are_durable: bool,
        count: u32,
    ) -> (Writer, u64) {
        let slots = &mut self.slots[usize::from(are_durable)];
        let index =
            slots.iter().position(|it| it.audience == Some(audience)).unwrap_or_else(|| {
                self.last_taken = (self.last_taken + 1) % OPEN_LISTS;
                self.last_taken
            });
        let number = slots[index].next_number;
        slots[index] = Slot { audience: Some(audience), next_number: number + u64::from(count) };
        (Writer::List { are_durable, index }, number)
    }
}

/// Whether a log has lately followed a list. One that has only some of a list's batches would get an extent
/// for each, and so writes references of its own.
#[derive(Default)]
pub(super) struct ListCursor {
    /// Where its last entry ended. It guides only that choice, so it need not be unique.
    end: Option<(u32, u32)>,
    /// How many more entries must follow each other.
    trial: u8,
}

impl ListCursor {
    /// Takes the entries, where there are any, of the batches of the log's next extent. Returns the part of a
    /// list that is to be that extent.
    pub(super) fn follow(&mut self, listings: &[Option<Listing>]) -> Option<Location> {
        let mark = |file: FileName, offset: u64| Some((file.number as u32, offset as u32));
        let mut run = listings.first()?.map(|it| Location { bytes: 0, ..it.entry });
        for listing in listings {
            let entry = listing.map(|it| it.entry);
            let follows =
                entry.is_some_and(|it| self.end.is_none() || self.end == mark(it.file, it.offset));
            self.trial = if follows { self.trial.saturating_sub(1) } else { TRIAL_ENTRIES };
            self.end = entry.map_or(self.end, |it| mark(it.file, it.end_offset()));
            run = run.zip(entry).and_then(|(run, entry)| run.joined(entry));
        }
        run.filter(|_| self.trial == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::KIB;
    use crate::store::testing::*;
    use crate::store::{FileKind, Placement, check};

    const LOGS: u64 = 200;
    const BATCHES: u64 = 60;

    /// Each of `fanouts` gets a batch in turn, and its logs spill at different times.
    fn fanned_out(fanouts: &[&[LogKey]]) -> TestStore {
        let mut test = TestStore::new();
        (test.store.budget.extent_bytes, test.store.budget.segment_bytes) = (16 * KIB, 256 * KIB);
        (test.store.budget.cache_bytes, test.store.budget.journal_bytes) = (256 * KIB, 4096 * KIB);
        test.store.budget.cache_max_bytes = 384 * KIB;
        for _ in 0..BATCHES {
            for logs in fanouts {
                test.broadcast(logs, 1);
                test.flush();
            }
        }
        test
    }

    #[test]
    fn wide_fanouts_write_a_few_bytes_for_each_log_and_batch_and_give_each_log_one_extent() {
        let logs = logs(2 * LOGS);
        let mut test = fanned_out(&[&logs[..LOGS as usize], &logs[LOGS as usize..]]);
        let payload_bytes = 2 * 2 * BATCHES as usize * batch(1).frames().len();
        let each_bytes = (test.written_bytes - payload_bytes) / (2 * LOGS * BATCHES) as usize;
        assert!(each_bytes < 8, "{each_bytes}");
        test.checkpoint();
        test.idle();
        assert_eq!(test.store.segments.extent_count(), logs.len());
        let mut test = TestStore::recover(test.folder).unwrap();
        let (kept, drained) = (&logs[..3], &logs[3..]);
        drained.iter().for_each(|&log| test.store.settle(log, 0..BATCHES, 0));
        assert_eq!(test.live().len() as u64, BATCHES);
        test.assert_readable();
        kept.iter().for_each(|&log| test.store.settle(log, 0..BATCHES, 0));
        test.idle();
        assert_eq!(test.folder.of_kind(FileKind::Segment), []);
    }

    #[test]
    fn lists_of_earlier_starts_are_not_copied_for_each_log() {
        let (mut test, logs) = (TestStore::new(), logs(LOGS));
        for _ in 0..6 {
            (test.store.budget.extent_bytes, test.store.budget.segment_bytes) =
                (16 * KIB, 256 * KIB);
            test.idle();
            (0..10).for_each(|_| test.broadcast(&logs, 1));
            test.checkpoint();
            test.idle();
            test = TestStore::recover(test.folder).unwrap();
        }
        let payload_bytes = 60 * batch(1).frames().len();
        assert!(test.segment_bytes() < 2 * payload_bytes, "{}", test.segment_bytes());
        test.assert_readable();
    }

    #[test]
    fn logs_that_have_other_parts_of_a_list_or_messages_between_them_keep_all_in_order() {
        let logs = logs(40);
        let mut test = fanned_out(&[&logs, &logs[..30], &logs[20..22]]);
        logs.iter().step_by(2).for_each(|&log| test.store.settle(log, 3..50, 47_000));
        test.checkpoint();
        test.idle();
        TestStore::recover(test.folder).unwrap().assert_readable();
    }

    #[test]
    fn damaged_entry_costs_its_batch_alone_and_a_lost_index_nothing() {
        for (is_entry_damaged, is_index_lost) in [(true, false), (false, true), (true, true)] {
            let mut test = fanned_out(&[&logs(LOGS)]);
            test.checkpoint();
            test.idle();
            let list = test.store.log(LOG).index.after(0).next().unwrap().file;
            test.folder.0.get_mut(&list).unwrap()[20] ^= u8::from(is_entry_damaged);
            if is_index_lost {
                // All but the first record, and the marker that vouches for the others.
                let journal = test.folder.0.get_mut(&test.store.journal.file()).unwrap();
                let end = journal.len() - 40;
                journal[20..end].fill(0);
            }
            let placement = |_| Placement::On(crate::base::ids::ShardId(0));
            let findings = check(&mut test.folder, placement).unwrap();
            let sound = Vec::from_iter(findings.tallies().map(|it| (it.sound, it.lost.len())));
            let expected = (BATCHES - u64::from(is_entry_damaged), usize::from(is_entry_damaged));
            assert_eq!(sound, [expected; LOGS as usize]);
        }
    }
}
