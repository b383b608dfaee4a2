//! The arguments that several commands share.

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Map, Value};

use super::api;

/// Which vhost to look at.
#[derive(Args)]
pub struct Scope {
    /// Only this vhost [default: all]
    #[arg(long, short = 'p', value_parser = name)]
    pub(super) vhost: Option<String>,
}

/// The order of a list.
#[derive(Args)]
pub struct Order {
    /// Sort by the column with this heading, in any case
    #[arg(long, value_name = "COLUMN")]
    pub(super) sort: Option<String>,
    /// Put the largest first
    #[arg(long, requires = "sort")]
    pub(super) reverse: bool,
}

/// Which vhost to list, and in what order.
#[derive(Args)]
pub struct Listing {
    #[command(flatten)]
    pub(super) scope: Scope,
    #[command(flatten)]
    pub(super) order: Order,
}

/// Something in a vhost.
#[derive(Args)]
pub struct Named {
    #[arg(value_parser = name)]
    pub(super) name: String,
    #[arg(long, short = 'p', default_value = "/", value_parser = name)]
    pub(super) vhost: String,
}

impl Scope {
    pub(super) fn path(&self, kind: &str) -> api::Path {
        api::Path::new(kind).within(self.vhost.as_deref())
    }

    /// For the kinds whose path begins with the vhost.
    pub(super) fn below_vhost(&self, kind: &str) -> api::Path {
        match &self.vhost {
            Some(vhost) => api::Path::new("vhosts").name(vhost).name(kind),
            None => api::Path::new(kind),
        }
    }
}

impl Named {
    pub(super) fn path(&self, kind: &str) -> api::Path {
        api::Path::new(kind).name(&self.vhost).name(&self.name)
    }
}

/// In a URL, an empty name or one of dots could address the collection above it. A script's unset
/// variable must not delete that.
pub fn name(text: &str) -> Result<String> {
    anyhow::ensure!(!matches!(text, "" | "." | ".."), "this cannot be a name in a URL");
    Ok(text.into())
}

#[derive(Clone)]
pub struct KeyValue {
    pub key: String,
    pub value: Value,
}

fn split_pair(text: &str) -> Result<(&str, &str)> {
    text.split_once('=').context("write KEY=VALUE")
}

/// Parses `KEY=VALUE`. The value is JSON if it can be, and else a string.
pub(super) fn pair(text: &str) -> Result<KeyValue> {
    let (key, value) = split_pair(text)?;
    let Ok(json) = serde_json::from_str(value) else { return text_pair(text) };
    crate::admin::check_lossless_json(value)?;
    Ok(KeyValue { key: key.into(), value: json })
}

/// Parses `KEY=VALUE` with the value as a string, so that an id of digits stays text. The broker
/// reads a numeric property from text too.
pub(super) fn text_pair(text: &str) -> Result<KeyValue> {
    split_pair(text).map(|(key, value)| KeyValue { key: key.into(), value: value.into() })
}

pub(super) fn object(pairs: Vec<KeyValue>) -> Map<String, Value> {
    pairs.into_iter().map(|it| (it.key, it.value)).collect()
}
