//! `leveret reset-password`: the way back in, for whoever can open the data folder.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::data_dir::DataDir;
use super::{config, input};
use crate::catalog::{Catalog, Defaults};
use crate::runtime::{DataFolder, host};
use crate::topology::{HashAlgorithm, Password};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Made if need be. The password is LEVERET_NEW_PASSWORD, a line of stdin, or asked for
    #[arg(value_parser = config::name)]
    user: String,
    #[command(flatten)]
    data: DataDir,
}

pub(super) fn run(Arguments { user, data }: Arguments) -> Result<ExitCode> {
    let path = data.path()?;
    // Opening would create a catalog, and the operator would think that the broker's was changed.
    ensure!(DataFolder::has_catalog(&path)?, "{} is not a broker's data folder", path.display());
    let mut storage = Arc::new(DataFolder::open(&path)?).catalog()?;
    // A first start that was cut short leaves an empty catalog, which must not gain a guest here.
    let defaults = Defaults { user: None, ..Defaults::default() };
    let (mut catalog, _) = Catalog::open(&mut storage, 1, &defaults)?;
    ensure!(
        !catalog.is_member(),
        "{} belongs to a node of a cluster, whose users only the cluster can change",
        path.display()
    );
    let password = input::new_password(&user)?;
    let password = Password::new(HashAlgorithm::default(), password.as_bytes(), host::random()?);
    catalog.restore_administrator(user.as_str().into(), password, &mut storage)?;
    eprintln!("{user:?} is an administrator with the new password; start the broker again");
    Ok(ExitCode::SUCCESS)
}
