//! Answering `connection.start-ok`: at once, or later if its source has been guessing passwords.

use super::{Connection, Context, Fault, State};
use crate::base::ids::Name;
use crate::base::limits::TICK_MS;
use crate::command::ToShard;
use crate::message::{Table, Value};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};
use crate::topology::{LoginDecision, LoginDelay, LoginOrigin};

/// A login that has been checked, and whose client must see no sign of the outcome yet.
pub(super) struct DelayedLogin {
    /// `None` is a refusal.
    user: Option<Name>,
    delay: LoginDelay,
}

/// The user and the password in a SASL response.
fn credentials<'a>(
    mechanism: &[u8],
    response: &'a [u8],
) -> Result<(&'a [u8], &'a [u8]), Exception> {
    let found = match mechanism {
        b"PLAIN" => {
            let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
            parts.next().zip(parts.next())
        }
        b"AMQPLAIN" => Table::parse(response).ok().and_then(|fields| {
            fields.get("LOGIN")?.as_string().zip(fields.get("PASSWORD")?.as_string())
        }),
        b"EXTERNAL" => {
            let reason =
                "EXTERNAL needs a client certificate with the name that tls-login asks for";
            return Err(ReplyCode::AccessRefused.because(reason));
        }
        other => {
            let reason = format!("unknown authentication mechanism '{}'", Name::from(other));
            return Err(ReplyCode::CommandInvalid.because(reason));
        }
    };
    found.ok_or_else(|| ReplyCode::SyntaxError.because("the login response is invalid"))
}

impl Connection {
    pub(super) fn log_in(
        &mut self,
        start: ConnectionStartOk,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let (peer, topology) = (&self.link.peer, &cx.routing.topology);
        let origin = LoginOrigin { is_loopback: peer.is_loopback(), settings: &cx.settings };
        let certified = peer.certified_user().filter(|_| start.mechanism == b"EXTERNAL");
        let (name, user, LoginDecision { delay, new_failure }) = match certified {
            Some(name) => {
                (&name[..], topology.log_in_certified(name, origin), LoginDecision::default())
            }
            None if !cx.settings.admits_amqp_passwords => {
                let reason = "only EXTERNAL, with a client certificate, is accepted";
                return Err(ReplyCode::AccessRefused.because(reason));
            }
            None => {
                let (name, password) = credentials(start.mechanism, start.response.0)?;
                let user = topology.log_in(name, password, origin);
                let verdict =
                    cx.guesses.check(peer.remote.ip(), name, user.is_err().then_some(password));
                (name, user, verdict.map_err(|cause| ReplyCode::ResourceError.because(cause))?)
            }
        };
        if let Err(cause) = user {
            let name = Name::from(&name[..name.len().min(255)]);
            tracing::warn!("refused the user {name:?} from {}: {cause}", peer.remote);
        }
        if let Some(guess) = new_failure {
            cx.outbox.broadcast(|| ToShard::LoginFailed(guess));
        }
        let (user, session) = (user.ok().map(|it| it.name.clone()), &mut self.link.session);
        session.mechanism = start.mechanism.into();
        session.client_properties = start.client_properties.into();
        let Some(delay) = delay else { return self.answer_login(user, cx) };
        session.delayed_login = Some(DelayedLogin { user, delay }.into());
        Ok(())
    }

    /// Nothing more is parsed meanwhile.
    pub(super) fn is_login_delayed(&self) -> bool {
        self.state == State::AwaitingStartOk && self.link.session.delayed_login.is_some()
    }

    /// Returns whether a delayed login has been answered.
    pub(super) fn tick_login(&mut self, cx: &mut Context) -> bool {
        let due = self.link.session.delayed_login.take_if(|login| {
            login.delay.ms = login.delay.ms.saturating_sub(TICK_MS);
            login.delay.ms == 0
        });
        let Some(login) = due.filter(|_| self.state == State::AwaitingStartOk) else {
            return false;
        };
        if let Err(refusal) = self.answer_login(login.user, cx) {
            self.fail(Fault(refusal, ConnectionStartOk::ID), cx);
        }
        true
    }

    fn answer_login(&mut self, user: Option<Name>, cx: &Context) -> Result<(), Exception> {
        let session = &mut self.link.session;
        let can = |name: &str| match session.client_properties.as_table().get("capabilities") {
            Some(Value::Table(capabilities)) => capabilities.get(name) == Some(Value::Bool(true)),
            _ => false,
        };
        let Some(user) = user else {
            if !can("authentication_failure_close") {
                self.enter(State::Finished);
                return Ok(());
            }
            return Err(ReplyCode::AccessRefused.because(format_args!(
                "Login was refused using authentication mechanism {}. For details see the broker logfile.",
                session.mechanism
            )));
        };
        session.user = user;
        session.since_ms = cx.wall_ms();
        session.hears_cancel = can("consumer_cancel_notify");
        session.hears_blocked = can("connection.blocked");
        let (channel_max, frame_max) = (cx.settings.channel_max, cx.settings.frame_max);
        let tune =
            ConnectionTune { channel_max, frame_max, heartbeat: cx.settings.heartbeat_seconds };
        self.link.output.method(0, &tune);
        self.state = State::AwaitingTuneOk;
        Ok(())
    }
}
