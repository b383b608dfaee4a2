//! Reading a request's headers, and the checks that keep other sites' pages out.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use super::failure::Failure;

/// A value that is not ASCII is taken as empty.
pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses a cross-origin request, as the browser may have added a login that it remembers.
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

/// Whether `Host` is localhost or an IP address. This stops DNS rebinding: a site can point its
/// own name at 127.0.0.1, but its requests then carry that name.
pub(super) fn names_this_machine(headers: &HeaderMap) -> bool {
    let host = header(headers, "host").and_then(|host| host.parse::<Authority>().ok());
    host.is_some_and(|host| {
        let name = host.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}
