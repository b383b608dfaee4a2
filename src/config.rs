//! Settings, and every limit with its reason.

/// Tables and arrays are checked by recursion. Real headers nest three or four deep.
pub const FIELD_DEPTH_MAX: usize = 64;
