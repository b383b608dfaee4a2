//! Vhosts, users, exchanges, queues and bindings, and the changes made to them.

mod access;
mod arguments;
mod binding;
mod exchange;
mod guesses;
mod journey;
mod pattern;
mod policy;
mod queue;
mod routing_table;
mod settings;
mod user;
mod weight;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

pub use self::access::{DEFAULT_EXCHANGE, Origin, PermissionDef, Right, TopicPermissionDef};
pub use self::arguments::{ConsumerArguments, StreamFilter, StreamOffset};
pub use self::binding::{BindingDef, Destination};
pub use self::exchange::{DELAY_HEADER, ExchangeDef, ExchangeSpec, delay_ms};
pub use self::guesses::{Delay, FailedLogin, LoginThrottle, Verdict};
pub use self::journey::{Hop, RouteTrace, Via};
pub use self::pattern::Pattern;
pub use self::policy::{ApplyTo, Policies, PolicyDef};
pub use self::queue::{QueueDef, QueueKind, QueueSpec};
pub use self::routing_table::{Ingress, Routes, RoutingTable};
pub use self::settings::{DeadLettering, Deduplication, Overflow, QueueSettings, Retry, RetryWhen};
pub use self::user::{HashAlgorithm, Password, UserDef};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ExchangeId, Name, QueueAddr, QueueId};
use crate::base::incremental::{IncrementalIdMap, IncrementalMap};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VhostDef {
    pub name: Name,
    pub description: String,
    pub tags: Vec<String>,
    pub default_queue_type: Option<QueueKind>,
    /// From deletion.
    pub is_protected: bool,
    pub max_connections: Option<u64>,
    pub max_queues: Option<u64>,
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

/// A step that cannot fail. The catalog has checked it, and has spelt out what follows from it.
#[derive(Clone, Debug)]
pub enum Change {
    Add(Entity),
    Remove(Entity),
    /// Both have one name. Of a queue or an exchange, only what comes from policies can differ.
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
}

/// How an error names an exchange or a queue.
#[derive(Clone, Copy)]
pub struct Resource<'a> {
    pub kind: &'static str,
    pub vhost: &'a [u8],
    pub name: &'a [u8],
}

impl<'a> Resource<'a> {
    pub fn queue(vhost: &'a [u8], name: &'a [u8]) -> Self {
        Self { kind: "queue", vhost, name }
    }

    pub fn exchange(vhost: &'a [u8], name: &'a [u8]) -> Self {
        Self { kind: "exchange", vhost, name }
    }

    pub fn not_found(self) -> Error {
        ErrorKind::NotFound.because(format_args!("no {self}"))
    }

    /// Refuses a name that only the broker may give.
    pub fn check_unreserved(self) -> Result<(), Error> {
        if self.name.starts_with(b"amq.") {
            let (kind, name) = (self.kind, String::from_utf8_lossy(self.name));
            let reason = format!("{kind} name '{name}' contains reserved prefix 'amq.*'");
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        Ok(())
    }

    fn inequivalent(self, what: &str, received: String, current: String) -> Error {
        ErrorKind::PreconditionFailed.because(format_args!(
            "inequivalent arg '{what}' for {self}: received {received} but current is {current}"
        ))
    }

    fn check_same<T: PartialEq + fmt::Display>(
        self,
        what: &str,
        received: T,
        current: T,
    ) -> Result<(), Error> {
        if received != current {
            return Err(self.inequivalent(what, format!("'{received}'"), format!("'{current}'")));
        }
        Ok(())
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [name, vhost] = [self.name, self.vhost].map(String::from_utf8_lossy);
        write!(f, "{} '{name}' in vhost '{vhost}'", self.kind)
    }
}

#[derive(Default)]
pub struct Vhost {
    pub def: Arc<VhostDef>,
    exchanges: IncrementalMap<Name, ExchangeId>,
    queues: IncrementalMap<Name, QueueAddr>,
    /// By user.
    pub permissions: BTreeMap<Name, Arc<PermissionDef>>,
    /// By user and exchange.
    pub topic_permissions: BTreeMap<(Name, Name), Arc<TopicPermissionDef>>,
    /// By whether it is an operator's, and name.
    pub policies: BTreeMap<(bool, Name), Arc<PolicyDef>>,
}

impl Vhost {
    pub fn exchange_count(&self) -> usize {
        self.exchanges.count()
    }

    pub fn queue_count(&self) -> usize {
        self.queues.count()
    }

    /// Oldest first.
    pub fn queue_ids(&self) -> Vec<QueueId> {
        sorted(self.queues.values().map(|addr| addr.id()))
    }

    /// Oldest first.
    pub fn exchange_ids(&self) -> Vec<ExchangeId> {
        sorted(self.exchanges.values().copied())
    }

    /// Its permissions and policies.
    pub fn rules(&self) -> impl Iterator<Item = Entity> {
        let permissions = self.permissions.values().cloned().map(Entity::Permission);
        let topics = self.topic_permissions.values().cloned().map(Entity::TopicPermission);
        permissions.chain(topics).chain(self.policies.values().cloned().map(Entity::Policy))
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items
}

/// The definitions, by name and by id. Bindings are kept by those who need them, in the form that
/// they need: the catalog by their ends, and a replica as routing tables.
#[derive(Default)]
pub struct Topology {
    vhosts: HashMap<Name, Vhost>,
    users: BTreeMap<Name, Arc<UserDef>>,
    pub parameters: BTreeMap<Name, Arc<ParameterDef>>,
    exchanges: IncrementalIdMap<ExchangeId, Arc<ExchangeDef>>,
    queues: IncrementalIdMap<QueueId, Arc<QueueDef>>,
}

impl Topology {
    pub fn vhost(&self, name: &[u8]) -> Option<&Vhost> {
        self.vhosts.get(name)
    }

    pub fn user(&self, name: &[u8]) -> Option<&Arc<UserDef>> {
        self.users.get(name)
    }

    /// By name.
    pub fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        sorted(self.vhosts.keys()).into_iter().map(|name| &self.vhosts[name])
    }

    /// By name.
    pub fn users(&self) -> impl Iterator<Item = &Arc<UserDef>> {
        self.users.values()
    }

    pub fn exchange(&self, id: ExchangeId) -> Option<&Arc<ExchangeDef>> {
        self.exchanges.get(&id)
    }

    pub fn queue(&self, id: QueueId) -> Option<&Arc<QueueDef>> {
        self.queues.get(&id)
    }

    pub fn exchange_named(&self, vhost: &[u8], name: &[u8]) -> Result<&Arc<ExchangeDef>, Error> {
        let id = self.vhost(vhost).and_then(|vhost| vhost.exchanges.get(name));
        id.and_then(|id| self.exchanges.get(id))
            .ok_or_else(|| Resource::exchange(vhost, name).not_found())
    }

    pub fn queue_named(&self, vhost: &[u8], name: &[u8]) -> Result<&Arc<QueueDef>, Error> {
        let addr = self.vhost(vhost).and_then(|vhost| vhost.queues.get(name));
        let def = addr.and_then(|addr| self.queue(addr.id()));
        def.ok_or_else(|| Resource::queue(vhost, name).not_found())
    }

    /// All but the bindings, each after those that it refers to.
    pub fn entities(&self) -> impl Iterator<Item = Entity> {
        (self.vhosts().map(|vhost| Entity::Vhost(vhost.def.clone())))
            .chain(self.users().cloned().map(Entity::User))
            .chain(self.vhosts().flat_map(Vhost::rules))
            .chain(self.parameters.values().cloned().map(Entity::Parameter))
            .chain(self.exchanges.values().cloned().map(Entity::Exchange))
            .chain(self.queues.values().cloned().map(Entity::Queue))
    }

    /// What now has the same name, of the kinds that an operator can replace.
    pub fn current(&self, entity: &Entity) -> Option<Entity> {
        Some(match entity {
            Entity::Vhost(it) => Entity::Vhost(self.vhost(&it.name)?.def.clone()),
            Entity::User(it) => Entity::User(self.user(&it.name)?.clone()),
            Entity::Permission(it) => {
                Entity::Permission(self.permission(&it.user, &it.vhost)?.clone())
            }
            Entity::TopicPermission(it) => {
                let key = (it.user.clone(), it.exchange.clone());
                Entity::TopicPermission(self.vhost(&it.vhost)?.topic_permissions.get(&key)?.clone())
            }
            Entity::Policy(it) => {
                let key = (it.is_operator, it.name.clone());
                Entity::Policy(self.vhost(&it.vhost)?.policies.get(&key)?.clone())
            }
            Entity::Parameter(it) => Entity::Parameter(self.parameters.get(&it.name)?.clone()),
            Entity::Exchange(_) | Entity::Queue(_) | Entity::Binding(_) => return None,
        })
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Add(entity) | Change::Replace { new: entity, .. } => self.put(entity.clone()),
            Change::Remove(entity) => self.remove(entity),
        }
    }

    fn put(&mut self, entity: Entity) {
        match entity {
            Entity::Vhost(def) => {
                self.vhosts.entry(def.name.clone()).or_default().def = def.clone()
            }
            Entity::User(def) => _ = self.users.insert(def.name.clone(), def),
            Entity::Permission(def) => {
                self.vhost_mut(&def.vhost).permissions.insert(def.user.clone(), def);
            }
            Entity::TopicPermission(def) => {
                let key = (def.user.clone(), def.exchange.clone());
                self.vhost_mut(&def.vhost).topic_permissions.insert(key, def);
            }
            Entity::Policy(def) => {
                self.vhost_mut(&def.vhost)
                    .policies
                    .insert((def.is_operator, def.name.clone()), def);
            }
            Entity::Parameter(def) => _ = self.parameters.insert(def.name.clone(), def),
            Entity::Exchange(def) => {
                self.vhost_mut(&def.vhost).exchanges.insert(def.name.clone(), def.id);
                self.exchanges.insert(def.id, def);
            }
            Entity::Queue(def) => {
                if def.holds_for.is_none() {
                    self.vhost_mut(&def.vhost).queues.insert(def.name.clone(), def.addr());
                }
                self.queues.insert(def.id, def);
            }
            Entity::Binding(_) => {}
        }
    }

    fn remove(&mut self, entity: &Entity) {
        match entity {
            Entity::Vhost(def) => _ = self.vhosts.remove(&def.name),
            Entity::User(def) => _ = self.users.remove(&def.name),
            Entity::Permission(def) => _ = self.vhost_mut(&def.vhost).permissions.remove(&def.user),
            Entity::TopicPermission(def) => {
                let key = (def.user.clone(), def.exchange.clone());
                self.vhost_mut(&def.vhost).topic_permissions.remove(&key);
            }
            Entity::Policy(def) => {
                self.vhost_mut(&def.vhost).policies.remove(&(def.is_operator, def.name.clone()));
            }
            Entity::Parameter(def) => _ = self.parameters.remove(&def.name),
            Entity::Exchange(def) => {
                self.vhost_mut(&def.vhost).exchanges.remove(&def.name);
                self.exchanges.remove(&def.id);
            }
            Entity::Queue(def) => {
                if def.holds_for.is_none() {
                    self.vhost_mut(&def.vhost).queues.remove(&def.name);
                }
                self.queues.remove(&def.id);
            }
            Entity::Binding(_) => {}
        }
    }

    fn vhost_mut(&mut self, name: &[u8]) -> &mut Vhost {
        self.vhosts.get_mut(name).expect("a vhost outlives its contents")
    }
}
