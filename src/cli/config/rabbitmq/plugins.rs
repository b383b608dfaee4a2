//! RabbitMQ's plugins: those whose work leveret does, and the file `enabled_plugins`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::erlang::Term;
use crate::cli::input;

pub const MANAGEMENT: &str = "rabbitmq_management";
pub const PROMETHEUS: &str = "rabbitmq_prometheus";
pub(super) const EVENT_EXCHANGE: &str = "rabbitmq_event_exchange";
/// It limits which certificates are trusted.
pub(super) const TRUST_STORE: &str = "rabbitmq_trust_store";

/// What these do is built in, whether they are enabled or not. They are in order.
pub const BUILT_IN: &[&str] = &[
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    EVENT_EXCHANGE,
    MANAGEMENT,
    "rabbitmq_management_agent",
    PROMETHEUS,
    "rabbitmq_random_exchange",
    "rabbitmq_web_dispatch",
];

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
