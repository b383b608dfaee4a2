//! What lets a consumer find messages that are corrupt, lost, repeated or reordered.

pub mod arrivals;
pub mod body;
