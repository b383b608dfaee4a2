//! The durable part of the topology, as keys and values.

use std::io;

use serde::Serialize;

use crate::base::ids::{ExchangeId, Name, QueueId};
use crate::topology::{BindingDef, Change, Destination, Entity, QueueDef, Topology};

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
    Membership,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("definitions are plain data")
}

/// A value begins with this and its version. No value of format 1 does, because each begins with a
/// number, and postcard never spells zero in two bytes.
const VERSION_MARK: [u8; 2] = [0x80, 0];
/// To add a field to a definition, raise this, and have [`decode_value`] read the earlier versions
/// as types without the field. Values need no rewrite. A binding's key must keep its bytes.
///
/// Version 2 has added `max_stored_bytes` to a vhost, and version 3 `is_traced`.
const VALUE_VERSION: u8 = 3;

fn versioned(fields: &[u8]) -> Vec<u8> {
    [&VERSION_MARK[..], &[VALUE_VERSION], fields].concat()
}

fn decode_value<T>(value: &[u8], decode: fn(u8, &[u8]) -> postcard::Result<T>) -> io::Result<T> {
    // A value of format 1 has no mark, and the fields of version 1.
    match value.strip_prefix(&VERSION_MARK).and_then(<[u8]>::split_first).unwrap_or((&1, value)) {
        (&version @ 1..=VALUE_VERSION, fields) => decode(version, fields).map_err(io::Error::other),
        (version, _) => Err(io::Error::other(format!(
            "it has a definition of version {version}, and this leveret reads only up to \
             {VALUE_VERSION}; use a newer one"
        ))),
    }
}

/// A retired queue is followed by the time of its end. A queue of a cluster is instead followed by
/// the mark, that time if it has one, its group and its owner.
fn encode_entity(entity: &Entity) -> Vec<u8> {
    match entity {
        Entity::Queue(def) if !def.shard.is_local() => {
            let home = encode(&(def.retired_ms, def.shard, def.owner));
            [&encode(entity)[..], &VERSION_MARK, &home].concat()
        }
        Entity::Queue(def) => {
            [encode(entity), def.retired_ms.iter().flat_map(encode).collect()].concat()
        }
        _ => encode(entity),
    }
}

fn decode_id(_version: u8, value: &[u8]) -> postcard::Result<u64> {
    postcard::from_bytes(value)
}

fn decode_entity(version: u8, value: &[u8]) -> postcard::Result<Entity> {
    // A vhost is the first variant, and the field that it lacks is its last. A zero is both a
    // `None` and a `false`.
    if let (1 | 2, [0, ..]) = (version, value) {
        return decode_entity(version + 1, &[value, &[0]].concat());
    }
    Ok(match postcard::take_from_bytes(value)? {
        (Entity::Queue(def), rest) if rest.starts_with(&VERSION_MARK) => {
            let (retired_ms, shard, owner) = postcard::from_bytes(&rest[VERSION_MARK.len()..])?;
            Entity::Queue(QueueDef { retired_ms, shard, owner, ..(*def).clone() }.into())
        }
        (Entity::Queue(def), rest @ [_, ..]) => {
            Entity::Queue(def.retired(postcard::from_bytes(rest)?).into())
        }
        (entity, _) => entity,
    })
}

/// An entity as it is stored, which is also how it travels between nodes.
pub(super) fn to_value(entity: &Entity) -> Vec<u8> {
    versioned(&encode_entity(entity))
}

pub(super) fn from_value(value: &[u8]) -> io::Result<Entity> {
    decode_value(value, decode_entity)
}

/// One stored entry, decoded.
pub(super) enum Record {
    /// The id that the next queue or exchange gets.
    NextId(u64),
    Entity(Entity),
    /// What a node of a cluster keeps beside the definitions.
    Membership(Vec<u8>),
}

/// Hands `visit` every record, each entity after those that it refers to.
pub(super) fn scan(storage: &mut impl Storage, mut visit: impl FnMut(Record)) -> io::Result<()> {
    let (next_id_key, membership_key) = (encode(&Key::NextId), encode(&Key::Membership));
    storage.scan(|key, value| {
        let record = if key == next_id_key {
            decode_value(value, decode_id).map(Record::NextId)
        } else if key == membership_key {
            decode_value(value, |_, fields| Ok(fields.to_vec())).map(Record::Membership)
        } else {
            from_value(value).map(Record::Entity)
        };
        record.map(&mut visit)
    })
}

pub(super) fn write_next_id(id: u64) -> Write {
    Write { key: encode(&Key::NextId), value: Some(versioned(&encode(&id))) }
}

pub(super) fn write_membership(fields: &[u8]) -> Write {
    Write { key: encode(&Key::Membership), value: Some(versioned(fields)) }
}

/// What tells an entity from all others.
pub(super) fn key_of(entity: &Entity) -> Vec<u8> {
    encode(&match entity {
        Entity::Vhost(def) => Key::Vhost(&def.name),
        Entity::User(def) => Key::User(&def.name),
        Entity::Permission(def) => Key::Permission(&def.vhost, &def.user),
        Entity::TopicPermission(def) => Key::TopicPermission(&def.vhost, &def.user, &def.exchange),
        Entity::Policy(def) => Key::Policy(&def.vhost, def.is_operator, &def.name),
        Entity::Parameter(def) => Key::Parameter(&def.name),
        Entity::Exchange(def) => Key::Exchange(def.id),
        Entity::Queue(def) => Key::Queue(def.id),
        Entity::Binding(def) => Key::Binding(def),
    })
}

/// Whether a single broker keeps the entity over a restart.
pub(super) fn is_durable(entity: &Entity, topology: &Topology) -> bool {
    let is_durable = |id| topology.exchange(id).is_some_and(|def| def.durable);
    match entity {
        Entity::Exchange(def) => def.durable,
        Entity::Queue(def) => def.is_stored(),
        Entity::Binding(def) => {
            is_durable(def.source)
                && match def.destination {
                    Destination::Queue(id) => topology.queue(id).is_some_and(|it| it.is_stored()),
                    Destination::Exchange(id) => is_durable(id),
                }
        }
        _ => true,
    }
}

/// The write that stores a change, if its entity `is_stored`.
pub(super) fn write_for(change: &Change, is_stored: impl Fn(&Entity) -> bool) -> Option<Write> {
    let entity = match change {
        // Only their policies have changed, and those are matched again at each start.
        Change::Replace { new: Entity::Queue(_) | Entity::Exchange(_), .. }
            if change.retirement().is_none() =>
        {
            return None;
        }
        Change::Add(entity) | Change::Remove(entity) | Change::Replace { new: entity, .. } => {
            entity
        }
        Change::Author(_) | Change::DecidedHere(_) => return None,
    };
    is_stored(entity).then(|| {
        let value = (!matches!(change, Change::Remove(_))).then(|| to_value(entity));
        Write { key: key_of(entity), value }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_read_with_its_version_or_as_format_1_wrote_it() {
        assert_eq!(versioned(&encode(&7u64)), [0x80, 0, 3, 7]);
        for id in [0, 1, 127, 128, 256, 1 << 14, u64::MAX] {
            for value in [encode(&id), versioned(&encode(&id))] {
                assert_eq!(decode_value(&value, decode_id).unwrap(), id);
            }
        }
    }

    #[test]
    fn a_vhost_of_version_1_keeps_its_limits_and_has_no_quota() {
        let fields = b"\0\x01/\0\0\0\0\x01\x07\x01\x08";
        for value in [fields.to_vec(), [&VERSION_MARK[..], &[1], fields].concat()] {
            let Entity::Vhost(def) = decode_value(&value, decode_entity).unwrap() else { panic!() };
            let limits = (def.max_connections, def.max_queues, def.max_stored_bytes);
            assert_eq!(limits, (Some(7), Some(8), None));
        }
    }

    #[test]
    fn a_value_of_a_later_version_is_refused_and_not_misread() {
        let refusal = decode_value(&[0x80, 0, VALUE_VERSION + 1, 7], decode_id).unwrap_err();
        assert!(refusal.to_string().contains("use a newer one"));
    }
}
