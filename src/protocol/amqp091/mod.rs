//! AMQP 0-9-1 as RabbitMQ speaks it.

pub(crate) mod client;
pub mod codec;
pub mod server;
