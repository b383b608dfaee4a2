//! `leveret perf`: load tests and latency benchmarks for any AMQP 0-9-1 broker.

mod bench;
mod csv;
mod exporter;
mod flags;
mod live;
mod outputs;
mod queue_flags;
mod refused;
mod report;
mod results;
mod series;
mod server;
mod summary;
mod target;
mod units;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args, Subcommand};

use self::bench::{Bench, BenchArguments};
use self::csv::IntervalCsv;
use self::exporter::ExporterOptions;
pub use self::flags::respell;
use self::results::Results;
use crate::load::relay;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_flag = true)]
#[command(after_help = "Exits with 1 if a check is breached or the run fails.")]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// A workload file, whose keys are the flags below. Flags override it
    workload: Option<PathBuf>,
    /// Write each interval's latencies as an HdrHistogram log
    #[arg(long, value_name = "FILE")]
    hdr_log: Option<PathBuf>,
    /// Write each interval's rates and latencies as CSV, in PerfTest's columns
    #[arg(long, short, value_name = "FILE")]
    output_file: Option<PathBuf>,
    /// Give that file's latencies in milliseconds
    #[arg(long)]
    use_millis: bool,
    /// Print help
    // PerfTest has -h for the URI.
    #[arg(short = '?', long, action = ArgAction::Help, global = true)]
    help: Option<bool>,
    #[command(flatten)]
    bench: BenchArguments,
    #[command(flatten)]
    exporter: ExporterOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Run workloads against several brokers, interleaved and repeated
    Compare(series::Compare),
    /// Find the highest rate at which a broker holds a 99th percentile
    Sweep(series::Sweep),
    /// Run a workload against leveret on more and more cores
    Scale(series::Scale),
    /// Make one report from the JSON files of earlier runs
    Report {
        #[arg(required = true)]
        results: Vec<PathBuf>,
        /// The file to write
        #[arg(long, value_name = "FILE")]
        html: PathBuf,
    },
    /// Serve as the relay, which copies bytes and so marks the limit of any broker
    Relay {
        /// The address to listen on. The relay has no login
        #[arg(long, default_value = "127.0.0.1:5670", value_name = "ADDRESS")]
        listen: SocketAddr,
        /// Never sleep
        #[arg(long)]
        spin: bool,
    },
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    match arguments.command {
        Some(Command::Compare(compare)) => compare.run(),
        Some(Command::Sweep(sweep)) => sweep.run(),
        Some(Command::Scale(scale)) => scale.run(),
        Some(Command::Report { results, html }) => {
            let files = results.iter().map(|path| Results::read(path));
            outputs::write_report(&files.collect::<Result<Vec<_>>>()?, &html)?;
            Ok(ExitCode::SUCCESS)
        }
        Some(Command::Relay { listen, spin }) => {
            let listener =
                relay::listen(listen).with_context(|| format!("cannot listen on {listen}"))?;
            eprintln!("relaying on {}", listener.local_addr()?);
            bench::raise_open_files_limit()?;
            relay::serve(&listener, spin)?;
            Ok(ExitCode::SUCCESS)
        }
        None => {
            let mut bench = Bench::new(arguments.bench)?;
            let targets = bench.targets();
            ensure!(targets.len() == 1, "for several brokers, use `leveret perf compare`");
            let workload = bench.workload(arguments.workload.as_deref())?;
            bench.log_intervals(arguments.hdr_log.as_deref())?;
            let csv = arguments.output_file.map(|path| {
                IntervalCsv::create(&path, arguments.use_millis)
                    .with_context(|| format!("cannot write {path:?}"))
            });
            bench.report_intervals(csv.transpose()?, arguments.exporter.start()?);
            let run = bench.run(&workload, &targets[0], None)?;
            println!("{}", summary::of_run(run));
            bench.finish()
        }
    }
}
