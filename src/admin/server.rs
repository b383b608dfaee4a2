//! Accepting HTTP connections, within limits on their number and their duration.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::base::limits::{
    HTTP_CONNECTION_MS, HTTP_CONNECTIONS_MAX, HTTP_HEAD_MAX_BYTES, HTTP_HEAD_MS,
};
use crate::tls::Acceptor;

/// Where a request comes from.
#[derive(Clone, Copy)]
pub struct RemoteAddr(pub SocketAddr);

/// Lets a response that may take any time keep its connection, for as long as it moves.
#[derive(Clone, Default)]
pub struct Progress(Arc<AtomicBool>);

impl Progress {
    pub(super) fn note(&self) {
        self.0.store(true, Relaxed);
    }
}

/// Clients beyond the limit wait in the kernel's backlog.
pub(super) async fn accept(listener: TcpListener, tls: Option<Arc<Acceptor>>, router: Router) {
    let slots = Arc::new(Semaphore::new(HTTP_CONNECTIONS_MAX));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, remote)) => {
                let (router, tls) = (router.clone(), tls.clone());
                // It fails only for a socket that is dead already.
                _ = stream.set_nodelay(true);
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => {
                            serve_encrypted(stream, &tls, RemoteAddr(remote), router).await
                        }
                        None => serve(stream, RemoteAddr(remote), router).await,
                    }
                    drop(slot);
                });
            }
            Err(error) => {
                tracing::error!("cannot accept an HTTP connection: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn serve_encrypted(stream: TcpStream, tls: &Acceptor, remote: RemoteAddr, router: Router) {
    let handshake = TlsAcceptor::from(tls.http()).accept(stream);
    match timeout(Duration::from_millis(HTTP_HEAD_MS), handshake)
        .await
        .map_err(Into::into)
        .flatten()
    {
        Ok(stream) => serve(stream, remote, router).await,
        // A health check that connects and leaves.
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {}
        Err(error) => tracing::warn!("refused the HTTPS connection from {}: {error}", remote.0),
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, remote: RemoteAddr, router: Router) {
    let (routes, progress) = (router.into_service::<hyper::body::Incoming>(), Progress::default());
    let routes = tower_layer::Layer::layer(&Extension(progress.clone()), routes);
    let service = TowerToHyperService::new(tower_layer::Layer::layer(&Extension(remote), routes));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(Duration::from_millis(HTTP_HEAD_MS))
            .max_buf_size(HTTP_HEAD_MAX_BYTES)
            .max_header_size(HTTP_HEAD_MAX_BYTES)
            .serve_connection(TokioIo::new(stream), service)
    );
    // An old connection may finish its request, but a client that reads no answer is cut off.
    let lifetime = Duration::from_millis(HTTP_CONNECTION_MS);
    if timeout(lifetime, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        while timeout(lifetime, connection.as_mut()).await.is_err()
            && progress.0.swap(false, Relaxed)
        {}
    }
}
