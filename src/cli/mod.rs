//! The command line: one file for each subcommand.

mod perf;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(serve::Arguments),
    /// Load-test any AMQP 0-9-1 broker, and measure its latency
    Perf(Box<perf::Arguments>),
}

/// Runs the subcommand that the process's arguments name.
pub fn run() -> ExitCode {
    let outcome = match Arguments::parse_from(perf::respell(std::env::args_os())).command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Perf(arguments) => perf::run(*arguments),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
