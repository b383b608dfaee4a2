//! Tokens that stand in for a password, so that a browser need not keep one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::admin::call::{Call, Outcome, done};
use crate::admin::failure::Failure;
use crate::admin::guard;
use crate::admin::json::reply;
use crate::base::limits::{SESSION_MS, SESSIONS_PER_USER_MAX};
use crate::runtime::host;
use crate::topology::{LoginOrigin, Topology, UserDef};

/// A token's hash, so that the time of a look-up tells nothing about any token.
type Key = [u8; 32];

struct Session {
    /// As it was at the login.
    user: Arc<UserDef>,
    ends: Instant,
}

#[derive(Default)]
pub(in crate::admin) struct Sessions(Mutex<HashMap<Key, Session>>);

fn presented(headers: &HeaderMap) -> Option<Key> {
    let (scheme, token) = guard::header(headers, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(token.trim()).into())
}

impl Sessions {
    fn all(&self) -> MutexGuard<'_, HashMap<Key, Session>> {
        self.0.lock().expect("a panic aborts")
    }

    /// A user with too many loses its own oldest, and never another's.
    fn open(&self, key: Key, user: Arc<UserDef>, now: Instant) {
        let mut all = self.all();
        all.retain(|_, it| now < it.ends);
        let own = || all.iter().filter(|(_, it)| it.user.name == user.name);
        let oldest = own().min_by_key(|(_, it)| it.ends).map(|(key, _)| *key);
        if let Some(oldest) = oldest.filter(|_| own().count() >= SESSIONS_PER_USER_MAX) {
            all.remove(&oldest);
        }
        all.insert(key, Session { user, ends: now + Duration::from_millis(SESSION_MS) });
    }

    fn find(&self, key: &Key, now: Instant) -> Option<Arc<UserDef>> {
        self.all().get(key).filter(|it| now < it.ends).map(|it| it.user.clone())
    }

    /// `None` if the request has no token. One gives the user's rights of today, and ends with the
    /// password for which it was given.
    pub(in crate::admin) fn log_in(
        &self,
        topology: &Topology,
        headers: &HeaderMap,
        origin: LoginOrigin,
    ) -> Option<Result<Arc<UserDef>, Failure>> {
        let user = self.find(&presented(headers)?, Instant::now()).and_then(|then| {
            let user = topology.log_in_certified(&then.name, origin);
            user.ok().filter(|it| it.password.salted_hash() == then.password.salted_hash())
        });
        Some(user.cloned().ok_or_else(|| Failure::unauthorised("Session ended")))
    }
}

pub(in crate::admin) async fn post(call: Call) -> Outcome {
    if presented(&call.headers).is_some() {
        return Err(Failure::bad("a session is opened with a password, not with a token"));
    }
    let secret: [u8; 32] = host::random().map_err(Failure::unavailable)?;
    let token = BASE64_URL_SAFE_NO_PAD.encode(secret);
    call.broker.sessions.open(Sha256::digest(&token).into(), call.user.clone(), Instant::now());
    Ok(reply(&json!({"token": token, "expires_in_ms": SESSION_MS})))
}

pub(in crate::admin) async fn delete(call: Call) -> Outcome {
    let session = presented(&call.headers).and_then(|key| call.broker.sessions.all().remove(&key));
    session.map(|_| done(false)).ok_or_else(Failure::not_found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(name: &str) -> Arc<UserDef> {
        UserDef { name: name.as_bytes().into(), ..UserDef::default() }.into()
    }

    #[test]
    fn a_session_ends_on_time() {
        let (sessions, start) = (Sessions::default(), Instant::now());
        sessions.open([1; 32], user("ann"), start);
        let after = |ms| sessions.find(&[1; 32], start + Duration::from_millis(ms));
        assert!(after(SESSION_MS - 1).is_some());
        assert!(after(SESSION_MS).is_none());
    }

    #[test]
    fn one_login_too_many_ends_only_the_oldest_of_that_user() {
        let (sessions, start) = (Sessions::default(), Instant::now());
        sessions.open([255; 32], user("bob"), start);
        for login in 0..=SESSIONS_PER_USER_MAX as u8 {
            sessions.open([login; 32], user("ann"), start + Duration::from_secs(login.into()));
        }
        let open = [0, 1, 255].map(|key| sessions.find(&[key; 32], start).is_some());
        assert_eq!(open, [false, true, true]);
    }
}
