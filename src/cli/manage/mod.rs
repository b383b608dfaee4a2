//! Daily work on a running broker, over its management API.

mod access;
mod api;
mod broker;
mod inspect;
mod messages;
mod output;
mod topology;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::{Map, Value};

use self::api::{Access, Api};

#[derive(Subcommand)]
pub enum Command {
    /// Show the broker's totals, rates and resources
    Status(Remote<Nothing>),
    /// Exit with 0 if the broker answers and has no alarm, and with 1 if not
    Health(Remote<Nothing>),
    /// List, declare, purge and delete queues
    Queues(Remote<Verb<topology::Queues>>),
    /// Show a queue's messages without consuming them
    Browse(Remote<messages::Browse>),
    /// Send a queue's dead letters back to the queues in which they died
    Redrive(Remote<messages::Redrive>),
    /// List, declare and delete exchanges
    Exchanges(Remote<Verb<topology::Exchanges>>),
    /// List, add and delete bindings
    Bindings(Remote<Verb<topology::Bindings>>),
    /// Show, without publishing, which queues a message would reach and why
    Explain(Remote<inspect::Explain>),
    /// List, set and delete policies
    Policies(Remote<Verb<topology::Policies>>),
    /// List and close connections
    Connections(Remote<Verb<broker::Connections>>),
    /// List, add, change and delete users
    Users(Remote<Verb<access::Users>>),
    /// List, set and delete what users may do in vhosts
    Permissions(Remote<Verb<access::Permissions>>),
    /// List, add and delete vhosts
    Vhosts(Remote<Verb<access::Vhosts>>),
    /// Write the definitions as JSON: vhosts, users, policies, queues, exchanges and bindings
    Export(Remote<Export>),
    /// Add the definitions that leveret or RabbitMQ exported
    Import(Remote<Import>),
}

#[derive(Args)]
pub struct Remote<T: Args> {
    #[command(flatten)]
    task: T,
    /// Print JSON in place of a table
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    access: Access,
}

#[derive(Args)]
pub struct Nothing {}

#[derive(Args)]
pub struct Verb<T: Subcommand> {
    #[command(subcommand)]
    verb: T,
}

#[derive(Args)]
pub struct Export {
    /// It holds password hashes, so only its owner can read it [default: stdout]
    file: Option<PathBuf>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
pub struct Import {
    /// The file, or - for stdin
    file: PathBuf,
    /// Put all of it into this vhost
    #[arg(long, short = 'p', value_parser = name)]
    vhost: Option<String>,
}

/// Which vhost to look at.
#[derive(Args)]
pub struct Scope {
    /// Only this vhost [default: all]
    #[arg(long, short = 'p', value_parser = name)]
    vhost: Option<String>,
}

/// Something in a vhost.
#[derive(Args)]
pub struct Named {
    #[arg(value_parser = name)]
    name: String,
    #[arg(long, short = 'p', default_value = "/", value_parser = name)]
    vhost: String,
}

impl Scope {
    fn path(&self, kind: &str) -> api::Path {
        api::Path::new(kind).within(self.vhost.as_deref())
    }
}

impl Named {
    fn path(&self, kind: &str) -> api::Path {
        api::Path::new(kind).name(&self.vhost).name(&self.name)
    }
}

/// In a path, an empty name or one of dots could mean what holds it. A script's unset variable
/// must not delete that.
fn name(text: &str) -> Result<String> {
    anyhow::ensure!(!matches!(text, "" | "." | ".."), "this cannot be a name in a URL");
    Ok(text.into())
}

type Pair = (String, Value);

fn split_pair(text: &str) -> Result<(&str, &str)> {
    text.split_once('=').context("write KEY=VALUE")
}

/// The value is JSON if it can be, and else a string.
fn pair(text: &str) -> Result<Pair> {
    let (key, value) = split_pair(text)?;
    let Ok(json) = serde_json::from_str(value) else { return text_pair(text) };
    crate::admin::exact::check(value)?;
    Ok((key.into(), json))
}

/// An id of digits stays text, and the broker reads a numeric property from text too.
fn text_pair(text: &str) -> Result<Pair> {
    split_pair(text).map(|(key, value)| (key.into(), value.into()))
}

fn object(pairs: Vec<Pair>) -> Map<String, Value> {
    pairs.into_iter().collect()
}

struct Client {
    api: Api,
    json: bool,
}

impl<T: Args> Remote<T> {
    fn run(self, act: impl FnOnce(T, &Client) -> Result<()>) -> Result<()> {
        act(self.task, &Client { api: Api::new(&self.access)?, json: self.json })
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status(it) => it.run(|_, client| broker::status(client)),
        Command::Health(it) => it.run(|_, client| broker::health(client)),
        Command::Queues(it) => it.run(|it, client| it.verb.run(client)),
        Command::Browse(it) => it.run(messages::Browse::run),
        Command::Redrive(it) => it.run(messages::Redrive::run),
        Command::Exchanges(it) => it.run(|it, client| it.verb.run(client)),
        Command::Bindings(it) => it.run(|it, client| it.verb.run(client)),
        Command::Explain(it) => it.run(inspect::explain),
        Command::Policies(it) => it.run(|it, client| it.verb.run(client)),
        Command::Connections(it) => it.run(|it, client| it.verb.run(client)),
        Command::Users(it) => it.run(|it, client| it.verb.run(client)),
        Command::Permissions(it) => it.run(|it, client| it.verb.run(client)),
        Command::Vhosts(it) => it.run(|it, client| it.verb.run(client)),
        Command::Export(it) => it.run(broker::export),
        Command::Import(it) => it.run(broker::import),
    }?;
    Ok(ExitCode::SUCCESS)
}
