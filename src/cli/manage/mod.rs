//! Daily work on a running broker, over its management API.

mod access;
pub(super) mod api;
pub(super) mod arguments;
mod backup;
mod broker;
mod client;
mod clients;
mod cluster;
pub(super) mod definitions;
mod explain;
mod messages;
pub(super) mod output;
mod publish;
mod socket;
mod tap;
mod topology;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use self::api::{Api, ApiOptions};
use self::client::Client;

#[derive(Subcommand)]
pub enum Command {
    /// Show the broker's totals, rates and resources
    Status(ApiCommand<NoArguments>),
    /// Exit with 0 if the broker answers and has no alarm, and with 1 if not
    Health(ApiCommand<NoArguments>),
    /// Show the nodes of a cluster, and drain, remove and rebalance them
    Cluster(ApiCommand<WithSubcommand<cluster::Cluster>>),
    /// List, declare, purge and delete queues
    Queues(ApiCommand<WithSubcommand<topology::Queues>>),
    /// Publish one message, and wait for its confirm
    Publish(ApiCommand<publish::Publish>),
    /// Show a queue's messages without consuming them
    Browse(ApiCommand<messages::Browse>),
    /// Show a live sample of what passes a queue or an exchange, without consuming it
    Tap(ApiCommand<tap::Tap>),
    /// Send a queue's dead letters back to the queues in which they died
    Redrive(ApiCommand<messages::Redrive>),
    /// List, declare and delete exchanges
    Exchanges(ApiCommand<WithSubcommand<topology::Exchanges>>),
    /// List, add and delete bindings
    Bindings(ApiCommand<WithSubcommand<topology::Bindings>>),
    /// Show, without publishing, which queues a message would reach and why
    Explain(ApiCommand<explain::Explain>),
    /// List, set and delete policies
    Policies(ApiCommand<WithSubcommand<topology::Policies>>),
    /// List and close connections
    Connections(ApiCommand<WithSubcommand<clients::Connections>>),
    /// List channels with their rates
    Channels(ApiCommand<WithSubcommand<clients::Channels>>),
    /// List consumers
    Consumers(ApiCommand<WithSubcommand<clients::Consumers>>),
    /// List, add, change and delete users
    Users(ApiCommand<WithSubcommand<access::Users>>),
    /// List, set and delete what users may do in vhosts
    Permissions(ApiCommand<WithSubcommand<access::Permissions>>),
    /// List, set and delete which keys users may use with topic exchanges
    TopicPermissions(ApiCommand<WithSubcommand<access::TopicPermissions>>),
    /// List, add and delete vhosts
    Vhosts(ApiCommand<WithSubcommand<access::Vhosts>>),
    /// Write the definitions as JSON: vhosts, users, policies, queues, exchanges and bindings
    Export(ApiCommand<definitions::Export>),
    /// Add the definitions that leveret or RabbitMQ exported
    Import(ApiCommand<definitions::Import>),
    /// Copy the definitions and the stored messages of a running broker to a file or a pipe
    Backup(ApiCommand<backup::Backup>),
}

// A command's own arguments, with the flags that all commands over the API take. A doc comment
// here would become their help.
#[derive(Args)]
pub struct ApiCommand<T: Args> {
    #[command(flatten)]
    command: T,
    /// Print JSON in place of a table
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    api: ApiOptions,
}

#[derive(Args)]
pub struct NoArguments {}

#[derive(Args)]
pub struct WithSubcommand<T: Subcommand> {
    #[command(subcommand)]
    subcommand: T,
}

impl<T: Args> ApiCommand<T> {
    fn run(self, act: impl FnOnce(T, &Client) -> Result<()>) -> Result<()> {
        act(self.command, &Client { api: Api::new(&self.api)?, json: self.json })
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status(it) => it.run(|_, client| broker::status(client)),
        Command::Health(it) => it.run(|_, client| broker::health(client)),
        Command::Cluster(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Queues(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Publish(it) => it.run(publish::Publish::run),
        Command::Browse(it) => it.run(messages::Browse::run),
        Command::Tap(it) => it.run(tap::Tap::run),
        Command::Redrive(it) => it.run(messages::Redrive::run),
        Command::Exchanges(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Bindings(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Explain(it) => it.run(explain::explain),
        Command::Policies(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Connections(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Channels(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Consumers(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Users(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Permissions(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::TopicPermissions(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Vhosts(it) => it.run(|it, client| it.subcommand.run(client)),
        Command::Export(it) => it.run(definitions::export),
        Command::Import(it) => it.run(definitions::import),
        Command::Backup(it) => it.run(backup::backup),
    }?;
    Ok(ExitCode::SUCCESS)
}
