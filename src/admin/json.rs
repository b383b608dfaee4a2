//! JSON in and out: answers, bodies as people write them, and field tables.

use std::borrow::Cow;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value as Json};

use super::exact::{self, Inexact};
use super::failure::Failure;
use crate::base::ids::Name;
use crate::message::{ArrayBuf, Table, TableBuf, Value};

pub(super) type Object = Map<String, Json>;

/// What RabbitMQ puts before the Base64 of a string that JSON cannot hold.
const NOT_UTF8: &str = "Not UTF-8, base64 is: ";

/// Answers hold hashes and clients' text, so a browser may neither keep nor interpret them.
pub(super) fn reply(value: &impl Serialize) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/json"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
    ];
    (headers, serde_json::to_vec(value).expect("keys are strings")).into_response()
}

/// The entries of both.
pub(super) fn merged(mut one: Json, other: Json) -> Json {
    if let (Json::Object(one), Json::Object(other)) = (&mut one, other) {
        one.extend(other);
    }
    one
}

/// For names and binding keys, which are refused when they are declared unless they are UTF-8.
pub(super) fn text(bytes: &[u8]) -> Json {
    String::from_utf8_lossy(bytes).into()
}

/// Text that begins with the prefix is escaped too, or it would be read back as other bytes.
fn needs_escape(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err() || bytes.starts_with(NOT_UTF8.as_bytes())
}

/// Text from which [`decoded`] gives these very bytes back.
pub(super) fn encoded(bytes: &[u8]) -> String {
    match needs_escape(bytes) {
        true => format!("{NOT_UTF8}{}", BASE64_STANDARD.encode(bytes)),
        false => String::from_utf8_lossy(bytes).into(),
    }
}

fn decoded(text: &str) -> Cow<'_, [u8]> {
    let bytes = text.strip_prefix(NOT_UTF8).and_then(|rest| BASE64_STANDARD.decode(rest).ok());
    bytes.filter(|it| needs_escape(it)).map_or(text.as_bytes().into(), Cow::Owned)
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Failure::bad("this is not UTF-8 text; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    let value = serde_json::from_str(text)
        .map_err(|error| Failure::bad(format_args!("cannot read the JSON: {error}")))?;
    exact::check(text).map_err(Failure::bad)?;
    Ok(value)
}

/// The error names the field. A null is taken as a field that is left out.
pub(super) fn typed<T: DeserializeOwned>(mut object: Object) -> Result<T, Failure> {
    object.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Json::Object(object)).map_err(Failure::bad)
}

/// A number or a flag, which `rabbitmqadmin` and templates put in quotes.
pub(super) fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    given: D,
) -> Result<T, D::Error> {
    match Json::deserialize(given)? {
        Json::String(text) => serde_json::from_str(&text.to_lowercase())
            .map_err(|_| D::Error::custom(format_args!("\"{text}\" is not a valid value"))),
        other => T::deserialize(other).map_err(D::Error::custom),
    }
}

/// Text that fits one of AMQP's short strings.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Short(pub Name);

impl TryFrom<String> for Short {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        short(text.as_bytes()).map(Self)
    }
}

/// The same for a key or a property, whose bytes need not be text.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct ShortBytes(pub Name);

impl TryFrom<String> for ShortBytes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        short(&decoded(&text)).map(Self)
    }
}

fn short(bytes: &[u8]) -> Result<Name, &'static str> {
    (bytes.len() <= 255).then(|| bytes.into()).ok_or("it has more than 255 bytes")
}

/// A list, or one string with commas.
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

/// A field table.
#[derive(Default, Deserialize)]
#[serde(try_from = "Json")]
pub(super) struct Fields(pub TableBuf);

impl TryFrom<Json> for Fields {
    type Error = String;

    fn try_from(given: Json) -> Result<Self, String> {
        let table = match &given {
            Json::Object(object) => to_table(object)?,
            // Erlang and PHP write an empty object so.
            Json::Array(items) if items.is_empty() => TableBuf::default(),
            _ => return Err("expected an object".into()),
        };
        Table::parse(table.as_table().as_bytes()).map_err(|fault| fault.to_string())?;
        Ok(Self(table))
    }
}

fn to_table(object: &Object) -> Result<TableBuf, String> {
    let mut table = TableBuf::default();
    for (name, value) in object {
        let name = short(&decoded(name)).map_err(|fault| format!("a key is too long: {fault}"))?;
        to_field(value, &mut |value| table.push(&*name, value))?;
    }
    Ok(table)
}

fn to_field(given: &Json, take: &mut dyn FnMut(Value)) -> Result<(), String> {
    match given {
        Json::Null => take(Value::Void),
        Json::Bool(flag) => take(Value::Bool(*flag)),
        Json::Number(number) => {
            let float = number.as_f64().filter(|_| number.is_f64());
            let value = number.as_i64().map(Value::I64).or(float.map(Value::F64));
            take(value.ok_or_else(|| Inexact::Number(number.to_string()).to_string())?);
        }
        Json::String(text) => take(Value::String(&decoded(text))),
        Json::Object(object) => take(Value::Table(to_table(object)?.as_table())),
        Json::Array(items) => {
            let mut array = ArrayBuf::default();
            items.iter().try_for_each(|item| to_field(item, &mut |value| array.push(value)))?;
            take(Value::Array(array.as_array()));
        }
    }
    Ok(())
}

/// Of two equal keys this shows the first, which is the one that the broker acts on.
pub(super) fn table(table: Table) -> Json {
    let mut object = Object::new();
    for (name, value) in table.iter() {
        object.entry(encoded(name)).or_insert_with(|| field(value));
    }
    object.into()
}

/// JSON has no number for what is not finite, so that is spelt out.
fn float(number: f64) -> Json {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

fn field(value: Value) -> Json {
    match value {
        Value::Bool(flag) => flag.into(),
        Value::F32(number) => float(number.into()),
        Value::F64(number) => float(number),
        // The nearest double prints with the same digits. A division can miss it.
        Value::Decimal { scale, digits } => {
            float(format!("{digits}e-{scale}").parse().expect("it is a number"))
        }
        Value::Timestamp(seconds) => seconds.into(),
        Value::String(bytes) | Value::Bytes(bytes) => encoded(bytes).into(),
        Value::Array(items) => items.iter().map(field).collect(),
        Value::Table(inner) => table(inner),
        integer_or_void => integer_or_void.as_integer().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_json_has_no_type_for_are_shown_whole() {
        let fields = TableBuf::default()
            .with("a", Value::Decimal { scale: 30, digits: 1_234_567_891 })
            .with("b", Value::F64(f64::NAN))
            .with("c", Value::F32(f32::NEG_INFINITY))
            .with("c", "hidden by the first");
        let shown = table(fields.as_table()).to_string();
        assert_eq!(shown, r#"{"a":1.234567891e-21,"b":"NaN","c":"-inf"}"#);
    }

    #[test]
    fn bytes_that_are_no_text_come_back_from_json() {
        let fields = TableBuf::default()
            .with(b"\xfe", Value::String(b"\xff\0"))
            .with(b"\xff", "Not UTF-8, base64 is: dGV4dA==")
            .with("text", "Not UTF-8, base64 is: /w==");
        assert_eq!(Fields::try_from(table(fields.as_table())).unwrap().0, fields);
    }
}
