//! Making private files and folders, gathering what is written, and the rule for a failed sync.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use bytes::Bytes;

/// A file has this name until it is complete. The next write replaces one that a crash has left.
const TEMPORARY_FILE: &str = "draft";

/// Where repairs put what they take out.
pub(super) const DAMAGED_FOLDER: &str = "damaged";

/// Opens a file for reading and writing, and creates it if need be.
pub(super) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options
}

pub(super) fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Writes a file that is there whole or not at all, even after a loss of power.
pub(super) fn write_atomically(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let temporary = folder.join(TEMPORARY_FILE);
    let mut file = private_file().truncate(true).open(&temporary)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(temporary, folder.join(name))?;
    File::open(folder)?.sync_all()
}

/// Ends the process if a sync has failed. The kernel may then have dropped the data and still let
/// the next sync succeed, so only recovery from what is really on disk is safe.
pub(super) fn exit_if_sync_failed(synced: io::Result<()>, what: impl std::fmt::Display) {
    if let Err(error) = synced {
        tracing::error!(
            "cannot sync {what}: {error}; stopping, so that nothing unstored is confirmed"
        );
        super::log::flush();
        std::process::exit(1);
    }
}

/// The parts of a write, as one row of bytes that is taken in pieces.
pub(super) struct Gather<'a> {
    first: &'a [u8],
    others: std::slice::Iter<'a, Bytes>,
    len: usize,
}

impl<'a> Gather<'a> {
    pub(super) fn new(first: &'a [u8], others: &'a [Bytes]) -> Self {
        let len = first.len() + others.iter().map(Bytes::len).sum::<usize>();
        Self { first, others: others.iter(), len }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Gives `copy` the next `count` bytes, each part after its offset among them.
    pub(super) fn take(&mut self, count: usize, mut copy: impl FnMut(usize, &[u8])) {
        self.len -= count;
        let mut at = 0;
        while at < count {
            if self.first.is_empty() {
                self.first = self.others.next().expect("there are that many bytes");
            }
            let part;
            (part, self.first) = self.first.split_at(self.first.len().min(count - at));
            copy(at, part);
            at += part.len();
        }
    }
}
