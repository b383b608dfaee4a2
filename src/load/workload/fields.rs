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
