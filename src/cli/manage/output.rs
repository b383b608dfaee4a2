//! The API's answers, as tables for people or JSON for scripts.

use std::time::Duration;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

use crate::base::text::harmless;
use crate::cli::stdout::print;

/// The width of a bar that stands for all messages.
const BAR_CHARS: u64 = 30;

/// A heading, and the API's field under it.
pub type Column = (&'static str, &'static str);

/// A value as text that is safe to show in a terminal.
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

/// The items of a JSON array. Any other value has none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A field in a list, where an age is easier to take in with its unit.
fn list_cell(name: &str, value: &Value) -> String {
    match value.as_u64().filter(|_| name.ends_with("_age_ms")) {
        Some(0) => String::new(),
        Some(ms) => duration(ms),
        None if name.ends_with(".rate") => format!("{:.0}", value.as_f64().unwrap_or(0.0)),
        None => cell(value),
    }
}

pub fn field<'a>(object: &'a Value, dotted: &str) -> &'a Value {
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
    let row =
        |item| fields.iter().map(|name| list_cell(name, field(item, name))).collect::<Vec<_>>();
    let mut table = Table::new();
    table.set_header(columns.iter().map(|(heading, _)| heading));
    table.add_rows(items.iter().map(row));
    for (column, _) in table.column_iter_mut().zip(numeric).filter(|(_, is)| *is) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    print_table(&mut table)
}

pub(super) fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// Writes a time with its two largest units, such as `3m 20s`.
pub(super) fn duration(ms: u64) -> String {
    let whole = humantime::format_duration(Duration::from_millis(ms)).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Draws a queue's `time_in_queue`: a summary, and then
/// a bar for each bucket from the first to the last that has any.
pub(super) fn histogram(time_in_queue: &Value) -> String {
    let (count, buckets) = (number(&time_in_queue["count"]), items(&time_in_queue["buckets"]));
    let Some(mean_ms) = number(&time_in_queue["sum_ms"]).checked_div(count) else {
        return "nothing delivered yet".into();
    };
    let [median, p99] = ["p50_ms", "p99_ms"].map(|it| duration(number(&time_in_queue[it])));
    let mean = duration(mean_ms);
    let mut lines = vec![format!("{count} delivered; mean {mean}, median {median}, 99% {p99}")];
    let is_used = |bucket: &Value| number(&bucket["count"]) > 0;
    let end = buckets.iter().rposition(is_used).map_or(0, |last| last + 1);
    for bucket in buckets[..end].iter().skip_while(|it| !is_used(it)) {
        let bound = bucket["le_ms"].as_u64();
        let bound = bound.map_or("longer".into(), |ms| format!("to {}", duration(ms)));
        let own = number(&bucket["count"]);
        let bar = "#".repeat((own.min(count) * BAR_CHARS).div_ceil(count) as usize);
        lines.push(format!("{bound:<11}{own:>12} {bar}"));
    }
    lines.join("\n")
}
