//! Prometheus metrics: RabbitMQ's under their own names, and leveret's for each core.

mod clients;
mod cluster;
mod cores;
mod exchanges;
mod exposition;
mod node;
mod queues;
mod scope;
mod starting;
mod vhosts;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use self::exposition::MetricsWriter;
use self::scope::{Detail, Scope};
pub use self::starting::StartingNode;
use super::answer::AnswerWriter;
use super::broker::Broker;
use super::connections;
use super::failure::{Failure, Outcome};
use super::headers::names_this_machine;
use super::memory_budget::Reservation;
use super::response::written;
use super::sending;
use super::server::slot_of;
use super::shared_answers::Question;
use super::slots::SlotUse;
use super::stats::NodeTotals;
use crate::stats::ConnectionReport;

/// Who may see the metrics that name queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Audience {
    /// Only requests whose `Host` is localhost or an IP address.
    ThisMachine,
    Anyone,
}

/// All that one scrape shows.
struct Scrape {
    broker: Arc<Broker>,
    totals: NodeTotals,
    /// Empty unless the scope has metrics of each.
    connections: Vec<ConnectionReport>,
    scope: Scope,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let Self { broker, totals, connections, scope } = self;
        let (db, out) = (&*broker.db(), &mut MetricsWriter::new(encoder));
        node::write_names(&broker.node, &broker.cluster_name(db), scope.detail, out)?;
        node::write_families(broker, totals, scope, out)?;
        queues::write(db, totals, scope, out)?;
        exchanges::write(db, totals, scope, out)?;
        match scope.is_aggregated() {
            true => clients::write_sums(totals, scope, out)?,
            false => clients::write_each(connections, scope, out)?,
        }
        if scope.detail == Detail::Detailed {
            return Ok(());
        }
        node::write_state(broker, totals, db, out)?;
        starting::write(false, out)?;
        cluster::write(db, out)?;
        node::write_messages(totals, out)?;
        node::write_deaths(totals, out)?;
        queues::write_time_in_queue(db, scope, out)?;
        vhosts::write(totals.shards(), scope, out)?;
        cores::write(totals.shards(), out)
    }
}

async fn write(broker: Arc<Broker>, scope: Scope, memory: &Reservation) -> Outcome {
    broker.refresh_own_stats().await?;
    let (totals, mut registry) = (broker.totals().await?, Registry::default());
    let mut connections = Vec::new();
    if clients::are_listed(&scope) {
        connections =
            connections::own(&broker, memory, |it| scope.admits("vhost", &it.vhost)).await?;
    }
    registry.register_collector(Box::new(Scrape { broker, totals, connections, scope }));
    let mut writer = AnswerWriter::new(memory);
    // It fails only for want of room, which the writer reports.
    _ = prometheus_text::encode(&mut writer, &registry);
    written([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], writer)
}

async fn scrape(broker: Arc<Broker>, detail: Detail, uri: Uri, usage: &SlotUse) -> Outcome {
    let (came, scope) = (Instant::now(), Scope::new(detail, &uri)?);
    broker.subscribe().await?;
    let bytes = if scope.is_aggregated() { 0 } else { broker.memory_budget.answer_bytes() };
    let (memory, question) = (broker.reserve(bytes, usage).await?, Question { user: None, uri });
    broker.shared_answers.get_or_make(question, came, write(broker.clone(), scope, &memory)).await
}

pub(super) fn router(broker: &Arc<Broker>, audience: Audience) -> Router {
    let route = |detail| {
        let broker = broker.clone();
        get(async move |head: Parts| {
            if detail != Detail::Aggregated
                && audience == Audience::ThisMachine
                && !names_this_machine(&head.headers)
            {
                let reason = "ask localhost or an IP address, or set the key metrics";
                return Failure::new(StatusCode::FORBIDDEN, reason).into_response();
            }
            let usage = slot_of(&head.extensions).begin_request();
            sending::attach(scrape(broker, detail, head.uri, &usage).await.into_response(), usage)
        })
    };
    Router::new()
        .route("/metrics", route(Detail::Aggregated))
        .route("/metrics/per-object", route(Detail::PerObject))
        .route("/metrics/detailed", route(Detail::Detailed))
}
