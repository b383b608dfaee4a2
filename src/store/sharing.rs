//! Holding a batch once however many logs have it: on disk when they spill it, and in memory when
//! they read it back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::cache::{MemoryCharge, MemoryMeter, WeakCharge};
use super::extent::Location;
use super::segments::Segments;

/// A `Shared` record that holds some of a buffer's frames.
#[derive(Clone)]
pub(super) struct DiskCopy {
    pub record: Location,
    /// Which bytes of the buffer it holds.
    pub frames: Range<u32>,
    /// Whether a checkpoint syncs it.
    pub is_durable: bool,
    /// How many spills had failed when it was made. A later failure may have been its own write's.
    pub failures: u64,
}

impl DiskCopy {
    fn key(&self) -> (bool, u32) {
        (self.is_durable, self.frames.start)
    }
}

/// The records that hold parts of one buffer, sorted by [`DiskCopy::key`].
#[derive(Clone, Default)]
pub(super) struct DiskCopies(Rc<RefCell<Vec<DiskCopy>>>);

impl DiskCopies {
    pub(super) fn holding(&self, frames: &Range<u32>, is_durable: bool) -> Option<DiskCopy> {
        let copies = self.0.borrow();
        let after = copies.partition_point(|copy| copy.key() <= (is_durable, frames.start));
        let copy = copies[..after].last()?;
        (copy.is_durable == is_durable && frames.end <= copy.frames.end).then(|| copy.clone())
    }

    pub(super) fn insert(&self, copy: DiskCopy) {
        let mut copies = self.0.borrow_mut();
        match copies.binary_search_by_key(&copy.key(), DiskCopy::key) {
            Ok(index) => copies[index] = copy,
            Err(index) => {
                copies.reserve_exact(1);
                copies.insert(index, copy);
            }
        }
    }
}

/// The `Shared` records that have been read.
#[derive(Default)]
pub(super) struct SharedReads {
    records: BTreeMap<Location, (WeakCharge, DiskCopies)>,
    /// How many were left by the last [`Self::prune`].
    pruned_count: usize,
}

impl SharedReads {
    /// A share in the record's frames, if they are in memory.
    pub(super) fn get(&self, record: Location) -> Option<MemoryCharge> {
        self.records.get(&record)?.0.upgrade()
    }

    /// Takes the frames of the record that `copy` names.
    pub(super) fn insert(
        &mut self,
        copy: DiskCopy,
        frames: &[u8],
        meter: &MemoryMeter,
        segments: &Segments,
    ) -> MemoryCharge {
        if self.records.len() > 2 * self.pruned_count {
            self.prune(segments);
        }
        let record = copy.record;
        let known = self.records.remove(&record).filter(|_| segments.is_compacting(record.file));
        let copies = known.map(|(_, copies)| copies).unwrap_or_else(|| {
            let copies = DiskCopies::default();
            copies.insert(copy);
            copies
        });
        let charge = meter.charge_stored(Bytes::copy_from_slice(frames), copies.clone());
        self.records.insert(record, (charge.downgrade(), copies));
        charge
    }

    /// Forgets what has left memory. The records of a file that is being compacted stay, as they
    /// tell the next log where an earlier one has put the frames.
    pub(super) fn prune(&mut self, segments: &Segments) {
        self.records.retain(|record, (charge, _)| {
            charge.upgrade().is_some() || segments.is_compacting(record.file)
        });
        self.pruned_count = self.records.len();
    }
}

#[cfg(test)]
mod tests {
    use crate::store::FileKind;
    use crate::store::testing::*;

    #[test]
    fn batch_of_many_logs_is_held_once_through_a_restart_a_checkpoint_and_reads() {
        let (mut test, once) = (TestStore::new(), batch(10).frames().len());
        test.broadcast(&logs(20), 10);
        test.flush();
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.store.held_bytes() / once, 1);
        test.flush();
        assert_eq!(test.folder.of_kind(FileKind::Segment).len(), 1);
        assert_eq!(test.segment_bytes() / once, 1);
        let mut test = TestStore::recover(test.folder).unwrap();
        test.assert_readable();
        assert_eq!(test.store.held_bytes() / once, 1);
    }
}
