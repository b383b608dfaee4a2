//! The two checks that need no login, for supervisors and load balancers. They tell nothing but
//! the node's own state.

use std::sync::Arc;

use axum::Router;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::get;

use super::api::health::{unreadiness, verdict};
use super::broker::Broker;
use super::sending;
use super::server::slot_of;

pub(super) fn liveness() -> Router {
    Router::new().route("/health/live", get(async || verdict(None)))
}

pub(super) fn router(broker: &Arc<Broker>) -> Router {
    let broker = broker.clone();
    let ready = async move |head: Parts| {
        let usage = slot_of(&head.extensions).begin_request();
        sending::attach(unreadiness(&broker).await.and_then(verdict).into_response(), usage)
    };
    liveness().route("/health/ready", get(ready))
}
