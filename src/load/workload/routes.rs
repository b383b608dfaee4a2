//! The names, bindings and keys of a workload, made so that every message's queues are known.

use anyhow::{Context, Result, bail, ensure};

use super::settings::Workload;
use crate::base::limits::LOAD_OBJECTS_MAX;
use crate::message::TableBuf;
use crate::protocol::amqp091::client::short_string;

#[derive(Clone, Copy, PartialEq)]
enum ExchangeType {
    Direct,
    Fanout,
    Topic,
    Headers,
    /// A plug-in's type. Keys are made as for direct, but nothing is known of where they go.
    Unknown,
}

/// A key and a table: a binding's arguments, or a message's headers.
#[derive(Default)]
pub struct KeyAndTable {
    pub key: String,
    pub table: TableBuf,
}

/// Binding `b` leads to queue `b % queues`, and key `k` matches binding `k % bindings` alone.
pub struct Routes {
    pub exchange: String,
    pub queues: Vec<String>,
    pub bindings: usize,
    /// How many keys each publisher takes in turn. Otherwise it keeps to one.
    keys: Option<usize>,
    exchange_type: ExchangeType,
    /// The key of every binding and message, if there is only one.
    shared_key: Option<String>,
    /// Named queues are bound by their names, on which separate hosts agree.
    is_keyed_by_name: bool,
}

impl Routes {
    pub fn new(workload: &Workload) -> Result<Self> {
        let prefix = format!("perf-{:05x}", fastrand::u32(..1 << 20));
        let queues = queue_names(workload, &prefix)?;
        let is_named = workload.has_named_queues();
        let exchange = match workload.exchange.as_deref() {
            Some("amq.default") => String::new(),
            Some(name) => name.to_owned(),
            None if is_named => workload.exchange_type.clone(),
            None => prefix,
        };
        let delayed_type = workload.exchange_args.as_ref().and_then(|a| a.text("x-delayed-type"));
        let exchange_type = match delayed_type.as_ref().unwrap_or(&workload.exchange_type).as_str()
        {
            _ if exchange.is_empty() => ExchangeType::Direct,
            "direct" => ExchangeType::Direct,
            "fanout" => ExchangeType::Fanout,
            "topic" => ExchangeType::Topic,
            "headers" => ExchangeType::Headers,
            _ => ExchangeType::Unknown,
        };
        let is_spread = workload.bindings.is_some() || workload.keys.is_some();
        let is_copied = !is_named && workload.queues.is_none() && !is_spread;
        let shared_key = (workload.routing_key.clone())
            .or_else(|| (is_copied && !exchange.is_empty()).then(|| "k".into()));
        ensure!(
            !(is_spread && shared_key.is_some()),
            "--routing-key excludes --bindings and --keys"
        );
        let bindings = workload.bindings.unwrap_or(queues.len());
        ensure!(bindings >= queues.len(), "--bindings must be at least the number of queues");
        ensure!(
            !exchange.is_empty() || bindings == queues.len(),
            "the default exchange takes no --bindings"
        );
        let names = [&exchange, &workload.exchange_type].into_iter().chain(&shared_key);
        names.chain(&queues).try_for_each(|name| short_string(name).map(drop))?;
        let is_keyed_by_name = exchange.is_empty() || is_named && !is_spread;
        let keys = workload.keys;
        Ok(Self { exchange, queues, bindings, keys, exchange_type, shared_key, is_keyed_by_name })
    }

    /// Whether it is known which queues each message reaches.
    pub fn is_predictable(&self) -> bool {
        let has_foreign_key = self.exchange.is_empty()
            && self.shared_key.as_ref().is_some_and(|key| self.queues != std::slice::from_ref(key));
        self.exchange_type != ExchangeType::Unknown && !has_foreign_key
    }

    /// Whether every queue gets every message.
    pub fn is_broadcast(&self) -> bool {
        self.exchange_type == ExchangeType::Fanout || self.shared_key.is_some()
    }

    pub fn binding(&self, binding: usize) -> KeyAndTable {
        let mut route = self.message(binding);
        if self.exchange_type == ExchangeType::Headers {
            route.table.push("x-match", "all");
        } else if self.has_wildcards() {
            route.key = match binding % 3 {
                0 => format!("r{}.s{binding}.*", binding % 10),
                1 => format!("r{}.s{binding}.#", binding % 10),
                _ => format!("*.s{binding}.*"),
            };
        }
        route
    }

    pub fn message(&self, key: usize) -> KeyAndTable {
        let binding = if self.shared_key.is_some() { 0 } else { key % self.bindings };
        let mut route = KeyAndTable::default();
        if self.exchange_type == ExchangeType::Headers {
            route.table.push("region", format!("r{}", binding % 10).as_str());
            route.table.push("kind", format!("k{}", binding / 10).as_str());
        }
        route.key = match &self.shared_key {
            Some(key) => key.clone(),
            None if self.is_keyed_by_name => self.queues[binding].clone(),
            None if self.has_wildcards() => format!("r{}.s{binding}.e{key}", binding % 10),
            None if matches!(self.exchange_type, ExchangeType::Headers | ExchangeType::Fanout) => {
                String::new()
            }
            None => format!("k{binding}"),
        };
        route
    }

    fn has_wildcards(&self) -> bool {
        self.exchange_type == ExchangeType::Topic
            && self.shared_key.is_none()
            && !self.is_keyed_by_name
    }

    /// The keys that a publisher takes in turn.
    pub fn keys_of(&self, publisher: usize) -> std::ops::Range<usize> {
        self.keys.map_or(publisher..publisher + 1, |keys| 0..keys)
    }

    /// How many flows each publisher has: one for each set of queues that it reaches.
    pub fn flows_each(&self) -> usize {
        if self.keys.is_some() && !self.is_broadcast() { self.queues.len() } else { 1 }
    }

    /// Which of its publisher's flows a key belongs to.
    pub fn flow_of(&self, key: usize) -> usize {
        key % self.bindings % self.flows_each()
    }

    /// The one queue that a publisher's flow reaches, or `None` if it reaches all.
    pub fn queue_of(&self, publisher: usize, flow: usize) -> Option<usize> {
        let own = publisher % self.bindings % self.queues.len();
        (!self.is_broadcast()).then_some(if self.keys.is_some() { flow } else { own })
    }
}

fn queue_names(workload: &Workload, prefix: &str) -> Result<Vec<String>> {
    let range = workload.queue_pattern_from.zip(workload.queue_pattern_to);
    match (&workload.queue, &workload.queue_pattern, workload.queues, range) {
        (Some(name), None, None, None) if !name.is_empty() => Ok(vec![name.clone()]),
        (None, None, count, None) => {
            let count = count.unwrap_or(workload.consumers.max(1));
            Ok((0..count).map(|number| format!("{prefix}-{number}")).collect())
        }
        (None, Some(pattern), None, Some((from, to))) => {
            ensure!(
                from <= to && to - from < LOAD_OBJECTS_MAX,
                "a queue pattern must name between 1 and {LOAD_OBJECTS_MAX} queues"
            );
            let parts = pattern.split_once('%').and_then(|(before, rest)| {
                let (width, after) = rest.split_once('d')?;
                Some((before, usize::from(format!("0{width}").parse::<u8>().ok()?), after))
            });
            let (before, width, after) =
                parts.context("--queue-pattern needs %d or such as %03d")?;
            Ok((from..=to).map(|number| format!("{before}{number:0width$}{after}")).collect())
        }
        _ => bail!("give one of --queue, --queues, or --queue-pattern with its -from and -to"),
    }
}
