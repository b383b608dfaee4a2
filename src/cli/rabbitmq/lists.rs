//! The lists whose columns the command line chooses.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::Value;

use super::exit::Code;
use super::node::Node;
use super::output::{Cell, Output, Table, text};
use crate::cli::manage::api::Path;
use crate::cli::manage::output::field;

/// The columns of one kind of list. Each is the API's field of that name, or `COLUMN=FIELD`. One
/// that says nothing of leveret is empty, as RabbitMQ leaves those that a queue's type lacks.
struct Columns {
    usual: &'static str,
    known: &'static str,
}

const QUEUES: Columns = Columns {
    usual: "name messages",
    known: "name type durable auto_delete exclusive arguments policy operator_policy \
        effective_policy_definition state pid=name owner_pid leader=node members online messages \
        messages_ready messages_unacknowledged messages_persistent messages_ram messages_ready_ram \
        messages_unacknowledged_ram message_bytes message_bytes_ready message_bytes_unacknowledged \
        message_bytes_ram message_bytes_persistent head_message_timestamp disk_reads disk_writes \
        consumers consumer_utilisation consumer_capacity exclusive_consumer_pid \
        exclusive_consumer_tag memory delivery_limit",
};
const EXCHANGES: Columns = Columns {
    usual: "name type",
    known: "name type durable auto_delete internal arguments policy",
};
const BINDINGS: Columns = Columns {
    usual: "source_name source_kind destination_name destination_kind routing_key arguments",
    known: "source_name=source source_kind destination_name=destination \
        destination_kind=destination_type routing_key arguments",
};
const CONNECTIONS: Columns = Columns {
    usual: "user peer_host peer_port state",
    known: "pid=name name port host peer_port peer_host ssl ssl_protocol ssl_key_exchange ssl_cipher \
        ssl_hash peer_cert_subject peer_cert_issuer peer_cert_validity state channels protocol \
        auth_mechanism user vhost timeout frame_max channel_max client_properties recv_oct recv_cnt \
        send_oct send_cnt send_pend connected_at user_provided_name container_id node",
};
const CHANNELS: Columns = Columns {
    usual: "pid user consumer_count messages_unacknowledged",
    known: "pid=name connection=connection_details.name name number user vhost state transactional \
        confirm consumer_count messages_unacknowledged messages_uncommitted acks_uncommitted \
        messages_unconfirmed prefetch_count global_prefetch_count",
};
const CONSUMERS: Columns = Columns {
    usual: "queue_name channel_pid consumer_tag ack_required prefetch_count active arguments",
    known: "queue_name=queue.name channel_pid=channel_details.name consumer_tag ack_required \
        prefetch_count active activity_status arguments",
};
const VHOSTS: Columns = Columns {
    usual: "name",
    known: "name description tags default_queue_type tracing cluster_state protected_from_deletion",
};
const FEATURE_FLAGS: Columns =
    Columns { usual: "name state", known: "name state stability provided_by desc doc_url" };

#[derive(Args)]
pub(super) struct Choice {
    #[arg(value_name = "COLUMN", value_delimiter = ',')]
    columns: Vec<String>,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "they are the commands' names")]
pub(super) enum Command {
    /// List a vhost's queues
    ListQueues {
        #[command(flatten)]
        choice: Choice,
        /// Only those that are running
        #[arg(long)]
        online: bool,
        /// Only those that are not
        #[arg(long)]
        offline: bool,
        /// Only those of this node
        #[arg(long)]
        local: bool,
    },
    /// List a vhost's queues that are stopped
    ListUnresponsiveQueues(Choice),
    /// List a vhost's exchanges
    ListExchanges(Choice),
    /// List a vhost's bindings
    ListBindings(Choice),
    /// List connections
    ListConnections(Choice),
    /// List channels
    ListChannels(Choice),
    /// List a vhost's consumers
    ListConsumers(Choice),
    /// List vhosts
    ListVhosts(Choice),
    /// List feature flags, all of which are on
    ListFeatureFlags(Choice),
}

/// What stands for an Erlang process: the thing's name as one word.
pub(super) fn pid(name: &Value) -> String {
    format!("<{}>", text(name).replace(" -> ", "-").replace(' ', ""))
}

fn cell(column: &str, value: &Value) -> Cell {
    match column {
        "arguments" | "client_properties" => Cell::Arguments(value.clone()),
        "pid" | "channel_pid" | "connection" => Cell::Plain(pid(value).into()),
        "source_kind" => Cell::Plain("exchange".into()),
        "protocol" if value == "AMQP 0-9-1" => Cell::Plain("{0,9,1}".into()),
        _ => Cell::Plain(value.clone()),
    }
}

impl Choice {
    /// Each column with its field.
    fn among(&self, columns: &Columns) -> Result<Vec<(&'static str, &'static str)>> {
        let known = columns.known.split(' ').map(|it| it.split_once('=').unwrap_or((it, it)));
        let given = self.columns.iter().map(|it| it.trim()).filter(|it| !it.is_empty());
        let usual = columns.usual.split(' ').filter(|_| self.columns.is_empty());
        let find = |name| {
            let unknown =
                || Code::Usage.because(format_args!("Info key(s) {name} are not supported"));
            known.clone().find(|(column, _)| *column == name).ok_or_else(unknown)
        };
        given.chain(usual).map(find).collect()
    }

    fn list(&self, node: &Node, path: Path, columns: &Columns) -> Result<Output> {
        self.list_if(node, path, columns, |_| true)
    }

    /// `is_wanted` may look at `state` and `node`.
    fn list_if(
        &self,
        node: &Node,
        path: Path,
        columns: &Columns,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> Result<Output> {
        let chosen = self.among(columns)?;
        let fields = Vec::from_iter(chosen.iter().map(|it| it.1).chain(["state", "node"]));
        let items = node.list(path.query("columns", &fields.join(",")))?;
        let row =
            |item| chosen.iter().map(|(column, path)| cell(column, field(item, path))).collect();
        Ok(Output::Table(Table {
            headings: chosen.iter().map(|it| it.0.into()).collect(),
            rows: items.iter().filter(|it| is_wanted(it)).map(row).collect(),
        }))
    }
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let (name, vhost) = (node.name()?, node.vhost());
        let is_online = |queue: &Value| queue["state"] == "running" || queue["state"] == "idle";
        match self {
            Self::ListQueues { choice, online, offline, local } => {
                node.announce(format_args!(
                    "Timeout: {:.1} seconds ...",
                    node.timeout(60).as_secs_f64()
                ))?;
                node.announce(format_args!("Listing queues for vhost {vhost} ..."))?;
                choice.list_if(node, node.in_vhost("queues")?, &QUEUES, |queue| {
                    (online == offline || online == is_online(queue))
                        && (!local || queue["node"] == name)
                })
            }
            Self::ListUnresponsiveQueues(choice) => {
                node.announce(format_args!("Listing unresponsive queues for vhost {vhost} ..."))?;
                let columns = Columns { usual: "name", ..QUEUES };
                choice.list_if(node, node.in_vhost("queues")?, &columns, |queue| !is_online(queue))
            }
            Self::ListExchanges(choice) => {
                node.announce(format_args!("Listing exchanges for vhost {vhost} ..."))?;
                choice.list(node, node.in_vhost("exchanges")?.query("sort", "name"), &EXCHANGES)
            }
            Self::ListBindings(choice) => {
                node.announce(format_args!("Listing bindings for vhost {vhost}..."))?;
                choice.list(node, node.in_vhost("bindings")?, &BINDINGS)
            }
            Self::ListConnections(choice) => {
                node.announce("Listing connections ...")?;
                choice.list(node, Path::new("connections"), &CONNECTIONS)
            }
            Self::ListChannels(choice) => {
                node.announce("Listing channels ...")?;
                choice.list(node, Path::new("channels"), &CHANNELS)
            }
            Self::ListConsumers(choice) => {
                node.announce(format_args!("Listing consumers in vhost {vhost} ..."))?;
                choice.list(node, node.in_vhost("consumers")?, &CONSUMERS)
            }
            Self::ListVhosts(choice) => {
                node.announce("Listing vhosts ...")?;
                choice.list(node, Path::new("vhosts"), &VHOSTS)
            }
            Self::ListFeatureFlags(choice) => {
                node.announce("Listing feature flags ...")?;
                choice.list(node, Path::new("feature-flags"), &FEATURE_FLAGS)
            }
        }
    }
}
