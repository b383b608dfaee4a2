//! The broker as a whole.

use serde_json::{Value, json};

use super::memory;
use super::node_facts::{self, Fact};
use crate::admin::auth::Tag;
use crate::admin::broker::{Broker, Listener, VERSION};
use crate::admin::call::Call;
use crate::admin::cluster::{Node, Question, ask_each};
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::merged;
use crate::admin::plugins;
use crate::admin::query::Query;
use crate::admin::response::{no_content, reply};
use crate::admin::stats::{
    CHURN, DEPTH_FIELDS, MessageStats, RESOURCE_FIELDS, RETENTION_S, RateCounters, Sampling,
};
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;
use crate::routing::Kind;
use crate::runtime::host::Usage;
use crate::topology::roster::Duty;

/// RabbitMQ's flags for what leveret has. None can be switched off.
const FEATURE_FLAGS: [(&str, &str); 8] = [
    ("drop_unroutable_metric", "Count unroutable publishes that are dropped"),
    ("empty_basic_get_metric", "Count gets from empty queues"),
    ("implicit_default_bindings", "Default bindings are implicit"),
    ("maintenance_mode_status", "Maintenance mode"),
    ("quorum_queue", "Queues of type quorum"),
    ("stream_queue", "Queues of type stream"),
    ("user_limits", "Limits on a user's connections and channels"),
    ("virtual_host_metadata", "Descriptions and tags of vhosts"),
];

pub(super) fn product() -> Value {
    json!({"rabbitmq_version": RABBITMQ_LEVEL, "product_name": "leveret", "product_version": VERSION})
}

fn churn(counters: &RateCounters<{ CHURN.len() }>) -> Value {
    counters.json(CHURN.map(|it| it.field))
}

pub(super) async fn overview(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let totals = call.broker.totals().await?;
    // A user without the monitoring tag is told only of its own vhosts and connections.
    let sees_all = Tag::Monitoring.is_held_by(&call.user);
    let [connections, channels, consumers] = if sees_all {
        let add = |sum: [u64; 3], more: [u64; 3]| std::array::from_fn(|at| sum[at] + more[at]);
        call.db().peer_summaries().map(|(_, it)| it.clients).fold(totals.clients(), add)
    } else {
        let own = super::clients::visible(&call).await?;
        let channels = || own.iter().flat_map(|it| &it.channels);
        [own.len(), channels().count(), channels().map(|it| it.consumers.len()).sum()]
            .map(|it| it as u64)
    };
    let (db, broker) = (call.db(), &call.broker);
    let vhosts: Vec<_> = call.vhosts(&db.topology).collect();
    let (depths, message_stats) = if sees_all {
        (db.depths, MessageStats::of_channel(db.messages))
    } else {
        let sums = db.sum_of_queues(vhosts.iter().map(|it| &it.def.name));
        (sums.depths, MessageStats::of_queue(sums.events))
    };
    let kinds = Kind::ALL.map(Kind::name).into_iter().chain(["x-delayed-message"]);
    let others = db.peer_summaries().map(|(node, it)| (node, &it.listeners));
    let nodes = [(&*broker.node, &broker.listeners)].into_iter().chain(others).filter(|_| sees_all);
    let all = Vec::from_iter(nodes.flat_map(|(node, all)| all.iter().map(move |it| (node, it))));
    let listeners = all.iter().map(|(node, it)| it.json(node));
    let contexts = all.iter().filter(|(_, it)| it.protocol.starts_with("http"));
    let contexts = contexts.map(|(node, Listener { protocol, address, path_prefix })| {
        let path = if path_prefix.is_empty() { "/" } else { path_prefix };
        let description = if protocol.ends_with("prometheus") { "RabbitMQ Prometheus" } else { "RabbitMQ Management" };
        json!({"node": node, "description": description, "path": path, "ip": address.ip(), "port": address.port().to_string()})
    });
    let mut overview = json!({
        "management_version": RABBITMQ_LEVEL,
        "erlang_version": "none",
        "erlang_full_version": "none",
        "cluster_name": broker.cluster_name(&db),
        "cluster_tags": {},
        "node_tags": {},
        "node": broker.node,
        "rates_mode": "basic",
        "disable_stats": false,
        "enable_queue_totals": false,
        "is_op_policy_updating_enabled": true,
        "statistics_db_event_queue": 0,
        "exchange_types": kinds.map(|name| json!({"name": name, "description": name, "enabled": true})).collect::<Value>(),
        "listeners": listeners.collect::<Value>(),
        "contexts": contexts.collect::<Value>(),
        "sample_retention_policies": {"global": RETENTION_S, "basic": RETENTION_S, "detailed": []},
        "churn_rates": churn(&if sees_all { db.churn } else { RateCounters::new(broker.started) }),
        "message_stats": message_stats,
        "queue_totals": depths.json(DEPTH_FIELDS),
        "object_totals": {
            "connections": connections,
            "channels": channels,
            "consumers": consumers,
            "exchanges": vhosts.iter().map(|it| it.exchange_count()).sum::<usize>(),
            "queues": vhosts.iter().map(|it| it.queue_count()).sum::<usize>(),
        },
    });
    let own = (!sees_all).then(|| vhosts.iter().map(|it| &it.def.name));
    call.sampling()?.add_to_overview(&mut overview, &db.history, own);
    call.one(Some(merged(overview, product())))
}

pub(super) async fn version(_: Call) -> Outcome {
    Ok(reply(&RABBITMQ_LEVEL))
}

pub(super) async fn record(broker: &Broker, query: &Query) -> Result<Value, Failure> {
    let totals = broker.totals().await?;
    let (settings, process) = (&broker.handle.settings, Usage::now());
    let db = broker.db();
    let cores = totals.shards().iter().zip(&db.busy).enumerate().map(|(core, (shard, busy))| {
        json!({
            "core": core,
            "io_driver": broker.handle.io_drivers[core],
            "busy": f64::from(busy.per_second(0).round().min(1000.0)) / 1000.0,
            "busy_ms": shard.busy.as_millis() as u64,
            "connections": shard.connections,
            "memory_bytes": shard.memory.iter().map(|(_, bytes)| bytes).sum::<usize>(),
            "memory": shard.memory.into_iter().collect::<Value>(),
        })
    });
    let mut node = json!({
        "name": broker.node,
        "type": "disc",
        "running": true,
        "being_drained": broker.is_drained.load(std::sync::atomic::Ordering::Relaxed),
        "partitions": [],
        "enabled_plugins": plugins::running(broker),
        "applications": [],
        "os_pid": std::process::id().to_string(),
        "uptime": broker.started.elapsed().as_millis() as u64,
        "processors": settings.shards,
        "run_queue": 0,
        "proc_used": process.threads,
        "proc_total": process.threads_max,
        "sockets_used": totals.sum(|it| it.connections) + broker.listeners.len() as u64,
        "sockets_total": process.open_files_max,
        "rates_mode": "basic",
        "mem_limit": settings.memory_limit_bytes,
        // Queues spill to the disk instead.
        "mem_alarm": totals.is_index_full(),
        "disk_free_limit": settings.disk_floor_bytes,
        "disk_free_alarm": totals.is_disk_full(),
        "fd_total": process.open_files_max,
        "cores": cores.collect::<Value>(),
    });
    if query.flag("memory") {
        node["memory"] = memory::breakdown(broker);
    }
    let mut resources = db.resources;
    resources.set_totals(broker.resources(&process));
    let mut node = merged(merged(node, churn(&db.own_churn)), resources.json(RESOURCE_FIELDS));
    Sampling::parse(query, broker.started)?.add_to_node(&mut node, &db.history);
    Ok(node)
}

/// What the cluster knows of a node, with its `record` if it has answered.
fn entry(node: &Node, record: Option<Value>) -> Value {
    let mut entry = record.unwrap_or_else(|| json!({"type": "disc", "being_drained": false}));
    if node.duty != Duty::Full {
        entry["being_drained"] = true.into();
    }
    merged(entry, json!({"name": node.name, "running": node.running.is_some()}))
}

pub(super) async fn list(call: Call) -> Outcome {
    let view = call.broker.refresh_view().await?;
    let mut own = Some(record(&call.broker, &call.query).await?);
    let question = || Question::Fact(Fact::Record(call.query.clone()));
    let others = ask_each::<String>(&call.broker, question).await;
    call.list(view.nodes().iter().map(|node| match node.id == view.own() {
        true => entry(node, own.take()),
        false => entry(node, others.get(&node.id).and_then(|it| node_facts::parse(it).ok())),
    }))
}

pub(super) async fn get(call: Call) -> Outcome {
    let node = node_facts::find(&call).await?;
    call.sampling()?;
    let record = node_facts::of_node(&call, node, Fact::Record(call.query.clone())).await.ok();
    call.one(call.broker.view().node(node).map(|node| entry(node, record)))
}

pub(super) async fn login_counts(broker: &Broker) -> Result<Value, Failure> {
    let totals = broker.totals().await?;
    Ok(Value::from_iter(broker.login_counts.since_reset(&totals).map(|(protocol, logins)| {
        json!({
            "protocol": protocol,
            "auth_attempts": logins.succeeded + logins.failed,
            "auth_attempts_succeeded": logins.succeeded,
            "auth_attempts_failed": logins.failed,
        })
    })))
}

pub(super) async fn logins(call: Call) -> Outcome {
    let counts = node_facts::of_named(&call, Fact::Logins).await?;
    call.list(counts.as_array().into_iter().flatten().cloned())
}

pub(super) async fn reset_logins(call: Call) -> Outcome {
    node_facts::of_named(&call, Fact::ResetLogins).await.map(|_| no_content())
}

/// Sources are not tracked, which is RabbitMQ's default too. The log names those that fail.
pub(super) async fn logins_by_source(call: Call) -> Outcome {
    node_facts::find(&call).await?;
    empty_list(call).await
}

pub(super) async fn reset_logins_by_source(call: Call) -> Outcome {
    node_facts::find(&call).await.map(|_| no_content())
}

pub(super) async fn feature_flags(call: Call) -> Outcome {
    call.list(FEATURE_FLAGS.map(|(name, description)| {
        json!({"name": name, "desc": description, "doc_url": "", "state": "enabled", "stability": "required", "provided_by": "leveret"})
    }))
}

pub(super) async fn enable_feature_flag(call: Call) -> Outcome {
    let is_known = FEATURE_FLAGS.iter().any(|(name, _)| *name.as_bytes() == **call.part("name"));
    is_known.then(no_content).ok_or_else(|| Failure::bad("unsupported"))
}

/// Serves the lists of things that leveret does not have.
pub(super) async fn empty_list(call: Call) -> Outcome {
    call.list::<Value>([])
}
