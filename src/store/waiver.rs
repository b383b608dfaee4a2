//! Draining a disk on which not even the journal can be written.
//!
//! A delivery waits for its mark to be synced, and the removal of a segment for the settlements that
//! emptied it. Neither may wait for room. So the shard makes a *waiver*, an empty file, and goes
//! ahead. Recovery, if it finds one, takes the messages of a missing segment as settled. The waiver goes
//! once the journal has caught up.
//!
//! A waiver has a *reach*: how far any log may deliver beyond its stored mark, and so how many more
//! messages recovery flags as `redelivered`. When a log has used that up, a further file doubles it.

use super::disk::{DiskOp, FileKind, FileName, Job, JobKind};
use super::journal::{Journal, SyncPoint};
use crate::base::limits::DELIVERY_LOOKAHEAD_MIN;

/// The reach of a waiver of so many files.
pub(super) fn reach(files: usize) -> u64 {
    let Some(doublings) = files.checked_sub(1) else { return 0 };
    DELIVERY_LOOKAHEAD_MIN.saturating_mul(1 << doublings.min(63))
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Absent,
    /// Its last file is being made.
    Making,
    /// The disk has refused that. The next tick tries again.
    Refused,
    Present,
    /// It is no longer relied on, and goes once all that was done under it has been synced.
    Ending(SyncPoint),
}

pub(super) struct Waiver {
    /// Those that may be on the disk. The first `made` are.
    files: Vec<FileName>,
    made: usize,
    /// No name is used twice, as a removal may have to wait for a backup.
    next_file: FileName,
    state: State,
    /// How often waiting deliveries have been let go.
    grants: u64,
}

impl Waiver {
    pub(super) fn new(journal: FileName) -> Self {
        let next_file = FileName { kind: FileKind::Waiver, ..journal };
        Self { files: Vec::new(), made: 0, next_file, state: State::Absent, grants: 0 }
    }

    /// Whether the shard may go ahead of its journal.
    #[inline]
    pub(super) fn is_in_force(&self) -> bool {
        self.made > 0 && !matches!(self.state, State::Ending(_))
    }

    pub(super) fn reach(&self) -> u64 {
        reach(self.made)
    }

    pub(super) fn grants(&self) -> u64 {
        self.grants
    }

    pub(super) fn files(&self) -> &[FileName] {
        &self.files
    }

    /// For a journal that is failing while something waits for it. Returns the job that makes a file.
    pub(super) fn ask(&mut self, has_waiting_deliveries: bool) -> Option<Job> {
        match self.state {
            State::Making | State::Refused => return None,
            State::Present if !has_waiting_deliveries => return None,
            State::Absent | State::Present => {
                self.files.push(self.next_file);
                self.next_file = self.next_file.next();
            }
            State::Ending(_) => {}
        }
        self.state = State::Making;
        let make = DiskOp::Write { file: *self.files.last()?, offset: 0, parts: Vec::new() };
        Some(Job::new(JobKind::Waive, vec![make, DiskOp::SyncFolder]))
    }

    /// Takes the outcome of that job.
    pub(super) fn made(&mut self, succeeded: bool) {
        assert!(self.state == State::Making, "it was being made");
        self.state = if succeeded { State::Present } else { State::Refused };
        if succeeded {
            (self.made, self.grants) = (self.files.len(), self.grants + 1);
        }
    }

    /// The file may be there all the same, from an earlier try.
    pub(super) fn retry(&mut self, journal: &Journal) {
        if self.state == State::Refused {
            self.state = State::Ending(journal.sync_point());
        }
    }

    /// For a journal that works. Returns the files once they are needless.
    #[inline]
    pub(super) fn end(&mut self, journal: &mut Journal) -> Vec<FileName> {
        if self.state == State::Present {
            self.state = State::Ending(journal.request_sync());
        }
        if !matches!(self.state, State::Ending(sync_point) if journal.is_synced(sync_point)) {
            return Vec::new();
        }
        (self.state, self.made) = (State::Absent, 0);
        std::mem::take(&mut self.files)
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::ops::Range;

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

    fn deliver_without_journal(test: &mut TestStore, seqs: Range<u64>) {
        for seq in seqs {
            if let Err(wait) = test.store.permit_delivery(LOG, seq..seq + 1) {
                assert!(!test.store.is_delivery_permitted(wait));
                flush_without_journal(test);
                assert!(test.store.is_delivery_permitted(wait));
                assert_eq!(test.store.permit_delivery(LOG, seq..seq + 1), Ok(seq + 1));
            }
        }
    }

    #[test]
    fn crashes_under_a_waiver_flag_at_most_twice_what_was_delivered() {
        let mut test = TestStore::new();
        test.append(2000);
        test.settle(0..1000);
        test.checkpoint();
        test.idle();
        let mut test = TestStore::recover(test.folder).unwrap();
        for (delivered_end, flagged_end) in [(1200, 1256), (1300, 1512)] {
            let first = test.live()[0];
            while test.store.permit_delivery(LOG, first..first + 1).is_err() {
                flush_without_journal(&mut test);
            }
            deliver_without_journal(&mut test, first..delivered_end);
            test.settle(first..first + 150);
            flush_without_journal(&mut test);
            test = TestStore::recover(test.folder).unwrap();
            let flagged = test.store.log(LOG).attempts().iter().flat_map(|it| it.0);
            assert!(test.live()[0] > first, "segments have gone");
            assert!(flagged.eq(test.live()[0]..flagged_end));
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
            deliver_without_journal(&mut test, 0..700);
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
            let lookahead = if has_recovered { DELIVERY_LOOKAHEAD_MIN } else { 700 };
            let delivered = 700 - live[0];
            assert!((delivered..=delivered + lookahead).contains(&flagged), "{flagged}");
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
