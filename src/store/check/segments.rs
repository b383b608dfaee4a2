//! Verifying segments against the index, and finding messages in them where that is lost.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;

use super::Findings;
use super::inventory::{ALL_SEQS, Inventory};
use super::records::{FilePart, Gap, file_parts};
use crate::base::ids::QueueId;
use crate::base::ranges::Ranges;
use crate::store::disk::{Damage, FileKind, FileName, Folder};
use crate::store::load::decode;
use crate::store::record::{DecodedRecord, LogKey, Record};
use crate::store::recovery::Placement;
use crate::store::segment_index::Extent;

pub(super) fn check_segments(
    folder: &mut impl Folder,
    placement: impl Fn(QueueId) -> Placement,
    findings: &mut Findings,
) -> io::Result<()> {
    let mut index: BTreeMap<FileName, Vec<(LogKey, Extent)>> = BTreeMap::new();
    for (&key, inventory) in &mut findings.inventories {
        for extent in inventory.indexed.drain(..) {
            index.entry(extent.file).or_default().push((key, extent));
        }
    }
    if findings.has_journal_damage {
        for &file in findings.files.keys().filter(|file| file.kind == FileKind::Segment) {
            index.entry(file).or_default();
        }
    }
    // A crash can leave unconfirmed messages whose numbers are used again, so the newest go first.
    for (file, mut extents) in index.into_iter().rev() {
        if !findings.files.contains_key(&file) {
            findings.note(Damage { file, offset: 0, cause: "the file is missing" }, 0);
            continue;
        }
        extents.sort_by_key(|(_, extent)| extent.offset);
        let bytes = folder.read(file)?;
        let (mut gaps, mut owner) = (Vec::new(), None);
        for part in file_parts(file, &bytes) {
            match part {
                FilePart::Gap(gap) => gaps.push(gap),
                FilePart::Sound(at, entry) => {
                    let entry = *entry;
                    if findings.has_journal_damage || covers(&extents, at as u64) {
                        owner = owner.or(keep(file, owner, at, entry, &placement, findings));
                    }
                }
            }
        }
        verify(&bytes, &extents, &gaps, findings);
        if let Some(key) =
            owner.filter(|key| extents.is_empty() && findings.inventories[key].is_rebuilt)
        {
            gaps.into_iter().for_each(|gap| note_unindexed(key, gap, findings));
        }
    }
    Ok(())
}

fn covers(extents: &[(LogKey, Extent)], offset: u64) -> bool {
    let after = extents.partition_point(|(_, extent)| extent.offset <= offset);
    extents[..after].last().is_some_and(|(_, extent)| offset < extent.end_offset())
}

/// Offers a record to its log, and returns the log unless a start would drop it. Only the file's
/// `owner` may leave messages in it.
fn keep(
    file: FileName,
    owner: Option<LogKey>,
    at: usize,
    entry: DecodedRecord,
    placement: impl Fn(QueueId) -> Placement,
    findings: &mut Findings,
) -> Option<LogKey> {
    let DecodedRecord { record: Record::Copied(place, _), batch: Some(batch), end } = entry else {
        return None;
    };
    let key = place.log;
    if findings.has_journal_damage
        && key.lane.is_durable()
        && matches!(placement(key.queue), Placement::On(_))
    {
        findings.inventories.entry(key).or_insert_with(|| {
            let mut inventory = Inventory::default();
            inventory.wanted.insert(ALL_SEQS);
            inventory.is_rebuilt = true;
            inventory
        });
    }
    let record = Extent {
        seqs: place.seq..place.seq + u64::from(batch.count()),
        file,
        offset: at as u64,
        bytes: (end - at) as u32,
        count: batch.count(),
        body_bytes: batch.body_bytes() as u32,
        last_ms: place.stamp.at_ms,
        live: 0,
        barrier: 0,
        loading: false,
    };
    let inventory = findings.inventories.get_mut(&key)?;
    match owner.is_none_or(|owner| owner == key) {
        true => inventory.keep_record(record, place.stamp, batch),
        false => inventory.keep_copy(place.seq, place.stamp, batch),
    }
    Some(key)
}

/// Notes every gap in an extent, and reads those that have none as the broker would.
fn verify(bytes: &Bytes, extents: &[(LogKey, Extent)], gaps: &[Gap], findings: &mut Findings) {
    let unknown = Ranges::default();
    for (key, extent) in extents {
        let overlaps = |gap: &&Gap| {
            gap.offsets().start < extent.end_offset() && extent.offset < gap.offsets().end
        };
        let mut overlapping = gaps.iter().filter(overlaps).peekable();
        let within = |offset: u64| (offset as usize).min(bytes.len());
        let stored = bytes.slice(within(extent.offset)..within(extent.end_offset()));
        let live = match findings.has_journal_damage {
            true => &unknown,
            false => &findings.inventories[key].expected,
        };
        if overlapping.peek().is_none()
            && let Err(mut damage) = decode(*key, extent, &stored, live)
        {
            damage.offset = within(damage.offset) as u64;
            let rest_bytes = within(extent.end_offset()) as u64 - damage.offset;
            findings.note(damage, rest_bytes);
        }
        overlapping.for_each(|gap| findings.note(gap.damage.clone(), gap.bytes.len() as u64));
    }
}

/// With no index to say whether a gap held live messages, it is taken to have.
fn note_unindexed(key: LogKey, gap: Gap, findings: &mut Findings) {
    match (gap.guess(), findings.inventories.get_mut(&key)) {
        (Some((Record::Copied(place, _), count)), Some(inventory)) if place.log == key => {
            inventory.expected.insert(place.seq..place.seq + count);
        }
        _ => findings.has_unknown_loss = true,
    }
    findings.note(gap.damage, gap.bytes.len() as u64);
}
