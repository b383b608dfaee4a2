//! Policies and operator policies.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::call::{Call, Outcome};
use crate::admin::failure::Failure;
use crate::admin::json::{Fields, Short, lenient, merged, table, text};
use crate::topology::{ApplyTo, Entity, Pattern, PolicyDef};

#[derive(Deserialize)]
pub(super) struct PolicyEntry {
    vhost: Short,
    name: Short,
    pattern: String,
    #[serde(default, rename = "apply-to", alias = "apply_to")]
    apply_to: ApplyTo,
    #[serde(default, deserialize_with = "lenient")]
    priority: i64,
    definition: Fields,
}

impl PolicyEntry {
    /// It comes with what it asks for that leveret does not have, if anything.
    pub(super) fn entity(self, is_operator: bool) -> Result<(Entity, Option<String>), Failure> {
        let def = PolicyDef {
            vhost: self.vhost.0,
            name: self.name.0,
            is_operator,
            pattern: Pattern::new(&self.pattern).map_err(Failure::bad)?,
            apply_to: self.apply_to,
            priority: self.priority,
            definition: self.definition.0,
        };
        let keys = def.check().map_err(Failure::bad)?;
        let lack =
            (!keys.is_empty()).then(|| format!("leveret does not support {}", keys.join(", ")));
        Ok((Entity::Policy(def.into()), lack))
    }

    pub(super) fn supported(self, is_operator: bool) -> Result<Entity, Failure> {
        let (entity, lack) = self.entity(is_operator)?;
        lack.map_or(Ok(entity), |lack| Err(Failure::bad(lack)))
    }
}

/// All but its vhost and name.
pub(super) fn terms(def: &PolicyDef) -> Value {
    json!({
        "pattern": def.pattern.as_str(),
        "apply-to": def.apply_to,
        "priority": def.priority,
        "definition": table(def.definition.as_table()),
    })
}

pub(super) fn record(def: &PolicyDef) -> Value {
    merged(terms(def), json!({"vhost": text(&def.vhost), "name": text(&def.name)}))
}

fn is_operator(call: &Call) -> bool {
    call.path.starts_with("operator-")
}

fn named(call: &Call) -> Vec<Arc<PolicyDef>> {
    let view = call.view();
    let all = call.vhosts(&view.topology).flat_map(|it| it.policies.values());
    all.filter(|it| it.is_operator == is_operator(call) && call.covers("name", &it.name))
        .cloned()
        .collect()
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list(named(&call).iter().map(|it| record(it)))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(named(&call).first().map(|it| record(it)))
}

pub(super) async fn put(call: Call) -> Outcome {
    call.put(call.entry::<PolicyEntry>()?.supported(is_operator(&call))?).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    call.delete(named(&call).into_iter().map(Entity::Policy).collect()).await
}
