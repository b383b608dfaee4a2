//! Reading on in a long row of references.
//!
//! An extent of a wide fanout has thousands of references, and when all its queues are consumed, each may
//! keep only a few messages of a read. So a log notes where its last read was, and the next takes only
//! a *window* of the extent from there.

use bytes::Bytes;

use super::disk::{DiskOp, FileName};
use super::extent::{Extent, ExtentRecord, RecordStart};
use super::record::LogKey;
use crate::base::ranges::Ranges;

/// Room for the last reference that was kept, and for the next.
const SLACK_BYTES: u64 = 256;

/// The records that a read has kept. The next read may want any of them again, or the one after.
pub(super) struct Bookmark {
    /// Where the extent begins, which it also does once it has grown.
    extent: (FileName, u64),
    first: RecordStart,
    last_offset: u32,
}

impl Bookmark {
    /// `None` if nothing was kept, or the extent is never read in windows.
    pub(super) fn new(extent: &Extent, kept: &[ExtentRecord]) -> Option<Self> {
        let (first, last_offset) = (kept.first()?.start(), kept.last()?.start().offset);
        is_mostly_references(extent).then_some(Self {
            extent: (extent.file, extent.offset),
            first,
            last_offset,
        })
    }
}

fn is_mostly_references(extent: &Extent) -> bool {
    extent.referred_bytes() > extent.bytes as usize
}

/// A part of an extent that begins with a record, and may end within one.
#[derive(Clone, Copy)]
pub(super) struct Window {
    first: RecordStart,
    bytes: u32,
}

impl Window {
    /// One that probably has `kept_bytes` of messages from `seq` on, unless that is much of the extent.
    pub(super) fn new(
        extent: &Extent,
        bookmark: Option<&Bookmark>,
        seq: u64,
        kept_bytes: usize,
    ) -> Option<Self> {
        let (first, last_offset) = bookmark
            .filter(|it| it.extent == (extent.file, extent.offset) && it.first.seq <= seq)
            .map_or((extent.first_record(), 0), |it| (it.first, it.last_offset));
        let (all_bytes, total_bytes) = (u64::from(extent.bytes), extent.total_bytes().max(1));
        let new_bytes = all_bytes.saturating_mul(kept_bytes as u64) / total_bytes as u64;
        let end = all_bytes.min(u64::from(last_offset) + new_bytes + SLACK_BYTES) as u32;
        let bytes = end.checked_sub(first.offset)?;
        (is_mostly_references(extent) && bytes <= extent.bytes / 2).then_some(Self { first, bytes })
    }

    pub(super) fn read(self, extent: &Extent) -> DiskOp {
        let offset = extent.offset + u64::from(self.first.offset);
        DiskOp::Read { file: extent.file, offset, bytes: self.bytes as usize }
    }

    /// Its sound records, if they reach `seq`. Only a read of the whole extent tells damage from the
    /// window's end.
    pub(super) fn decode(
        self,
        extent: &Extent,
        key: LogKey,
        bytes: &Bytes,
        live: &Ranges,
        seq: u64,
    ) -> Option<Vec<ExtentRecord>> {
        let records = extent.records_from(self.first, key, bytes, live).map_while(Result::ok);
        let records = Vec::from_iter(records);
        (seq < records.last()?.seqs().end).then_some(records)
    }
}

#[cfg(test)]
mod tests {
    use crate::base::limits::KIB;
    use crate::store::testing::*;
    use crate::store::{DiskOp, LogKey};

    const BATCHES: u64 = 200;

    /// Each log has one extent, and may keep two messages of a read.
    fn fanned_out(logs: &[LogKey]) -> TestStore {
        let mut test = TestStore::new();
        (test.store.budget.extent_bytes, test.store.budget.segment_bytes) = (16 * KIB, 1024 * KIB);
        (test.store.budget.cache_bytes, test.store.budget.journal_bytes) = (4096 * KIB, 4096 * KIB);
        (test.store.budget.queue_bytes, test.store.budget.writing_bytes) = (4096 * KIB, 4096 * KIB);
        (0..BATCHES).for_each(|_| test.broadcast(logs, 1));
        test.checkpoint();
        test.flush();
        assert_eq!(test.store.segments.extent_count(), logs.len());
        test.store.read_share_bytes = 2 * KIB;
        test
    }

    /// Returns how many bytes that took, or `None` if it has met damage.
    fn read(test: &mut TestStore, seq: u64) -> Option<usize> {
        let mut read_bytes = 0;
        while test.store.chunk(LOG, seq).is_none() {
            if test.store.damage(LOG).is_some() {
                return None;
            }
            for job in test.poll() {
                if let DiskOp::Read { bytes, .. } = job.steps[0] {
                    read_bytes += bytes;
                }
                test.complete(job);
            }
        }
        Some(read_bytes)
    }

    #[test]
    fn log_that_keeps_little_of_each_read_does_not_read_all_its_references_each_time() {
        let mut test = fanned_out(&logs(20));
        let drain = |seq| {
            let read_bytes = read(&mut test, seq).unwrap();
            test.settle(seq..seq + 1);
            read_bytes
        };
        let read_bytes: usize = (0..BATCHES).map(drain).sum();
        assert!(read_bytes < 2 * BATCHES as usize * batch(1).frames().len(), "{read_bytes}");
    }

    #[test]
    fn messages_are_found_before_the_bookmark_and_far_beyond_it() {
        let mut test = fanned_out(&logs(20));
        for seq in [100, 102, 101, 3, 199, 0, 150] {
            read(&mut test, seq).unwrap();
            assert_eq!(test.store.chunk(LOG, seq).unwrap().seq, seq);
            test.store.logs.get_mut(&LOG).unwrap().evict_saved();
        }
    }

    #[test]
    fn damaged_reference_is_reported_once_it_is_wanted() {
        let mut test = fanned_out(&logs(20));
        let list = test.store.log(LOG).index.after(0).next().unwrap().location();
        test.folder.0.get_mut(&list.file).unwrap()[list.bytes as usize / 2] ^= 1;
        let sound = (0..BATCHES).take_while(|&seq| read(&mut test, seq).is_some()).count();
        assert!((90..110).contains(&sound), "{sound}");
    }
}
