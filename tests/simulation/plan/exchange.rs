//! The exchanges of the plan, and a reference router that says which queues a message must reach.

use std::collections::BTreeSet;

use leveret::message::{Properties, Table, TableBuf, Value};
use leveret::routing::{self, Binding, Router, Scratch};

use super::queue::Queue;

pub const KEYS: [&str; 5] = ["a", "b", "a.b", "c.b", "d"];
/// What bindings are made from. Each type of exchange reads them in its own way.
pub(super) const PATTERNS: [&str; 7] = ["a", "b", "a.b", "*.b", "a.#", "a.*.d", "#"];
pub const DELAYED_EXCHANGE: &str = "late";

#[derive(Debug)]
pub struct Exchange {
    pub name: String,
    pub kind: &'static str,
    /// Whether it takes only dead letters.
    pub is_internal: bool,
    pub alternate: Option<usize>,
    pub queues: Vec<(&'static str, usize)>,
    pub exchanges: Vec<(&'static str, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Destination {
    Queue(usize),
    Exchange(usize),
}

fn words(key: &str) -> impl Iterator<Item = &str> {
    key.split('.').filter(|word| !matches!(*word, "*" | "#"))
}

/// A header for each word of a key. A headers exchange goes by those.
pub fn headers_of(key: &str) -> TableBuf {
    let mut headers = TableBuf::default();
    headers.extend(words(key).map(|word| (word.as_bytes(), Value::Bool(true))));
    headers
}

fn is_topic_match(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|at| is_topic_match(rest, &key[at..])),
        ([first, rest @ ..], [word, more @ ..]) => {
            (first == word || *first == "*") && is_topic_match(rest, more)
        }
        _ => pattern.is_empty() && key.is_empty(),
    }
}

impl Exchange {
    /// The key and the arguments of a binding.
    pub fn binding(&self, pattern: &'static str) -> (&'static str, TableBuf) {
        match self.kind {
            "headers" if pattern.contains('*') => ("", headers_of(pattern).with("x-match", "any")),
            "headers" => ("", headers_of(pattern)),
            "x-consistent-hash" => (["1", "2", "5"][pattern.len() / 2], TableBuf::default()),
            _ => (pattern, TableBuf::default()),
        }
    }

    /// Only the first key has headers.
    fn matches(&self, pattern: &str, keys: &[&str]) -> bool {
        let has = |wanted| words(keys[0]).any(|word| word == wanted);
        match self.kind {
            "direct" => keys.contains(&pattern),
            "topic" => keys.iter().any(|key| {
                is_topic_match(&Vec::from_iter(pattern.split('.')), &Vec::from_iter(key.split('.')))
            }),
            "headers" if pattern.contains('*') => words(pattern).any(has),
            "headers" => words(pattern).all(has),
            _ => true,
        }
    }
}

/// The queues that a message reaches from the exchange `first`, by a naive reference router.
pub fn route(all: &[Exchange], queues: &[Queue], first: usize, keys: &[&str]) -> BTreeSet<usize> {
    let (mut reached, mut visited, mut unvisited) = (BTreeSet::new(), BTreeSet::new(), vec![first]);
    while let Some(index) = unvisited.pop() {
        if !visited.insert(index) {
            continue;
        }
        let destinations = matches(all, queues, &all[index], keys);
        unvisited.extend(all[index].alternate.filter(|_| destinations.is_empty()));
        for destination in destinations {
            match destination {
                Destination::Queue(queue) => _ = reached.insert(queue),
                Destination::Exchange(next) => unvisited.push(next),
            }
        }
    }
    reached
}

fn matches(
    all: &[Exchange],
    queues: &[Queue],
    exchange: &Exchange,
    keys: &[&str],
) -> Vec<Destination> {
    let bindings = (exchange.queues.iter().map(|&(pattern, it)| (pattern, Destination::Queue(it))))
        .chain(
            exchange.exchanges.iter().map(|&(pattern, it)| (pattern, Destination::Exchange(it))),
        );
    if exchange.kind != "x-consistent-hash" {
        return bindings.filter(|it| exchange.matches(it.0, keys)).map(|it| it.1).collect();
    }
    // The hash is the broker's own. Fed with names alone, it shows that a key's queue depends
    // on no shard, id or restart.
    let mut ring = Router::new(routing::Kind::ConsistentHash, Table::default());
    for (pattern, target) in bindings {
        let name = match target {
            Destination::Queue(it) => format!("q{}", queues[it].name),
            Destination::Exchange(it) => format!("e{}", all[it].name),
        };
        let (key, target_name) = (exchange.binding(pattern).0.as_bytes(), name.as_bytes());
        ring.bind(Binding { key, arguments: Table::default(), target, target_name });
    }
    let (properties, mut scratch) = (Properties::default(), Scratch::default());
    keys.iter()
        .flat_map(|key| ring.route(key.as_bytes(), &properties, &mut scratch).to_vec())
        .collect()
}
