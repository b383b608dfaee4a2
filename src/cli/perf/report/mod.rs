//! The report: one HTML file with no scripts and nothing to fetch.

mod figures;
mod plot;

use anyhow::Result;
use minijinja::value::Serde;
use serde::Serialize;

use self::figures::{Figure, RunsByBroker, latency_by_rate, percentiles, scaling, throughput};
use super::results::{Results, Run, SeriesPoint, group, median, median_run};
use super::summary::{self, TextTable};
use super::units::{bytes, micros, rate};
use crate::load::Workload;

#[derive(Serialize)]
struct Page {
    style: &'static str,
    started: String,
    brokers: Vec<Broker>,
    has_overview: bool,
    sections: Vec<Section>,
    /// One list of facts for each file of results.
    machines: Vec<Vec<(&'static str, String)>>,
}

#[derive(Serialize)]
struct Broker {
    name: String,
    colour: String,
    facts: String,
}

#[derive(Serialize)]
struct Section {
    name: String,
    description: Option<String>,
    brokers: Vec<usize>,
    bars: Vec<Bar>,
    table: TextTable,
    conclusions: Vec<String>,
    figures: Vec<Figure>,
    findings: Vec<Finding>,
    /// The workload as a file.
    settings: String,
}

/// A broker's headline figure in the overview.
#[derive(Serialize)]
struct Bar {
    broker: usize,
    percent: f64,
    label: String,
}

#[derive(Serialize)]
struct Finding {
    /// Empty if it holds for all.
    brokers: String,
    text: String,
    is_fault: bool,
}

pub fn render(files: &[Results]) -> Result<String> {
    let runs = || files.iter().flat_map(|results| &results.runs);
    let brokers = group(runs(), |run| run.broker.as_str());
    let names: Vec<_> = brokers.iter().map(|(name, _)| *name).collect();
    let kind = |run: &Run| run.step.as_ref().map(std::mem::discriminant);
    let sections = group(runs(), |run| (run.outcome.workload.name(), kind(run)));
    let page = Page {
        style: include_str!("report.css"),
        started: files.first().map(|results| results.started.clone()).unwrap_or_default(),
        brokers: brokers.iter().enumerate().map(|(index, (_, runs))| broker(index, runs)).collect(),
        has_overview: sections.len() > 1 || names.len() > 1,
        sections: sections.iter().map(|(_, runs)| section(runs, &names)).collect::<Result<_>>()?,
        machines: files.iter().map(machine).collect(),
    };
    // The name's ending turns escaping on.
    let templates = minijinja::Environment::new();
    Ok(templates.render_named_str("report.html", include_str!("report.html"), Serde(&page))?)
}

fn broker(index: usize, runs: &[&Run]) -> Broker {
    let Run { broker, broker_cpus, outcome, .. } = runs[runs.len() - 1];
    let [red, green, blue] = plot::colour(index);
    let on = |cpus: &[usize]| {
        let list = cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        if cpus.is_empty() { "not pinned".to_owned() } else { format!("on CPU {list}") }
    };
    let mut facts =
        if outcome.product == *broker { String::new() } else { outcome.product.clone() };
    if !outcome.checks.is_empty() {
        let place =
            if broker_cpus.is_empty() { format!("at {}", outcome.uri) } else { on(broker_cpus) };
        facts += &format!(" {place}; generator {}", on(&outcome.generator_cpus));
    }
    Broker { name: broker.clone(), colour: format!("#{red:02x}{green:02x}{blue:02x}"), facts }
}

fn machine(Results { host, generator, started, .. }: &Results) -> Vec<(&'static str, String)> {
    let kind = if host.is_virtual { "virtual machine" } else { "bare metal" };
    let facts = [
        ("Processor", host.cpu.as_ref().map(|cpu| format!("{cpu}, {kind}"))),
        ("CPUs online", host.cpus_online.clone()),
        ("Isolated CPUs", host.isolated_cpus.clone().or(Some("none".into()))),
        ("Governor", host.governor.clone()),
        ("Memory", Some(bytes(host.memory_bytes))),
        ("Kernel", Some(host.kernel.clone())),
        ("Default TCP", host.congestion_control.clone()),
        ("Generator", Some(generator.clone())),
        ("Started", Some(started.clone())),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn section(runs: &[&Run], names: &[&str]) -> Result<Section> {
    let place = |run: &Run| names.iter().position(|name| *name == run.broker).unwrap_or_default();
    let by_broker = group(runs.iter().copied(), place);
    let workload = &runs[0].outcome.workload;
    let (kind, figures) = match runs[0].step {
        None => ("", vec![throughput(&by_broker)?, percentiles(&by_broker)?]),
        Some(SeriesPoint::Rate { .. }) => (", by rate", vec![latency_by_rate(&by_broker)?]),
        Some(SeriesPoint::Cores(_)) => (", by cores", vec![scaling(&by_broker)?]),
    };
    Ok(Section {
        name: format!("{}{kind}", workload.name()),
        description: workload.description.clone(),
        brokers: by_broker.iter().map(|(broker, _)| *broker).collect(),
        bars: bars(&by_broker, workload),
        table: summary::of_series(runs.iter().copied()),
        conclusions: summary::of_sweeps(runs.iter().copied()),
        figures: figures.into_iter().flatten().collect(),
        findings: findings(&by_broker),
        settings: settings(workload)?,
    })
}

fn bars(by_broker: &RunsByBroker, workload: &Workload) -> Vec<Bar> {
    // With one message under way or a fixed rate, the rate says nothing.
    let is_timed = workload.publish_rate().is_some()
        || workload.producers == 1 && (workload.in_flight == Some(1) || workload.rpc);
    let figure = |runs: &[&Run]| match runs[0].step {
        Some(SeriesPoint::Rate { .. }) => {
            (runs.iter().filter_map(|run| run.held_rate()).reduce(f64::max))
                .map(|held| (held, format!("holds {}/s", rate(held))))
        }
        Some(SeriesPoint::Cores(_)) => None,
        None if is_timed => median(runs, |outcome| Some(outcome.latency()?.p50))
            .map(|p50| (p50, format!("p50 latency {}", micros(p50)))),
        None => median(runs, |outcome| Some(outcome.rate()))
            .map(|each| (each, format!("{}/s", rate(each)))),
    };
    let figures: Vec<_> =
        by_broker.iter().filter_map(|(b, runs)| Some((*b, runs, figure(runs)?))).collect();
    let most = figures.iter().fold(f64::EPSILON, |most, (.., (value, _))| most.max(*value));
    let bar = |(broker, runs, (value, label)): (usize, &Vec<&Run>, (f64, String))| {
        let is_sound = runs.iter().all(|run| run.outcome.is_sound());
        let is_floor = runs[0].step.is_none() && median_run(runs).outcome.is_generator_bound();
        let label = match (is_sound, is_floor && !is_timed) {
            (false, _) => label + ", FAILED",
            (true, true) => format!("at least {label}"),
            (true, false) => label,
        };
        Bar { broker, percent: (value / most * 1000.0).round() / 10.0, label }
    };
    figures.into_iter().map(bar).collect()
}

fn findings(by_broker: &RunsByBroker) -> Vec<Finding> {
    let mut found = Vec::<(String, bool, Vec<&str>)>::new();
    let mut checked = 0;
    for (_, runs) in by_broker {
        checked += usize::from(!runs[0].outcome.checks.is_empty());
        let Run { outcome, step, .. } = median_run(runs);
        // One step's notes would say nothing of the others.
        let is_general = |text: &String| step.is_none() || !outcome.notes.contains(text);
        let general =
            summary::findings(outcome).into_iter().filter(is_general).map(|text| (text, false));
        let faults = runs.iter().flat_map(|run| summary::faults(&run.outcome));
        for (text, is_fault) in faults.map(|text| (text, true)).chain(general) {
            match found.iter_mut().find(|(known, ..)| *known == text) {
                Some((.., brokers)) if brokers.contains(&runs[0].broker.as_str()) => {}
                Some((.., brokers)) => brokers.push(&runs[0].broker),
                None => found.push((text, is_fault, vec![&runs[0].broker])),
            }
        }
    }
    let finding = |(text, is_fault, brokers): (String, bool, Vec<&str>)| {
        let brokers = if brokers.len() == checked { String::new() } else { brokers.join(", ") };
        Finding { brokers, text, is_fault }
    };
    found.into_iter().map(finding).collect()
}

fn settings(workload: &Workload) -> Result<String> {
    let defaults = toml::Table::try_from(Workload::default())?;
    let mut table = toml::Table::try_from(workload)?;
    table.retain(|key, value| {
        defaults.get(key) != Some(value) && !["id", "description"].contains(&key)
    });
    Ok(table.to_string())
}
