//! Filling an empty data folder from a backup.
//!
//! The files are unpacked into a folder inside it, where they can be checked, and are then moved
//! up. No broker uses a data folder while that inner folder is there.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::archive::Part;
use crate::runtime::control_socket;
use crate::runtime::data_folder::{FORMAT_FILE, MESSAGES_FOLDER, check_owner, sync_parents};
use crate::runtime::files::{make_private_folder, private_file, write_atomically};
use crate::runtime::folder_lock::FolderLock;

const DRAFT_FOLDER: &str = "unfinished-restore";
/// A folder that holds only these counts as empty. A new file system has the first.
const IGNORED: [&str; 4] = ["lost+found", FolderLock::FILE, control_socket::FILE, DRAFT_FOLDER];

pub(in crate::runtime) fn refuse_unfinished_restore(root: &Path) -> Result<()> {
    ensure!(
        !root.join(DRAFT_FOLDER).exists(),
        "a restore into it has not finished; run `leveret restore` again"
    );
    Ok(())
}

/// If this is dropped unfinished, it takes away all that it has made.
pub struct Restore {
    root: PathBuf,
    /// How many of the last parts of that path were not there before.
    created: usize,

    /// The file that is being written, and its path.
    current: Option<(File, PathBuf)>,
    is_finished: bool,
    lock: FolderLock,
}

impl Restore {
    /// Makes the folder if need be, and locks it. Fails unless it is empty.
    pub fn begin(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root)?;
        let created = root.ancestors().take_while(|it| !it.exists()).count();
        make_private_folder(&root)?;
        let lock = FolderLock::on_this_host(&root)?;
        if let Some(name) = first_content(&root)? {
            bail!("it is not empty, as it has {name:?}; move the folder away, or name a new one");
        }
        check_owner(&root)?;
        let this = Self { root, created, current: None, is_finished: false, lock };
        if this.draft().symlink_metadata().is_ok() {
            fs::remove_dir_all(this.draft()).context("cannot remove what the last restore left")?;
        }
        make_private_folder(&this.draft().join(MESSAGES_FOLDER))?;
        this.lock.folder().sync_all()?;
        sync_parents(&this.root, created)?;
        Ok(this)
    }

    /// A whole data folder, once the archive has been taken and [`Self::sync`] called.
    pub fn draft(&self) -> PathBuf {
        self.root.join(DRAFT_FOLDER)
    }

    pub fn take(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Summary(summary) => {
                let format = format!("{}\n", summary.format);
                write_atomically(&self.draft(), FORMAT_FILE, format.as_bytes())
                    .with_context(|| cannot_write(FORMAT_FILE.as_ref()))
            }
            Part::Begin(member) => {
                self.sync_current()?;
                let path = PathBuf::from(member.to_string());
                let file = private_file().create_new(true).open(self.draft().join(&path));
                self.current = Some((file.with_context(|| cannot_write(&path))?, path));
                Ok(())
            }
            Part::Bytes(bytes) => {
                let (file, path) = self.current.as_mut().expect("a member has begun");
                file.write_all(bytes).with_context(|| cannot_write(path))
            }
        }
    }

    fn sync_current(&mut self) -> Result<()> {
        let Some((file, path)) = self.current.take() else { return Ok(()) };
        file.sync_all().with_context(|| cannot_write(&path))
    }

    /// Makes all that has been taken durable.
    pub fn sync(&mut self) -> Result<()> {
        self.sync_current()?;
        let sync = |folder: PathBuf| File::open(folder)?.sync_all();
        Ok([self.draft().join(MESSAGES_FOLDER), self.draft()].into_iter().try_for_each(sync)?)
    }

    /// Moves the files into their place. Nothing may have the draft open.
    pub fn finish(mut self) -> io::Result<()> {
        for entry in fs::read_dir(self.draft())?.collect::<io::Result<Vec<_>>>()? {
            if entry.file_name() != FolderLock::FILE {
                fs::rename(entry.path(), self.root.join(entry.file_name()))?;
            }
        }
        // As at a first start, a folder that is not the user's keeps its mode.
        _ = fs::set_permissions(&self.root, PermissionsExt::from_mode(0o700));
        self.lock.folder().sync_all()?;
        fs::remove_dir_all(self.draft())?;
        self.is_finished = true;
        self.lock.folder().sync_all()
    }

    /// Once files have been moved up, the draft stays, so that no broker takes them for all.
    fn undo(&self) -> io::Result<()> {
        if first_content(&self.root)?.is_none() && self.draft().exists() {
            fs::remove_dir_all(self.draft())?;
        }
        self.root.ancestors().take(self.created).try_for_each(fs::remove_dir)
    }
}

/// The name of anything that keeps the folder from counting as empty.
fn first_content(root: &Path) -> io::Result<Option<OsString>> {
    let is_ignored = |name: &OsString| IGNORED.iter().any(|it| name == it);
    let mut names = fs::read_dir(root)?.map(|entry| Ok(entry?.file_name()));
    names.find(|name| !name.as_ref().is_ok_and(is_ignored)).transpose()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

impl Drop for Restore {
    fn drop(&mut self) {
        if !self.is_finished {
            _ = self.undo();
        }
    }
}
