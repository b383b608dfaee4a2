//! The command line: one file for each subcommand.

mod backup_progress;
mod check;
mod config;
mod data_dir;
mod input;
mod leave_cluster;
mod manage;
mod output_file;
mod perf;
mod rabbitmq;
mod reset_password;
mod restore;
mod serve;
mod stdout;
mod transfer;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use self::stdout::{OutputClosed, print};
use crate::base::text::harmless;

#[derive(Parser)]
#[command(version, about)]
#[command(
    after_help = "RabbitMQ's commands work too, after `leveret` or as the name of a link to it: \
    rabbitmqctl, rabbitmq-diagnostics, rabbitmq-queues, rabbitmq-upgrade, rabbitmq-plugins, \
    rabbitmq-server and rabbitmqadmin."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(config::Layers),
    /// Verify a stopped broker's data folder, or repair it
    Check(check::Arguments),
    /// Check a configuration, or convert RabbitMQ's
    #[command(subcommand)]
    Config(config::Command),
    #[command(flatten)]
    Manage(manage::Command),
    /// Fill an empty data folder from a backup
    Restore(restore::Arguments),
    /// Move queued messages from one broker to another, such as from RabbitMQ
    Move(transfer::Arguments),
    /// Make a user an administrator with a new password, while the broker is stopped
    ResetPassword(reset_password::Arguments),
    /// Make a stopped node's folder a single broker's, after its cluster has lost most of its disks
    LeaveCluster(leave_cluster::Arguments),
    /// Print a script that lets a shell complete these commands
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each of these commands into a folder
    ManPages { folder: PathBuf },
    /// Load-test any AMQP 0-9-1 broker, and measure its latency
    Perf(Box<perf::Arguments>),
}

/// Runs the subcommand that the process's arguments name.
pub fn run() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if let Some(code) = rabbitmq::run_if_named(&words) {
        return code;
    }
    let words = perf::respell(words.into_iter()).unwrap_or_else(|error| error.exit());
    let outcome = match Arguments::parse_from(words).command {
        Command::Serve(layers) => layers.gather().and_then(serve::run),
        Command::Check(arguments) => check::run(arguments),
        Command::Config(command) => config::run(command),
        Command::Manage(command) => manage::run(command),
        Command::Restore(arguments) => restore::run(arguments),
        Command::Move(arguments) => transfer::run(arguments),
        Command::ResetPassword(arguments) => reset_password::run(arguments),
        Command::LeaveCluster(arguments) => leave_cluster::run(arguments),
        Command::Completions { shell } => completions(shell),
        Command::ManPages { folder } => man_pages(&folder),
        Command::Perf(arguments) => perf::run(*arguments),
    };
    exit_code(outcome)
}

fn exit_code(outcome: anyhow::Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        if error.is::<OutputClosed>() {
            return ExitCode::SUCCESS;
        }
        complain(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn complain(text: &str) {
    text.lines().for_each(|line| eprintln!("{}", harmless(line)));
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "leveret", &mut script);
    print(|out| out.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

fn man_pages(folder: &Path) -> anyhow::Result<ExitCode> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Arguments::command().debug_assert();
    }
}
