//! `rabbitmq-plugins`. What leveret has of the plugins is built in, so this only keeps their list,
//! and refuses the others. It needs no running broker.

use std::collections::BTreeSet;

use anyhow::{Error, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::exit::Code;
use super::node::Node;
use super::output::Output;
use crate::cli::config::rabbitmq::plugins::{self, BUILT_IN, MANAGEMENT, PROMETHEUS};
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;
use crate::topology::Pattern;

/// List and enable the plugins of RabbitMQ that are built into leveret
#[derive(Args)]
pub(super) struct Plugins {
    #[command(subcommand)]
    command: Command,
    // No command here asks the broker, so these change nothing.
    #[arg(long, global = true, hide = true)]
    offline: bool,
    #[arg(long, global = true, hide = true)]
    online: bool,
}

#[derive(Args)]
struct Names {
    plugins: Vec<String>,
    #[arg(long)]
    all: bool,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
enum Command {
    /// List them
    List {
        #[arg(default_value = ".*")]
        pattern: String,
        /// Only their names
        #[arg(long, short)]
        minimal: bool,
        /// Only those that were enabled by name
        #[arg(long, short = 'E')]
        enabled: bool,
        /// All that are running, which all are
        #[arg(long = "implicitly-enabled", short = 'e')]
        implicitly_enabled: bool,
        #[arg(long, short, hide = true)]
        verbose: bool,
    },
    /// Add to the list of enabled plugins
    Enable(Names),
    /// Remove from it
    Disable(Names),
    /// Replace it
    Set(Names),
    /// Fail unless all of these are built in
    IsEnabled {
        #[arg(required = true)]
        plugins: Vec<String>,
    },
}

impl Names {
    fn chosen(self) -> BTreeSet<String> {
        let all = BUILT_IN.iter().filter(|_| self.all).map(|it| (*it).into());
        let given =
            self.plugins.iter().flat_map(|it| it.split([',', ' '])).filter(|it| !it.is_empty());
        all.chain(given.map(Into::into)).collect()
    }
}

fn missing<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names = names.into_iter().map(String::as_str);
    Vec::from_iter(names.filter(|it| !BUILT_IN.contains(it))).join(", ")
}

fn list(
    enabled: &BTreeSet<String>,
    pattern: &str,
    is_minimal: bool,
    only_named: bool,
) -> Result<Output> {
    let pattern = Pattern::new(pattern).map_err(Error::msg)?;
    let is_shown = |name: &&&str| {
        pattern.matches(name.as_bytes()) && (!only_named || enabled.contains(**name))
    };
    let names = Vec::from_iter(BUILT_IN.iter().filter(is_shown));
    let width = names.iter().map(|it| it.len()).max().unwrap_or(0);
    let line = |name: &&&str| match (is_minimal, enabled.contains(**name)) {
        (true, _) => (**name).into(),
        (false, is_named) => {
            format!("[{}*] {name:width$} {RABBITMQ_LEVEL}", if is_named { 'E' } else { 'e' })
        }
    };
    let record = |name: &&&str| {
        let how = if enabled.contains(**name) { "enabled" } else { "implicit" };
        json!({"name": name, "enabled": how, "running": true, "version": RABBITMQ_LEVEL})
    };
    let json = json!({"status": "running", "plugins": Vec::from_iter(names.iter().map(record))});
    Ok(Output::Report(names.iter().map(line).collect(), json))
}

impl Plugins {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let (file, name) =
            (node.installation()?.plugins_file(node.config())?, node.expected_name());
        let before = plugins::read(&file)?;
        let after = match self.command {
            Command::List { pattern, minimal, enabled, implicitly_enabled, .. } => {
                node.announce(format_args!("Listing plugins with pattern \"{pattern}\" ..."))?;
                if !minimal {
                    node.announce(" Configured: E = explicitly enabled; e = implicitly enabled")?;
                    node.announce(format_args!(" | Status: * = running on {name}"))?;
                    node.announce(" |/")?;
                }
                return list(&before, &pattern, minimal, enabled && !implicitly_enabled);
            }
            Command::IsEnabled { plugins } => {
                let (all, missing) = (plugins.join(", "), missing(&plugins));
                node.announce(format_args!("Asking node {name} if plugin {all} is enabled..."))?;
                ensure!(missing.is_empty(), "Plugin {missing} is not enabled on node {name}");
                return Ok(Output::Message(format!("Plugin {all} is enabled on node {name}")));
            }
            Command::Enable(names) => &before | &names.chosen(),
            Command::Disable(names) if names.all => BTreeSet::new(),
            Command::Disable(names) => &before - &names.chosen(),
            Command::Set(names) => names.chosen(),
        };
        let missing = missing(after.difference(&before));
        if !missing.is_empty() {
            let known = BUILT_IN.join(", ");
            return Err(Code::Software
                .because(format_args!("leveret does not have {missing}. It has {known}")));
        }
        let mut lines = vec!["The following plugins have been configured:".to_owned()];
        lines.extend(after.iter().map(|it| format!("  {it}")));
        for (verb, changed) in [("enabled", &after - &before), ("disabled", &before - &after)] {
            lines.extend(
                changed.first().map(|_| format!("The following plugins have been {verb}:")),
            );
            lines.extend(changed.iter().map(|it| format!("  {it}")));
        }
        if after == before {
            lines.push("Plugin configuration unchanged.".into());
        } else {
            plugins::write(&file, &after)?;
        }
        if after.symmetric_difference(&before).any(|it| it == MANAGEMENT || it == PROMETHEUS) {
            lines.push("Ports open and close when rabbitmq-server starts again.".into());
        }
        Ok(Output::Report(lines, json!({"result": "ok", "set": after})))
    }
}
