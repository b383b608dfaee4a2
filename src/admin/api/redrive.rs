//! Sending a queue's dead letters back to where they died.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::queues;
use crate::admin::call::Call;
use crate::admin::cluster;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, ShortBytes, ShortText, lenient, merged, text, typed};
use crate::base::ids::Name;
use crate::base::limits::HTTP_REQUEST_MS;
use crate::command::{Headroom, RedriveCommand, RedriveProgress, RedriveRequest, RedriveState};
use crate::queue::DeathReason;
use crate::topology::{QueueDef, QueueKind, Resource, Right};

const DEFAULT_WAIT_MS: u64 = 5000;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Unknown fields are refused, as a misspelt filter must not send everything back.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RedriveBody {
    #[serde(default, deserialize_with = "lenient")]
    dry_run: bool,
    #[serde(default, deserialize_with = "lenient")]
    count: Option<u64>,
    queue: Option<ShortText>,
    reason: Option<String>,
    routing_key: Option<ShortBytes>,
    #[serde(default)]
    headers: FieldTable,
    #[serde(default, deserialize_with = "lenient")]
    wait_ms: Option<u64>,
}

/// The queue of the path, if the user may read from it and publish by the default exchange.
fn find(call: &Call) -> Result<Arc<QueueDef>, Failure> {
    let def = queues::find_usable(call, Right::Read)?;
    call.check_right(Right::Write, Resource::exchange(&def.vhost, b"")).map(|()| def)
}

/// What each queue of the vhost that has a length limit can still take.
async fn headroom_by_queue(
    call: &Call,
    source: &QueueDef,
) -> Result<BTreeMap<Name, Headroom>, Failure> {
    call.broker.refresh_stats().await?;
    let db = call.db();
    let queues = db.queues.get(&source.vhost).into_iter().flat_map(BTreeMap::values);
    let limited = queues.filter(|def| def.kind != QueueKind::Stream).filter_map(|def| {
        let (count, body_bytes) = (def.settings.max_length, def.settings.max_length_bytes);
        let report = db.queue_stats.get(&def.id).map(|it| it.report).unwrap_or_default();
        let left = |limit: Option<u64>, used| limit.map_or(u64::MAX, |it| it.saturating_sub(used));
        let headroom = Headroom {
            count: left(count, report.ready),
            body_bytes: left(body_bytes, report.ready_bytes),
        };
        count.or(body_bytes).map(|_| (def.name.clone(), headroom))
    });
    Ok(limited.collect())
}

async fn send_command(
    call: &Call,
    def: &QueueDef,
    command: RedriveCommand,
) -> Result<Option<RedriveProgress>, Failure> {
    cluster::redrive(&call.broker, def.addr(), command).await
}

fn report(call: &Call, def: &QueueDef, progress: Option<RedriveProgress>) -> Outcome {
    let (mut progress, db) = (progress.ok_or_else(Failure::not_found)?, call.db());
    let exists = |name: &Name| db.topology.queue_named(&def.vhost, name).is_ok();
    if progress.dry_run {
        let missing = progress.targets.iter().filter(|(name, _)| !exists(name));
        progress.failed += missing.map(|(_, count)| count).sum::<u64>();
    }
    let targets = progress
        .targets
        .iter()
        .map(|(name, count)| json!({"queue": text(name), "count": count, "exists": exists(name)}));
    call.reply(&merged(json!(progress), json!({"targets": targets.collect::<Vec<_>>()})))
}

pub(super) async fn start(call: Call) -> Outcome {
    let def = find(&call)?;
    if def.kind == QueueKind::Stream {
        return Err(Failure::bad("a stream gives up no messages"));
    }
    let body: RedriveBody = typed(call.object()?)?;
    let reasons = DeathReason::ALL.map(DeathReason::name);
    if body.reason.as_deref().is_some_and(|reason| !reasons.contains(&reason)) {
        return Err(Failure::bad(format_args!("reason: expected one of {}", reasons.join(", "))));
    }
    let request = RedriveRequest {
        queue: body.queue.map(|it| it.0),
        reason: body.reason.as_deref().map(Into::into),
        routing_key: body.routing_key.map(|it| it.0),
        headers: body.headers.0,
        count: body.count,
        dry_run: body.dry_run,
        rooms: if body.dry_run { headroom_by_queue(&call, &def).await? } else { BTreeMap::new() },
    };
    let mut progress = send_command(&call, &def, RedriveCommand::Start(request.into())).await?;
    if progress.is_none() {
        return Err(Failure::new(StatusCode::CONFLICT, "a redrive of this queue is running"));
    }
    if !body.dry_run {
        tracing::info!(
            "the user {:?} redrives the queue {:?} in {:?}",
            call.user.name,
            def.name,
            def.vhost
        );
    }
    let wait_ms = body.wait_ms.unwrap_or(DEFAULT_WAIT_MS).min(HTTP_REQUEST_MS / 2);
    let deadline = Instant::now() + Duration::from_millis(wait_ms);
    while progress.as_ref().is_some_and(|it| it.state == RedriveState::Running)
        && Instant::now() < deadline
    {
        tokio::time::sleep(POLL_INTERVAL).await;
        progress = send_command(&call, &def, RedriveCommand::Report).await?;
    }
    report(&call, &def, progress)
}

pub(super) async fn progress(call: Call) -> Outcome {
    let def = find(&call)?;
    report(&call, &def, send_command(&call, &def, RedriveCommand::Report).await?)
}

pub(super) async fn cancel(call: Call) -> Outcome {
    let def = find(&call)?;
    report(&call, &def, send_command(&call, &def, RedriveCommand::Cancel).await?)
}
