//! Acting on queues and connections.

use std::num::NonZeroU64;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::exit::Code;
use super::lists::pid;
use super::node::Node;
use super::output::{Cell, Output, Table, text};
use crate::cli::manage::api::{Path, if_found};
use crate::cli::manage::arguments::name;

const PEEK_BYTES: usize = 64;
/// The columns of a quorum queue's members, in RabbitMQ's order.
const MEMBER_COLUMNS: [&str; 10] = [
    "Node Name",
    "Raft State",
    "Membership",
    "Last Log Index",
    "Last Written",
    "Last Applied",
    "Commit Index",
    "Snapshot Index",
    "Term",
    "Machine Version",
];

#[derive(Args)]
pub(super) struct Queue {
    #[arg(value_parser = name)]
    queue: String,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Discard a queue's ready messages
    PurgeQueue(Queue),
    /// Delete a queue with its messages
    DeleteQueue {
        #[command(flatten)]
        target: Queue,
        #[arg(long = "if-empty", short = 'e')]
        if_empty: bool,
        #[arg(long = "if-unused", short = 'u')]
        if_unused: bool,
    },
    /// Show the message at a position, counted from 1
    Peek {
        #[command(flatten)]
        target: Queue,
        position: NonZeroU64,
    },
    /// Show a quorum queue's members
    QuorumStatus(Queue),
    /// End every drain in a cluster, and even out its leaders
    #[command(visible_alias = "post_upgrade")]
    Rebalance {
        #[arg(value_parser = ["all", "classic", "quorum", "stream"])]
        kind: Option<String>,
        #[arg(long = "vhost-pattern")]
        vhost_pattern: Option<String>,
        #[arg(long = "queue-pattern")]
        queue_pattern: Option<String>,
    },
    /// Close a connection, by the pid or the name that list_connections gives
    CloseConnection { connection: String, explanation: String },
    /// Close a vhost's connections
    CloseAllConnections {
        explanation: String,
        /// Those of all vhosts, on this node
        #[arg(long)]
        global: bool,
        /// At most this many
        #[arg(long)]
        limit: Option<usize>,
        /// How long to pause after each
        #[arg(long = "per-connection-delay", default_value_t = 0, value_name = "MS")]
        delay_ms: u64,
    },
    /// Close a user's connections
    CloseAllUserConnections { username: String, explanation: String },
}

impl Queue {
    fn path(&self, node: &Node) -> Path {
        Path::new("queues").name(node.vhost()).name(&self.queue)
    }

    fn find(&self, node: &Node, code: Code) -> Result<Value> {
        node.api()?.find(self.path(node))?.ok_or_else(|| code.because("No such queue was found"))
    }
}

/// Returns how many were still open.
pub(super) fn close_connections(
    node: &Node,
    reason: &str,
    mut is_meant: impl FnMut(&Value) -> bool,
) -> Result<usize> {
    let (all, mut count) =
        (node.list(Path::new("connections").query("columns", "name,node,user,vhost"))?, 0);
    for connection in all.iter().filter(|it| is_meant(it)) {
        let closed = node.api()?.close_connection(&text(&connection["name"]), reason);
        count += usize::from(if_found(closed)?.is_some());
    }
    Ok(count)
}

fn peek(node: &Node, target: &Queue, position: NonZeroU64) -> Result<Output> {
    let (queue, name) = (&target.queue, node.name()?);
    node.announce(format_args!(
        "Peeking at quorum queue {queue} at position {position} on node {name} ..."
    ))?;
    let path = target.path(node).name("browse").query("state", "ready").query("count", "1");
    let path = path.query("offset", &(position.get() - 1).to_string());
    let page: Value = node.api()?.get(path.query("truncate", &PEEK_BYTES.to_string()))?;
    let message =
        page["items"].get(0).context("Target queue does not have a message at that position")?;
    let payload = format!("payload (max {PEEK_BYTES} bytes)");
    let own = [("routing_keys", "routing_key"), ("exchange", "exchange"), (&payload, "payload")];
    let own = own.map(|(key, field)| json!({"keys": key, "values": message[field]}));
    let properties = message["properties"].as_object().into_iter().flatten();
    let properties = properties.map(|(key, value)| json!({"keys": key, "values": value}));
    Ok(Output::table(&Vec::from_iter(own.into_iter().chain(properties)), "keys values"))
}

fn quorum_status(node: &Node, target: &Queue) -> Result<Output> {
    node.announce(format_args!(
        "Status of quorum queue {} on node {} ...",
        target.queue,
        node.name()?
    ))?;
    let queue = target.find(node, Code::BadData)?;
    let (kind, is_replicated) = (text(&queue["type"]), queue["members"][1].is_string());
    ensure!(kind == "quorum" || is_replicated, "Cannot get quorum status of a {kind} queue");
    let members = node
        .list(Path::new("queues/quorum").name(node.vhost()).name(&target.queue).name("status"))?;
    let row = |member: &Value| MEMBER_COLUMNS.map(|it| Cell::Plain(member[it].clone())).into();
    Ok(Output::Table(Table {
        headings: MEMBER_COLUMNS.map(Into::into).into(),
        rows: members.iter().map(row).collect(),
    }))
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let (api, name, vhost) = (node.api()?, node.name()?, node.vhost());
        match self {
            Self::PurgeQueue(target) => {
                node.announce(format_args!(
                    "Purging queue '{}' in vhost '{vhost}' ...",
                    target.queue
                ))?;
                target.find(node, Code::BadData)?;
                api.delete(target.path(node).name("contents"))?;
            }
            Self::DeleteQueue { target, if_empty, if_unused } => {
                let conditions =
                    [(if_empty, " if queue is empty"), (if_unused, " if queue is unused")];
                let conditions =
                    Vec::from_iter(conditions.iter().filter(|it| it.0).map(|it| it.1)).join(" and");
                node.announce(format_args!(
                    "Deleting queue '{}' on vhost '{vhost}'{conditions} ...",
                    target.queue
                ))?;
                let ready = target.find(node, Code::Usage)?["messages_ready"].take();
                let path = target.path(node).query("if-empty", &if_empty.to_string());
                api.delete(path.query("if-unused", &if_unused.to_string()))?;
                return Ok(Output::Message(format!(
                    "Queue was successfully deleted with {ready} ready messages"
                )));
            }
            Self::Peek { target, position } => return peek(node, &target, position),
            Self::QuorumStatus(target) => return quorum_status(node, &target),
            Self::Rebalance { kind, vhost_pattern, queue_pattern } => {
                node.announce(format_args!(
                    "Re-balancing leaders of {} queues...",
                    kind.as_deref().unwrap_or("all")
                ))?;
                let is_for_all =
                    [vhost_pattern, queue_pattern].iter().flatten().all(|it| it == ".*");
                ensure!(
                    is_for_all || node.nodes()?.len() == 1,
                    "leveret moves whole groups of queues, so leave the patterns out"
                );
                api.post(Path::new("rebalance/queues"), Value::Null)?;
            }
            Self::CloseConnection { connection, explanation } => {
                node.announce(format_args!(
                    "Closing connection {connection}, reason: {explanation}..."
                ))?;
                close_connections(node, &explanation, |it| {
                    it["name"] == connection || pid(&it["name"]) == connection
                })?;
            }
            Self::CloseAllConnections { explanation, global, limit, delay_ms } => {
                let place = if global {
                    format!("to node {name} (across all vhosts)")
                } else {
                    format!("in vhost {vhost}")
                };
                node.announce(format_args!(
                    "Closing all connections {place}, reason: {explanation}..."
                ))?;
                // As in RabbitMQ, a limit of 0 is none.
                let mut places = 0..limit.filter(|it| *it > 0).unwrap_or(usize::MAX);
                let count = close_connections(node, &explanation, |it| {
                    let is_there = if global { it["node"] == name } else { it["vhost"] == vhost };
                    let place = is_there.then(|| places.next()).flatten();
                    if place.is_some_and(|it| it > 0) {
                        std::thread::sleep(std::time::Duration::from_millis(delay_ms));
                    }
                    place.is_some()
                })?;
                return Ok(Output::Message(format!("Closed {count} connections")));
            }
            Self::CloseAllUserConnections { username, explanation } => {
                node.announce(format_args!(
                    "Closing connections of user {username}, reason: {explanation}..."
                ))?;
                close_connections(node, &explanation, |it| it["user"] == username)?;
            }
        }
        Ok(Output::Nothing)
    }
}
