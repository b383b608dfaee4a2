//! An operator's edits, which are made all together or not at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::definitions::Definitions;
use super::{declare, delete};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::command::{Edit, EditRefusal};
use crate::topology::{
    Change, Entity, ExchangeDef, HashAlgorithm, NamedBy, Password, PermissionDef, QueueKind,
    UserDef, VhostDef, VhostDefaults,
};

/// What the operator's configuration says to the catalog.
pub struct Defaults {
    /// The administrator that a new catalog starts with, if any, then its password and the first
    /// vhost.
    pub user: Option<Name>,
    pub password: Vec<u8>,
    pub vhost: Name,
    /// The salt for that password. It is random, except in a simulation.
    pub salt: [u8; 4],
    /// The default queue type of the vhosts that set none.
    pub queue_type: QueueKind,
    pub of_vhosts: VhostDefaults,
}

impl Default for Defaults {
    fn default() -> Self {
        let (user, password) = (Some(UserDef::GUEST.into()), UserDef::GUEST.into());
        Self {
            user,
            password,
            vhost: "/".into(),
            salt: [0; 4],
            queue_type: QueueKind::Classic,
            of_vhosts: VhostDefaults::default(),
        }
    }
}

/// Fills a new catalog. The vhost is made even without a user, because it marks the catalog as
/// seeded: no later start adds a guest user, even if the import that was to follow has failed.
pub(super) fn seed(definitions: &mut Definitions, defaults: &Defaults) {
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
    apply(definitions, &edits).expect("each refers only to those before it");
}

/// Makes `name` an administrator with this password and full access to every vhost.
pub(super) fn restore_administrator(definitions: &mut Definitions, name: Name, password: Password) {
    let mut user = definitions.topology().user(&name).map(|it| (**it).clone()).unwrap_or_default();
    if !user.has_tag(UserDef::ADMINISTRATOR) {
        user.tags.push(UserDef::ADMINISTRATOR.into());
    }
    let user = Entity::User(UserDef { name: name.clone(), password, ..user }.into());
    let full_access =
        |vhost: &Name| Entity::Permission(PermissionDef::full(vhost.clone(), name.clone()).into());
    let permissions = definitions.topology().vhosts().map(|vhost| full_access(&vhost.def.name));
    let edits: Vec<_> = [user].into_iter().chain(permissions).map(Edit::Put).collect();
    apply(definitions, &edits).expect("each refers only to what exists");
}

/// Makes all the edits, or none if one is refused.
pub(super) fn apply(definitions: &mut Definitions, edits: &[Edit]) -> Result<(), EditRefusal> {
    let start = definitions.savepoint();
    let mut with_new_policies = BTreeSet::new();
    for (index, edit) in edits.iter().enumerate() {
        let outcome = match edit {
            Edit::Put(entity) => put(definitions, entity),
            Edit::Delete(entity) => delete_entity(definitions, entity),
            Edit::Bind(request) => declare::binding(definitions, request),
            Edit::Author(_) => Ok(()),
        };
        if let Err(cause) = outcome {
            definitions.roll_back(start);
            return Err(EditRefusal { index: Some(index), cause });
        }
        if let Edit::Put(Entity::Policy(def)) | Edit::Delete(Entity::Policy(def)) = edit {
            with_new_policies.insert(&def.vhost);
        }
    }
    with_new_policies.into_iter().for_each(|vhost| apply_policies(definitions, vhost));
    if let Some(Edit::Author(user)) = edits.last() {
        definitions.attribute(start, Some(user));
    }
    Ok(())
}

fn put(definitions: &mut Definitions, entity: &Entity) -> Result<(), Error> {
    let (vhost, user) = match entity {
        Entity::Exchange(def) if def.is_of_broker() => {
            return declare::exchange_of_broker(definitions, def);
        }
        Entity::Exchange(def) => return declare::exchange(definitions, def),
        // An exported queue may have a name that a broker generated, and keeps it.
        Entity::Queue(def) => {
            let is_generated = def.name.starts_with(b"amq.gen-");
            let named_by = if is_generated { NamedBy::Server } else { NamedBy::Client };
            return declare::queue(definitions, def, named_by).map(drop);
        }
        Entity::Binding(_) => unreachable!("bindings are made by `Edit::Bind`"),
        Entity::Permission(def) => (Some(&def.vhost), Some(&def.user)),
        Entity::TopicPermission(def) => (Some(&def.vhost), Some(&def.user)),
        Entity::Policy(def) => (Some(&def.vhost), None),
        Entity::Vhost(_) | Entity::User(_) | Entity::Parameter(_) => (None, None),
    };
    if let Some(vhost) = vhost {
        definitions.vhost(vhost)?;
    }
    if let Some(user) = user.filter(|it| definitions.topology().user(it).is_none()) {
        return Err(ErrorKind::NotFound.because(format_args!("no user '{user}'")));
    }
    let old = definitions.topology().current(entity);
    definitions.check_room_for_operator(old.as_ref(), entity)?;
    match (old, entity) {
        (Some(old), _) => definitions.change(Change::Replace { old, new: entity.clone() }),
        (None, Entity::Vhost(def)) => {
            for entity in definitions.vhost_defaults().new_vhost(def) {
                definitions.change(Change::Add(entity));
            }
            ExchangeDef::predeclared(&def.name)
                .for_each(|def| declare::add_exchange(definitions, def));
        }
        (None, _) => definitions.change(Change::Add(entity.clone())),
    }
    Ok(())
}

fn delete_entity(definitions: &mut Definitions, entity: &Entity) -> Result<(), Error> {
    let Some(entity) = definitions.topology().current(entity) else { return Ok(()) };
    let dependents: Vec<_> = match &entity {
        Entity::Vhost(def) if def.is_protected => {
            let reason = format!("vhost '{}' is protected from deletion", def.name);
            return Err(ErrorKind::PreconditionFailed.because(reason));
        }
        Entity::Vhost(def) => {
            let vhost = definitions.topology().vhost(&def.name).expect("the vhost was just found");
            let queues = vhost.retired_queue_ids().chain(vhost.queue_ids()).collect();
            let exchanges = vhost.exchange_ids();
            let contents = vhost.permissions_and_policies().collect();
            delete::queues(definitions, queues);
            delete::exchanges(definitions, exchanges);
            contents
        }
        Entity::User(def) => {
            let contents =
                definitions.topology().vhosts().flat_map(|vhost| vhost.permissions_and_policies());
            let names_user = |entity: &Entity| match entity {
                Entity::Permission(it) => it.user == def.name,
                Entity::TopicPermission(it) => it.user == def.name,
                _ => false,
            };
            contents.filter(names_user).collect()
        }
        _ => Vec::new(),
    };
    dependents.into_iter().chain([entity]).for_each(|it| definitions.change(Change::Remove(it)));
    Ok(())
}

/// Replaces each queue and exchange to which other policies now apply.
pub(super) fn apply_policies(definitions: &mut Definitions, vhost: &[u8]) {
    let Some(vhost) = definitions.topology().vhost(vhost) else { return };
    let mut changes = Vec::new();
    for old in vhost.queue_ids().into_iter().filter_map(|id| definitions.topology().queue(id)) {
        let policies = vhost.policies_for_queue(old);
        if policies != old.policies {
            let new = (**old).clone().with_policies(policies);
            changes.push((Entity::Queue(old.clone()), Entity::Queue(new.into())));
        }
    }
    for old in vhost.exchange_ids().into_iter().filter_map(|id| definitions.topology().exchange(id))
    {
        let policies = vhost.policies_for_exchange(old);
        if policies != old.policies {
            let new = Arc::new(ExchangeDef { policies, ..(**old).clone() });
            changes.push((Entity::Exchange(old.clone()), Entity::Exchange(new)));
        }
    }
    changes.into_iter().for_each(|(old, new)| definitions.change(Change::Replace { old, new }));
}
