//! The errors that a broker's methods and a user's names cause.

use anyhow::{Result, anyhow, ensure};

use crate::protocol::amqp091::codec::Method;

/// The broker closed our channel or connection.
#[derive(Debug, thiserror::Error)]
#[error("the broker closed the {what}: {code} {text}")]
pub struct Closed {
    what: &'static str,
    code: u16,
    text: String,
}

impl Closed {
    /// Whether the node has sent its clients away, as when it shuts down.
    pub fn is_forced(&self) -> bool {
        self.code == 320
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.code == 404
    }
}

/// The error for a method that the caller cannot go on from.
pub fn unexpected(method: Method) -> anyhow::Error {
    let (what, code, text) = match method {
        Method::ChannelClose(close) => ("channel", close.reply_code, close.reply_text),
        Method::ConnectionClose(close) => ("connection", close.reply_code, close.reply_text),
        Method::BasicCancel(_) => return anyhow!("the broker cancelled the consumer"),
        other => return anyhow!("the broker sent {} out of turn", other.name()),
    };
    Closed { what, code, text: printable(text) }.into()
}

/// A broker's text, without the characters that would control a terminal.
pub(super) fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}

/// A user's text as an AMQP short string. The encoder does not check that one fits.
pub fn short_string(text: &str) -> Result<&[u8]> {
    ensure!(text.len() <= 255, "{text:.40}... is longer than the 255 bytes that AMQP allows");
    Ok(text.as_bytes())
}
