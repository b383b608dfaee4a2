//! The things that the catalog defines, the changes made to them, and what each weighs.
//!
//! A weight is about how much memory a definition takes. It also stands for the time to apply it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    BindingDef, ExchangeDef, PermissionDef, PolicyDef, QueueDef, QueueKind, TopicPermissionDef,
    UserDef,
};
use crate::base::ids::Name;

/// A node of a topic exchange's trie, and a term of a headers exchange, with their tables' slack.
const NODE_BYTES: usize = 96;
const TERM_BYTES: usize = 160;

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
    /// The weight in a broker of this many shards. It is zero for what only an operator can define.
    pub fn weight_bytes(&self, shards: usize) -> usize {
        let (shared, each) = match self {
            Self::Queue(def) => {
                (1200 + def.name.len() + 2 * def.arguments.as_table().as_bytes().len(), 80)
            }
            Self::Exchange(def) => {
                let arguments = def.arguments.as_table().as_bytes().len();
                (400 + def.name.len() + arguments, 280 + arguments)
            }
            Self::Binding(def) => {
                let arguments = def.arguments.as_table().as_bytes().len();
                (300 + def.key.len() + arguments, routing_bytes(def))
            }
            _ => (0, 0),
        };
        shared + shards * each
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
}

impl Change {
    pub fn inverse(&self) -> Self {
        match self.clone() {
            Self::Add(entity) => Self::Remove(entity),
            Self::Remove(entity) => Self::Add(entity),
            Self::Replace { old, new } => Self::Replace { old: new, new: old },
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
        let (Self::Add(entity) | Self::Remove(entity) | Self::Replace { new: entity, .. }) = self;
        match entity.weight_bytes(1) {
            // A change of users or permissions may make the shard check every connection.
            0 => 4096,
            bytes => bytes,
        }
    }
}
