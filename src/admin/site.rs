//! What one listener serves, and under which paths.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::Uri;
use axum::response::{IntoResponse, Redirect, Response};
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use super::cors::Cors;
use super::failure::Failure;

#[derive(Clone, Default)]
pub(super) struct Site {
    pub router: Router,
    /// Empty, or such as `/rabbitmq`. The routes lie below it, and nothing lies elsewhere.
    pub prefix: Arc<str>,
    /// A path, and the one that answers in its place.
    pub alias: Option<(&'static str, &'static str)>,
    pub cors: Cors,
}

impl Site {
    pub(super) fn of(router: Router) -> Self {
        Self { router, ..Self::default() }
    }

    pub(super) async fn answer(self, mut request: Request<Incoming>) -> Response {
        match request.uri().path().strip_prefix(&*self.prefix) {
            // The console's files name each other relative to the slash.
            Some("") => return Redirect::temporary(&format!("{}/", self.prefix)).into_response(),
            Some(path) if path.starts_with('/') => {
                *request.uri_mut() = self.routed(path, request.uri())
            }
            _ => return Failure::not_found().into_response(),
        }
        let routes = TowerToHyperService::new(self.router.into_service::<Incoming>());
        let route = move |request| {
            let routed = routes.call(request);
            async { routed.await.into_response() }
        };
        self.cors.around(request, route).await
    }

    fn routed(&self, path: &str, asked: &Uri) -> Uri {
        let path = self.alias.filter(|(alias, _)| *alias == path).map_or(path, |(_, real)| real);
        let target = asked.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
        target.parse().unwrap_or_else(|_| asked.clone())
    }
}
