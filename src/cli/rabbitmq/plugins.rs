//! `rabbitmq-plugins`. What leveret has of the plugins is built in, so this only keeps their list,
//! and refuses the others. It needs no running broker.

use std::collections::BTreeSet;

use anyhow::{Error, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::exit::Code;
use super::node::Node;
use super::output::Output;
use crate::cli::config::rabbitmq::plugins::{self, BUILT_IN, SWITCHED};
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;
use crate::topology::Pattern;

/// List and enable the plugins of RabbitMQ that are built into leveret
#[derive(Args)]
pub(super) struct Plugins {
    #[command(subcommand)]
    command: Command,
    // The broker is asked whenever it runs, so these change nothing.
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
        /// Those, and all others that are running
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
    /// Fail unless all of these are running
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

fn missing<'a>(
    names: impl IntoIterator<Item = &'a String>,
    is_there: impl Fn(&str) -> bool,
) -> String {
    let names = names.into_iter().map(String::as_str);
    Vec::from_iter(names.filter(|it| !is_there(it))).join(", ")
}

/// The plugins that work now, or else those that the next start would have.
fn running(node: &Node, enabled: &BTreeSet<String>) -> BTreeSet<String> {
    let of_broker = || serde_json::from_value(node.record().ok()?["enabled_plugins"].take()).ok();
    let would_run = BUILT_IN.iter().filter(|it| !SWITCHED.contains(it) || enabled.contains(**it));
    of_broker().unwrap_or_else(|| would_run.map(|it| (*it).into()).collect())
}

struct Plugin {
    name: &'static str,
    /// Whether the file has it.
    is_named: bool,
    is_running: bool,
}

impl Plugin {
    /// RabbitMQ's letter and word for how it is enabled.
    fn standing(&self) -> (char, &'static str) {
        match (self.is_named, self.is_running) {
            (true, _) => ('E', "enabled"),
            (false, true) => ('e', "implicit"),
            (false, false) => (' ', "not_enabled"),
        }
    }
}

fn list(plugins: &[Plugin], is_minimal: bool) -> Output {
    let width = plugins.iter().map(|it| it.name.len()).max().unwrap_or(0);
    let line = |it: &Plugin| {
        let (letter, star) = (it.standing().0, if it.is_running { '*' } else { ' ' });
        match is_minimal {
            true => it.name.into(),
            false => format!("[{letter}{star}] {:width$} {RABBITMQ_LEVEL}", it.name),
        }
    };
    let record = |it: &Plugin| json!({"name": it.name, "enabled": it.standing().1, "running": it.is_running, "version": RABBITMQ_LEVEL});
    let json = json!({"status": "running", "plugins": Vec::from_iter(plugins.iter().map(record))});
    Output::Report(plugins.iter().map(line).collect(), json)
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
                let (pattern, running) =
                    (Pattern::new(&pattern).map_err(Error::msg)?, running(node, &before));
                let mut plugins = Vec::from_iter(BUILT_IN.iter().map(|&name| Plugin {
                    name,
                    is_named: before.contains(name),
                    is_running: running.contains(name),
                }));
                plugins.retain(|it| {
                    let is_wanted = if implicitly_enabled { it.is_running } else { !enabled };
                    (is_wanted || it.is_named) && pattern.matches(it.name.as_bytes())
                });
                return Ok(list(&plugins, minimal));
            }
            Command::IsEnabled { plugins } => {
                let (all, running) = (plugins.join(", "), running(node, &before));
                let missing = missing(&plugins, |it| running.contains(it));
                node.announce(format_args!("Asking node {name} if plugin {all} is enabled..."))?;
                ensure!(missing.is_empty(), "Plugin {missing} is not enabled on node {name}");
                return Ok(Output::Message(format!("Plugin {all} is enabled on node {name}")));
            }
            Command::Enable(names) => &before | &names.chosen(),
            Command::Disable(names) if names.all => BTreeSet::new(),
            Command::Disable(names) => &before - &names.chosen(),
            Command::Set(names) => names.chosen(),
        };
        let missing = missing(after.difference(&before), |it| BUILT_IN.contains(&it));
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
        if after.symmetric_difference(&before).any(|it| SWITCHED.contains(&it.as_str())) {
            lines.push("This takes effect when rabbitmq-server starts again.".into());
        }
        Ok(Output::Report(lines, json!({"result": "ok", "set": after})))
    }
}
