//! Health checks. One that fails answers 503, and says why.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::node_facts::{self, Fact};
use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::merged;
use crate::admin::response::reply;
use crate::admin::stats::{ManagementDb, NodeTotals};
use crate::base::ids::Name;
use crate::message::Properties;
use crate::runtime::host::Usage;
use crate::session::Reply;
use crate::topology::{QueueDef, QueueSpec, Resource, Right};

pub(in crate::admin) fn verdict(fault: Option<String>) -> Outcome {
    detailed_verdict(fault, json!({}))
}

/// The answer has the fields of `details` too.
pub(super) fn detailed_verdict(fault: Option<String>, details: Value) -> Outcome {
    let Some(reason) = fault else { return Ok(reply(&merged(details, json!({"status": "ok"})))) };
    let mut response = reply(&merged(details, json!({"status": "failed", "reason": reason})));
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    Ok(response)
}

/// Describes the damaged queues among those that are meant. Only those that the caller may see are
/// named, and without a caller all are.
fn damage(
    db: &ManagementDb,
    call: Option<&Call>,
    is_meant: impl Fn(&QueueDef) -> bool,
) -> Option<String> {
    let damaged = Vec::from_iter(db.damaged_queues().filter(|def| is_meant(def)));
    let visible = damaged
        .iter()
        .filter(|it| call.is_none_or(|call| call.may_access(&it.vhost, &db.topology)));
    let names: String = visible.take(10).map(|it| format!("; {}", it.resource())).collect();
    (!damaged.is_empty())
        .then(|| format!("queues stopped by damaged files: {}{names}", damaged.len()))
}

/// That this node blocks publishers, or that one of its queues is damaged.
pub(super) async fn own_fault(
    broker: &Arc<Broker>,
    call: Option<&Call>,
) -> Result<Option<String>, Failure> {
    broker.refresh_own_stats().await?;
    let (totals, db) = (broker.totals().await?, broker.db());
    Ok(totals.alarm().or_else(|| damage(&db, call, |def| db.view().leads(def.shard))))
}

pub(super) async fn whole(call: Call) -> Outcome {
    verdict(own_fault(&call.broker, Some(&call)).await?)
}

/// The same for all nodes.
pub(super) async fn alarms(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let (totals, db) = (call.broker.totals().await?, call.db());
    let elsewhere = db
        .peer_summaries()
        .find_map(|(name, it)| Some(format!("on {name}, {}", it.alarm.as_ref()?)));
    verdict(totals.alarm().or(elsewhere).or_else(|| damage(&db, Some(&call), |_| true)))
}

pub(super) async fn queues(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    verdict(damage(&call.db(), Some(&call), |_| true))
}

pub(super) async fn named_node(call: Call) -> Outcome {
    let node = node_facts::find(&call).await?;
    let fault = node_facts::of_node(&call, node, Fact::Fault).await;
    verdict(fault.map_or_else(|failure| Some(failure.reason), |it| it.as_str().map(Into::into)))
}

pub(super) async fn has_vhosts(call: Call) -> Outcome {
    verdict(call.db().topology.vhosts().next().is_none().then(|| "there is no vhost".into()))
}

/// Why no more clients can connect.
fn crowding(broker: &Broker, totals: &NodeTotals) -> Option<String> {
    let open = totals.sum(|it| it.connections);
    if let Some(limit) = broker.handle.settings.connection_limit.filter(|it| open >= *it) {
        return Some(format!("node connection limit ({limit}) is reached"));
    }
    let Usage { open_files, open_files_max, .. } = Usage::now();
    (open_files >= open_files_max).then(|| format!("all {open_files_max} files are open"))
}

pub(super) async fn connection_room(call: Call) -> Outcome {
    verdict(crowding(&call.broker, &call.broker.shard_totals().await?))
}

pub(super) async fn certificates(call: Call) -> Outcome {
    let count: u32 = call
        .part("within")
        .to_string()
        .parse()
        .map_err(|_| Failure::bad("Invalid expiration value."))?;
    let unit_days = match &*call.part("unit").to_ascii_lowercase() {
        b"days" => 1,
        b"weeks" => 7,
        b"months" => 30,
        b"years" => 365,
        _ => return Err(Failure::bad("the units are days, weeks, months and years")),
    };
    let limit = SystemTime::now() + Duration::from_secs(u64::from(count) * unit_days * 86_400);
    let expiry =
        call.broker.tls.as_ref().and_then(|tls| tls.first_expiry()).filter(|&it| it < limit);
    let Some(expiry) = expiry.map(|it| humantime::format_rfc3339_seconds(it).to_string()) else {
        return verdict(None);
    };
    let secured = call.broker.listeners.iter().filter(|it| it.is_tls()).map(|it| {
        json!({
            "node": call.broker.node,
            "protocol": it.protocol,
            "interface": it.address.ip(),
            "port": it.address.port(),
            "certfile_expires_on": [expiry],
        })
    });
    let reason = format!("Certificates expiring: the first at {expiry}");
    detailed_verdict(Some(reason), json!({"expired": secured.collect::<Value>()}))
}

/// Says so if the node has no lease.
async fn lapse(broker: &Broker) -> Result<Option<String>, Failure> {
    let reason = "the node has no lease, as it does not reach a majority of the cluster";
    Ok((!broker.fetch_view().await?.has_lease()).then(|| reason.into()))
}

/// Passes if every shard answers, and the node may serve.
pub(super) async fn serving(call: Call) -> Outcome {
    match call.broker.shard_totals().await {
        Ok(_) => verdict(lapse(&call.broker).await?),
        Err(failure) => verdict(Some(failure.reason)),
    }
}

/// The same, except in maintenance mode.
pub(super) async fn in_service(call: Call) -> Outcome {
    match call.broker.is_drained.load(std::sync::atomic::Ordering::Relaxed) {
        true => verdict(Some("the node is in maintenance mode".into())),
        false => serving(call).await,
    }
}

/// Why a new client should go to another node. This needs no statistics.
pub(in crate::admin) async fn unreadiness(broker: &Broker) -> Result<Option<String>, Failure> {
    if broker.handle.suspension.is_suspended() {
        return Ok(Some("the listeners are suspended".into()));
    }
    Ok(lapse(broker).await?.or(crowding(broker, &broker.shard_totals().await?)))
}

pub(super) async fn ready(call: Call) -> Outcome {
    verdict(unreadiness(&call.broker).await?)
}

pub(super) async fn port(call: Call) -> Outcome {
    let port: u16 =
        call.part("port").to_string().parse().map_err(|_| Failure::bad("Invalid port"))?;
    let ports: Vec<_> = call.broker.listeners.iter().map(|it| it.address.port()).collect();
    if ports.contains(&port) {
        return detailed_verdict(None, json!({"port": port}));
    }
    let reason = format!("No active listener on port {port}");
    detailed_verdict(Some(reason), json!({"missing": port, "ports": ports}))
}

pub(super) async fn protocols(call: Call) -> Outcome {
    let wanted = call.part("protocols").to_string().to_lowercase();
    let mut protocols: Vec<_> = call.broker.listeners.iter().map(|it| &*it.protocol).collect();
    protocols.dedup();
    let missing = wanted.split(',').filter(|&name| {
        let name = match name {
            "amqp091" | "amqp0-9-1" | "amqp0.9.1" => "amqp",
            "amqps" => "amqp/ssl",
            "prometheus" => "http/prometheus",
            other => other,
        };
        !protocols.contains(&name)
    });
    let missing: Vec<_> = missing.collect();
    if missing.is_empty() {
        return detailed_verdict(None, json!({"protocols": protocols}));
    }
    let reason = format!("No active listener for {}", missing.join(", "));
    detailed_verdict(Some(reason), json!({"missing": missing, "protocols": protocols}))
}

/// Sends a message through a queue that goes with its session. For a user who may not do that, it is
/// enough that every shard answers.
pub(super) async fn aliveness(call: Call) -> Outcome {
    let mut session = call.open_session()?;
    if call.broker.totals().await?.alarm().is_some() {
        drop(session);
        return whole(call).await;
    }
    let queue = Name::from(&*format!("aliveness-test-{:016x}", fastrand::u64(..)));
    let (name, vhost) = (queue.clone(), call.part("vhost"));
    let needs = [
        (Right::Configure, Resource::queue(vhost, &queue)),
        (Right::Write, Resource::exchange(vhost, b"")),
        (Right::Read, Resource::queue(vhost, &queue)),
    ];
    if needs.into_iter().any(|(right, resource)| call.check_right(right, resource).is_err()) {
        return verdict(None);
    }
    session
        .request(move |session, client, cx| {
            session.declare_queue(
                QueueSpec { name: &name, exclusive: true, ..Default::default() },
                client,
                cx,
            )
        })
        .await?;
    session.publish(b"", &queue, &Properties::default(), b"alive").await?;
    let got =
        session.request(move |session, client, cx| session.get(&queue, false, client, cx)).await?;
    verdict((!matches!(got, Reply::Got { .. })).then(|| "the message was lost".into()))
}
