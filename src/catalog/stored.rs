//! The durable part of the topology, as keys and values.

use std::io;

use serde::Serialize;

use super::Catalog;
use crate::base::ids::{ExchangeId, Name, QueueId};
use crate::topology::{BindingDef, Change, Destination, Entity};

/// Sets a key, or removes it.
pub struct Write {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

/// An ordered map that survives a crash.
pub trait Storage {
    /// Hands `visit` every entry in the order of the keys.
    fn scan(&mut self, visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()>;
    /// Makes all of `writes` durable, or none.
    fn commit(&mut self, writes: &[Write]) -> io::Result<()>;
}

/// A key begins with its variant's position, so an entity is loaded after those it refers to.
#[derive(Serialize)]
enum Key<'a> {
    NextId,
    Vhost(&'a Name),
    User(&'a Name),
    Permission(&'a Name, &'a Name),
    TopicPermission(&'a Name, &'a Name, &'a Name),
    Policy(&'a Name, bool, &'a Name),
    Parameter(&'a Name),
    Exchange(ExchangeId),
    Queue(QueueId),
    Binding(&'a BindingDef),
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("definitions are plain data")
}

impl Catalog {
    /// Whether there was anything to load.
    pub(super) fn load(&mut self, storage: &mut impl Storage) -> io::Result<bool> {
        let next_id_key = encode(&Key::NextId);
        let mut found = false;
        storage.scan(|key, value| {
            found = true;
            if key == next_id_key {
                self.next_id = postcard::from_bytes(value).map_err(io::Error::other)?;
                return Ok(());
            }
            let change =
                Change::Add(match postcard::from_bytes(value).map_err(io::Error::other)? {
                    Entity::Queue(def) => Entity::Queue(self.place((*def).clone(), None)),
                    Entity::Exchange(def) => Entity::Exchange(self.with_policy((*def).clone())),
                    other => other,
                });
            self.apply(&change);
            self.changes.push(change);
            Ok(())
        })?;
        Ok(found)
    }

    pub(super) fn note_write(&mut self, change: &Change) {
        let entity = match change {
            // What comes from policies is found anew at each start.
            Change::Replace { new: Entity::Queue(_) | Entity::Exchange(_), .. } => return,
            Change::Add(entity) | Change::Remove(entity) | Change::Replace { new: entity, .. } => {
                entity
            }
        };
        let has_exchange = |id| self.topology.exchange(id).is_some_and(|def| def.durable);
        let (key, is_stored) = match entity {
            Entity::Vhost(def) => (Key::Vhost(&def.name), true),
            Entity::User(def) => (Key::User(&def.name), true),
            Entity::Permission(def) => (Key::Permission(&def.vhost, &def.user), true),
            Entity::TopicPermission(def) => {
                (Key::TopicPermission(&def.vhost, &def.user, &def.exchange), true)
            }
            Entity::Policy(def) => (Key::Policy(&def.vhost, def.is_operator, &def.name), true),
            Entity::Parameter(def) => (Key::Parameter(&def.name), true),
            Entity::Exchange(def) => (Key::Exchange(def.id), def.durable),
            Entity::Queue(def) => (Key::Queue(def.id), def.is_stored()),
            Entity::Binding(def) => {
                let has_destination = match def.destination {
                    Destination::Queue(id) => {
                        self.topology.queue(id).is_some_and(|it| it.is_stored())
                    }
                    Destination::Exchange(id) => has_exchange(id),
                };
                (Key::Binding(def), has_exchange(def.source) && has_destination)
            }
        };
        if is_stored {
            let value = (!matches!(change, Change::Remove(_))).then(|| encode(entity));
            self.writes.push(Write { key: encode(&key), value });
        }
    }

    pub(super) fn commit(&mut self, storage: &mut impl Storage) -> io::Result<()> {
        if self.writes.is_empty() {
            return Ok(());
        }
        self.writes.push(Write { key: encode(&Key::NextId), value: Some(encode(&self.next_id)) });
        storage.commit(&std::mem::take(&mut self.writes))
    }
}
