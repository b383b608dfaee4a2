//! Reading both copies of the catalog, and deciding which to go on from.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, Result, bail};

use super::commit::Stamp;
use super::log::{self, Log, Reading};
use super::tables::{self, Tables};
use crate::runtime::disk_space::DiskSpace;
use crate::store::is_disk_full;

/// What is wrong with one copy, while the other is sound.
#[derive(Clone, Debug)]
pub struct CopyFault {
    pub(super) file: &'static str,
    state: String,
}

impl fmt::Display for CopyFault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} is {}", self.file, self.state)
    }
}

impl CopyFault {
    pub(super) fn unreadable(file: &'static str, error: &io::Error) -> Self {
        let state = match error.kind() {
            io::ErrorKind::NotFound => "missing".into(),
            _ => format!("damaged: {error}"),
        };
        Self { file, state }
    }

    fn outdated(file: &'static str) -> Self {
        Self { file, state: "damaged or outdated: it lacks the latest changes".into() }
    }
}

/// The copies that have every commit.
pub(super) enum Current {
    Both(Tables, Log),
    Tables(Tables),
    Log(Log),
}

pub(super) struct Survey {
    pub(super) current: Current,
    /// `None` if the catalog has never had a second copy.
    pub(super) stamp: Option<Stamp>,
    /// `None` too if a copy lacks only the commit that a crash interrupted.
    pub(super) fault: Option<CopyFault>,
}

#[derive(Clone, Copy)]
pub(super) enum Access<'a> {
    Read,
    Write(&'a DiskSpace),
}

/// A file that this user may not open is an error, and not damage to mend.
fn open(root: &Path, name: &str, access: Access) -> Result<Option<Arc<File>>> {
    let (path, writes) = (root.join(name), matches!(access, Access::Write(_)));
    match File::options().read(true).write(writes).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => Ok(Some(file.with_context(|| format!("cannot open {}", path.display()))?.into())),
    }
}

fn read_tables(file: Option<Arc<File>>, access: Access) -> io::Result<(Tables, Option<Stamp>)> {
    let file = match file {
        Some(file) if tables::is_begun(&file)? => file,
        _ => return Err(io::ErrorKind::NotFound.into()),
    };
    match access {
        Access::Read => {
            let mut tables = Tables::in_memory(file)?;
            tables.stamp().map(|stamp| (tables, stamp))
        }
        Access::Write(space) => {
            let mut tables = Tables::in_file(file);
            space.with_reserve(|| tables.stamp()).map(|stamp| (tables, stamp))
        }
    }
}

/// Whether either copy has been made.
pub(in crate::runtime) fn exists(root: &Path) -> Result<bool> {
    let tables = open(root, tables::FILE, Access::Read)?;
    // A file that cannot be read is there, and damaged.
    Ok(tables.is_some_and(|it| tables::is_begun(&it).unwrap_or(true))
        || open(root, log::FILE, Access::Read)?.is_some())
}

/// Fails unless one copy at least has every change that the broker has acknowledged.
pub(super) fn survey(root: &Path, access: Access) -> Result<Survey> {
    let Reading { vouched, log } = match open(root, log::FILE, access)? {
        Some(file) => Log::read(file),
        None => Reading { vouched: None, log: Err(io::ErrorKind::NotFound.into()) },
    };
    let tables = match read_tables(open(root, tables::FILE, access)?, access) {
        Err(error) if is_disk_full(&error) => return Err(error).context(tables::FILE),
        tables => tables,
    };
    let commits = |stamp: Option<Stamp>| stamp.map_or(0, |it| it.commits);
    if let (Ok((_, stamp)), Some(vouched)) = (&tables, vouched)
        // Tables without a stamp can be this log's only around their first commit.
        && stamp.map_or(vouched.commits > 1, |it| it.catalog != vouched.catalog)
    {
        bail!(
            "{} and {} come from different folders or backups; move away the one that does not belong to the messages, and it is made again from the other",
            tables::FILE,
            log::FILE
        );
    }
    // After a crash, redb takes damage to its last commit for a torn write, and drops that commit.
    let tables =
        tables.map_err(|error| CopyFault::unreadable(tables::FILE, &error)).and_then(|it| {
            let is_outdated = commits(it.1) < commits(vouched);
            if is_outdated { Err(CopyFault::outdated(tables::FILE)) } else { Ok(it) }
        });
    let (current, stamp, fault) = match (tables, log) {
        (Err(fault), Err(error)) => bail!(
            "no copy of the catalog is sound ({fault}; {}); restore the whole folder from a backup, or move it away to start afresh",
            CopyFault::unreadable(log::FILE, &error)
        ),
        (Err(fault), Ok((log, stamp))) => (Current::Log(log), Some(stamp), Some(fault)),
        (Ok((tables, stamp)), Err(error)) => {
            let was_made = stamp.is_some() || error.kind() != io::ErrorKind::NotFound;
            let fault = was_made.then(|| CopyFault::unreadable(log::FILE, &error));
            (Current::Tables(tables), stamp, fault)
        }
        (Ok((tables, stamp)), Ok((log, logged))) => {
            if stamp == Some(logged) {
                (Current::Both(tables, log), stamp, None)
            } else if commits(stamp) < logged.commits {
                (Current::Log(log), Some(logged), None)
            } else {
                let is_outdated = commits(stamp) > logged.commits + 1;
                let fault = is_outdated.then(|| CopyFault::outdated(log::FILE));
                (Current::Tables(tables), stamp.or(Some(logged)), fault)
            }
        }
    };
    Ok(Survey { current, stamp, fault })
}
