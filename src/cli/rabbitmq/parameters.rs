//! Policies, parameters, and whole files of definitions.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::exit::Code;
use super::node::Node;
use super::output::Output;
use crate::admin::check_lossless_json;
use crate::cli::input;
use crate::cli::manage::api::{Path, if_found};
use crate::cli::manage::arguments::name;
use crate::cli::manage::definitions;

pub(super) const LIMITS: &str = "vhost-limits";
const POLICY_COLUMNS: &str = "vhost name pattern apply-to definition* priority";

#[derive(Args)]
pub(super) struct Named {
    #[arg(value_parser = name)]
    name: String,
}

#[derive(Args)]
pub(super) struct Policy {
    #[command(flatten)]
    target: Named,
    /// A regular expression for the names that it applies to
    pattern: String,
    /// As JSON, such as {"max-length": 1000}
    definition: String,
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i64,
    #[arg(long = "apply-to", default_value = "all", value_name = "KIND")]
    apply_to: String,
}

#[derive(Args)]
pub(super) struct Parameter {
    /// vhost-limits or operator_policy
    #[arg(value_parser = name)]
    component: String,
    #[command(flatten)]
    target: Named,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Make or replace a policy
    SetPolicy(Policy),
    /// Delete a policy
    ClearPolicy(Named),
    /// List a vhost's policies
    ListPolicies,
    /// Make or replace an operator policy
    SetOperatorPolicy(Policy),
    /// Delete an operator policy
    ClearOperatorPolicy(Named),
    /// List a vhost's operator policies
    ListOperatorPolicies,
    /// Set a vhost's parameter to a JSON value
    SetParameter {
        #[command(flatten)]
        parameter: Parameter,
        value: String,
    },
    /// Delete a vhost's parameter
    ClearParameter(Parameter),
    /// List a vhost's parameters
    ListParameters,
    /// Keep a JSON value in the broker
    SetGlobalParameter {
        #[command(flatten)]
        target: Named,
        value: String,
    },
    /// Delete one
    ClearGlobalParameter(Named),
    /// List them
    ListGlobalParameters,
    /// Name the cluster
    SetClusterName(Named),
    /// Write the definitions to a file, or to stdout for -
    ExportDefinitions {
        file: PathBuf,
        #[arg(long, value_parser = ["json"])]
        format: Option<String>,
    },
    /// Add the definitions of a file, or of stdin. It returns when they are there
    ImportDefinitions {
        #[arg(default_value = "-")]
        file: PathBuf,
        #[arg(long, value_parser = ["json"])]
        format: Option<String>,
    },
}

pub(super) fn document(text: &str) -> Result<Value> {
    let value = serde_json::from_str(text).context("Could not parse JSON document")?;
    check_lossless_json(text)?;
    Ok(value)
}

pub(super) fn object(text: &str) -> Result<Value> {
    let value = document(text)?;
    ensure!(value.is_object(), "expected a JSON object");
    Ok(value)
}

fn parameter_path(node: &Node, component: &str, name: &str) -> Result<Path> {
    node.require_vhost(node.vhost(), Code::BadData)?;
    Ok(Path::new("parameters").name(component).name(node.vhost()).name(name))
}

pub(super) fn set(node: &Node, component: &str, name: &str, value: Value) -> Result<()> {
    node.api()?.put(parameter_path(node, component, name)?, json!({"value": value}))
}

pub(super) fn clear(node: &Node, component: &str, name: &str) -> Result<()> {
    delete(node, parameter_path(node, component, name)?)
}

fn delete(node: &Node, path: Path) -> Result<()> {
    if_found(node.api()?.delete(path))?.context("Parameter does not exist")
}

impl Policy {
    fn put(self, node: &Node, what: &str, collection: &str) -> Result<()> {
        let Self { target: Named { name }, pattern, definition, priority, apply_to } = self;
        node.announce(format_args!(
            "Setting {what} \"{name}\" for pattern \"{pattern}\" to \"{definition}\" with priority \"{priority}\" for vhost \"{}\" ...",
            node.vhost()
        ))?;
        let body = json!({"pattern": pattern, "definition": object(&definition)?, "priority": priority, "apply-to": apply_to});
        node.api()?.put(node.in_vhost(collection)?.name(&name), body)
    }
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let (api, vhost) = (node.api()?, node.vhost());
        match self {
            Self::SetPolicy(policy) => policy.put(node, "policy", "policies")?,
            Self::ClearPolicy(Named { name }) => {
                node.announce(format_args!("Clearing policy \"{name}\" on vhost \"{vhost}\" ..."))?;
                delete(node, node.in_vhost("policies")?.name(&name))?;
            }
            Self::ListPolicies => {
                node.announce(format_args!("Listing policies for vhost \"{vhost}\" ..."))?;
                return Ok(Output::table(&node.list(node.in_vhost("policies")?)?, POLICY_COLUMNS));
            }
            Self::SetOperatorPolicy(policy) => {
                policy.put(node, "operator policy override", "operator-policies")?
            }
            Self::ClearOperatorPolicy(Named { name }) => {
                node.announce(format_args!(
                    "Clearing operator policy \"{name}\" on vhost \"{vhost}\" ..."
                ))?;
                delete(node, node.in_vhost("operator-policies")?.name(&name))?;
            }
            Self::ListOperatorPolicies => {
                node.announce(format_args!(
                    "Listing operator policy overrides for vhost \"{vhost}\" ..."
                ))?;
                return Ok(Output::table(
                    &node.list(node.in_vhost("operator-policies")?)?,
                    POLICY_COLUMNS,
                ));
            }
            Self::SetParameter {
                parameter: Parameter { component, target: Named { name } },
                value,
            } => {
                node.announce(format_args!(
                    "Setting runtime parameter \"{name}\" for component \"{component}\" to \"{value}\" in vhost \"{vhost}\" ..."
                ))?;
                set(node, &component, &name, document(&value)?)?;
            }
            Self::ClearParameter(Parameter { component, target: Named { name } }) => {
                node.announce(format_args!(
                    "Clearing runtime parameter \"{name}\" for component \"{component}\" on vhost \"{vhost}\" ..."
                ))?;
                clear(node, &component, &name)?;
            }
            Self::ListParameters => {
                node.announce(format_args!(
                    "Listing runtime parameters for vhost \"{vhost}\" ..."
                ))?;
                node.require_vhost(vhost, Code::BadData)?;
                let mut all = node.list(Path::new("parameters"))?;
                all.retain(|it| it["vhost"] == vhost);
                return Ok(Output::table(&all, "component name value*"));
            }
            Self::SetGlobalParameter { target: Named { name }, value } => {
                node.announce(format_args!(
                    "Setting global runtime parameter \"{name}\" to \"{value}\" ..."
                ))?;
                api.put(
                    Path::new("global-parameters").name(&name),
                    json!({"value": document(&value)?}),
                )?;
            }
            Self::ClearGlobalParameter(Named { name }) => {
                node.announce(format_args!("Clearing global runtime parameter \"{name}\" ..."))?;
                delete(node, Path::new("global-parameters").name(&name))?;
            }
            Self::ListGlobalParameters => {
                node.announce("Listing global runtime parameters ...")?;
                return Ok(Output::table(
                    &node.list(Path::new("global-parameters"))?,
                    "name value*",
                ));
            }
            Self::SetClusterName(Named { name }) => {
                node.announce(format_args!("Setting cluster name to {name} ..."))?;
                api.put(Path::new("cluster-name"), json!({"name": name}))?;
            }
            Self::ExportDefinitions { file, .. } => {
                if file == *"-" {
                    return definitions::export_to(None, api, None).map(|()| Output::Written);
                }
                node.announce(format_args!(
                    "Exporting definitions in JSON to a file at \"{}\" ...",
                    file.display()
                ))?;
                definitions::export_to(Some(file), api, None)?;
            }
            Self::ImportDefinitions { file, .. } => {
                let text = input::text(&file)
                    .map_err(|it| Code::BadData.because(format_args!("{it:#}")))?;
                node.announce(format_args!(
                    "Importing definitions in JSON from a file at \"{}\" ...",
                    file.display()
                ))?;
                definitions::print_skipped(&definitions::import_text(&text, api, None)?);
                node.announce("Successfully imported the definitions.")?;
            }
        }
        Ok(Output::Nothing)
    }
}
