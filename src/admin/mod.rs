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
mod definitions_file;
mod endpoint;
mod failure;
mod headers;
mod json;
mod listing;
mod login_tokens;
mod memory_budget;
mod metrics;
mod probes;
mod query;
mod response;
mod sending;
mod server;
mod shared_answers;
mod slots;
mod stats;

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;

pub use self::api::endpoints;
use self::broker::Broker;
pub use self::cluster::Waiting;
pub use self::definitions_file::DefinitionsFile;
pub use self::json::lossless::check as check_lossless_json;
use self::metrics::Audience;
use crate::runtime::Handle;
use crate::tls::Acceptor;

/// What the admin thread serves. The listeners are bound already.
#[derive(Default)]
pub struct Options {
    pub http: Vec<TcpListener>,
    /// Empty unless there is `tls`.
    pub https: Vec<TcpListener>,
    pub tls: Option<Arc<Acceptor>>,
    pub metrics: Vec<TcpListener>,
    /// Whether the metrics are on loopback because the operator has given them no address.
    pub are_metrics_local: bool,
    /// A definitions file to import before any client is served.
    pub definitions: Option<DefinitionsFile>,
}

/// Starts the admin thread, which runs until the process ends.
pub fn start(options: Options, handle: Handle) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let listeners =
        [("http", &options.http), ("https", &options.https), ("http/prometheus", &options.metrics)];
    let addresses = listeners.into_iter().flat_map(|(protocol, all)| {
        all.iter().flat_map(move |it| Ok::<_, std::io::Error>((protocol, it.local_addr()?)))
    });
    let broker = Arc::new(Broker::new(handle, options.tls.clone(), addresses));
    if let Some(file) = options.definitions {
        runtime.block_on(file.import(&broker))?;
    }
    runtime.spawn(broker.slots.clone().repay_loans());
    runtime.spawn(cluster::serve(broker.clone()));
    let api = api::router(&broker).merge(console::router());
    let audience = if options.are_metrics_local { Audience::ThisMachine } else { Audience::Anyone };
    for (what, listeners, tls, router) in [
        ("HTTP", options.http, None, api.clone()),
        ("HTTPS", options.https, options.tls, api),
        ("metrics", options.metrics, None, metrics::router(&broker, audience)),
    ] {
        for listener in listeners {
            tracing::info!("listening for {what} on {}", listener.local_addr()?);
            listener.set_nonblocking(true)?;
            runtime.spawn(server::accept(
                listener.try_into()?,
                tls.clone(),
                router.clone(),
                broker.slots.clone(),
            ));
        }
    }
    let serve = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("admin".into()).spawn(serve)?;
    Ok(())
}
