//! Queues.

use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use serde_json::{Value, json};

use super::clients::consumer_rows;
use super::sampled;
use crate::admin::api_session::check_arguments;
use crate::admin::call::Call;
use crate::admin::cluster::Placement;
use crate::admin::connections;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, ShortText, default_true, lenient, merged, table, text};
use crate::admin::listing::{Record, fields, one_with_consumers, value_at};
use crate::admin::response::{done, no_content};
use crate::admin::stats::{
    ConnectionKey, Depth, ManagementDb, MessageStats, QueueStats, Rate, RateCounters, Subject,
    rounded, time_in_queue,
};
use crate::command::DeleteConditions;
use crate::message::{self, TableBuf};
use crate::session::cleaned;
use crate::stats::QueueReport;
use crate::topology::QueueSpec;
use crate::topology::{PolicyDef, QueueDef, QueueKind, Resource, Right};

pub(super) const TYPE_ARGUMENT: &str = "x-queue-type";

#[derive(Deserialize)]
pub(super) struct QueueEntry {
    pub vhost: ShortText,
    pub name: ShortText,
    #[serde(default = "default_true", deserialize_with = "lenient")]
    durable: bool,
    #[serde(default, deserialize_with = "lenient")]
    auto_delete: bool,
    #[serde(default)]
    arguments: FieldTable,
    /// Some tools give the type here rather than in the arguments.
    #[serde(rename = "type")]
    kind: Option<String>,
}

/// Reads a queue type as tools and RabbitMQ's exports spell it. `None` leaves it to a default.
pub(super) fn parse_kind(text: &str) -> Result<Option<QueueKind>, Failure> {
    if matches!(text, "" | "undefined") {
        return Ok(None);
    }
    let short = text.strip_prefix("rabbit_").and_then(|it| it.strip_suffix("_queue"));
    let kind = QueueKind::from_name(short.unwrap_or(text).as_bytes());
    kind.map(Some).ok_or_else(|| Failure::bad(format_args!("there is no queue type '{text}'")))
}

impl QueueEntry {
    pub(super) fn declaration(&mut self) -> Result<QueueSpec<'_>, Failure> {
        let (queue, FieldTable(arguments)) = (&self.name.0, &mut self.arguments);
        if queue.is_empty() {
            return Err(Failure::bad("a queue needs a name"));
        }
        let mut kind = parse_kind(self.kind.as_deref().unwrap_or_default())?;
        // An argument that names no type is left for the declaration to refuse.
        let given = arguments.as_table().get(TYPE_ARGUMENT).map(|it| parse_kind(&it.to_string()));
        if let Ok(given) = given.transpose() {
            kind = given.flatten().or(kind);
            let mut respelt = TableBuf::default();
            respelt
                .extend(arguments.as_table().iter().filter(|it| it.0 != TYPE_ARGUMENT.as_bytes()));
            respelt
                .extend(kind.map(|it| (TYPE_ARGUMENT.as_bytes(), message::Value::from(it.name()))));
            *arguments = respelt;
        }
        let (durable, auto_delete, arguments) =
            (self.durable, self.auto_delete, arguments.as_table());
        Ok(QueueSpec { name: queue, durable, auto_delete, arguments, ..Default::default() })
    }
}

struct Row<'a> {
    def: &'a QueueDef,
    db: &'a ManagementDb,
    call: &'a Call,
    placement: &'a Placement,
    has_figures: bool,
}

impl<'a> Row<'a> {
    fn new(def: &'a QueueDef, db: &'a ManagementDb, call: &'a Call) -> Self {
        let (placement, has_figures) = (db.view().placement(def.shard), db.has_figures(def));
        Self { def, db, call, placement, has_figures }
    }

    fn stats(&self) -> Option<&QueueStats> {
        self.db.queue_stats.get(&self.def.id).map(|it| &**it)
    }

    /// `None` if the queue has no leader, or that has not answered.
    fn report(&self) -> Option<&QueueReport> {
        static UNUSED: LazyLock<QueueReport> = LazyLock::new(QueueReport::default);
        self.has_figures.then(|| self.stats().map_or(&*UNUSED, |it| &it.report))
    }

    fn figure(&self, of: impl Fn(&QueueReport) -> u64) -> Option<u64> {
        self.report().map(of)
    }

    fn state(&self) -> &'static str {
        match self.placement.leader {
            None if self.placement.is_replicated && !self.placement.has_majority() => "minority",
            None => "down",
            Some(_) if self.report().is_some_and(|it| it.is_damaged) => "stopped",
            Some(_) => "running",
        }
    }

    /// As in RabbitMQ, they show a type that the queue has taken from a default.
    fn arguments(&self) -> Value {
        let declared = table(self.def.arguments.as_table());
        match self.def.kind {
            QueueKind::Classic => declared,
            kind => merged(declared, json!({TYPE_ARGUMENT: kind.name()})),
        }
    }

    fn consumer_capacity(&self) -> Option<f64> {
        (self.def.kind != QueueKind::Stream && self.has_figures)
            .then(|| self.stats().map_or(0.0, QueueStats::consumer_capacity))
    }

    /// `None` for a classic queue with one copy, which in RabbitMQ has no members.
    fn membership(&self) -> Option<&Placement> {
        Some(self.placement).filter(|it| it.is_replicated || self.def.kind != QueueKind::Classic)
    }

    fn core(&self) -> Option<u16> {
        let (view, shard) = (self.db.view(), self.def.shard);
        let of_group = || {
            let cores = view.roster()?.nodes.get(&self.placement.leader?)?.cores;
            Some(shard.group()?.shard_among(cores))
        };
        view.core_of(shard).map(|(_, core)| core).or_else(of_group).map(|it| it.0)
    }

    fn growth(&self, depth: Depth) -> Option<Rate> {
        self.has_figures
            .then(|| Rate::new(self.stats().map_or(0.0, |it| it.growth_per_second(depth))))
    }

    fn message_stats(&self) -> Option<MessageStats> {
        let started = self.call.broker.started;
        let events = self.stats().map_or(RateCounters::new(started), |it| it.events(started));
        self.has_figures.then(|| MessageStats::of_queue(events))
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
        "arguments" => it.arguments(),
        "node" => it.placement.home().and_then(|node| it.db.view().name_of(node)),
        "leader" => it.membership().and_then(|of| it.db.view().name_of(of.leader?)),
        "members" => it.membership().map(|of| json!(it.db.view().names_of(&of.members))),
        "online" => it.membership().map(|of| json!(it.db.view().names_of(&of.online))),
        "core" => it.core(),
        "state" => it.state(),
        "policy" => policy_name(it.def.policies.policy.as_deref()),
        "operator_policy" => policy_name(it.def.policies.operator.as_deref()),
        "effective_policy_definition" => table(it.def.policies.definition().as_table()),
        "delivery_limit" => (it.def.kind == QueueKind::Quorum)
            .then(|| it.def.settings.delivery_limit.map_or("unlimited".into(), Value::from)),
        "consumers" => it.figure(|it| it.consumers),
        "consumer_capacity" => it.consumer_capacity(),
        "consumer_utilisation" => it.consumer_capacity(),
        "idle_since" => it.db.idle_since(it.def.id).filter(|_| it.has_figures).map(|at| {
            humantime::format_rfc3339_seconds(at).to_string().replace('Z', ".000+00:00")
        }),
        "messages" => it.figure(|it| it.messages()),
        "messages_details" => it.growth(Depth::All),
        "messages_ready" => it.figure(|it| it.ready),
        "messages_ready_details" => it.growth(Depth::Ready),
        "messages_unacknowledged" => it.figure(|it| it.unacked),
        "messages_unacknowledged_details" => it.growth(Depth::Unacked),
        "messages_delayed" => it.figure(|it| it.delayed),
        "messages_persistent" => it.figure(|it| it.persistent),
        "messages_ram" => it.figure(|it| it.in_memory),
        "messages_ready_ram" => it.figure(|it| it.ready_in_memory),
        "messages_unacknowledged_ram" => it.figure(|it| it.unacked_in_memory()),
        "memory" => it.figure(|it| it.in_memory_bytes),
        "message_bytes_ram" => it.figure(|it| it.in_memory_bytes),
        "message_bytes_persistent" => it.figure(|it| it.persistent_bytes),
        "message_bytes" => it.figure(|it| it.message_bytes()),
        "message_bytes_ready" => it.figure(|it| it.ready_bytes),
        "message_bytes_unacknowledged" => it.figure(|it| it.unacked_bytes),
        "oldest_message_age_ms" => it.figure(|report| it.db.age_ms(report)),
        "head_message_timestamp" => it.report().and_then(|it| it.head_timestamp),
        "message_stats" => it.message_stats(),
    }

    /// Sorting by one rate must not build all the others for every queue.
    fn at(&self, path: &str) -> Value {
        let stat = |name| self.message_stats()?.reading(name);
        let found = path.strip_prefix("message_stats.").and_then(|rest| {
            match rest.strip_suffix("_details.rate") {
                Some(name) => stat(name).map(|it| rounded(it.per_second).into()),
                None => stat(rest).map(|it| it.total.into()),
            }
        });
        found.unwrap_or_else(|| value_at(self, path))
    }
}

pub(super) async fn list(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let (call, db) = (&call, &*call.db());
    let queues = call.vhosts(&db.topology).filter_map(|it| db.queues.get(&it.def.name));
    let rows = queues.flat_map(|it| it.values()).map(|def| Row::new(def, db, call));
    sampled::list(call, db, rows, |it| Subject::Queue(it.def.id))
}

/// The queue that the path names.
pub(super) fn find(call: &Call) -> Result<Arc<QueueDef>, Failure> {
    let found = call.db().topology.queue_named(call.part("vhost"), call.part("name")).cloned();
    found.map_err(|_| Failure::not_found())
}

/// The queue that the path names, if the user has this right to it and it is not exclusive.
pub(super) fn find_usable(call: &Call, right: Right) -> Result<Arc<QueueDef>, Failure> {
    call.check_right(right, Resource::queue(call.part("vhost"), call.part("name")))?;
    let def = find(call)?;
    def.owner.map_or(Ok(def.clone()), |_| Err(def.locked().into()))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let def = find(&call)?;
    let count = call.db().queue_stats.get(&def.id).map_or(0, |it| it.report.consumers);
    let connections =
        connections::including(&call, ConnectionKey::ConsumesFrom(def.id), count as usize).await?;
    let record = Row::new(&def, &call.db(), &call).to_json();
    let rights = call.rights(def.resource(), Some(Resource::exchange(&def.vhost, b"")));
    let record = merged(sampled::one(&call, record, Subject::Queue(def.id))?, rights);
    let (call, db) = (&call, &*call.db());
    let consumers = consumer_rows(call, db, &connections).filter(|it| it.report.queue == def.id);
    let histogram = db.queue_stats.get(&def.id).and_then(|it| it.time_in_queue.as_deref());
    let histogram = time_in_queue::json(&histogram.copied().unwrap_or_default());
    let record =
        merged(record, json!({"time_in_queue": db.has_figures(&def).then_some(histogram)}));
    one_with_consumers(call, record, consumers.map(|it| it.to_json()))
}

pub(super) async fn put(call: Call) -> Outcome {
    let mut session = call.open_session()?;
    let mut entry: QueueEntry = call.entry()?;
    let QueueSpec { name, durable, auto_delete, arguments, .. } = entry.declaration()?;
    check_arguments(arguments)?;
    let (name, arguments) = (cleaned(name), TableBuf::from(arguments));
    // A session would choose a name for the first, and look for a requester for the second.
    if name.is_empty() || name.starts_with(b"amq.rabbitmq.reply-to") {
        return Err(Failure::bad(format_args!("a queue cannot be named {name:?}")));
    }
    let is_new = call.db().topology.queue_named(call.part("vhost"), &name).is_err();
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
    Ok(no_content())
}

pub(super) async fn purge(call: Call) -> Outcome {
    let (mut session, def) = (call.open_session()?, find(&call)?);
    session.request(move |session, client, cx| session.purge(&def.name, client, cx)).await?;
    Ok(no_content())
}
