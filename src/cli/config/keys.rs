//! The one definition of what can be configured. Each field is a flag, a key of the file and an
//! environment variable; `layers.rs` derives the last two from the first.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, ValueEnum, value_parser};
use tracing::Level;

use super::cluster::{self, Member};
use super::values::{self, ListenAddress, Size};
use super::vhost_defaults;
use crate::base::limits::{FRAME_MIN_BYTES, MIB, SHARDS_MAX};
use crate::cpus::Cpus;
use crate::runtime::log;
use crate::tls::LoginName;
use crate::topology::{DefaultLimits, DefaultPolicy};

#[derive(Args)]
pub struct Config {
    /// Where to listen for AMQP, or off. May be repeated [default: 127.0.0.1:5672,[::1]:5672]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', help_heading = "Network")]
    pub listen: Vec<ListenAddress>,
    /// Expect a PROXY header, version 1 or 2, on every AMQP connection
    #[arg(long, value_name = "BOOL", help_heading = "Network", default_value = "false")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = values::switch)]
    pub proxy_protocol: bool,
    /// Where to serve the management API, or off [default: 127.0.0.1:15672]
    #[arg(long, value_name = "ADDR", help_heading = "Network")]
    pub http: Option<ListenAddress>,
    /// What the paths of the API and the console begin with, such as /rabbitmq
    #[arg(long, value_name = "PATH", value_parser = values::path_prefix, help_heading = "Network")]
    pub http_path_prefix: Option<String>,
    /// The origins whose pages may use the API, such as https://ops.example.com, or *. May be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = values::origin, help_heading = "Network")]
    #[arg(value_delimiter = ',')]
    pub cors_origins: Vec<String>,
    /// How long a browser may remember that
    #[arg(long, value_name = "SECONDS", default_value = "1800", help_heading = "Network")]
    pub cors_max_age: u32,
    /// Where to serve Prometheus metrics, without login, or off [default: loopback, --http's port plus 20]
    #[arg(long, value_name = "ADDR", help_heading = "Network")]
    pub metrics: Option<ListenAddress>,
    /// Let /metrics answer as /metrics/per-object does
    #[arg(long, value_name = "BOOL", help_heading = "Network", default_value = "false")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = values::switch)]
    pub metrics_per_object: bool,

    /// Where to listen for AMQP over TLS. May be repeated
    #[arg(long, value_name = "ADDR", value_delimiter = ',', help_heading = "TLS")]
    pub tls_listen: Vec<ListenAddress>,
    /// Where to serve the management API over TLS
    #[arg(long, value_name = "ADDR", help_heading = "TLS")]
    pub https: Option<ListenAddress>,
    /// Where to serve Prometheus metrics over TLS, without login
    #[arg(long, value_name = "ADDR", help_heading = "TLS")]
    pub metrics_tls: Option<ListenAddress>,
    /// The broker's certificate and any intermediate ones, as PEM
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, as PEM [default: in --tls-cert]
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_key: Option<PathBuf>,
    /// The oldest version of TLS to accept
    #[arg(long, value_name = "VERSION", default_value = "1.2", help_heading = "TLS")]
    pub tls_min_version: TlsVersion,
    /// Require of AMQP clients a certificate from one of the authorities in this file
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_client_ca: Option<PathBuf>,
    /// Whether a client may then come without one [default: required]
    #[arg(long, value_name = "NEED", help_heading = "TLS")]
    pub tls_client_cert: Option<ClientCert>,
    /// The most intermediate certificates between a client's and its authority
    #[arg(long, value_name = "N", help_heading = "TLS")]
    pub tls_client_depth: Option<u8>,
    /// Those authorities' revocation lists, as PEM
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub tls_client_crl: Option<PathBuf>,
    /// Offer EXTERNAL, which logs a client in as the user that this part of its certificate names
    #[arg(long, value_name = "PART", help_heading = "TLS")]
    pub tls_login: Option<LoginName>,
    /// Accept no password over AMQP, only EXTERNAL
    #[arg(long, value_name = "BOOL", help_heading = "TLS", default_value = "false")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = values::switch)]
    pub tls_login_only: bool,

    /// This node's name in --cluster [default: the host's name]
    #[arg(long, value_name = "NAME", value_parser = cluster::node_name, help_heading = "Cluster")]
    pub node: Option<String>,
    /// Every node of the cluster, this one too. May be repeated
    #[arg(long, value_name = "NAME=HOST:PORT", value_delimiter = ',', help_heading = "Cluster")]
    pub cluster: Vec<Member>,
    /// A file with a secret of 32 bytes or more, the same on every node
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    pub cluster_key_file: Option<PathBuf>,
    /// Where to listen for other nodes [default: this node's address in --cluster if that is an IP address of this machine, or else all addresses on its port]
    #[arg(long, value_name = "ADDR", help_heading = "Cluster")]
    pub cluster_listen: Option<SocketAddr>,
    /// How many copies a durable queue has, 3 or 5 [default: 3]
    #[arg(long, value_name = "N", value_parser = cluster::copies, help_heading = "Cluster")]
    pub cluster_copies: Option<usize>,

    /// What comes before the @ and that name, in the API and the metrics
    #[arg(long, value_name = "NAME", value_parser = cluster::node_name, help_heading = "Cluster")]
    #[arg(default_value = "rabbit")]
    pub node_prefix: String,
    /// The cluster's name in the API and the metrics. It replaces the stored one at each start
    #[arg(long, value_name = "NAME", value_parser = values::name, help_heading = "Cluster")]
    pub cluster_name: Option<String>,

    /// A folder with RabbitMQ's rabbitmq.conf, conf.d and the like. They override --config
    #[arg(long, value_name = "DIR", help_heading = "Resources")]
    pub rabbitmq_dir: Option<PathBuf>,
    /// Where messages and definitions are kept [default: $XDG_DATA_HOME/leveret]
    #[arg(long, value_name = "DIR", help_heading = "Resources")]
    pub data_dir: Option<PathBuf>,
    /// How many shards to run [default: one for each CPU that the process may use]
    #[arg(long, value_name = "N", help_heading = "Resources")]
    #[arg(value_parser = value_parser!(u16).range(1..=SHARDS_MAX as i64))]
    pub cores: Option<u16>,
    /// The CPUs to pin the shards to, such as 0,2-5
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Resources")]
    pub cpus: Vec<Cpus>,
    /// Poll instead of ever sleeping. It lowers latency, and takes the shards' cores whole
    #[arg(long, value_name = "BOOL", help_heading = "Resources", default_value = "false")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = values::switch)]
    pub busy_poll: bool,
    /// Never move a connection to the core of the queue that it uses
    #[arg(long, value_name = "BOOL", help_heading = "Resources", default_value = "false")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = values::switch)]
    pub fixed_connections: bool,
    /// The most memory to use, such as 256MiB, or a share of the machine's or the cgroup's [default: 40%]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_size, help_heading = "Resources")]
    pub memory_limit: Option<Size>,
    /// The memory of which shares are taken [default: the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    #[arg(value_parser = values::bytes(MIB..=usize::MAX))]
    pub total_memory: Option<usize>,
    /// Block publishers while less disk than this is free: a size, or a share of the memory such as 150% [default: 50MB]
    #[arg(long, value_name = "SIZE", value_parser = values::disk_size, help_heading = "Resources")]
    pub disk_free_limit: Option<Size>,
    /// The most AMQP connections [default: as many as memory and open files allow]
    #[arg(long, value_name = "N", help_heading = "Resources")]
    pub connection_max: Option<u64>,

    /// The heartbeat timeout to propose, or 0 for none [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = "Protocol")]
    pub heartbeat: Option<u16>,
    /// The largest frame [default: 128KiB]
    #[arg(long, value_name = "SIZE", help_heading = "Protocol")]
    #[arg(value_parser = values::bytes(FRAME_MIN_BYTES..=MIB))]
    pub frame_max: Option<usize>,
    /// The most channels on one connection [default: 2047]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..), help_heading = "Protocol")]
    pub channel_max: Option<u16>,
    /// The largest message body, up to 512MiB [default: 16MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::bytes(1..=512 * MIB), help_heading = "Protocol")]
    pub max_message_size: Option<usize>,
    /// How long a delivery may stay unacknowledged, or off [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = values::timeout, help_heading = "Protocol")]
    pub consumer_timeout: Option<Duration>,
    /// The type of a queue that is declared without one, in a vhost that names none
    #[arg(long, value_name = "TYPE", default_value = "classic", help_heading = "Protocol")]
    pub default_queue_type: QueueType,
    /// The prefetch of a consumer whose channel has set none, or 0 for no limit
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Protocol")]
    pub default_prefetch: u16,

    /// The administrator that the first start makes in place of guest. It may log in from anywhere
    #[arg(long, value_name = "NAME", value_parser = values::name, help_heading = "Access")]
    pub default_user: Option<String>,
    /// Its password. Other users of this machine can read a flag, so prefer the other ways
    #[arg(long, value_name = "PASSWORD", help_heading = "Access")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub default_pass: Option<String>,
    /// A file that holds that password
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    pub default_pass_file: Option<PathBuf>,
    /// The vhost that the first start makes [default: /]
    #[arg(long, value_name = "NAME", value_parser = values::name, help_heading = "Access")]
    pub default_vhost: Option<String>,
    /// Limits for new vhosts, such as {"vhosts": "^dev", "max-queues": 100}. Of several, the first that matches applies
    #[arg(long, value_name = "JSON", value_parser = vhost_defaults::limits, help_heading = "Access")]
    pub default_limits: Vec<DefaultLimits>,
    /// An operator policy for new vhosts, such as {"name": "cap", "vhosts": "^dev", "max-length": 1000}. May be repeated
    #[arg(long, value_name = "JSON", value_parser = vhost_defaults::policy, help_heading = "Access")]
    pub default_policies: Vec<DefaultPolicy>,
    /// Let guest log in from other machines [default: only if it is --default-user]
    #[arg(long, value_name = "BOOL", value_parser = values::switch, help_heading = "Access")]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub remote_guest: Option<bool>,
    /// Other users that may log in only from this machine. May be repeated
    #[arg(long, value_name = "NAME", value_parser = values::name, help_heading = "Access")]
    #[arg(value_delimiter = ',')]
    pub loopback_users: Vec<String>,
    /// Definitions to import at each start, as leveret and RabbitMQ export them. No guest is then made
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    pub load_definitions: Option<PathBuf>,
    /// Import them only if they have changed since the last start that did
    #[arg(long, value_name = "BOOL", help_heading = "Access", default_value = "false")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = values::switch)]
    pub skip_unchanged_definitions: bool,
    /// Publish the events of all vhosts to amq.rabbitmq.event in this one
    #[arg(long, value_name = "VHOST", value_parser = values::name, help_heading = "Access")]
    pub event_exchange: Option<String>,

    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = "Log")]
    pub log_level: Level,
    /// How lines are written to stderr
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Log")]
    pub log_format: log::Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TlsVersion {
    #[value(name = "1.2")]
    Tls12,
    #[value(name = "1.3")]
    Tls13,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum QueueType {
    Classic,
    Quorum,
    Stream,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ClientCert {
    Required,
    Optional,
}
