//! From the protocol header to `connection.open-ok`.

use super::heartbeat::Heartbeat;
use super::login::DelayedLogin;
use super::seat::Wish;
use super::{Connection, Context, State};
use crate::base::ids::Name;
use crate::base::limits::{FRAME_MIN_BYTES, HANDSHAKE_FRAME_MAX_BYTES};
use crate::message::{LongStr, TableBuf, Value};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, PROTOCOL_HEADER, ReplyCode};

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
pub(super) struct Session {
    pub user: Name,
    pub vhost: Name,
    pub frame_max: usize,
    pub channel_max: u16,
    /// Whether the client understands `basic.cancel` from the broker.
    pub hears_cancel: bool,
    pub hears_blocked: bool,
    /// Whether it is the management API's, which is neither listed nor limited.
    pub is_inside: bool,
    pub mechanism: Name,
    pub client_properties: TableBuf,
    pub since_ms: u64,
    pub delayed_login: Option<Box<DelayedLogin>>,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            user: Name::default(),
            vhost: Name::default(),
            frame_max: HANDSHAKE_FRAME_MAX_BYTES,
            channel_max: 0,
            hears_cancel: false,
            hears_blocked: false,
            is_inside: false,
            mechanism: Name::default(),
            client_properties: TableBuf::default(),
            since_ms: 0,
            delayed_login: None,
        }
    }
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

impl Connection {
    pub(super) fn greet(&mut self, header: &[u8; 8], cx: &Context) {
        // Clients of 0-9 and 0-8 use no method that differs, and RabbitMQ lets them in as well.
        if ![PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09"].contains(&header) {
            self.log_foreign_header(header);
            self.link.output.bytes(PROTOCOL_HEADER);
            return self.enter(State::Finished);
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
        let by_certificate = self.link.peer.certified_user().map(|_| "EXTERNAL");
        let mechanisms = Vec::from_iter(by_password.into_iter().chain(by_certificate)).join(" ");
        let start = ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: properties.as_table(),
            mechanisms: LongStr(mechanisms.as_bytes()),
            locales: LongStr(b"en_US"),
        };
        self.link.output.method(0, &start);
        self.state = State::AwaitingStartOk;
    }

    /// The state changes without its clock, as the time limit is for the whole handshake.
    pub(super) fn handshake(
        &mut self,
        method: Method,
        channel: u16,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        match (self.state, method, channel) {
            (State::AwaitingStartOk, Method::ConnectionStartOk(start), 0) => self.log_in(start, cx),
            (State::AwaitingTuneOk, Method::ConnectionTuneOk(tune), 0) => {
                let (limits, session) = (&cx.settings, &mut self.link.session);
                let frame_max =
                    tuned("frame_max", tune.frame_max, FRAME_MIN_BYTES as u32, limits.frame_max)?;
                let channel_max =
                    tuned("channel_max", tune.channel_max.into(), 1, limits.channel_max.into())?;
                (session.frame_max, session.channel_max) = (frame_max as usize, channel_max as u16);
                self.heartbeat = Heartbeat::every(tune.heartbeat);
                self.state = State::AwaitingOpen;
                Ok(())
            }
            (State::AwaitingOpen, Method::ConnectionOpen(open), 0) => {
                let vhost = cx.routing.topology.open_vhost(&self.link.session.user, open.vhost)?;
                self.link.session.vhost = vhost.def.name.clone();
                self.wish(Wish::Connection, cx);
                Ok(())
            }
            _ => Err(ReplyCode::ChannelError.because(format_args!(
                "unexpected method {} on channel {channel} during the handshake",
                method.name()
            ))),
        }
    }
}
