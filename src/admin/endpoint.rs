//! What every request to the API goes through before its handler: login, checks and limits.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_lite::StreamExt;
use tokio::time::timeout;

use super::auth::{self, Tag};
use super::broker::Broker;
use super::call::Call;
use super::cors::AllowedOrigin;
use super::failure::{Failure, Outcome};
use super::server::{Caller, slot_of};
use super::shared_answers::Question;
use super::slots::{Activity, SlotUse};
use super::{headers, sending};
use crate::base::limits::{HTTP_BODY_MAX_BYTES, HTTP_REQUEST_MS, HTTP_SMALL_BODY_BYTES};

const TIME_LIMIT: Duration = Duration::from_millis(HTTP_REQUEST_MS);

pub(super) struct Endpoint {
    pub method: &'static str,
    /// Below `/api/`. A `{vhost}` in it must be one that the user may access.
    pub path: &'static str,
    pub tag: Tag,
    pub handler: fn(Call) -> Pin<Box<dyn Future<Output = Outcome> + Send>>,
}

fn too_large(limit_bytes: usize) -> Failure {
    let reason = format!("the body is cut short, or has more than {limit_bytes} bytes");
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, reason)
}

async fn receive(body: Body, limit_bytes: usize, usage: &SlotUse) -> Result<Bytes, Failure> {
    let mut bytes = Vec::with_capacity(body.size_hint().lower() as usize);
    let mut parts = body.into_data_stream();
    usage.set(Activity::Transferring);
    while let Some(part) = parts.next().await {
        let part = part.ok().filter(|it| bytes.len() + it.len() <= limit_bytes);
        bytes.extend_from_slice(&part.ok_or_else(|| too_large(limit_bytes))?);
        usage.note_progress();
    }
    usage.set(Activity::Working);
    Ok(bytes.into())
}

/// A client that is still sending would see a broken connection in place of its refusal.
async fn discard(body: Body, usage: &SlotUse) {
    usage.set(Activity::Idle);
    let mut parts = body.into_data_stream();
    while let Some(Ok(_)) = parts.next().await {}
}

impl Endpoint {
    pub(super) async fn serve(&self, broker: Arc<Broker>, request: Request) -> Response {
        let usage = slot_of(request.extensions()).begin_request();
        sending::attach(self.answer(broker, request, &usage).await.into_response(), usage)
    }

    /// No byte of the body is read before the caller has passed every check.
    async fn answer(&self, broker: Arc<Broker>, request: Request, usage: &SlotUse) -> Outcome {
        let ((head, body), came) = (request.into_parts(), Instant::now());
        if head.extensions.get::<AllowedOrigin>().is_none() {
            headers::check_origin(&head.headers)?;
        }
        broker.subscribe().await?;
        let caller = *head.extensions.get::<Caller>().expect("the server adds it");
        let user = auth::log_in(&broker, caller, &head.headers, usage).await?;
        let (only_reads, question) = (
            head.method.is_safe(),
            Question { user: Some(user.name.clone()), uri: head.uri.clone() },
        );
        let mut call = Call::authorise(broker.clone(), user, self.path, self.tag, head).await?;

        let limit_bytes = self.body_max_bytes(&broker);
        if body.size_hint().lower() > limit_bytes as u64 {
            return Err(too_large(limit_bytes));
        }
        let body_bytes = body.size_hint().exact().map_or(limit_bytes, |bytes| bytes as usize);
        let working_bytes = self.working_bytes(body_bytes);
        let answer_bytes =
            if self.may_answer_long(&call) { broker.memory_budget.answer_bytes() } else { 0 };
        call.memory = match broker.reserve(working_bytes + answer_bytes, usage).await {
            Ok(reservation) => reservation,
            Err(refusal) => {
                _ = timeout(TIME_LIMIT, discard(body, usage)).await;
                return Err(refusal);
            }
        };
        call.memory.count(working_bytes);
        call.body = timeout(TIME_LIMIT, receive(body, limit_bytes, usage))
            .await
            .map_err(|_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took too long"))??;
        let answer = async {
            if only_reads {
                return broker
                    .shared_answers
                    .get_or_make(question, came, (self.handler)(call))
                    .await;
            }
            let edits_definitions = self.tag != Tag::Management;
            let _lock = if edits_definitions { Some(broker.edit_lock.lock().await) } else { None };
            (self.handler)(call).await
        };
        let late = "the broker did not answer in time; the request may still take effect";
        timeout(TIME_LIMIT, answer).await.map_err(|_| Failure::unavailable(late))?
    }

    fn is_for_definitions(&self) -> bool {
        self.path.starts_with("definitions") || self.path == "all-configuration"
    }

    /// The memory that a body takes while its request is served, with all its copies. What is
    /// parsed from it is counted as that is done.
    fn working_bytes(&self, body_bytes: usize) -> usize {
        match self.path {
            _ if body_bytes <= HTTP_SMALL_BODY_BYTES => 0,
            _ if self.is_for_definitions() => body_bytes,
            _ => 3 * body_bytes,
        }
    }

    /// Whether the request may need memory that grows with the broker's contents. Health checks do
    /// not, and so never wait for it.
    fn may_answer_long(&self, call: &Call) -> bool {
        match (self.method, self.path) {
            ("GET", "overview") => !Tag::Monitoring.is_held_by(&call.user),
            // A tap's reader waits for messages, and must not keep the room of a list meanwhile.
            ("GET", path) if path.ends_with("/tap/{id}") => false,
            ("GET", path) => {
                !["health", "aliveness", "whoami", "nodes"].iter().any(|it| path.starts_with(it))
                    && path != "cluster"
            }
            (_, path) => {
                path.starts_with("connections")
                    || path.ends_with("/get")
                    || path.ends_with("/explain")
            }
        }
    }

    fn body_max_bytes(&self, broker: &Broker) -> usize {
        match self.path {
            _ if self.is_for_definitions() => broker.handle.settings.import_max_bytes(),
            // Base64 takes a third more.
            path if path.ends_with("/publish") => {
                broker.handle.settings.message_max_bytes / 3 * 4 + HTTP_BODY_MAX_BYTES
            }
            _ => HTTP_BODY_MAX_BYTES,
        }
    }
}
