//! What every other part builds on: ids, limits, settings, errors and a few collections.

pub mod error;
pub mod ids;
pub mod incremental;
pub mod limits;
pub mod peer;
pub mod ranges;
pub mod settings;
pub mod text;
pub mod time_history;
pub mod timeline;
