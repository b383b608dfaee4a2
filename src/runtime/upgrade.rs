//! The checks that a folder of format 1 passes before anything in it is changed.
//!
//! Its journals and segments are valid in format 2 as they are, so the upgrade itself is an ordinary
//! start.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::DataFolder;
use super::data_folder::FORMAT_VERSION;
use super::database::DatabaseCopy;
use crate::base::settings::Settings;
use crate::catalog::{Catalog, Storage};
use crate::store::{self, DryRun};
use crate::topology::{Topology, losses_by_upgrade};

/// Goes through the recovery of an older folder without changing it, so that one which would fail is
/// left to the release that wrote it.
pub(super) fn rehearse(root: &Path, settings: &Settings) -> Result<()> {
    if !DataFolder::is_older(root) || !DataFolder::has_catalog(root)? {
        return Ok(());
    }
    let folder = DataFolder::open_to_read(root)?;
    tracing::info!("upgrading {root:?} to format {FORMAT_VERSION}: checking its journals");
    let (catalog, _) =
        Catalog::open(&mut folder.catalog_copy()?, settings.shards, &Default::default())
            .context("cannot load its catalog")?;
    let placement = |queue| catalog.placement(queue);
    store::recover(&mut DryRun::new(&mut &folder, folder.free_bytes()), settings, placement).with_context(|| {
        let root = root.display();
        format!("cannot upgrade {root}, and nothing was changed; `leveret check --data-dir {root}` says more")
    })?;
    tracing::info!(
        "upgrading {root:?} to format {FORMAT_VERSION}: the journals are sound, loading them"
    );
    Ok(())
}

/// Fails if today's rules would drop messages that those of format 1 kept.
pub(super) fn check(mut stored: DatabaseCopy) -> Result<()> {
    let mut is_empty = true;
    stored.scan(|_, _| {
        is_empty = false;
        Ok(())
    })?;
    if is_empty {
        return Ok(());
    }
    let (_, changes) =
        Catalog::open(&mut stored, 1, &Default::default()).context("cannot load its catalog")?;
    let mut topology = Topology::default();
    changes.iter().for_each(|change| topology.apply(change));
    let losses = Vec::from_iter(losses_by_upgrade(&topology));
    ensure!(
        losses.is_empty(),
        "this version applies policies as RabbitMQ does, and these queues could drop messages that \
         0.1.0 kept: {}. Nothing was changed. Start 0.1.0, change or delete those policies, and \
         upgrade again; or accept the loss by writing 2 into the folder's `format` file",
        losses.join("; ")
    );
    Ok(())
}
