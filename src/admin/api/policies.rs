//! Policies and operator policies.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, ShortText, lenient, merged, table, text};
use crate::topology::{ApplyTo, Entity, Pattern, PolicyDef};

#[derive(Deserialize)]
pub(super) struct PolicyEntry {
    vhost: ShortText,
    name: ShortText,
    pattern: String,
    #[serde(default, rename = "apply-to", alias = "apply_to")]
    apply_to: ApplyTo,
    #[serde(default, deserialize_with = "lenient")]
    priority: i64,
    definition: FieldTable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PolicyKind {
    Ordinary,
    Operator,
}

impl PolicyKind {
    fn of_path(call: &Call) -> Self {
        if call.path.starts_with("operator-") { Self::Operator } else { Self::Ordinary }
    }
}

pub(super) struct CheckedPolicy {
    pub entity: Entity,
    /// Names the keys in it that leveret does not support, if there are any.
    pub unsupported: Option<String>,
}

impl PolicyEntry {
    pub(super) fn checked(self, kind: PolicyKind) -> Result<CheckedPolicy, Failure> {
        let def = PolicyDef {
            vhost: self.vhost.0,
            name: self.name.0,
            is_operator: kind == PolicyKind::Operator,
            pattern: Pattern::new(&self.pattern).map_err(Failure::bad)?,
            apply_to: self.apply_to,
            priority: self.priority,
            definition: self.definition.0,
        };
        let keys = def.check().map_err(Failure::bad)?;
        let unsupported = (!keys.is_empty()).then(|| keys.join(", "));
        Ok(CheckedPolicy { entity: Entity::Policy(def.into()), unsupported })
    }

    /// Refuses a policy with a key that leveret does not support.
    pub(super) fn supported(self, kind: PolicyKind) -> Result<Entity, Failure> {
        let CheckedPolicy { entity, unsupported } = self.checked(kind)?;
        unsupported.map_or(Ok(entity), |keys| {
            Err(Failure::bad(format_args!("leveret does not support {keys}")))
        })
    }
}

/// All of a policy but its vhost and name.
pub(super) fn rule(def: &PolicyDef) -> Value {
    json!({
        "pattern": def.pattern.as_str(),
        "apply-to": def.apply_to,
        "priority": def.priority,
        "definition": table(def.definition.as_table()),
    })
}

pub(super) fn record(def: &PolicyDef) -> Value {
    merged(rule(def), json!({"vhost": text(&def.vhost), "name": text(&def.name)}))
}

/// The policies that the path names.
fn named(call: &Call) -> Vec<Arc<PolicyDef>> {
    let (db, is_operator) = (call.db(), PolicyKind::of_path(call) == PolicyKind::Operator);
    let all = call.vhosts(&db.topology).flat_map(|it| it.policies.values());
    all.filter(|it| it.is_operator == is_operator && call.path_matches("name", &it.name))
        .cloned()
        .collect()
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list_of(named(&call), |it| record(it))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(named(&call).first().map(|it| record(it)))
}

pub(super) async fn put(call: Call) -> Outcome {
    call.put(call.entry::<PolicyEntry>()?.supported(PolicyKind::of_path(&call))?).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    call.delete(named(&call).into_iter().map(Entity::Policy).collect()).await
}
