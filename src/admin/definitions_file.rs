//! The definitions file that is imported at each start.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::api::import;
use super::broker::Broker;
use crate::topology::UserDef;

/// It is read once, so that the settings follow from the same bytes as are imported.
pub struct DefinitionsFile {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl DefinitionsFile {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        Ok(Self { path: path.into(), bytes: bytes? })
    }

    /// Whether it defines guest with the password that everybody knows.
    pub fn defines_known_guest(&self) -> bool {
        let guest = UserDef::GUEST.as_bytes();
        import::users(&self.bytes).any(|it| *it.name == *guest && it.password.matches(guest))
    }

    pub(super) async fn import(self, broker: &Arc<Broker>) -> Result<()> {
        let import = async {
            broker.subscribe().await?;
            import::import(broker, &self.bytes, None, None).await
        };
        let outcome = import.await.map(drop).map_err(|failure| anyhow!(failure.reason));
        outcome.with_context(|| format!("cannot import {}", self.path.display()))
    }
}
