//! Rebuilding the logs from the journals, before the broker serves.
//!
//! Recovery streams. It cuts torn tails, removes what nothing refers to and creates the next
//! epoch's empty journals, so it is quick and works on a full disk. The old journals stay until every
//! shard has made a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::disk::{Damage, FileKind, FileName};
use super::folder::Folder;
use super::framing::Salt;
use super::journal_file::{Flaw, JournalFile};
use super::record::LogKey;
use super::reload::{RecoveredLog, reload};
use super::replay::{Deliveries, History, JournalBatches, Replay};
use super::room::ReplayedIndex;
use super::seen::Seen;
use super::segments::Lease;
use super::waiver;
use crate::base::ids::{GroupId, QueueId, ShardId};
use crate::base::limits::MIB;
use crate::base::memory::Use;
use crate::base::raft_log::RaftLog;
use crate::base::settings::Settings;

/// A replay of more than this logs its progress.
const QUIET_REPLAY_BYTES: u64 = 64 * MIB as u64;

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
    #[error(
        "the journals hold more messages than fit in memory, and the disk has no room for them; free some, or start once with a higher --memory-limit"
    )]
    NoRoom,
    #[error(
        "the index of the stored messages does not fit in the memory limit: start with --memory-limit {limit_mib}MiB or more"
    )]
    IndexTooLarge { limit_mib: usize },
    #[error(
        "a stored message does not fit in the memory for large messages: start with --max-message-size {size_mib}MiB or more, and the --memory-limit that this needs, until it has been consumed"
    )]
    MessageTooLarge { size_mib: usize },
}

/// What one shard's store starts from.
pub struct Recovered {
    pub(super) journal: FileName,
    pub(super) shards: u16,
    pub(super) logs: Vec<(LogKey, RecoveredLog)>,
    pub(super) seen: Vec<(QueueId, Seen)>,
    pub(super) raft_logs: BTreeMap<GroupId, RaftLog>,
    /// See [`Recovered::end_groups`].
    pub ended_groups: BTreeMap<GroupId, RaftLog>,
    /// The files that the logs' extents need, with their lengths.
    pub(super) segments: Vec<(Lease, u64)>,
    /// The journals of earlier epochs, and their waivers.
    pub(super) old_journals: Vec<FileName>,
}

impl Recovered {
    /// For a folder that has left its cluster. Any shard may now have a group's queues, so each
    /// gets every log, to apply the rest of it. The logs go with the old journals.
    pub fn end_groups(all: &mut [Self]) {
        let logs =
            BTreeMap::from_iter(all.iter_mut().flat_map(|it| std::mem::take(&mut it.raft_logs)));
        all.iter_mut().for_each(|it| it.ended_groups.clone_from(&logs));
    }

    /// For a shard that has nothing, in this epoch.
    pub fn empty(epoch: u32, shard: ShardId, shards: u16) -> Self {
        let (logs, seen, raft_logs, ended_groups, segments, old_journals) = Default::default();
        Self {
            journal: FileName::first_journal(epoch, shard),
            shards,
            logs,
            seen,
            raft_logs,
            ended_groups,
            segments,
            old_journals,
        }
    }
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
        let Some(journal) = JournalFile::read(folder, name, length)? else { continue };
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

/// Whether every shard of the epoch closed its journal.
fn stopped_cleanly(epoch: &[JournalFile]) -> bool {
    let closes: Vec<_> = epoch.iter().filter_map(|it| it.closed_shards).map(usize::from).collect();
    closes.first() == Some(&closes.len())
}

fn replay(
    folder: &mut impl Folder,
    journals: &[JournalFile],
    files: &BTreeMap<FileName, u64>,
    settings: &Settings,
) -> Result<Replay, RecoveryError> {
    let mut index = ReplayedIndex::new(settings);
    let total_bytes: u64 = journals.iter().map(|it| it.sound_bytes).sum();
    let (mut replay, mut done_bytes, mut has_marks) = (Replay::default(), 0, true);
    for epoch in journals.chunk_by(|a, b| a.name.epoch == b.name.epoch) {
        for journal in epoch {
            let (file, mut batches) = (journal.name, JournalBatches::default());
            journal.visit(folder, |mut decoded, offset, _| {
                let messages =
                    batches.of(&decoded).map_err(|cause| Damage { file, offset, cause })?;
                index.admit(&mut decoded.record);
                replay.apply(decoded.record, messages.as_ref());
                Ok::<_, RecoveryError>(())
            })?;
            done_bytes += journal.sound_bytes;
            if total_bytes > QUIET_REPLAY_BYTES {
                tracing::info!(
                    "read {} of {} MiB of journals",
                    done_bytes >> 20,
                    total_bytes >> 20
                );
            }
        }
        // Format 1 and repairs write neither salts nor marks. An epoch that has written nothing is
        // taken to be like the one before.
        let written = epoch.iter().find(|it| it.sound_bytes > 0);
        has_marks = written.map_or(has_marks, |it| it.salt != Salt::NONE);
        let waivers = Vec::from_iter(waivers(files).filter(|it| it.epoch == epoch[0].name.epoch));
        let most_files = waivers.chunk_by(|a, b| a.shard == b.shard).map(<[_]>::len).max();
        let reach = waiver::reach(most_files.unwrap_or(0));
        replay.end_epoch(match stopped_cleanly(epoch) {
            true => Deliveries::Recorded,
            false if has_marks => Deliveries::NearMarks { reach },
            false => Deliveries::Unknown,
        });
    }
    match index.needed_limit_mib(settings) {
        Some(limit_mib) => Err(RecoveryError::IndexTooLarge { limit_mib }),
        None => Ok(replay),
    }
}

/// Fails if a message is from a start that took larger ones, and no lease would now cover it.
fn check_message_sizes<'a>(
    logs: impl Iterator<Item = &'a RecoveredLog>,
    settings: &Settings,
) -> Result<(), RecoveryError> {
    let counts_and_bytes = logs.flat_map(|log| {
        let extents = log.extents.iter().filter(|it| log.state.live.overlaps(it.seqs.clone()));
        let in_memory =
            log.parts.iter().map(|it| (it.batch.count(), it.batch.body_bytes() as usize));
        extents.map(|it| (it.count, it.body_bytes as usize)).chain(in_memory)
    });
    let max_bytes = settings.shares().bytes(Use::LargeMessages).max(settings.message_max_bytes);
    let too_large = counts_and_bytes.filter(|&(count, bytes)| count == 1 && bytes > max_bytes);
    match too_large.max() {
        Some((_, bytes)) => Err(RecoveryError::MessageTooLarge { size_mib: bytes.div_ceil(MIB) }),
        None => Ok(()),
    }
}

fn waivers(files: &BTreeMap<FileName, u64>) -> impl Iterator<Item = FileName> {
    files.keys().copied().rev().take_while(|file| file.kind == FileKind::Waiver)
}

/// Recovers the folder for the shards of `settings`, however many wrote it.
pub fn recover(
    folder: &mut impl Folder,
    settings: &Settings,
    placement: impl Fn(QueueId) -> Placement,
) -> Result<Vec<Recovered>, RecoveryError> {
    let mut files: BTreeMap<_, _> = folder.list()?.into_iter().collect();
    let journals = read_journals(folder, &files)?;
    check_journals(&journals)?;
    // An epoch's journals are made before its segments, and go only when a later one has its own.
    let [first_epoch, last_epoch] =
        [journals.first(), journals.last()].map(|it| it.map(|it| it.name.epoch));
    if let Some(&segment) = files.keys().find(|name| Some(name.epoch) > last_epoch) {
        return Err(Damage { file: segment, offset: 0, cause: "there is no journal for it" }.into());
    }
    let (epoch, shards) = (FileName::next_epoch(files.keys())?, settings.shards);
    let Replay { logs: histories, seen, raft_logs, .. } =
        replay(folder, &journals, &files, settings)?;

    let waivers: Vec<_> = waivers(&files).filter(|it| Some(it.epoch) >= first_epoch).collect();
    let is_waived = !waivers.is_empty();
    let old_journals: Vec<_> = journals.iter().map(|it| it.name).chain(waivers).collect();
    let mut recovered: Vec<_> = (0..shards)
        .map(|shard| Recovered {
            old_journals: old_journals.clone(),
            ..Recovered::empty(epoch, ShardId(shard), shards)
        })
        .collect();
    let shard_of = |queue| match placement(queue) {
        Placement::On(shard) => Ok(Some(shard.index())),
        Placement::Deleted => Ok(None),
        Placement::NeverDeclared => Err(RecoveryError::StaleCatalog(queue)),
    };
    for (group, log) in raft_logs {
        recovered[group.shard_among(shards).index()].raft_logs.insert(group, log);
    }
    for (queue, seen) in seen {
        if let Some(shard) = shard_of(queue)? {
            recovered[shard].seen.push((queue, seen));
        }
    }
    let mut logs = BTreeMap::new();
    for (key, mut history) in histories {
        if shard_of(key.queue)?.is_some() && key.lane.is_durable() {
            let replayed_head = history.state.head();
            if is_waived {
                history.settle_removed(|file| !files.contains_key(&file));
            }
            let in_journals =
                history.resolve().map_err(|seq| RecoveryError::Missing { log: key, seq })?;
            let History { state, extents, .. } = history;
            let parts = Vec::new();
            logs.insert(key, RecoveredLog { state, extents, parts, in_journals, replayed_head });
        }
    }

    // What was replayed may be only in the page cache. It is synced before anything builds on it.
    for journal in journals.iter().filter(|it| Some(it.name.epoch) == last_epoch) {
        folder.set_length(journal.name, journal.sound_bytes)?;
    }
    folder.sync()?;
    let needed: BTreeSet<_> = segments_of(logs.values()).chain(old_journals).collect();
    files.keys().filter(|name| !needed.contains(name)).try_for_each(|&name| folder.remove(name))?;

    files.extend(reload(folder, &journals, &mut logs, settings)?);
    check_message_sizes(logs.values(), settings)?;
    for (key, log) in logs {
        recovered[shard_of(key.queue)?.expect("it is placed")].logs.push((key, log));
    }
    let mut leases = BTreeMap::new();
    for shard in &mut recovered {
        for file in segments_of(shard.logs.iter().map(|(_, log)| log)).collect::<BTreeSet<_>>() {
            let lease = leases.entry(file).or_insert_with(|| Lease::new(file));
            shard.segments.push((lease.clone(), files.get(&file).copied().unwrap_or(0)));
        }
        folder.set_length(shard.journal, 0)?;
    }
    folder.sync()?;
    Ok(recovered)
}

fn segments_of<'a>(logs: impl Iterator<Item = &'a RecoveredLog>) -> impl Iterator<Item = FileName> {
    logs.flat_map(|log| &log.extents).flat_map(|extent| extent.files())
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
    fn crash_keeps_what_was_synced() {
        let mut test = two_writes();
        test.settle(1..2);
        test.flush();
        test.append(1);
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.live(), [0, 2, 3]);
        test.assert_readable();
    }

    #[test]
    fn clean_stop_flags_nothing_that_was_not_delivered() {
        let mut test = two_writes();
        test.store.permit_delivery(LOG, 0..1).unwrap_err();
        test.store.close(1);
        test.flush();
        let test = TestStore::recover(test.folder).unwrap();
        assert_eq!((test.live().len(), test.store.log(LOG).attempts().iter().count()), (4, 0));
    }

    #[test]
    fn what_is_settled_after_a_clean_stop_stays_settled_and_padding_may_follow() {
        let mut test = two_writes();
        test.store.close(1);
        test.settle(0..2);
        test.flush();
        journal(&mut test.folder).extend([0; 100]);
        assert_eq!(TestStore::recover(test.folder).unwrap().live(), [2, 3]);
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
        let stale = recover(folder, &Settings::default(), |_| Placement::NeverDeclared);
        assert!(matches!(stale, Err(RecoveryError::StaleCatalog(_))));
        assert!(
            recover(folder, &Settings::default(), |_| Placement::Deleted).unwrap()[0]
                .logs
                .is_empty()
        );
    }
}
