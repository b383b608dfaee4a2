//! `leveret restore`.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};

use super::backup_progress::BackupProgress;
use super::check;
use super::data_dir::DataDir;
use crate::base::text::harmless;
use crate::catalog::Catalog;
use crate::catalog::cluster::Leaving;
use crate::runtime::DataFolder;
use crate::runtime::backup::{ArchiveError, PIECE_BYTES, Restore, Summary, read_archive};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// What `leveret backup` wrote, or - for stdin
    file: PathBuf,
    #[command(flatten)]
    data: DataDir,
    /// If the broker's files were damaged when it made the backup, keep all that is sound
    #[arg(long)]
    repair: bool,
}

pub(super) fn run(Arguments { file, data, repair }: Arguments) -> Result<ExitCode> {
    let root = data.path()?;
    let (input, name) = match file == *"-" {
        true => (io::stdin().as_fd().try_clone_to_owned().map(File::from), "stdin".into()),
        false => (File::open(&file), file.display().to_string()),
    };
    let input = input.with_context(|| format!("cannot read {name}"))?;
    ensure!(!input.is_terminal(), "{name} is a terminal; name a file, or pipe the backup in");
    let (summary, report) = restore(input, &name, &root, repair)
        .with_context(|| format!("cannot restore into {}", root.display()))?;
    super::print(|out| {
        writeln!(
            out,
            "{report}Restored the backup of {} into {}.",
            harmless(&summary.made),
            root.display()
        )
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Also returns what the check has to say.
fn restore(input: File, name: &str, root: &Path, repair: bool) -> Result<(Summary, String)> {
    let (mut restore, progress) = (Restore::begin(root)?, BackupProgress::new());
    let outcome = read_archive(BufReader::with_capacity(PIECE_BYTES, input), |part| {
        progress.follow(&part);
        restore.take(part)
    });
    let summary = outcome.map_err(|error| match error.downcast::<ArchiveError>() {
        Ok(fault) => anyhow!("{name} {fault}"),
        Err(other) => other,
    })?;
    restore.sync()?;

    progress.show("Checking every message");
    let folder = DataFolder::open_to_repair(&restore.draft())?;
    // A backup has one of the catalog's two copies.
    folder.mend_catalog()?;
    let mut report = leave_cluster(&folder)?.into_bytes();
    let is_sound = check::examine(&folder, repair.then_some(root), &mut report)?;
    let report = String::from_utf8(report)?;
    ensure!(
        is_sound,
        "{name} is whole, but the broker's files were damaged when it was made:\n{report}\
         `leveret restore --repair` keeps all that is sound"
    );
    drop(folder);
    restore.finish().context("cannot move the files into their place")?;
    Ok((summary, report))
}

/// A copy that has gone back in time must not vote, so a node's backup becomes a single broker.
/// Returns what there is to say of that.
fn leave_cluster(folder: &DataFolder) -> Result<String> {
    if !Catalog::open(&mut folder.catalog_copy()?, 1, &Default::default())?.0.is_member() {
        return Ok(String::new());
    }
    let mut storage = folder.catalog()?;
    let leaving = Leaving::prepare(&mut storage)?;
    let lacking = String::from_iter(leaving.lacking.iter().map(|def| {
        format!(
            "The node had no copy of {:?} in vhost {:?}, so that is empty.\n",
            def.name, def.vhost
        )
    }));
    leaving.commit(&mut storage)?;
    folder.set_left_cluster(true)?;
    Ok(format!(
        "{lacking}The backup is of a cluster's node, and the folder is a single broker's. A new \
         cluster can grow from it.\n"
    ))
}
