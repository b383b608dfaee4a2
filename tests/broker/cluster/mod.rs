//! Several nodes, as operators see them.

mod commands;
mod limits;
pub mod nodes;
mod returns;
mod views;
