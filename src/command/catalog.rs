//! What the catalog is asked, by connections, queues and the admin thread.

use super::Responder;
use crate::base::error::Error;
use crate::base::ids::{ConnectionAddr, Name, QueueAddr, QueueId, SessionAddr, ShardId, Version};
use crate::message::TableBuf;
use crate::topology::{Entity, ExchangeDef, QueueDef};

#[derive(Debug)]
pub enum ToCatalog {
    /// Gets one [`Answer`], once every shard has applied what it changed.
    Request(Option<SessionAddr>, Request),
    /// Deletes the connection's exclusive queues, and answers with [`ToShard::ExclusiveDeleted`].
    DeleteExclusive(ConnectionAddr),
    Applied(ShardId, Version),
    /// Asks for a seat, or for more channels on one.
    ReserveQuota(ConnectionAddr, Quota),
    /// Reports a seat that needs no leave.
    ReportQuota(ConnectionAddr, Quota),
    /// Asks to move to the queue's shard.
    RequestMigration(ConnectionAddr, QueueAddr),
    Migrated {
        from: ConnectionAddr,
        to: ConnectionAddr,
    },
    /// It has leave to move, and does not use it.
    MigrationCancelled(ConnectionAddr),
    /// A connection has ended that has a seat, or has asked to move.
    ConnectionClosed(ConnectionAddr),
    /// All are made, or none. The answer comes once every shard has applied them.
    Edit(Vec<Edit>, Responder<Result<(), EditRefusal>>),
}

/// What a connection takes of the limits of its user and its vhost.
#[derive(Clone, Debug)]
pub struct Quota {
    pub user: Name,
    pub vhost: Name,
    pub channels: u64,
}

#[derive(Debug)]
pub enum Edit {
    /// Declares a queue or an exchange, and adds or replaces anything else but a binding.
    Put(Entity),
    /// Deletes what has this one's name, and all that depends on it. Queues, exchanges and
    /// bindings go by their [`Request`]s.
    Delete(Entity),
    Bind(Box<BindingRequest>),
}

#[derive(Debug)]
pub struct EditRefusal {
    /// Which edit, unless the disk is at fault.
    pub index: Option<usize>,
    pub cause: Error,
}

#[derive(Debug)]
pub enum Request {
    DeclareExchange {
        def: Box<ExchangeDef>,
        /// The refusal of an asker who may declare it again, but not make it.
        may_make: Result<(), Error>,
    },
    DeleteExchange {
        vhost: Name,
        name: Name,
        if_unused: bool,
    },
    /// A queue that the server has named is placed on the shard that the definition gives.
    DeclareQueue {
        def: Box<QueueDef>,
        server_named: bool,
        may_make: Result<(), Error>,
    },
    /// The queue's owner has stopped it.
    RemoveQueue(QueueId),
    Bind(Box<BindingRequest>),
    Unbind(Box<BindingRequest>),
}

#[derive(Debug)]
pub struct BindingRequest {
    pub connection: ConnectionAddr,
    pub vhost: Name,
    pub source: Name,
    pub destination: Name,
    pub to_exchange: bool,
    pub key: Name,
    pub arguments: TableBuf,
}
