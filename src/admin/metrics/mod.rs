//! Prometheus metrics: RabbitMQ's under their own names, and leveret's for each core.

mod cores;
mod exposition;
mod node;
mod queues;
mod vhosts;

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use self::exposition::{Detail, MetricsWriter};
use super::broker::Broker;
use super::failure::{Failure, Outcome};
use super::headers::names_this_machine;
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

async fn scrape(broker: Arc<Broker>, detail: Detail) -> Outcome {
    broker.subscribe().await?;
    broker.refresh_stats().await?;
    let (totals, mut registry, mut text) =
        (broker.totals().await?, Registry::default(), String::new());
    registry.register_collector(Box::new(Scrape { broker, totals, detail }));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}

pub(super) fn router(broker: &Arc<Broker>, audience: Audience) -> Router {
    let route = |detail| {
        let broker = broker.clone();
        get(async move |headers: HeaderMap| {
            if detail == Detail::PerObject
                && audience == Audience::ThisMachine
                && !names_this_machine(&headers)
            {
                let reason = "ask localhost or an IP address, or set the key metrics";
                return Failure::new(StatusCode::FORBIDDEN, reason).into_response();
            }
            scrape(broker, detail).await.into_response()
        })
    };
    Router::new()
        .route("/metrics", route(Detail::Aggregated))
        .route("/metrics/per-object", route(Detail::PerObject))
}
