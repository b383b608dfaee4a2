//! Queues, exchanges, bindings and policies.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use ureq::http::Method;

use super::api::Path;
use super::arguments::{KeyValue, Listing, Named, Scope, name, object, pair};
use super::client::Client;
use super::explain;

#[derive(Args)]
pub struct Declaration {
    #[command(flatten)]
    named: Named,
    /// Do not keep it across restarts
    #[arg(long)]
    transient: bool,
    /// Delete it once it has been used and no longer is
    #[arg(long)]
    auto_delete: bool,
    /// An argument, such as x-message-ttl=60000. May be repeated
    #[arg(long = "arg", value_name = "KEY=VALUE", value_parser = pair)]
    arguments: Vec<KeyValue>,
}

impl Declaration {
    fn body(&self) -> Value {
        let arguments = object(self.arguments.clone());
        json!({"durable": !self.transient, "auto_delete": self.auto_delete, "arguments": arguments})
    }
}

#[derive(Subcommand)]
pub enum Queues {
    /// List queues with their messages, consumers and rates
    List(Listing),
    /// Show all about one
    Show(Named),
    /// Make one, unless the same is there
    Declare {
        #[command(flatten)]
        declaration: Declaration,
        #[arg(long = "type", value_parser = ["classic", "quorum", "stream"])]
        kind: Option<String>,
    },
    /// Discard its ready messages
    Purge(Named),
    /// Delete it with its messages
    Delete {
        #[command(flatten)]
        named: Named,
        /// Only if it has no messages
        #[arg(long)]
        if_empty: bool,
        /// Only if it has no consumers
        #[arg(long)]
        if_unused: bool,
    },
}

impl Queues {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(Listing { scope, order }) => client.list_sorted(
                scope.path("queues"),
                &order,
                &[
                    ("VHOST", "vhost"),
                    ("NAME", "name"),
                    ("TYPE", "type"),
                    ("READY", "messages_ready"),
                    ("UNACKED", "messages_unacknowledged"),
                    ("CONSUMERS", "consumers"),
                    ("IN/S", "message_stats.publish_details.rate"),
                    ("OUT/S", "message_stats.deliver_get_details.rate"),
                    ("OLDEST", "oldest_message_age_ms"),
                    ("DURABLE", "durable"),
                    ("POLICY", "policy"),
                ],
            ),
            Self::Show(named) => client.show(named.path("queues")),
            Self::Declare { mut declaration, kind } => {
                declaration.arguments.extend(
                    kind.map(|kind| KeyValue { key: "x-queue-type".into(), value: kind.into() }),
                );
                client.api.put(declaration.named.path("queues"), declaration.body())
            }
            Self::Purge(named) => client.api.delete(named.path("queues").name("contents")),
            Self::Delete { named, if_empty, if_unused } => {
                let path = named.path("queues").query("if-empty", &if_empty.to_string());
                client.api.delete(path.query("if-unused", &if_unused.to_string()))
            }
        }
    }
}

#[derive(Subcommand)]
pub enum Exchanges {
    /// List exchanges
    List(Listing),
    /// Make one, unless the same is there
    Declare {
        #[command(flatten)]
        declaration: Declaration,
        /// direct, fanout, topic, headers, x-consistent-hash, x-modulus-hash, x-random, x-local-random or x-delayed-message
        #[arg(long = "type", default_value = "direct", value_name = "TYPE")]
        kind: String,
        /// Let only other exchanges publish to it
        #[arg(long)]
        internal: bool,
    },
    /// List the keys of its latest messages that reached no queue
    Unroutable(Named),
    /// Delete it with its bindings
    Delete(Named),
}

impl Exchanges {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(Listing { scope, order }) => client.list_sorted(
                scope.path("exchanges"),
                &order,
                &[
                    ("VHOST", "vhost"),
                    ("NAME", "name"),
                    ("TYPE", "type"),
                    ("DURABLE", "durable"),
                    ("IN/S", "message_stats.publish_in_details.rate"),
                    ("OUT/S", "message_stats.publish_out_details.rate"),
                    ("ARGUMENTS", "arguments"),
                ],
            ),
            Self::Declare { declaration, kind, internal } => {
                let mut body = declaration.body();
                (body["type"], body["internal"]) = (kind.into(), internal.into());
                client.api.put(declaration.named.path("exchanges"), body)
            }
            Self::Unroutable(named) => explain::unroutable(named, client),
            Self::Delete(named) => client.api.delete(named.path("exchanges")),
        }
    }
}

#[derive(Args)]
pub struct Binding {
    #[arg(value_parser = name)]
    exchange: String,
    /// A queue
    #[arg(value_parser = name)]
    destination: String,
    #[arg(default_value = "")]
    routing_key: String,
    /// The destination is an exchange
    #[arg(long)]
    to_exchange: bool,
    /// An argument, such as x-match=all. May be repeated
    #[arg(long = "arg", value_name = "KEY=VALUE", value_parser = pair)]
    arguments: Vec<KeyValue>,
    #[arg(long, short = 'p', default_value = "/", value_parser = name)]
    vhost: String,
}

impl Binding {
    fn path(&self) -> Path {
        let source = Path::new("bindings").name(&self.vhost).name("e").name(&self.exchange);
        source.name(if self.to_exchange { "e" } else { "q" }).name(&self.destination)
    }

    fn body(&self) -> Value {
        json!({"routing_key": self.routing_key, "arguments": object(self.arguments.clone())})
    }
}

#[derive(Subcommand)]
pub enum Bindings {
    /// List bindings
    List(Listing),
    /// Bind a queue or an exchange to an exchange
    Add(Binding),
    /// Delete the binding with this key and these arguments
    Delete(Binding),
}

impl Bindings {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List(Listing { scope, order }) => client.list_sorted(
                scope.path("bindings"),
                &order,
                &[
                    ("VHOST", "vhost"),
                    ("EXCHANGE", "source"),
                    ("TO", "destination_type"),
                    ("DESTINATION", "destination"),
                    ("KEY", "routing_key"),
                    ("ARGUMENTS", "arguments"),
                ],
            ),
            Self::Add(binding) => {
                let body = binding.body().to_string();
                client.api.send(Method::POST, binding.path(), body.as_bytes()).map(drop)
            }
            Self::Delete(binding) => {
                let (all, wanted): (Vec<Value>, _) =
                    (client.api.get(binding.path())?, binding.body());
                let is_it =
                    |it: &&Value| ["routing_key", "arguments"].iter().all(|k| it[k] == wanted[k]);
                let key = all.iter().find(is_it).and_then(|it| it["properties_key"].as_str());
                client.api.delete(binding.path().name(key.context("there is no such binding")?))
            }
        }
    }
}

#[derive(Args)]
pub struct PolicyKind {
    /// Operator policies, which cap what ordinary ones and arguments ask for
    #[arg(long)]
    operator: bool,
}

impl PolicyKind {
    fn collection(&self) -> &str {
        if self.operator { "operator-policies" } else { "policies" }
    }
}

#[derive(Subcommand)]
pub enum Policies {
    /// List policies
    List {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        kind: PolicyKind,
    },
    /// Make or replace one
    Set {
        #[command(flatten)]
        named: Named,
        /// A regular expression for the names that it applies to
        pattern: String,
        /// Its settings, such as max-length=1000
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = pair)]
        definition: Vec<KeyValue>,
        /// all, exchanges, queues, classic_queues, quorum_queues or streams [default: all that it can]
        #[arg(long, value_name = "KIND")]
        apply_to: Option<String>,
        /// Of the policies that match, only the highest applies
        #[arg(long, default_value_t = 0, allow_negative_numbers = true, value_name = "N")]
        priority: i64,
        #[command(flatten)]
        kind: PolicyKind,
    },
    /// Delete one
    Delete {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        kind: PolicyKind,
    },
}

impl Policies {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List { scope, kind } => client.list(
                scope.path(kind.collection()),
                &[
                    ("VHOST", "vhost"),
                    ("NAME", "name"),
                    ("PATTERN", "pattern"),
                    ("APPLIES TO", "apply-to"),
                    ("PRIORITY", "priority"),
                    ("DEFINITION", "definition"),
                ],
            ),
            Self::Set { named, pattern, definition, apply_to, priority, kind } => {
                let body = json!({
                    "pattern": pattern,
                    "definition": object(definition),
                    "apply-to": apply_to.as_deref().unwrap_or(if kind.operator { "queues" } else { "all" }),
                    "priority": priority,
                });
                client.api.put(named.path(kind.collection()), body)
            }
            Self::Delete { named, kind } => client.api.delete(named.path(kind.collection())),
        }
    }
}
