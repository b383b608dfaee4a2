//! Rebuilding the logs from the journals, before the broker serves.
//!
//! Recovery writes no message and no record. It cuts torn tails, removes what nothing refers to
//! and creates the next epoch's empty journals, so it is quick and works on a full disk. The old
//! journals stay until every shard has made a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::disk::{Damage, FileKind, FileName, Folder};
use super::record::{self, Entry, LogKey, Record};
use super::replay::{RecoveredLog, Replay};
use super::seen::Seen;
use crate::base::ids::{QueueId, ShardId};

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Damage(#[from] Damage),
    #[error("no file holds message {seq} of queue {}: a journal file is missing", log.queue.0)]
    Missing { log: LogKey, seq: u64 },
    #[error("the journals know queue {}, which the catalog never had: the catalog is missing or older than the messages", .0.0)]
    StaleCatalog(QueueId),
}

/// What one shard's store starts from.
pub struct Recovered {
    pub(super) journal: FileName,
    pub(super) shards: u16,
    pub(super) logs: Vec<(LogKey, RecoveredLog)>,
    pub(super) seen: Vec<(QueueId, Seen)>,
    /// The journals of earlier epochs.
    pub(super) inherited: Vec<FileName>,
}

/// What the catalog knows of a queue that the journals name.
#[derive(Clone, Copy)]
pub enum Placement {
    On(ShardId),
    Deleted,
    NeverDeclared,
}

/// A journal file's sound records.
pub(super) struct JournalFile {
    pub name: FileName,
    pub entries: Vec<Entry>,
    /// The first record that is not sound, and whether no crash can have torn it.
    pub flaw: Option<(Damage, bool)>,
}

impl JournalFile {
    pub(super) fn read(folder: &mut impl Folder, name: FileName) -> io::Result<Self> {
        let bytes = folder.read(name)?;
        let (mut entries, mut at) = (Vec::new(), 0);
        while at < bytes.len() {
            match record::read(&bytes, at) {
                Ok(entry) => {
                    at = entry.end;
                    entries.push(entry);
                }
                Err(cause) => {
                    let damage = Damage { file: name, offset: at as u64, cause };
                    let flaw = Some((damage, is_vouched_for(&bytes, name, at)));
                    return Ok(Self { name, entries, flaw });
                }
            }
        }
        Ok(Self { name, entries, flaw: None })
    }

    fn sound_bytes(&self) -> u64 {
        self.entries.last().map_or(0, |entry| entry.end as u64)
    }

    fn has(&self, is_wanted: impl Fn(&Record) -> bool) -> bool {
        self.entries.iter().any(|entry| is_wanted(&entry.record))
    }
}

/// Whether the flawed record at `offset` is known not to be torn: it is whole, or a write follows.
fn is_vouched_for(bytes: &bytes::Bytes, name: FileName, mut offset: usize) -> bool {
    if record::is_whole(bytes, offset) {
        return true;
    }
    // As far as the heads lead, bodies are passed over: a publisher may have put anything in them.
    while let Some(end) = record::declared_end(bytes, offset) {
        if record::is_mark(name, bytes, offset) {
            return true;
        }
        offset = end.min(bytes.len());
    }
    (offset..bytes.len()).any(|at| record::is_mark(name, bytes, at))
}

/// Reads the journals that no checkpoint has retired, in the order of their replay.
pub(super) fn read_journals(
    folder: &mut impl Folder,
    files: &BTreeMap<FileName, u64>,
) -> io::Result<Vec<JournalFile>> {
    let mut journals: Vec<JournalFile> = Vec::new();
    let (mut oldest_epoch, mut complete) = (0, BTreeSet::new());
    for &name in files.keys().rev().filter(|name| name.kind == FileKind::Journal) {
        if name.epoch < oldest_epoch || complete.contains(&(name.epoch, name.shard)) {
            continue;
        }
        let journal = JournalFile::read(folder, name)?;
        if journal.has(|record| matches!(record, Record::Checkpointed)) {
            complete.insert((name.epoch, name.shard));
        }
        if journal.has(|record| matches!(record, Record::EpochsRetired)) {
            oldest_epoch = name.epoch;
        }
        journals.push(journal);
    }
    journals.reverse();
    Ok(journals)
}

/// Whether a crash can have torn this file's end: it is its shard's last, in the last epoch.
pub(super) fn may_be_torn(journals: &[JournalFile], index: usize) -> bool {
    let name = journals[index].name;
    journals.last().is_some_and(|last| last.name.epoch == name.epoch)
        && journals.get(index + 1).is_none_or(|next| next.name.shard != name.shard)
}

/// Fails unless all journals are there, and their only flaws are where a crash leaves them.
fn check_journals(journals: &[JournalFile]) -> Result<(), Damage> {
    for (index, journal) in journals.iter().enumerate() {
        if let Some((damage, vouched)) = &journal.flaw
            && (*vouched || !may_be_torn(journals, index))
        {
            return Err(damage.clone());
        }
    }
    absences(journals).into_iter().next().map_or(Ok(()), Err)
}

/// The files, and ends of files, that the other journals show to be missing.
pub(super) fn absences(journals: &[JournalFile]) -> Vec<Damage> {
    let mut found = Vec::new();
    let mut note = |file, offset, cause| found.push(Damage { file, offset, cause });
    for epoch in journals.chunk_by(|a, b| a.name.epoch == b.name.epoch) {
        let mut records = epoch.iter().flat_map(|it| &it.entries).map(|entry| &entry.record);
        let shards = records.find_map(|record| match *record {
            Record::Opened { shards } => Some(shards),
            _ => None,
        });
        for shard in (0..shards.unwrap_or(0)).map(ShardId) {
            if epoch.iter().all(|journal| journal.name.shard != shard) {
                let file = FileName::first_journal(epoch[0].name.epoch, shard);
                note(file, 0, "the file, or the one that followed it, is missing");
            }
        }
        for files in epoch.chunk_by(|a, b| a.name.shard == b.name.shard) {
            for (index, journal) in files.iter().enumerate() {
                let name = journal.name;
                if index + 1 < files.len() && !journal.has(|it| matches!(it, Record::Sealed)) {
                    note(name, journal.sound_bytes(), "the file ends before its seal");
                }
                if name.number > 0
                    && files[..index].last().is_none_or(|before| before.name.next() != name)
                    && !journal.has(|record| matches!(record, Record::Checkpointed))
                {
                    note(FileName { number: name.number - 1, ..name }, 0, "the file is missing");
                }
            }
        }
    }
    found
}

/// Whether every shard of the last epoch closed its journal.
fn stopped_cleanly(journals: &[JournalFile]) -> bool {
    let last_epoch = journals.last().map(|journal| journal.name.epoch);
    let entries = journals.iter().filter(|it| Some(it.name.epoch) == last_epoch);
    let closes = entries.flat_map(|it| &it.entries).filter_map(|entry| match entry.record {
        Record::Closed { shards } => Some(usize::from(shards)),
        _ => None,
    });
    let closes: Vec<_> = closes.collect();
    closes.first() == Some(&closes.len())
}

/// Recovers the folder for `shards` shards, however many wrote it.
pub fn recover(
    folder: &mut impl Folder,
    shards: u16,
    placement: impl Fn(QueueId) -> Placement,
) -> Result<Vec<Recovered>, RecoveryError> {
    let files: BTreeMap<_, _> = folder.list()?.into_iter().collect();
    let journals = read_journals(folder, &files)?;
    check_journals(&journals)?;
    let is_clean = stopped_cleanly(&journals);
    let lengths: Vec<_> = journals.iter().map(|it| (it.name, it.sound_bytes())).collect();
    let mut replay = Replay::default();
    for journal in journals {
        replay.apply_file(journal)?;
    }

    let epoch = FileName::next_epoch(files.keys())?;
    let mut recovered: Vec<_> = (0..shards)
        .map(|shard| Recovered {
            journal: FileName::first_journal(epoch, ShardId(shard)),
            shards,
            logs: Vec::new(),
            seen: Vec::new(),
            inherited: lengths.iter().map(|&(name, _)| name).collect(),
        })
        .collect();
    let shard_of = |queue| match placement(queue) {
        Placement::On(shard) => Ok(Some(shard.index())),
        Placement::Deleted => Ok(None),
        Placement::NeverDeclared => Err(RecoveryError::StaleCatalog(queue)),
    };
    let mut needed: BTreeSet<_> = lengths.iter().map(|&(name, _)| name).collect();
    for (key, history) in replay.logs {
        if let Some(shard) = shard_of(key.queue)?.filter(|_| key.lane.is_durable()) {
            let log = history.resolve(is_clean);
            let log = log.map_err(|seq| RecoveryError::Missing { log: key, seq })?;
            // A segment goes when its log is done with it.
            let segments: BTreeSet<_> = log.extents.iter().map(|extent| extent.file).collect();
            if let Some(file) = segments.into_iter().find(|&file| !needed.insert(file)) {
                return Err(Damage { file, offset: 0, cause: "two queues lay claim to it" }.into());
            }
            recovered[shard].logs.push((key, log));
        }
    }
    for (queue, seen) in replay.seen {
        if let Some(shard) = shard_of(queue)? {
            recovered[shard].seen.push((queue, seen));
        }
    }
    // An epoch's journals are made before its segments, and go only when a later one has its own.
    let last_journal = lengths.last().map(|(name, _)| name.epoch);
    if let Some(&segment) = files.keys().find(|name| Some(name.epoch) > last_journal) {
        return Err(Damage { file: segment, offset: 0, cause: "there is no journal for it" }.into());
    }

    // What was replayed may be only in the page cache. It must last before anything builds on it.
    for &(name, bytes) in lengths.iter().filter(|(name, _)| name.epoch + 1 == epoch) {
        folder.set_length(name, bytes)?;
    }
    folder.sync()?;
    for &name in files.keys().filter(|name| !needed.contains(name)) {
        folder.remove(name)?;
    }
    for shard in &recovered {
        folder.set_length(shard.journal, 0)?;
    }
    folder.sync()?;
    Ok(recovered)
}
