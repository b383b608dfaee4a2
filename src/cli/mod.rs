//! The command line: one file for each subcommand.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

/// Runs the subcommand that the process's arguments name.
pub fn run() -> ExitCode {
    match Arguments::try_parse() {
        Ok(arguments) => match arguments.command {},
        Err(error) => error.exit(),
    }
}
