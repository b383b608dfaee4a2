//! Letting the pages of chosen origins use the API.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};

const ANY: &str = "*";
const METHODS: &str = "GET, HEAD, PUT, POST, DELETE";

#[derive(Clone, Default)]
pub struct Cors {
    /// Each is such as `https://ops.example.com`, or `*`.
    pub origins: Arc<[String]>,
    /// How long a browser may keep the answer to a preflight request.
    pub max_age_seconds: u32,
}

/// Marks a request that may come from another origin's page.
#[derive(Clone, Copy)]
pub(super) struct AllowedOrigin;

impl Cors {
    /// The headers that let the request's page read the answer, if it may.
    fn grant<B>(&self, request: &Request<B>) -> Option<HeaderMap> {
        let origin =
            request.headers().get(header::ORIGIN).filter(|it| *it != "null" && *it != ANY)?;
        if self.origins.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(origin.as_bytes())) {
            return Some(HeaderMap::from_iter([
                (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone()),
                (header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true")),
            ]));
        }
        // A browser adds the login that it remembers to a POST, without asking first, unless the
        // body is of a type such as JSON.
        let is_json = |kind: &HeaderValue| kind.as_bytes().starts_with(b"application/json");
        let was_asked_for = request.method() != Method::POST
            || request.headers().get(header::CONTENT_TYPE).is_some_and(is_json);
        (was_asked_for && self.origins.iter().any(|it| it == ANY)).then(|| {
            HeaderMap::from_iter([(
                header::ACCESS_CONTROL_ALLOW_ORIGIN,
                HeaderValue::from_static(ANY),
            )])
        })
    }

    fn preflight(&self, asked: &HeaderMap) -> Response {
        let mut headers = HeaderMap::from_iter([
            (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(METHODS)),
            (header::ACCESS_CONTROL_MAX_AGE, self.max_age_seconds.into()),
        ]);
        let wanted = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
        headers.extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
        (StatusCode::OK, headers).into_response()
    }

    pub(super) async fn around<B, F: Future<Output = Response>>(
        &self,
        mut request: Request<B>,
        route: impl FnOnce(Request<B>) -> F,
    ) -> Response {
        let grant = self.grant(&request);
        let mut response = if grant.is_some() && request.method() == Method::OPTIONS {
            self.preflight(request.headers())
        } else {
            if grant.is_some() {
                request.extensions_mut().insert(AllowedOrigin);
            }
            route(request).await
        };
        response.headers_mut().extend(grant.unwrap_or_default());
        if !self.origins.is_empty() {
            response.headers_mut().append(header::VARY, HeaderValue::from_static("origin"));
        }
        response
    }
}
