//! The data folder: its lock, its format version, its reserve of room, and the files in it.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use super::catalog_thread::Database;
use crate::store::{FileName, Folder};

/// Raised by any change that an older release could misread.
const FORMAT_VERSION: u32 = 1;
const FORMAT_FILE: &str = "format";
const CATALOG_FILE: &str = "catalog.redb";
const RESERVE_FILE: &str = "reserve";

pub struct DataFolder {
    root: PathBuf,
    messages: PathBuf,
    /// Holds the lock.
    root_handle: File,
    messages_handle: File,
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options
}

impl DataFolder {
    /// Makes the folder if need be, and locks it. One of a newer format is refused untouched.
    pub fn open(root: &Path) -> Result<Self> {
        Self::try_open(root)
            .with_context(|| format!("cannot use the data folder {}", root.display()))
    }

    fn try_open(root: &Path) -> Result<Self> {
        let make = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        make(root)?;
        let root_handle = File::open(root)?;
        match root_handle.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another leveret is using it; stop that one, or give this one its own --data-dir"
            ),
            locked => locked?,
        }
        match fs::read_to_string(root.join(FORMAT_FILE)) {
            Ok(text) => {
                let version: u32 =
                    text.trim().parse().context("its `format` file holds no number")?;
                ensure!(
                    version == FORMAT_VERSION,
                    "it has format {version}, and this leveret reads only {FORMAT_VERSION}; use a newer one"
                );
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let draft = root.join("format.new");
                let mut file = private_file().open(&draft)?;
                writeln!(file, "{FORMAT_VERSION}")?;
                file.sync_all()?;
                fs::rename(draft, root.join(FORMAT_FILE))?;
                // A folder that holds other things, or is not the user's, keeps its mode. What
                // is put in it is private either way.
                if fs::read_dir(root)?.count() == 1 {
                    _ = root_handle
                        .set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
                }
                if let Some(parent) =
                    root.canonicalize()?.parent().and_then(|it| File::open(it).ok())
                {
                    parent.sync_all()?;
                }
            }
            Err(error) => return Err(error.into()),
        }
        let messages = root.join("messages");
        make(&messages)?;
        Ok(Self {
            root: root.into(),
            messages_handle: File::open(&messages)?,
            messages,
            root_handle,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Opens the catalog. A new one is made only where there are no messages that it would disown.
    pub fn catalog(self: &std::sync::Arc<Self>) -> Result<Database> {
        let path = self.root.join(CATALOG_FILE);
        if !fs::metadata(&path).is_ok_and(|found| found.len() > 0) {
            ensure!(
                (&**self).list()?.is_empty(),
                "{} is missing, and without it the messages beside it belong to no queue; restore it from a backup, or move the folder away to start afresh",
                path.display()
            );
            private_file().open(&path)?;
            self.root_handle.sync_all()?;
        }
        Ok(Database::new(path, self.clone()))
    }

    pub(super) fn path_of(&self, file: FileName) -> PathBuf {
        self.messages.join(file.to_string())
    }

    pub(super) fn sync_messages(&self) -> io::Result<()> {
        self.messages_handle.sync_all()
    }

    pub(super) fn capacity_bytes(&self) -> io::Result<u64> {
        let stats = fstatvfs(&self.root_handle)?;
        Ok(if stats.f_blocks == 0 { u64::MAX } else { stats.f_blocks * stats.f_frsize })
    }

    /// A file system that does not say is taken to have room. A write that fails says otherwise.
    pub(super) fn free_bytes(&self) -> u64 {
        let stats = fstatvfs(&self.root_handle).ok().filter(|stats| stats.f_blocks > 0);
        stats.map_or(u64::MAX, |stats| stats.f_bavail * stats.f_frsize)
    }

    /// Sets room aside, if there is some to spare. It is less than spills need to go on, so only
    /// the journals and the catalog ever use it.
    pub(super) fn keep_reserve(&self, floor_bytes: u64) {
        let path = self.root.join(RESERVE_FILE);
        if !path.exists() && self.free_bytes() > 2 * floor_bytes {
            let file = private_file().open(&path);
            if let Err(error) = file
                .and_then(|file| Ok(fallocate(file, FallocateFlags::empty(), 0, floor_bytes / 6)?))
            {
                tracing::warn!("cannot set room aside in {path:?}: {error}");
            }
        }
    }

    /// Gives up the reserve if `error` says that the disk is full. Returns whether that is worth
    /// another try.
    pub(super) fn spend_reserve_on(&self, error: &io::Error) -> bool {
        matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
            && fs::remove_file(self.root.join(RESERVE_FILE)).is_ok()
    }
}

impl Folder for &DataFolder {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.messages)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(FileName::parse) {
                files.push((name, entry.metadata()?.len()));
            }
        }
        Ok(files)
    }

    fn read(&mut self, file: FileName) -> io::Result<Bytes> {
        fs::read(self.path_of(file)).map(Bytes::from)
    }

    fn set_length(&mut self, file: FileName, bytes: u64) -> io::Result<()> {
        let open = || private_file().open(self.path_of(file));
        let file = open()
            .or_else(|error| if self.spend_reserve_on(&error) { open() } else { Err(error) })?;
        if file.metadata()?.len() != bytes {
            file.set_len(bytes)?;
        }
        file.sync_data()
    }

    fn remove(&mut self, file: FileName) -> io::Result<()> {
        fs::remove_file(self.path_of(file))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_messages()
    }
}
