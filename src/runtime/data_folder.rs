//! The data folder: its lock, its format version, its reserve of room, and the files in it.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, fstatvfs};
use rustix::io::Errno;

use super::catalog_thread::{Database, DatabaseCopy};
use crate::store::{FileName, Folder, Repairable};

/// Raised by any change that an older release could misread.
const FORMAT_VERSION: u32 = 1;
const FORMAT_FILE: &str = "format";
const LOCK_FILE: &str = "lock";
const CATALOG_FILE: &str = "catalog.redb";
const MESSAGES_FOLDER: &str = "messages";
const RESERVE_FILE: &str = "reserve";
/// Whatever filled the disk takes all that is given up and not used, so the reserve goes in pieces.
const RESERVE_PIECE_BYTES: u64 = 256 << 10;

pub struct DataFolder {
    root: PathBuf,
    messages: PathBuf,
    /// Locked as well, since 0.1.0 locks nothing else.
    root_handle: File,
    /// Over NFS, other hosts see a lock only on a regular file. A reader may find none to lock.
    _lock: Option<File>,
    messages_handle: File,
    /// Held while the reserve changes its size.
    reserve: Mutex<()>,
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options
}

fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Writes a file that is there whole or not at all, even after a loss of power.
fn write_whole(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let draft = folder.join("draft");
    let mut file = private_file().truncate(true).open(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(draft, folder.join(name))?;
    File::open(folder)?.sync_all()
}

fn locked(file: File, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<File> {
    match try_lock(&file) {
        Err(TryLockError::WouldBlock) => {
            bail!("another leveret is using it; stop that one, or give this one its own --data-dir")
        }
        outcome => outcome.context("cannot lock it")?,
    }
    Ok(file)
}

fn lock_folder(root: &Path) -> Result<File> {
    locked(File::open(root)?, File::try_lock)
}

/// The file is never removed: two processes could then each lock one of that name.
fn lock_for_writing(root: &Path) -> Result<File> {
    check_owner(root)?;
    locked(private_file().open(root.join(LOCK_FILE)).context("its `lock` file")?, File::try_lock)
}

/// NFS grants only a shared lock on a file that is open for reading.
fn lock_for_reading(root: &Path) -> Result<Option<File>> {
    match File::open(root.join(LOCK_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => locked(file.context("its `lock` file")?, File::try_lock_shared).map(Some),
    }
}

/// Whether the folder has been set up. Fails if its format is not this release's.
fn has_format(root: &Path) -> Result<bool> {
    let text = match fs::read_to_string(root.join(FORMAT_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        text => text?,
    };
    let version: u32 = text.trim().parse().context("its `format` file holds no number")?;
    ensure!(
        version == FORMAT_VERSION,
        "it has format {version}, and this leveret reads only {FORMAT_VERSION}; use a newer one"
    );
    Ok(true)
}

/// Root can write in any user's folder, and would leave files there that its broker cannot open.
fn check_owner(root: &Path) -> Result<()> {
    let owner = fs::metadata(root.join(FORMAT_FILE)).map_or(0, |found| found.uid());
    ensure!(
        owner == 0 || !rustix::process::geteuid().is_root(),
        "it belongs to user {owner}, who could not open what root writes; run this with `sudo -u '#{owner}'`"
    );
    Ok(())
}

/// redb writes its file's first bytes last, and refuses a file whose making was cut short.
fn has_catalog(path: &Path) -> io::Result<bool> {
    let mut magic = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        file => file?.take(4).read_to_end(&mut magic)?,
    };
    Ok(magic.iter().any(|&byte| byte != 0))
}

impl DataFolder {
    /// Makes the folder if need be, and locks it. One of a newer format is refused untouched.
    pub fn open(root: &Path) -> Result<Self> {
        Self::with(root, || {
            let missing = root.ancestors().take_while(|it| !it.exists()).count();
            make_private_folder(root)?;
            let handle = lock_folder(root)?;
            // Asked before a file is made in it, and again once no other host can be setting it up.
            has_format(root)?;
            let lock = lock_for_writing(root)?;
            if !has_format(root)? {
                write_whole(root, FORMAT_FILE, format!("{FORMAT_VERSION}\n").as_bytes())?;
                // A folder that holds other things, or is not the user's, keeps its mode. What
                // is put in it is private either way.
                if fs::read_dir(root)?.count() == [FORMAT_FILE, LOCK_FILE].len() {
                    _ = handle.set_permissions(PermissionsExt::from_mode(0o700));
                }
                // Each new folder's name is in the one above it, which the user may not get to read.
                let root = root.canonicalize()?;
                for parent in root.ancestors().skip(1).take(missing.max(1)).flat_map(File::open) {
                    parent.sync_all()?;
                }
            }
            make_private_folder(&root.join(MESSAGES_FOLDER))?;
            Ok((handle, Some(lock)))
        })
    }

    /// Locks a folder that a broker has used, and changes nothing.
    pub fn open_to_read(root: &Path) -> Result<Self> {
        Self::existing(root, lock_for_reading)
    }

    /// Locks a folder that a broker has used. Fails if this user must not write in it.
    pub fn open_to_repair(root: &Path) -> Result<Self> {
        Self::existing(root, |root| lock_for_writing(root).map(Some))
    }

    fn existing(root: &Path, lock: fn(&Path) -> Result<Option<File>>) -> Result<Self> {
        Self::with(root, || {
            let handle = lock_folder(root)?;
            ensure!(has_format(root)?, "it has no `format` file, so no leveret has used it");
            Ok((handle, lock(root)?))
        })
    }

    fn with(root: &Path, locked: impl FnOnce() -> Result<(File, Option<File>)>) -> Result<Self> {
        let opened = locked().and_then(|(root_handle, _lock)| {
            let messages = root.join(MESSAGES_FOLDER);
            let messages_handle = File::open(&messages).context("its `messages` folder")?;
            Ok(Self {
                root: root.into(),
                messages,
                root_handle,
                _lock,
                messages_handle,
                reserve: Mutex::new(()),
            })
        });
        opened.with_context(|| format!("cannot use the data folder {}", root.display()))
    }

    /// Where a repair puts what it takes out.
    pub fn aside(&self) -> PathBuf {
        self.root.join("damaged")
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Opens the catalog. A new one is made only where there are no messages that it would disown.
    pub fn catalog(self: &std::sync::Arc<Self>) -> Result<Database> {
        let path = self.root.join(CATALOG_FILE);
        if !has_catalog(&path).with_context(|| format!("cannot read {}", path.display()))? {
            ensure!(
                (&**self).list()?.is_empty(),
                "{} is missing, and without it the messages beside it belong to no queue; restore it from a backup, or move the folder away to start afresh",
                path.display()
            );
            private_file().truncate(true).open(&path)?;
            self.root_handle.sync_all()?;
        }
        // The reserve is first made after the first journals.
        ensure!(
            !self.root.join(RESERVE_FILE).exists() || !(&**self).list()?.is_empty(),
            "the journals in {} are missing; restore them from a backup, or go on without their messages by `leveret check --repair`",
            self.messages.display()
        );
        let file = private_file().open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Database::new(file, self.clone()))
    }

    /// The catalog, for reading only.
    pub fn catalog_copy(&self) -> Result<DatabaseCopy> {
        let path = self.root.join(CATALOG_FILE);
        let copy = fs::read(&path).map_err(Into::into).and_then(|bytes| DatabaseCopy::new(&bytes));
        copy.with_context(|| {
            format!("cannot read {}, which only a backup can replace", path.display())
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.root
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

    /// Sets room aside, or tops it up, if there is some to spare. It is less than spills need to
    /// go on, so only the journals and the catalog ever use it.
    pub(super) fn keep_reserve(&self, floor_bytes: u64) {
        let _turn = self.reserve.lock();
        let (path, bytes) = (self.root.join(RESERVE_FILE), floor_bytes / 6);
        if !path.metadata().is_ok_and(|it| it.len() >= bytes) && self.free_bytes() > floor_bytes / 2
        {
            let file = private_file().open(&path);
            // Where the file system cannot set room aside, this succeeds only in not trying again.
            let kept =
                file.and_then(|file| match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
                    Err(Errno::OPNOTSUPP) => file.set_len(bytes),
                    kept => Ok(kept?),
                });
            if let Err(error) = kept {
                tracing::warn!("cannot set room aside in {path:?}: {error}");
            }
        }
    }

    /// Gives up a piece of the reserve if `error` says that the disk is full. Returns whether
    /// that is worth another try.
    pub(super) fn spend_reserve_on(&self, error: &io::Error) -> bool {
        let spend = || {
            let _turn = self.reserve.lock();
            let path = self.root.join(RESERVE_FILE);
            match path.metadata()?.len().checked_sub(RESERVE_PIECE_BYTES) {
                Some(left_bytes) => File::options().write(true).open(path)?.set_len(left_bytes),
                None => fs::remove_file(path),
            }
        };
        matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
            && spend().is_ok()
    }
}

impl Repairable for &DataFolder {
    fn set_aside(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        make_private_folder(&self.aside())?;
        self.root_handle.sync_all()?;
        write_whole(&self.aside(), name, bytes)
    }

    fn add(&mut self, file: FileName, bytes: &[u8]) -> io::Result<()> {
        write_whole(&self.messages, &file.to_string(), bytes)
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
        let (mut file, mut bytes) = (File::open(self.path_of(file))?, Vec::new());
        // After a failed sync, the page cache can hold as clean what never reached the disk.
        fadvise(&file, 0, None, Advice::DontNeed)?;
        file.read_to_end(&mut bytes)?;
        Ok(bytes.into())
    }

    fn set_length(&mut self, file: FileName, bytes: u64) -> io::Result<()> {
        let file = loop {
            match private_file().open(self.path_of(file)) {
                Err(error) if self.spend_reserve_on(&error) => {}
                opened => break opened?,
            }
        };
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
