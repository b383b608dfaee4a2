//! A message's `x-death` header, which lists where and why it has been dead-lettered.

use crate::message::{Table, Value};
use crate::store::DeathReason;

pub const DEATHS: &str = "x-death";

impl DeathReason {
    pub const ALL: [Self; 4] =
        [Self::Rejected, Self::Expired, Self::MaxLength, Self::DeliveryLimit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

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

/// A field of a death. A client can write this header, so the field may be missing or no name,
/// and is then returned as empty.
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
