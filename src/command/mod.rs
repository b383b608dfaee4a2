//! Everything that shards, the catalog and the admin thread say to each other.
//!
//! Each queue, session and shard has one owner, and all others reach it by commands. Commands from
//! one owner to another arrive in the order in which they were sent.

mod admin;
mod backup;
pub mod batcher;
mod catalog;
pub mod cluster;
pub mod delivery_room;
pub mod outbox;
mod queue;
mod session;
mod shard;

use std::sync::Arc;

pub use self::admin::*;
pub use self::backup::*;
pub use self::catalog::*;
pub use self::queue::*;
pub use self::session::*;
pub use self::shard::*;
use crate::base::ids::{QueueId, SessionAddr, Version};
use crate::topology::Change;

/// What a shard's mailbox carries.
#[derive(Debug)]
pub enum Envelope {
    /// All that one sender has for the shard after a turn. They wait until the shard has the
    /// sender's version of the topology, or a publish could overtake the creation of its queue.
    Commands {
        version: Version,
        commands: Vec<Command>,
    },
    /// The changes that lead to the next version of the topology.
    Changes(Arc<[Change]>),
    Cluster(Box<cluster::News>),
}

#[derive(Debug)]
pub enum Command {
    Queue(QueueId, ToQueue),
    Session(SessionAddr, ToSession),
    Shard(ToShard),
}
