//! Replacing the journals with one that names every sound message, and no damaged byte.
//!
//! No existing file changes. The new journal appears whole or not at all, and once it is there
//! it retires all earlier ones, so an interrupted repair has either happened or not.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::Findings;
use crate::base::ids::ShardId;
use crate::message::Batch;
use crate::store::disk::FileName;
use crate::store::folder::Folder;
use crate::store::framing::Salt;
use crate::store::record::{BatchPosition, Record};

/// What a repair needs of the folder. Each call is durable and all or nothing.
pub trait Repairable: Folder {
    /// Keeps bytes for the operator, where the broker never looks.
    fn set_aside(&mut self, name: &str, bytes: &[u8]) -> io::Result<()>;
    fn add(&mut self, file: FileName, bytes: &[u8]) -> io::Result<()>;
}

/// `report` is set aside first, as nothing can tell afterwards what was lost.
pub fn repair(folder: &mut impl Repairable, findings: Findings, report: &str) -> io::Result<()> {
    let epoch = FileName::next_epoch(findings.files.keys())?;
    folder.set_aside(&format!("{epoch:06}-report.txt"), report.as_bytes())?;
    let unreadable: Vec<_> = findings.faults.iter().filter(|fault| fault.bytes > 0).collect();
    for faults in unreadable.chunk_by(|a, b| a.damage.file == b.damage.file) {
        let file = faults[0].damage.file;
        let bytes = folder.read(file)?;
        for fault in faults {
            let offset = fault.damage.offset as usize;
            folder
                .set_aside(&format!("{file}.{offset}"), &bytes[offset..][..fault.bytes as usize])?;
        }
    }

    // A segment that no checkpoint had named may be only in the page cache.
    let extents = findings.inventories.values().flat_map(|inventory| &inventory.extents);
    for file in extents.flat_map(|extent| extent.files()).collect::<BTreeSet<_>>() {
        folder.set_length(file, findings.files[&file])?;
    }
    folder.sync()?;
    let file = FileName::first_journal(epoch, ShardId(0));
    folder.add(file, &encode_journal(file, findings))
}

/// Writes the messages that are in no segment. A batch that several logs share is written once, as
/// it was enqueued. The states that follow replace what that makes of the logs.
fn encode_batches(findings: &mut Findings, out: &mut Vec<u8>) {
    let mut batches = Vec::new();
    for (&log, inventory) in &mut findings.inventories {
        let placed = |(seq, stamp, batch)| (BatchPosition { log, seq, stamp }, batch);
        batches.extend(std::mem::take(&mut inventory.batches).into_iter().map(placed));
    }
    let mut ranks = BTreeMap::new();
    let identity = |batch: &Batch| (batch.frames().as_ptr(), batch.frames().len());
    batches.sort_by_cached_key(|(_, batch)| {
        let next = ranks.len();
        *ranks.entry(identity(batch)).or_insert(next)
    });
    for same in batches.chunk_by(|(_, a), (_, b)| (identity(a), a.meta) == (identity(b), b.meta)) {
        let ((place, batch), others) = (&same[0], &same[1..]);
        let record = if others.is_empty() { Record::Copied } else { Record::Enqueued };
        Salt::NONE.write(&record(*place, batch.meta), batch.frames(), out);
        others.iter().for_each(|&(place, _)| write(Record::EnqueuedAgain(place), out));
    }
}

fn write(record: Record, out: &mut Vec<u8>) {
    Salt::NONE.write(&record, &[], out);
}

fn encode_journal(file: FileName, mut findings: Findings) -> Vec<u8> {
    let mut out = Vec::new();
    write(Record::Synced { file, offset: 0 }, &mut out);
    write(Record::Opened { shards: 1 }, &mut out);
    encode_batches(&mut findings, &mut out);
    for (log, mut inventory) in findings.inventories {
        inventory.extents.sort_by_key(|extent| extent.seqs.start);
        let mut state = inventory.state;
        state.attempts = state.attempts.among(&state.live);
        state.dead = state.dead.among(&state.live);
        state.refusals = state.refusals.and_then(|it| it.among(&state.live));
        state.records(log, inventory.extents).for_each(|record| write(record, &mut out));
    }
    for record in findings.seen.iter().flat_map(|(queue, seen)| seen.records(*queue)) {
        write(record, &mut out);
    }
    write(Record::Checkpointed, &mut out);
    write(Record::EpochsRetired, &mut out);
    // A sync marker follows all the above, so that damage to it is never taken for a torn tail.
    write(Record::Synced { file, offset: out.len() as u64 }, &mut out);
    // Without it the next start flags every message, as after a crash.
    if !findings.has_journal_damage {
        write(Record::Closed { shards: 1 }, &mut out);
    }
    out
}
