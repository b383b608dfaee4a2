//! The file `enabled_plugins`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::erlang::Term;
pub use crate::admin::plugins::{BUILT_IN, EVENT_EXCHANGE, MANAGEMENT, PROMETHEUS, SWITCHED};
use crate::cli::input;

/// It limits which certificates are trusted.
pub(super) const TRUST_STORE: &str = "rabbitmq_trust_store";

/// Without the file, it is as in RabbitMQ's management image, except that the metrics stay inside.
pub fn read(file: &Path) -> Result<BTreeSet<String>> {
    if !file.exists() {
        return Ok([MANAGEMENT.into()].into());
    }
    let text = input::text(file)?;
    let names = || -> Result<_> {
        let list = Term::of_file(if text.trim().is_empty() { "[]." } else { &text })?;
        list.items()?.iter().map(|it| Ok(it.scalar().context("expected names")?.into())).collect()
    };
    names().map_err(|error| anyhow!("{}, {error:#}", file.display()))
}

/// It is written in place, as it may be mounted by itself.
pub fn write(file: &Path, plugins: &BTreeSet<String>) -> Result<()> {
    let names = Vec::from_iter(plugins.iter().map(String::as_str)).join(",");
    std::fs::write(file, format!("[{names}].\n"))
        .with_context(|| format!("cannot write {}", file.display()))
}
