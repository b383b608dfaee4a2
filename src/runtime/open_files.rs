//! Which files a shard keeps open.
//!
//! The kernel may forget a write-back error once no descriptor holds the file, and a sync through
//! a new one would then succeed. So a file stays open from a durable write until its sync.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::store::{FileKind, FileName};

/// How many files a shard keeps open.
const OPEN_MAX: usize = 32;
/// How many of those may be segments that await a sync. The other places are for the journal and
/// for reads, which thus never wait for a segment's sync.
const UNSYNCED_SEGMENTS_MAX: usize = 24;

struct OpenFile<F> {
    name: FileName,
    file: Rc<F>,
    is_unsynced: bool,
}

pub(super) struct OpenFiles<F> {
    /// The one used last is at the back.
    entries: VecDeque<OpenFile<F>>,
}

impl<F> Default for OpenFiles<F> {
    fn default() -> Self {
        Self { entries: VecDeque::new() }
    }
}

impl<F> OpenFiles<F> {
    fn take(&mut self, name: FileName) -> Option<OpenFile<F>> {
        self.entries.remove(self.entries.iter().rposition(|it| it.name == name)?)
    }

    pub(super) fn get(&mut self, name: FileName) -> Option<Rc<F>> {
        let entry = self.take(name)?;
        let file = entry.file.clone();
        self.entries.push_back(entry);
        Some(file)
    }

    /// If another track has opened the file meanwhile, its descriptor stays, as that may have
    /// been written through.
    pub(super) fn insert(&mut self, name: FileName, file: F) -> Rc<F> {
        if let Some(earlier) = self.get(name) {
            return earlier;
        }
        if self.entries.len() >= OPEN_MAX
            && let Some(oldest) = self.entries.iter().position(|it| !it.is_unsynced)
        {
            self.entries.remove(oldest);
        }
        let file = Rc::new(file);
        self.entries.push_back(OpenFile { name, file: file.clone(), is_unsynced: false });
        file
    }

    /// For a file that is being removed, whose writes no longer matter.
    pub(super) fn remove(&mut self, name: FileName) -> Option<Rc<F>> {
        self.take(name).map(|entry| entry.file)
    }

    /// The segments that must be synced before `name` is written: all or none.
    pub(super) fn to_sync_before(&self, name: FileName) -> Vec<FileName> {
        let unsynced = self.entries.iter().filter(|it| it.is_unsynced).map(|it| it.name);
        let others = unsynced.filter(|it| it.kind == FileKind::Segment && *it != name);
        match name.kind == FileKind::Segment && others.clone().count() >= UNSYNCED_SEGMENTS_MAX {
            true => others.collect(),
            false => Vec::new(),
        }
    }

    pub(super) fn note_write(&mut self, name: FileName) {
        let entry = self.entries.iter_mut().rfind(|it| it.name == name);
        entry.expect("a file is open when it is written").is_unsynced = true;
    }

    /// One track both writes and syncs a file, so no write can have come during the sync.
    pub(super) fn note_sync(&mut self, name: FileName) {
        if let Some(entry) = self.entries.iter_mut().rfind(|it| it.name == name) {
            entry.is_unsynced = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;

    fn segment(number: usize) -> FileName {
        FileName { kind: FileKind::Segment, epoch: 1, shard: ShardId(0), number: number as u64 }
    }

    #[test]
    fn written_file_stays_open_until_it_is_synced() {
        let mut files = OpenFiles::default();
        let written = Rc::downgrade(&files.insert(segment(0), ()));
        files.note_write(segment(0));
        (1..100).for_each(|number| _ = files.insert(segment(number), ()));
        assert_eq!((written.strong_count(), files.entries.len()), (1, OPEN_MAX));
        files.note_sync(segment(0));
        files.insert(segment(100), ());
        assert_eq!(written.strong_count(), 0);
    }

    #[test]
    fn second_opening_does_not_replace_the_first() {
        let mut files = OpenFiles::default();
        files.insert(segment(0), "first");
        assert_eq!(*files.insert(segment(0), "second"), "first");
    }

    #[test]
    fn only_a_write_to_one_segment_too_many_waits_for_syncs() {
        let mut files = OpenFiles::default();
        for name in (0..UNSYNCED_SEGMENTS_MAX).map(segment) {
            assert_eq!(files.to_sync_before(name), []);
            files.insert(name, ());
            files.note_write(name);
        }
        assert_eq!(files.to_sync_before(segment(0)), []);
        assert_eq!(files.to_sync_before(FileName::first_journal(1, ShardId(0))), []);
        assert_eq!(files.to_sync_before(segment(99)).len(), UNSYNCED_SEGMENTS_MAX);
    }
}
