//! The messages of a log that are in segments: which files there are, and a sparse index.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::disk::FileName;
use crate::base::ranges::Ranges;

/// A part of a segment that is read in one go. It holds every message of `seqs` that was live when
/// it was written.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Extent {
    pub seqs: Range<u64>,
    pub file: FileName,
    pub offset: u64,
    pub bytes: u32,
    pub count: u32,
    pub body_bytes: u32,
    /// When its newest message was enqueued.
    pub last_ms: u64,
    /// How many of its messages are live.
    #[serde(skip)]
    pub live: u32,
    /// The extent is synced once this many barriers have completed.
    #[serde(skip)]
    pub barrier: u32,
    #[serde(skip)]
    pub loading: bool,
}

impl Extent {
    pub(super) fn end_offset(&self) -> u64 {
        self.offset + u64::from(self.bytes)
    }

    /// This extent and the one that continues it in its file, as one.
    pub(super) fn joined(self, next: Self) -> Self {
        Self {
            seqs: self.seqs.start..next.seqs.end,
            offset: self.offset,
            bytes: self.bytes + next.bytes,
            count: self.count + next.count,
            body_bytes: self.body_bytes + next.body_bytes,
            last_ms: self.last_ms.max(next.last_ms),
            loading: self.loading,
            ..next
        }
    }

    /// An estimate that takes the messages to be of one size.
    fn live_bytes(&self) -> u64 {
        (u64::from(self.bytes) * u64::from(self.live)).div_ceil(self.count.max(1).into())
    }
}

#[derive(Default)]
struct Segment {
    bytes: u64,
    /// Zero only if none of its extents is left.
    live_bytes: u64,
    /// How many writes to it are under way.
    writes: u32,
    /// Whether the last scan found it mostly dead.
    was_sparse: bool,
}

#[derive(Default)]
pub(super) struct SegmentIndex {
    /// By the end of their `seqs`. Extents overlap neither each other nor an unsaved chunk.
    extents: BTreeMap<u64, Extent>,
    segments: BTreeMap<FileName, Segment>,
    /// The segment that takes the next write.
    open: Option<FileName>,
}

impl SegmentIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    pub(super) fn files(&self) -> impl Iterator<Item = FileName> {
        self.segments.keys().copied()
    }

    /// The extents that end after `seq`, in order.
    pub(super) fn after(&self, seq: u64) -> impl DoubleEndedIterator<Item = &Extent> {
        self.extents.range(seq + 1..).map(|(_, extent)| extent)
    }

    pub(super) fn after_mut(&mut self, seq: u64) -> impl Iterator<Item = &mut Extent> {
        self.extents.range_mut(seq + 1..).map(|(_, extent)| extent)
    }

    /// Sets aside room for a write, in a new segment if the open one is full.
    pub(super) fn reserve(
        &mut self,
        bytes: usize,
        segment_bytes: usize,
        new_file: impl FnOnce() -> FileName,
    ) -> (FileName, u64) {
        let open = self.open.filter(|file| self.segments[file].bytes < segment_bytes as u64);
        let file = *self.open.insert(open.unwrap_or_else(new_file));
        let segment = self.segments.entry(file).or_default();
        segment.writes += 1;
        segment.bytes += bytes as u64;
        (file, segment.bytes - bytes as u64)
    }

    /// Ends a write that [`Self::reserve`] began, whether or not it succeeded.
    pub(super) fn release(&mut self, file: FileName, unused_files: &mut Vec<FileName>) {
        self.segments.get_mut(&file).expect("a segment stays while it is written").writes -= 1;
        self.remove_if_unused(file, unused_files);
    }

    /// Lets no further write go to this segment.
    pub(super) fn seal(&mut self, file: FileName) {
        self.open.take_if(|open| *open == file);
    }

    /// The extent that `extent` continues in its file, if the two are small enough to be one.
    pub(super) fn joinable(&self, extent: &Extent, bytes_max: usize) -> Option<&Extent> {
        let (_, before) = self.extents.range(..=extent.seqs.start).next_back()?;
        let adjoins = before.file == extent.file && before.end_offset() == extent.offset;
        (adjoins && before.bytes as usize + extent.bytes as usize <= bytes_max).then_some(before)
    }

    /// Adds `extent` as part of the one that ends at `end`.
    pub(super) fn join(&mut self, end: u64, extent: Extent, live: &Ranges) {
        let before = self.take(end).expect("it was found joinable");
        self.insert(before.joined(extent), live);
    }

    pub(super) fn insert(&mut self, mut extent: Extent, live: &Ranges) {
        extent.live = live.count_within(extent.seqs.clone()) as u32;
        debug_assert!(extent.live <= extent.count, "an extent holds all its live messages");
        if extent.live > 0 {
            let overlaps = |next: &Extent| next.seqs.start < extent.seqs.end;
            debug_assert!(
                !self.after(extent.seqs.start).next().is_some_and(overlaps),
                "extents overlap"
            );
            let segment = self.segments.entry(extent.file).or_default();
            segment.bytes = segment.bytes.max(extent.end_offset());
            segment.live_bytes += extent.live_bytes();
            self.extents.insert(extent.seqs.end, extent);
        }
    }

    fn take(&mut self, end: u64) -> Option<Extent> {
        let extent = self.extents.remove(&end)?;
        self.segments.entry(extent.file).or_default().live_bytes -= extent.live_bytes();
        Some(extent)
    }

    /// Removes an extent. Its file goes into `unused_files` if nothing else is in it.
    pub(super) fn remove(&mut self, end: u64, unused_files: &mut Vec<FileName>) {
        if let Some(extent) = self.take(end) {
            self.remove_if_unused(extent.file, unused_files);
        }
    }

    fn remove_if_unused(&mut self, file: FileName, unused_files: &mut Vec<FileName>) {
        if self.segments.get(&file).is_some_and(|it| it.live_bytes == 0 && it.writes == 0) {
            self.segments.remove(&file);
            self.seal(file);
            unused_files.push(file);
        }
    }

    /// Takes note that `seqs` are about to leave `live`.
    pub(super) fn settle(
        &mut self,
        mut seqs: Range<u64>,
        live: &Ranges,
        unused_files: &mut Vec<FileName>,
    ) {
        while !seqs.is_empty()
            && let Some((&end, extent)) = self.extents.range_mut(seqs.start + 1..).next()
            && extent.seqs.start < seqs.end
        {
            let overlap = seqs.start.max(extent.seqs.start)..seqs.end.min(end);
            let before = extent.live_bytes();
            extent.live -= live.count_within(overlap) as u32;
            self.segments.entry(extent.file).or_default().live_bytes -=
                before - extent.live_bytes();
            if extent.live == 0 {
                self.remove(end, unused_files);
            }
            seqs.start = end;
        }
    }

    /// The segments that were mostly dead at the last scan and still are. One that a consumer
    /// is working through is gone by then, and so is not copied in vain.
    pub(super) fn scan(&mut self, waste_min_bytes: u64) -> Vec<FileName> {
        let mut sparse = Vec::new();
        for (&file, segment) in &mut self.segments {
            let is_sparse = segment.writes == 0
                && segment.live_bytes <= segment.bytes / 3
                && segment.bytes - segment.live_bytes >= waste_min_bytes;
            if std::mem::replace(&mut segment.was_sparse, is_sparse) && is_sparse {
                sparse.push(file);
            }
        }
        sparse
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::FileKind;
    use crate::store::testing::file;

    const SEGMENT_BYTES: usize = 2000;

    /// An index of extents of ten messages and 1,000 bytes, two to a segment.
    #[derive(Default)]
    struct Indexed {
        index: SegmentIndex,
        live: Ranges,
        unused_files: Vec<FileName>,
    }

    impl Indexed {
        fn with_extents(count: u64) -> Self {
            let mut this = Self::default();
            for number in 0..count {
                let seqs = 10 * number..10 * number + 10;
                this.live.insert(seqs.clone());
                let (file, offset) =
                    this.index.reserve(1000, SEGMENT_BYTES, || segment(number / 2));
                let extent = Extent {
                    seqs,
                    file,
                    offset,
                    bytes: 1000,
                    count: 10,
                    body_bytes: 0,
                    last_ms: 0,
                    live: 0,
                    barrier: 0,
                    loading: false,
                };
                this.index.insert(extent, &this.live);
                this.index.release(file, &mut this.unused_files);
            }
            this
        }

        fn settle(&mut self, seqs: Range<u64>) {
            self.index.settle(seqs.clone(), &self.live, &mut self.unused_files);
            self.live.remove(seqs);
        }
    }

    fn segment(number: u64) -> FileName {
        file(FileKind::Segment, number)
    }

    #[test]
    fn segment_is_unused_once_its_last_message_is_settled() {
        let mut it = Indexed::with_extents(4);
        it.settle(1..25);
        assert_eq!(it.unused_files, []);
        it.settle(0..1);
        assert_eq!(it.unused_files, [segment(0)]);
    }

    #[test]
    fn segment_stays_while_a_write_to_it_is_under_way() {
        let mut it = Indexed::with_extents(1);
        assert_eq!(it.index.reserve(1000, SEGMENT_BYTES, || segment(9)), (segment(0), 1000));
        it.settle(0..10);
        assert_eq!(it.unused_files, []);
        it.index.release(segment(0), &mut it.unused_files);
        assert_eq!(it.unused_files, [segment(0)]);
    }

    #[test]
    fn segment_is_compacted_only_if_two_scans_find_it_mostly_dead() {
        let mut it = Indexed::with_extents(4);
        it.settle(1..25);
        assert_eq!(it.index.scan(100), []);
        assert_eq!(it.index.scan(100), [segment(0)]);
    }
}
