//! Field tables, from JSON and to JSON.

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::lossless::Loss;
use super::strings::{decoded, encoded, short};
use crate::message::{ArrayBuf, Table, TableBuf, Value};

/// A field table in a request.
#[derive(Default, Deserialize)]
#[serde(try_from = "Json")]
pub(in crate::admin) struct FieldTable(pub TableBuf);

impl TryFrom<Json> for FieldTable {
    type Error = String;

    fn try_from(given: Json) -> Result<Self, String> {
        let table = match &given {
            Json::Object(object) => to_table(object)?,
            // Erlang and PHP write an empty object as an empty list.
            Json::Array(items) if items.is_empty() => TableBuf::default(),
            _ => return Err("expected an object".into()),
        };
        Table::parse(table.as_table().as_bytes()).map_err(|fault| fault.to_string())?;
        Ok(Self(table))
    }
}

fn to_table(object: &Map<String, Json>) -> Result<TableBuf, String> {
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
            take(value.ok_or_else(|| Loss::Number(number.to_string()).to_string())?);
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
pub(in crate::admin) fn table(table: Table) -> Json {
    let mut object = Map::new();
    for (name, value) in table.iter() {
        object.entry(encoded(name)).or_insert_with(|| field_value(value));
    }
    object.into()
}

/// JSON has no number for what is not finite, so that is spelt out.
fn float(number: f64) -> Json {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

pub(in crate::admin) fn field_value(value: Value) -> Json {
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
        Value::Array(items) => items.iter().map(field_value).collect(),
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
        assert_eq!(FieldTable::try_from(table(fields.as_table())).unwrap().0, fields);
    }
}
