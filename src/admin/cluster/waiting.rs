//! What a node's HTTP listeners say until it serves: it is alive, and not ready.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::admin::failure::Failure;
use crate::admin::site::Site;
use crate::admin::{Options, probes};
use crate::base::limits::{HTTP_CONNECTIONS_MIN, HTTP_HEAD_MAX_BYTES};
use crate::tls::Acceptor;

/// For a connection, which has one short request.
const TIME_LIMIT: Duration = Duration::from_secs(2);
const REASON: &str = "the node does not serve yet: it is starting, or waits for the other nodes";

/// It stops accepting when this is dropped.
pub struct Waiting {
    _alive: watch::Sender<()>,
}

impl Waiting {
    pub fn start(options: &Options) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (entered, (_alive, mut ended)) = (runtime.enter(), watch::channel(()));
        let router = probes::liveness();
        let site = Site::of(router.fallback(async || Failure::unavailable(REASON)));
        let api = Site { prefix: options.presentation.path_prefix.as_str().into(), ..site.clone() };
        let metrics = options.starting_node.as_ref().map(|it| it.router()).unwrap_or_default();
        let site = Site::of(site.router.merge(metrics));
        for (listeners, tls, site) in [
            (&options.http, None, &api),
            (&options.https, options.tls.clone(), &api),
            (&options.metrics, None, &site),
            (&options.metrics_tls, options.tls.clone(), &site),
        ] {
            for listener in listeners.iter().map(TcpListener::try_clone) {
                let (listener, mut ended) = (listener?, ended.clone());
                listener.set_nonblocking(true)?;
                let accepting = accept(listener.try_into()?, tls.clone(), site.clone());
                runtime.spawn(or(async move { _ = ended.changed().await }, accepting));
            }
        }
        let finish = async move {
            _ = ended.changed().await;
            sleep(TIME_LIMIT).await;
        };
        drop(entered);
        std::thread::Builder::new()
            .name("waiting".into())
            .spawn(move || runtime.block_on(finish))?;
        Ok(Self { _alive })
    }
}

async fn accept(listener: tokio::net::TcpListener, tls: Option<Arc<Acceptor>>, site: Site) {
    let places = Arc::new(Semaphore::new(HTTP_CONNECTIONS_MIN));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(TIME_LIMIT).await;
            continue;
        };
        let (tls, site) = (tls.clone(), site.clone());
        tokio::spawn(timeout(TIME_LIMIT, async move {
            let _place = place;
            match tls {
                None => serve(stream, site).await,
                Some(tls) => {
                    serve(TlsAcceptor::from(tls.http()).accept(stream).await.ok()?, site).await
                }
            }
        }));
    }
}

/// A request that fails is its client's to report.
async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, site: Site) -> Option<()> {
    let service = service_fn(|request| {
        let answer = site.clone().answer(request);
        async { Ok::<_, std::convert::Infallible>(answer.await) }
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).max_buf_size(HTTP_HEAD_MAX_BYTES);
    builder.serve_connection(TokioIo::new(stream), service).await.ok()
}
