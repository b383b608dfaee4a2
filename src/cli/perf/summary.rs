//! Results as tables of text, for the terminal and for the report.

use std::fmt;

use comfy_table::{CellAlignment, presets};
use serde::Serialize;

use super::results::{Run, SeriesPoint, group, median};
use super::units::{bytes, digits, micros, percent, rate};
use crate::load::{Latency, RunOutcome, Verdict};

#[derive(Serialize)]
pub struct TextTable {
    head: Vec<&'static str>,
    rows: Vec<Vec<String>>,
    /// How many columns on the left hold names. The others hold figures.
    names: usize,
}

impl TextTable {
    /// Leaves out columns that are empty in every row.
    fn new(names: usize, rows: Vec<Vec<(&'static str, Option<String>)>>) -> Self {
        let is_used = |column: &usize| rows.iter().any(|row| row[*column].1.is_some());
        let used: Vec<_> = (0..rows.first().map_or(0, Vec::len)).filter(is_used).collect();
        let cells = |row: &Vec<(_, Option<String>)>| {
            used.iter().map(|column| row[*column].1.clone().unwrap_or_default()).collect()
        };
        let head = used.iter().map(|column| rows[0][*column].0).collect();
        Self { head, rows: rows.iter().map(cells).collect(), names }
    }
}

impl fmt::Display for TextTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(&self.head).add_rows(&self.rows);
        for column in table.column_iter_mut().skip(self.names) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        table.fmt(f)
    }
}

type Percentile = (&'static str, fn(&Latency) -> f64);

const PERCENTILES: [Percentile; 6] = [
    ("p50", |latency| latency.p50),
    ("p90", |latency| latency.p90),
    ("p99", |latency| latency.p99),
    ("p99.9", |latency| latency.p99_9),
    ("p99.99", |latency| latency.p99_99),
    ("max", |latency| latency.max),
];

pub fn of_run(run: &Run) -> String {
    let (outcome, workload) = (&run.outcome, &run.outcome.workload);
    let row = |name: &str, count: u64, each_second, latency: &Option<Latency>| {
        let mut row = vec![
            ("", Some(name.to_owned())),
            (
                workload.headline("count", "messages", "messages"),
                Some(count.to_string()).filter(|_| name != "round trip"),
            ),
            ("a second", Option::map(each_second, rate)),
        ];
        row.extend(PERCENTILES.map(|(name, of)| (name, latency.as_ref().map(of).map(micros))));
        (count > 0).then_some(row)
    };
    let round_trips = outcome.round_trip_latency.as_ref().map_or(0, |latency| latency.count);
    let rows = [
        row("published", outcome.published, Some(outcome.publish_rate), &None),
        row("confirmed", outcome.confirmed, Some(outcome.confirm_rate), &outcome.confirm_latency),
        row("nacked", outcome.nacked, None, &None),
        row("returned", outcome.returned, None, &None),
        row("delivered", outcome.delivered, Some(outcome.delivery_rate), &outcome.delivery_latency),
        match workload.churn {
            None => row("round trip", round_trips, None, &outcome.round_trip_latency),
            Some(_) => {
                let each_second = Some(outcome.operation_rate);
                row("operations", outcome.operations, each_second, &outcome.round_trip_latency)
            }
        },
    ];
    let rows: Vec<_> = rows.into_iter().flatten().collect();
    let (name, seconds) = (workload.name(), micros(outcome.seconds * 1e6));
    let mut lines = vec![format!("{name} on {} ({}), {seconds} measured", run.broker, outcome.uri)];
    lines.push(if rows.is_empty() {
        "No message moved.".into()
    } else {
        TextTable::new(1, rows).to_string()
    });
    if let (Some(cpu), Some(resident)) = (broker_cpu(outcome), outcome.broker_resident_bytes) {
        lines.push(format!("Broker: {cpu}, {} resident", bytes(resident)));
    }
    if outcome.generator_busy > 0.0 {
        lines.push(format!("Generator: {} busy", percent(outcome.generator_busy)));
    }
    lines.extend(findings(outcome));
    lines.join("\n")
}

/// The broker's share of a core, and its time for each message or operation.
pub fn broker_cpu(outcome: &RunOutcome) -> Option<String> {
    let unit = outcome.workload.headline("an operation", "a delivery", "a message");
    let each = outcome.broker_nanos_each().map(|nanos| format!(", {} {unit}", micros(nanos / 1e3)));
    Some(format!("{} of a core{}", percent(outcome.broker_cpu?), each.unwrap_or_default()))
}

/// What was checked, what was not, and whatever went wrong.
pub fn findings(outcome: &RunOutcome) -> Vec<String> {
    let (mut passed, mut skipped) = (Vec::new(), Vec::<(&str, Vec<&str>)>::new());
    for check in &outcome.checks {
        match &check.verdict {
            Verdict::Passed => passed.push(check.name.as_str()),
            Verdict::NotApplied { reason } => match skipped.iter_mut().find(|w| w.0 == reason) {
                Some((_, names)) => names.push(&check.name),
                None => skipped.push((reason, vec![&check.name])),
            },
            Verdict::Breached { .. } => {}
        }
    }
    let passed = (!passed.is_empty()).then(|| format!("Checked: none {}.", passed.join(", ")));
    let skipped = (skipped.iter())
        .map(|(reason, names)| format!("Not checked: {}, since {reason}.", names.join(", ")));
    passed.into_iter().chain(skipped).chain(outcome.notes.clone()).chain(faults(outcome)).collect()
}

pub fn faults(outcome: &RunOutcome) -> impl Iterator<Item = String> {
    let breaches = outcome.checks.iter().filter_map(|check| match check.verdict {
        Verdict::Breached { messages } => Some(format!("BREACH: {messages} {}.", check.name)),
        _ => None,
    });
    breaches.chain(outcome.error.iter().map(|error| format!("FAILED: {error}.")))
}

/// Medians for each workload and broker. The ratio is the first broker's rate over each other's.
pub fn of_series<'a>(runs: impl IntoIterator<Item = &'a Run>) -> TextTable {
    let workloads = group(runs, |run| run.outcome.workload.name());
    let (mut rows, has_several) = (Vec::new(), workloads.len() > 1);
    for (workload, runs) in workloads {
        let mut cells = group(runs, |run| (&run.broker, run.step));
        let brokers: Vec<_> = cells.iter().map(|((broker, _), _)| *broker).collect();
        cells.sort_by_key(|((broker, step), _)| {
            let offered =
                if let Some(SeriesPoint::Rate { offered, .. }) = step { *offered } else { 0.0 };
            (brokers.iter().position(|known| known == broker), offered as u64)
        });
        let rate_of = |runs: &[&Run]| median(runs, |outcome| Some(outcome.rate())).unwrap_or(0.0);
        let first = rate_of(&cells[0].1);
        for (place, ((broker, step), runs)) in cells.iter().enumerate() {
            let middle = rate_of(runs);
            let (offered, cores) = match *step {
                Some(SeriesPoint::Rate { offered, .. }) => (Some(offered), None),
                Some(SeriesPoint::Cores(cores)) => (None, Some(cores)),
                None => (None, None),
            };
            let is_paced = runs[0].outcome.workload.publish_rate().is_some();
            let is_compared = place > 0 && step.is_none() && middle > 0.0 && !is_paced;
            let busy = median(runs, |outcome| Some(outcome.generator_busy)).filter(|b| *b > 0.0);
            let mut row = vec![
                ("workload", has_several.then(|| workload.to_owned())),
                ("broker", Some((*broker).clone())),
                ("cores", cores.map(|cores| cores.to_string())),
                ("offered", offered.map(rate)),
                ("a second", Some(rate(middle))),
                ("spread", spread(runs, |outcome| Some(outcome.rate())).filter(|_| !is_paced)),
                ("first ÷ this", is_compared.then(|| digits(first / middle))),
                ("speed-up", cores.filter(|_| first > 0.0).map(|_| digits(middle / first))),
            ];
            row.extend([0, 2, 3, 5].map(|index| PERCENTILES[index]).map(|(name, of)| {
                (name, median(runs, |outcome| outcome.latency().map(of)).map(micros))
            }));
            row.extend([
                (
                    "p99 spread",
                    spread(runs, |outcome| Some(outcome.latency()?.p99)).filter(|_| is_paced),
                ),
                ("broker CPU", median(runs, |outcome| outcome.broker_cpu).map(percent)),
                ("CPU each", median(runs, RunOutcome::broker_nanos_each).map(|n| micros(n / 1e3))),
                ("generator", busy.map(percent)),
                ("verdict", Some(verdict(runs).into())),
            ]);
            rows.push(row);
        }
    }
    TextTable::new(1 + usize::from(has_several), rows)
}

/// Half the range of a figure over several runs, as a share of its median.
fn spread(runs: &[&Run], figure: fn(&RunOutcome) -> Option<f64>) -> Option<String> {
    let figures = runs.iter().filter_map(|run| figure(&run.outcome));
    let range = figures.clone().reduce(f64::max)? - figures.reduce(f64::min)?;
    let middle = median(runs, figure)?.max(1.0);
    (runs.len() > 1).then(|| format!("±{}", percent(range / 2.0 / middle)))
}

fn verdict(runs: &[&Run]) -> &'static str {
    let is_missed = |run: &&Run| match run.step {
        Some(SeriesPoint::Rate { .. }) => run.held_rate().is_none(),
        _ => run.outcome.unsent > 0 && !run.outcome.has_kept_pace(),
    };
    if runs.iter().any(|run| !run.outcome.is_sound()) {
        "FAILED"
    } else if runs.iter().filter(|run| run.outcome.is_generator_bound()).count() * 2 > runs.len() {
        "generator-bound"
    } else if runs.iter().any(is_missed) {
        "not held"
    } else {
        "ok"
    }
}

/// What each sweep found.
pub fn of_sweeps<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<String> {
    let finding = |(broker, runs): (&String, Vec<&Run>)| {
        let Some(SeriesPoint::Rate { p99_limit_micros, .. }) = runs[0].step else { return None };
        let limit = micros(p99_limit_micros);
        Some(match runs.iter().filter_map(|run| run.held_rate()).reduce(f64::max) {
            Some(held) => format!("{broker} held a p99 of {limit} up to {} a second.", rate(held)),
            None => format!("{broker} held a p99 of {limit} at no rate that was tried."),
        })
    };
    group(runs, |run| &run.broker).into_iter().filter_map(finding).collect()
}
