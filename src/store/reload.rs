//! The last step of recovery: fetching the live messages that are only in the journals.
//!
//! They go into memory, where the last start had them. But that may have had a higher memory limit,
//! so what does not fit is written to segments on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::cache::CHUNK_OVERHEAD_BYTES;
use super::disk::{FileKind, FileName};
use super::extent::{Extent, Location, Packing, Reference, Stored};
use super::folder::Folder;
use super::journal_file::JournalFile;
use super::record::{BatchPosition, LogKey, LogState, Record, Stamp};
use super::recovery::RecoveryError;
use super::replay::JournalBatches;
use super::write_buffer::WriteBuffer;
use crate::base::ids::ShardId;
use crate::base::limits::{MIB, SHARDS_MAX};
use crate::base::ranges::Ranges;
use crate::base::settings::{Budget, Settings};
use crate::message::Batch;

/// The segments that recovery writes are named after a shard that no broker has.
const RECOVERY_SHARD: ShardId = ShardId(SHARDS_MAX as u16);
const WRITE_BYTES: usize = MIB;
/// However low the limit, a start on a full disk may keep this much in memory.
const HELD_MIN_BYTES: usize = 16 * MIB;

/// Live messages of a journal's batch, which other logs may have too.
pub(super) struct LivePart {
    pub batch: Arc<Batch>,
    /// The number of the batch's first message.
    first_seq: u64,
    seqs: Range<u64>,
    stamp: Stamp,
}

impl LivePart {
    /// The messages, after their first number and their stamp.
    pub(super) fn messages(&self) -> (u64, Stamp, Batch) {
        let mut batch = Batch::clone(&self.batch);
        batch.skip(self.seqs.start - self.first_seq);
        (self.seqs.start, self.stamp, batch.split_to(self.seqs.end - self.seqs.start, usize::MAX))
    }
}

/// Each live message is in exactly one of `extents`, `parts` and `in_journals`.
pub(super) struct RecoveredLog {
    pub state: LogState,
    pub extents: Vec<Extent>,
    pub parts: Vec<LivePart>,
    /// It is empty once the journals have been reloaded.
    pub in_journals: Ranges,
    /// The first live message by the journals alone, which know nothing of segments removed under a waiver.
    pub replayed_head: u64,
}

/// The batches that are in memory, so that each is there once.
#[derive(Default)]
struct Held {
    bytes: usize,
    /// The log and the batch of the last `Enqueued` record that was needed.
    last_enqueued: Option<(LogKey, Arc<Batch>)>,
    /// The batches of `Copied` records. A checkpoint may have copied one for each log that holds it.
    copied: hashbrown::HashMap<Bytes, Arc<Batch>>,
}

impl Held {
    /// A copy that keeps nothing of the buffer that `batch` was read from.
    fn keep(&mut self, record: &Record, log: LogKey, batch: &Batch) -> Arc<Batch> {
        let is_copy = matches!(record, Record::Copied(..));
        // A fanout that takes several turns journals its batch in each.
        let earlier = match is_copy {
            true => self.copied.get(batch.frames()),
            false => self.last_enqueued.as_ref().filter(|it| it.0 != log).map(|it| &it.1),
        };
        if let Some(same) =
            earlier.filter(|it| (it.meta, it.frames()) == (batch.meta, batch.frames()))
        {
            return same.clone();
        }
        let kept = Arc::new(batch.detached());
        self.bytes += kept.frames().len();
        if is_copy {
            self.copied.insert(kept.frames().clone(), kept.clone());
        } else {
            self.last_enqueued = Some((log, kept.clone()));
        }
        kept
    }
}

/// Fills the logs' `parts`, or adds to their `extents`. Returns the new segments, with their lengths.
pub(super) fn reload(
    folder: &mut impl Folder,
    journals: &[JournalFile],
    logs: &mut BTreeMap<LogKey, RecoveredLog>,
    settings: &Settings,
) -> Result<Vec<(FileName, u64)>, RecoveryError> {
    let limit_bytes = settings.memory_limit_bytes;
    let mut wanted: u64 = logs.values().map(|log| log.in_journals.count()).sum();
    let (mut held, mut has_room) = (Held::default(), true);
    let Some(last) = journals.last() else { return Ok(Vec::new()) };
    let mut writer = SegmentWriter::new(last.name.epoch, settings);
    for journal in journals {
        if wanted == 0 {
            break;
        }
        let (mut batches, mut repeated) = (JournalBatches::default(), None);
        journal.visit(folder, |decoded, _, folder| {
            repeated.take_if(|_| decoded.batch.is_some());
            if has_room && held.bytes > limit_bytes / 4 && repeated.is_none() {
                has_room = writer.spill(folder, logs)?;
                if has_room {
                    held = Held::default();
                }
            }
            let found = batches.of(&decoded).expect("the replay has read the same records");
            let Some((BatchPosition { log: key, seq, stamp }, batch)) = found else {
                return Ok(());
            };
            let all = seq..seq + u64::from(batch.count());
            let Some(log) = logs.get_mut(&key).filter(|it| it.in_journals.overlaps(all.clone()))
            else {
                return Ok(());
            };
            let mut keep = || held.keep(&decoded.record, key, &batch);
            let batch = match decoded.record {
                Record::Copied(..) => keep(),
                _ => Arc::clone(repeated.get_or_insert_with(keep)),
            };
            for (seqs, ()) in log.in_journals.within(all.clone()) {
                wanted -= seqs.end - seqs.start;
                held.bytes += CHUNK_OVERHEAD_BYTES;
                log.parts.push(LivePart { batch: batch.clone(), first_seq: seq, seqs, stamp });
            }
            log.in_journals.remove(all);
            match !has_room && held.bytes > (limit_bytes / 2).max(HELD_MIN_BYTES) {
                true => Err(RecoveryError::NoRoom),
                false => Ok(()),
            }
        })?;
    }
    assert_eq!(wanted, 0, "the replay has found each message in a journal");
    Ok(writer.finished)
}

struct SegmentWriter {
    budget: Budget,
    /// Where `buffer` will go.
    file: FileName,
    offset: u64,
    buffer: WriteBuffer,
    /// The files that are whole and synced, with their lengths.
    finished: Vec<(FileName, u64)>,
}

impl SegmentWriter {
    fn new(epoch: u32, settings: &Settings) -> Self {
        Self {
            budget: settings.budget(),
            file: FileName { kind: FileKind::Segment, epoch, shard: RECOVERY_SHARD, number: 0 },
            offset: 0,
            buffer: WriteBuffer::default(),
            finished: Vec::new(),
        }
    }

    /// Turns all the logs' parts into extents. If the disk is full, it changes nothing and returns
    /// false.
    fn spill(
        &mut self,
        folder: &mut impl Folder,
        logs: &mut BTreeMap<LogKey, RecoveredLog>,
    ) -> io::Result<bool> {
        let earlier_files = self.finished.len();
        match self.write_logs(folder, logs) {
            Ok(extents) => {
                for (key, extent) in extents {
                    let log = logs.get_mut(&key).expect("an extent has a log");
                    log.parts = Vec::new();
                    log.extents.push(extent);
                }
                Ok(true)
            }
            Err(error) if super::disk::is_disk_full(&error) => {
                let written = self.finished.drain(earlier_files..).map(|(file, _)| file);
                written.chain([self.file]).try_for_each(|file| folder.remove(file))?;
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    fn write_logs(
        &mut self,
        folder: &mut impl Folder,
        logs: &mut BTreeMap<LogKey, RecoveredLog>,
    ) -> io::Result<Vec<(LogKey, Extent)>> {
        let shared = self.write_shared(folder, logs)?;
        let mut extents: Vec<(LogKey, Extent)> = Vec::new();
        let mut referred = BTreeSet::new();
        for (&key, log) in logs {
            log.parts.sort_unstable_by_key(|part| part.seqs.start);
            for part in &log.parts {
                let (seq, stamp, batch) = part.messages();
                let stored = match shared.get(&Arc::as_ptr(&part.batch)) {
                    Some(&record) => Stored::Shared(reference(
                        record,
                        &part.batch,
                        &batch,
                        referred.insert(record),
                    )),
                    None => Stored::Inline(batch.clone()),
                };
                let place = BatchPosition { log: key, seq, stamp };
                let Location { file, offset, bytes } =
                    self.push(folder, |it| stored.push(place, it))?;
                let mut extent = Extent { bytes, ..Extent::empty(seq, file, offset) };
                extent.add(place, &stored);
                let before = extents.pop_if(|(before_key, before)| {
                    *before_key == key
                        && before.is_continued_by(&extent, Packing::Packed, &self.budget)
                        && !log.state.live.overlaps(before.seqs.end..seq)
                });
                extents.push((
                    key,
                    before.into_iter().fold(extent, |it, (_, before)| before.joined(it)),
                ));
            }
        }
        self.finish_file(folder)?;
        Ok(extents)
    }

    /// Writes the batches that several parts lie in.
    fn write_shared(
        &mut self,
        folder: &mut impl Folder,
        logs: &BTreeMap<LogKey, RecoveredLog>,
    ) -> io::Result<BTreeMap<*const Batch, Location>> {
        let (mut used, mut shared) = (hashbrown::HashSet::new(), BTreeMap::new());
        for batch in logs.values().flat_map(|log| &log.parts).map(|part| &part.batch) {
            let address = Arc::as_ptr(batch);
            if !used.insert(address) && !shared.contains_key(&address) {
                shared.insert(
                    address,
                    self.push(folder, |it| it.push(&Record::Shared, Some(batch)))?,
                );
            }
        }
        Ok(shared)
    }

    /// Has `push` add one record, and returns where that lies.
    fn push(
        &mut self,
        folder: &mut impl Folder,
        push: impl FnOnce(&mut WriteBuffer),
    ) -> io::Result<Location> {
        if self.offset as usize + self.buffer.len() >= self.budget.segment_bytes {
            self.finish_file(folder)?;
        } else if self.buffer.len() >= WRITE_BYTES {
            self.flush(folder)?;
        }
        let start = self.buffer.len();
        push(&mut self.buffer);
        let (offset, bytes) = (self.offset + start as u64, (self.buffer.len() - start) as u32);
        Ok(Location { file: self.file, offset, bytes })
    }

    fn flush(&mut self, folder: &mut impl Folder) -> io::Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        folder.write(self.file, self.offset, buffer.parts())?;
        self.offset += buffer.len() as u64;
        Ok(())
    }

    fn finish_file(&mut self, folder: &mut impl Folder) -> io::Result<()> {
        self.flush(folder)?;
        folder.set_length(self.file, self.offset)?;
        self.finished.push((self.file, self.offset));
        (self.file, self.offset) = (self.file.next(), 0);
        Ok(())
    }
}

/// A reference to `part` of `whole`, which is the `Shared` record at `record`.
fn reference(record: Location, whole: &Batch, part: &Batch, is_writer: bool) -> Reference {
    let start = (part.frames().as_ptr().addr() - whole.frames().as_ptr().addr()) as u32;
    let frames = start..start + part.frames().len() as u32;
    Reference::new(record, frames, part, is_writer)
}

#[cfg(test)]
mod tests {
    use crate::base::limits::KIB;
    use crate::store::FileKind;
    use crate::store::testing::*;

    #[test]
    fn start_with_less_memory_than_the_journal_holds_writes_segments_and_shares_in_them() {
        let (mut test, logs) = (TestStore::new(), logs(4));
        test.store.budget.queue_bytes = usize::MAX;
        for count in 1..=20 {
            test.broadcast(&logs, count);
            test.append(2);
        }
        test.settle(3..40);
        test.commit();
        let (live, journal_bytes) = (test.live(), test.store.journal.file_bytes());
        let mut test = TestStore::recover_within(test.folder, 128 * KIB).unwrap();
        assert!(test.store.held_bytes() <= 56 * KIB);
        assert!((1..journal_bytes).contains(&test.segment_bytes()));
        assert_eq!(test.live(), live);
        test.assert_readable();
        test.flush();
        assert_eq!(test.folder.of_kind(FileKind::Journal).len(), 2);
        TestStore::recover(test.folder).unwrap().assert_readable();
    }
}
