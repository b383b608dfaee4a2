//! Encoding one write to segments: extents, the batches that they share, and lists of those.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use super::cache::{Backing, Chunk};
use super::disk::{FileName, Job, JobKind};
use super::extent::{Extent, Location, Packing, Reference, SharedSpan, Stored};
use super::lists::{Holders, ListEntry, Listing, OpenLists};
use super::log::Log;
use super::merge::Merge;
use super::places::Places;
use super::record::{BatchPosition, LogKey, Record, Stamp};
use super::segments::{Segments, Writer};
use super::sharing::DiskCopy;
use super::write_buffer::WriteBuffer;
use crate::base::ids::LaneId;
use crate::base::settings::Budget;
use crate::message::Batch;

/// Encoding a record takes about as long as copying this many bytes. It counts against the budget
/// for writes, so that a turn stays short even if it spills nothing but references.
const RECORD_COST_BYTES: usize = 128;
/// How many extents' worth a list has. Any one extent keeps all of it.
const LIST_EXTENTS: usize = 4;

/// A write that is under way, with the extents of any number of logs.
#[derive(Debug)]
pub(super) struct Spill {
    /// The files that it writes.
    pub files: Vec<FileName>,
    pub is_durable: bool,
    pub extents: Vec<(LogKey, Extent)>,
    /// Extents that take the place of others.
    pub merged: Vec<(Merge, Extent)>,
    /// The files, and those that the extents refer to.
    pub held: BTreeSet<FileName>,
    pub cost_bytes: usize,
    /// How many writes had failed when it began.
    pub failures: u64,
}

impl Spill {
    pub(super) fn first_file(&self) -> FileName {
        self.files[0]
    }
}

/// What a write adds to one file.
pub(super) struct Output {
    file: FileName,
    offset: u64,
    buffer: WriteBuffer,
}

impl Output {
    pub(super) fn file(&self) -> FileName {
        self.file
    }

    fn end_offset(&self) -> u64 {
        self.offset + self.buffer.len() as u64
    }

    /// Has `push` add records, and returns where they lie.
    pub(super) fn push(&mut self, push: impl FnOnce(&mut WriteBuffer)) -> Location {
        let offset = self.end_offset();
        push(&mut self.buffer);
        Location { file: self.file, offset, bytes: (self.end_offset() - offset) as u32 }
    }
}

/// The next row of chunks that the log's spill has yet to write.
pub(super) fn unsaved_chunks(log: &Log) -> impl Iterator<Item = &Chunk> {
    let chunks = log.cache.overlapping(log.unsaved_from..log.spill_below.unwrap_or(0));
    let is_unsaved = |chunk: &&Chunk| chunk.backing == Backing::Unsaved;
    chunks.skip_while(move |chunk| !is_unsaved(chunk)).take_while(is_unsaved)
}

pub(super) struct SpillEncoder<'a> {
    spill: Spill,
    /// Who writes the extents that are no part of a list.
    writer: Writer,
    outputs: BTreeMap<Writer, Output>,
    /// The other extents, each by its index in `spill.extents` and the number of its first entry.
    listed: Vec<(usize, u64)>,
    budget: &'a Budget,
    segments: &'a mut Segments,
    lists: &'a mut OpenLists,
}

impl<'a> SpillEncoder<'a> {
    pub(super) fn new(
        writer: Writer,
        is_durable: bool,
        failures: u64,
        budget: &'a Budget,
        segments: &'a mut Segments,
        lists: &'a mut OpenLists,
    ) -> Self {
        let (files, extents, merged, held, cost_bytes) = Default::default();
        let spill = Spill { files, is_durable, extents, merged, held, cost_bytes, failures };
        Self {
            spill,
            writer,
            outputs: BTreeMap::new(),
            listed: Vec::new(),
            budget,
            segments,
            lists,
        }
    }

    fn cost_bytes(&self) -> usize {
        self.spill.cost_bytes + self.outputs.values().map(|it| it.buffer.len()).sum::<usize>()
    }

    pub(super) fn is_full(&self) -> bool {
        self.cost_bytes() >= self.budget.writing_bytes / 4
            || self.outputs.values().any(|it| it.end_offset() >= self.budget.segment_bytes as u64)
    }

    fn hold(&mut self, file: FileName) {
        if self.spill.held.insert(file) {
            self.segments.hold(file);
        }
    }

    fn output(&mut self, writer: Writer) -> &mut Output {
        self.outputs.entry(writer).or_insert_with(|| {
            let limit_bytes = match writer {
                Writer::List { .. } => LIST_EXTENTS * self.budget.extent_bytes,
                _ => usize::MAX,
            };
            let (file, offset) =
                self.segments.begin_write(writer, limit_bytes.min(self.budget.segment_bytes));
            if !self.spill.held.insert(file) {
                self.segments.release(file);
            }
            Output { file, offset, buffer: WriteBuffer::default() }
        })
    }

    fn shared_output(&mut self) -> &mut Output {
        self.output(Writer::Shared { are_durable: self.spill.is_durable })
    }

    /// For a merge whose extents have been read.
    pub(super) fn add_merge(&mut self, mut merge: Merge) {
        let extent = merge.encode(self.output(self.writer));
        self.spill.merged.push((merge, extent));
    }

    /// Encodes the live messages of the log's next unsaved chunks, and marks those as being
    /// written. Returns false if there are none.
    pub(super) fn add_extent(&mut self, key: LogKey, log: &mut Log) -> bool {
        let Some(start) = unsaved_chunks(log).next().map(|chunk| chunk.seq) else { return false };
        let next_extent = log.index.after(start).next().map_or(u64::MAX, |it| it.seqs.start);
        let (mut records, mut listings) = (Vec::new(), Vec::new());
        let (mut seqs, mut frame_bytes) = (start..start, 0);
        for chunk in unsaved_chunks(log).take_while(|chunk| chunk.seq < next_extent) {
            if frame_bytes > 0
                && frame_bytes + chunk.batch.frames().len() > self.budget.extent_bytes
            {
                break;
            }
            for (seq, batch) in chunk.live_parts(&log.state.live) {
                frame_bytes += batch.frames().len();
                let (stored, listing) = self.share(key, chunk, batch);
                records.push((BatchPosition { log: key, seq, stamp: chunk.stamp }, stored));
                listings.push(listing);
            }
            seqs.end = chunk.seqs().end;
        }
        self.spill.cost_bytes += records.len() * RECORD_COST_BYTES;
        log.cache.set_backing(seqs.clone(), Backing::Writing);
        log.unsaved_from = seqs.end;

        // Entries have no places, so only messages without gaps can be a part of a list.
        let has_gaps = log.live().count_within(seqs.clone()) < seqs.end - seqs.start;
        match log.list_cursor.follow(&listings).filter(|_| !has_gaps) {
            Some(entries) => {
                let listings = Vec::from_iter(listings.into_iter().flatten());
                for ((place, _), listing) in records.iter_mut().zip(&listings) {
                    place.stamp = listing.stamp;
                }
                let extent = Extent { is_list: true, ..extent_of(seqs, entries, &records) };
                self.add_listed(key, extent, listings[0].number, log.is_stream);
            }
            None => {
                let location = self.output(self.writer).push(|buffer| {
                    records.iter().for_each(|(place, stored)| stored.push(*place, buffer))
                });
                self.spill.extents.push((key, extent_of(seqs, location, &records)));
            }
        }
        true
    }

    fn add_listed(&mut self, key: LogKey, extent: Extent, number: u64, is_stream: bool) {
        self.hold(extent.file);
        let before = self.spill.extents.pop_if(|(before_key, before)| {
            *before_key == key
                && !is_stream
                && before.is_continued_by(&extent, Packing::Packed, self.budget)
        });
        self.listed.extend(before.is_none().then_some((self.spill.extents.len(), number)));
        self.spill
            .extents
            .push((key, before.into_iter().fold(extent, |it, (_, before)| before.joined(it))));
    }

    /// How a part of a chunk is stored: as a reference if other logs have it too, and perhaps as an entry
    /// of a list.
    fn share(&mut self, key: LogKey, chunk: &Chunk, part: Batch) -> (Stored, Option<Listing>) {
        let Some(frames) = chunk.charge.shared_range(&part) else {
            return (Stored::Inline(part), None);
        };
        let copy = chunk.charge.copies().holding(&frames, self.spill.is_durable).filter(|it| {
            it.failures == self.spill.failures && self.segments.takes_references(it.record.file)
        });
        let copy = copy.unwrap_or_else(|| self.write_shared(key, chunk, &part, frames.clone()));
        self.hold(copy.record.file);
        let listing = copy.listing.as_deref().copied().filter(|it| {
            frames == copy.frames
                && it.suits(chunk.stamp, part.meta)
                && self.segments.takes_references(it.entry.file)
        });
        let frames = frames.start - copy.frames.start..frames.end - copy.frames.start;
        (
            Stored::Shared(Reference::new(copy.record, frames, &part, copy.writer == Some(key))),
            listing,
        )
    }

    /// The first log to spill shared frames writes them.
    fn write_shared(
        &mut self,
        key: LogKey,
        chunk: &Chunk,
        part: &Batch,
        frames: Range<u32>,
    ) -> DiskCopy {
        let Spill { is_durable, failures, .. } = self.spill;
        let record = self.shared_output().push(|buffer| buffer.push(&Record::Shared, Some(part)));
        let listing = chunk.charge.audience().map(|audience| {
            let (list, number) = self.lists.add(audience, is_durable, part.count());
            let reference = Reference::new(record, 0..frames.end - frames.start, part, false);
            let listed =
                Record::Listed(ListEntry { number, stamp: chunk.stamp, reference, writer: key });
            let entry = self.output(list).push(|buffer| buffer.push(&listed, None));
            Rc::new(Listing { entry, number, stamp: chunk.stamp, meta: part.meta })
        });
        let copy = DiskCopy { record, frames, is_durable, failures, writer: Some(key), listing };
        chunk.charge.copies().insert(copy.clone());
        copy
    }

    /// Says who has which parts of lists. Each of those extents keeps its part of that record alive.
    fn write_holders(&mut self) {
        let mut groups = BTreeMap::<(Location, LaneId), (Holders, Vec<usize>)>::new();
        for &(index, number) in &self.listed {
            let (log, ref extent) = self.spill.extents[index];
            let place = BatchPosition { log, seq: extent.seqs.start, stamp: Stamp::default() };
            let (entries, count) = (extent.location(), extent.count);
            match groups.entry((entries, log.lane)) {
                Entry::Vacant(group) => {
                    let places = Places::new(place);
                    group.insert((Holders { entries, number, count, places }, vec![index]));
                }
                Entry::Occupied(group) => {
                    let (holders, indexes) = group.into_mut();
                    assert!(holders.places.push(place), "a group has one lane");
                    indexes.push(index);
                }
            }
        }
        for (holders, indexes) in groups.into_values() {
            let record = self.shared_output().push(|it| it.push(&Record::Holders(holders), None));
            let bytes = record.bytes.div_ceil(indexes.len() as u32);
            for index in indexes {
                let (file, offsets) = (record.file, record.offset..record.end_offset());
                let span = SharedSpan { file, offsets, bytes, written_bytes: bytes };
                self.spill.extents[index].1.add_span(span);
            }
        }
    }

    /// Returns the write, and what it counts against the budget for writes.
    pub(super) fn finish(mut self) -> (Job, usize) {
        self.write_holders();
        let cost_bytes = self.cost_bytes();
        let files = self.outputs.values().map(Output::file).collect();
        let steps = self.outputs.into_values().map(|Output { file, offset, mut buffer }| {
            self.segments.grow(file, buffer.len());
            buffer.write(file, offset)
        });
        let spill = Spill { files, cost_bytes, ..self.spill };
        (Job::new(JobKind::Spill(spill), steps.collect()), cost_bytes)
    }
}

fn extent_of(seqs: Range<u64>, location: Location, records: &[(BatchPosition, Stored)]) -> Extent {
    let mut extent = Extent::empty(seqs.start, location.file, location.offset);
    records.iter().for_each(|(place, stored)| extent.add(*place, stored));
    Extent { seqs, ..extent.at(location) }
}
