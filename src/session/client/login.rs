//! Checking a login. Its client is told at once, or later if its source has been guessing passwords.

use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::base::limits::TICK_MS;
use crate::base::peer::Peer;
use crate::command::ToShard;
use crate::session::{Context, client_events};
use crate::topology::{LoginDecision, LoginDelay, LoginOrigin};

pub enum Credentials<'a> {
    Password {
        user: &'a [u8],
        password: &'a [u8],
    },
    /// The name in a certificate that TLS has verified.
    Certificate {
        user: &'a [u8],
    },
}

/// A login that has been checked.
pub struct Login {
    /// `None` is a refusal, whose cause is in the log.
    user: Option<Name>,
    /// Until it has passed, the client must see no sign of the outcome.
    delay: Option<LoginDelay>,
}

impl Login {
    pub fn check(credentials: Credentials, peer: &Peer, cx: &mut Context) -> Self {
        let topology = &cx.routing.topology;
        let origin = LoginOrigin { is_loopback: peer.is_loopback(), settings: &cx.settings };
        let (name, user, LoginDecision { delay, new_failure }) = match credentials {
            Credentials::Certificate { user } => {
                (user, topology.log_in_certified(user, origin), LoginDecision::default())
            }
            Credentials::Password { user: name, password } => {
                let user = topology.log_in(name, password, origin);
                let verdict = cx.login_throttle.check(
                    peer.remote.ip(),
                    name,
                    user.is_err().then_some(password),
                );
                (name, user, verdict)
            }
        };
        cx.counters.logins.note(user.is_ok());
        if let Err(cause) = user {
            let name = Name::from(&name[..name.len().min(255)]);
            tracing::warn!("refused the user {name:?} from {}: {cause}", peer.remote);
        }
        if let Some(failed) = new_failure {
            cx.outbox.broadcast(|| ToShard::LoginFailed(failed));
        }
        let user = user.ok().map(|it| it.name.clone());
        if cx.has_events() {
            client_events::login(name, user.is_some(), peer, cx);
        }
        Self { user, delay }
    }

    pub fn is_delayed(&self) -> bool {
        self.delay.is_some()
    }

    /// Fails if the delay ends, and too many logins of the same source and name wait.
    pub fn tick(&mut self) -> Result<(), Error> {
        let ended = self.delay.take_if(|delay| {
            delay.ms = delay.ms.saturating_sub(TICK_MS);
            delay.ms == 0
        });
        ended.map_or(Ok(()), LoginDelay::end).map_err(|it| ErrorKind::ResourceExhausted.because(it))
    }

    /// The user, unless the login is refused.
    pub fn outcome(&self) -> Option<Name> {
        assert!(!self.is_delayed(), "a delayed login is not answered early");
        self.user.clone()
    }
}
