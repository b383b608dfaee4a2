//! What the log says of a connection. Each abnormal end gets one line, with the client and the cause.

use std::fmt;

use super::{Connection, Link, State};
use crate::base::ids::Name;
use crate::base::limits::HANDSHAKE_TIMEOUT_MS;
use crate::protocol::amqp091::codec::method::ConnectionClose;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

/// The client's address, and as much of its login as is known.
impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (remote, user, vhost) = (self.peer.remote, &self.session.user, &self.session.vhost);
        match (user.is_empty(), vhost.is_empty()) {
            (true, _) => write!(f, "{remote}"),
            (false, true) => write!(f, "{remote} (user {user:?})"),
            (false, false) => write!(f, "{remote} (user {user:?}, vhost {vhost:?})"),
        }
    }
}

impl Connection {
    pub(super) fn log_opening(&self) {
        tracing::debug!("opened the connection from {}", self.link);
    }

    /// The bytes themselves are not shown, as they could be anything that was sent to a wrong port.
    pub(super) fn log_foreign_header(&self, header: &[u8]) {
        let what = match header {
            [0x16, 0x03, ..] => "speaks TLS, and this port is for plain AMQP (amqp://)",
            [b'A', b'M', b'Q', b'P', _, 1, 0, 0] => "speaks AMQP 1.0, and leveret only 0-9-1",
            [b'G', b'E', b'T', b' ', ..] | [b'P', b'O', b'S', b'T', ..] => {
                "speaks HTTP, and this port is for AMQP"
            }
            [b'P', b'R', b'O', b'X', b'Y', ..] | b"\r\n\r\n\0\r\nQ" => {
                "sent a PROXY header, and proxy-protocol is off"
            }
            _ => "does not speak AMQP 0-9-1",
        };
        tracing::warn!("refused the connection from {}: it {what}", self.link);
    }

    pub(super) fn log_goodbye(&self, close: &ConnectionClose) {
        // Some clients say 0 for success.
        if let code @ 201.. = close.reply_code {
            let text = Name::from(close.reply_text);
            tracing::warn!(
                "the connection from {} was closed by its client: {code} {text:?}",
                self.link
            );
        } else {
            tracing::debug!("the connection from {} was closed by its client", self.link);
        }
    }

    pub(super) fn log_failure(&self, exception: &Exception) {
        let text = exception.to_string();
        // The operator has asked for it, or the broker is stopping.
        if exception.code == ReplyCode::ConnectionForced {
            tracing::info!("closing the connection from {}: {text:?}", self.link);
        } else {
            tracing::warn!("closing the connection from {}: {text:?}", self.link);
        }
    }

    pub(super) fn log_loss(&self, cause: &str) {
        match self.state {
            _ if self.link.session.is_inside => {}
            // Its end has been logged.
            State::Releasing | State::Parting | State::Closing | State::Finished | State::Dead => {}
            // A load balancer's health check.
            State::AwaitingHeader
                if self.unparsed().is_empty() && self.state_ms <= HANDSHAKE_TIMEOUT_MS =>
            {
                tracing::debug!("{} left without a word", self.link);
            }
            State::Open => tracing::warn!("lost the connection from {}: {cause}", self.link),
            State::AwaitingHeader
            | State::AwaitingStartOk
            | State::AwaitingTuneOk
            | State::AwaitingOpen => {
                tracing::warn!("lost the connection from {} before it was open: {cause}", self.link)
            }
        }
    }
}
