//! `leveret serve`.

use std::process::ExitCode;

use anyhow::Result;

use super::config::{Config, Layers, Options};
use crate::admin;
use crate::runtime::{self, log};

/// `layers` have been gathered.
pub(super) fn run(layers: Layers) -> Result<ExitCode> {
    let config = layers.parse()?;
    log::start(config.log_level, config.log_format)?;
    layers.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let outcome = serve(&config).inspect_err(|error| tracing::error!("{error:#}"));
    log::flush();
    Ok(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn serve(config: &Config) -> Result<()> {
    let Options { runtime, http, https, metrics, metrics_tls, definitions, presentation } =
        config.options()?;
    let starting_node = runtime.cluster.as_ref().map(|cluster| {
        let members = cluster.peers.iter().map(|(name, _)| &**name);
        admin::StartingNode::new(&runtime.settings.node, presentation.cluster_name.clone(), members)
    });
    let admin = admin::Options {
        http: runtime::bind("HTTP", http.as_slice())?,
        https: runtime::bind("HTTPS", https.as_slice())?,
        tls: runtime.tls.clone(),
        metrics: runtime::bind("metrics", metrics.as_slice())?,
        metrics_tls: runtime::bind("metrics over TLS", metrics_tls.as_slice())?,
        are_metrics_local: config.metrics.is_none(),
        definitions: if runtime::has_served() { Default::default() } else { definitions },
        presentation,
        starting_node,
    };
    let waiting = admin::Waiting::start(&admin)?;
    runtime::serve(runtime, |broker| admin::start(admin, broker).map(|()| drop(waiting)))
}
