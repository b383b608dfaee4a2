//! Tokens that stand in for a password, so that a browser need not keep one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use super::failure::Failure;
use super::headers::header;
use crate::base::limits::{SESSION_MS, SESSIONS_PER_USER_MAX};
use crate::runtime::host;
use crate::topology::{LoginOrigin, Topology, UserDef};

/// A token's hash, so that the time of a look-up tells nothing about any token.
type Key = [u8; 32];

struct Login {
    /// The user as it was at the login.
    user: Arc<UserDef>,
    expires: Instant,
}

#[derive(Default)]
pub(super) struct LoginTokens(Mutex<HashMap<Key, Login>>);

/// The key of the request's bearer token, if it has one.
fn presented(headers: &HeaderMap) -> Option<Key> {
    let (scheme, token) = header(headers, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(token.trim()).into())
}

impl LoginTokens {
    fn all(&self) -> MutexGuard<'_, HashMap<Key, Login>> {
        self.0.lock().expect("a panic aborts")
    }

    /// A user with too many tokens loses its own oldest, and never another user's.
    fn insert(&self, key: Key, user: Arc<UserDef>, now: Instant) {
        let mut all = self.all();
        all.retain(|_, it| now < it.expires);
        let own = || all.iter().filter(|(_, it)| it.user.name == user.name);
        let oldest = own().min_by_key(|(_, it)| it.expires).map(|(key, _)| *key);
        if let Some(oldest) = oldest.filter(|_| own().count() >= SESSIONS_PER_USER_MAX) {
            all.remove(&oldest);
        }
        all.insert(key, Login { user, expires: now + Duration::from_millis(SESSION_MS) });
    }

    /// Makes a token for a user who has logged in by password.
    pub(super) fn issue(&self, user: Arc<UserDef>, headers: &HeaderMap) -> Result<String, Failure> {
        if presented(headers).is_some() {
            return Err(Failure::bad("a session is opened with a password, not with a token"));
        }
        let secret: [u8; 32] = host::random().map_err(Failure::unavailable)?;
        let token = BASE64_URL_SAFE_NO_PAD.encode(secret);
        self.insert(Sha256::digest(&token).into(), user, Instant::now());
        Ok(token)
    }

    /// Ends the token that the request carries.
    pub(super) fn revoke(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let login = presented(headers).and_then(|key| self.all().remove(&key));
        login.map(drop).ok_or_else(Failure::not_found)
    }

    fn find(&self, key: &Key, now: Instant) -> Option<Arc<UserDef>> {
        self.all().get(key).filter(|it| now < it.expires).map(|it| it.user.clone())
    }

    /// `None` if the request has no token. A token gives the user's current rights, and stops
    /// working when the user's password changes.
    pub(super) fn log_in(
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

#[cfg(test)]
mod tests {
    use super::*;

    fn user(name: &str) -> Arc<UserDef> {
        UserDef { name: name.as_bytes().into(), ..UserDef::default() }.into()
    }

    #[test]
    fn token_expires_on_time() {
        let (tokens, start) = (LoginTokens::default(), Instant::now());
        tokens.insert([1; 32], user("ann"), start);
        let after = |ms| tokens.find(&[1; 32], start + Duration::from_millis(ms));
        assert!(after(SESSION_MS - 1).is_some());
        assert!(after(SESSION_MS).is_none());
    }

    #[test]
    fn one_login_too_many_ends_only_the_oldest_of_that_user() {
        let (tokens, start) = (LoginTokens::default(), Instant::now());
        tokens.insert([255; 32], user("bob"), start);
        for login in 0..=SESSIONS_PER_USER_MAX as u8 {
            tokens.insert([login; 32], user("ann"), start + Duration::from_secs(login.into()));
        }
        let open = [0, 1, 255].map(|key| tokens.find(&[key; 32], start).is_some());
        assert_eq!(open, [false, true, true]);
    }
}
