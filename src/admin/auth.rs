//! Logging an HTTP request in, and the user tags that endpoints require.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Method, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::broker::Broker;
use super::failure::Failure;
use super::headers::{header, names_this_machine};
use super::server::Caller;
use super::slots::SlotUse;
use crate::base::ids::Name;
use crate::topology::{LoginOrigin, TooManyFailedLogins, UserDef};

/// The tag that an endpoint asks for. Each is implied by `administrator`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    /// Implied by each of the others.
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

impl Tag {
    pub(super) fn is_held_by(self, user: &UserDef) -> bool {
        let tags: &[&str] = match self {
            Self::Management => &["management", "policymaker", "monitoring"],
            Self::Policymaker => &["policymaker"],
            Self::Monitoring => &["monitoring"],
            Self::Administrator => &[],
        };
        tags.iter().chain([&UserDef::ADMINISTRATOR]).any(|tag| user.has_tag(tag))
    }

    /// The tag with which a user reaches even those vhosts in which it has no permissions. A
    /// monitoring user may read, in every vhost, all that any user may read in its own. An
    /// administrator may do anything but touch messages and topology, which need permissions.
    pub(super) fn for_all_vhosts(self, method: &Method) -> Self {
        if method.is_safe() && self == Self::Management {
            Self::Monitoring
        } else {
            Self::Administrator
        }
    }
}

/// A local proxy can speak for anybody, so a loopback address alone does not make a request local.
fn is_local(remote: SocketAddr, headers: &HeaderMap) -> bool {
    remote.ip().to_canonical().is_loopback()
        && names_this_machine(headers)
        && !["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|it| headers.contains_key(*it))
}

/// Logs in by a bearer token, or else by a password. Wrong passwords are throttled.
pub(super) async fn log_in(
    broker: &Broker,
    caller: Caller,
    headers: &HeaderMap,
    usage: &SlotUse,
) -> Result<Arc<UserDef>, Failure> {
    let Caller::Remote(remote) = caller else { return Ok(UserDef::owner().into()) };
    let origin =
        LoginOrigin { is_loopback: is_local(remote, headers), settings: &broker.handle.settings };
    if let Some(outcome) = broker.login_tokens.log_in(&broker.db().topology, headers, origin) {
        return outcome;
    }
    let credentials = header(headers, "authorization")
        .and_then(|value| {
            value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
        })
        .and_then(|(_, encoded)| BASE64_STANDARD.decode(encoded.trim()).ok())
        .ok_or_else(|| Failure::unauthorised("Login required"))?;
    let mut parts = credentials.splitn(2, |&byte| byte == b':');
    let (name, password) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let warn = |cause: &dyn Display| {
        let name = Name::from(&name[..name.len().min(255)]);
        tracing::warn!("refused the user {name:?} over HTTP from {remote}: {cause}");
    };
    let check = || broker.db().topology.log_in(name, password, origin).cloned();
    let mut outcome = check();
    broker.login_counts.note_http(outcome.is_ok());
    let verdict =
        broker.login_throttle().check(remote.ip(), name, outcome.is_err().then_some(password));
    // The refusal is logged before the delay, as the task is dropped if the client hangs up.
    if let Err(cause) = &outcome {
        warn(cause);
    }
    if let Some(delay) = verdict.delay {
        let has_waited = usage.await_login(Duration::from_millis(delay.ms)).await;
        let ended = if has_waited { delay.end() } else { Err(TooManyFailedLogins) };
        ended.map_err(|cause| Failure::new(StatusCode::TOO_MANY_REQUESTS, cause))?;
        // The user may have been changed meanwhile.
        outcome = outcome.and_then(|_| check());
    }
    outcome.map_err(|cause| Failure::unauthorised(format_args!("Login failed: {cause}")))
}
