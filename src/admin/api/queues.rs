//! Queues.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::clients::consumer_records;
use crate::admin::api_session::check_arguments;
use crate::admin::call::{Call, Outcome, done};
use crate::admin::census::Subject;
use crate::admin::failure::Failure;
use crate::admin::json::{Fields, Short, lenient, merged, table, text};
use crate::admin::listing::{Record, descend, fields};
use crate::admin::meter::{Meter, Rate, rate, rounded};
use crate::admin::view::{QueueFigures, View};
use crate::admin::waits;
use crate::base::ids::Name;
use crate::command::DeleteConditions;
use crate::message::TableBuf;
use crate::stats::{EVENTS, QueueReport};
use crate::topology::QueueSpec;
use crate::topology::{PolicyDef, QueueDef, QueueKind, Resource, Right};

pub(super) const TYPE_ARGUMENT: &str = "x-queue-type";

#[derive(Deserialize)]
pub(super) struct QueueEntry {
    pub vhost: Short,
    name: Short,
    #[serde(default = "yes", deserialize_with = "lenient")]
    durable: bool,
    #[serde(default, deserialize_with = "lenient")]
    auto_delete: bool,
    #[serde(default)]
    arguments: Fields,
    /// Some tools say it here rather than in the arguments.
    #[serde(rename = "type")]
    kind: Option<QueueKind>,
}

pub(super) fn yes() -> bool {
    true
}

impl QueueEntry {
    pub(super) fn declaration(&mut self) -> Result<QueueSpec<'_>, Failure> {
        let (queue, Fields(arguments)) = (&self.name.0, &mut self.arguments);
        if queue.is_empty() {
            return Err(Failure::bad("a queue needs a name"));
        }
        if let (Some(kind), None) = (self.kind, arguments.as_table().get(TYPE_ARGUMENT)) {
            arguments.push(TYPE_ARGUMENT, kind.name());
        }
        let (durable, auto_delete, arguments) =
            (self.durable, self.auto_delete, arguments.as_table());
        Ok(QueueSpec { name: queue, durable, auto_delete, arguments, ..Default::default() })
    }
}

struct Row<'a> {
    def: &'a QueueDef,
    view: &'a View,
    call: &'a Call,
}

impl Row<'_> {
    fn figures(&self) -> Option<&QueueFigures> {
        self.view.queue_figures.get(&self.def.id)
    }

    fn report(&self) -> QueueReport {
        self.figures().map(|it| it.report).unwrap_or_default()
    }

    fn growth(&self, index: usize) -> Rate {
        rate(self.figures().map_or(0.0, |it| it.depths.rates[index]))
    }

    fn meter(&self) -> Meter<EVENTS> {
        self.figures().map_or(Meter::new(self.call.broker.started), |it| it.meter)
    }
}

pub(super) fn policy_name(policy: Option<&PolicyDef>) -> Option<Value> {
    policy.map(|it| text(&it.name))
}

impl Record for Row<'_> {
    fields! { |it|
        "name" => text(&it.def.name),
        "vhost" => text(&it.def.vhost),
        "type" => it.def.kind.name(),
        "durable" => it.def.durable,
        "auto_delete" => it.def.auto_delete,
        "exclusive" => it.def.owner.is_some(),
        "internal" => false,
        "arguments" => table(it.def.arguments.as_table()),
        "node" => &*it.call.broker.node,
        "core" => it.def.shard.0,
        "state" => if it.report().is_damaged { "stopped" } else { "running" },
        "policy" => policy_name(it.def.policies.policy.as_deref()),
        "operator_policy" => policy_name(it.def.policies.operator.as_deref()),
        "effective_policy_definition" => table(it.def.policies.definition().as_table()),
        "delivery_limit" => (it.def.kind == QueueKind::Quorum)
            .then(|| it.def.settings.delivery_limit.map_or("unlimited".into(), Value::from)),
        "consumers" => it.report().consumers,
        "messages" => it.report().ready + it.report().unacked,
        "messages_details" => it.growth(0),
        "messages_ready" => it.report().ready,
        "messages_ready_details" => it.growth(1),
        "messages_unacknowledged" => it.report().unacked,
        "messages_unacknowledged_details" => it.growth(2),
        "messages_delayed" => it.report().delayed,
        "messages_persistent" => it.report().persistent,
        "message_bytes" => it.report().ready_bytes + it.report().unacked_bytes,
        "message_bytes_ready" => it.report().ready_bytes,
        "message_bytes_unacknowledged" => it.report().unacked_bytes,
        "oldest_message_age_ms" => it.view.age_ms(&it.report()),
        "message_stats" => it.meter().queue_stats(),
    }

    /// Sorting by one rate must not build all the others for every queue.
    fn at(&self, path: &str) -> Value {
        let stat = |name| self.meter().stat(name);
        let found = path.strip_prefix("message_stats.").and_then(|rest| {
            match rest.strip_suffix("_details.rate") {
                Some(name) => stat(name).map(|(_, rate)| rounded(rate).into()),
                None => stat(rest).map(|(total, _)| total.into()),
            }
        });
        found.unwrap_or_else(|| descend(self, path))
    }
}

pub(super) async fn list(call: Call) -> Outcome {
    call.broker.sweep().await?;
    let (call, view) = (&call, &*call.view());
    let queues = call.vhosts(&view.topology).filter_map(|it| view.queues.get(&it.def.name));
    call.list(queues.flat_map(|it| it.values()).map(|def| Row { def, view, call }))
}

/// The queue that the path names.
pub(super) fn find(call: &Call) -> Result<Arc<QueueDef>, Failure> {
    let found = call.view().topology.queue_named(call.part("vhost"), call.part("name")).cloned();
    found.map_err(|_| Failure::not_found())
}

/// The same, if the user could use it so over a new AMQP connection.
pub(super) fn find_usable(call: &Call, right: Right) -> Result<Arc<QueueDef>, Failure> {
    call.check_right(right, Resource::queue(call.part("vhost"), call.part("name")))?;
    let def = find(call)?;
    def.owner.map_or(Ok(def.clone()), |_| Err(def.locked().into()))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.broker.sweep().await?;
    let def = find(&call)?;
    let count = call.view().queue_figures.get(&def.id).map_or(0, |it| it.report.consumers);
    let connections =
        call.broker.connections_with(Subject::Consumers(def.id), count as usize).await?;
    let (call, view) = (&call, &*call.view());
    let consumers = consumer_records(call, view, &connections, |it| it.queue == def.id);
    let waits = view.queue_figures.get(&def.id).and_then(|it| it.waits.as_deref());
    let waits = waits::json(&waits.copied().unwrap_or_default());
    call.one(Some(merged(
        Row { def: &def, view, call }.whole(),
        json!({"consumer_details": consumers, "time_in_queue": waits}),
    )))
}

pub(super) async fn put(call: Call) -> Outcome {
    let (mut session, is_new) = (call.open_session()?, find(&call).is_err());
    let mut entry: QueueEntry = call.entry()?;
    let QueueSpec { name, durable, auto_delete, arguments, .. } = entry.declaration()?;
    check_arguments(arguments)?;
    let (name, arguments) = (Name::from(name), TableBuf::from(arguments));
    session
        .request(move |session, client, cx| {
            let (name, arguments) = (&*name, arguments.as_table());
            session.declare_queue(
                QueueSpec { name, durable, exclusive: false, auto_delete, arguments },
                client,
                cx,
            )
        })
        .await?;
    Ok(done(is_new))
}

pub(super) async fn delete(call: Call) -> Outcome {
    let (mut session, def) = (call.open_session()?, find(&call)?);
    let conditions =
        DeleteConditions { if_unused: call.flag("if-unused"), if_empty: call.flag("if-empty") };
    session
        .request(move |session, client, cx| session.delete_queue(&def.name, conditions, client, cx))
        .await?;
    Ok(done(false))
}

pub(super) async fn purge(call: Call) -> Outcome {
    let (mut session, def) = (call.open_session()?, find(&call)?);
    session.request(move |session, client, cx| session.purge(&def.name, client, cx)).await?;
    Ok(done(false))
}
