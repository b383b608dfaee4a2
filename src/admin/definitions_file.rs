//! The definitions file that is imported at each start, or a folder of them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::api::import;
use super::broker::Broker;
use super::failure::Failure;
use crate::topology::UserDef;

/// The global parameter in which RabbitMQ too keeps the digest of what it has imported.
const DIGEST_PARAMETER: &str = "imported_definition_hash_value";

/// It is read once, so that the settings follow from the same bytes as are imported.
pub struct DefinitionsFile {
    /// Each path and its bytes, in the order in which they are imported.
    files: Vec<(PathBuf, Vec<u8>)>,
    /// Set if they are imported only when this changes.
    digest: Option<String>,
}

/// By name. Hidden files are left out, as editors and Kubernetes keep their own there.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") && !entry.path().is_dir() {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

impl DefinitionsFile {
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |path: &Path| format!("cannot read {}", path.display());
        let paths = match path.is_dir() {
            true => files_in(path).with_context(|| unreadable(path))?,
            false => vec![path.into()],
        };
        let read = |path: PathBuf| {
            let bytes = std::fs::read(&path).with_context(|| unreadable(&path))?;
            Ok((path, bytes))
        };
        Ok(Self { files: paths.into_iter().map(read).collect::<Result<_>>()?, digest: None })
    }

    pub fn skipped_if_unchanged(self) -> Self {
        let hasher = self.files.iter().fold(Sha256::new(), |it, (_, bytes)| it.chain_update(bytes));
        Self { digest: Some(BASE64_STANDARD.encode(hasher.finalize())), ..self }
    }

    /// Whether it defines guest with the password that everybody knows.
    pub fn defines_known_guest(&self) -> bool {
        let guest = UserDef::GUEST.as_bytes();
        let mut users = self.files.iter().flat_map(|(_, bytes)| import::users(bytes));
        users.any(|it| *it.name == *guest && it.password.matches(guest))
    }

    pub(super) async fn import(self, broker: &Arc<Broker>) -> Result<()> {
        let reason = |failure: Failure| anyhow!(failure.reason);
        broker.subscribe().await.map_err(reason)?;
        if self.digest.is_some() && self.digest == broker.db().text_parameter(DIGEST_PARAMETER) {
            tracing::info!("the definitions have not changed, so they are not imported");
            return Ok(());
        }
        for (path, bytes) in self.files {
            let outcome = import::import(broker, &bytes, None).await.map_err(reason);
            outcome.with_context(|| format!("cannot import {}", path.display()))?;
        }
        let Some(digest) = self.digest else { return Ok(()) };
        broker.set_text_parameter(DIGEST_PARAMETER, digest).await.map_err(reason)
    }
}
