//! The catalog's copy of all definitions, with the changes that shards have not been sent yet.
//!
//! A change takes effect here at once, so that the next request sees it. Until it is committed it
//! can be rolled back, by applying its inverse.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{fmt, io};

use super::bindings::Bindings;
use super::placement::{Dealer, Homes};
use super::stored::{self, Record, Storage, Write};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, IdMap, Name, QueueId, ShardId};
use crate::base::limits::MIB;
use crate::store::Placement;
use crate::topology::{
    Change, Entity, ExchangeDef, NamedBy, QueueDef, QueueKind, Topology, Vhost, VhostDefaults,
};

pub(super) struct Definitions {
    topology: Topology,
    bindings: Bindings,
    /// The exclusive queues that are not retired, by their owner. No set is empty.
    exclusive: IdMap<ConnectionAddr, BTreeSet<QueueId>>,
    shards: u16,
    default_queue_type: QueueKind,
    vhost_defaults: VhostDefaults,
    /// The memory that the definitions take on all threads together, and its limit.
    weight_bytes: usize,
    weight_max_bytes: usize,
    /// Queues and exchanges draw their ids from this counter. A rollback does not set it back.
    next_id: u64,
    dealer: Dealer,
    /// Set in a cluster, where transient definitions are stored too, as they outlive this node.
    homes: Option<Homes>,
    /// The changes that the shards have not been sent, and the writes that are not committed.
    changes: Vec<Change>,
    writes: Vec<Write>,
}

/// How many changes and writes were pending at one moment.
#[derive(Clone, Copy)]
pub(super) struct Savepoint {
    changes: usize,
    writes: usize,
}

/// Whose catalog a storage holds.
pub(super) enum Found {
    Nothing,
    Single,
    /// With its membership.
    Member(Vec<u8>),
}

impl Definitions {
    pub(super) fn new(shards: u16, default_queue_type: QueueKind) -> Self {
        Self {
            topology: Topology::default(),
            bindings: Bindings::default(),
            exclusive: IdMap::default(),
            shards,
            default_queue_type,
            vhost_defaults: VhostDefaults::default(),
            weight_bytes: 0,
            weight_max_bytes: usize::MAX,
            next_id: 1,
            dealer: Dealer::new(shards),
            homes: None,
            changes: Vec::new(),
            writes: Vec::new(),
        }
    }

    pub(super) fn set_vhost_defaults(&mut self, defaults: VhostDefaults) {
        self.vhost_defaults = defaults;
    }

    pub(super) fn vhost_defaults(&self) -> &VhostDefaults {
        &self.vhost_defaults
    }

    /// Definitions whose queues have groups for their shards.
    pub(super) fn of_cluster(shards: u16, default_queue_type: QueueKind) -> Self {
        Self { homes: Some(Homes::default()), ..Self::new(shards, default_queue_type) }
    }

    /// Adds all that is stored.
    pub(super) fn load(&mut self, storage: &mut impl Storage) -> io::Result<Found> {
        let mut found = Found::Nothing;
        stored::scan(storage, |record| {
            found = Found::Single;
            let entity = match record {
                Record::NextId(id) => return self.next_id = id,
                Record::Membership(bytes) => return found = Found::Member(bytes),
                Record::Entity(Entity::Queue(def)) if self.homes.is_none() => {
                    let shard = self.dealer.next_shard();
                    Entity::Queue(QueueDef { shard, ..Arc::unwrap_or_clone(def) }.into())
                }
                Record::Entity(other) => other,
            };
            let change = Change::Add(self.with_policies(entity));
            self.apply(&change);
            self.changes.push(change);
        })?;
        Ok(found)
    }

    pub(super) fn topology(&self) -> &Topology {
        &self.topology
    }

    pub(super) fn bindings(&self) -> &Bindings {
        &self.bindings
    }

    pub(super) fn vhost(&self, name: &Name) -> Result<&Vhost, Error> {
        let not_found = || ErrorKind::NotFound.because(format_args!("no vhost '{name}'"));
        self.topology.vhost(name).ok_or_else(not_found)
    }

    /// The type of a vhost's queues whose declarations name none.
    pub(super) fn default_queue_type(&self, vhost: &Vhost) -> QueueKind {
        vhost.def.default_queue_type.unwrap_or(self.default_queue_type)
    }

    /// The exclusive queues of a connection, oldest first.
    pub(super) fn exclusive_queues(&self, owner: ConnectionAddr) -> impl Iterator<Item = QueueId> {
        self.exclusive.get(&owner).into_iter().flatten().copied()
    }

    /// The changes that lead from nothing to the present topology.
    pub(super) fn snapshot(&self) -> Vec<Change> {
        self.entities().map(Change::Add).collect()
    }

    /// Each after those that it refers to.
    pub(super) fn entities(&self) -> impl Iterator<Item = Entity> {
        self.topology.entities().chain(self.bindings.iter().cloned().map(Entity::Binding))
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    pub(super) fn set_memory_limit(&mut self, bytes: usize) {
        self.weight_max_bytes = bytes;
    }

    /// Refuses a new queue, exchange or binding once the limit is nearly reached. The rest is left
    /// for an operator, who must still be able to add a user or a policy.
    pub(super) fn check_room(&self, what: impl fmt::Display) -> Result<(), Error> {
        self.check_below(self.weight_max_bytes - (self.weight_max_bytes / 32).min(MIB), what)
    }

    pub(super) fn check_room_for_operator(
        &self,
        old: Option<&Entity>,
        new: &Entity,
    ) -> Result<(), Error> {
        let grows = old.is_none_or(|old| new.content_bytes() > old.content_bytes());
        if grows { self.check_below(self.weight_max_bytes, "more") } else { Ok(()) }
    }

    /// The last definition that is let in may overshoot the limit.
    fn check_below(&self, max_bytes: usize, what: impl fmt::Display) -> Result<(), Error> {
        if self.weight_bytes >= max_bytes {
            return Err(ErrorKind::PreconditionFailed.because(format_args!(
                "definitions take the {max_bytes} bytes that memory-limit gives them: no room for {what}"
            )));
        }
        Ok(())
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    /// Tells recovery what to do with the stored messages of a queue.
    pub(super) fn placement(&self, queue: QueueId) -> Placement {
        match self.topology.queue(queue) {
            Some(def) => Placement::On(def.shard),
            None if queue.0 < self.next_id => Placement::Deleted,
            None => Placement::NeverDeclared,
        }
    }

    pub(super) fn next_id(&self) -> u64 {
        self.next_id
    }

    /// Another node has given out the ids below this.
    pub(super) fn raise_next_id(&mut self, id: u64) {
        self.next_id = self.next_id.max(id);
    }

    pub(super) fn homes_mut(&mut self) -> &mut Homes {
        self.homes.as_mut().expect("these are a cluster's definitions")
    }

    /// Chooses the shard for a new queue. A server-named or exclusive one stays on the shard of the
    /// connection that declares it.
    pub(super) fn place(&mut self, def: &QueueDef, named_by: NamedBy) -> ShardId {
        let stays = named_by == NamedBy::Server || def.owner.is_some();
        match &mut self.homes {
            Some(homes) => {
                let policies = self.topology.vhost(&def.vhost).map(|it| it.policies_for_queue(def));
                homes.place(def, &policies.unwrap_or_default(), stays)
            }
            None if stays => def.shard,
            None => self.dealer.next_shard(),
        }
    }

    fn with_policies(&self, entity: Entity) -> Entity {
        match entity {
            Entity::Queue(def) => {
                Entity::Queue(self.queue_with_policies(Arc::unwrap_or_clone(def)).into())
            }
            Entity::Exchange(def) => {
                Entity::Exchange(self.exchange_with_policies(Arc::unwrap_or_clone(def)).into())
            }
            other => other,
        }
    }

    /// The entity that has the same key as `entity`.
    pub(super) fn current(&self, entity: &Entity) -> Option<Entity> {
        match entity {
            Entity::Queue(def) => self.topology.queue(def.id).cloned().map(Entity::Queue),
            Entity::Exchange(def) => self.topology.exchange(def.id).cloned().map(Entity::Exchange),
            Entity::Binding(def) => self.bindings.contains(def).then(|| entity.clone()),
            _ => self.topology.current(entity),
        }
    }

    /// Adds or replaces an entity that another node has checked.
    pub(super) fn put(&mut self, entity: Entity) {
        let new = self.with_policies(entity);
        self.change(match self.current(&new) {
            Some(old) => Change::Replace { old, new },
            None => Change::Add(new),
        });
    }

    /// Adds the policies that apply to a queue, which are not stored with it.
    pub(super) fn queue_with_policies(&self, mut def: QueueDef) -> QueueDef {
        let vhost = self.topology.vhost(&def.vhost);
        let policies = vhost.map(|it| it.policies_for_queue(&def));
        // One copy of the vhost's name serves all its queues.
        def.vhost = vhost.map_or(def.vhost, |it| it.def.name.clone());
        def.with_policies(policies.unwrap_or_default())
    }

    /// Adds the policy that applies to an exchange, which is not stored with it.
    pub(super) fn exchange_with_policies(&self, def: ExchangeDef) -> ExchangeDef {
        let policies = self.topology.vhost(&def.vhost).map(|it| it.policies_for_exchange(&def));
        ExchangeDef { policies: policies.unwrap_or_default(), ..def }
    }

    /// Makes a change that has been checked.
    pub(super) fn change(&mut self, change: Change) {
        let is_stored =
            |it: &Entity| self.homes.is_some() || stored::is_durable(it, &self.topology);
        self.writes.extend(stored::write_for(&change, is_stored));
        self.apply(&change);
        self.changes.push(change);
    }

    pub(super) fn savepoint(&self) -> Savepoint {
        Savepoint { changes: self.changes.len(), writes: self.writes.len() }
    }

    /// Undoes and returns the changes since the savepoint, of which none may have been committed.
    pub(super) fn roll_back(&mut self, to: Savepoint) -> Vec<Change> {
        let undone = self.changes.split_off(to.changes);
        undone.iter().rev().for_each(|change| self.apply(&change.inverse()));
        self.writes.truncate(to.writes);
        undone
    }

    /// Tells the shards who has asked for the changes since the savepoint.
    pub(super) fn attribute(&mut self, since: Savepoint, author: Option<&Name>) {
        if author.is_some() && self.changes.len() > since.changes {
            self.changes.insert(since.changes, Change::Author(author.cloned()));
            self.changes.push(Change::Author(None));
        }
    }

    pub(super) fn needs_commit(&self) -> bool {
        !self.writes.is_empty()
    }

    /// Stores the durable changes. After an error the caller must roll them back.
    pub(super) fn commit(&mut self, storage: &mut impl Storage) -> io::Result<()> {
        if !self.needs_commit() {
            return Ok(());
        }
        storage.commit(&self.take_writes())
    }

    /// The caller must store them before it sends the changes on.
    pub(super) fn take_writes(&mut self) -> Vec<Write> {
        self.writes.push(stored::write_next_id(self.next_id));
        std::mem::take(&mut self.writes)
    }

    /// Hands over the pending changes, to be sent to the shards.
    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        assert!(!self.needs_commit(), "shards must not learn of a change before it is stored");
        std::mem::take(&mut self.changes)
    }

    fn apply(&mut self, change: &Change) {
        self.topology.apply(change);
        self.bindings.apply(change);
        match change {
            Change::Add(entity) => self.count_in(entity),
            Change::Remove(entity) => self.count_out(entity),
            Change::Replace { old, new } => {
                self.count_out(old);
                self.count_in(new);
            }
            Change::Author(_) | Change::DecidedHere(_) => {}
        }
    }

    fn count_in(&mut self, entity: &Entity) {
        self.weight_bytes += entity.weight_bytes(self.shards.into());
        if let Entity::Queue(def) = entity
            && let Some(owner) = def.owner.filter(|_| !def.is_retired())
        {
            self.exclusive.entry(owner).or_default().insert(def.id);
        }
    }

    fn count_out(&mut self, entity: &Entity) {
        self.weight_bytes -= entity.weight_bytes(self.shards.into());
        if let Entity::Queue(def) = entity
            && let Some(owner) = def.owner
            && let Some(queues) = self.exclusive.get_mut(&owner)
            && queues.remove(&def.id)
            && queues.is_empty()
        {
            self.exclusive.remove(&owner);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_vhost() -> Definitions {
        let mut definitions = Definitions::new(2, QueueKind::Classic);
        definitions.change(Change::Add(Entity::Vhost(Arc::default())));
        definitions
    }

    fn add_queue(definitions: &mut Definitions, def: QueueDef) -> QueueId {
        let id = QueueId(definitions.new_id());
        let def = QueueDef { id, name: id.0.to_string().as_str().into(), ..def };
        definitions.change(Change::Add(Entity::Queue(def.into())));
        id
    }

    #[test]
    fn a_rollback_undoes_all_since_its_savepoint_but_reuses_no_id() {
        let (mut definitions, owner) = (with_vhost(), ConnectionAddr::OPERATOR);
        let (savepoint, weight_bytes) = (definitions.savepoint(), definitions.weight_bytes);
        let id = add_queue(&mut definitions, QueueDef { durable: true, ..QueueDef::default() });
        add_queue(&mut definitions, QueueDef { owner: Some(owner), ..QueueDef::default() });
        assert_eq!((definitions.exclusive_queues(owner).count(), definitions.writes.len()), (1, 2));

        definitions.roll_back(savepoint);
        assert!(definitions.topology().queue(id).is_none() && definitions.exclusive.is_empty());
        assert_eq!((definitions.changes.len(), definitions.writes.len()), (1, 1));
        assert_eq!(definitions.weight_bytes, weight_bytes);
        assert!(matches!(definitions.placement(id), Placement::Deleted));
    }

    #[test]
    fn the_definition_that_passes_the_memory_limit_is_the_last() {
        let mut definitions = with_vhost();
        definitions.set_memory_limit(definitions.weight_bytes + 1000);
        assert!(definitions.check_room("a queue").is_ok());
        add_queue(&mut definitions, QueueDef::default());
        assert!(definitions.check_room("a queue").is_err());
    }

    #[test]
    fn an_operator_has_room_after_clients_and_can_always_replace_with_no_more() {
        let (mut definitions, user) = (with_vhost(), Entity::User(Arc::default()));
        definitions.set_memory_limit(definitions.weight_bytes + 1);
        assert!(definitions.check_room("a queue").is_err());
        assert!(definitions.check_room_for_operator(None, &user).is_ok());
        definitions.change(Change::Add(user.clone()));
        assert!(definitions.check_room_for_operator(None, &user).is_err());
        assert!(definitions.check_room_for_operator(Some(&user), &user).is_ok());
    }
}
