//! Global parameters, and the two kinds of RabbitMQ's parameters for a vhost that leveret has.

use serde::Deserialize;
use serde_json::{Value, json};

use super::policies::{self, PolicyEntry, PolicyKind};
use super::{limits, vhosts};
use crate::admin::broker::CLUSTER_NAME;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, Object, ShortText, merged, text, typed};
use crate::admin::response::no_content;
use crate::command::Edit;
use crate::topology::{Entity, ParameterDef, Vhost, VhostDef};

pub(super) const LIMITS: &str = "vhost-limits";
pub(super) const OPERATOR_POLICY: &str = "operator_policy";

#[derive(Deserialize)]
pub(super) struct GlobalEntry {
    pub name: ShortText,
    #[serde(default)]
    value: Value,
}

impl GlobalEntry {
    pub(super) fn entity(self) -> Entity {
        Entity::Parameter(ParameterDef { name: self.name.0, json: self.value.to_string() }.into())
    }
}

#[derive(Deserialize)]
pub(super) struct ParameterEntry {
    pub component: String,
    pub vhost: ShortText,
    name: ShortText,
    #[serde(default)]
    value: Value,
}

impl ParameterEntry {
    pub(super) fn policy(self) -> Result<PolicyEntry, Failure> {
        let mut fields: Object = serde_json::from_value(self.value).map_err(Failure::bad)?;
        fields.extend([("vhost".into(), text(&self.vhost.0)), ("name".into(), text(&self.name.0))]);
        typed(fields)
    }

    pub(super) fn with_limits(self, vhost: &VhostDef) -> Result<VhostDef, Failure> {
        let mut def = without_limits(vhost);
        limits::set_all(&mut def, &FieldTable::try_from(self.value).map_err(Failure::bad)?)?;
        Ok(def)
    }

    pub(super) fn unsupported(&self) -> String {
        format!("leveret does not have the component '{}'", self.component)
    }
}

fn without_limits(vhost: &VhostDef) -> VhostDef {
    VhostDef { max_connections: None, max_queues: None, max_stored_bytes: None, ..vhost.clone() }
}

pub(super) fn of_vhost(vhost: &Vhost) -> impl Iterator<Item = Value> {
    let limits = limits::of_vhost(&vhost.def)
        .map(|it| merged(it, json!({"component": LIMITS, "name": "limits"})));
    let policies = vhost.policies.values().filter(|it| it.is_operator).map(|it| {
        json!({"component": OPERATOR_POLICY, "vhost": text(&it.vhost), "name": text(&it.name), "value": policies::rule(it)})
    });
    limits.into_iter().chain(policies)
}

pub(super) async fn list_of_vhosts(call: Call) -> Outcome {
    let (db, wanted) = (call.db(), call.parameter("component").map(|it| text(it)));
    let all = call.vhosts(&db.topology).flat_map(of_vhost);
    call.list(all.filter(|it| wanted.as_ref().is_none_or(|wanted| it["component"] == *wanted)))
}

/// The parameter that the path names.
fn named(call: &Call) -> Option<Value> {
    let db = call.db();
    let mut all = of_vhost(db.topology.vhost(call.part("vhost"))?);
    all.find(|it| ["component", "name"].iter().all(|part| it[part] == text(call.part(part))))
}

pub(super) async fn get_of_vhost(call: Call) -> Outcome {
    call.one(named(&call))
}

pub(super) async fn delete_of_vhost(call: Call) -> Outcome {
    let is_limits = named(&call).ok_or_else(Failure::not_found)?["component"] == LIMITS;
    let edit = call.db().topology.vhost(call.part("vhost")).and_then(|vhost| match is_limits {
        true => Some(Edit::Put(Entity::Vhost(without_limits(&vhost.def).into()))),
        false => {
            let policy = vhost.policies.get(&(true, call.part("name").clone()))?;
            Some(Edit::Delete(Entity::Policy(policy.clone())))
        }
    });
    call.edit(vec![edit.ok_or_else(Failure::not_found)?]).await.map(|()| no_content())
}

pub(super) async fn put_of_vhost(call: Call) -> Outcome {
    let entry: ParameterEntry = call.entry()?;
    let vhost = vhosts::find(&call.db().topology, call.part("vhost"))?;
    let entity = match &*entry.component {
        LIMITS => Entity::Vhost(entry.with_limits(&vhost)?.into()),
        OPERATOR_POLICY => entry.policy()?.supported(PolicyKind::Operator)?,
        _ => return Err(Failure::bad(entry.unsupported())),
    };
    call.put(entity).await
}

pub(super) fn record(def: &ParameterDef) -> Value {
    json!({"name": text(&def.name), "value": serde_json::from_str::<Value>(&def.json).unwrap_or_default()})
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list_of(call.db().topology.parameters.values(), |it| record(it))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(call.db().topology.parameters.get(call.part("name")).map(|it| record(it)))
}

pub(super) async fn put(call: Call) -> Outcome {
    call.put(call.entry::<GlobalEntry>()?.entity()).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    let def = call.db().topology.parameters.get(call.part("name")).cloned();
    call.delete(def.map(Entity::Parameter).into_iter().collect()).await
}

pub(super) async fn cluster_name(call: Call) -> Outcome {
    call.one(Some(json!({"name": call.broker.cluster_name(&call.db())})))
}

pub(super) async fn put_cluster_name(call: Call) -> Outcome {
    let value = text(&call.entry::<GlobalEntry>()?.name.0);
    call.edit(vec![Edit::Put(
        GlobalEntry { name: ShortText(CLUSTER_NAME.into()), value }.entity(),
    )])
    .await?;
    Ok(no_content())
}
