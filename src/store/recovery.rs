//! Rebuilding the logs from the journals, before the broker serves.
//!
//! Recovery writes no message and no record. It cuts torn tails, removes what nothing refers to
//! and creates the next epoch's empty journals, so it is quick and works on a full disk. The old
//! journals stay until every shard has made a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::disk::{Damage, FileKind, FileName, Folder};
use super::journal_file::{Flaw, JournalFile};
use super::record::LogKey;
use super::replay::{RecoveredLog, Replay};
use super::seen::Seen;
use super::segments::Lease;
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
    /// The files that the logs' extents need, with their lengths.
    pub(super) segments: Vec<(Lease, u64)>,
    /// The journals of earlier epochs.
    pub(super) old_journals: Vec<FileName>,
}

/// What the catalog knows of a queue that the journals name.
#[derive(Clone, Copy)]
pub enum Placement {
    On(ShardId),
    Deleted,
    NeverDeclared,
}

/// Reads the journals that no checkpoint has retired, in the order of their replay.
pub(super) fn read_journals(
    folder: &mut impl Folder,
    files: &BTreeMap<FileName, u64>,
) -> io::Result<Vec<JournalFile>> {
    let mut journals: Vec<JournalFile> = Vec::new();
    let (mut oldest_epoch, mut complete) = (0, BTreeSet::new());
    for (&name, &length) in files.iter().rev().filter(|(name, _)| name.kind == FileKind::Journal) {
        if name.epoch < oldest_epoch || complete.contains(&(name.epoch, name.shard)) {
            continue;
        }
        let journal = JournalFile::read(folder, name, length)?;
        if journal.checkpoint_end.is_some() {
            complete.insert((name.epoch, name.shard));
        }
        if journal.retires_epochs {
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
        if let Some(Flaw { damage, cannot_be_torn }) = &journal.flaw
            && (*cannot_be_torn || !may_be_torn(journals, index))
        {
            return Err(damage.clone());
        }
    }
    missing_parts(journals).into_iter().next().map_or(Ok(()), Err)
}

/// The files, and ends of files, that the other journals show to be missing.
pub(super) fn missing_parts(journals: &[JournalFile]) -> Vec<Damage> {
    let mut found = Vec::new();
    let mut note = |file, offset, cause| found.push(Damage { file, offset, cause });
    for epoch in journals.chunk_by(|a, b| a.name.epoch == b.name.epoch) {
        let shards = epoch.iter().find_map(|journal| journal.opened_shards);
        for shard in (0..shards.unwrap_or(0)).map(ShardId) {
            if epoch.iter().all(|journal| journal.name.shard != shard) {
                let file = FileName::first_journal(epoch[0].name.epoch, shard);
                note(file, 0, "the file, or the one that followed it, is missing");
            }
        }
        for files in epoch.chunk_by(|a, b| a.name.shard == b.name.shard) {
            for (index, journal) in files.iter().enumerate() {
                let name = journal.name;
                if index + 1 < files.len() && !journal.is_sealed {
                    note(name, journal.sound_bytes, "the file ends before its seal");
                }
                if name.number > 0
                    && files[..index].last().is_none_or(|before| before.name.next() != name)
                    && journal.checkpoint_end.is_none()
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
    let last = journals.iter().filter(|it| Some(it.name.epoch) == last_epoch);
    let closes: Vec<_> = last.flat_map(|it| &it.closed_shards).map(|&it| usize::from(it)).collect();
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
    let lengths: Vec<_> = journals.iter().map(|it| (it.name, it.sound_bytes)).collect();
    let mut replay = Replay::default();
    for journal in &journals {
        replay.apply_file(folder, journal)??;
    }

    let epoch = FileName::next_epoch(files.keys())?;
    let mut recovered: Vec<_> = (0..shards)
        .map(|shard| Recovered {
            journal: FileName::first_journal(epoch, ShardId(shard)),
            shards,
            logs: Vec::new(),
            seen: Vec::new(),
            segments: Vec::new(),
            old_journals: lengths.iter().map(|&(name, _)| name).collect(),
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
            recovered[shard].logs.push((key, log));
        }
    }
    let mut leases = BTreeMap::new();
    for shard in &mut recovered {
        let extents = shard.logs.iter().flat_map(|(_, log)| &log.extents);
        for file in extents.flat_map(|extent| extent.files()).collect::<BTreeSet<_>>() {
            let lease = leases.entry(file).or_insert_with(|| Lease::new(file));
            shard.segments.push((lease.clone(), files.get(&file).copied().unwrap_or(0)));
        }
    }
    needed.extend(leases.into_keys());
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

    // What was replayed may be only in the page cache. It is synced before anything builds on it.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::*;

    /// Messages 0 to 2 are in the journal's first write, and message 3 in its last.
    fn two_writes() -> TestStore {
        let mut test = TestStore::new();
        for count in [3, 1] {
            test.append(count);
            test.flush();
        }
        test
    }

    fn journal(folder: &mut MemoryFolder) -> &mut Vec<u8> {
        folder.0.get_mut(&file(FileKind::Journal, 0)).unwrap()
    }

    #[test]
    fn crash_keeps_what_was_synced_and_flags_it_as_redelivered() {
        let mut test = two_writes();
        test.settle(1..2);
        test.flush();
        test.append(1);
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.live(), [0, 2, 3]);
        assert!(test.store.log(LOG).attempts().iter().flat_map(|it| it.0).eq([0, 2, 3]));
        test.assert_readable();
    }

    #[test]
    fn clean_stop_flags_nothing_that_was_not_delivered() {
        let mut test = two_writes();
        test.store.close(1);
        test.flush();
        let test = TestStore::recover(test.folder).unwrap();
        assert_eq!((test.live().len(), test.store.log(LOG).attempts().iter().count()), (4, 0));
    }

    #[test]
    fn torn_last_write_is_cut_off() {
        let mut folder = two_writes().folder;
        journal(&mut folder).pop();
        assert_eq!(TestStore::recover(folder).unwrap().live(), [0, 1, 2]);
    }

    #[test]
    fn damage_before_the_last_write_stops_the_start() {
        let mut folder = two_writes().folder;
        journal(&mut folder)[500] ^= 1;
        assert!(matches!(TestStore::recover(folder), Err(RecoveryError::Damage(_))));
    }

    #[test]
    fn queue_that_the_catalog_has_deleted_is_dropped_and_one_it_never_had_is_refused() {
        let folder = &mut two_writes().folder;
        let stale = recover(folder, 1, |_| Placement::NeverDeclared);
        assert!(matches!(stale, Err(RecoveryError::StaleCatalog(_))));
        assert!(recover(folder, 1, |_| Placement::Deleted).unwrap()[0].logs.is_empty());
    }
}
