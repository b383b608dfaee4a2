//! A thread that syncs one copy of the catalog while the other is written, so that a commit waits
//! for the disk once and not twice.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::runtime::files::exit_if_sync_failed;

/// The thread ends when this is dropped.
pub(super) struct Syncer {
    files: Sender<Arc<File>>,
    outcomes: Receiver<io::Result<()>>,
}

impl Syncer {
    pub(super) fn start() -> io::Result<Self> {
        let ((files, requests), (replies, outcomes)) = (bounded::<Arc<File>>(1), bounded(1));
        let serve = move || requests.iter().try_for_each(|file| replies.send(file.sync_data()));
        std::thread::Builder::new().name("catalog-sync".into()).spawn(serve)?;
        Ok(Self { files, outcomes })
    }

    /// Returns once `work` is done and `file` is synced.
    pub(super) fn sync_during<T>(&self, file: &Arc<File>, work: impl FnOnce() -> T) -> T {
        self.files.send(file.clone()).expect("the thread runs as long as its sender lives");
        let value = work();
        exit_if_sync_failed(self.outcomes.recv().expect("each file gets a reply"), "the catalog");
        value
    }
}
