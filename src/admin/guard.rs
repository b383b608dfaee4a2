//! Who is calling, and whether they may.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Remote;
use super::broker::Broker;
use super::failure::Failure;
use crate::base::ids::Name;
use crate::topology::{LoginOrigin, UserDef};

/// The tag that an endpoint asks for. Each is implied by `administrator`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// Implied by each of the others.
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

impl Need {
    pub(super) fn is_met_by(self, user: &UserDef) -> bool {
        let tags: &[&str] = match self {
            Self::Management => &["management", "policymaker", "monitoring"],
            Self::Policymaker => &["policymaker"],
            Self::Monitoring => &["monitoring"],
            Self::Administrator => &[],
        };
        tags.iter().chain([&UserDef::ADMINISTRATOR]).any(|tag| user.has_tag(tag))
    }

    /// Whether it lets the user into a vhost in which it has no permissions. A monitor may look
    /// at all that any user may, and an administrator may do anything but touch messages and
    /// topology, which go by permissions alone.
    pub(super) fn reaches_every_vhost(self, user: &UserDef, only_reads: bool) -> bool {
        let is_watching = only_reads && self == Self::Management;
        if is_watching { Self::Monitoring } else { Self::Administrator }.is_met_by(user)
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses what a browser sends for a page of another origin, as it may add a remembered login.
pub(super) fn check_origin(headers: &HeaderMap) -> Result<(), Failure> {
    let is_own = match (header(headers, "sec-fetch-site"), header(headers, "origin")) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, host)| Some(host) == header(headers, "host"))
        }
        (None, None) => true,
    };
    let refusal =
        || Failure::new(StatusCode::FORBIDDEN, "a page of another origin may not use this API");
    is_own.then_some(()).ok_or_else(refusal)
}

/// A page can point its own name at 127.0.0.1, and its requests then carry that name.
pub(super) fn names_this_machine(headers: &HeaderMap) -> bool {
    let host = header(headers, "host").and_then(|host| host.parse::<Authority>().ok());
    host.is_some_and(|host| {
        let name = host.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}

/// A local proxy can speak for anybody, so the socket's address alone does not make a request local.
fn is_local(remote: Remote, headers: &HeaderMap) -> bool {
    remote.0.ip().to_canonical().is_loopback()
        && names_this_machine(headers)
        && !["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|it| headers.contains_key(*it))
}

/// By a session's token, or else by password.
pub(super) async fn log_in(
    broker: &Broker,
    remote: Remote,
    headers: &HeaderMap,
) -> Result<Arc<UserDef>, Failure> {
    let origin =
        LoginOrigin { is_loopback: is_local(remote, headers), settings: &broker.handle.settings };
    if let Some(outcome) = broker.sessions.log_in(&broker.view().topology, headers, origin) {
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
        tracing::warn!("refused the user {name:?} over HTTP from {}: {cause}", remote.0);
    };
    let check = || broker.view().topology.log_in(name, password, origin).cloned();
    let mut outcome = check();
    let verdict = broker.guesses().check(remote.0.ip(), name, outcome.is_err().then_some(password));
    let verdict = verdict.map_err(|cause| {
        warn(&cause);
        Failure::new(StatusCode::TOO_MANY_REQUESTS, cause)
    })?;
    // Before the wait, which ends unfinished if the client hangs up.
    if let Err(cause) = &outcome {
        warn(cause);
    }
    if let Some(delay) = &verdict.delay {
        tokio::time::sleep(Duration::from_millis(delay.ms)).await;
        // The user may have been changed meanwhile.
        outcome = outcome.and_then(|_| check());
    }
    outcome.map_err(|cause| Failure::unauthorised(format_args!("Login failed: {cause}")))
}
