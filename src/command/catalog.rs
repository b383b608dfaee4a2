//! What the catalog is asked, by connections, queues and the admin thread.

use serde::{Deserialize, Serialize};

use super::Responder;
use super::cluster::{Alarms, GroupReport, NodeEdit};
use crate::base::error::Error;
use crate::base::ids::{ConnectionAddr, Name, QueueAddr, QueueId, SessionAddr, ShardId, Version};
use crate::message::TableBuf;
use crate::topology::{Entity, ExchangeDef, QueueDef};

#[derive(Debug)]
pub enum ToCatalog {
    /// The session, if there is one, gets a [`CatalogReply`] once every shard has applied what the
    /// request changed.
    Request(Option<SessionAddr>, CatalogRequest),
    /// Deletes the connection's exclusive queues. The reply is [`super::ToShard::ExclusiveDeleted`].
    DeleteExclusive(ConnectionAddr),
    /// The queue ended at `at_ms` and still has dead letters. It is to lose its name and bindings.
    RetireQueue {
        id: QueueId,
        at_ms: u64,
        author: Author,
    },
    /// The queue has ended and has no dead letter left, so it is to be removed.
    QueueDrained(QueueId, Author),
    /// The shard has applied the topology up to this version.
    Applied(ShardId, Version),
    /// In a cluster: what the shard now lacks for more messages.
    Alarms(ShardId, Alarms),
    /// In a cluster: the replicated groups that the shard leads now.
    Groups(ShardId, GroupReport),
    /// Asks whether the limits allow a new connection, or more sessions on one.
    ReserveQuota(ConnectionAddr, Quota),
    /// Says what a connection uses, where that needs no permission.
    ReportQuota(ConnectionAddr, Quota),
    /// Asks whether the connection may move to the queue's shard.
    RequestMigration(ConnectionAddr, QueueAddr),
    Migrated {
        from: ConnectionAddr,
        to: ConnectionAddr,
    },
    /// The connection was allowed to move, and stays all the same.
    MigrationCancelled(ConnectionAddr),
    /// A connection has ended that counts against a quota, or has asked to move.
    ConnectionClosed(ConnectionAddr),
    /// An operator's edits: all are made, or none. The reply comes once every shard has applied them.
    Edit(Vec<Edit>, Responder<Result<(), EditRefusal>>),
    /// The reply comes once the roster has it, and so before any copy has moved.
    EditNodes(NodeEdit, Responder<Result<(), EditRefusal>>),
}

impl ToCatalog {
    pub fn author(&self) -> Option<&Name> {
        match self {
            Self::Request(_, request) => request.author(),
            Self::RetireQueue { author, .. } | Self::QueueDrained(_, author) => author.as_ref(),
            _ => None,
        }
    }
}

/// What one connection counts against the limits of its user and its vhost.
#[derive(Clone, Debug)]
pub struct Quota {
    pub user: Name,
    pub vhost: Name,
    pub channels: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Edit {
    /// Declares a queue or an exchange, and adds or replaces anything else but a binding.
    Put(Entity),
    /// Deletes what has this one's name, and all that depends on it. Queues, exchanges and
    /// bindings go by their [`CatalogRequest`]s.
    Delete(Entity),
    Bind(Box<BindingRequest>),
    /// Names the user whose edits these are, for the events. It comes last.
    Author(Name),
}

/// The user who asks for a change. It is given only while the broker publishes events.
pub type Author = Option<Name>;

#[derive(Debug, Serialize, Deserialize)]
pub struct EditRefusal {
    /// Which edit, unless the disk is at fault.
    pub index: Option<usize>,
    pub cause: Error,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CatalogRequest {
    DeclareExchange {
        def: Box<ExchangeDef>,
        /// An error here lets the asker declare it again, but not create it.
        creation_rights: Result<(), Error>,
        author: Author,
    },
    DeleteExchange {
        vhost: Name,
        name: Name,
        if_unused: bool,
        author: Author,
    },
    /// A queue that the server has named is placed on the shard that the definition gives.
    DeclareQueue {
        def: Box<QueueDef>,
        server_named: bool,
        creation_rights: Result<(), Error>,
        author: Author,
    },
    /// The queue has said that it is gone. It is removed, unless it is retired or gone already.
    RemoveQueue(QueueId, Author),
    Bind(Box<BindingRequest>),
    Unbind(Box<BindingRequest>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BindingRequest {
    pub connection: ConnectionAddr,
    pub vhost: Name,
    pub source: Name,
    pub destination: Name,
    pub to_exchange: bool,
    pub key: Name,
    pub arguments: TableBuf,
    pub author: Author,
}

/// One variant for each [`CatalogRequest`], in the same order.
#[derive(Debug, Serialize, Deserialize)]
pub enum CatalogReply {
    ExchangeDeclared(Result<(), Error>),
    ExchangeDeleted(Result<(), Error>),
    QueueDeclared(Result<DeclaredQueue, Error>),
    QueueRemoved,
    Bound(Result<(), Error>),
    Unbound(Result<(), Error>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeclaredQueue {
    pub queue: QueueAddr,
    pub name: Name,
    /// False if an equivalent queue already existed.
    pub is_new: bool,
}

impl CatalogRequest {
    pub fn author(&self) -> Option<&Name> {
        match self {
            Self::DeclareExchange { author, .. }
            | Self::DeleteExchange { author, .. }
            | Self::DeclareQueue { author, .. }
            | Self::RemoveQueue(_, author) => author.as_ref(),
            Self::Bind(binding) | Self::Unbind(binding) => binding.author.as_ref(),
        }
    }

    /// The reply that refuses it. `None` for a removal, which cannot be refused.
    pub fn refusal(&self, error: Error) -> Option<CatalogReply> {
        Some(match self {
            Self::DeclareExchange { .. } => CatalogReply::ExchangeDeclared(Err(error)),
            Self::DeleteExchange { .. } => CatalogReply::ExchangeDeleted(Err(error)),
            Self::DeclareQueue { .. } => CatalogReply::QueueDeclared(Err(error)),
            Self::RemoveQueue(..) => return None,
            Self::Bind(_) => CatalogReply::Bound(Err(error)),
            Self::Unbind(_) => CatalogReply::Unbound(Err(error)),
        })
    }
}
