//! Keeping other processes out of the data folder.
//!
//! There are two locks. The one on the folder itself is the only one that 0.1.0 takes, and needs
//! no file to be made. But over NFS it holds on one host only, so the `lock` file is locked too.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::disk_space::DiskSpace;
use super::files::private_file;

/// Both locks are held until this is dropped.
pub(super) struct FolderLock {
    folder: File,
    file: Option<File>,
}

fn explain(outcome: Result<(), TryLockError>) -> Result<()> {
    if let Err(TryLockError::WouldBlock) = outcome {
        bail!("another leveret is using it; stop that one, or give this one its own --data-dir")
    }
    outcome.context("cannot lock it")
}

impl FolderLock {
    /// This file is never removed, as two processes could then each lock a file of that name.
    pub(super) const FILE: &str = "lock";

    pub(super) fn on_this_host(root: &Path) -> Result<Self> {
        let folder = File::open(root)?;
        explain(folder.try_lock())?;
        Ok(Self { folder, file: None })
    }

    /// Makes the `lock` file if need be, even on a full disk, and locks it.
    pub(super) fn exclude_other_hosts(&mut self, root: &Path) -> Result<()> {
        let file = DiskSpace::of(root)?.with_reserve(|| private_file().open(root.join(Self::FILE)));
        explain(self.file.insert(file.context("its `lock` file")?).try_lock())
    }

    /// Writes nothing. On a file that is open only for reading, NFS grants only a shared lock.
    pub(super) fn exclude_writers_on_other_hosts(&mut self, root: &Path) -> Result<()> {
        match File::open(root.join(Self::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => explain(self.file.insert(file.context("its `lock` file")?).try_lock_shared()),
        }
    }

    pub(super) fn folder(&self) -> &File {
        &self.folder
    }
}
