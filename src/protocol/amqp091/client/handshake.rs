//! What a client asks for when it connects, and what it then agrees with the broker.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::address::Address;
use super::error::printable;
use crate::message::{LongStr, Table, TableBuf, Value};
use crate::protocol::amqp091::codec::method::*;

/// The smallest `frame_max` that the protocol allows.
const FRAME_MIN_BYTES: u32 = 4096;

const CAPABILITIES: [&str; 5] = [
    "authentication_failure_close",
    "connection.blocked",
    "consumer_cancel_notify",
    "basic.nack",
    "publisher_confirms",
];

/// What a connection does when the broker sends `connection.blocked`.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenBlocked {
    Wait,
    Fail,
}

pub struct Options {
    /// The program and the connection's name, as the broker shows them.
    pub product: &'static str,
    pub name: String,
    /// How long connecting, a write or a read may take.
    pub timeout: Duration,
    /// Ends the error for a timeout, to say how a user can change it.
    pub timeout_hint: &'static str,
    /// Begins each error after the login, for a caller that has connections to several brokers.
    pub error_prefix: Option<String>,
    /// How long to poll for input before sleeping.
    pub spin: Duration,
    /// `None` takes the broker's proposal.
    pub heartbeat_seconds: Option<u16>,
    pub frame_max: Option<u32>,
    /// The highest channel number that the caller will use.
    pub channel_max: u16,
    pub when_blocked: WhenBlocked,
}

/// What the two sides have agreed.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub frame_max: usize,
    pub heartbeat_seconds: u16,
}

impl Tuning {
    /// Holds until the two sides have agreed, and where neither has a wish.
    pub const DEFAULT: Self = Self { frame_max: 128 << 10, heartbeat_seconds: 0 };
}

impl Options {
    pub(super) fn write_start_ok(&self, address: &Address, out: &mut Vec<u8>) {
        let capabilities = (CAPABILITIES.iter())
            .fold(TableBuf::default(), |table, name| table.with(name, Value::Bool(true)));
        let properties = TableBuf::default()
            .with("product", self.product)
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("connection_name", self.name.as_str())
            .with("capabilities", Value::Table(capabilities.as_table()));
        let (mechanism, response) = match address.is_external {
            true => ("EXTERNAL", String::new()),
            false => ("PLAIN", format!("\0{}\0{}", address.user, address.password)),
        };
        let start_ok = ConnectionStartOk {
            client_properties: properties.as_table(),
            mechanism: mechanism.as_bytes(),
            response: LongStr(response.as_bytes()),
            locale: b"en_US",
        };
        start_ok.encode(0, out);
    }

    pub(super) fn tune_ok(&self, tune: ConnectionTune) -> Result<ConnectionTuneOk> {
        let limits = [tune.frame_max, self.frame_max.unwrap_or(0)];
        let lowest = limits.into_iter().filter(|limit| *limit > 0).min();
        let frame_max = lowest.unwrap_or(Tuning::DEFAULT.frame_max as u32);
        ensure!(
            frame_max >= FRAME_MIN_BYTES,
            "its frame_max, {frame_max}, is below the protocol's minimum"
        );
        let (channel_max, most) = (self.channel_max, tune.channel_max);
        ensure!(most == 0 || channel_max <= most, "it allows only {most} channels on a connection");
        let heartbeat = self.heartbeat_seconds.unwrap_or(tune.heartbeat);
        Ok(ConnectionTuneOk { channel_max, frame_max, heartbeat })
    }
}

/// The broker's name and version.
pub(super) fn product(server_properties: Table) -> String {
    let text = |name| server_properties.get(name)?.as_string().map(printable);
    let version = text("product_version").or_else(|| text("version"));
    [text("product"), version].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lower_frame_size_is_agreed_unless_it_is_below_the_minimum() {
        let agreed = |ours, theirs| {
            let options = Options {
                product: "test",
                name: String::new(),
                timeout: Duration::MAX,
                timeout_hint: "",
                error_prefix: None,
                spin: Duration::ZERO,
                heartbeat_seconds: None,
                frame_max: ours,
                channel_max: 1,
                when_blocked: WhenBlocked::Wait,
            };
            let tune = ConnectionTune { channel_max: 0, frame_max: theirs, heartbeat: 60 };
            options.tune_ok(tune).ok().map(|it| it.frame_max)
        };
        assert_eq!(agreed(Some(8192), 65536), Some(8192));
        assert_eq!(agreed(Some(0), 65536), Some(65536));
        assert_eq!(agreed(None, 0), Some(128 << 10));
        assert_eq!(agreed(None, 100), None);
    }
}
