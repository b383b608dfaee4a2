//! The broker's side of an AMQP 0-9-1 connection: bytes in, calls on sessions, bytes out.
//!
//! Every rule about queues, rights and limits is in [`crate::session`]. This asks there whether
//! input may go on, and pauses if not.

mod channel;
mod channels;
mod connection;
mod handshake;
mod heartbeat;
mod input;
mod lifecycle;
mod log;
mod output;
mod report;
mod shared;

pub use self::connection::Connection;
pub use self::handshake::RABBITMQ_LEVEL;
pub use self::output::{Scratch, Socket};
