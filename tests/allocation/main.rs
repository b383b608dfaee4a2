//! What the broker allocates. This is a binary of its own because it replaces the allocator.

mod rig;
mod routing;
mod streaming;
