//! Health checks. One that fails answers 503, and says why.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::node;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::merged;
use crate::admin::response::reply;
use crate::base::ids::Name;
use crate::message::Properties;
use crate::runtime::host::Usage;
use crate::session::Reply;
use crate::topology::{Pattern, QueueDef, QueueKind, QueueSpec, Resource, Right};

fn verdict(fault: Option<String>) -> Outcome {
    detailed_verdict(fault, json!({}))
}

/// The answer has the fields of `details` too.
pub(super) fn detailed_verdict(fault: Option<String>, details: Value) -> Outcome {
    let Some(reason) = fault else { return Ok(reply(&merged(details, json!({"status": "ok"})))) };
    let mut response = reply(&merged(details, json!({"status": "failed", "reason": reason})));
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    Ok(response)
}

/// Describes the damaged queues among those that are meant. Only those that the user may see are named.
async fn damage(
    call: &Call,
    is_meant: impl Fn(&QueueDef) -> bool,
) -> Result<Option<String>, Failure> {
    call.broker.refresh_stats().await?;
    let db = call.db();
    let damaged: Vec<_> = db
        .queue_stats
        .iter()
        .filter(|(_, it)| it.report.is_damaged)
        .filter_map(|(&id, _)| db.topology.queue(id))
        .filter(|def| is_meant(def))
        .collect();
    let visible = damaged.iter().filter(|it| call.may_access(&it.vhost, &db.topology));
    let names: String = visible.take(10).map(|it| format!("; {}", it.resource())).collect();
    Ok((!damaged.is_empty())
        .then(|| format!("queues stopped by damaged files: {}{names}", damaged.len())))
}

/// Why all publishers are blocked, if they are.
async fn alarm(call: &Call) -> Result<Option<String>, Failure> {
    let totals = call.broker.totals().await?;
    let cause = match totals.is_disk_full() {
        true => Some("the disk is nearly full"),
        false => {
            totals.is_index_full().then_some("the index of the stored messages fills its memory")
        }
    };
    Ok(cause.map(|cause| format!("{cause}, and publishers are blocked")))
}

/// Passes unless publishers are blocked or a queue is damaged.
pub(super) async fn whole(call: Call) -> Outcome {
    verdict(alarm(&call).await?.or(damage(&call, |_| true).await?))
}

pub(super) async fn queues(call: Call) -> Outcome {
    verdict(damage(&call, |_| true).await?)
}

pub(super) async fn named_node(call: Call) -> Outcome {
    node::check_name(&call)?;
    whole(call).await
}

/// A queue on a single node leads itself, unless it is stopped.
pub(super) async fn leaders(call: Call) -> Outcome {
    let pattern = call.parameter("pattern").map(Name::to_string).unwrap_or_default();
    let pattern = Pattern::new(&pattern).map_err(Failure::bad)?;
    let is_meant = |def: &QueueDef| {
        def.kind == QueueKind::Quorum
            && call.path_matches("vhost", &def.vhost)
            && pattern.matches(&def.name)
    };
    verdict(damage(&call, is_meant).await?)
}

pub(super) async fn has_vhosts(call: Call) -> Outcome {
    verdict(call.db().topology.vhosts().next().is_none().then(|| "there is no vhost".into()))
}

/// Passes if one more client could connect.
pub(super) async fn connection_room(call: Call) -> Outcome {
    let open = call.broker.totals().await?.sum(|it| it.connections);
    if let Some(limit) = call.broker.handle.settings.connection_limit.filter(|it| open >= *it) {
        return verdict(Some(format!("node connection limit ({limit}) is reached")));
    }
    let Usage { open_files, open_files_max, .. } = Usage::now();
    verdict((open_files >= open_files_max).then(|| format!("all {open_files_max} files are open")))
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

/// Passes if every shard answers.
pub(super) async fn serving(call: Call) -> Outcome {
    verdict(call.broker.totals().await.err().map(|failure| failure.reason))
}

/// The same, except in maintenance mode.
pub(super) async fn in_service(call: Call) -> Outcome {
    match call.broker.is_drained.load(std::sync::atomic::Ordering::Relaxed) {
        true => verdict(Some("the node is in maintenance mode".into())),
        false => serving(call).await,
    }
}

/// Passes if the listeners accept clients, and there is room for one.
pub(super) async fn ready(call: Call) -> Outcome {
    match call.broker.handle.suspension.is_suspended() {
        true => verdict(Some("the listeners are suspended".into())),
        false => connection_room(call).await,
    }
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
    let mut protocols: Vec<_> = call.broker.listeners.iter().map(|it| it.protocol).collect();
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
    if alarm(&call).await?.is_some() {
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
