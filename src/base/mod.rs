//! What every other part builds on: ids, limits, settings, errors and a few collections.

pub mod encoding;
pub mod error;
pub mod ids;
pub mod incremental;
pub mod lease;
pub mod limits;
pub mod memory;
pub mod peer;
pub mod raft_log;
pub mod ranges;
pub mod seq_map;
pub mod settings;
pub mod shares;
pub mod text;
pub mod time_history;
pub mod timeline;
pub mod transit;

/// The lesser of two limits or deadlines, where `None` is none. Flattening an array of them says the
/// same, but has compiled to over a thousand instructions.
#[inline]
pub fn least(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
