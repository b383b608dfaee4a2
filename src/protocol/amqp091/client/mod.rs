//! A client for any AMQP 0-9-1 broker, which the load generator and `leveret move` share.
//!
//! A [`Connection`] blocks: it logs in, calls methods and reads frames. A caller with an event loop
//! of its own sets a connection up that way, and then takes its [`Transport`].

mod address;
mod connection;
mod error;
mod handshake;
mod transport;

pub use self::address::Address;
pub use self::connection::{CLOSE, Connection, FIRST_CHANNEL};
pub use self::error::{Closed, short_string, unexpected};
pub use self::handshake::{Options, Tuning, WhenBlocked};
pub use self::transport::Transport;
