//! What only the data folder's owner may ask for. These paths are served on its socket alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::routing::{get, post, put};
use serde_json::json;
use signal_hook::consts::SIGTERM;

use super::broker::Broker;
use super::failure::{Failure, Outcome};
use super::response::{no_content, reply};
use crate::command::cluster::NodeEdit;
use crate::runtime::log;

pub(super) fn router(broker: &Arc<Broker>) -> Router {
    Router::new()
        .route("/api/control/node", get(node))
        .route("/api/control/ping", get(ping))
        .route("/api/control/stop", post(stop))
        .route("/api/control/log-level/{level}", put(set_log_level))
        .route("/api/control/suspension", put(suspend).delete(resume))
        .route("/api/control/maintenance", put(drain).delete(revive))
        .with_state(broker.clone())
}

async fn node(State(broker): State<Arc<Broker>>) -> Response {
    let listeners = Vec::from_iter(broker.listeners.iter().map(|it| it.json(&broker.node)));
    let is_suspended = broker.handle.suspension.is_suspended();
    reply(
        &json!({"name": broker.node, "listeners": listeners, "listeners_suspended": is_suspended}),
    )
}

/// It needs no statistics, so a broker that only a probe asks keeps none.
async fn ping(State(broker): State<Arc<Broker>>) -> Outcome {
    broker.shard_totals().await?;
    Ok(reply(&json!({"status": "ok"})))
}

async fn stop() -> Outcome {
    signal_hook::low_level::raise(SIGTERM).map_err(Failure::unavailable)?;
    Ok(no_content())
}

async fn set_log_level(Path(level): Path<String>) -> Outcome {
    log::set_level(level.parse().map_err(Failure::bad)?);
    Ok(no_content())
}

async fn suspend(State(broker): State<Arc<Broker>>) -> Outcome {
    broker.handle.suspension.suspend().map_err(Failure::unavailable)?;
    tracing::warn!("the AMQP listeners are suspended");
    Ok(no_content())
}

async fn resume(State(broker): State<Arc<Broker>>) -> Outcome {
    broker.handle.suspension.resume().map_err(Failure::unavailable)?;
    tracing::info!("the AMQP listeners are resumed");
    Ok(no_content())
}

/// The caller then closes the connections that are open.
async fn drain(broker: State<Arc<Broker>>) -> Outcome {
    set_duty(&broker, NodeEdit::Drain).await?;
    suspend(broker.clone()).await.inspect(|_| broker.is_drained.store(true, Relaxed))
}

async fn revive(broker: State<Arc<Broker>>) -> Outcome {
    set_duty(&broker, NodeEdit::Revive).await?;
    resume(broker.clone()).await.inspect(|_| broker.is_drained.store(false, Relaxed))
}

/// A node of a cluster leads nothing while it is in maintenance mode.
async fn set_duty(broker: &Broker, edit: fn(String) -> NodeEdit) -> Result<(), Failure> {
    let view = broker.fetch_view().await?;
    match view.roster().and_then(|it| it.nodes.get(&view.own())) {
        Some(own) => broker.edit_nodes(edit(own.name.clone())).await,
        None => Ok(()),
    }
}
