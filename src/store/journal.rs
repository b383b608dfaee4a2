//! A shard's journal: one write is being written and synced while the next one fills.

use bytes::Bytes;

use super::cache::CHUNK_OVERHEAD_BYTES;
use super::disk::{DiskOp, FileName, Job, JobKind};
use super::entry_parts::EntryPart;
use super::framing::Salt;
use super::lists::WIDE_LOGS;
use super::places::Places;
use super::record::{BatchPosition, Record};
use super::spare_journal::SpareJournal;
use super::write_buffer::WriteBuffer;
use crate::base::limits::JOURNAL_LINGER_MS;
use crate::message::Batch;

/// A position in the journal, counted in writes. It covers everything that had been journalled
/// when it was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncPoint(u64);

/// Where a journal goes on when its file is sealed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NextFile {
    /// In the spare, if there is one. The sealed file will be the next spare.
    Recycled,
    /// In a new file, so that the room of the spare and of the sealed file comes back.
    New,
}

#[derive(Clone, Copy)]
pub(super) struct SealedJournal {
    pub file: FileName,
    pub bytes: usize,
    pub is_recycled: bool,
}

struct JournalWrite {
    file: FileName,
    offset: u64,
    buffer: WriteBuffer,
    /// Whether the file is made anew first, so as to give back the room of a spare.
    replaces_file: bool,
    /// Whether the file's name is on the disk already.
    is_listed: bool,
    /// The disk refused this write, which waits to be tried again.
    refused: bool,
}

pub(super) struct Journal {
    shards: u16,
    /// What the files' salts are made from.
    secret: u32,
    pub spare: SpareJournal,
    /// The size of the file before it was written again.
    recycled_bytes: usize,
    /// See [`JournalWrite::replaces_file`].
    replaces_file: bool,
    /// Where `filling` will go.
    file: FileName,
    offset: u64,
    /// How many batches the file has for all logs together.
    batches: usize,
    /// Empty, or a `Synced` record and what follows it.
    filling: WriteBuffer,
    /// When `filling` is written even if nobody waits for it.
    due_ms: Option<u64>,
    /// The frames of the file's last `Enqueued`, while further logs may take them. Holding them keeps their
    /// address unique.
    last_frames: Option<Bytes>,
    /// Whether a log has taken them since the last poll. A wide fanout takes several turns.
    is_last_in_use: bool,
    /// Further logs that have taken them. Their record follows `filling`, which is not empty.
    repeats: Option<Places>,
    /// Writes that take no more records, oldest first. Only the first has been submitted.
    closed: std::collections::VecDeque<JournalWrite>,
    stored: SyncPoint,
    /// Whether the last write holds records that no `Synced` record follows yet.
    needs_marker: bool,
}

impl Journal {
    pub(super) fn new(file: FileName, shards: u16, secret: u32) -> Self {
        let mut journal = Self {
            shards,
            secret,
            spare: SpareJournal::default(),
            recycled_bytes: 0,
            replaces_file: false,
            file,
            offset: 0,
            batches: 0,
            filling: WriteBuffer::default(),
            due_ms: None,
            last_frames: None,
            is_last_in_use: false,
            repeats: None,
            closed: Default::default(),
            stored: SyncPoint(0),
            needs_marker: false,
        };
        journal.append(&Record::Opened { shards }, None);
        journal
    }

    pub(super) fn file(&self) -> FileName {
        self.file
    }

    /// The file and offset before which all is known to be synced.
    pub(super) fn synced_end(&self) -> (FileName, u64) {
        self.closed.front().map_or((self.file, self.offset), |write| (write.file, write.offset))
    }

    pub(super) fn file_bytes(&self) -> usize {
        self.offset as usize + self.filling.len()
    }

    /// A measure of the memory that a replay of the file takes.
    pub(super) fn replay_bytes(&self) -> usize {
        self.file_bytes() + self.batches * CHUNK_OVERHEAD_BYTES
    }

    /// What the file and the spare take on the disk.
    pub(super) fn occupied_bytes(&self) -> usize {
        self.file_bytes().max(self.recycled_bytes) + self.spare.bytes()
    }

    pub(super) fn shards(&self) -> u16 {
        self.shards
    }

    pub(super) fn unstored_bytes(&self) -> usize {
        self.filling.len() + self.closed.iter().map(|write| write.buffer.len()).sum::<usize>()
    }

    pub(super) fn is_refused(&self) -> bool {
        self.closed.front().is_some_and(|write| write.refused)
    }

    pub(super) fn due_ms(&self) -> Option<u64> {
        self.due_ms.filter(|_| self.closed.is_empty())
    }

    pub(super) fn append(&mut self, record: &Record, batch: Option<&Batch>) {
        self.begin();
        self.end_repeats();
        self.needs_marker = true;
        self.filling.push(record, batch);
    }

    #[inline]
    fn end_repeats(&mut self) {
        match self.repeats.take() {
            Some(places) if places.count() >= WIDE_LOGS => {
                self.filling.push(&Record::EnqueuedWidely(places), None)
            }
            Some(places) => {
                places.iter().for_each(|it| self.filling.push(&Record::EnqueuedAgain(it), None))
            }
            None => {}
        }
    }

    fn begin(&mut self) {
        if self.filling.is_empty() {
            self.filling = WriteBuffer::salted(Salt::of_journal(self.secret, self.file));
            self.filling.push(&Record::Synced { file: self.file, offset: self.offset }, None);
        }
    }

    /// Journals a batch's frames once, however many queues take it in a row.
    pub(super) fn enqueue(&mut self, place: BatchPosition, batch: &Batch) {
        self.enqueue_from(None, place, batch)
    }

    /// With a `source`, the file has the frames already.
    pub(super) fn enqueue_from(
        &mut self,
        source: Option<EntryPart>,
        place: BatchPosition,
        batch: &Batch,
    ) {
        let frames = batch.frames();
        (self.batches, self.is_last_in_use) = (self.batches + 1, true);
        if self.last_frames.as_ref().is_some_and(|last| std::ptr::eq(&last[..], &frames[..])) {
            if !self.repeats.as_mut().is_some_and(|it| it.push(place)) {
                self.begin();
                self.end_repeats();
                (self.repeats, self.needs_marker) = (Some(Places::new(place)), true);
            }
        } else {
            match source {
                Some(part) => {
                    self.append(&Record::EnqueuedFromEntry(place, batch.meta, part), None)
                }
                None => self.append(&Record::Enqueued(place, batch.meta), Some(batch)),
            }
            self.last_frames = Some(frames.clone());
        }
    }

    pub(super) fn sync_point(&self) -> SyncPoint {
        SyncPoint(self.stored.0 + self.closed.len() as u64 + u64::from(!self.filling.is_empty()))
    }

    /// Returns the present sync point, and has the next poll start the write that reaches it.
    pub(super) fn request_sync(&mut self) -> SyncPoint {
        if !self.filling.is_empty() {
            self.due_ms = Some(0);
        }
        self.sync_point()
    }

    pub(super) fn is_synced(&self, sync_point: SyncPoint) -> bool {
        sync_point <= self.stored
    }

    /// Has a `Synced` record follow the last write, so that damage to that write cannot be taken
    /// for a torn tail.
    pub(super) fn mark_last_write(&mut self) {
        if self.filling.is_empty() && std::mem::take(&mut self.needs_marker) {
            self.begin();
        }
    }

    /// Ends the present write, so that what follows is synced after it.
    pub(super) fn close_write(&mut self, jobs: &mut Vec<Job>) {
        if self.filling.is_empty() {
            return;
        }
        self.end_repeats();
        let buffer = std::mem::take(&mut self.filling);
        let (file, offset) = (self.file, self.offset);
        self.offset += buffer.len() as u64;
        self.due_ms = None;
        let replaces_file = std::mem::take(&mut self.replaces_file);
        let is_listed = offset > 0 || self.recycled_bytes > 0;
        self.closed.push_back(JournalWrite {
            file,
            offset,
            buffer,
            replaces_file,
            is_listed,
            refused: false,
        });
        if self.closed.len() == 1 {
            self.submit(jobs);
        }
    }

    /// Seals the file and goes on in the next.
    pub(super) fn roll(&mut self, next: NextFile, jobs: &mut Vec<Job>) -> SealedJournal {
        self.append(&Record::Sealed, None);
        self.close_write(jobs);
        let bytes = self.file_bytes().max(self.recycled_bytes);
        let sealed =
            SealedJournal { file: self.file, bytes, is_recycled: next == NextFile::Recycled };
        (self.recycled_bytes, self.replaces_file) = match (self.spare.take(), next) {
            (Some(bytes), NextFile::Recycled) => (bytes, false),
            (spare, _) => (0, spare.is_some()),
        };
        (self.file, self.offset, self.batches) = (self.file.next(), 0, 0);
        self.last_frames = None;
        self.append(&Record::Opened { shards: self.shards }, None);
        sealed
    }

    pub(super) fn poll(&mut self, now_ms: u64, jobs: &mut Vec<Job>) {
        if !std::mem::take(&mut self.is_last_in_use) {
            self.last_frames = None;
        }
        if !self.filling.is_empty()
            && *self.due_ms.get_or_insert(now_ms + JOURNAL_LINGER_MS) <= now_ms
            && self.closed.is_empty()
        {
            self.close_write(jobs);
        }
    }

    pub(super) fn retry(&mut self, jobs: &mut Vec<Job>) {
        if self.is_refused() {
            // The write may need the room of the spare. It is removed on this track, so before any file gets its name.
            if !self.spare.is_renaming() && self.spare.take().is_some() {
                jobs.push(Job::new(JobKind::RemoveSpare, vec![DiskOp::Remove(self.file.next())]));
            }
            self.submit(jobs);
        }
    }

    fn submit(&mut self, jobs: &mut Vec<Job>) {
        let Some(write) = self.closed.front_mut() else { return };
        write.refused = false;
        let JournalWrite { file, offset, replaces_file, .. } = *write;
        let mut steps = Vec::from_iter(replaces_file.then_some(DiskOp::Remove(file)));
        steps.extend([write.buffer.write(file, offset), DiskOp::Sync(file)]);
        if !write.is_listed {
            steps.push(DiskOp::SyncFolder);
        }
        jobs.push(Job::new(JobKind::Commit, steps));
    }

    /// Takes the outcome of the submitted write.
    pub(super) fn committed(&mut self, succeeded: bool, jobs: &mut Vec<Job>) {
        assert!(self.closed.front().is_some_and(|it| !it.refused), "a write was submitted");
        if succeeded {
            self.closed.pop_front();
            self.stored.0 += 1;
            self.submit(jobs);
        } else if let Some(write) = self.closed.front_mut() {
            write.refused = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::QueueId;
    use crate::store::testing::*;
    use crate::store::{FileKind, LogKey, Stamp};

    /// A journal whose first write has been submitted.
    fn submitted(jobs: &mut Vec<Job>) -> Journal {
        let mut journal = Journal::new(file(FileKind::Journal, 0), 1, 0);
        journal.close_write(jobs);
        journal
    }

    #[test]
    fn records_that_come_during_a_write_wait_for_the_next() {
        let jobs = &mut Vec::new();
        let mut journal = submitted(jobs);
        let first = journal.sync_point();
        journal.append(&Record::Checkpointed, None);
        let second = journal.request_sync();
        journal.poll(0, jobs);
        assert!(jobs.len() == 1 && !journal.is_synced(first));
        journal.committed(true, jobs);
        assert!(journal.is_synced(first) && !journal.is_synced(second));
        journal.poll(0, jobs);
        journal.committed(true, jobs);
        assert!(jobs.len() == 2 && journal.is_synced(second));
    }

    #[test]
    fn write_that_nobody_awaits_lingers() {
        let (mut journal, jobs) = (Journal::new(file(FileKind::Journal, 0), 1, 0), &mut Vec::new());
        journal.poll(0, jobs);
        assert!(jobs.is_empty());
        journal.poll(JOURNAL_LINGER_MS, jobs);
        assert!(matches!(
            jobs[0].steps[..],
            [DiskOp::Write { .. }, DiskOp::Sync(_), DiskOp::SyncFolder]
        ));
    }

    #[test]
    fn refused_write_is_not_synced_and_is_tried_again_unchanged() {
        let jobs = &mut Vec::new();
        let mut journal = submitted(jobs);
        journal.committed(false, jobs);
        assert!(!journal.is_synced(journal.sync_point()));
        journal.retry(jobs);
        assert_eq!(format!("{:?}", jobs[0]), format!("{:?}", jobs[1]));
    }

    #[test]
    fn batch_for_several_queues_is_written_once_even_if_they_take_it_in_several_turns() {
        let (mut journal, batch) = (Journal::new(file(FileKind::Journal, 0), 1, 0), batch(10));
        for log in (0..1000).map(|id| LogKey { queue: QueueId(id), ..LOG }) {
            journal.enqueue(BatchPosition { log, seq: 0, stamp: Stamp::default() }, &batch);
            if log.queue.0 % 100 == 99 {
                journal.poll(0, &mut Vec::new());
                journal.close_write(&mut Vec::new());
            }
        }
        assert_eq!(journal.file_bytes() / batch.frames().len(), 1);
    }
}
