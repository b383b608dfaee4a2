//! What the store asks of a disk: its files, and the jobs that it has done while it serves.

use std::{fmt, io};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::extent::Location;
use super::load::LoadId;
use super::merge::MergeRead;
use super::spill_write::Spill;
use crate::base::ids::ShardId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FileKind {
    Journal,
    Segment,
    /// An empty file. While it is there, the shard may have gone ahead of its journal.
    Waiver,
}

/// A file of the message folder. Journals sort in the order in which they are replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileName {
    pub kind: FileKind,
    /// Which start of the broker made the file.
    pub epoch: u32,
    pub shard: ShardId,
    pub number: u64,
}

impl FileName {
    pub fn first_journal(epoch: u32, shard: ShardId) -> Self {
        Self { kind: FileKind::Journal, epoch, shard, number: 0 }
    }

    pub(super) fn next(self) -> Self {
        Self { number: self.number.wrapping_add(1), ..self }
    }

    /// The epoch after that of the newest of `files`.
    pub(super) fn next_epoch<'a>(files: impl Iterator<Item = &'a Self>) -> io::Result<u32> {
        let Some(newest) = files.max_by_key(|file| file.epoch) else { return Ok(1) };
        let next = newest.epoch.checked_add(1);
        next.ok_or_else(|| io::Error::other(format!("no file can follow {newest}")))
    }

    /// `None` for a file that is not the store's.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, kind) = match text.split_once('.')? {
            (stem, "journal") => (stem, FileKind::Journal),
            (stem, "segment") => (stem, FileKind::Segment),
            (stem, "waiver") => (stem, FileKind::Waiver),
            _ => return None,
        };
        let (epoch, rest) = stem.split_once('-')?;
        let (shard, number) = rest.split_once('-')?;
        let shard = ShardId(shard.parse().ok()?);
        let name = Self { kind, epoch: epoch.parse().ok()?, shard, number: number.parse().ok()? };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let extension = match self.kind {
            FileKind::Journal => "journal",
            FileKind::Segment => "segment",
            FileKind::Waiver => "waiver",
        };
        write!(f, "{:06}-{:03}-{:08}.{extension}", self.epoch, self.shard.0, self.number)
    }
}

/// Stored bytes that are not what was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file} is damaged at offset {offset}: {cause}")]
pub struct Damage {
    pub file: FileName,
    pub offset: u64,
    pub cause: &'static str,
}

#[derive(Debug)]
pub enum DiskOp {
    /// Writes all of `parts` in a row, and creates the file if need be. A write to a journal follows
    /// the last one or repeats it, and may put zeros behind its end.
    Write { file: FileName, offset: u64, parts: Vec<Bytes> },
    /// `fdatasync`. If the call itself fails, the process must end: the kernel may have dropped
    /// the pages, and a second try would report success.
    Sync(FileName),
    /// Makes the folder's entries durable, under the same rule.
    SyncFolder,
    /// Gives a file a name that no other has.
    Rename { from: FileName, to: FileName },
    /// Succeeds if the file is not there.
    Remove(FileName),
    /// Lets go of a file that another shard will remove. Its room comes back only once it is closed.
    Close(FileName),
    /// The bytes read are the job's outcome. They are fewer than `bytes` only if the file ends.
    Read { file: FileName, offset: u64, bytes: usize },
}

/// Jobs of one track run one after another, in order. Tracks do not wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Track {
    Journal,
    Segments,
    Reads,
}

/// Operations to be done in order, up to the first that fails.
#[derive(Debug)]
pub struct Job {
    pub steps: Vec<DiskOp>,
    /// Is given back to the store with the outcome.
    pub token: JobToken,
}

#[derive(Debug)]
pub struct JobToken(pub(super) JobKind);

#[derive(Debug)]
pub(super) enum JobKind {
    /// Writes and syncs a part of the journal.
    Commit,
    /// Makes a retired journal ready to be written again.
    Recycle,
    RemoveSpare,
    /// Makes the waiver.
    Waive,
    Spill(Spill),
    /// Syncs these segments for a checkpoint.
    Barrier(Vec<FileName>),
    /// Reads an extent.
    Load(LoadId),
    /// Reads records that an extent refers to, which lie near each other in one file.
    LoadShared(LoadId, Vec<Location>),
    /// Reads extents that are being merged, which lie near each other in one file.
    Merge(Vec<MergeRead>),
    /// Removes a file, or leaves that to another shard.
    Remove(FileName),
}

impl Job {
    pub(super) fn new(kind: JobKind, steps: Vec<DiskOp>) -> Self {
        Self { steps, token: JobToken(kind) }
    }

    /// Whether a restart may need what the job writes, so that this job or a later one syncs it.
    pub fn is_durable(&self) -> bool {
        matches!(self.token.0, JobKind::Commit | JobKind::Spill(Spill { is_durable: true, .. }))
    }

    pub fn track(&self) -> Track {
        match self.token.0 {
            JobKind::Commit | JobKind::RemoveSpare => Track::Journal,
            JobKind::Recycle
            | JobKind::Waive
            | JobKind::Spill(_)
            | JobKind::Barrier(_)
            | JobKind::Remove(_) => Track::Segments,
            JobKind::Load(_) | JobKind::LoadShared(..) | JobKind::Merge(..) => Track::Reads,
        }
    }
}

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
