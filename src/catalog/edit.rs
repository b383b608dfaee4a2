//! An operator's edits, which are made all together or not at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Catalog;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::command::{Edit, EditRefusal};
use crate::topology::{
    Change, Entity, ExchangeDef, HashAlgorithm, Password, PermissionDef, QueueDef, QueueKind,
    QueueSettings, UserDef, VhostDef,
};

/// What the operator's configuration says to the catalog.
pub struct Defaults {
    /// The administrator, if any, its password and the vhost that a new catalog starts with.
    pub user: Option<Name>,
    pub password: Vec<u8>,
    pub vhost: Name,
    /// Random, unless this is a simulation.
    pub salt: [u8; 4],
    /// For the vhosts that name none.
    pub queue_type: QueueKind,
}

impl Default for Defaults {
    fn default() -> Self {
        let (user, password) = (Some(UserDef::GUEST.into()), UserDef::GUEST.into());
        Self { user, password, vhost: "/".into(), salt: [0; 4], queue_type: QueueKind::Classic }
    }
}

pub(super) fn no_vhost(name: &Name) -> Error {
    ErrorKind::NotFound.because(format_args!("no vhost '{name}'"))
}

impl Catalog {
    /// The vhost is made even without a user. It marks the catalog as seeded, so no later start
    /// adds a guest, whatever became of the definitions that were to follow.
    pub(super) fn seed(&mut self, defaults: &Defaults) {
        let Defaults { user, password, vhost, salt, .. } = defaults;
        let mut entities =
            vec![Entity::Vhost(VhostDef { name: vhost.clone(), ..VhostDef::default() }.into())];
        if let Some(user) = user {
            let password = Password::new(HashAlgorithm::default(), password, *salt);
            let tags = vec![UserDef::ADMINISTRATOR.into()];
            let def = UserDef { name: user.clone(), password, tags, ..UserDef::default() };
            let permission = PermissionDef::full(vhost.clone(), user.clone());
            entities.extend([Entity::User(def.into()), Entity::Permission(permission.into())]);
        }
        let edits: Vec<_> = entities.into_iter().map(Edit::Put).collect();
        self.edit(&edits).expect("each refers only to those before it");
    }

    /// Gives an operator who is locked out a user that may do everything. No shard may be running.
    pub fn restore_administrator(
        &mut self,
        name: Name,
        password: Password,
        storage: &mut impl super::Storage,
    ) -> std::io::Result<()> {
        let mut user = self.topology.user(&name).map(|it| (**it).clone()).unwrap_or_default();
        if !user.has_tag(UserDef::ADMINISTRATOR) {
            user.tags.push(UserDef::ADMINISTRATOR.into());
        }
        let user = Entity::User(UserDef { name: name.clone(), password, ..user }.into());
        let permit = |vhost: &Name| {
            Entity::Permission(PermissionDef::full(vhost.clone(), name.clone()).into())
        };
        let permissions = self.topology.vhosts().map(|vhost| permit(&vhost.def.name));
        let edits: Vec<_> = [user].into_iter().chain(permissions).map(Edit::Put).collect();
        self.edit(&edits).expect("each refers only to what exists");
        self.commit(storage)
    }

    pub(super) fn edit(&mut self, edits: &[Edit]) -> Result<(), EditRefusal> {
        let kept = (self.changes.len(), self.writes.len());
        let mut with_new_policies = BTreeSet::new();
        for (index, edit) in edits.iter().enumerate() {
            let outcome = match edit {
                Edit::Put(entity) => self.put(entity),
                Edit::Delete(entity) => self.delete(entity),
                Edit::Bind(request) => self.bind(request),
            };
            if let Err(cause) = outcome {
                self.undo(kept.0, kept.1);
                return Err(EditRefusal { index: Some(index), cause });
            }
            if let Edit::Put(Entity::Policy(def)) | Edit::Delete(Entity::Policy(def)) = edit {
                with_new_policies.insert(&def.vhost);
            }
        }
        with_new_policies.into_iter().for_each(|vhost| self.apply_policies(vhost));
        Ok(())
    }

    fn put(&mut self, entity: &Entity) -> Result<(), Error> {
        let (vhost, user) = match entity {
            Entity::Exchange(def) => return self.declare_exchange(def),
            // A durable queue that a server once named keeps that name.
            Entity::Queue(def) => {
                return self.declare_queue(def, def.name.starts_with(b"amq.gen-")).map(drop);
            }
            Entity::Binding(_) => unreachable!("an operator names a binding's ends"),
            Entity::Permission(def) => (Some(&def.vhost), Some(&def.user)),
            Entity::TopicPermission(def) => (Some(&def.vhost), Some(&def.user)),
            Entity::Policy(def) => (Some(&def.vhost), None),
            Entity::Vhost(_) | Entity::User(_) | Entity::Parameter(_) => (None, None),
        };
        if let Some(vhost) = vhost.filter(|it| self.topology.vhost(it).is_none()) {
            return Err(no_vhost(vhost));
        }
        if let Some(user) = user.filter(|it| self.topology.user(it).is_none()) {
            return Err(ErrorKind::NotFound.because(format_args!("no user '{user}'")));
        }
        match self.topology.current(entity) {
            Some(old) => self.make(Change::Replace { old, new: entity.clone() }),
            None => {
                self.make(Change::Add(entity.clone()));
                if let Entity::Vhost(def) = entity {
                    ExchangeDef::predeclared(&def.name).for_each(|def| self.add_exchange(def));
                }
            }
        }
        Ok(())
    }

    fn delete(&mut self, entity: &Entity) -> Result<(), Error> {
        let Some(entity) = self.topology.current(entity) else { return Ok(()) };
        let dependents: Vec<_> = match &entity {
            Entity::Vhost(def) if def.is_protected => {
                let reason = format!("vhost '{}' is protected from deletion", def.name);
                return Err(ErrorKind::PreconditionFailed.because(reason));
            }
            Entity::Vhost(def) => {
                let vhost = self.topology.vhost(&def.name).expect("it is current");
                let (queues, exchanges) = (vhost.queue_ids(), vhost.exchange_ids());
                let rules = vhost.rules().collect();
                self.remove_queues(queues);
                self.remove_exchanges(exchanges);
                rules
            }
            Entity::User(def) => {
                let rules = self.topology.vhosts().flat_map(|vhost| vhost.rules());
                let is_its = |rule: &Entity| match rule {
                    Entity::Permission(it) => it.user == def.name,
                    Entity::TopicPermission(it) => it.user == def.name,
                    _ => false,
                };
                rules.filter(is_its).collect()
            }
            _ => Vec::new(),
        };
        dependents.into_iter().chain([entity]).for_each(|it| self.make(Change::Remove(it)));
        Ok(())
    }

    /// Replaces each queue and exchange to which other policies now apply.
    fn apply_policies(&mut self, vhost: &[u8]) {
        let Some(vhost) = self.topology.vhost(vhost) else { return };
        let mut changes = Vec::new();
        for old in vhost.queue_ids().into_iter().filter_map(|id| self.topology.queue(id)) {
            let policies = vhost.policies_for_queue(old);
            if policies != old.policies {
                let mut new = QueueDef { policies, ..(**old).clone() };
                new.settings = QueueSettings::of(&new);
                changes.push((Entity::Queue(old.clone()), Entity::Queue(new.into())));
            }
        }
        for old in vhost.exchange_ids().into_iter().filter_map(|id| self.topology.exchange(id)) {
            let policies = vhost.policies_for_exchange(old);
            if policies != old.policies {
                let new = Arc::new(ExchangeDef { policies, ..(**old).clone() });
                changes.push((Entity::Exchange(old.clone()), Entity::Exchange(new)));
            }
        }
        changes.into_iter().for_each(|(old, new)| self.make(Change::Replace { old, new }));
    }

    /// The changes that lead from nothing to the present topology.
    pub fn snapshot(&self) -> Vec<Change> {
        let bindings = self.bindings.iter().cloned().map(Entity::Binding);
        self.topology.entities().chain(bindings).map(Change::Add).collect()
    }
}
