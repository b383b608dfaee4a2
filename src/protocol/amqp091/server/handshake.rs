//! From the protocol header to `connection.open`.

use super::output::Output;
use crate::base::ids::Name;
use crate::base::limits::{FRAME_MIN_BYTES, HANDSHAKE_FRAME_MAX_BYTES};
use crate::base::peer::Peer;
use crate::message::{LongStr, Table, TableBuf, Value};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, PROTOCOL_HEADER, ReplyCode};
use crate::session::{Client, Context, Credentials, Login};

/// Tools read this as the level of RabbitMQ whose behaviour they may expect.
pub const RABBITMQ_LEVEL: &str = "4.2.0";

const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// What the handshake has agreed.
pub(super) struct Negotiated {
    pub frame_max: usize,
    pub channel_max: u16,
    pub heartbeat_seconds: u16,
    pub mechanism: Name,
    pub client_properties: TableBuf,
    /// The time of day of the login.
    pub since_ms: u64,
}

impl Default for Negotiated {
    fn default() -> Self {
        let (channel_max, heartbeat_seconds, mechanism, client_properties, since_ms) =
            Default::default();
        Self {
            frame_max: HANDSHAKE_FRAME_MAX_BYTES,
            channel_max,
            heartbeat_seconds,
            mechanism,
            client_properties,
            since_ms,
        }
    }
}

impl Negotiated {
    /// Whether the client has said that it understands one of RabbitMQ's extensions.
    pub(super) fn has_capability(&self, name: &str) -> bool {
        match self.client_properties.as_table().get("capabilities") {
            Some(Value::Table(capabilities)) => capabilities.get(name) == Some(Value::Bool(true)),
            _ => false,
        }
    }
}

/// The parts of a connection that the handshake reads and fills in.
pub(super) struct Parts<'a> {
    pub peer: &'a Peer,
    pub negotiated: &'a mut Negotiated,
    pub client: &'a mut Client,
    pub output: &'a mut Output,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Unfinished,
    /// The client is logged in to its vhost, and awaits `connection.open-ok`.
    Complete,
    /// The socket is to be closed with no `connection.close`, which the client would not understand.
    Refused,
}

#[derive(Default)]
pub(super) enum Handshake {
    #[default]
    AwaitingHeader,
    AwaitingStartOk,
    /// The login has been checked, and the client must see no sign of the outcome yet.
    Delayed(Box<Login>),
    AwaitingTuneOk,
    AwaitingOpen,
}

impl Handshake {
    pub(super) fn awaits_header(&self) -> bool {
        matches!(self, Self::AwaitingHeader)
    }

    pub(super) fn is_delayed(&self) -> bool {
        matches!(self, Self::Delayed(_))
    }

    pub(super) fn receive_header(
        &mut self,
        header: &[u8; 8],
        parts: Parts,
        cx: &Context,
    ) -> Progress {
        // Clients of 0-9 and 0-8 use no method that differs, and RabbitMQ lets them in as well.
        if ![PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09"].contains(&header) {
            parts.output.bytes(PROTOCOL_HEADER);
            return Progress::Refused;
        }
        let mut capabilities = TableBuf::default();
        CAPABILITIES.iter().for_each(|name| capabilities.push(name, Value::Bool(true)));
        let properties = TableBuf::default()
            .with("capabilities", Value::Table(capabilities.as_table()))
            .with("platform", "Rust")
            .with("product", env!("CARGO_PKG_NAME"))
            .with("product_version", env!("CARGO_PKG_VERSION"))
            .with("version", RABBITMQ_LEVEL);
        let by_password = cx.settings.admits_amqp_passwords.then_some("PLAIN AMQPLAIN");
        let by_certificate = parts.peer.certified_user().map(|_| "EXTERNAL");
        let mechanisms = Vec::from_iter(by_password.into_iter().chain(by_certificate)).join(" ");
        let start = ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: properties.as_table(),
            mechanisms: LongStr(mechanisms.as_bytes()),
            locales: LongStr(b"en_US"),
        };
        parts.output.method(0, &start);
        *self = Self::AwaitingStartOk;
        Progress::Unfinished
    }

    pub(super) fn receive(
        &mut self,
        method: Method,
        channel: u16,
        parts: Parts,
        cx: &mut Context,
    ) -> Result<Progress, Exception> {
        match (&self, method, channel) {
            (Self::AwaitingStartOk, Method::ConnectionStartOk(start), 0) => {
                let login = Login::check(credentials(&start, parts.peer, cx)?, parts.peer, cx);
                parts.negotiated.mechanism = start.mechanism.into();
                parts.negotiated.client_properties = start.client_properties.into();
                *self = Self::Delayed(login.into());
                self.answer_login_if_due(parts, cx)
            }
            (Self::AwaitingTuneOk, Method::ConnectionTuneOk(tune), 0) => {
                let frame_max = tuned(
                    "frame_max",
                    tune.frame_max,
                    FRAME_MIN_BYTES as u32,
                    cx.settings.frame_max,
                )?;
                let channel_max = tuned(
                    "channel_max",
                    tune.channel_max.into(),
                    1,
                    cx.settings.channel_max.into(),
                )?;
                parts.negotiated.frame_max = frame_max as usize;
                parts.negotiated.channel_max = channel_max as u16;
                parts.negotiated.heartbeat_seconds = tune.heartbeat;
                *self = Self::AwaitingOpen;
                Ok(Progress::Unfinished)
            }
            (Self::AwaitingOpen, Method::ConnectionOpen(open), 0) => {
                parts.client.enter_vhost(open.vhost, cx)?;
                Ok(Progress::Complete)
            }
            _ => Err(ReplyCode::ChannelError.because(format_args!(
                "unexpected method {} on channel {channel} during the handshake",
                method.name()
            ))),
        }
    }

    pub(super) fn tick(&mut self, parts: Parts, cx: &Context) -> Result<Progress, Exception> {
        if let Self::Delayed(login) = self {
            login.tick()?;
        }
        self.answer_login_if_due(parts, cx)
    }

    fn answer_login_if_due(&mut self, parts: Parts, cx: &Context) -> Result<Progress, Exception> {
        let user = match self {
            Self::Delayed(login) if !login.is_delayed() => login.outcome(),
            _ => return Ok(Progress::Unfinished),
        };
        *self = Self::AwaitingTuneOk;
        let Some(user) = user else {
            if !parts.negotiated.has_capability("authentication_failure_close") {
                return Ok(Progress::Refused);
            }
            return Err(ReplyCode::AccessRefused.because(format_args!(
                "Login was refused using authentication mechanism {}. For details see the broker logfile.",
                parts.negotiated.mechanism
            )));
        };
        parts.client.set_user(user);
        parts.negotiated.since_ms = cx.wall_ms();
        let (channel_max, frame_max) = (cx.settings.channel_max, cx.settings.frame_max);
        parts.output.method(
            0,
            &ConnectionTune { channel_max, frame_max, heartbeat: cx.settings.heartbeat_seconds },
        );
        Ok(Progress::Unfinished)
    }
}

/// What a SASL response claims.
fn credentials<'a>(
    start: &ConnectionStartOk<'a>,
    peer: &'a Peer,
    cx: &Context,
) -> Result<Credentials<'a>, Exception> {
    if let (b"EXTERNAL", Some(user)) = (start.mechanism, peer.certified_user()) {
        return Ok(Credentials::Certificate { user });
    }
    if !cx.settings.admits_amqp_passwords {
        return Err(ReplyCode::AccessRefused
            .because("only EXTERNAL, with a client certificate, is accepted"));
    }
    let found = match start.mechanism {
        b"PLAIN" => {
            let mut parts = start.response.0.splitn(3, |&byte| byte == 0).skip(1);
            parts.next().zip(parts.next())
        }
        b"AMQPLAIN" => Table::parse(start.response.0).ok().and_then(|fields| {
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
    let (user, password) =
        found.ok_or_else(|| ReplyCode::SyntaxError.because("the login response is invalid"))?;
    Ok(Credentials::Password { user, password })
}

/// Checks a limit that the client has chosen. Zero asks for none.
fn tuned(name: &str, asked: u32, min: u32, max: u32) -> Result<u32, Exception> {
    let objection = match asked {
        0 => return Ok(max),
        _ if asked < min => format!("lower than the minimum allowed value ({min})"),
        _ if asked > max => format!("higher than the maximum allowed value ({max})"),
        _ => return Ok(asked),
    };
    Err(ReplyCode::NotAllowed.because(format_args!("negotiated {name} = {asked} is {objection}")))
}
