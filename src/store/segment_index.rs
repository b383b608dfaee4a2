//! A sparse index of the messages of a log that are in segments.

use std::ops::Range;

use super::extent::{Extent, Packing};
use super::segments::Segments;
use crate::base::ranges::Ranges;
use crate::base::seq_map::SeqMap;
use crate::base::settings::Budget;

#[derive(Default)]
pub(super) struct SegmentIndex {
    /// By the end of their `seqs`. Extents overlap neither each other nor an unsaved chunk.
    extents: SeqMap<Extent>,
    total_bytes: usize,
}

impl SegmentIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    /// The sum of [`Extent::total_bytes`].
    pub(super) fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// The extents that end after `seq`, in order.
    pub(super) fn after(&self, seq: u64) -> impl DoubleEndedIterator<Item = &Extent> {
        self.extents.after(seq).map(|(_, extent)| extent)
    }

    pub(super) fn after_mut(&mut self, seq: u64) -> impl Iterator<Item = &mut Extent> {
        self.extents.after_mut(seq).map(|(_, extent)| extent)
    }

    /// The last extent that ends at or before `seq`.
    pub(super) fn up_to(&self, seq: u64) -> Option<&Extent> {
        self.extents.up_to(seq).map(|(_, extent)| extent)
    }

    /// What has become of an extent, unless it has been settled or moved. It may have grown.
    pub(super) fn find(&mut self, earlier: &Extent) -> Option<&mut Extent> {
        let extent = self.after_mut(earlier.seqs.start).next();
        extent.filter(|it| (it.file, it.offset) == (earlier.file, earlier.offset))
    }

    /// The extent that `extent` continues in its file, if the two are small enough to be one.
    pub(super) fn joinable(
        &self,
        extent: &Extent,
        packing: Packing,
        budget: &Budget,
    ) -> Option<&Extent> {
        let before = self.up_to(extent.seqs.start)?;
        before.is_continued_by(extent, packing, budget).then_some(before)
    }

    /// Adds `extent` as part of the one that ends at `end`.
    pub(super) fn join(&mut self, end: u64, extent: Extent, live: &Ranges, files: &mut Segments) {
        let before = self.take(end).expect("it was found joinable");
        self.insert(before.clone().joined(extent), live, files);
        files.remove(&before);
    }

    /// Puts `extent` in the place of those that overlap it.
    pub(super) fn replace(&mut self, extent: Extent, live: &Ranges, files: &mut Segments) {
        let overlapping =
            self.after(extent.seqs.start).take_while(|it| it.seqs.start < extent.seqs.end);
        let ends: Vec<_> = overlapping.map(|it| it.seqs.end).collect();
        let replaced: Vec<_> = ends.into_iter().filter_map(|end| self.take(end)).collect();
        self.insert(extent, live, files);
        replaced.iter().for_each(|it| files.remove(it));
        self.extents.compact();
    }

    pub(super) fn insert(&mut self, mut extent: Extent, live: &Ranges, files: &mut Segments) {
        extent.live = live.count_within(extent.seqs.clone()) as u32;
        debug_assert!(extent.live <= extent.count, "an extent holds all its live messages");
        if extent.live > 0 {
            let overlaps = |next: &Extent| next.seqs.start < extent.seqs.end;
            debug_assert!(
                !self.after(extent.seqs.start).next().is_some_and(overlaps),
                "extents overlap"
            );
            files.add(&extent);
            self.total_bytes += extent.total_bytes();
            self.extents.insert(extent.seqs.end, extent);
        }
    }

    fn take(&mut self, end: u64) -> Option<Extent> {
        self.extents.remove(end).inspect(|extent| self.total_bytes -= extent.total_bytes())
    }

    pub(super) fn remove(&mut self, end: u64, files: &mut Segments) {
        if let Some(extent) = self.take(end) {
            files.remove(&extent);
            self.extents.shrink();
        }
    }

    /// Takes note that `seqs` are about to leave `live`.
    pub(super) fn settle(&mut self, mut seqs: Range<u64>, live: &Ranges, files: &mut Segments) {
        while !seqs.is_empty() {
            let next = self.extents.after_mut(seqs.start).next();
            let Some((end, extent)) = next.filter(|it| it.1.seqs.start < seqs.end) else { return };
            let overlap = seqs.start.max(extent.seqs.start)..seqs.end.min(end);
            files.settle(extent, live.count_within(overlap) as u32);
            if extent.live == 0 {
                self.remove(end, files);
            }
            seqs.start = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::segments::{SparseRule, Writer};
    use crate::store::testing::{LOG, file};
    use crate::store::{FileKind, FileName};

    /// An index of extents of ten messages and 1,000 bytes, two to a segment.
    struct Indexed {
        index: SegmentIndex,
        live: Ranges,
        files: Segments,
    }

    impl Indexed {
        fn with_extents(count: u64) -> Self {
            let files = Segments::new(file(FileKind::Journal, 0), Vec::new());
            let mut this = Self { index: Default::default(), live: Default::default(), files };
            for seqs in (0..count).map(|number| 10 * number..10 * number + 10) {
                this.live.insert(seqs.clone());
                let (file, offset) = this.begin_write();
                let extent =
                    Extent { seqs, bytes: 1000, count: 10, ..Extent::empty(0, file, offset) };
                this.files.grow(file, 1000);
                this.index.insert(extent, &this.live, &mut this.files);
                this.files.release(file);
            }
            this
        }

        fn begin_write(&mut self) -> (FileName, u64) {
            self.files.begin_write(Writer::LargeLog(LOG), 2000)
        }

        fn settle(&mut self, seqs: Range<u64>) {
            self.index.settle(seqs.clone(), &self.live, &mut self.files);
            self.live.remove(seqs);
        }

        fn unused(&mut self) -> Vec<FileName> {
            self.files.take_unused().map(|lease| *lease).collect()
        }
    }

    fn segment(number: u64) -> FileName {
        file(FileKind::Segment, number)
    }

    #[test]
    fn segment_is_unused_once_its_last_message_is_settled() {
        let mut it = Indexed::with_extents(4);
        it.settle(1..25);
        assert_eq!(it.unused(), []);
        it.settle(0..1);
        assert_eq!(it.unused(), [segment(1)]);
    }

    #[test]
    fn segment_stays_while_a_write_to_it_is_under_way() {
        let mut it = Indexed::with_extents(1);
        assert_eq!(it.begin_write(), (segment(1), 1000));
        it.settle(0..10);
        assert_eq!(it.unused(), []);
        it.files.release(segment(1));
        assert_eq!(it.unused(), [segment(1)]);
    }

    #[test]
    fn segments_are_compacted_if_two_scans_find_them_mostly_dead_and_the_deadest_first() {
        let mut it = Indexed::with_extents(6);
        it.settle(3..39);
        let rule = SparseRule { live_percent: 50, waste_min_bytes: 100, slack_bytes: Some(0) };
        assert_eq!(it.files.scan(rule), []);
        assert_eq!(it.files.scan(rule), [(segment(2), 100), (segment(1), 300)]);
    }

    #[test]
    fn segment_that_is_being_consumed_is_left_while_the_files_are_mostly_live() {
        let mut it = Indexed::with_extents(8);
        let rule = SparseRule { live_percent: 50, waste_min_bytes: 100, slack_bytes: Some(0) };
        for seq in 0..19 {
            it.settle(seq..seq + 1);
            assert_eq!(it.files.scan(rule), []);
        }
        assert_eq!(it.files.scan(rule), [(segment(1), 100)]);
    }
}
