//! The whole cluster from any node. Each admin thread reads its own shards, and asks the others.
//!
//! A single broker has the same view with one node in it, so handlers need not tell the two apart.

mod figures;
mod peers;
mod questions;
mod standstill;
mod view;
mod waiting;

pub(super) use self::figures::FigureRounds;
pub(super) use self::peers::{Peers, ask_each};
pub(super) use self::questions::{Question, browse, close, connections, redrive, serve};
pub(super) use self::standstill::at_standstill;
pub(super) use self::view::{Health, Node, Placement, View};
pub use self::waiting::Waiting;
