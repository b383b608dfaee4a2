//! Fetching an object or a list from the API, and printing it.

use anyhow::{Context, Result};
use serde_json::Value;

use super::api::{Api, Path};
use super::arguments::Order;
use super::output::{Column, cell, histogram, print_json, print_pairs, print_rows};
use crate::cli::stdout::print;

pub(super) struct Client {
    pub api: Api,
    /// Whether to print JSON in place of tables.
    pub json: bool,
}

impl Client {
    pub fn list(&self, path: Path, columns: &[Column]) -> Result<()> {
        if self.json {
            // As the broker sent it: a long list is too large to be worth taking apart.
            let list: Box<serde_json::value::RawValue> = self.api.get(path)?;
            return print(|out| writeln!(out, "{list}"));
        }
        let fields: Vec<_> = columns.iter().map(|(_, field)| *field).collect();
        let items: Vec<Value> = self.api.get(path.query("columns", &fields.join(",")))?;
        print_rows(&items, columns)
    }

    pub fn list_sorted(&self, path: Path, order: &Order, columns: &[Column]) -> Result<()> {
        let Some(wanted) = &order.sort else { return self.list(path, columns) };
        let found = columns.iter().find(|(heading, _)| heading.eq_ignore_ascii_case(wanted));
        let (_, field) = found.with_context(|| {
            let headings = Vec::from_iter(columns.iter().map(|(heading, _)| *heading));
            format!("--sort takes one of {}", headings.join(", "))
        })?;
        self.list(
            path.query("sort", field).query("sort_reverse", &order.reverse.to_string()),
            columns,
        )
    }

    pub fn show(&self, path: Path) -> Result<()> {
        let object: serde_json::Map<_, _> = self.api.get(path)?;
        if self.json {
            return print_json(&object);
        }
        // Rates and lists of other objects are for `--json`.
        let is_brief = |name: &str| !name.ends_with("_details") && name != "message_stats";
        let fields = object.iter().filter(|(name, _)| is_brief(name));
        print_pairs(fields.map(|(name, value)| match name.as_str() {
            name @ "time_in_queue" => (name, histogram(value)),
            name => (name, cell(value)),
        }))
    }
}
