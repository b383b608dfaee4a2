//! What comes before and after a run: connecting, declaring and deleting.

pub mod broker;
pub mod connect;
pub mod declare;
pub mod relay;
