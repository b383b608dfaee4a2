//! Several nodes, as operators see them.

mod commands;
mod disks;
mod limits;
pub mod nodes;
mod views;
