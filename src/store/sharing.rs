//! Holding a batch once however many logs have it: on disk when they spill it, and in memory when
//! they read it back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::cache::{MemoryCharge, MemoryMeter, WeakCharge};
use super::extent::Location;
use super::lists::Listing;
use super::record::LogKey;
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
    /// The log that it was written for, if that is known.
    pub writer: Option<LogKey>,
    pub listing: Option<Rc<Listing>>,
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

    /// Takes note that `record` was written for this log.
    pub(super) fn set_writer(&self, record: Location, key: LogKey) {
        let mut copies = self.0.borrow_mut();
        copies.iter_mut().filter(|it| it.record == record).for_each(|it| it.writer = Some(key));
    }
}

/// The frames of a record that has been read.
pub(super) enum ReadFrames {
    /// They lie in a larger buffer, which they must not pin.
    Borrowed(Bytes),
    /// They are a large message, in the buffer that has its lease.
    Leased(Bytes),
}

/// A large message, which can be found again for as long as any thread has it.
struct Findable(Arc<Bytes>);

impl AsRef<[u8]> for Findable {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

struct SharedRead {
    charge: WeakCharge,
    /// A large message may be on its way to a slow consumer long after its last chunk has gone.
    large: Weak<Bytes>,
    copies: DiskCopies,
}

/// The `Shared` records that have been read.
#[derive(Default)]
pub(super) struct SharedReads {
    records: BTreeMap<Location, SharedRead>,
    /// How many were left by the last [`Self::prune`].
    pruned_count: usize,
}

impl SharedReads {
    /// A share in the record's frames, if they are in memory.
    pub(super) fn get(&mut self, record: Location, meter: &MemoryMeter) -> Option<MemoryCharge> {
        let read = self.records.get_mut(&record)?;
        read.charge.upgrade().or_else(|| {
            let frames = Bytes::from_owner(Findable(read.large.upgrade()?));
            let charge = meter.charge_leased(frames, read.copies.clone());
            read.charge = charge.downgrade();
            Some(charge)
        })
    }

    /// Takes the frames of the record that `copy` names.
    pub(super) fn insert(
        &mut self,
        copy: DiskCopy,
        frames: ReadFrames,
        meter: &MemoryMeter,
        segments: &Segments,
    ) -> MemoryCharge {
        if self.records.len() > 2 * self.pruned_count {
            self.prune(segments);
        }
        let record = copy.record;
        let known = self.records.remove(&record).filter(|_| segments.is_compacting(record.file));
        let copies = known.map(|it| it.copies).unwrap_or_else(|| {
            let copies = DiskCopies::default();
            copies.insert(copy);
            copies
        });
        let (large, charge) = match frames {
            ReadFrames::Borrowed(frames) => {
                (Weak::new(), meter.charge_stored(Bytes::copy_from_slice(&frames), copies.clone()))
            }
            ReadFrames::Leased(frames) => {
                let frames = Arc::new(frames);
                let large = Arc::downgrade(&frames);
                (large, meter.charge_leased(Bytes::from_owner(Findable(frames)), copies.clone()))
            }
        };
        self.records.insert(record, SharedRead { charge: charge.downgrade(), large, copies });
        charge
    }

    /// Forgets what has left memory. The records of a file that is being compacted stay, as they
    /// tell the next log where an earlier one has put the frames.
    pub(super) fn prune(&mut self, segments: &Segments) {
        self.records.retain(|record, read| {
            read.charge.upgrade().is_some()
                || read.large.strong_count() > 0
                || segments.is_compacting(record.file)
        });
        self.pruned_count = self.records.len();
    }
}

#[cfg(test)]
mod tests {
    use crate::base::memory::Use;
    use crate::store::FileKind;
    use crate::store::testing::*;

    #[test]
    fn large_message_that_logs_read_back_has_one_lease_until_its_last_holder_lets_go() {
        let (mut test, logs) = (TestStore::new(), logs(3));
        (test.store.budget.large_bytes, test.store.budget.extent_bytes) = (1000, 500);
        test.broadcast(&logs, 1);
        test.checkpoint();
        test.flush();
        let lent_bytes = |it: &TestStore| it.store.account.pool().lent_bytes(Use::LargeMessages);
        let mut deliveries = Vec::new();
        for key in logs {
            assert!(test.store.chunk(key, 0).is_none());
            test.flush();
            deliveries.push(test.store.chunk(key, 0).unwrap().take(0..1, usize::MAX));
            assert!(test.store.held_bytes() < 1000);
            test.store.settle(key, 0..1, 1000);
            assert_eq!(lent_bytes(&test) / 1000, 1);
        }
        assert!(deliveries.iter().all(|it| it.is_leased()));
        drop(deliveries);
        assert_eq!(lent_bytes(&test), 0);
    }

    #[test]
    fn batch_of_many_logs_is_held_once_through_a_restart_a_checkpoint_and_reads() {
        let (mut test, once) = (TestStore::new(), batch(10).frames().len());
        test.broadcast(&logs(20), 10);
        test.flush();
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.store.held_bytes() / once, 1);
        test.flush();
        assert_eq!(
            test.folder.of_kind(FileKind::Segment).len(),
            2,
            "the batch, and the references"
        );
        assert_eq!(test.segment_bytes() / once, 1);
        let mut test = TestStore::recover(test.folder).unwrap();
        test.assert_readable();
        assert_eq!(test.store.held_bytes() / once, 1);
    }
}
