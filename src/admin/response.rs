//! The responses to requests that succeed.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

/// A JSON body. It may hold password hashes and clients' text, so a browser may neither cache nor
/// interpret it.
pub(super) fn reply(value: &impl Serialize) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/json"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
    ];
    (headers, serde_json::to_vec(value).expect("keys are strings")).into_response()
}

pub(super) fn no_content() -> Response {
    StatusCode::NO_CONTENT.into_response()
}

/// For a `PUT`: 201 if it has created something, and else 204.
pub(super) fn done(has_created: bool) -> Response {
    if has_created { StatusCode::CREATED.into_response() } else { no_content() }
}
