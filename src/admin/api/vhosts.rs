//! Vhosts.

use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use super::{queues, sampled};
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{ShortText, Tags, lenient, merged, text};
use crate::admin::listing::Record;
use crate::admin::response::done;
use crate::admin::safeguards;
use crate::admin::stats::{
    DEPTH_FIELDS, ManagementDb, MessageStats, StorageQuotas, Subject, storage_quotas,
};
use crate::base::ids::Name;
use crate::command::Edit;
use crate::topology::{
    Entity, ExchangeDef, PermissionDef, TRACE_EXCHANGE, Topology, UserDef, VhostDef,
};

/// A field that is left out keeps its value.
#[derive(Default, Deserialize)]
pub(super) struct Metadata {
    description: Option<String>,
    tags: Option<Tags>,
    #[serde(alias = "defaultqueuetype")]
    default_queue_type: Option<String>,
    #[serde(default, deserialize_with = "lenient")]
    protected_from_deletion: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct VhostEntry {
    #[serde(default)]
    pub name: ShortText,
    #[serde(default)]
    metadata: Metadata,
    /// The same fields may also stand beside the name, and those win.
    #[serde(flatten)]
    top_level: Metadata,
    #[serde(default, deserialize_with = "lenient")]
    tracing: Option<bool>,
}

impl VhostEntry {
    pub(super) fn definition(self, topology: &Topology) -> Result<VhostDef, Failure> {
        let ShortText(name) = self.name;
        if name.is_empty() {
            return Err(Failure::bad("a vhost needs a name"));
        }
        let mut def = topology
            .vhost(&name)
            .map_or(VhostDef { name, ..VhostDef::default() }, |it| (*it.def).clone());
        def.is_traced = self.tracing.unwrap_or(def.is_traced);
        for given in [self.metadata, self.top_level] {
            def.description = given.description.unwrap_or(def.description);
            def.tags = given.tags.map_or(def.tags, Into::into);
            def.is_protected = given.protected_from_deletion.unwrap_or(def.is_protected);
            def.default_queue_type = match given.default_queue_type.as_deref() {
                None => def.default_queue_type,
                Some(kind) => queues::parse_kind(kind)?,
            };
        }
        Ok(def)
    }
}

pub(super) fn metadata(def: &VhostDef) -> Value {
    let mut metadata = json!({"description": def.description, "tags": def.tags});
    if let Some(kind) = def.default_queue_type {
        metadata["default_queue_type"] = kind.name().into();
    }
    if def.is_protected {
        metadata["protected_from_deletion"] = true.into();
    }
    metadata
}

pub(super) fn exported(def: &VhostDef) -> Value {
    merged(metadata(def), json!({"name": text(&def.name), "metadata": metadata(def)}))
}

struct Row<'a> {
    def: &'a VhostDef,
    db: &'a ManagementDb,
    quotas: &'a StorageQuotas,
}

impl Row<'_> {
    fn without_sums(&self) -> Value {
        let nodes = self.db.view().nodes().iter();
        let nodes =
            nodes.map(|it| (&*it.name, if it.running.is_some() { "running" } else { "nodedown" }));
        let mut state = json!({
            "tracing": self.def.is_traced,
            "protected_from_deletion": self.def.is_protected,
            "cluster_state": Value::from_iter(nodes),
        });
        if let Some(quota) = self.quotas.get(&self.def.name) {
            state["stored_bytes"] = quota.stored_bytes.into();
            state["max_stored_bytes"] = quota.limit_bytes.into();
            state["blocked"] = quota.is_blocked.into();
        }
        merged(exported(self.def), state)
    }

    /// These take a pass over all its queues. The name of each begins with `message`.
    fn sums(&self) -> Value {
        let sums = self.db.sum_of_queues([&self.def.name]);
        let stats = json!({"message_stats": MessageStats::of_queue(sums.events)});
        merged(sums.depths.json(DEPTH_FIELDS), stats)
    }
}

impl Record for Row<'_> {
    fn field(&self, name: &str) -> Value {
        let mut part = if name.starts_with("message") { self.sums() } else { self.without_sums() };
        part[name].take()
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        merged(self.without_sums(), self.sums()).serialize(serializer)
    }
}

pub(super) fn find(topology: &Topology, name: &Name) -> Result<Arc<VhostDef>, Failure> {
    topology.vhost(name).map(|it| it.def.clone()).ok_or_else(Failure::not_found)
}

pub(super) async fn list(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let quotas = storage_quotas(call.broker.totals().await?.shards());
    let db = call.db();
    let rows = call.vhosts(&db.topology).map(|it| Row { def: &it.def, db: &db, quotas: &quotas });
    sampled::list(&call, &db, rows, |it| Subject::Vhost(it.def.name.clone()))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let quotas = storage_quotas(call.broker.totals().await?.shards());
    let def = find(&call.db().topology, call.part("vhost"))?;
    let record = Row { def: &def, db: &call.db(), quotas: &quotas }.to_json();
    call.one(Some(sampled::one(&call, record, Subject::Vhost(def.name.clone()))?))
}

/// As in RabbitMQ, whoever makes a vhost gets all permissions in it.
pub(super) async fn put(call: Call) -> Outcome {
    let name = call.part("vhost");
    let def = VhostEntry { name: ShortText(name.clone()), ..call.entry()? }
        .definition(&call.db().topology)?;
    let is_new = call.db().topology.vhost(name).is_none();
    safeguards::check_existence(&call, is_new)?;
    let grant = (is_new && *call.user.name != *UserDef::OWNER).then(|| {
        Entity::Permission(PermissionDef::full(name.clone(), call.user.name.clone()).into())
    });
    // A vhost that an earlier version has stored lacks this exchange.
    let trace = def
        .is_traced
        .then(|| Entity::Exchange(ExchangeDef::of_broker(name, TRACE_EXCHANGE).into()));
    let entities = [Entity::Vhost(def.into())].into_iter().chain(grant).chain(trace);
    call.edit(entities.map(Edit::Put).collect()).await?;
    Ok(done(is_new))
}

pub(super) async fn delete(call: Call) -> Outcome {
    let def = find(&call.db().topology, call.part("vhost"))?;
    call.delete(vec![Entity::Vhost(def)]).await
}

async fn update(call: Call, change: fn(VhostDef) -> VhostDef) -> Outcome {
    let def = find(&call.db().topology, call.part("vhost"))?;
    call.put(Entity::Vhost(change((*def).clone()).into())).await
}

pub(super) async fn protect(call: Call) -> Outcome {
    update(call, |def| VhostDef { is_protected: true, ..def }).await
}

pub(super) async fn unprotect(call: Call) -> Outcome {
    update(call, |def| VhostDef { is_protected: false, ..def }).await
}
