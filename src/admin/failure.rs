//! Why a request is refused, in the form that RabbitMQ's tools read.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::response::reply;
use crate::base::error::{Error, ErrorKind};

/// What a handler returns.
pub(super) type Outcome = Result<Response, Failure>;

#[derive(Debug)]
pub(super) struct Failure {
    pub status: StatusCode,
    pub reason: String,
}

impl Failure {
    pub(super) fn new(status: StatusCode, reason: impl Display) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub(super) fn bad(reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub(super) fn unauthorised(reason: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, reason)
    }

    pub(super) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Not Found")
    }

    pub(super) fn unavailable(reason: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    /// For what an AMQP client would have been refused.
    pub(super) fn of_client_error(Error { kind, reason }: Error) -> Self {
        match kind {
            ErrorKind::AccessRefused => Self::unauthorised(reason),
            ErrorKind::NotFound => Self::new(StatusCode::NOT_FOUND, reason),
            ErrorKind::ResourceExhausted | ErrorKind::ConnectionForced => Self::unavailable(reason),
            _ => Self::bad(reason),
        }
    }
}

/// Whatever the catalog refuses an operator is a bad request, unless the disk is at fault.
impl From<Error> for Failure {
    fn from(refusal: Error) -> Self {
        match refusal.kind {
            ErrorKind::ResourceExhausted => Self::unavailable(refusal.reason),
            _ => Self::bad(refusal.reason),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let error = match self.status {
            StatusCode::UNAUTHORIZED => "not_authorised".into(),
            StatusCode::NOT_FOUND => "Object Not Found".into(),
            other => other.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_"),
        };
        let mut response = reply(&json!({"error": error, "reason": self.reason}));
        *response.status_mut() = self.status;
        if self.status == StatusCode::UNAUTHORIZED {
            // Nagios's checks keep their password under this realm.
            let challenge = HeaderValue::from_static("Basic realm=\"RabbitMQ Management\"");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}
