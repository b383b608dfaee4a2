//! What each of the report's plots shows.

use anyhow::Result;
use serde::Serialize;

use super::plot::{self, Axis, Line, Scale};
use crate::cli::perf::results::{Run, SeriesPoint, group, median, median_run};
use crate::cli::perf::units::{digits, micros, rate};

/// Each broker's place in the page's list, with its runs of one workload.
pub type RunsByBroker<'a> = [(usize, Vec<&'a Run>)];

#[derive(Serialize)]
pub struct Figure {
    caption: &'static str,
    svg: String,
}

fn figure(caption: &'static str, x: Axis, y: Axis, lines: Vec<Line>) -> Result<Option<Figure>> {
    Ok(plot::draw(&x, &y, lines)?.map(|svg| Figure { caption, svg }))
}

const LATENCY: Axis = Axis { title: "latency", scale: Scale::Logarithmic, label: micros };

pub fn throughput(by_broker: &RunsByBroker) -> Result<Option<Figure>> {
    let line = |broker, run: &Run| {
        let (workload, intervals) = (&run.outcome.workload, run.outcome.intervals.iter());
        // A last sliver of an interval has too few messages to give a rate.
        let whole = intervals.filter(|i| i.is_measured && i.seconds > workload.interval / 2.0);
        let points = whole.map(|interval| {
            let count =
                workload.headline(interval.operations, interval.delivered, interval.published);
            let end = interval.start + interval.seconds - workload.warmup_seconds();
            (end, count as f64 / interval.seconds)
        });
        Line { broker, is_dashed: false, points: points.collect() }
    };
    let lines =
        by_broker.iter().flat_map(|(broker, runs)| runs.iter().map(|run| line(*broker, run)));
    let lines: Vec<_> = lines.collect();
    let rates = by_broker.iter().map(|(_, runs)| median_run(runs).outcome.rate());
    let is_wide = rates.clone().fold(0.0, f64::max) > 20.0 * rates.fold(f64::MAX, f64::min);
    // A logarithmic axis could not show a stall.
    let has_stall = lines.iter().flat_map(|line| &line.points).any(|(_, rate)| *rate == 0.0);
    let scale = if is_wide && !has_stall { Scale::Logarithmic } else { Scale::Linear };
    let x = Axis { title: "seconds", scale: Scale::Linear, label: digits };
    let y = Axis { title: "messages a second", scale, label: rate };
    figure("Throughput over time, a line for each run", x, y, lines)
}

pub fn percentiles(by_broker: &RunsByBroker) -> Result<Option<Figure>> {
    let line = |(broker, runs): &(usize, Vec<&Run>)| {
        let at = |step: usize| {
            let latency = median(runs, |outcome| Some(outcome.latency()?.curve.get(step)?.1))?;
            let nines = median(runs, |outcome| Some(outcome.latency()?.curve.get(step)?.0))?;
            Some((nines, latency))
        };
        Line { broker: *broker, is_dashed: false, points: (0..).map_while(at).collect() }
    };
    let label = |nines: f64| {
        let decimals = (nines - 2.0).max(0.0) as usize;
        format!("{:.decimals$}%", 100.0 - 10f64.powf(2.0 - nines))
    };
    let x = Axis { title: "percentile", scale: Scale::Whole, label };
    figure(
        "Latency by percentile, the median of the runs",
        x,
        LATENCY,
        by_broker.iter().map(line).collect(),
    )
}

pub fn latency_by_rate(by_broker: &RunsByBroker) -> Result<Option<Figure>> {
    let line = |(broker, runs): &(usize, Vec<&Run>), is_dashed| {
        let point = |run: &&Run| {
            let (SeriesPoint::Rate { offered, .. }, latency) = (run.step?, run.outcome.latency()?)
            else {
                return None;
            };
            Some((offered, if is_dashed { latency.p50 } else { latency.p99 }))
        };
        let mut points: Vec<_> = runs.iter().filter_map(point).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        Line { broker: *broker, is_dashed, points }
    };
    let lines = by_broker
        .iter()
        .flat_map(|broker_runs| [line(broker_runs, false), line(broker_runs, true)])
        .collect();
    let x = Axis { title: "messages a second offered", scale: Scale::Logarithmic, label: rate };
    figure("Latency against rate: p99 is solid, p50 dashed", x, LATENCY, lines)
}

pub fn scaling(by_broker: &RunsByBroker) -> Result<Option<Figure>> {
    let mut lines = Vec::new();
    for (broker, runs) in by_broker {
        let steps = group(runs.iter().copied(), |run| run.broker_cpus.len() as f64);
        let point = |(cores, runs): &(f64, Vec<&Run>)| (*cores, median_run(runs).outcome.rate());
        let points: Vec<_> = steps.iter().map(point).collect();
        let ideal = points.iter().map(|(cores, _)| (*cores, cores * points[0].1)).collect();
        lines.push(Line { broker: *broker, is_dashed: true, points: ideal });
        lines.push(Line { broker: *broker, is_dashed: false, points });
    }
    let x = Axis { title: "cores", scale: Scale::Whole, label: digits };
    let y = Axis { title: "messages a second", scale: Scale::Linear, label: rate };
    figure("Throughput against cores: dashed is linear scaling", x, y, lines)
}
