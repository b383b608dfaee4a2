//! Methods and exceptions: borrowed views in, bytes out. Frames and tables are in `message/`.

mod exception;
pub mod method;

pub use self::exception::{Exception, ReplyCode};
pub use self::method::{Encode, Method, MethodId};

/// What a client sends first, and what the broker answers to any other greeting.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// leveret's own: an `immediate` publish to it chooses the queue for the channel's later ones.
pub const MOVE_EXCHANGE: &[u8] = b"amq.leveret.move";
