//! The management API and the metrics, served by a thread of their own.

mod server;

use std::net::TcpListener;

use anyhow::Result;
use axum::Router;

pub use self::server::Remote;
use crate::runtime::Handle;

/// The listeners are bound already.
#[derive(Default)]
pub struct Options {
    pub http: Vec<TcpListener>,
    pub metrics: Vec<TcpListener>,
    /// A definitions file to import before any client is served.
    pub definitions: Option<std::path::PathBuf>,
}

/// Starts the admin thread, which runs until the process ends.
pub fn start(options: Options, _broker: Handle) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    for (what, listeners, router) in
        [("HTTP", options.http, Router::new()), ("metrics", options.metrics, Router::new())]
    {
        for listener in listeners {
            tracing::info!("listening for {what} on {}", listener.local_addr()?);
            listener.set_nonblocking(true)?;
            runtime.spawn(server::accept(listener.try_into()?, router.clone()));
        }
    }
    let serve = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("admin".into()).spawn(serve)?;
    Ok(())
}
