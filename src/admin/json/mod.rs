//! Reading JSON bodies as people and tools write them, and AMQP's values as JSON.

mod field_table;
pub(super) mod lossless;
mod strings;

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeOwned, Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json};

pub(super) use self::field_table::{FieldTable, field_value, table};
pub(super) use self::strings::{ShortBytes, ShortText, encoded, text};
use super::failure::Failure;
use super::memory_budget::Reservation;
use crate::base::limits::HTTP_SMALL_BODY_BYTES;

pub(super) type Object = Map<String, Json>;

/// An object with the entries of both. Where both have a key, `other` wins.
pub(super) fn merged(mut one: Json, other: Json) -> Json {
    if let (Json::Object(one), Json::Object(other)) = (&mut one, other) {
        one.extend(other);
    }
    one
}

pub(super) fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Failure> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Failure::bad("this is not UTF-8 text; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    let unreadable = |error| Failure::bad(format_args!("cannot read the JSON: {error}"));
    // The check needs JSON that is well formed, and bounds the keys before they are kept.
    serde_json::from_str::<IgnoredAny>(text).map_err(unreadable)?;
    lossless::check(text).map_err(Failure::bad)?;
    serde_json::from_str(text).map_err(unreadable)
}

/// The most memory that JSON takes as a tree, which can be a hundred times its size.
pub(super) fn tree_bytes(json: &[u8]) -> usize {
    let bytes = |byte: &u8| match byte {
        // A node of a B-tree, the least that a vector takes, and an element with its slack.
        b'{' => 640,
        b'[' => 4 * size_of::<Json>(),
        b',' => 4 * size_of::<Json>(),
        _ => 1,
    };
    json.iter().map(bytes).sum()
}

/// As [`parse`], for a tree. That of a small body is never refused, as it is gone before another
/// request is served.
pub(super) fn parse_tree<T: DeserializeOwned>(
    bytes: &[u8],
    memory: &Reservation,
) -> Result<T, Failure> {
    if bytes.len() > HTTP_SMALL_BODY_BYTES {
        memory.take(tree_bytes(bytes))?;
    }
    parse(bytes)
}

/// Calls `visit` with each element of a list, without keeping them. A null is an empty list, and
/// anything else gives `None`.
pub(super) fn for_each_element<'a>(
    list: &'a RawValue,
    visit: impl FnMut(&'a RawValue) -> Result<(), Failure>,
) -> Option<Result<(), Failure>> {
    struct Elements<F>(F);

    impl<'a, F: FnMut(&'a RawValue) -> Result<(), Failure>> Visitor<'a> for Elements<F> {
        type Value = Result<(), Failure>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(Ok(()))
        }

        fn visit_seq<A: SeqAccess<'a>>(mut self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut outcome = Ok(());
            while let Some(element) = list.next_element()? {
                outcome = outcome.and_then(|()| (self.0)(element));
            }
            Ok(outcome)
        }
    }

    list.deserialize_any(Elements(visit)).ok()
}

/// A list whose elements are made as they are written. It can be written once.
pub(super) struct Streamed<I>(Cell<Option<I>>);

pub(super) fn streamed<I: Iterator<Item: Serialize>>(elements: I) -> Streamed<I> {
    Streamed(Cell::new(Some(elements)))
}

impl<I: Iterator<Item: Serialize>> Serialize for Streamed<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.take().expect("it is written once"))
    }
}

/// Deserialises an object, with an error that names the field. A null counts as a missing field.
pub(super) fn typed<T: DeserializeOwned>(mut object: Object) -> Result<T, Failure> {
    object.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Json::Object(object)).map_err(Failure::bad)
}

/// Deserialises a number or a flag that may be in quotes, as `rabbitmqadmin` and templates send it.
pub(super) fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    given: D,
) -> Result<T, D::Error> {
    match Json::deserialize(given)? {
        Json::String(text) => serde_json::from_str(&text.to_lowercase())
            .map_err(|_| D::Error::custom(format_args!("\"{text}\" is not a valid value"))),
        other => T::deserialize(other).map_err(D::Error::custom),
    }
}

/// Deserialises a field for which an empty string means nothing, as Terraform sends it.
pub(super) fn unless_empty<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    given: D,
) -> Result<Option<T>, D::Error> {
    let given = Some(Json::deserialize(given)?).filter(|it| !it.is_null() && it != "");
    given.map(T::deserialize).transpose().map_err(D::Error::custom)
}

/// A user's or a vhost's tags: a list, or one string with commas.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of tags")]
pub(super) enum Tags {
    List(Vec<String>),
    Text(String),
}

impl From<Tags> for Vec<String> {
    fn from(tags: Tags) -> Self {
        let list = match tags {
            Tags::List(list) => list,
            Tags::Text(text) => text.split(',').map(String::from).collect(),
        };
        list.iter().map(|tag| tag.trim()).filter(|tag| !tag.is_empty()).map(String::from).collect()
    }
}

/// For fields whose default is true.
pub(super) fn default_true() -> bool {
    true
}
