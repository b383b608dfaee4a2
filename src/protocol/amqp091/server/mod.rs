//! The broker's side of an AMQP 0-9-1 connection: bytes in, calls on sessions, bytes out.
//!
//! It only translates. Every rule about queues, rights and limits is in [`crate::session`].

mod channel;
mod channels;
mod connection;
mod handshake;
mod heartbeat;
mod input;
mod lifecycle;
mod log;
mod output;
mod shared;

pub use self::connection::Connection;
pub use self::handshake::RABBITMQ_LEVEL;
pub use self::output::{Scratch, Socket};
