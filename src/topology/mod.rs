//! Vhosts, users, exchanges, queues and bindings, and the changes made to them.

mod arguments;
mod binding;
mod exchange;
mod queue;
mod replica;
mod settings;
mod user;

use std::fmt;
use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

pub use self::arguments::{ConsumerArguments, StreamFilter, StreamOffset};
pub use self::binding::{BindingDef, Destination};
pub use self::exchange::{DELAY_HEADER, ExchangeDef, delay_ms};
pub use self::queue::{QueueDef, QueueKind};
pub use self::replica::{Entry, Replica, Routes};
pub use self::settings::{DeadLettering, Deduplication, Overflow, QueueSettings, Retry, RetryWhen};
pub use self::user::UserDef;
use crate::amqp::{Exception, ReplyCode};
use crate::ids::{ExchangeId, IdMap, Name, QueueAddr, QueueId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VhostDef {
    pub name: Name,
}

/// One thing that the catalog defines. Each kind refers only to kinds before it, and is stored
/// under its position: add new ones at the end only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Entity {
    Vhost(Arc<VhostDef>),
    User(Arc<UserDef>),
    Exchange(Arc<ExchangeDef>),
    Queue(Arc<QueueDef>),
    Binding(Arc<BindingDef>),
}

/// A step that cannot fail. The catalog has checked it, and has spelt out what follows from it.
#[derive(Clone, Debug)]
pub enum Change {
    Add(Entity),
    Remove(Entity),
}

impl Change {
    pub fn inverse(&self) -> Self {
        match self {
            Self::Add(entity) => Self::Remove(entity.clone()),
            Self::Remove(entity) => Self::Add(entity.clone()),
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

    pub fn not_found(self) -> Exception {
        ReplyCode::NotFound.because(format_args!("no {self}"))
    }

    /// Refuses a name that only the broker may give.
    pub fn check_unreserved(self) -> Result<(), Exception> {
        if self.name.starts_with(b"amq.") {
            let (kind, name) = (self.kind, String::from_utf8_lossy(self.name));
            let reason = format!("{kind} name '{name}' contains reserved prefix 'amq.*'");
            return Err(ReplyCode::AccessRefused.because(reason));
        }
        Ok(())
    }

    fn inequivalent(self, what: &str, received: String, current: String) -> Exception {
        ReplyCode::PreconditionFailed.because(format_args!(
            "inequivalent arg '{what}' for {self}: received {received} but current is {current}"
        ))
    }

    fn check_same<T: PartialEq + fmt::Display>(
        self,
        what: &str,
        received: T,
        current: T,
    ) -> Result<(), Exception> {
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

pub struct Vhost {
    pub def: Arc<VhostDef>,
    exchanges: HashMap<Name, ExchangeId>,
    queues: HashMap<Name, QueueAddr>,
}

/// The definitions, by name and by id. Bindings are kept by those who need them, in the form that
/// they need: the catalog by their ends, and a replica as routing tables.
#[derive(Default)]
pub struct Topology {
    vhosts: HashMap<Name, Vhost>,
    users: HashMap<Name, Arc<UserDef>>,
    exchanges: IdMap<ExchangeId, Arc<ExchangeDef>>,
    queues: IdMap<QueueId, Arc<QueueDef>>,
}

impl Topology {
    pub fn vhost(&self, name: &[u8]) -> Option<&Vhost> {
        self.vhosts.get(name)
    }

    pub fn user(&self, name: &[u8]) -> Option<&Arc<UserDef>> {
        self.users.get(name)
    }

    pub fn exchange(&self, id: ExchangeId) -> Option<&Arc<ExchangeDef>> {
        self.exchanges.get(&id)
    }

    pub fn queue(&self, id: QueueId) -> Option<&Arc<QueueDef>> {
        self.queues.get(&id)
    }

    pub fn exchange_named(
        &self,
        vhost: &[u8],
        name: &[u8],
    ) -> Result<&Arc<ExchangeDef>, Exception> {
        let id = self.vhost(vhost).and_then(|vhost| vhost.exchanges.get(name));
        id.map(|id| &self.exchanges[id]).ok_or_else(|| Resource::exchange(vhost, name).not_found())
    }

    pub fn queue_named(&self, vhost: &[u8], name: &[u8]) -> Result<&Arc<QueueDef>, Exception> {
        let addr = self.vhost(vhost).and_then(|vhost| vhost.queues.get(name));
        let def = addr.map(|addr| &self.queues[&addr.id()]);
        def.ok_or_else(|| Resource::queue(vhost, name).not_found())
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Add(Entity::Vhost(def)) => {
                let (exchanges, queues) = Default::default();
                self.vhosts.insert(def.name.clone(), Vhost { def: def.clone(), exchanges, queues });
            }
            Change::Remove(Entity::Vhost(def)) => drop(self.vhosts.remove(&def.name)),
            Change::Add(Entity::User(def)) => {
                drop(self.users.insert(def.name.clone(), def.clone()))
            }
            Change::Remove(Entity::User(def)) => drop(self.users.remove(&def.name)),
            Change::Add(Entity::Exchange(def)) => {
                self.vhost_mut(&def.vhost).exchanges.insert(def.name.clone(), def.id);
                self.exchanges.insert(def.id, def.clone());
            }
            Change::Remove(Entity::Exchange(def)) => {
                self.vhost_mut(&def.vhost).exchanges.remove(&def.name);
                self.exchanges.remove(&def.id);
            }
            Change::Add(Entity::Queue(def)) => {
                if def.holds_for.is_none() {
                    self.vhost_mut(&def.vhost).queues.insert(def.name.clone(), def.addr());
                }
                self.queues.insert(def.id, def.clone());
            }
            Change::Remove(Entity::Queue(def)) => {
                if def.holds_for.is_none() {
                    self.vhost_mut(&def.vhost).queues.remove(&def.name);
                }
                self.queues.remove(&def.id);
            }
            Change::Add(Entity::Binding(_)) | Change::Remove(Entity::Binding(_)) => {}
        }
    }

    fn vhost_mut(&mut self, name: &[u8]) -> &mut Vhost {
        self.vhosts.get_mut(name).expect("a vhost outlives its contents")
    }
}
