//! What a run does. Each field is a key of a workload file and a flag of the same name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, FromArgMatches, ValueEnum};
use serde::{Deserialize, Serialize};

use super::fields::{Fields, WeightedSize};
use crate::load::clock::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum MessageFlag {
    Persistent,
    Mandatory,
}

/// What a run of churn does, one operation at a time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Churn {
    /// Bind a queue with a new key
    Binding,
    /// Declare a queue and delete it
    Queue,
    /// Open a channel and close it
    Channel,
    /// Connect, log in, open a channel, and close
    Connection,
}

/// PerfTest's two ways to end a run that drains queues. With no publisher left they are the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum ExitWhen {
    Empty,
    Idle,
}

#[derive(Args, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Workload {
    /// The run's name in results [default: the file's name]
    #[arg(short = 'd', long, help_heading = "Run")]
    pub id: Option<String>,
    /// A sentence about the workload, for the report
    #[arg(long, value_name = "TEXT", help_heading = "Run")]
    pub description: Option<String>,
    /// Seconds to measure, after the warm-up [default: until a count is reached, or Ctrl-C]
    #[arg(short = 'z', long, value_name = "SECONDS", help_heading = "Run")]
    pub time: Option<f64>,
    /// End once consumers have got nothing for a second
    #[arg(long, value_name = "WHEN", help_heading = "Run")]
    pub exit_when: Option<ExitWhen>,
    /// Seconds to wait for brokers that do not answer yet
    #[arg(long, value_name = "SECONDS", help_heading = "Run")]
    pub servers_startup_timeout: Option<u32>,
    /// Seconds left out at the start [default: 1 in a timed run without counts, else 0]
    #[arg(long, value_name = "SECONDS", help_heading = "Run")]
    pub warmup: Option<f64>,
    /// Seconds between samples
    #[arg(short, long, default_value_t = 1.0, value_name = "SECONDS", help_heading = "Run")]
    pub interval: f64,
    /// Seconds to wait for an answer, or for messages that are overdue
    #[arg(long, default_value_t = 30.0, value_name = "SECONDS", help_heading = "Run")]
    pub patience: f64,
    /// Never sleep, so that the generator's wake-ups are not in the latencies
    #[arg(long, help_heading = "Run")]
    pub spin: bool,
    /// Trust the publishing host's clock, and report one-way latency across hosts
    #[arg(long, help_heading = "Run")]
    pub clocks_agree: bool,
    /// Only count messages, as when another tool publishes them
    #[arg(long, help_heading = "Run")]
    pub no_verify: bool,
    /// Heartbeat timeout; 0 for none [default: the broker's]
    #[arg(short = 'b', long, value_name = "SECONDS", help_heading = "Run")]
    pub heartbeat: Option<u16>,
    /// Connect again when a connection is lost, as a run with several URIs does anyway
    #[arg(long, help_heading = "Run")]
    pub reconnect: bool,
    /// End the run when a connection is lost, even with several URIs
    #[arg(long, help_heading = "Run")]
    pub disable_connection_recovery: bool,
    /// Largest frame [default: the broker's]
    #[arg(short = 'M', long, value_name = "BYTES", help_heading = "Run")]
    pub framemax: Option<u32>,
    /// Publishers or consumers that share a connection, each with a channel of its own
    #[arg(long, default_value_t = 1, value_name = "N", help_heading = "Run")]
    pub channels: u16,
    /// The same for publishers alone
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub publisher_channels: Option<u16>,
    /// The same for consumers alone
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub consumer_channels: Option<u16>,
    /// Further connections, which open a channel and then only send heartbeats
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Run")]
    pub idle: usize,
    /// Insist on TLS. A leveret that is started here gets a throw-away certificate
    #[arg(long, help_heading = "Run")]
    pub tls: bool,
    /// Time this operation in place of messages; -C counts it, and -f persistent makes it durable
    #[arg(long, value_name = "WHAT", help_heading = "Run")]
    pub churn: Option<Churn>,

    /// Publishers
    #[arg(short = 'x', long, default_value_t = 1, value_name = "N", help_heading = "Publishers")]
    pub producers: usize,
    /// Body size; below 16, messages can only be counted
    #[arg(short, long, default_value_t = 16, value_name = "BYTES", help_heading = "Publishers")]
    pub size: usize,
    /// A mix of body sizes, in place of --size
    #[arg(long, value_delimiter = ',', value_name = "BYTES:WEIGHT", help_heading = "Publishers")]
    pub sizes: Vec<WeightedSize>,
    /// Body sizes that follow each other in time, and then begin again. May be repeated
    #[arg(long, value_name = "BYTES:SECONDS", help_heading = "Publishers")]
    pub variable_size: Vec<Stage>,
    /// Files to send as bodies in turn
    #[arg(
        short = 'B',
        long,
        value_delimiter = ',',
        value_name = "FILES",
        help_heading = "Publishers"
    )]
    pub body: Vec<PathBuf>,
    /// Send random JSON objects of --size bytes
    #[arg(long, help_heading = "Publishers")]
    pub json_body: bool,
    /// How many such objects to make [default: 100]
    #[arg(long, value_name = "N", help_heading = "Publishers")]
    pub body_count: Option<u16>,
    /// How many different fields they draw on [default: 1000]
    #[arg(long, value_name = "N", help_heading = "Publishers")]
    pub body_field_count: Option<u16>,
    /// The messages' content type
    #[arg(short = 'T', long, value_name = "TYPE", help_heading = "Publishers")]
    pub body_content_type: Option<String>,
    /// Messages a second for each publisher, on a fixed schedule
    #[arg(short, long, value_name = "N", help_heading = "Publishers")]
    pub rate: Option<f64>,
    /// Rates that follow each other in time, in place of --rate. May be repeated
    #[arg(long, value_name = "N:SECONDS", help_heading = "Publishers")]
    pub variable_rate: Vec<Stage>,
    /// Each publisher waits a random time of up to this before it starts
    #[arg(long, value_name = "SECONDS", help_heading = "Publishers")]
    pub producer_random_start_delay: Option<u32>,
    /// Seconds between each publisher's messages, in place of --rate
    #[arg(short = 'P', long, value_name = "SECONDS", help_heading = "Publishers")]
    pub publishing_interval: Option<f64>,
    /// Messages for each publisher to send; 0 for no limit
    #[arg(short = 'C', long, value_name = "N", help_heading = "Publishers")]
    pub pmessages: Option<u64>,
    /// Use confirms, with at most this many unconfirmed
    #[arg(short, long, value_name = "N", help_heading = "Publishers")]
    pub confirm: Option<u64>,
    /// Publish in transactions of this many messages, and wait for each commit
    #[arg(short = 'm', long, value_name = "N", help_heading = "Publishers")]
    pub ptxsize: Option<u64>,
    /// Most messages of a publisher that are not yet delivered; 0 for no bound
    /// [default: as many as fit --in-flight-bytes, or 1 with --rpc]
    #[arg(long, value_name = "N", help_heading = "Publishers")]
    pub in_flight: Option<u64>,
    /// The same bound in bytes on the wire; the lower one holds
    #[arg(long, default_value_t = 1 << 20, value_name = "BYTES", help_heading = "Publishers")]
    pub in_flight_bytes: u64,
    /// Message flags; persistent also makes the queues durable
    #[arg(short, long, value_delimiter = ',', help_heading = "Publishers")]
    pub flag: Vec<MessageFlag>,
    /// Properties, such as priority=5,expiration=1000; other keys become headers
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = "Publishers")]
    pub message_properties: Option<Fields>,
    /// Give messages the priorities from 0 to N-1 in turn
    #[arg(long, value_name = "N", help_heading = "Publishers")]
    pub priorities: Option<u8>,
    /// Consumers answer each message by direct reply-to, and publishers time the round trip
    #[arg(long, help_heading = "Publishers")]
    pub rpc: bool,

    /// Consumers
    #[arg(short = 'y', long, default_value_t = 1, value_name = "N", help_heading = "Consumers")]
    pub consumers: usize,
    /// Consume without acks
    #[arg(short, long, help_heading = "Consumers")]
    pub autoack: bool,
    /// Prefetch of each consumer
    #[arg(short, long, value_name = "N", help_heading = "Consumers")]
    pub qos: Option<u16>,
    /// Prefetch of each channel
    #[arg(short = 'Q', long, value_name = "N", help_heading = "Consumers")]
    pub global_qos: Option<u16>,
    /// Send one ack for this many deliveries
    #[arg(short = 'A', long, default_value_t = 1, value_name = "N", help_heading = "Consumers")]
    pub multi_ack_every: u64,
    /// Hold this many deliveries, then ack them one by one in a shuffled order
    #[arg(long, value_name = "N", help_heading = "Consumers")]
    pub shuffle_acks: Option<u16>,
    /// Ack in transactions of this many deliveries
    #[arg(short = 'n', long, value_name = "N", help_heading = "Consumers")]
    pub ctxsize: Option<u64>,
    /// Nack deliveries in place of acking them
    #[arg(long, help_heading = "Consumers")]
    pub nack: bool,
    /// Whether a nack requeues [default: true]
    #[arg(long, value_name = "BOOL", help_heading = "Consumers")]
    pub requeue: Option<bool>,
    /// Messages a second for each consumer
    #[arg(short = 'R', long, value_name = "N", help_heading = "Consumers")]
    pub consumer_rate: Option<f64>,
    /// Time that a consumer spends on each message
    #[arg(short = 'L', long, value_name = "MICROSECONDS", help_heading = "Consumers")]
    pub consumer_latency: Option<f64>,
    /// Such times that follow each other. May be repeated
    #[arg(long, value_name = "MICROSECONDS:SECONDS", help_heading = "Consumers")]
    pub variable_latency: Vec<Stage>,
    /// Messages for each consumer to receive; 0 for no limit
    #[arg(short = 'D', long, value_name = "N", help_heading = "Consumers")]
    pub cmessages: Option<u64>,
    /// Use basic.get
    #[arg(long, help_heading = "Consumers")]
    pub polling: bool,
    /// Pause before each basic.get
    #[arg(long, default_value_t = 0, value_name = "MILLISECONDS", help_heading = "Consumers")]
    pub polling_interval: u32,
    /// Arguments of basic.consume
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = "Consumers")]
    pub consumer_args: Option<Fields>,
    /// Where in a stream to begin: first, last, next, a number, or a time such as 2026-01-31T12:00:00Z
    #[arg(long, value_name = "OFFSET", help_heading = "Consumers")]
    pub stream_consumer_offset: Option<String>,

    /// One queue for everyone [default: a new one for each consumer, each with every message]
    #[arg(short = 'u', long, value_name = "NAME", help_heading = "Topology")]
    pub queue: Option<String>,
    /// This many new queues, which publishers and consumers take in turn
    #[arg(long, value_name = "N", help_heading = "Topology")]
    pub queues: Option<usize>,
    /// The same with names, such as perf-%d or perf-%03d
    #[arg(long, value_name = "PATTERN", help_heading = "Topology")]
    pub queue_pattern: Option<String>,
    /// The pattern's first number
    #[arg(short = 'F', long, value_name = "N", help_heading = "Topology")]
    pub queue_pattern_from: Option<usize>,
    /// The pattern's last number
    #[arg(long, value_name = "N", help_heading = "Topology")]
    pub queue_pattern_to: Option<usize>,
    /// Arguments of queue.declare, such as x-max-length=1000
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = "Topology")]
    pub queue_args: Option<Fields>,
    /// Declare quorum queues, and publish persistent messages
    #[arg(long, help_heading = "Topology")]
    pub quorum_queue: bool,
    /// Declare streams, and publish persistent messages
    #[arg(long, help_heading = "Topology")]
    pub stream_queue: bool,
    /// Give each queue a dead-letter queue, and consume from that
    #[arg(long, help_heading = "Topology")]
    pub dead_letters: bool,
    /// The exchange; "" is the default exchange [default: a new one, or the type's name if the
    /// queues are named]
    #[arg(short, long, value_name = "NAME", help_heading = "Topology")]
    pub exchange: Option<String>,
    /// The exchange's type: direct, fanout, topic, headers, or any other that the broker has
    #[arg(short = 't', long = "type", id = "type", default_value = "direct")]
    #[arg(value_name = "TYPE", help_heading = "Topology")]
    #[serde(rename = "type")]
    pub exchange_type: String,
    /// Arguments of exchange.declare, such as x-delayed-type=direct
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = "Topology")]
    pub exchange_args: Option<Fields>,
    /// One routing key for every message and queue [default: one for each queue]
    #[arg(short = 'k', long, value_name = "KEY", help_heading = "Topology")]
    pub routing_key: Option<String>,
    /// Bindings, spread over the queues: keys, wildcard patterns or pairs of headers
    #[arg(long, value_name = "N", help_heading = "Topology")]
    pub bindings: Option<usize>,
    /// Each publisher uses this many keys in turn, each of which matches one binding
    #[arg(long, value_name = "N", help_heading = "Topology")]
    pub keys: Option<usize>,
    /// Use queues and exchanges that exist as they are, whatever their arguments
    #[arg(short, long, help_heading = "Topology")]
    pub predeclared: bool,
    /// Bind nothing
    #[arg(long, help_heading = "Topology")]
    pub skip_binding_queues: bool,
    /// Whether to remove what the run declared [default: true, unless it only fills named queues]
    #[arg(long, value_name = "BOOL", help_heading = "Topology")]
    pub auto_delete: Option<bool>,
}

/// The flags' defaults, so that a file and a command line cannot disagree.
impl Default for Workload {
    fn default() -> Self {
        let matches = Self::augment_args(clap::Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&matches).expect("no flag is required")
    }
}

impl Workload {
    pub fn read(path: &Path) -> Result<Self> {
        let context = || format!("cannot read the workload {}", path.display());
        let text = std::fs::read_to_string(path).with_context(context)?;
        ensure!(!text.trim().is_empty(), "the workload {} is empty", path.display());
        let mut workload: Self = toml::from_str(&text).with_context(context)?;
        workload.id = workload.id.or_else(|| Some(path.file_stem()?.to_string_lossy().into()));
        Ok(workload)
    }

    pub fn name(&self) -> &str {
        self.id.as_deref().unwrap_or("perf")
    }

    pub fn has_named_queues(&self) -> bool {
        self.queue.is_some() || self.queue_pattern.is_some()
    }

    /// As in PerfTest, 0 stands for none of these.
    pub fn without_zeros(mut self) -> Self {
        for count in
            [&mut self.pmessages, &mut self.cmessages, &mut self.ptxsize, &mut self.ctxsize]
        {
            count.take_if(|it| *it == 0);
        }
        for time in [&mut self.time, &mut self.consumer_latency] {
            time.take_if(|it| *it == 0.0);
        }
        Self { multi_ack_every: self.multi_ack_every.max(1), ..self }
    }

    /// How many publishers share a connection.
    pub fn publishers_each(&self) -> u16 {
        self.publisher_channels.unwrap_or(self.channels)
    }

    pub fn consumers_each(&self) -> u16 {
        self.consumer_channels.unwrap_or(self.channels)
    }

    /// Whether it ends with its last message.
    pub fn is_counted(&self) -> bool {
        self.pmessages.is_some() || self.cmessages.is_some() || self.exit_when.is_some()
    }

    /// The figure that stands for the run: its churn, else its deliveries, else its publishes.
    pub fn headline<T>(&self, operations: T, deliveries: T, publishes: T) -> T {
        match self.churn {
            Some(_) => operations,
            None if self.consumers > 0 => deliveries,
            None => publishes,
        }
    }

    /// This workload with only the settings that bear on churn.
    pub fn without_traffic(&self) -> Self {
        let Self { id, description, flag, .. } = self.clone();
        let Self { time, warmup, interval, patience, spin, heartbeat, framemax, .. } = *self;
        let Self { tls, churn, pmessages, disable_connection_recovery, .. } = *self;
        let run = Self { id, description, time, warmup, interval, patience, ..Self::default() };
        let servers_startup_timeout = self.servers_startup_timeout;
        let run = Self { disable_connection_recovery, servers_startup_timeout, ..run };
        Self { spin, heartbeat, framemax, tls, churn, pmessages, flag, ..run }
    }

    /// How many messages may await a confirm or a commit, if they get one.
    pub fn unconfirmed_max(&self) -> Option<u64> {
        self.confirm.or(self.ptxsize)
    }

    /// The lower of the two prefetches, since a channel has one consumer.
    pub fn prefetch(&self) -> Option<u64> {
        [self.qos, self.global_qos].into_iter().flatten().filter(|n| *n > 0).min().map(u64::from)
    }

    /// How many deliveries a consumer holds before it acks them.
    pub fn settled_together(&self) -> u64 {
        self.shuffle_acks.map_or(self.multi_ack_every, u64::from)
    }

    pub fn warmup_seconds(&self) -> f64 {
        self.warmup.unwrap_or(if self.time.is_some() && !self.is_counted() { 1.0 } else { 0.0 })
    }

    /// Each publisher's messages a second, if they are paced.
    pub fn publish_rate(&self) -> Option<f64> {
        self.rate.or(self.publishing_interval.map(f64::recip)).or(Stage::mean(&self.variable_rate))
    }

    /// Each consumer's messages a second, if they are slowed.
    pub fn consume_rate(&self) -> Option<f64> {
        let latency =
            self.consumer_latency.or(Stage::mean(&self.variable_latency).filter(|it| *it > 0.0));
        self.consumer_rate.or(latency.map(|micros| 1e6 / micros))
    }

    pub fn queue_type(&self) -> Option<String> {
        let flagged =
            self.quorum_queue.then_some("quorum").or(self.stream_queue.then_some("stream"));
        flagged.map(String::from).or_else(|| self.queue_args.as_ref()?.text("x-queue-type"))
    }

    pub fn is_persistent(&self) -> bool {
        self.flag.contains(&MessageFlag::Persistent)
            || self.queue_type().is_some_and(|t| t != "classic")
    }
}
