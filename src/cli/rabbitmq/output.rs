//! A command's result, in the forms that RabbitMQ's formatters give it.

use anyhow::Result;
use comfy_table::presets;
use serde_json::{Value, json};

use crate::base::text::harmless;
use crate::cli::manage::output::field;
use crate::cli::stdout::print;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Format {
    Table,
    PrettyTable,
    Csv,
    Json,
}

pub(super) enum Output {
    Nothing,
    /// It is printed even with `--quiet`.
    Message(String),
    /// The same content as lines and as JSON.
    Report(Vec<String>, Value),
    Table(Table),
    /// Only JSON names its columns.
    BareTable(Table),
    /// The command has written to stdout itself.
    Written,
}

pub(super) struct Table {
    pub headings: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

#[derive(Clone)]
pub(super) enum Cell {
    Plain(Value),
    /// Shown as JSON, which is a string even within JSON.
    Document(Value),
    /// An AMQP table, which RabbitMQ shows as Erlang's terms.
    Arguments(Value),
}

impl Output {
    /// Each column is a field of the items, or `HEADING=FIELD`. A `*` after it makes it a document.
    pub(super) fn table(items: &[Value], columns: &str) -> Self {
        let columns = columns.split(' ').map(|column| {
            let name = column.trim_end_matches('*');
            let (heading, path) = name.split_once('=').unwrap_or((name, name));
            (heading, path, if name == column { Cell::Plain } else { Cell::Document })
        });
        let row =
            |item| columns.clone().map(|(_, path, cell)| cell(field(item, path).clone())).collect();
        let headings = columns.clone().map(|(heading, ..)| heading.into()).collect();
        Self::Table(Table { headings, rows: items.iter().map(row).collect() })
    }

    /// For the table that RabbitMQ prints without them.
    pub(super) fn without_headings(self) -> Self {
        if let Self::Table(table) = self { Self::BareTable(table) } else { self }
    }

    pub(super) fn document(value: Value) -> Self {
        Self::Report(vec![value.to_string()], value)
    }
}

pub(super) fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(text)).join(", ")),
        Value::Object(fields) => text(
            &fields.iter().map(|(name, value)| format!("{{{name}, {}}}", text(value))).collect(),
        ),
        plain => plain.to_string(),
    }
}

fn erlang(value: &Value) -> String {
    let items: Vec<_> = match value {
        Value::Array(items) => items.iter().map(erlang).collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| format!("{{{},{}}}", json!(name), erlang(value)))
            .collect(),
        plain => return plain.to_string(),
    };
    format!("[{}]", items.join(","))
}

/// A value's AMQP type, and then the value.
fn typed(value: &Value) -> [Value; 2] {
    let (kind, value) = match value {
        Value::Null => ("void", Value::Null),
        Value::Bool(_) => ("bool", value.clone()),
        Value::Number(number) => (if number.is_f64() { "double" } else { "long" }, value.clone()),
        Value::String(_) => ("longstr", value.clone()),
        Value::Array(items) => ("array", items.iter().map(|it| json!(typed(it))).collect()),
        Value::Object(fields) => {
            let entry = |(name, value)| {
                let [kind, value] = typed(value);
                json!([name, kind, value])
            };
            ("table", fields.iter().map(entry).collect())
        }
    };
    [kind.into(), value]
}

impl Cell {
    fn text(&self) -> String {
        let text = match self {
            Self::Plain(value) => text(value),
            Self::Document(value) => value.to_string(),
            Self::Arguments(value) => erlang(value),
        };
        harmless(&text).into()
    }

    fn json(&self) -> Value {
        match self {
            Self::Plain(Value::Null) => "".into(),
            Self::Plain(value) => value.clone(),
            Self::Document(value) => value.to_string().into(),
            Self::Arguments(value) => typed(value)[1].take(),
        }
    }
}

impl Table {
    fn json_lines(&self) -> Vec<String> {
        let object = |row: &Vec<Cell>| {
            let fields = self
                .headings
                .iter()
                .zip(row)
                .map(|(name, cell)| format!("{}:{}", json!(name), cell.json()));
            format!("{{{}}}", Vec::from_iter(fields).join(","))
        };
        let objects = Vec::from_iter(self.rows.iter().map(object));
        vec![if objects.is_empty() {
            "[]".into()
        } else {
            format!("[\n{}\n]", objects.join("\n,"))
        }]
    }

    /// As in RabbitMQ, a table without rows has no heading either.
    fn lines(&self, format: Format, has_headings: bool) -> Vec<String> {
        let headings = (has_headings && !self.rows.is_empty()).then(|| self.headings.clone());
        let rows = self.rows.iter().map(|row| Vec::from_iter(row.iter().map(Cell::text)));
        let rows = headings.into_iter().chain(rows);
        match format {
            Format::Json => self.json_lines(),
            Format::Table => rows.map(|row| row.join("\t")).collect(),
            Format::Csv => {
                let quoted = |cell: &String| format!("\"{}\"", cell.replace('"', "\"\""));
                rows.map(|row| Vec::from_iter(row.iter().map(quoted)).join(",")).collect()
            }
            Format::PrettyTable if self.rows.is_empty() => Vec::new(),
            Format::PrettyTable => {
                let mut table = comfy_table::Table::new();
                table.load_style(presets::UTF8_FULL);
                table.add_rows(rows).lines().collect()
            }
        }
    }
}

pub(super) struct Printer {
    pub format: Format,
    pub is_quiet: bool,
    pub has_headings: bool,
}

fn print_lines(lines: &[String]) -> Result<()> {
    print(|out| lines.iter().try_for_each(|line| writeln!(out, "{line}")))
}

impl Printer {
    pub(super) fn announce(&self, text: &str) -> Result<()> {
        let is_for_people = matches!(self.format, Format::Table | Format::PrettyTable);
        if self.is_quiet || !is_for_people { Ok(()) } else { print_lines(&[harmless(text).into()]) }
    }

    pub(super) fn print(&self, output: Output, node: &str) -> Result<()> {
        print_lines(&match (output, self.format) {
            (Output::Table(table), format) => table.lines(format, self.has_headings),
            (Output::BareTable(table), format) => table.lines(format, false),
            (Output::Nothing, Format::Json) => {
                vec![json!({"result": "ok", "node": node}).to_string()]
            }
            (Output::Message(text), Format::Json) => {
                vec![json!({"result": "ok", "node": node, "message": text}).to_string()]
            }
            (Output::Report(_, json), Format::Json) => vec![json.to_string()],
            (Output::Nothing | Output::Written, _) => Vec::new(),
            (Output::Message(text), _) => vec![harmless(&text).into()],
            (Output::Report(lines, _), _) => lines.iter().map(|it| harmless(it).into()).collect(),
        })
    }
}
