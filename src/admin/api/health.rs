//! Health checks. One that fails answers 503, and says why.

use axum::http::StatusCode;
use serde_json::json;

use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::response::reply;
use crate::base::ids::Name;
use crate::message::Properties;
use crate::session::Reply;
use crate::topology::QueueSpec;

fn verdict(fault: Option<String>) -> Outcome {
    let Some(reason) = fault else { return Ok(reply(&json!({"status": "ok"}))) };
    let mut response = reply(&json!({"status": "failed", "reason": reason}));
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    Ok(response)
}

/// Describes the damaged queues, if there are any. Only those that the user may see are named.
async fn damage(call: &Call) -> Result<Option<String>, Failure> {
    call.broker.refresh_stats().await?;
    let db = call.db();
    let damaged: Vec<_> = db
        .queue_stats
        .iter()
        .filter(|(_, it)| it.report.is_damaged)
        .filter_map(|(&id, _)| db.topology.queue(id))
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
    verdict(alarm(&call).await?.or(damage(&call).await?))
}

pub(super) async fn queues(call: Call) -> Outcome {
    verdict(damage(&call).await?)
}

/// Passes if every shard answers.
pub(super) async fn serving(call: Call) -> Outcome {
    verdict(call.broker.totals().await.err().map(|failure| failure.reason))
}

pub(super) async fn port(call: Call) -> Outcome {
    let port: u16 =
        call.part("port").to_string().parse().map_err(|_| Failure::bad("Invalid port"))?;
    let is_open = call.broker.listeners.iter().any(|it| it.address.port() == port);
    verdict((!is_open).then(|| format!("No active listener on port {port}")))
}

pub(super) async fn protocols(call: Call) -> Outcome {
    let wanted = call.part("protocols").to_string().to_lowercase();
    let missing = wanted.split(',').find(|&name| {
        let name = match name {
            "amqp091" | "amqp0-9-1" | "amqp0.9.1" => "amqp",
            "amqps" => "amqp/ssl",
            "prometheus" => "http/prometheus",
            other => other,
        };
        call.broker.listeners.iter().all(|it| it.protocol != name)
    });
    verdict(missing.map(|name| format!("No active listener for {name}")))
}

/// Sends a message through a queue that goes with its session.
pub(super) async fn aliveness(call: Call) -> Outcome {
    let mut session = call.open_session()?;
    if alarm(&call).await?.is_some() {
        drop(session);
        return whole(call).await;
    }
    let queue = Name::from(&*format!("aliveness-test-{:016x}", fastrand::u64(..)));
    let name = queue.clone();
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
