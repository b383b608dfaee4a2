//! Publishers and consumers, as state machines without I/O.

mod acks;
pub mod channel;
mod confirms;
pub mod connection;
pub mod consumer;
pub mod context;
pub mod encoded;
mod fast_path;
pub mod publisher;
pub mod shared;
mod size_stages;
