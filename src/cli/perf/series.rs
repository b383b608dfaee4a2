//! Benchmarks of many runs: brokers side by side, a sweep over rates, and scaling over cores.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;

use super::bench::{Bench, BenchArguments};
use super::results::{Run, SeriesPoint};
use super::summary;
use super::target::{BenchTarget, TargetKind};
use super::units::{micros, rate};
use crate::load::{Unsupported, Workload, disk};

#[derive(Args)]
pub struct Compare {
    /// Workload files. Give --uri once for each broker
    workloads: Vec<PathBuf>,
    /// Runs of each workload against each broker
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,
    #[command(flatten)]
    bench: BenchArguments,
}

impl Compare {
    pub fn run(self) -> Result<ExitCode> {
        let bench = Bench::new(self.bench)?;
        let files: Vec<_> = self.workloads.iter().map(|file| Some(file.as_path())).collect();
        let files = if files.is_empty() { vec![None] } else { files };
        let workloads = files.into_iter().map(|file| bench.workload(file).map(with_an_end));
        let workloads = workloads.collect::<Result<Vec<_>>>()?;
        run_series(bench, |bench| {
            for workload in &workloads {
                // Brokers take turns, so that a change in the machine's speed falls on all alike.
                for _ in 0..self.repeat {
                    for target in bench.targets() {
                        run_if_possible(bench, workload, &target, None)?;
                    }
                }
            }
            Ok(())
        })
    }
}

#[derive(Args)]
pub struct Sweep {
    /// A workload file. Give --uri once for each broker
    workload: Option<PathBuf>,
    /// The 99th percentile to hold
    #[arg(long, default_value_t = 1000.0, value_name = "MICROSECONDS")]
    p99: f64,
    /// The first rate, of all publishers together. It doubles until the limit is passed
    #[arg(long, default_value_t = 1000.0, value_name = "N")]
    from: f64,
    /// How often to halve the gap between the last rate that held and the first that did not
    #[arg(long, default_value_t = 3, value_name = "N")]
    refine: u8,
    #[command(flatten)]
    bench: BenchArguments,
}

impl Sweep {
    pub fn run(self) -> Result<ExitCode> {
        let bench = Bench::new(self.bench)?;
        let mut workload = with_an_end(bench.workload(self.workload.as_deref())?);
        ensure!(self.p99 > 0.0 && self.p99.is_finite(), "--p99 must be above 0");
        ensure!(self.from >= 1.0 && self.from <= 1e9, "--from must be from 1 to 10^9");
        ensure!(workload.producers > 0 && !workload.is_counted(), "a sweep needs timed publishers");
        workload.publishing_interval = None;
        run_series(bench, |bench| {
            for target in bench.targets() {
                ensure!(!matches!(target.kind, TargetKind::Disk), "the disk loop cannot be paced");
                highest_rate(self.from, self.refine, |offered| {
                    workload.rate = Some(offered / workload.producers as f64);
                    let step = SeriesPoint::Rate { offered, p99_limit_micros: self.p99 };
                    let run = run_if_possible(bench, &workload, &target, Some(step))?;
                    Ok(run.is_some_and(|run| run.held_rate().is_some()))
                })?;
            }
            Ok(())
        })
    }
}

/// Doubles until two rates in a row fail, since one stall can spoil a percentile, then bisects.
fn highest_rate(
    from: f64,
    refine: u8,
    mut holds: impl FnMut(f64) -> Result<bool>,
) -> Result<Option<f64>> {
    let (mut held, mut offered, mut failures) = (None, from, 0);
    while failures < 2 && offered <= 1e9 {
        (held, failures) = if holds(offered)? { (Some(offered), 0) } else { (held, failures + 1) };
        offered *= 2.0;
    }
    let Some(mut held) = held else { return Ok(None) };
    let mut gap = held;
    for _ in 0..refine {
        gap /= 2.0;
        held += if holds(held + gap)? { gap } else { 0.0 };
    }
    Ok(Some(held))
}

#[derive(Args)]
pub struct Scale {
    /// A workload file. It runs on 1, 2, 4 and so on of --broker-cpus, and on all
    workload: Option<PathBuf>,
    /// Runs for each number of cores
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,
    #[command(flatten)]
    bench: BenchArguments,
}

impl Scale {
    pub fn run(self) -> Result<ExitCode> {
        let bench = Bench::with_default(self.bench, "leveret")?;
        let (targets, most) = (bench.targets(), bench.broker_cores());
        let [target @ BenchTarget { kind: TargetKind::Leveret, .. }] = &targets[..] else {
            anyhow::bail!("scale starts leveret itself, and takes no other --uri");
        };
        ensure!(most > 1, "scale needs two or more --broker-cpus");
        let workload = with_an_end(bench.workload(self.workload.as_deref())?);
        run_series(bench, |bench| {
            for _ in 0..self.repeat {
                for cores in (1..=most).filter(|cores| cores.is_power_of_two() || *cores == most) {
                    run_if_possible(bench, &workload, target, Some(SeriesPoint::Cores(cores)))?;
                }
            }
            Ok(())
        })
    }
}

/// A run of a series must end by itself.
fn with_an_end(workload: Workload) -> Workload {
    Workload { time: workload.time.or((!workload.is_counted()).then_some(5.0)), ..workload }
}

/// One run, unless the series was interrupted or the workload means nothing for this target.
fn run_if_possible<'a>(
    bench: &'a mut Bench,
    workload: &Workload,
    target: &BenchTarget,
    step: Option<SeriesPoint>,
) -> Result<Option<&'a Run>> {
    if bench.is_interrupted()
        || matches!(target.kind, TargetKind::Disk) && !disk::applies_to(workload)
    {
        return Ok(None);
    }
    let run = match bench.run(workload, target, step) {
        Err(error) if error.is::<Unsupported>() => {
            eprintln!("{}: {error}", workload.name());
            return Ok(None);
        }
        other => other.map_err(|error| error.context(workload.name().to_owned()))?,
    };
    let latency = run.outcome.latency().map(|latency| format!("p99 {}", micros(latency.p99)));
    let each_second = format!("{} a second", rate(run.outcome.rate()));
    let figures = [Some(each_second), latency, summary::broker_cpu(&run.outcome)];
    let figures: Vec<_> = figures.into_iter().flatten().collect();
    eprintln!("{} on {}: {}", workload.name(), run.broker, figures.join(", "));
    summary::faults(&run.outcome).for_each(|fault| eprintln!("  {fault}"));
    Ok(Some(run))
}

/// Prints and writes the runs that a series made, even if it then failed.
fn run_series(mut bench: Bench, series: impl FnOnce(&mut Bench) -> Result<()>) -> Result<ExitCode> {
    bench.stop_printing_intervals();
    let ending = series(&mut bench);
    if !bench.runs().is_empty() {
        println!("{}", summary::of_series(bench.runs()));
        summary::of_sweeps(bench.runs()).iter().for_each(|finding| println!("{finding}"));
    }
    let code = bench.finish();
    ending.and(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweep_passes_one_failed_rate_and_closes_in_from_below() {
        let holds = |offered| Ok(offered <= 27_000.0 && offered != 4000.0);
        assert_eq!(highest_rate(1000.0, 3, holds).unwrap(), Some(26_000.0));
        assert_eq!(highest_rate(1000.0, 3, |_| Ok(false)).unwrap(), None);
    }
}
