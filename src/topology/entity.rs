//! The things that the catalog defines, the changes made to them, and what each weighs.
//!
//! A weight is about how much memory a definition takes. It also stands for the time to apply it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    BindingDef, ExchangeDef, Pattern, PermissionDef, PolicyDef, QueueDef, QueueKind,
    TopicPermissionDef, UserDef,
};
use crate::base::ids::Name;
use crate::message::TableBuf;

/// A node of a topic exchange's trie, and a term of a headers exchange, with their tables' slack.
const NODE_BYTES: usize = 96;
const TERM_BYTES: usize = 160;
/// The definition has one. While the catalog's log is shortened, the old log has up to two.
const CONTENT_COPIES: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VhostDef {
    pub name: Name,
    pub description: String,
    pub tags: Vec<String>,
    pub default_queue_type: Option<QueueKind>,
    /// Whether the vhost is protected from deletion.
    pub is_protected: bool,
    pub max_connections: Option<u64>,
    pub max_queues: Option<u64>,
    pub max_stored_bytes: Option<u64>,
    /// Whether its publishes and deliveries are copied to its [`super::TRACE_EXCHANGE`].
    pub is_traced: bool,
}

/// A value that tools keep in the broker, such as the cluster's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParameterDef {
    pub name: Name,
    pub json: String,
}

/// One thing that the catalog defines. Each kind refers only to kinds before it, and is stored
/// under its position: add new ones at the end only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Entity {
    Vhost(Arc<VhostDef>),
    User(Arc<UserDef>),
    Permission(Arc<PermissionDef>),
    TopicPermission(Arc<TopicPermissionDef>),
    Policy(Arc<PolicyDef>),
    Parameter(Arc<ParameterDef>),
    Exchange(Arc<ExchangeDef>),
    Queue(Arc<QueueDef>),
    Binding(Arc<BindingDef>),
}

impl Entity {
    /// What its names, arguments and patterns take.
    pub fn content_bytes(&self) -> usize {
        let table = |table: &TableBuf| table.as_table().as_bytes().len();
        let texts =
            |all: &[String]| all.iter().map(|it| 2 * size_of::<String>() + it.len()).sum::<usize>();
        match self {
            Self::Vhost(def) => def.name.len() + def.description.len() + texts(&def.tags),
            Self::User(def) => def.name.len() + texts(&def.tags),
            Self::Permission(def) => {
                let patterns = [&def.configure, &def.write, &def.read].map(Pattern::weight_bytes);
                def.vhost.len() + def.user.len() + patterns.iter().sum::<usize>()
            }
            Self::TopicPermission(def) => {
                let names = def.vhost.len() + def.user.len() + def.exchange.len();
                names + def.write.weight_bytes() + def.read.weight_bytes()
            }
            Self::Policy(def) => {
                def.vhost.len()
                    + def.name.len()
                    + def.pattern.weight_bytes()
                    + table(&def.definition)
            }
            Self::Parameter(def) => def.name.len() + def.json.len(),
            Self::Exchange(def) => def.vhost.len() + def.name.len() + table(&def.arguments),
            Self::Queue(def) => def.name.len() + table(&def.arguments),
            Self::Binding(def) => def.key.len() + table(&def.arguments),
        }
    }

    /// Whether only an operator can define it.
    fn is_operators(&self) -> bool {
        !matches!(self, Self::Exchange(_) | Self::Queue(_) | Self::Binding(_))
    }

    /// The weight in a broker of this many shards. The numbers are measured, with hash tables that
    /// have just doubled. The shared part includes the catalog's indexes and the admin thread's.
    pub fn weight_bytes(&self, shards: usize) -> usize {
        let (shared, each) = match self {
            Self::Queue(def) => (1200 + def.settings.own_bytes(), 120),
            Self::Exchange(def) => (500, 480 + def.arguments.as_table().as_bytes().len()),
            Self::Binding(def) => (380, routing_bytes(def)),
            Self::Vhost(_) => (1000, 500),
            _ => (500, 60),
        };
        shared + CONTENT_COPIES * self.content_bytes() + shards * each
    }
}

/// The most memory that any type of exchange takes for a binding.
fn routing_bytes(def: &BindingDef) -> usize {
    // Each word before a `#` is a node. Other words share one, unless patterns part there.
    let before_hash = def.key.iter().rposition(|&byte| byte == b'#').unwrap_or(0);
    let nodes = 1 + def.key[..before_hash].iter().filter(|&&byte| byte == b'.').count();
    let arguments = def.arguments.as_table();
    let terms = 2 * arguments.iter().count();
    nodes * NODE_BYTES + terms * TERM_BYTES + def.key.len() + arguments.as_bytes().len()
}

/// A change to the topology, which cannot fail. The catalog has checked it, and what follows from
/// it, such as the removal of a queue's bindings, comes as changes of its own.
#[derive(Clone, Debug)]
pub enum Change {
    Add(Entity),
    Remove(Entity),
    /// The two have the same name. Of a queue or an exchange, only what comes from policies can
    /// differ, unless the queue is being retired.
    Replace {
        old: Entity,
        new: Entity,
    },
    /// Names the user who has asked for the changes from here to the next of these. It changes
    /// nothing, and comes only while the broker publishes events.
    Author(Option<Name>),
    /// In a cluster: whether this node has decided on the changes from here to the next of these.
    /// It changes nothing either.
    DecidedHere(bool),
}

impl Change {
    pub fn inverse(&self) -> Self {
        match self.clone() {
            Self::Add(entity) => Self::Remove(entity),
            Self::Remove(entity) => Self::Add(entity),
            Self::Replace { old, new } => Self::Replace { old: new, new: old },
            note @ (Self::Author(_) | Self::DecidedHere(_)) => note,
        }
    }

    /// The old and the new definition, if the change retires a queue or undoes that.
    pub fn retirement(&self) -> Option<(&Arc<QueueDef>, &Arc<QueueDef>)> {
        let Self::Replace { old: Entity::Queue(old), new: Entity::Queue(new) } = self else {
            return None;
        };
        (old.is_retired() != new.is_retired()).then_some((old, new))
    }

    /// What the change costs one shard to apply.
    pub fn weight_bytes(&self) -> usize {
        let (Self::Add(entity) | Self::Remove(entity) | Self::Replace { new: entity, .. }) = self
        else {
            return 0;
        };
        // A change of users or permissions may make the shard check every connection.
        entity.weight_bytes(1).max(if entity.is_operators() { 4096 } else { 0 })
    }
}
