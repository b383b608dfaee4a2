//! Reading JSON bodies as people and tools write them, and AMQP's values as JSON.

mod field_table;
pub(super) mod lossless;
mod strings;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value as Json};

pub(super) use self::field_table::{FieldTable, table};
pub(super) use self::strings::{ShortBytes, ShortText, encoded, text};
use super::failure::Failure;

pub(super) type Object = Map<String, Json>;

/// An object with the entries of both. Where both have a key, `other` wins.
pub(super) fn merged(mut one: Json, other: Json) -> Json {
    if let (Json::Object(one), Json::Object(other)) = (&mut one, other) {
        one.extend(other);
    }
    one
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Failure::bad("this is not UTF-8 text; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    let value = serde_json::from_str(text)
        .map_err(|error| Failure::bad(format_args!("cannot read the JSON: {error}")))?;
    lossless::check(text).map_err(Failure::bad)?;
    Ok(value)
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
