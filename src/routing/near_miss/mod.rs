//! How close a binding came to matching a message, and why it did not, in words.
//!
//! Nothing here decides whether a binding matches. It is asked only about those that did not.

mod headers;
mod topic;

use std::fmt::Write;

use self::headers::GivenHeaders;
use super::Kind;
use super::consistent_hash::HashOn;
use crate::message::{Properties, Table};

/// Zero is no difference, and [`UNRELATED`] that of two words with nothing in common.
type Distance = u32;

/// The distance of a typo such as the wrong case, where the intent is clear.
const TYPO: Distance = 10;
const UNRELATED: Distance = 100;

/// How many of a message's routing keys are compared with bindings.
const KEYS_MAX: usize = 4;
/// How many bindings pass the rough comparison, which is linear, and get the exact one.
const SHORTLIST: usize = 32;
const QUOTE_MAX_CHARS: usize = 80;

pub struct NearMiss {
    /// The binding's position among those that were given.
    pub index: usize,
    pub reason: String,
}

/// The closest few of an exchange's bindings that did not match, each a key and arguments.
pub fn near_misses(
    (kind, exchange_arguments): (Kind, Table),
    bindings: &[(&[u8], Table)],
    keys: &[&[u8]],
    properties: &Properties,
    count: usize,
) -> Vec<NearMiss> {
    let keys = &keys[..keys.len().min(KEYS_MAX)];
    let words: Vec<_> = keys.iter().map(|key| topic::words(key)).collect();
    let headers = GivenHeaders::new(properties.headers.unwrap_or_default());
    let rough = |&(bound, arguments): &(&[u8], Table)| match kind {
        Kind::Direct => keys.iter().map(|key| distance(key, bound)).min(),
        Kind::Topic => words.iter().map(|key| topic::rough_distance(key, bound)).min(),
        Kind::Headers => Some(headers.distance(arguments)),
        Kind::ConsistentHash | Kind::ModulusHash | Kind::Random | Kind::LocalRandom => Some(0),
        Kind::Fanout => None,
    };
    let exact = |(bound, arguments)| match kind {
        Kind::Direct => keys.iter().map(|key| direct_miss(key, bound)).min(),
        Kind::Topic => words.iter().map(|key| topic::miss(key, bound)).min(),
        Kind::Headers => Some((headers.distance(arguments), headers.reason(arguments))),
        Kind::ConsistentHash => Some((0, hash_miss(exchange_arguments, properties))),
        Kind::ModulusHash => Some((0, hash_miss(Table::default(), properties))),
        Kind::Random | Kind::LocalRandom => {
            Some((0, "chance chooses one binding for each message".into()))
        }
        Kind::Fanout => None,
    };
    let mut shortlist: Vec<_> =
        bindings.iter().enumerate().filter_map(|(index, it)| Some((rough(it)?, index))).collect();
    if shortlist.len() > SHORTLIST {
        shortlist.select_nth_unstable(SHORTLIST);
        shortlist.truncate(SHORTLIST);
    }
    let ranked = shortlist.into_iter().filter_map(|(_, index)| {
        exact(bindings[index]).map(|(distance, reason)| (distance, index, reason))
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_unstable();
    ranked.into_iter().take(count).map(|(_, index, reason)| NearMiss { index, reason }).collect()
}

/// Grows with the share of the longer text that lies between their common beginning and end.
fn distance(one: &[u8], other: &[u8]) -> Distance {
    if one == other {
        return 0;
    }
    let is_alike = |(one, other): &(&u8, &u8)| one.eq_ignore_ascii_case(other);
    let front = one.iter().zip(other).take_while(is_alike).count();
    let back = one[front..].iter().rev().zip(other[front..].iter().rev()).take_while(is_alike);
    let longer = one.len().max(other.len());
    scaled(longer - front - back.count(), longer)
}

fn scaled(differing: usize, length: usize) -> Distance {
    TYPO + (differing * (UNRELATED - TYPO) as usize).div_ceil(length.max(1)) as Distance
}

/// A remark on two different texts that are easily taken for the same, or else nothing.
fn typo_hint(given: &[u8], wanted: &[u8]) -> &'static str {
    let [given, wanted] = [given, wanted].map(String::from_utf8_lossy);
    match () {
        () if given == wanted => " (they differ in bytes that are not UTF-8)",
        () if given.to_lowercase() == wanted.to_lowercase() => " (only the case differs)",
        () if given.trim() == wanted.trim() => " (only white space differs)",
        () => "",
    }
}

fn quoted(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    match text.char_indices().nth(QUOTE_MAX_CHARS) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn direct_miss(key: &[u8], bound: &[u8]) -> (Distance, String) {
    let mut reason = format!("the key is {}, the binding wants {}", quoted(key), quoted(bound));
    let hint = typo_hint(key, bound);
    reason += hint;
    if topic::words(bound).iter().any(|word| matches!(*word, b"*" | b"#")) {
        reason += "; `*` and `#` are wildcards only in a topic exchange";
        let (as_topic, _) = topic::miss(&topic::words(key), bound);
        return (TYPO + as_topic, reason);
    }
    let [key, bound] = [key, bound].map(|it| String::from_utf8_lossy(it).to_lowercase());
    let edits = if hint.is_empty() { strsim::osa_distance(&key, &bound) } else { 0 };
    (scaled(edits, key.len().max(bound.len())), reason)
}

fn hash_miss(exchange_arguments: Table, properties: &Properties) -> String {
    let headers = properties.headers.unwrap_or_default();
    let (what, is_there) = match HashOn::parse(exchange_arguments).expect("it was checked") {
        HashOn::RoutingKey => ("routing key".into(), true),
        HashOn::Header(name) => {
            (format!("header `{}`", String::from_utf8_lossy(&name)), headers.get(&name).is_some())
        }
        HashOn::CorrelationId => ("correlation_id".into(), properties.correlation_id.is_some()),
        HashOn::MessageId => ("message_id".into(), properties.message_id.is_some()),
        HashOn::Timestamp => ("timestamp".into(), properties.timestamp.is_some()),
    };
    let mut reason = format!("the hash of the {what} falls to another binding");
    if !is_there {
        _ = write!(reason, "; the message has no {what}, and all such go the same way");
    }
    reason
}
