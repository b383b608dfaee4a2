//! The values of `default-limits` and `default-policies`, each of which is a JSON object.

use anyhow::{Context, Error, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::message::{self, TableBuf};
use crate::topology::{ApplyTo, DefaultLimits, DefaultPolicy, Pattern, PolicyDef};

fn pattern(text: Option<String>) -> Result<Pattern> {
    Pattern::new(text.as_deref().unwrap_or(".*")).map_err(Error::msg)
}

pub fn limits(text: &str) -> Result<DefaultLimits> {
    #[derive(Deserialize)]
    #[serde(rename_all = "kebab-case", deny_unknown_fields)]
    struct Entry {
        vhosts: Option<String>,
        max_connections: Option<i64>,
        max_queues: Option<i64>,
        max_stored_bytes: Option<i64>,
    }
    let entry: Entry = serde_json::from_str(text)?;
    // As in the API, a negative one is no limit.
    let limit = |value: Option<i64>| value?.try_into().ok();
    Ok(DefaultLimits {
        vhosts: pattern(entry.vhosts)?,
        max_connections: limit(entry.max_connections),
        max_queues: limit(entry.max_queues),
        max_stored_bytes: limit(entry.max_stored_bytes),
    })
}

pub fn policy(text: &str) -> Result<DefaultPolicy> {
    #[derive(Deserialize)]
    #[serde(rename_all = "kebab-case")]
    struct Entry {
        name: String,
        vhosts: Option<String>,
        queues: Option<String>,
        #[serde(default)]
        apply_to: ApplyTo,
        #[serde(flatten)]
        definition: Map<String, Value>,
    }
    let entry: Entry = serde_json::from_str(text)?;
    let mut definition = TableBuf::default();
    for (key, value) in &entry.definition {
        let key = super::values::name(key)?;
        match value {
            Value::String(text) => definition.push(key, text.as_str()),
            Value::Number(number) => {
                let number = number.as_i64().with_context(|| format!("{key} is a whole number"))?;
                definition.push(key, message::Value::I64(number));
            }
            _ => bail!("{key} is a number or a string"),
        }
    }
    let def = PolicyDef {
        vhost: Default::default(),
        name: super::values::name(&entry.name)?.as_str().into(),
        is_operator: true,
        pattern: pattern(entry.queues)?,
        apply_to: entry.apply_to,
        priority: 0,
        definition,
    };
    let unsupported = def.check().map_err(Error::msg)?;
    ensure!(unsupported.is_empty(), "leveret does not support {}", unsupported.join(", "));
    Ok(DefaultPolicy { vhosts: pattern(entry.vhosts)?, def })
}
