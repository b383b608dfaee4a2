//! What a run is to do: as a user gives it, and worked out into a plan.

mod bodies;
pub mod fields;
pub mod plan;
pub mod routes;
pub mod settings;
mod validate;
