//! Tokens that stand in for a password, so that a browser need not keep one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use super::failure::Failure;
use super::headers::header;
use crate::base::limits::SESSIONS_PER_USER_MAX;
use crate::runtime::host;
use crate::topology::{LoginOrigin, Topology, UserDef};

/// A token's hash, so that the time of a look-up tells nothing about any token.
type Key = [u8; 32];

struct Login {
    /// The user as it was at the login.
    user: Arc<UserDef>,
    expires: Instant,
}

pub(super) struct LoginTokens {
    logins: Mutex<HashMap<Key, Login>>,
    /// Each token of this process begins with it, which tells them from those of an earlier one.
    prefix: String,
}

impl Default for LoginTokens {
    fn default() -> Self {
        Self { logins: Mutex::default(), prefix: format!("{:08x}", fastrand::u32(..)) }
    }
}

fn key_of(token: &str) -> Key {
    Sha256::digest(token).into()
}

/// The request's bearer token, if it has one.
fn presented(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header(headers, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl LoginTokens {
    fn all(&self) -> MutexGuard<'_, HashMap<Key, Login>> {
        self.logins.lock().expect("a panic aborts")
    }

    /// A user with too many tokens loses its own oldest, and never another user's.
    fn insert(&self, key: Key, user: Arc<UserDef>, now: Instant, life_ms: u64) {
        let mut all = self.all();
        all.retain(|_, it| now < it.expires);
        let own = || all.iter().filter(|(_, it)| it.user.name == user.name);
        let oldest = own().min_by_key(|(_, it)| it.expires).map(|(key, _)| *key);
        if let Some(oldest) = oldest.filter(|_| own().count() >= SESSIONS_PER_USER_MAX) {
            all.remove(&oldest);
        }
        all.insert(key, Login { user, expires: now + Duration::from_millis(life_ms) });
    }

    /// Makes a token for a user who has logged in by password.
    pub(super) fn issue(
        &self,
        user: Arc<UserDef>,
        life_ms: u64,
        headers: &HeaderMap,
    ) -> Result<String, Failure> {
        if presented(headers).is_some() {
            return Err(Failure::bad("a session is opened with a password, not with a token"));
        }
        let secret: [u8; 32] = host::random().map_err(Failure::unavailable)?;
        let token = format!("{}{}", self.prefix, BASE64_URL_SAFE_NO_PAD.encode(secret));
        self.insert(key_of(&token), user, Instant::now(), life_ms);
        Ok(token)
    }

    /// Ends the token that the request carries.
    pub(super) fn revoke(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let login = presented(headers).and_then(|token| self.all().remove(&key_of(token)));
        login.map(drop).ok_or_else(Failure::not_found)
    }

    /// The user as it was at the login, or else why the token has ended.
    fn find(&self, token: &str, now: Instant) -> Result<Arc<UserDef>, &'static str> {
        match self.all().get(&key_of(token)) {
            Some(login) if now < login.expires => Ok(login.user.clone()),
            Some(_) => Err("the login has expired"),
            None if token.starts_with(&self.prefix) => {
                Err("the login has expired, was logged out, or has given way to newer ones")
            }
            None => Err("the broker has restarted, or another node is answering"),
        }
    }

    /// `None` if the request has no token. A token gives the user's current rights, and stops
    /// working when the user's password changes.
    pub(super) fn log_in(
        &self,
        topology: &Topology,
        headers: &HeaderMap,
        origin: LoginOrigin,
    ) -> Option<Result<Arc<UserDef>, Failure>> {
        let user = self.find(presented(headers)?, Instant::now()).and_then(|then| {
            topology.user(&then.name).ok_or("the user has been deleted")?;
            let user = topology.log_in_certified(&then.name, origin)?;
            let is_same = user.password.salted_hash() == then.password.salted_hash();
            is_same.then(|| user.clone()).ok_or("the password has been changed")
        });
        Some(user.map_err(|cause| Failure::unauthorised(format_args!("Session ended: {cause}"))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::SESSION_MS;

    fn user(name: &str) -> Arc<UserDef> {
        UserDef { name: name.as_bytes().into(), ..UserDef::default() }.into()
    }

    #[test]
    fn token_expires_on_time() {
        let (tokens, start) = (LoginTokens::default(), Instant::now());
        tokens.insert(key_of("a"), user("ann"), start, SESSION_MS);
        let after = |ms| tokens.find("a", start + Duration::from_millis(ms));
        assert!(after(SESSION_MS - 1).is_ok());
        assert_eq!(after(SESSION_MS).err(), Some("the login has expired"));
    }

    #[test]
    fn one_login_too_many_ends_only_the_oldest_of_that_user() {
        let (tokens, start) = (LoginTokens::default(), Instant::now());
        tokens.insert(key_of("bob"), user("bob"), start, SESSION_MS);
        for login in 0..=SESSIONS_PER_USER_MAX as u8 {
            let at = start + Duration::from_secs(login.into());
            tokens.insert(key_of(&login.to_string()), user("ann"), at, SESSION_MS);
        }
        let open = ["0", "1", "bob"].map(|token| tokens.find(token, start).is_ok());
        assert_eq!(open, [false, true, true]);
    }
}
