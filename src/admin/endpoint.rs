//! What every request to the API goes through before its handler: login, checks and limits.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use tokio::time::timeout;

use super::auth::{self, Tag};
use super::broker::Broker;
use super::call::Call;
use super::failure::{Failure, Outcome};
use super::headers;
use super::server::RemoteAddr;
use crate::base::limits::{HTTP_BODY_MAX_BYTES, HTTP_GET_MAX_BYTES, HTTP_REQUEST_MS};

pub(super) struct Endpoint {
    pub method: &'static str,
    /// Below `/api/`. A `{vhost}` in it must be one that the user may access.
    pub path: &'static str,
    pub tag: Tag,
    pub handler: fn(Call) -> Pin<Box<dyn Future<Output = Outcome> + Send>>,
}

impl Endpoint {
    /// No byte of the body is read before the caller has passed every check.
    pub(super) async fn serve(&self, broker: Arc<Broker>, request: Request) -> Outcome {
        let (head, body) = request.into_parts();
        headers::check_origin(&head.headers)?;
        broker.subscribe().await?;
        let remote = *head.extensions.get::<RemoteAddr>().expect("the server adds it");
        let user = auth::log_in(&broker, remote, &head.headers).await?;
        let edits_definitions = !head.method.is_safe() && self.tag != Tag::Management;
        let mut call = Call::authorise(broker.clone(), user, self.path, self.tag, head).await?;

        let (limit_bytes, time_limit) =
            (self.body_max_bytes(&broker), Duration::from_millis(HTTP_REQUEST_MS));
        let too_large = || {
            let reason = format!("the body is cut short, or has more than {limit_bytes} bytes");
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, reason)
        };
        if body.size_hint().lower() > limit_bytes as u64 {
            return Err(too_large());
        }
        let body_bytes = body.size_hint().exact().map_or(limit_bytes, |bytes| bytes as usize);
        let reservation = match self.working_bytes(body_bytes) {
            Some(bytes) => Some(
                timeout(time_limit, broker.memory_budget.reserve(bytes)).await.map_err(|_| {
                    Failure::unavailable("other large requests take all the memory that they may")
                })?,
            ),
            None => None,
        };
        call.body = timeout(time_limit, axum::body::to_bytes(body, limit_bytes))
            .await
            .map_err(|_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took too long"))?
            .map_err(|_| too_large())?;
        let answer = async {
            let _lock = if edits_definitions { Some(broker.edit_lock.lock().await) } else { None };
            (self.handler)(call).await
        };
        let late = "the broker did not answer in time; the request may still take effect";
        let response =
            timeout(time_limit, answer).await.map_err(|_| Failure::unavailable(late))??;
        match reservation {
            Some(reservation) => reservation.keep_for(response).await,
            None => Ok(response),
        }
    }

    /// The memory that a large request takes while it is served, with all its copies. `None` for a
    /// small request.
    fn working_bytes(&self, body_bytes: usize) -> Option<usize> {
        let shows_messages = self.path.ends_with("/get") || self.path.ends_with("/browse");
        match shows_messages {
            true => Some(2 * HTTP_GET_MAX_BYTES),
            false => (body_bytes > HTTP_BODY_MAX_BYTES).then_some(4 * body_bytes),
        }
    }

    fn body_max_bytes(&self, broker: &Broker) -> usize {
        match self.path {
            path if path.starts_with("definitions") => broker.handle.settings.import_max_bytes(),
            // Base64 takes a third more.
            path if path.ends_with("/publish") => {
                broker.handle.settings.message_max_bytes / 3 * 4 + HTTP_BODY_MAX_BYTES
            }
            _ => HTTP_BODY_MAX_BYTES,
        }
    }
}
