//! Keeping the files that a backup has yet to copy.
//!
//! A pinned file is neither removed nor used again. Only files that were there at the backup's cut
//! are pinned, so a backup never keeps more than its own size, and it lets go of each file that it
//! has copied. Clients come first: if the disk needs the room, the backup loses its pins.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Store;
use super::disk::FileName;
use super::removals::Removal;

/// A file that a start needs, if the power fails at the moment at which it is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinnedFile {
    pub name: FileName,
    pub length: PinnedLength,
}

/// How much of a pinned file belongs into the backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinnedLength {
    /// The journal that is being written, as far as it is known to be synced.
    Synced(u64),
    /// All that it has when it is copied. What is added meanwhile does no harm, as no record in
    /// the backup refers to it. A segment or a waiver whose first write has yet to come is not there at all.
    Whole,
}

#[derive(Default)]
pub(super) struct Pins {
    files: BTreeSet<FileName>,
    /// Those of `files` that the store no longer needs.
    postponed_removals: BTreeMap<FileName, Removal>,
}

impl Pins {
    pub(super) fn contains(&self, file: FileName) -> bool {
        self.files.contains(&file)
    }

    pub(super) fn insert(&mut self, file: FileName) {
        self.files.insert(file);
    }

    /// Returns whether the file was pinned. Its removal, if that was postponed, goes to `removals`.
    pub(super) fn remove(&mut self, file: FileName, removals: &mut VecDeque<Removal>) -> bool {
        removals.extend(self.postponed_removals.remove(&file));
        self.files.remove(&file)
    }

    pub(super) fn release(self, removals: &mut VecDeque<Removal>) {
        removals.extend(self.postponed_removals.into_values());
    }

    /// Takes the pinned files out of `removals`. Returns whether any file stays only for its pin.
    #[inline]
    pub(super) fn postpone(&mut self, removals: &mut VecDeque<Removal>) -> bool {
        if self.files.is_empty() {
            return false;
        }
        for (sync_point, lease) in std::mem::take(removals) {
            match self.files.contains(&lease) {
                true => _ = self.postponed_removals.insert(*lease, (sync_point, lease)),
                false => removals.push_back((sync_point, lease)),
            }
        }
        !self.postponed_removals.is_empty()
    }
}

impl Store {
    /// Pins the files that hold all that is synced, in place of any earlier ones.
    pub fn pin_files(&mut self) -> Vec<PinnedFile> {
        self.unpin_all();
        let (journal, synced_bytes) = self.journal.synced_end();
        let others = self.removals.files().chain(self.checkpoint.retiring()).chain([journal]);
        let mut files: BTreeSet<_> = self.segments.names().chain(others).collect();
        for log in self.logs.values().filter(|log| !log.durable) {
            log.index.after(0).for_each(|extent| _ = files.remove(&extent.file));
        }
        let length = |name| match name == journal {
            true => PinnedLength::Synced(synced_bytes),
            false => PinnedLength::Whole,
        };
        files.iter().for_each(|&file| self.removals.pin(file));
        files.into_iter().map(|name| PinnedFile { name, length: length(name) }).collect()
    }

    /// Returns whether the file has been pinned all the time. If not, a copy of it is worthless.
    pub fn unpin(&mut self, file: FileName) -> bool {
        self.removals.unpin(file)
    }

    pub fn unpin_all(&mut self) {
        self.removals.unpin_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;
    use crate::store::FileKind;
    use crate::store::testing::*;

    fn copy(test: &TestStore, files: &[PinnedFile]) -> MemoryFolder {
        let copy = |&PinnedFile { name, length }| match length {
            PinnedLength::Synced(0) => Some((name, Vec::new())),
            PinnedLength::Synced(bytes) => {
                Some((name, test.folder.0[&name][..bytes as usize].into()))
            }
            PinnedLength::Whole => Some((name, test.folder.0.get(&name)?.clone())),
        };
        MemoryFolder(files.iter().filter_map(copy).collect())
    }

    /// 100 messages are pinned in segments, and then settled.
    fn drained_while_pinned() -> (TestStore, Vec<PinnedFile>) {
        let mut test = TestStore::new();
        test.append(100);
        test.checkpoint();
        test.flush();
        let files = test.store.pin_files();
        test.settle(0..100);
        test.checkpoint();
        test.idle();
        (test, files)
    }

    #[test]
    fn pinned_files_keep_what_was_synced_and_each_goes_once_it_is_unpinned() {
        let (mut test, files) = drained_while_pinned();
        let mut restored = TestStore::recover(copy(&test, &files)).unwrap();
        assert_eq!(restored.live().len(), 100);
        restored.assert_readable();
        for file in files.iter().filter(|it| it.name.kind == FileKind::Segment) {
            assert!(test.folder.0.contains_key(&file.name) && test.store.unpin(file.name));
            test.flush();
            assert!(!test.folder.0.contains_key(&file.name));
        }
    }

    #[test]
    fn files_that_are_pinned_at_any_step_of_a_checkpoint_hold_every_synced_message() {
        let mut test = TestStore::new();
        test.append(100);
        test.flush();
        let mut test = TestStore::recover(test.folder).unwrap();
        for round in 0..40 {
            match round {
                10 => test.store.retire_inherited(),
                20 => test.checkpoint(),
                _ => {}
            }
            for job in test.poll() {
                let files = test.store.pin_files();
                let mut restored = TestStore::recover(copy(&test, &files)).unwrap();
                assert_eq!(restored.live().len(), 100);
                restored.assert_readable();
                test.store.unpin_all();
                test.complete(job);
            }
        }
    }

    #[test]
    fn pins_are_lost_before_publishers_would_be_blocked() {
        let (mut test, files) = drained_while_pinned();
        test.store.set_free_disk(3 * MIB as u64 / 2);
        assert!(!test.store.is_disk_full());
        test.flush();
        assert_eq!(test.folder.of_kind(FileKind::Segment), []);
        assert!(files.iter().all(|file| !test.store.unpin(file.name)));
    }

    #[test]
    fn pins_that_keep_nothing_needless_hold_on_a_full_disk() {
        let mut test = TestStore::new();
        test.append(100);
        test.flush();
        test.store.set_free_disk(0);
        let files = test.store.pin_files();
        test.flush();
        assert!(files.iter().all(|file| test.store.unpin(file.name)));
    }

    #[test]
    fn what_transient_logs_have_spilled_is_left_out() {
        let mut test = TestStore::new();
        test.store.open(LOG, false);
        test.append(100);
        test.flush();
        assert!(test.segment_bytes() > 0);
        assert!(test.store.pin_files().iter().all(|it| it.name.kind == FileKind::Journal));
    }
}
