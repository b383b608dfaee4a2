//! Lists that a user writes as `key=value,key=value` on a command line or as a table in a file.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::message::{TableBuf, Value};
use crate::protocol::amqp091::client::short_string;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, an integer or a boolean")]
pub enum Scalar {
    Bool(bool),
    Integer(i64),
    Text(String),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// Arguments, headers or properties.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fields(BTreeMap<String, Scalar>);

impl Fields {
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).map(Scalar::to_string)
    }

    /// Removes a field, and returns its value as text.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(|value| value.to_string())
    }

    pub fn set(&mut self, name: &str, text: &str) {
        self.0.insert(name.into(), Scalar::Text(text.into()));
    }

    pub fn set_number(&mut self, name: &str, number: u64) {
        self.0.insert(name.into(), Scalar::Integer(number.try_into().unwrap_or(i64::MAX)));
    }

    pub fn to_table(&self) -> Result<TableBuf> {
        let mut table = TableBuf::default();
        for (name, value) in &self.0 {
            let value = match value {
                Scalar::Bool(flag) => Value::Bool(*flag),
                Scalar::Integer(number) => Value::I64(*number),
                Scalar::Text(text) => text.as_str().into(),
            };
            table.push(short_string(name)?, value);
        }
        Ok(table)
    }
}

impl FromStr for Fields {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let field = |pair: &str| {
            let (name, value) = pair.split_once('=').context("expected KEY=VALUE")?;
            let value = value.trim();
            let value = (value.parse().map(Scalar::Integer))
                .or_else(|_| value.parse().map(Scalar::Bool))
                .unwrap_or_else(|_| Scalar::Text(value.into()));
            Ok((name.trim().to_owned(), value))
        };
        list.split(',').map(field).collect::<Result<_>>().map(Self)
    }
}

/// A body size, and how many messages of each cycle have it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WeightedSize {
    pub size: usize,
    pub weight: u16,
}

impl FromStr for WeightedSize {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (size, weight) = text.split_once(':').context("expected BYTES:WEIGHT")?;
        Ok(Self { size: size.trim().parse()?, weight: weight.trim().parse()? })
    }
}

/// Reads a time such as `2007-12-03T10:15:30+01:00` as seconds since 1970.
pub fn iso_seconds(text: &str) -> Option<u64> {
    let (local, zone) =
        text.split_at(text.rfind(['Z', '+', '-']).filter(|at| *at > "YYYY-MM-DD".len())?);
    let east_seconds = match zone.split_at(1) {
        ("Z", "") => 0,
        (sign, offset) => {
            let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "0"));
            let minutes =
                i64::from(hours.parse::<u8>().ok()?) * 60 + i64::from(minutes.parse::<u8>().ok()?);
            if sign == "-" { -60 * minutes } else { 60 * minutes }
        }
    };
    let as_utc =
        humantime::parse_rfc3339_weak(local).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    as_utc.as_secs().checked_add_signed(-east_seconds)
}

#[cfg(test)]
mod tests {
    use super::iso_seconds;

    #[test]
    fn a_time_needs_its_zone_and_is_moved_by_it() {
        let times =
            ["2007-12-03T09:15:30Z", "2007-12-03T10:15:30+01:00", "2007-12-03T05:45:30.5-03:30"];
        assert_eq!(times.map(iso_seconds), [Some(1_196_673_330); 3]);
        assert_eq!(["2007-12-03T10:15:30", "2007-12-03", "soon"].map(iso_seconds), [None; 3]);
    }
}
