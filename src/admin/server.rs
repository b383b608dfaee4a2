//! Accepting HTTP connections, within limits on their number and their duration.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use std::time::Duration;

use axum::http::{HeaderValue, Request, header};
use futures_lite::future::or;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};

use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::site::Site;
use super::slots::{Slot, Slots};
use crate::base::limits::{
    HTTP_CONNECTION_BYTES, HTTP_CONNECTION_MS, HTTP_HEAD_MAX_BYTES, HTTP_HEAD_MS, HTTP_PART_BYTES,
    HTTP_UNSENT_BYTES,
};
use crate::tls::Acceptor;

/// Where a request comes from.
#[derive(Clone, Copy)]
pub(super) enum Caller {
    Remote(SocketAddr),
    /// By the socket in the data folder.
    Owner,
}

/// One connection, and what serves it.
struct Client {
    caller: Caller,
    site: Site,
    slots: Arc<Slots>,
    slot: Arc<Slot>,
}

/// Clients beyond the limit wait in the kernel's backlog, in the order of their arrival.
pub(super) async fn accept(
    listener: TcpListener,
    tls: Option<Arc<Acceptor>>,
    site: Site,
    slots: Arc<Slots>,
) {
    // TLS has buffers of its own, as large again.
    let connection_bytes = if tls.is_some() { 2 } else { 1 } * HTTP_CONNECTION_BYTES;
    loop {
        match listener.accept().await {
            Ok((stream, remote)) => {
                let (slot, tls) = (slots.admit(connection_bytes).await, tls.clone());
                // These fail only for a socket that is dead already.
                _ = stream.set_nodelay(true);
                _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(HTTP_UNSENT_BYTES as u32);
                let client = Client {
                    caller: Caller::Remote(remote),
                    site: site.clone(),
                    slots: slots.clone(),
                    slot: slot.clone(),
                };
                tokio::spawn(async move {
                    let served = async {
                        match tls {
                            Some(tls) => {
                                Box::pin(client.serve_encrypted(stream, remote, &tls)).await
                            }
                            None => client.serve(stream).await,
                        }
                    };
                    // The connection is polled first, so a request that awaits memory gets its refusal.
                    or(served, slot.displaced()).await;
                });
            }
            Err(error) => pause_after(error).await,
        }
    }
}

pub(super) async fn accept_owner(listener: UnixListener, site: Site, slots: Arc<Slots>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (slot, site) = (slots.admit(HTTP_CONNECTION_BYTES).await, site.clone());
                let client = Client {
                    caller: Caller::Owner,
                    site,
                    slots: slots.clone(),
                    slot: slot.clone(),
                };
                tokio::spawn(async move { or(client.serve(stream), slot.displaced()).await });
            }
            Err(error) => pause_after(error).await,
        }
    }
}

async fn pause_after(error: std::io::Error) {
    tracing::error!("cannot accept an HTTP connection: {error}");
    sleep(Duration::from_secs(1)).await;
}

impl Client {
    async fn serve_encrypted(self, stream: TcpStream, remote: SocketAddr, tls: &Acceptor) {
        let handshake = TlsAcceptor::from(tls.http()).accept(stream);
        match timeout(Duration::from_millis(HTTP_HEAD_MS), handshake)
            .await
            .map_err(Into::into)
            .flatten()
        {
            Ok(mut stream) => {
                stream.get_mut().1.set_buffer_limit(Some(2 * HTTP_PART_BYTES));
                self.serve(stream).await;
            }
            // A health check that connects and leaves.
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {}
            Err(error) => {
                tracing::warn!("refused the HTTPS connection from {remote}: {error}")
            }
        }
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let Self { caller, site, slots, slot } = self;
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(caller);
            request.extensions_mut().insert(slot.clone());
            let (response, slots) = (site.clone().answer(request), slots.clone());
            async move {
                let mut response = response.await;
                if slots.is_crowded() {
                    response
                        .headers_mut()
                        .insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, std::convert::Infallible>(response)
            }
        });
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
                && slot.has_progressed_within(lifetime)
            {}
        }
    }
}

/// The place of the connection on which a request has come.
pub(super) fn slot_of(extensions: &axum::http::Extensions) -> Arc<Slot> {
    extensions.get().cloned().expect("the server adds it")
}
