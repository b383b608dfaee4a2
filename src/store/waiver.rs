//! Draining a disk on which not even the journal can be written.
//!
//! A delivery waits for its mark to be synced, and the removal of a segment for the settlements that
//! emptied it. Neither may wait for room. So the shard makes a *waiver*, an empty file, and goes
//! ahead. Recovery, if it finds one, flags every message as `redelivered`, and takes the messages of
//! a missing segment as settled. The waiver goes once the journal has caught up.

use super::disk::{DiskOp, FileKind, FileName, Job, JobKind};
use super::journal::{Journal, SyncPoint};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Absent,
    Making,
    /// The disk has refused it. The next tick tries again.
    Refused,
    Present,
    /// It is no longer relied on, and goes once all that was done under it has been synced.
    Ending(SyncPoint),
}

pub(super) struct Waiver {
    /// Each has a name of its own, as the removal of the last may have to wait for a backup.
    file: FileName,
    state: State,
}

impl Waiver {
    pub(super) fn new(journal: FileName) -> Self {
        Self { file: FileName { kind: FileKind::Waiver, ..journal }, state: State::Absent }
    }

    /// Whether the shard may go ahead of its journal.
    pub(super) fn is_in_force(&self) -> bool {
        self.state == State::Present
    }

    /// Its file, if that may be on the disk.
    pub(super) fn file(&self) -> Option<FileName> {
        (self.state != State::Absent).then_some(self.file)
    }

    /// For a journal that is failing while something waits for it. Returns the job that makes the file.
    pub(super) fn ask(&mut self) -> Option<Job> {
        if !matches!(self.state, State::Absent | State::Ending(_)) {
            return None;
        }
        self.state = State::Making;
        let make = DiskOp::Write { file: self.file, offset: 0, parts: Vec::new() };
        Some(Job::new(JobKind::Waive, vec![make, DiskOp::SyncFolder]))
    }

    /// Takes the outcome of that job.
    pub(super) fn made(&mut self, succeeded: bool) {
        assert!(self.state == State::Making, "it was being made");
        self.state = if succeeded { State::Present } else { State::Refused };
    }

    /// The file may be there all the same, from an earlier try.
    pub(super) fn retry(&mut self, journal: &Journal) {
        if self.state == State::Refused {
            self.state = State::Ending(journal.sync_point());
        }
    }

    /// For a journal that works. Returns the file once it is needless.
    pub(super) fn end(&mut self, journal: &mut Journal) -> Option<FileName> {
        if self.state == State::Present {
            self.state = State::Ending(journal.request_sync());
        }
        let State::Ending(sync_point) = self.state else { return None };
        let next = Self { file: self.file.next(), state: State::Absent };
        journal.is_synced(sync_point).then(|| std::mem::replace(self, next).file)
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use crate::base::limits::DELIVERY_LOOKAHEAD_MIN;
    use crate::store::testing::*;
    use crate::store::{FileKind, Track};

    /// Does the disk's jobs, but fails the journal's.
    fn flush_without_journal(test: &mut TestStore) {
        for _ in 0..4 {
            for job in test.poll() {
                match job.track() {
                    Track::Journal => {
                        test.store.complete(job.token, Err(ErrorKind::StorageFull.into()))
                    }
                    _ => test.complete(job),
                }
            }
        }
    }

    #[test]
    fn journal_that_cannot_be_written_stops_neither_deliveries_nor_the_removal_of_segments() {
        for has_recovered in [false, true] {
            let mut test = TestStore::new();
            test.append(1000);
            test.checkpoint();
            test.idle();
            let segment_bytes = test.segment_bytes();
            test.store.permit_delivery(LOG, 0..1).unwrap_err();
            flush_without_journal(&mut test);
            assert_eq!(test.store.permit_delivery(LOG, 0..700), Ok(700));
            test.settle(0..600);
            flush_without_journal(&mut test);
            assert!(test.segment_bytes() < segment_bytes / 2);
            if has_recovered {
                test.idle();
                assert_eq!(test.folder.of_kind(FileKind::Waiver), []);
            }
            let mut test = TestStore::recover(test.folder).unwrap();
            let (live, flagged) = (test.live(), test.store.log(LOG).attempts().count());
            assert!(live.ends_with(&Vec::from_iter(600..1000)) && live.len() < 500);
            let expected =
                if has_recovered { 100 + DELIVERY_LOOKAHEAD_MIN } else { live.len() as u64 };
            assert_eq!(flagged, expected);
            test.assert_readable();
        }
    }

    #[test]
    fn segment_of_messages_that_have_moved_to_another_log_waits_for_the_journal() {
        let mut test = TestStore::new();
        test.append(1000);
        test.checkpoint();
        test.idle();
        test.store.permit_delivery(LOG, 0..1).unwrap_err();
        test.store.keep_until_synced(LOG, 0..1000);
        test.settle(0..1000);
        flush_without_journal(&mut test);
        assert_eq!(TestStore::recover(test.folder).unwrap().live().len(), 1000);
    }
}
