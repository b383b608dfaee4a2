//! AMQP 0-9-1 as RabbitMQ speaks it: borrowed views in, bytes out.

mod exception;
pub mod frame;
pub mod method;
mod properties;
mod table;
mod wire;

pub use exception::{Exception, ReplyCode};
pub use method::{Encode, Method, MethodId};
pub use properties::Properties;
pub use table::{Array, ArrayBuf, Table, TableBuf, Value};
pub use wire::{LongStr, Malformed};

/// What a client sends first, and what the broker answers to any other greeting.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// leveret's own: an `immediate` publish to it chooses the queue for the channel's later ones.
pub const MOVE_EXCHANGE: &[u8] = b"amq.leveret.move";
