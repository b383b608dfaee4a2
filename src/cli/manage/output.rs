//! The API's answers, as tables for people or JSON for scripts.

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

use super::Client;
use super::api::Path;
use super::inspect::{duration, histogram};
use crate::base::text::harmless;
use crate::cli::print;

/// A heading, and the API's field under it.
pub type Column = (&'static str, &'static str);

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => harmless(text).into(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        Value::Object(fields) => {
            let field = |(name, value): (&String, _)| format!("{}={}", harmless(name), cell(value));
            fields.iter().map(field).collect::<Vec<_>>().join(" ")
        }
        plain => plain.to_string(),
    }
}

/// Of anything but a list, none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A field in a list, where an age is easier to take in with its unit.
fn listed(name: &str, value: &Value) -> String {
    match value.as_u64().filter(|_| name.ends_with("_age_ms")) {
        Some(0) => String::new(),
        Some(ms) => duration(ms),
        None => cell(value),
    }
}

fn field<'a>(object: &'a Value, dotted: &str) -> &'a Value {
    dotted.split('.').fold(object, |value, name| &value[name])
}

fn print_table(table: &mut Table) -> Result<()> {
    table.load_style(presets::NOTHING);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(|out| table.lines().try_for_each(|line| writeln!(out, "{}", line.trim_end())))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)?;
    print(|out| writeln!(out, "{text}"))
}

pub fn print_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> Result<()> {
    let rows = pairs.into_iter().map(|(name, value)| [harmless(name).into(), value]);
    print_table(Table::new().add_rows(rows))
}

pub fn print_rows(items: &[Value], columns: &[Column]) -> Result<()> {
    let fields: Vec<_> = columns.iter().map(|(_, field)| *field).collect();
    let is_numeric = |name| items.iter().any(|item| field(item, name).is_number());
    let numeric: Vec<_> = fields.iter().copied().map(is_numeric).collect();
    let row = |item| fields.iter().map(|name| listed(name, field(item, name))).collect::<Vec<_>>();
    let mut table = Table::new();
    table.set_header(columns.iter().map(|(heading, _)| heading));
    table.add_rows(items.iter().map(row));
    for (column, _) in table.column_iter_mut().zip(numeric).filter(|(_, is)| *is) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    print_table(&mut table)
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
