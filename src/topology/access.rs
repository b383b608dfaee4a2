//! Who may log in, and what they may do in a vhost.

use serde::{Deserialize, Serialize};

use super::{Pattern, Resource, UserDef};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::base::settings::Settings;

/// What permissions and the management API call the exchange that has no name.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Configure,
    Write,
    Read,
}

impl Right {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        }
    }
}

/// Lets a user into a vhost, and says which names it has each right to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PermissionDef {
    pub vhost: Name,
    pub user: Name,
    pub configure: Pattern,
    pub write: Pattern,
    pub read: Pattern,
}

impl PermissionDef {
    pub fn full(vhost: Name, user: Name) -> Self {
        let all = || Pattern::new(".*").expect("it is valid");
        Self { vhost, user, configure: all(), write: all(), read: all() }
    }
}

/// The keys with which a user may publish to a topic exchange, and bind to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicPermissionDef {
    pub vhost: Name,
    pub user: Name,
    pub exchange: Name,
    pub write: Pattern,
    pub read: Pattern,
}

impl TopicPermissionDef {
    pub fn check(&self, right: Right, key: &[u8]) -> Result<(), Error> {
        let pattern = if right == Right::Write { &self.write } else { &self.read };
        if pattern.matches(key) {
            return Ok(());
        }
        Err(ErrorKind::AccessRefused.because(format_args!(
            "{} access to topic '{}' in {} refused for user '{}'",
            right.name(),
            Name::from(key),
            Resource::exchange(&self.vhost, &self.exchange),
            self.user
        )))
    }
}

/// Where a login comes from, and the settings that say who may come from elsewhere.
#[derive(Clone, Copy)]
pub struct LoginOrigin<'a> {
    pub is_loopback: bool,
    pub settings: &'a Settings,
}

impl LoginOrigin<'_> {
    /// Refuses a user who may log in only from loopback, with the reason for the log.
    pub(super) fn check(self, name: &[u8], password: Option<&[u8]>) -> Result<(), &'static str> {
        let (settings, guest) = (self.settings, UserDef::GUEST.as_bytes());
        if self.is_loopback {
            Ok(())
        } else if name == guest && !settings.admits_remote_guest
            || settings.loopback_users.iter().any(|it| it.as_bytes() == name)
        {
            Err("it can only connect from loopback")
        } else if name == guest && password == Some(guest) && !settings.admits_known_password {
            Err("that password works only from loopback")
        } else {
            Ok(())
        }
    }
}
