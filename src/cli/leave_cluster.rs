//! `leveret leave-cluster`: the way out for a node whose cluster has lost its majority for good.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::data_dir::DataDir;
use crate::catalog::cluster::Leaving;
use crate::runtime::DataFolder;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Do it. Without this, it only says what would be missing
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    data: DataDir,
}

pub(super) fn run(Arguments { yes, data }: Arguments) -> Result<ExitCode> {
    let path = data.path()?;
    ensure!(DataFolder::has_catalog(&path)?, "{} is not a broker's data folder", path.display());
    let folder = DataFolder::open(&path)?;
    let mut storage = folder.catalog()?;
    let leaving = Leaving::prepare(&mut storage)
        .with_context(|| format!("cannot take {} out of a cluster", path.display()))?;
    for def in &leaving.lacking {
        eprintln!(
            "this node has no copy of {:?} in vhost {:?}, so that will be empty",
            def.name, def.vhost
        );
    }
    eprintln!(
        "whatever the other nodes have confirmed or declared without this one is missing, and what they have settled comes again"
    );
    if !yes {
        eprintln!(
            "nothing was changed; see that no other node of the cluster runs again, then add --yes"
        );
        return Ok(ExitCode::FAILURE);
    }
    leaving.commit(&mut storage)?;
    folder.set_left_cluster(true)?;
    eprintln!(
        "{} is a single broker's now; a new cluster can grow from it, beside nodes whose folders are empty",
        path.display()
    );
    Ok(ExitCode::SUCCESS)
}
