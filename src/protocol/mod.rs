//! The wire protocols. Each only translates between its bytes and the session layer.

pub mod amqp091;
