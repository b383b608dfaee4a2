//! A retired journal file that is kept to be written again.
//!
//! A sync after an append must also store the file's new length and blocks. A write over old blocks
//! needs none of that, and is two to six times as fast. So a busy shard uses two files in turn. The
//! spare gets its next name well before it is needed, and recovery tells by its first record that it
//! has not been begun.

use super::disk::{DiskOp, FileName, Job, JobKind};

#[derive(Default)]
pub(super) enum SpareJournal {
    #[default]
    None,
    Renaming {
        from: FileName,
        to: FileName,
        bytes: usize,
    },
    Ready {
        bytes: usize,
    },
}

impl SpareJournal {
    /// Begins to make a spare of the retired file `from`. The journal's next file is `to`.
    pub(super) fn prepare(&mut self, from: FileName, to: FileName, bytes: usize) -> Job {
        assert!(matches!(self, Self::None), "a journal has one spare");
        *self = Self::Renaming { from, to, bytes };
        Job::new(JobKind::Recycle, vec![DiskOp::Rename { from, to }, DiskOp::SyncFolder])
    }

    /// Takes the outcome of that job. Returns the file to remove if it has failed.
    pub(super) fn prepared(&mut self, succeeded: bool) -> Option<FileName> {
        let Self::Renaming { from, to, bytes } = std::mem::take(self) else {
            unreachable!("it is being renamed");
        };
        if succeeded {
            *self = Self::Ready { bytes };
        } else {
            tracing::warn!("cannot rename {from} to {to}");
        }
        (!succeeded).then_some(from)
    }

    /// If so, the journal must not go on to its next file, which the spare is about to replace.
    pub(super) fn is_renaming(&self) -> bool {
        matches!(self, Self::Renaming { .. })
    }

    pub(super) fn bytes(&self) -> usize {
        match *self {
            Self::None => 0,
            Self::Renaming { bytes, .. } | Self::Ready { bytes } => bytes,
        }
    }

    /// Returns its size, if there is a spare.
    pub(super) fn take(&mut self) -> Option<usize> {
        match std::mem::take(self) {
            Self::None => None,
            Self::Ready { bytes } => Some(bytes),
            Self::Renaming { .. } => unreachable!("the journal waits for its spare"),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::store::FileKind;
    use crate::store::testing::*;

    /// Passes messages through until the journal has gone on to the file with this number.
    fn churn(test: &mut TestStore, number: u64) {
        while test.store.journal.file().number < number {
            let seq = test.store.log(LOG).next_seq();
            test.append(10);
            test.settle(seq..seq + 10);
            test.flush();
        }
    }

    #[test]
    fn busy_journal_is_written_over_an_old_one_whose_records_do_not_come_back() {
        let mut test = TestStore::new();
        churn(&mut test, 2);
        let [current, spare] = [2, 3].map(|number| file(FileKind::Journal, number));
        assert_eq!(test.folder.of_kind(FileKind::Journal), [current, spare]);
        assert!(test.folder.0[&current].len() > 10 * test.store.journal.file_bytes());
        test.append(1);
        test.flush();
        let live = test.live();
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!((test.live(), test.folder.0.contains_key(&spare)), (live, false));
        test.assert_readable();
    }

    #[test]
    fn quiet_journal_gives_back_the_room_of_both_files() {
        let mut test = TestStore::new();
        churn(&mut test, 2);
        test.idle();
        assert!(test.folder.0.values().map(Vec::len).sum::<usize>() < 1000);
    }
}
