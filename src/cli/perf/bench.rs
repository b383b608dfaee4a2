//! What every kind of benchmark shares: brokers, CPUs, the runs so far, and where they are written.

use std::env::current_exe;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::csv::IntervalCsv;
use super::exporter::Exporter;
use super::flags::{ChannelCounts, Overrides};
use super::live::{LiveDisplay, WithoutTerminal};
use super::outputs::Outputs;
use super::queue_flags::QueueFlags;
use super::results::{Results, Run, SeriesPoint};
use super::server::Server;
use super::target::{BenchTarget, TargetKind};
use crate::cpus::{self, Cpus};
use crate::load::{self, Environment, RunOutcome, Workload};
use crate::protocol::amqp091::client::Address;

#[derive(Args)]
pub struct BenchArguments {
    /// The broker: an amqp:// URI, or those of a cluster with commas between; `leveret` or `relay`
    /// to start one for each run; or `disk` for a bare loop of write and fdatasync. NAME= in front
    /// names it [default: amqp://localhost]
    #[arg(
        short = 'h',
        long,
        short_alias = 'H',
        alias = "uris",
        env = "LEVERET_PERF_URI",
        hide_env_values = true
    )]
    uri: Vec<String>,
    /// The process of the broker at each URI in turn, to record its CPU and memory
    #[arg(long, value_name = "PID")]
    broker_pid: Vec<u32>,
    /// CPUs for the generator, which runs a thread on each, such as 1 or 4-7
    /// [default: the last one if a broker is started here, else one thread that is not pinned]
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
    /// CPUs for a broker that is started here [default: the first one]
    #[arg(long, value_name = "LIST")]
    broker_cpus: Option<Cpus>,
    /// The build of leveret to start [default: this one]
    #[arg(long, value_name = "FILE")]
    broker_binary: Option<PathBuf>,
    /// More options for `leveret serve`, as in --serve-options="--memory-limit 1GiB"
    #[arg(long, value_name = "OPTIONS", value_delimiter = ' ', allow_hyphen_values = true)]
    serve_options: Vec<String>,
    /// A folder on the disk to test, for a broker that is started here and for `disk`
    #[arg(long, value_name = "FOLDER", default_value = "/var/tmp")]
    scratch: PathBuf,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    channel_counts: ChannelCounts,
    #[command(flatten)]
    queue_flags: QueueFlags,
}

pub struct Bench {
    arguments: BenchArguments,
    targets: Vec<BenchTarget>,
    cpus: Vec<usize>,
    broker_cpus: Vec<usize>,
    interrupt: Arc<AtomicBool>,
    hdr_log: Option<File>,
    csv: Option<IntervalCsv>,
    exporter: Option<Exporter>,
    without_terminal: WithoutTerminal,
    results: Results,
}

impl Bench {
    pub fn new(arguments: BenchArguments) -> Result<Self> {
        Self::with_default(arguments, "amqp://localhost")
    }

    pub fn with_default(mut arguments: BenchArguments, uri: &str) -> Result<Self> {
        arguments.uri.extend(arguments.uri.is_empty().then(|| uri.into()));
        let mut pids = arguments.broker_pid.iter().copied();
        let targets = arguments.uri.iter().map(|uri| BenchTarget::parse(uri, &mut pids));
        let targets = targets.collect::<Result<Vec<_>>>()?;
        ensure!(pids.next().is_none(), "there are more of --broker-pid than of URIs");
        arguments.outputs.check()?;

        let allowed = cpus::allowed()?;
        let results = Results::new();
        let starts_one =
            targets.iter().any(|target| !matches!(target.kind, TargetKind::Remote { .. }));
        let given = |cpus: &Option<Cpus>| cpus.clone().map(|Cpus(list)| list);
        let last = allowed.last().copied().filter(|_| starts_one);
        let cpus = given(&arguments.cpus).unwrap_or(last.into_iter().collect());
        let broker_cpus = given(&arguments.broker_cpus).unwrap_or(allowed[..1].to_vec());
        // Our own thread keeps off the broker's CPUs as well.
        cpus.iter().chain(&broker_cpus).try_for_each(|&cpu| cpus::pin(cpu))?;
        cpus::confine(if cpus.is_empty() { &allowed } else { &cpus })?;

        raise_open_files_limit()?;
        // The first signal ends the run in good order, and a second one ends the process.
        let interrupt = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, interrupt.clone())?;
            signal_hook::flag::register(signal, interrupt.clone())?;
        }
        let (hdr_log, without_terminal) = (None, WithoutTerminal::PrintIntervals);
        Ok(Self {
            arguments,
            targets,
            cpus,
            broker_cpus,
            interrupt,
            hdr_log,
            csv: None,
            exporter: None,
            without_terminal,
            results,
        })
    }

    pub fn targets(&self) -> Vec<BenchTarget> {
        self.targets.clone()
    }

    pub fn broker_cores(&self) -> usize {
        self.broker_cpus.len()
    }

    pub fn runs(&self) -> &[Run] {
        &self.results.runs
    }

    /// A series prints a line for each run instead.
    pub fn stop_printing_intervals(&mut self) {
        self.without_terminal = WithoutTerminal::PrintNothing;
    }

    pub fn workload(&self, file: Option<&Path>) -> Result<Workload> {
        let workload = file.map_or_else(|| Ok(Workload::default()), Workload::read)?;
        let BenchArguments { overrides, channel_counts, queue_flags, .. } = &self.arguments;
        Ok(queue_flags.apply(channel_counts.apply(overrides.apply(&workload)?)))
    }

    pub fn log_intervals(&mut self, path: Option<&Path>) -> Result<()> {
        let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
        self.hdr_log = path.map(create).transpose()?;
        Ok(())
    }

    pub fn report_intervals(&mut self, csv: Option<IntervalCsv>, exporter: Option<Exporter>) {
        (self.csv, self.exporter) = (csv, exporter);
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupt.load(Ordering::SeqCst)
    }

    pub fn run(
        &mut self,
        workload: &Workload,
        target: &BenchTarget,
        step: Option<SeriesPoint>,
    ) -> Result<&Run> {
        let cores =
            if let Some(SeriesPoint::Cores(cores)) = step { cores } else { self.broker_cpus.len() };
        let (cpus, scratch) = (self.broker_cpus[..cores].to_vec(), &self.arguments.scratch);
        let (mut outcome, broker_cpus) = match &target.kind {
            TargetKind::Remote { nodes, pid } => {
                (self.generate(workload, nodes, *pid)?, Vec::new())
            }
            TargetKind::Disk => (load::disk::run(workload, scratch)?, Vec::new()),
            TargetKind::Relay | TargetKind::Leveret => {
                let server = match target.kind {
                    TargetKind::Relay => Server::relay(&cpus, workload)?,
                    _ => {
                        let BenchArguments { broker_binary, serve_options, .. } = &self.arguments;
                        let binary = broker_binary.clone().map_or_else(current_exe, Ok)?;
                        Server::leveret(&binary, serve_options, &cpus, scratch, workload)?
                    }
                };
                (self.generate(workload, &[server.address()?], Some(server.pid()))?, cpus)
            }
        };
        if outcome.generator_cpus.iter().any(|cpu| broker_cpus.contains(cpu)) {
            outcome.notes.push("The broker shared a CPU with the generator.".into());
        }
        let broker = target.name.clone().unwrap_or_else(|| self.results.name_for(&outcome));
        self.results.runs.push(Run { broker, broker_cpus, step, outcome });
        Ok(&self.results.runs[self.results.runs.len() - 1])
    }

    fn generate(
        &mut self,
        workload: &Workload,
        nodes: &[Address],
        pid: Option<u32>,
    ) -> Result<RunOutcome> {
        let environment =
            Environment { nodes, cpus: &self.cpus, broker_pid: pid, interrupt: &self.interrupt };
        let mut live = LiveDisplay::new(workload, self.without_terminal);
        let mut csv_error = None;
        let outcome = load::run(workload, &environment, &mut |interval, measurements| {
            if interval.is_measured {
                let added =
                    self.csv.as_mut().map(|csv| csv.add(workload.name(), interval, measurements));
                csv_error = csv_error.take().or(added.and_then(Result::err));
                self.exporter.iter_mut().for_each(|it| it.update(interval, measurements));
            }
            if self.hdr_log.is_some() {
                live.log(interval, measurements);
            }
            live.show(interval);
        })?;
        csv_error.map_or(Ok(()), Err).context("cannot write --output-file")?;
        if let Some(file) = &mut self.hdr_log {
            live.write_log(file).context("cannot write the HdrHistogram log")?;
        }
        Ok(outcome)
    }

    /// Writes the results.
    pub fn finish(self) -> Result<ExitCode> {
        self.arguments.outputs.write(&self.results)?;
        let is_sound = self.results.runs.iter().all(|run| run.outcome.is_sound());
        Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Raises the limit on open files as far as it goes. Servers that are started here inherit it.
pub fn raise_open_files_limit() -> Result<()> {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    Ok(setrlimit(Resource::Nofile, files)?)
}
