//! The metrics of a cluster's node that does not serve yet.
//!
//! A node that is cut off starts again and waits. Alerts on missing links count the nodes that can be
//! scraped, so it must still say that it is one.

use std::fmt;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use super::exposition::MetricsWriter;
use super::node::write_names;
use super::scope::Detail;

#[derive(Clone, Debug)]
pub struct StartingNode {
    name: String,
    cluster_name: String,
}

impl StartingNode {
    /// The stored name of the cluster cannot be read yet. Without a `cluster_name` it is taken to be
    /// the default, which is that of the first of the `members`.
    pub fn new<'a>(
        name: &str,
        cluster_name: Option<String>,
        members: impl Iterator<Item = &'a str>,
    ) -> Self {
        let prefix = name.split_once('@').map_or(name, |it| it.0);
        let first = members.min().map_or(name.into(), |it| format!("{prefix}@{it}"));
        Self { name: name.into(), cluster_name: cluster_name.unwrap_or(first) }
    }

    pub(in crate::admin) fn router(&self) -> Router {
        let (mut registry, mut page) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self.clone()));
        prometheus_text::encode(&mut page, &registry).expect("a string takes all");
        let answer = ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], page);
        Router::new().route("/metrics", get(answer))
    }
}

impl Collector for StartingNode {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let out = &mut MetricsWriter::new(encoder);
        write_names(&self.name, &self.cluster_name, Detail::Aggregated, out)?;
        write(true, out)
    }
}

pub(super) fn write(is_starting: bool, out: &mut MetricsWriter) -> fmt::Result {
    out.gauge("leveret_starting", "Whether the node does not serve yet", is_starting.into())
}
