//! One page of metrics, served for a command that is not the broker.

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{Request, StatusCode, header};
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

const CONNECTION_TIME: Duration = Duration::from_secs(5);

pub struct MetricsPage(Arc<Mutex<String>>);

impl MetricsPage {
    /// Starts a thread, which runs until the process ends.
    pub fn serve(listener: TcpListener, path: String) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (listener, page) = (runtime.block_on(async { listener.try_into() })?, Arc::default());
        let serving = accept(listener, path, Arc::clone(&page));
        std::thread::Builder::new()
            .name("metrics".into())
            .spawn(move || runtime.block_on(serving))?;
        Ok(Self(page))
    }

    pub fn set(&self, text: String) {
        *self.0.lock().expect("nothing panics with it") = text;
    }
}

/// One scrape at a time, so that it takes little from the command's own work.
async fn accept(listener: tokio::net::TcpListener, path: String, page: Arc<Mutex<String>>) {
    let answer = service_fn(|request: Request<_>| {
        let text = page.lock().expect("nothing panics with it").clone();
        let found = (request.uri().path() == path)
            .then_some(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text));
        async { Ok::<_, Infallible>(found.ok_or(StatusCode::NOT_FOUND).into_response()) }
    });
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(CONNECTION_TIME).await;
            continue;
        };
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), &answer);
        // A scrape that fails is the scraper's to report.
        _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
    }
}
