//! A store on a folder in memory, for unit tests.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::*;
use crate::base::ids::{LaneId, ShardId};
use crate::base::limits::{KIB, MIB};
use crate::base::memory::Pool;
use crate::base::settings::Settings;
use crate::message::{BatchMeta, Properties, write};

pub(super) const LOG: LogKey = LogKey { queue: QueueId(1), lane: LaneId(0) };
pub(super) const BODY_BYTES: usize = 1000;

/// A batch of `count` messages.
pub(super) fn batch(count: usize) -> Batch {
    let mut frames = Vec::new();
    (0..count)
        .for_each(|_| write(&mut frames, b"", b"q", &Properties::default(), &[7; BODY_BYTES]));
    Batch::parse(frames.into(), BatchMeta::default()).unwrap()
}

/// [`LOG`] and those that follow it.
pub(super) fn logs(count: u64) -> Vec<LogKey> {
    (1..=count).map(|id| LogKey { queue: QueueId(id as _), ..LOG }).collect()
}

pub(super) fn file(kind: FileKind, number: u64) -> FileName {
    FileName { kind, epoch: 1, shard: ShardId(0), number }
}

/// So small that a few dozen messages spill.
fn budget() -> Budget {
    Budget {
        cache_bytes: 64 * KIB,
        cache_max_bytes: 96 * KIB,
        writing_bytes: 32 * KIB,
        queue_bytes: 32 * KIB,
        journal_bytes: 256 * KIB,
        segment_bytes: 16 * KIB,
        extent_bytes: 4 * KIB,
        disk_floor_bytes: MIB as u64,
        ..Settings::default().budget()
    }
}

#[derive(Default)]
pub(super) struct MemoryFolder(pub BTreeMap<FileName, Vec<u8>>);

impl MemoryFolder {
    pub(super) fn of_kind(&self, kind: FileKind) -> Vec<FileName> {
        self.0.keys().copied().filter(|file| file.kind == kind).collect()
    }

    fn run(&mut self, job: &Job) -> Bytes {
        for op in &job.steps {
            match *op {
                DiskOp::Write { file, offset, ref parts } => {
                    self.write(file, offset, parts).unwrap()
                }
                DiskOp::Rename { from, to } => {
                    let bytes = self.0.remove(&from).unwrap();
                    self.0.insert(to, bytes);
                }
                DiskOp::Read { file, offset, bytes } => {
                    return self.0[&file][offset as usize..][..bytes].to_vec().into();
                }
                DiskOp::Remove(file) => _ = self.0.remove(&file),
                DiskOp::Sync(_) | DiskOp::SyncFolder | DiskOp::Close(_) => {}
            }
        }
        Bytes::new()
    }
}

impl Folder for MemoryFolder {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        Ok(self.0.iter().map(|(&file, bytes)| (file, bytes.len() as u64)).collect())
    }

    fn read(&mut self, file: FileName) -> io::Result<Bytes> {
        Ok(self.0[&file].clone().into())
    }

    fn write(&mut self, file: FileName, offset: u64, parts: &[Bytes]) -> io::Result<()> {
        let (stored, bytes) = (self.0.entry(file).or_default(), parts.concat());
        stored.resize(stored.len().max(offset as usize + bytes.len()), 0);
        stored[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    }

    fn set_length(&mut self, file: FileName, bytes: u64) -> io::Result<()> {
        self.0.entry(file).or_default().resize(bytes as usize, 0);
        Ok(())
    }

    fn remove(&mut self, file: FileName) -> io::Result<()> {
        self.0.remove(&file);
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A store with the durable log [`LOG`].
pub(super) struct TestStore {
    pub store: Store,
    pub folder: MemoryFolder,
    pub written_bytes: usize,
    now_ms: u64,
}

impl TestStore {
    pub(super) fn new() -> Self {
        Self::recover(MemoryFolder::default()).unwrap()
    }

    pub(super) fn recover(folder: MemoryFolder) -> Result<Self, RecoveryError> {
        Self::recover_within(folder, 64 * MIB)
    }

    pub(super) fn recover_within(
        mut folder: MemoryFolder,
        memory_limit_bytes: usize,
    ) -> Result<Self, RecoveryError> {
        let settings = Settings { memory_limit_bytes, ..Settings::default() };
        let recovered = recover(&mut folder, &settings, |_| Placement::On(ShardId(0)))?.remove(0);
        let mut store = Store::new(budget(), Account::new(Pool::new(64 * MIB)), recovered, 7);
        store.open(LOG, true);
        Ok(Self { store, folder, written_bytes: 0, now_ms: 0 })
    }

    /// Appends `count` batches of one message.
    pub(super) fn append(&mut self, count: usize) {
        for batch in (0..count).map(|_| batch(1)) {
            let charge = self.store.charge(&batch);
            self.store.append(LOG, batch, Stamp::default(), charge, None);
        }
    }

    /// Appends one batch of `count` messages to each of `logs`, which are durable.
    pub(super) fn broadcast(&mut self, logs: &[LogKey], count: usize) {
        let batch = batch(count);
        let charge = self.store.charge(&batch);
        for &key in logs {
            self.store.open(key, true);
            self.store.append(key, batch.clone(), Stamp::default(), charge.clone(), None);
        }
    }

    pub(super) fn checkpoint(&mut self) {
        self.store.roll_journal(journal::NextFile::New);
    }

    /// Writes the journal, and nothing else.
    pub(super) fn commit(&mut self) {
        self.store.journal.close_write(&mut self.store.jobs);
        std::mem::take(&mut self.store.jobs).into_iter().for_each(|job| self.complete(job));
    }

    /// Lets the scans of some seconds happen, and all the work that they cause.
    pub(super) fn idle(&mut self) {
        for _ in 0..8 {
            self.store.tick(self.now_ms);
            self.flush();
        }
    }

    pub(super) fn segment_bytes(&self) -> usize {
        self.folder.of_kind(FileKind::Segment).iter().map(|file| self.folder.0[file].len()).sum()
    }

    pub(super) fn settle(&mut self, seqs: Range<u64>) {
        self.store.settle(LOG, seqs.clone(), (seqs.end - seqs.start) * BODY_BYTES as u64);
    }

    pub(super) fn live(&self) -> Vec<u64> {
        self.store.log(LOG).live().iter().flat_map(|(seqs, ())| seqs).collect()
    }

    /// Lets some time pass, and returns the jobs that the store then has.
    pub(super) fn poll(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        self.now_ms += 1000;
        self.store.poll(self.now_ms, &mut jobs);
        jobs
    }

    pub(super) fn complete(&mut self, job: Job) {
        for step in &job.steps {
            if let DiskOp::Write { parts, .. } = step {
                self.written_bytes += parts.iter().map(Bytes::len).sum::<usize>();
            }
        }
        let read = self.folder.run(&job);
        self.store.complete(job.token, Ok(read));
    }

    /// Does the disk's jobs until the store has nothing left to do.
    pub(super) fn flush(&mut self) {
        self.store.request_sync();
        loop {
            let jobs = self.poll();
            if jobs.is_empty() && self.store.deadline_ms().is_none() {
                return;
            }
            jobs.into_iter().for_each(|job| self.complete(job));
        }
    }

    /// Asserts that every live message can be had, from memory or by a read.
    pub(super) fn assert_readable(&mut self) {
        let live =
            |key| self.store.log(key).live().iter().flat_map(|it| it.0).map(move |it| (key, it));
        for (key, seq) in self.store.log_keys().flat_map(live).collect::<Vec<_>>() {
            // A first read may be evicted at once. A second pins the message.
            for _ in 0..2 {
                if self.store.chunk(key, seq).is_none() {
                    self.flush();
                }
            }
            assert!(self.store.chunk(key, seq).is_some(), "message {seq} cannot be read");
        }
    }
}
