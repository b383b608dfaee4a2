//! The check that a folder of format 1 passes before anything in it is changed.

use anyhow::{Context, Result, ensure};

use super::database::DatabaseCopy;
use crate::catalog::{Catalog, Storage};
use crate::topology::{Topology, losses_by_upgrade};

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
