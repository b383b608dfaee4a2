//! Several nodes, as operators see them.

mod commands;
mod disks;
mod limits;
mod nodes;
mod views;
