//! Several nodes, as operators see them.

mod commands;
mod nodes;
mod views;
