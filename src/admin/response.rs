//! The responses to requests that succeed.

use std::sync::Arc;

use axum::Extension;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, IntoResponseParts, Response};
use serde::Serialize;

use super::answer::{AnswerWriter, Written};
use super::failure::Outcome;

/// JSON may hold password hashes and clients' text, so a browser may neither cache nor interpret it.
pub(super) const JSON_HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_TYPE, "application/json"),
    (header::CACHE_CONTROL, "no-store"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
];

/// A JSON body that is known to be short.
pub(super) fn reply(value: &impl Serialize) -> Response {
    (JSON_HEADERS, serde_json::to_vec(value).expect("keys are strings")).into_response()
}

/// A body of any length. A long one is an extension until [`super::sending::attach`].
pub(super) fn written(headers: impl IntoResponseParts, writer: AnswerWriter) -> Outcome {
    Ok(match writer.finish()? {
        Written::Short(text) => (headers, text).into_response(),
        Written::Long(answer) => (headers, Extension(Arc::new(answer))).into_response(),
    })
}

pub(super) fn no_content() -> Response {
    StatusCode::NO_CONTENT.into_response()
}

/// For a `PUT`: 201 if it has created something, and else 204.
pub(super) fn done(has_created: bool) -> Response {
    if has_created { StatusCode::CREATED.into_response() } else { no_content() }
}
