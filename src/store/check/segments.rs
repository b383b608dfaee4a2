//! Verifying segments against the index, and finding messages in them where that is lost.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::Findings;
use super::inventory::{ALL_SEQS, Inventory};
use super::records::{FilePart, Gap, file_parts};
use crate::base::ids::QueueId;
use crate::base::ranges::Ranges;
use crate::message::Batch;
use crate::store::disk::{Damage, FileKind, FileName};
use crate::store::extent::{Extent, Location, Reference, Stored};
use crate::store::folder::{Folder, part_of};
use crate::store::framing::Salt;
use crate::store::lists::{Holders, ListEntry};
use crate::store::record::{BatchPosition, LogKey, Record};
use crate::store::recovery::Placement;

/// How much of the shared records that have been read is kept for the next log that needs them.
const KEPT_SHARED_BYTES: usize = 32 << 20;

/// Follows references.
#[derive(Default)]
struct SharedRecords {
    read: BTreeMap<Location, Result<Bytes, Damage>>,
    bytes: usize,
}

impl SharedRecords {
    fn resolve(
        &mut self,
        folder: &mut impl Folder,
        files: &BTreeMap<FileName, u64>,
        reference: &Reference,
    ) -> io::Result<Result<Batch, Damage>> {
        let record = reference.record;
        if !files.contains_key(&record.file) {
            return Ok(Err(Damage { file: record.file, offset: 0, cause: "the file is missing" }));
        }
        if !self.read.contains_key(&record) {
            if self.bytes > KEPT_SHARED_BYTES {
                *self = Self::default();
            }
            let bytes = folder.read_part(record.file, record.offset, record.bytes as usize)?;
            self.bytes += bytes.len();
            self.read.insert(record, record.decode(&bytes));
        }
        let batch = self.read[&record].clone().and_then(|frames| reference.resolve(&frames));
        Ok(batch.and_then(|batch| match batch.is_well_formed() {
            true => Ok(batch),
            false => Err(record.damage("a record's messages are malformed")),
        }))
    }
}

/// A sound record, or an entry of a list, in its place in one log.
struct Found {
    place: BatchPosition,
    stored: Stored,
    location: Location,
    is_indexed: bool,
    is_list: bool,
}

/// The sound entries of a part of a list, and the gaps among them.
fn list_entries(part: Location, bytes: &Bytes) -> (Vec<(Location, ListEntry)>, Vec<Gap>) {
    let (mut entries, mut gaps) = (Vec::new(), Vec::new());
    for file_part in file_parts(part.file, Salt::NONE, bytes) {
        match file_part {
            FilePart::Sound(at, decoded) => {
                let (offset, bytes) = (part.offset + at as u64, (decoded.end - at) as u32);
                if let Record::Listed(entry) = decoded.record {
                    entries.push((Location { offset, bytes, ..part }, entry));
                }
            }
            FilePart::Gap(mut gap) => {
                gap.damage.offset += part.offset;
                gaps.push(gap);
            }
        }
    }
    (entries, gaps)
}

/// Enters the messages that records hold or refer to into their logs' inventories.
struct Finder<'a, F, P> {
    folder: &'a mut F,
    placement: P,
    findings: &'a mut Findings,
    shared: SharedRecords,
}

impl<F: Folder, P: Fn(QueueId) -> Placement> Finder<'_, F, P> {
    /// Returns whether the log's index is lost.
    fn keep(&mut self, found: Found) -> io::Result<bool> {
        let Found { place, stored, location, is_indexed, is_list } = found;
        let is_salvage = self.findings.has_journal_damage;
        let Some(inventory) = inventory_of(place.log, &self.placement, self.findings) else {
            return Ok(false);
        };
        let is_rebuilt = inventory.is_rebuilt;
        let needed = if is_salvage { &inventory.wanted } else { &inventory.expected };
        let batch = match &stored {
            Stored::Inline(batch) => batch.clone(),
            Stored::Shared(_) if !needed.overlaps(stored.seqs(place.seq)) => return Ok(is_rebuilt),
            Stored::Shared(reference) => {
                match self.shared.resolve(self.folder, &self.findings.files, reference)? {
                    Ok(batch) => batch,
                    Err(damage) => {
                        note_unresolved(place, reference, damage, is_indexed, self.findings);
                        return Ok(is_rebuilt);
                    }
                }
            }
        };
        let mut record =
            Extent { is_list, ..Extent::empty(place.seq, location.file, 0) }.at(location);
        record.add(place, &stored);
        let inventory = self.findings.inventories.get_mut(&place.log).expect("it was found above");
        inventory.keep_record(record, place.stamp, batch);
        Ok(is_rebuilt)
    }

    /// For a log that has the list's messages from `number` on as `seqs`.
    fn keep_entries(
        &mut self,
        log: LogKey,
        seqs: Range<u64>,
        number: u64,
        entries: &[(Location, ListEntry)],
        is_indexed: bool,
    ) -> io::Result<()> {
        for &(location, ref entry) in entries {
            let Some(skipped) = entry.number.checked_sub(number) else { continue };
            let (place, stored) = entry.clone().placed(log, seqs.start + skipped);
            if stored.seqs(place.seq).end <= seqs.end {
                self.keep(Found { place, stored, location, is_indexed, is_list: true })?;
            }
        }
        Ok(())
    }

    /// The extent's first or last entry tells where the others belong. `list` is the whole file.
    fn keep_indexed_entries(
        &mut self,
        log: LogKey,
        extent: &Extent,
        list: &Bytes,
    ) -> io::Result<()> {
        let bytes = part_of(list, extent.offset, extent.bytes as usize);
        let (entries, _) = list_entries(extent.location(), &bytes);
        let first = entries.first().filter(|it| it.0.offset == extent.offset);
        let last = entries.last().filter(|it| it.0.end_offset() == extent.end_offset());
        let number = first.map(|it| it.1.number).or_else(|| {
            let (_, last) = last?;
            (last.number + u64::from(last.reference.count)).checked_sub(extent.count.into())
        });
        number.map_or(Ok(()), |it| self.keep_entries(log, extent.seqs.clone(), it, &entries, true))
    }

    /// A list that is gone had no live message left.
    fn follow_holders(&mut self, holders: &Holders) -> io::Result<()> {
        let Location { file, offset, bytes } = holders.entries;
        let Some(&length) = self.findings.files.get(&file) else { return Ok(()) };
        let bytes = u64::from(bytes).min(length.saturating_sub(offset)) as usize;
        let (entries, gaps) =
            list_entries(holders.entries, &self.folder.read_part(file, offset, bytes)?);
        for BatchPosition { log, seq, .. } in holders.places.iter() {
            let seqs = seq..seq + u64::from(holders.count);
            self.keep_entries(log, seqs.clone(), holders.number, &entries, false)?;
            let is_lacking = |it: &Inventory| it.is_rebuilt && it.wanted.overlaps(seqs.clone());
            if !gaps.is_empty()
                && inventory_of(log, &self.placement, self.findings).is_some_and(is_lacking)
            {
                self.findings.inventories.entry(log).or_default().expected.insert(seqs);
                gaps.iter()
                    .for_each(|gap| self.findings.note(gap.damage.clone(), gap.bytes.len() as u64));
            }
        }
        Ok(())
    }
}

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
    for &file in findings.files.keys().filter(|file| file.kind == FileKind::Segment) {
        folder.forget_cached(file)?;
    }
    let is_salvage = findings.has_journal_damage;
    let mut finder = Finder { folder, placement, findings, shared: SharedRecords::default() };
    // A crash can leave unconfirmed messages whose numbers are used again, so the newest go first.
    for (file, mut extents) in index.into_iter().rev() {
        if !finder.findings.files.contains_key(&file) {
            finder.findings.note(Damage { file, offset: 0, cause: "the file is missing" }, 0);
            continue;
        }
        extents.sort_by_key(|(_, extent)| extent.offset);
        let bytes = finder.folder.read(file)?;
        let (mut gaps, mut has_rebuilt_log, mut is_list) = (Vec::new(), false, false);
        for part in file_parts(file, Salt::NONE, &bytes) {
            let (at, decoded) = match part {
                FilePart::Sound(at, decoded) => (at as u64, *decoded),
                FilePart::Gap(gap) => {
                    gaps.push(gap);
                    continue;
                }
            };
            let is_indexed = covers(&extents, at);
            let location = Location { file, offset: at, bytes: (decoded.end as u64 - at) as u32 };
            match decoded.record {
                Record::Listed(_) => is_list = true,
                Record::Holders(holders) if is_salvage => finder.follow_holders(&holders)?,
                _ if is_salvage || is_indexed => {
                    let Some((place, stored)) = Stored::of(decoded) else { continue };
                    let found = Found { place, stored, location, is_indexed, is_list: false };
                    has_rebuilt_log |= finder.keep(found)?;
                }
                _ => {}
            }
        }
        for (key, extent) in extents.iter().filter(|_| is_list) {
            finder.keep_indexed_entries(*key, extent, &bytes)?;
        }
        let findings = &mut *finder.findings;
        verify(&bytes, &extents, &gaps, findings);
        if has_rebuilt_log {
            let unindexed = gaps.into_iter().filter(|gap| !covers(&extents, gap.damage.offset));
            unindexed.for_each(|gap| note_unindexed(gap, findings));
        }
    }
    Ok(())
}

fn covers(extents: &[(LogKey, Extent)], offset: u64) -> bool {
    let after = extents.partition_point(|(_, extent)| extent.offset <= offset);
    extents[..after].last().is_some_and(|(_, extent)| offset < extent.end_offset())
}

/// `None` for a log that a start would drop.
fn inventory_of(
    key: LogKey,
    placement: impl Fn(QueueId) -> Placement,
    findings: &mut Findings,
) -> Option<&Inventory> {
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
    findings.inventories.get(&key)
}

/// Notes a shared record that cannot be read, unless the log's index shows that it is not needed.
fn note_unresolved(
    place: BatchPosition,
    reference: &Reference,
    mut damage: Damage,
    is_indexed: bool,
    findings: &mut Findings,
) {
    let inventory = findings.inventories.get_mut(&place.log).expect("the log needs the record");
    if inventory.is_rebuilt {
        inventory.expected.insert(place.seq..place.seq + u64::from(reference.count));
    } else if !is_indexed {
        return;
    }
    let length = findings.files.get(&damage.file).copied().unwrap_or(0);
    damage.offset = damage.offset.min(length);
    let bytes = reference.record.end_offset().min(length) - damage.offset;
    findings.note(damage, bytes);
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
            && let Err(mut damage) = extent.decode(*key, &stored, live)
        {
            damage.offset = within(damage.offset) as u64;
            let rest_bytes = within(extent.end_offset()) as u64 - damage.offset;
            findings.note(damage, rest_bytes);
        }
        overlapping.for_each(|gap| findings.note(gap.damage.clone(), gap.bytes.len() as u64));
    }
}

/// With no index to say whether a gap held live messages, it is taken to have.
fn note_unindexed(gap: Gap, findings: &mut Findings) {
    let guess = match gap.guess() {
        Some((Record::Copied(place, _) | Record::Referenced(place, _), count)) => {
            let inventory = findings.inventories.get_mut(&place.log);
            inventory.map(|inventory| (inventory, place.seq..place.seq + count))
        }
        // The references to it tell what is lost.
        Some((Record::Shared, _)) => return,
        _ => None,
    };
    match guess {
        Some((inventory, seqs)) if inventory.is_rebuilt => inventory.expected.insert(seqs),
        Some(_) => {}
        None => findings.has_unknown_loss = true,
    }
    findings.note(gap.damage, gap.bytes.len() as u64);
}
