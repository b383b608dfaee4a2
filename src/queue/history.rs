//! Reading a message's `x-death` header.

use crate::message::{Table, Value};

pub const DEATHS: &str = "x-death";

/// The deaths in a message's headers, the latest first.
pub fn deaths(headers: Table<'_>) -> impl Iterator<Item = Table<'_>> {
    let entries = match headers.get(DEATHS) {
        Some(Value::Array(entries)) => entries,
        _ => Default::default(),
    };
    entries
        .iter()
        .filter_map(|entry| if let Value::Table(death) = entry { Some(death) } else { None })
}

/// A field of a death. It is empty if it is missing, or is no name: a client can write this header.
pub fn text<'a>(death: Table<'a>, name: &str) -> &'a [u8] {
    as_name(death.get(name)).unwrap_or_default()
}

/// The routing key with which the message had come to the queue where it died.
pub fn routing_key(death: Table<'_>) -> Option<&[u8]> {
    let Value::Array(keys) = death.get("routing-keys")? else { return None };
    as_name(keys.iter().next())
}

fn as_name(value: Option<Value<'_>>) -> Option<&[u8]> {
    value?.as_string().filter(|name| name.len() <= 255)
}
