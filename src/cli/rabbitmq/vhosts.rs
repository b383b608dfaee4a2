//! Vhosts and their limits.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use super::exit::Code;
use super::node::Node;
use super::output::{Output, text};
use super::parameters::{self, object};
use crate::cli::manage::api::Path;
use crate::cli::manage::arguments::name;

#[derive(Args)]
pub(super) struct Vhost {
    #[arg(value_parser = name)]
    name: String,
}

#[derive(Args)]
pub(super) struct Metadata {
    #[command(flatten)]
    target: Vhost,
    #[arg(long)]
    description: Option<String>,
    /// With commas between them
    #[arg(long)]
    tags: Option<String>,
    #[arg(long = "default-queue-type", value_name = "TYPE")]
    default_queue_type: Option<String>,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Make a vhost, unless it is there
    AddVhost(Metadata),
    /// Change what is given of a vhost
    UpdateVhostMetadata(Metadata),
    /// Replace a vhost's tags
    SetVhostTags {
        #[command(flatten)]
        target: Vhost,
        tags: Vec<String>,
    },
    /// Delete a vhost with all its queues and messages
    DeleteVhost(Vhost),
    /// Keep a vhost from being deleted
    EnableVhostDeletionProtection(Vhost),
    /// Let it be deleted again
    DisableVhostDeletionProtection(Vhost),
    /// Copy a vhost's publishes and deliveries to amq.rabbitmq.trace
    TraceOn,
    /// Stop that
    TraceOff,
    /// Replace a vhost's limits, as in {"max-connections": 10, "max-queues": 100}
    SetVhostLimits { definition: String },
    /// Lift all of a vhost's limits
    ClearVhostLimits,
    /// Show a vhost's limits
    ListVhostLimits {
        /// Those of all vhosts
        #[arg(long)]
        global: bool,
    },
}

impl Vhost {
    fn path(&self) -> Path {
        Path::new("vhosts").name(&self.name)
    }

    fn existing(&self, node: &Node) -> Result<Path> {
        node.require_vhost(&self.name, Code::BadData).map(|()| self.path())
    }

    fn protection(&self, node: &Node) -> Result<Path> {
        Ok(self.existing(node)?.name("deletion").name("protection"))
    }
}

impl Metadata {
    fn body(self) -> Value {
        let fields = [
            ("description", self.description),
            ("tags", self.tags),
            ("default_queue_type", self.default_queue_type),
        ];
        fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

fn set_tracing(node: &Node, is_on: bool) -> Result<Output> {
    let (vhost, [verb, state]) =
        (node.vhost(), if is_on { ["Starting", "enabled"] } else { ["Stopping", "disabled"] });
    node.announce(format_args!("{verb} tracing for vhost \"{vhost}\" ..."))?;
    node.api()?.put(node.in_vhost("vhosts")?, json!({"tracing": is_on}))?;
    Ok(Output::Message(format!("Trace {state} for vhost {vhost}")))
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let (api, vhost) = (node.api()?, node.vhost());
        match self {
            Self::AddVhost(metadata) => {
                node.announce(format_args!("Adding vhost \"{}\" ...", metadata.target.name))?;
                if api.find(metadata.target.path())?.is_none() {
                    api.put(metadata.target.path(), metadata.body())?;
                }
            }
            Self::UpdateVhostMetadata(metadata) => {
                node.announce(format_args!(
                    "Updating metadata of vhost \"{}\" ...",
                    metadata.target.name
                ))?;
                api.put(metadata.target.existing(node)?, metadata.body())?;
            }
            Self::SetVhostTags { target, tags } => {
                let (name, tags) = (&target.name, Value::from(tags));
                node.announce(format_args!(
                    "Setting tags for virtual host \"{name}\" to {} ...",
                    text(&tags)
                ))?;
                api.put(target.existing(node)?, json!({"tags": tags}))?;
            }
            Self::DeleteVhost(target) => {
                node.announce(format_args!("Deleting vhost \"{}\" ...", target.name))?;
                if api.get::<Value>(target.existing(node)?)?["protected_from_deletion"] == true {
                    return Err(Code::BadData.because(
                        "Cannot delete this virtual host: it is protected from deletion",
                    ));
                }
                api.delete(target.path())?;
            }
            Self::EnableVhostDeletionProtection(target) => {
                let name = &target.name;
                node.announce(format_args!(
                    "Protecting virtual host \"{name}\" from removal by updating its metadata..."
                ))?;
                api.post(target.protection(node)?, Map::new().into())?;
            }
            Self::DisableVhostDeletionProtection(target) => {
                let name = &target.name;
                node.announce(format_args!(
                    "Removing deletion protection from virtual host \"{name}\" by updating its metadata..."
                ))?;
                api.delete(target.protection(node)?)?;
            }
            Self::TraceOn => return set_tracing(node, true),
            Self::TraceOff => return set_tracing(node, false),
            Self::SetVhostLimits { definition } => {
                node.announce(format_args!(
                    "Setting vhost limits to \"{definition}\" for vhost \"{vhost}\" ..."
                ))?;
                parameters::set(node, parameters::LIMITS, "limits", object(&definition)?)?;
            }
            Self::ClearVhostLimits => {
                node.announce(format_args!("Clearing vhost \"{vhost}\" limits ..."))?;
                parameters::clear(node, parameters::LIMITS, "limits")?;
            }
            Self::ListVhostLimits { global: true } => {
                node.announce("Listing limits for all vhosts ...")?;
                return Ok(Output::table(
                    &node.list(Path::new("vhost-limits"))?,
                    "vhost limits=value*",
                ));
            }
            Self::ListVhostLimits { global: false } => {
                node.announce(format_args!("Listing limits for vhost \"{vhost}\" ..."))?;
                return Ok(match node.list(node.in_vhost("vhost-limits")?)?.pop() {
                    Some(mut found) => Output::document(found["value"].take()),
                    None => Output::Report(vec![String::new()], json!({})),
                });
            }
        }
        Ok(Output::Nothing)
    }
}
