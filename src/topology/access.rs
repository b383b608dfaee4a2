//! Who may log in, and what they may do in a vhost.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ExchangeDef, Password, Pattern, Resource, Topology, UserDef, Vhost};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::base::settings::Settings;
use crate::routing::Kind;

/// What permissions and the management API call the exchange that has no name.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Configure,
    Write,
    Read,
}

impl Right {
    fn name(self) -> &'static str {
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
pub struct Origin<'a> {
    pub is_loopback: bool,
    pub settings: &'a Settings,
}

impl Origin<'_> {
    fn check(self, name: &[u8], password: Option<&[u8]>) -> Result<(), &'static str> {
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

impl Topology {
    /// The user with this password, or the cause for the log.
    pub fn log_in(
        &self,
        name: &[u8],
        password: &[u8],
        origin: Origin,
    ) -> Result<&Arc<UserDef>, &'static str> {
        origin.check(name, Some(password))?;
        // An unknown name costs a hash too, so the time taken does not tell which names exist.
        let (user, none) = (self.user(name), Password::default());
        let is_right = user.map_or(&none, |user| &user.password).matches(password);
        user.filter(|_| is_right).ok_or("invalid credentials")
    }

    /// The same for a name that a verified certificate gives.
    pub fn log_in_certified(
        &self,
        name: &[u8],
        origin: Origin,
    ) -> Result<&Arc<UserDef>, &'static str> {
        origin.check(name, None)?;
        self.user(name).ok_or("its certificate names no user")
    }

    pub fn permission(&self, user: &[u8], vhost: &[u8]) -> Option<&Arc<PermissionDef>> {
        self.vhost(vhost)?.permissions.get(user)
    }

    /// The vhost, if the user may open it.
    pub fn open_vhost(&self, user: &[u8], name: &[u8]) -> Result<&Vhost, Error> {
        let reason = match self.vhost(name) {
            Some(vhost) if vhost.permissions.contains_key(user) => return Ok(vhost),
            Some(Vhost { def, .. }) => {
                format!("access to vhost '{}' refused for user '{}'", def.name, Name::from(user))
            }
            None => format!("vhost {} not found", Name::from(name)),
        };
        Err(ErrorKind::NotAllowed.because(reason))
    }

    /// Whether a limit counts this user's connections to this vhost, or their channels.
    pub fn limits_connections(&self, user: &[u8], vhost: &[u8]) -> bool {
        self.user(user).is_some_and(|it| it.max_connections.or(it.max_channels).is_some())
            || self.vhost(vhost).is_some_and(|it| it.def.max_connections.is_some())
    }

    pub fn check_right(
        &self,
        user: &[u8],
        right: Right,
        mut resource: Resource,
    ) -> Result<(), Error> {
        if resource.name.is_empty() {
            resource.name = DEFAULT_EXCHANGE.as_bytes();
        }
        let pattern = self.permission(user, resource.vhost).map(|permission| match right {
            Right::Configure => &permission.configure,
            Right::Write => &permission.write,
            Right::Read => &permission.read,
        });
        if pattern.is_some_and(|pattern| pattern.matches(resource.name)) {
            return Ok(());
        }
        let (right, user) = (right.name(), Name::from(user));
        Err(ErrorKind::AccessRefused
            .because(format_args!("{right} access to {resource} refused for user '{user}'")))
    }

    /// Without one, all keys are allowed.
    pub fn topic_permission(
        &self,
        user: &Name,
        exchange: &ExchangeDef,
    ) -> Option<&Arc<TopicPermissionDef>> {
        let all = &self.vhost(&exchange.vhost)?.topic_permissions;
        (exchange.kind == Kind::Topic && !all.is_empty())
            .then(|| all.get(&(user.clone(), exchange.name.clone())))?
    }
}
