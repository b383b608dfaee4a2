//! The data folder: setting it up, its format version, and the files in it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustix::fs::{Advice, fadvise};

use super::database::{self, Database, DatabaseCopy};
use super::disk_space::{DiskSpace, RESERVE_FILE};
use super::files::{DAMAGED_FOLDER, make_private_folder, private_file, write_atomically};
use super::folder_lock::FolderLock;
use super::upgrade;
use crate::store::{FileKind, FileName, Folder, Repairable};

/// Raised by any change that an older release could misread. Format 2 only adds to format 1:
/// kinds of record, versions on the catalog's values, and the catalog's second copy.
pub(super) const FORMAT_VERSION: u32 = 2;
pub(super) const FORMAT_FILE: &str = "format";
pub(super) const MESSAGES_FOLDER: &str = "messages";
const LEFT_CLUSTER_FILE: &str = "left-cluster";
pub(super) const OUTDATED_FOLDER: &str = "outdated";

/// A data folder that this process has locked.
pub struct DataFolder {
    root: PathBuf,
    messages: PathBuf,
    messages_handle: File,
    space: Arc<DiskSpace>,
    lock: Arc<FolderLock>,
}

/// The folder's format, or `None` if it has not been set up. Fails if this release cannot read it.
fn read_format(root: &Path) -> Result<Option<u32>> {
    super::backup::refuse_unfinished_restore(root)?;
    let text = match fs::read_to_string(root.join(FORMAT_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text?,
    };
    let version: u32 = text.trim().parse().context("its `format` file holds no number")?;
    ensure!(
        (1..=FORMAT_VERSION).contains(&version),
        "it has format {version}, and this leveret reads only 1 to {FORMAT_VERSION}; use a newer one"
    );
    Ok(Some(version))
}

/// Marks a folder of an older format as this release's, before a journal is written in it. An
/// older release then refuses the folder, instead of taking new kinds of record for damage.
fn raise_format(root: &Path, found: u32) -> Result<()> {
    if found < FORMAT_VERSION {
        if database::exists(root)? {
            upgrade::check(DatabaseCopy::read(root)?)?;
        }
        // One digit changes in place, which is atomic and needs no room on most file systems.
        let write = || {
            let file = File::options().write(true).open(root.join(FORMAT_FILE))?;
            file.write_all_at(format!("{FORMAT_VERSION}\n").as_bytes(), 0)?;
            file.sync_data()
        };
        DiskSpace::of(root)?.with_reserve(write).context("its `format` file")?;
    }
    Ok(())
}

/// Root can write in any user's folder, and would leave files there that its broker cannot open.
pub(super) fn check_owner(path: &Path) -> Result<()> {
    let owner = fs::metadata(path).map_or(0, |found| found.uid());
    ensure!(
        owner == 0 || !rustix::process::geteuid().is_root(),
        "it belongs to user {owner}, who could not open what root writes; run this with `sudo -u '#{owner}'`"
    );
    Ok(())
}

/// Writes the `format` file into a new folder, of whose path the last `created` parts are new.
fn set_up(root: &Path, created: usize) -> io::Result<()> {
    write_atomically(root, FORMAT_FILE, format!("{FORMAT_VERSION}\n").as_bytes())?;
    // A folder that holds other things, or is not the user's, keeps its mode. What the broker
    // puts in it is private either way.
    if fs::read_dir(root)?.count() == [FORMAT_FILE, FolderLock::FILE].len() {
        _ = fs::set_permissions(root, PermissionsExt::from_mode(0o700));
    }
    sync_parents(root, created)
}

pub(super) fn sync_parents(root: &Path, created: usize) -> io::Result<()> {
    // Each new folder's name is in the one above it, which the user may not be allowed to read.
    let root = root.canonicalize()?;
    let parents = root.ancestors().skip(1).take(created.max(1));
    parents.flat_map(File::open).try_for_each(|parent| parent.sync_all())
}

fn expect_format(root: &Path) -> Result<u32> {
    read_format(root)?.context("it has no `format` file, so no leveret has used it")
}

impl DataFolder {
    /// Makes the folder if need be, and locks it. One of a newer format is refused untouched.
    pub fn open(root: &Path) -> Result<Self> {
        Self::locked_by(root, || {
            let created = root.ancestors().take_while(|it| !it.exists()).count();
            make_private_folder(root)?;
            let mut lock = FolderLock::on_this_host(root)?;
            // The format is checked before the `lock` file is made, and again once no other host
            // can be setting the folder up.
            read_format(root)?;
            check_owner(&root.join(FORMAT_FILE))?;
            lock.exclude_other_hosts(root)?;
            match read_format(root)? {
                Some(found) => raise_format(root, found)?,
                None => set_up(root, created)?,
            }
            make_private_folder(&root.join(MESSAGES_FOLDER))?;
            Ok(lock)
        })
    }

    /// Locks a folder that a broker has used, and changes nothing.
    pub fn open_to_read(root: &Path) -> Result<Self> {
        Self::locked_by(root, || {
            let mut lock = FolderLock::on_this_host(root)?;
            expect_format(root)?;
            lock.exclude_writers_on_other_hosts(root)?;
            Ok(lock)
        })
    }

    /// Locks a folder that a broker has used. Fails if this user must not write in it.
    pub fn open_to_repair(root: &Path) -> Result<Self> {
        Self::locked_by(root, || {
            let mut lock = FolderLock::on_this_host(root)?;
            expect_format(root)?;
            check_owner(&root.join(FORMAT_FILE))?;
            lock.exclude_other_hosts(root)?;
            Ok(lock)
        })
    }

    fn locked_by(root: &Path, take_lock: impl FnOnce() -> Result<FolderLock>) -> Result<Self> {
        let opened = take_lock().and_then(|lock| {
            let messages = root.join(MESSAGES_FOLDER);
            let messages_handle = File::open(&messages).context("its `messages` folder")?;
            let space = DiskSpace::of(root)?.into();
            Ok(Self { root: root.into(), messages, messages_handle, space, lock: lock.into() })
        });
        opened.with_context(|| format!("cannot use the data folder {}", root.display()))
    }

    /// Where a repair puts the damaged bytes that it takes out.
    pub fn aside(&self) -> PathBuf {
        self.root.join(DAMAGED_FOLDER)
    }

    /// Whether its journals may still have the logs of a cluster that it has left.
    pub(super) fn has_left_cluster(&self) -> bool {
        self.root.join(LEFT_CLUSTER_FILE).exists()
    }

    /// Whether a journal of an earlier start is left.
    pub(super) fn has_earlier_journals(&self) -> io::Result<bool> {
        let journals =
            self.message_entries()?.into_iter().filter(|it| it.0.kind == FileKind::Journal);
        Ok(BTreeSet::from_iter(journals.map(|(name, _)| name.epoch)).len() > 1)
    }

    pub fn set_left_cluster(&self, has_left: bool) -> io::Result<()> {
        if has_left {
            return write_atomically(&self.root, LEFT_CLUSTER_FILE, b"");
        }
        fs::remove_file(self.root.join(LEFT_CLUSTER_FILE))?;
        self.lock.folder().sync_all()
    }

    /// Leaves the folder as a new one. If a crash interrupts that, the next start misses a part and refuses.
    pub(super) fn set_all_aside(&self) -> io::Result<()> {
        let aside = self.root.join(OUTDATED_FOLDER);
        if aside.exists() {
            fs::remove_dir_all(&aside)?;
        }
        make_private_folder(&aside)?;
        let names = database::FILES.into_iter().chain([RESERVE_FILE, MESSAGES_FOLDER]);
        for name in names.filter(|name| self.root.join(name).exists()) {
            fs::rename(self.root.join(name), aside.join(name))?;
        }
        self.lock.folder().sync_all()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Opens the catalog. A new one is made only in a folder without messages, as they would
    /// belong to none of its queues.
    pub fn catalog(&self) -> Result<Database> {
        if !database::exists(&self.root)? {
            ensure!(
                self.message_files()?.is_empty(),
                "both copies of the catalog in {} are missing, and without it the messages belong to no queue; restore the folder from a backup, or move it away to start afresh",
                self.root.display()
            );
            Database::create(&self.root).with_context(|| self.cannot("make"))?;
        }
        // The reserve is made after the first journals, so a folder that has one has had journals.
        ensure!(
            !self.space.has_reserve() || !self.message_files()?.is_empty(),
            "the journals in {} are missing; restore them from a backup, or go on without their messages by `leveret check --repair`",
            self.messages.display()
        );
        self.database().with_context(|| self.cannot("load"))
    }

    /// The catalog, for reading only.
    pub fn catalog_copy(&self) -> Result<DatabaseCopy> {
        DatabaseCopy::read(&self.root).with_context(|| self.cannot("load"))
    }

    /// Makes a damaged or missing copy of the catalog again from the other.
    pub fn mend_catalog(&self) -> Result<()> {
        self.database().and_then(|mut it| Ok(it.mend()?)).with_context(|| self.cannot("mend"))
    }

    /// Whether the folder is known to have an older format than this release writes.
    pub(super) fn is_older(root: &Path) -> bool {
        matches!(read_format(root), Ok(Some(..FORMAT_VERSION)))
    }

    /// Whether a broker has made its catalog in `root`.
    pub fn has_catalog(root: &Path) -> Result<bool> {
        database::exists(root)
    }

    fn database(&self) -> Result<Database> {
        Database::open(&self.root, self.space.clone(), self.lock.clone())
    }

    fn cannot(&self, verb: &str) -> String {
        format!("cannot {verb} the catalog in {}", self.root.display())
    }

    pub(super) fn space(&self) -> &DiskSpace {
        &self.space
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.space.free_bytes()
    }

    /// The journals and segments. A running broker may remove one at any time.
    fn message_entries(&self) -> io::Result<Vec<(FileName, fs::DirEntry)>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&self.messages)? {
            let entry = entry?;
            entries.extend(entry.file_name().to_str().and_then(FileName::parse).zip(Some(entry)));
        }
        Ok(entries)
    }

    /// The same with their lengths.
    fn message_files(&self) -> io::Result<Vec<(FileName, u64)>> {
        let entries = self.message_entries()?.into_iter();
        entries.map(|(name, entry)| Ok((name, entry.metadata()?.len()))).collect()
    }

    pub(super) fn path_of(&self, file: FileName) -> PathBuf {
        self.messages.join(file.to_string())
    }

    pub(super) fn sync_messages(&self) -> io::Result<()> {
        self.messages_handle.sync_all()
    }
}

impl Repairable for &DataFolder {
    fn set_aside(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        make_private_folder(&self.aside())?;
        self.lock.folder().sync_all()?;
        write_atomically(&self.aside(), name, bytes)
    }

    fn add(&mut self, file: FileName, bytes: &[u8]) -> io::Result<()> {
        let raised = expect_format(&self.root).and_then(|found| raise_format(&self.root, found));
        raised.map_err(|error| io::Error::other(format!("{error:#}")))?;
        write_atomically(&self.messages, &file.to_string(), bytes)
    }
}

impl Folder for &DataFolder {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        self.message_files()
    }

    fn read(&mut self, file: FileName) -> io::Result<Bytes> {
        fs::read(self.path_of(file)).map(Bytes::from)
    }

    fn read_part(&mut self, file: FileName, offset: u64, bytes: usize) -> io::Result<Bytes> {
        let file = File::open(self.path_of(file))?;
        let mut part = vec![0; bytes.min(file.metadata()?.len().saturating_sub(offset) as usize)];
        file.read_exact_at(&mut part, offset)?;
        Ok(part.into())
    }

    fn forget_cached(&mut self, file: FileName) -> io::Result<()> {
        Ok(fadvise(File::open(self.path_of(file))?, 0, None, Advice::DontNeed)?)
    }

    fn write(&mut self, file: FileName, mut offset: u64, parts: &[Bytes]) -> io::Result<()> {
        let file = private_file().open(self.path_of(file))?;
        for part in parts {
            file.write_all_at(part, offset)?;
            offset += part.len() as u64;
        }
        // A descriptor that is opened later may not hear of a failed write-back.
        file.sync_data()
    }

    fn set_length(&mut self, file: FileName, bytes: u64) -> io::Result<()> {
        let file = self.space.with_reserve(|| private_file().open(self.path_of(file)))?;
        if file.metadata()?.len() != bytes {
            file.set_len(bytes)?;
        }
        file.sync_data()
    }

    fn remove(&mut self, file: FileName) -> io::Result<()> {
        match fs::remove_file(self.path_of(file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_messages()
    }
}
