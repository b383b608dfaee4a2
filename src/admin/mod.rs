//! The management API and the metrics, served by a thread of their own.

mod answer;
mod api;
mod api_session;
mod auth;
mod broker;
mod call;
mod cluster;
mod connections;
mod console;
mod control;
mod cors;
mod definitions_file;
mod endpoint;
mod failure;
mod flows;
mod headers;
mod json;
mod listing;
mod login_counts;
mod login_tokens;
mod memory_budget;
mod metrics;
mod metrics_page;
mod open_taps;
pub mod plugins;
mod probes;
mod query;
mod response;
mod safeguards;
mod sending;
mod server;
mod shared_answers;
mod site;
mod slots;
mod stats;

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::{Result, anyhow};

pub use self::api::endpoints;
use self::broker::{Broker, CLUSTER_NAME, Listener};
pub use self::cluster::Waiting;
pub use self::cors::Cors;
pub use self::definitions_file::DefinitionsFile;
pub use self::json::lossless::check as check_lossless_json;
use self::metrics::Audience;
pub use self::metrics::StartingNode;
pub use self::metrics_page::MetricsPage;
use self::site::Site;
use crate::runtime::{Handle, control_socket};
use crate::tls::Acceptor;

/// What the admin thread serves. The listeners are bound already.
#[derive(Default)]
pub struct Options {
    pub http: Vec<TcpListener>,
    /// Empty unless there is `tls`.
    pub https: Vec<TcpListener>,
    pub tls: Option<Arc<Acceptor>>,
    pub metrics: Vec<TcpListener>,
    /// Empty unless there is `tls`.
    pub metrics_tls: Vec<TcpListener>,
    /// Whether the metrics are on loopback because the operator has given them no address.
    pub are_metrics_local: bool,
    /// A definitions file to import before any client is served.
    pub definitions: Option<DefinitionsFile>,
    pub presentation: Presentation,
    /// Set in a cluster.
    pub starting_node: Option<StartingNode>,
}

/// How the broker shows itself over HTTP.
#[derive(Default)]
pub struct Presentation {
    /// It replaces the stored one at each start.
    pub cluster_name: Option<String>,
    /// Empty, or what the paths of the API and the console begin with.
    pub path_prefix: String,
    pub cors: Cors,
    /// Whether `/metrics` answers as `/metrics/per-object` does.
    pub are_metrics_per_object: bool,
}

/// Starts the admin thread, which runs until the process ends.
pub fn start(options: Options, handle: Handle) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let Presentation { cluster_name, path_prefix, cors, are_metrics_per_object } =
        options.presentation;
    let listeners = [
        ("http", &options.http, &*path_prefix),
        ("https", &options.https, &path_prefix),
        ("http/prometheus", &options.metrics, ""),
        ("https/prometheus", &options.metrics_tls, ""),
    ];
    let listeners = listeners.into_iter().flat_map(|(protocol, all, prefix)| {
        let addresses = all.iter().flat_map(TcpListener::local_addr);
        addresses.map(move |address| Listener::new(protocol, address, prefix))
    });
    let broker = Arc::new(Broker::new(handle, options.tls.clone(), listeners));
    if let Some(name) = cluster_name {
        let outcome = runtime.block_on(broker.set_text_parameter(CLUSTER_NAME, name));
        outcome.map_err(|failure| anyhow!("cannot set cluster-name: {}", failure.reason))?;
    }
    if let Some(vhost) = broker.handle.settings.event_vhost.as_deref() {
        let outcome = runtime.block_on(broker.open_event_exchange(vhost.into()));
        outcome.map_err(|failure| anyhow!("cannot make the event exchange: {}", failure.reason))?;
    }
    if let Some(file) = options.definitions {
        runtime.block_on(file.import(&broker))?;
    }
    runtime.spawn(broker.slots.clone().repay_loans());
    runtime.spawn(cluster::serve(broker.clone()));
    let api = api::router(&broker).merge(probes::router(&broker));
    match broker.handle.listen_to_owner() {
        Ok(listener) => {
            let site = Site::of(api.clone().merge(control::router(&broker)));
            runtime.spawn(server::accept_owner(listener.try_into()?, site, broker.slots.clone()));
        }
        Err(error) => tracing::warn!(
            "cannot make {} in the data folder, so rabbitmqctl and --local will not work: {error}",
            control_socket::FILE
        ),
    }
    let api = Site { prefix: path_prefix.into(), cors, ..Site::of(api.merge(console::router())) };
    let audience = if options.are_metrics_local { Audience::ThisMachine } else { Audience::Anyone };
    let alias = are_metrics_per_object.then_some(("/metrics", "/metrics/per-object"));
    let metrics = |audience| Site {
        alias,
        ..Site::of(metrics::router(&broker, audience).merge(probes::router(&broker)))
    };
    for (what, listeners, tls, site) in [
        ("HTTP", options.http, None, api.clone()),
        ("HTTPS", options.https, options.tls.clone(), api),
        ("metrics", options.metrics, None, metrics(audience)),
        ("metrics over TLS", options.metrics_tls, options.tls, metrics(Audience::Anyone)),
    ] {
        for listener in listeners {
            tracing::info!("listening for {what} on {}", listener.local_addr()?);
            listener.set_nonblocking(true)?;
            runtime.spawn(server::accept(
                listener.try_into()?,
                tls.clone(),
                site.clone(),
                broker.slots.clone(),
            ));
        }
    }
    let serve = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("admin".into()).spawn(serve)?;
    Ok(())
}
