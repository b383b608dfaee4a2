//! RabbitMQ's commands, with their flags, output and exit codes, over leveret's API.
//!
//! `rabbitmqctl`, `rabbitmq-diagnostics`, `rabbitmq-queues` and `rabbitmq-upgrade` share most of
//! their commands in RabbitMQ, and all of them here.

mod admin;
mod exit;
mod health;
mod lifecycle;
mod lists;
mod node;
mod output;
mod parameters;
mod plugins;
mod queues;
mod server;
mod status;
mod unsupported;
mod users;
mod vhosts;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use self::node::{CommonOptions, Node};
use self::output::Output;

#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments<T: Args> {
    #[command(flatten)]
    options: CommonOptions,
    #[command(flatten)]
    own: T,
}

/// Manage the leveret of this machine with RabbitMQ's commands
#[derive(Args)]
struct Control {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Lifecycle(lifecycle::Command),
    #[command(flatten)]
    Status(status::Command),
    #[command(flatten)]
    Health(health::Command),
    #[command(flatten)]
    Users(users::Command),
    #[command(flatten)]
    Vhosts(vhosts::Command),
    #[command(flatten)]
    Parameters(parameters::Command),
    #[command(flatten)]
    Lists(lists::Command),
    #[command(flatten)]
    Queues(queues::Command),
    #[command(external_subcommand)]
    Other(Vec<String>),
}

impl Control {
    fn run(self, node: &Node) -> Result<Output> {
        let is_about_the_start = match &self.command {
            Command::Health(_) => true,
            Command::Lifecycle(it) => it.awaits_start(),
            _ => false,
        };
        // A script may take a ping that succeeds for leave to go on.
        if !is_about_the_start {
            node.outwait_start()?;
        }
        match self.command {
            Command::Lifecycle(it) => it.run(node),
            Command::Status(it) => it.run(node),
            Command::Health(it) => it.run(node),
            Command::Users(it) => it.run(node),
            Command::Vhosts(it) => it.run(node),
            Command::Parameters(it) => it.run(node),
            Command::Lists(it) => it.run(node),
            Command::Queues(it) => it.run(node),
            Command::Other(words) => Err(unsupported::refusal(&words[0])),
        }
    }
}

fn run_on_node<T: Args>(words: &[OsString], run: fn(T, &Node) -> Result<Output>) -> Result<()> {
    let Arguments { options, own } = Arguments::<T>::try_parse_from(words)?;
    let node = Node::new(options)?;
    node.print(run(own, &node)?)
}

/// Runs the command that the program's name or its first argument is, if either is RabbitMQ's.
pub(super) fn run_if_named(words: &[OsString]) -> Option<ExitCode> {
    let run = |words: &[OsString]| {
        Some(match Path::new(words.first()?).file_name()?.to_str()? {
            "rabbitmqctl" | "rabbitmq-diagnostics" | "rabbitmq-queues" | "rabbitmq-upgrade" => {
                exit::code_of(run_on_node(words, Control::run))
            }
            "rabbitmq-plugins" => exit::code_of(run_on_node(words, plugins::Plugins::run)),
            "rabbitmq-server" => super::exit_code(server::run(&words[1..])),
            "rabbitmqadmin" => super::exit_code(admin::run(words)),
            _ => return None,
        })
    };
    run(words).or_else(|| run(words.get(1..)?))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_or_commands_clash() {
        Arguments::<Control>::command().debug_assert();
        Arguments::<plugins::Plugins>::command().debug_assert();
    }
}
