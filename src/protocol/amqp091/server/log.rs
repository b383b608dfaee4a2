//! What the log says of a connection. Each abnormal end gets one line, with the client and the cause.

use std::fmt;

use super::shared::Shared;
use crate::base::ids::Name;
use crate::protocol::amqp091::codec::method::ConnectionClose;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

/// Shows the client's address, and as much of its login as is known.
struct Who<'a>(&'a Shared);

impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (remote, user, vhost) =
            (self.0.peer.remote, self.0.client.user(), self.0.client.vhost());
        match (user.is_empty(), vhost.is_empty()) {
            (true, _) => write!(f, "{remote}"),
            (false, true) => write!(f, "{remote} (user {user:?})"),
            (false, false) => write!(f, "{remote} (user {user:?}, vhost {vhost:?})"),
        }
    }
}

pub(super) fn opened(shared: &Shared) {
    tracing::debug!("opened the connection from {}", Who(shared));
}

/// The bytes themselves are not shown, as they could be anything that was sent to a wrong port.
pub(super) fn foreign_header(shared: &Shared, header: &[u8]) {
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
    tracing::warn!("refused the connection from {}: it {what}", Who(shared));
}

pub(super) fn closed_by_client(shared: &Shared, close: &ConnectionClose) {
    // Some clients say 0 for success.
    if let code @ 201.. = close.reply_code {
        let text = Name::from(close.reply_text);
        tracing::warn!(
            "the connection from {} was closed by its client: {code} {text:?}",
            Who(shared)
        );
    } else {
        tracing::debug!("the connection from {} was closed by its client", Who(shared));
    }
}

pub(super) fn closing(shared: &Shared, exception: &Exception) {
    let text = exception.to_string();
    // The operator has asked for it, or the broker is stopping.
    if exception.code == ReplyCode::ConnectionForced {
        tracing::info!("closing the connection from {}: {text:?}", Who(shared));
    } else {
        tracing::warn!("closing the connection from {}: {text:?}", Who(shared));
    }
}

pub(super) fn closing_channel(shared: &Shared, number: u16, exception: &Exception) {
    // Clients probe with passive declares, so a 404 is no news.
    if exception.code != ReplyCode::NotFound {
        tracing::warn!(
            "closing channel {number} of {}: {:?}",
            shared.peer.remote,
            exception.reply_text()
        );
    }
}

pub(super) fn lost(shared: &Shared, cause: &str) {
    tracing::warn!("lost the connection from {}: {cause}", Who(shared));
}

pub(super) fn lost_in_handshake(shared: &Shared, cause: &str) {
    tracing::warn!("lost the connection from {} before it was open: {cause}", Who(shared));
}

/// As a load balancer's health check does.
pub(super) fn left_silently(shared: &Shared) {
    tracing::debug!("{} left without a word", Who(shared));
}
