//! The flags by which a command that works on a stopped broker finds its data folder.

use std::path::PathBuf;

use anyhow::Result;

use super::config::Layers;

/// How a command that works on a stopped broker finds its folder.
#[derive(clap::Args)]
pub(super) struct DataDir {
    /// Where messages and definitions are kept [default: as for `leveret serve`]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The broker's configuration, which may name that folder
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl DataDir {
    pub(super) fn path(self) -> Result<PathBuf> {
        match self.data_dir {
            Some(path) => Ok(path),
            None => Layers::of_file(self.config).gather_own()?.parse()?.data_dir(),
        }
    }
}
