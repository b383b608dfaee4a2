//! Prometheus metrics: RabbitMQ's under their own names, and leveret's for each core.

mod cores;
mod exposition;
mod node;
mod queues;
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

use self::exposition::{Detail, MetricsWriter};
use super::answer::AnswerWriter;
use super::broker::Broker;
use super::failure::{Failure, Outcome};
use super::headers::names_this_machine;
use super::memory_budget::Reservation;
use super::response::written;
use super::sending;
use super::server::slot_of;
use super::shared_answers::Question;
use super::slots::SlotUse;
use super::stats::NodeTotals;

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
    detail: Detail,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (db, out) = (self.broker.db(), &mut MetricsWriter::new(encoder));
        node::write_node(&self.broker, &self.totals, &db, self.detail, out)?;
        node::write_messages(&self.totals, out)?;
        match self.detail {
            Detail::Aggregated => queues::write_sums(&db, &self.totals, out)?,
            Detail::PerObject => queues::write_each(&db, out)?,
        }
        queues::write_time_in_queue(&db, self.detail, out)?;
        vhosts::write(self.totals.shards(), self.detail, out)?;
        cores::write(self.totals.shards(), out)
    }
}

async fn write(broker: Arc<Broker>, detail: Detail, memory: &Reservation) -> Outcome {
    broker.refresh_stats().await?;
    let (totals, mut registry) = (broker.totals().await?, Registry::default());
    registry.register_collector(Box::new(Scrape { broker, totals, detail }));
    let mut writer = AnswerWriter::new(memory);
    // It fails only for want of room, which the writer reports.
    _ = prometheus_text::encode(&mut writer, &registry);
    written([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], writer)
}

async fn scrape(broker: Arc<Broker>, detail: Detail, uri: Uri, usage: &SlotUse) -> Outcome {
    let came = Instant::now();
    broker.subscribe().await?;
    let bytes = if detail == Detail::PerObject { broker.memory_budget.answer_bytes() } else { 0 };
    let (memory, question) = (broker.reserve(bytes, usage).await?, Question { user: None, uri });
    broker.shared_answers.get_or_make(question, came, write(broker.clone(), detail, &memory)).await
}

pub(super) fn router(broker: &Arc<Broker>, audience: Audience) -> Router {
    let route = |detail| {
        let broker = broker.clone();
        get(async move |head: Parts| {
            if detail == Detail::PerObject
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
}
