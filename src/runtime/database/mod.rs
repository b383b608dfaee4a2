//! The catalog on disk: two copies, either of which is enough.
//!
//! A commit goes to both, and is acknowledged once both have synced it. After a crash they differ
//! by at most that commit. The newer one then holds, and the other is made again from it, as a
//! damaged or missing one is. No commit is taken until both are current.

mod commit;
mod log;
mod survey;
mod syncer;
mod tables;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use self::commit::{Commit, Contents, Stamp};
pub(super) use self::log::FILE as LOG_FILE;
use self::log::Log;
pub use self::survey::CopyFault;
pub(super) use self::survey::exists;
use self::survey::{Access, Current, Survey, survey};
use self::syncer::Syncer;
use self::tables::Tables;
use super::disk_space::DiskSpace;
use super::files::{DAMAGED_FOLDER, exit_if_sync_failed, make_private_folder, private_file};
use super::folder_lock::FolderLock;
use super::host;
use crate::catalog::{Storage, Write};

pub(super) const FILES: [&str; 2] = [tables::FILE, log::FILE];
/// A copy has this name until it is complete. The next one replaces what a crash has left.
const DRAFT_FILE: &str = "catalog.draft";

pub struct Database {
    root: PathBuf,
    space: Arc<DiskSpace>,
    /// Each copy, if it has every commit. One at least does.
    tables: Option<Tables>,
    log: Option<Log>,
    stamp: Stamp,
    /// What is wrong with the copy that is not current, until it has been mended.
    fault: Option<CopyFault>,
    syncer: Syncer,
    /// Dropped last, so that the folder stays locked while redb closes its file.
    _lock: Arc<FolderLock>,
}

/// Gives `name` to a file that `fill` has written. After an error or a crash the old one is there.
fn replace<T>(
    root: &Path,
    name: &str,
    fill: impl FnOnce(Arc<File>) -> io::Result<T>,
) -> io::Result<T> {
    let (draft, folder) = (root.join(DRAFT_FILE), File::open(root)?);
    let file = Arc::new(private_file().truncate(true).open(&draft)?);
    let replaced = fill(file.clone()).and_then(|filled| {
        file.sync_all()?;
        fs::rename(&draft, root.join(name))?;
        Ok(filled)
    });
    match replaced {
        Ok(_) => exit_if_sync_failed(folder.sync_all(), "the catalog"),
        Err(_) => fs::remove_file(draft)?,
    }
    replaced
}

impl Database {
    /// Makes an empty catalog in a folder that has none.
    pub(super) fn create(root: &Path) -> io::Result<()> {
        replace(root, tables::FILE, |file| Tables::in_file(file).stamp().map(drop))
    }

    /// Opens the catalog and mends it. With no room to mend it, the broker must still start and
    /// drain, so it is then read from one copy and each commit tries again.
    pub(super) fn open(root: &Path, space: Arc<DiskSpace>, lock: Arc<FolderLock>) -> Result<Self> {
        let Survey { current, stamp, fault } = survey(root, Access::Write(&space))?;
        let (tables, mut log) = match current {
            Current::Both(tables, log) => (Some(tables), Some(log)),
            Current::Tables(tables) => (Some(tables), None),
            Current::Log(log) => (None, Some(log)),
        };
        log.iter_mut().for_each(Log::cut_off);
        let stamp = match stamp {
            Some(stamp) => stamp,
            None => Stamp { catalog: u64::from_le_bytes(host::random()?), commits: 0 },
        };
        let (root, syncer) = (root.into(), Syncer::start()?);
        let mut database = Self { root, space, tables, log, stamp, fault, syncer, _lock: lock };
        if let Err(error) = database.mend() {
            let fault = database.fault.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
            tracing::warn!(
                "the catalog has one copy{fault}, and takes no change until the other can be written: {error}"
            );
        }
        Ok(database)
    }

    /// Makes the copy that is not current, if there is one, from the other.
    pub(super) fn mend(&mut self) -> io::Result<()> {
        if self.tables.is_some() && self.log.is_some() {
            return Ok(());
        }
        let contents = self.contents()?;
        let (all, root, space) = (contents.as_commit(self.stamp), &self.root, &self.space);
        if let Some(CopyFault { file, .. }) = &self.fault
            && root.join(file).exists()
        {
            space.with_reserve(|| {
                make_private_folder(&root.join(DAMAGED_FOLDER))?;
                fs::rename(root.join(file), root.join(DAMAGED_FOLDER).join(file))
            })?;
        }
        if self.tables.is_none() {
            let fill = |file| {
                let mut tables = Tables::in_file(file);
                tables.commit(&all).map(|()| tables)
            };
            self.tables = Some(space.with_reserve(|| replace(root, tables::FILE, fill))?);
        } else {
            let fill = |file| Log::create(file, &all);
            self.log = Some(space.with_reserve(|| replace(root, log::FILE, fill))?);
        }
        if let Some(fault) = self.fault.take() {
            tracing::warn!("{fault}; mended it from the catalog's other copy, and lost nothing");
        }
        Ok(())
    }

    pub(super) fn clock_reading(&mut self) -> io::Result<Option<Vec<u8>>> {
        match &mut self.tables {
            Some(tables) => self.space.with_reserve(|| tables.clock_reading()),
            None => Ok(self.contents()?.clock),
        }
    }

    pub(super) fn set_clock_reading(&mut self, reading: &[u8]) -> io::Result<()> {
        self.write(&Commit { stamp: self.stamp.next(), clock: Some(reading), writes: Vec::new() })
    }

    fn contents(&mut self) -> io::Result<Contents> {
        match &mut self.tables {
            Some(tables) => self.space.with_reserve(|| tables.contents()),
            None => self.log.as_ref().expect("one copy is current").contents(),
        }
    }

    fn write(&mut self, commit: &Commit) -> io::Result<()> {
        self.mend()?;
        let (tables, log) = self.tables.as_mut().zip(self.log.as_mut()).expect("both are mended");
        // The log goes first, because only it can take a commit back.
        let written = self.space.with_reserve(|| log.append(commit)).and_then(|bytes| {
            let to_tables = || self.space.with_reserve(|| tables.commit(commit));
            self.syncer.sync_during(log.file(), to_tables).map(|()| bytes)
        });
        match written {
            Ok(bytes) => log.keep(commit.stamp, bytes),
            Err(error) => {
                log.cut_off();
                if error.kind() == io::ErrorKind::InvalidData {
                    self.fault = Some(CopyFault::unreadable(tables::FILE, &error));
                    self.tables = None;
                }
                return Err(error);
            }
        }
        self.stamp = commit.stamp;
        if log.take_due_rewrite() {
            // A rewrite can wait for room, so it leaves the reserve alone.
            let rewrite =
                |all: &Commit| replace(&self.root, log::FILE, |file| Log::create(file, all));
            match log.condense(self.stamp, rewrite) {
                Ok(Ok(rewritten)) => *log = rewritten,
                Ok(Err(error)) => tracing::warn!("cannot shorten {}: {error}", log::FILE),
                Err(error) => self.give_up_log(&error),
            }
        }
        Ok(())
    }

    /// The next commit makes it again from the tables.
    fn give_up_log(&mut self, error: &io::Error) {
        // So that the tables are verified before the log is made from them.
        self.tables.as_mut().expect("one copy is current").close();
        self.fault = Some(CopyFault::unreadable(log::FILE, error));
        self.log = None;
    }

    /// A sound [`LOG_FILE`] with every commit, for a backup.
    pub(super) fn log_bytes(&mut self) -> io::Result<Vec<u8>> {
        match self.log.as_ref().map(|log| log.bytes(self.stamp)) {
            Some(Err(error)) if self.tables.is_some() => self.give_up_log(&error),
            Some(outcome) => return outcome,
            None => {}
        }
        Ok(log::file_of(&self.contents()?.as_commit(self.stamp)))
    }
}

impl Storage for Database {
    fn scan(&mut self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        match &mut self.tables {
            Some(tables) => self.space.with_reserve(|| tables.scan(&mut visit)),
            None => self.contents()?.scan(visit),
        }
    }

    fn commit(&mut self, writes: &[Write]) -> io::Result<()> {
        let writes = writes.iter().map(|it| (&it.key[..], it.value.as_deref())).collect();
        self.write(&Commit { stamp: self.stamp.next(), clock: None, writes })
    }
}

/// The catalog, read into memory without a write to its files.
pub struct DatabaseCopy {
    contents: Contents,
    fault: Option<CopyFault>,
}

impl DatabaseCopy {
    pub(super) fn read(root: &Path) -> Result<Self> {
        let Survey { current, fault, .. } = survey(root, Access::Read)?;
        let contents = match current {
            Current::Both(mut tables, _) | Current::Tables(mut tables) => tables.contents()?,
            Current::Log(log) => log.contents()?,
        };
        Ok(Self { contents, fault })
    }

    pub fn fault(&self) -> Option<&CopyFault> {
        self.fault.as_ref()
    }
}

impl Storage for DatabaseCopy {
    fn scan(&mut self, visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.contents.scan(visit)
    }

    /// Only a catalog that has nothing to load writes when it is opened.
    fn commit(&mut self, _: &[Write]) -> io::Result<()> {
        Err(io::Error::other("it is empty"))
    }
}
