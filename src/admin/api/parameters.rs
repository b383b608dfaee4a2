//! Global parameters, and the two kinds of RabbitMQ's parameters for a vhost that leveret has.

use serde::Deserialize;
use serde_json::{Value, json};

use super::policies::{self, PolicyEntry};
use super::{limits, vhosts};
use crate::admin::broker::Broker;
use crate::admin::call::{Call, Outcome, done};
use crate::admin::failure::Failure;
use crate::admin::json::{Fields, Object, Short, merged, text, typed};
use crate::command::Edit;
use crate::topology::{Entity, ParameterDef, Topology, Vhost, VhostDef};

const CLUSTER_NAME: &str = "cluster_name";
pub(super) const LIMITS: &str = "vhost-limits";
pub(super) const OPERATOR_POLICY: &str = "operator_policy";

#[derive(Deserialize)]
pub(super) struct GlobalEntry {
    pub name: Short,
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
    pub vhost: Short,
    name: Short,
    #[serde(default)]
    value: Value,
}

impl ParameterEntry {
    pub(super) fn policy(self) -> Result<PolicyEntry, Failure> {
        let mut terms: Object = serde_json::from_value(self.value).map_err(Failure::bad)?;
        terms.extend([("vhost".into(), text(&self.vhost.0)), ("name".into(), text(&self.name.0))]);
        typed(terms)
    }

    pub(super) fn limit(self, vhost: &VhostDef) -> Result<VhostDef, Failure> {
        let mut def = VhostDef { max_connections: None, max_queues: None, ..vhost.clone() };
        limits::set_all(&mut def, &Fields::try_from(self.value).map_err(Failure::bad)?)?;
        Ok(def)
    }

    pub(super) fn lack(&self) -> String {
        format!("leveret does not have the component '{}'", self.component)
    }
}

pub(super) fn of_vhost(vhost: &Vhost) -> impl Iterator<Item = Value> {
    let limits = limits::of_vhost(&vhost.def)
        .map(|it| merged(it, json!({"component": LIMITS, "name": "limits"})));
    let policies = vhost.policies.values().filter(|it| it.is_operator).map(|it| {
        json!({"component": OPERATOR_POLICY, "vhost": text(&it.vhost), "name": text(&it.name), "value": policies::terms(it)})
    });
    limits.into_iter().chain(policies)
}

pub(super) async fn list_of_vhosts(call: Call) -> Outcome {
    let (view, wanted) = (call.view(), call.parameter("component").map(|it| text(it)));
    let all = call.vhosts(&view.topology).flat_map(of_vhost);
    call.list(all.filter(|it| wanted.as_ref().is_none_or(|wanted| it["component"] == *wanted)))
}

pub(super) async fn put_of_vhost(call: Call) -> Outcome {
    let entry: ParameterEntry = call.entry()?;
    let vhost = vhosts::find(&call.view().topology, call.part("vhost"))?;
    let entity = match &*entry.component {
        LIMITS => Entity::Vhost(entry.limit(&vhost)?.into()),
        OPERATOR_POLICY => entry.policy()?.supported(true)?,
        _ => return Err(Failure::bad(entry.lack())),
    };
    call.put(entity).await
}

pub(super) fn record(def: &ParameterDef) -> Value {
    json!({"name": text(&def.name), "value": serde_json::from_str::<Value>(&def.json).unwrap_or_default()})
}

pub(super) async fn list(call: Call) -> Outcome {
    call.list(call.view().topology.parameters.values().map(|it| record(it)))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.one(call.view().topology.parameters.get(call.part("name")).map(|it| record(it)))
}

pub(super) async fn put(call: Call) -> Outcome {
    call.put(call.entry::<GlobalEntry>()?.entity()).await
}

pub(super) async fn delete(call: Call) -> Outcome {
    let def = call.view().topology.parameters.get(call.part("name")).cloned();
    call.delete(def.map(Entity::Parameter).into_iter().collect()).await
}

pub(in crate::admin) fn name_of_cluster(topology: &Topology, broker: &Broker) -> String {
    let given = topology.parameters.get(CLUSTER_NAME.as_bytes());
    given.and_then(|it| serde_json::from_str(&it.json).ok()).unwrap_or_else(|| broker.node.clone())
}

pub(super) async fn cluster_name(call: Call) -> Outcome {
    call.one(Some(json!({"name": name_of_cluster(&call.view().topology, &call.broker)})))
}

pub(super) async fn put_cluster_name(call: Call) -> Outcome {
    let value = text(&call.entry::<GlobalEntry>()?.name.0);
    call.edit(vec![Edit::Put(GlobalEntry { name: Short(CLUSTER_NAME.into()), value }.entity())])
        .await?;
    Ok(done(false))
}
