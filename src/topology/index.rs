//! All definitions but the bindings, by name and by id, and the access checks that read them.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;

use super::vhost::sorted;
use super::{
    Change, DEFAULT_EXCHANGE, Entity, ExchangeDef, LoginOrigin, ParameterDef, Password,
    PermissionDef, QueueDef, Resource, Right, TopicPermissionDef, UserDef, Vhost,
};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ExchangeId, Name, QueueId, ShardId};
use crate::base::incremental::IncrementalIdMap;
use crate::routing::Kind;

/// The catalog and every shard each have one. Bindings are kept apart, in the form that each needs:
/// by source and destination in the catalog, and as routers in a shard.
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

    /// In the order of their names.
    pub fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        sorted(self.vhosts.keys()).into_iter().map(|name| &self.vhosts[name])
    }

    /// In the order of their names.
    pub fn users(&self) -> impl Iterator<Item = &Arc<UserDef>> {
        self.users.values()
    }

    pub fn exchange(&self, id: ExchangeId) -> Option<&Arc<ExchangeDef>> {
        self.exchanges.get(&id)
    }

    pub fn queue(&self, id: QueueId) -> Option<&Arc<QueueDef>> {
        self.queues.get(&id)
    }

    pub fn queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.queues.values()
    }

    /// It visits every queue.
    pub fn queues_on(&self, shard: ShardId) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.queues().filter(move |def| def.shard == shard)
    }

    pub fn exchange_named(&self, vhost: &[u8], name: &[u8]) -> Result<&Arc<ExchangeDef>, Error> {
        let id = self.vhost(vhost).and_then(|vhost| vhost.exchange_id(name));
        id.and_then(|id| self.exchanges.get(&id))
            .ok_or_else(|| Resource::exchange(vhost, name).not_found())
    }

    pub fn queue_named(&self, vhost: &[u8], name: &[u8]) -> Result<&Arc<QueueDef>, Error> {
        let addr = self.vhost(vhost).and_then(|vhost| vhost.queue_addr(name));
        let def = addr.and_then(|addr| self.queue(addr.id()));
        def.ok_or_else(|| Resource::queue(vhost, name).not_found())
    }

    /// Every entity but the bindings, each after those that it refers to.
    pub fn entities(&self) -> impl Iterator<Item = Entity> {
        (self.vhosts().map(|vhost| Entity::Vhost(vhost.def.clone())))
            .chain(self.users().cloned().map(Entity::User))
            .chain(self.vhosts().flat_map(Vhost::permissions_and_policies))
            .chain(self.parameters.values().cloned().map(Entity::Parameter))
            .chain(self.exchanges.values().cloned().map(Entity::Exchange))
            .chain(self.queues.values().cloned().map(Entity::Queue))
    }

    /// The entity that now has the same name as `entity`, for the kinds that an operator can
    /// replace.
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

    /// The user with this name and password, or else the reason for the log.
    pub fn log_in(
        &self,
        name: &[u8],
        password: &[u8],
        origin: LoginOrigin,
    ) -> Result<&Arc<UserDef>, &'static str> {
        origin.check(name, Some(password))?;
        // An unknown name costs a hash too, so the time taken does not tell which names exist.
        let (user, none) = (self.user(name), Password::default());
        let is_right = user.map_or(&none, |user| &user.password).matches(password);
        user.filter(|_| is_right).ok_or("invalid credentials")
    }

    /// The user that a verified certificate names, or else the reason for the log.
    pub fn log_in_certified(
        &self,
        name: &[u8],
        origin: LoginOrigin,
    ) -> Result<&Arc<UserDef>, &'static str> {
        origin.check(name, None)?;
        self.user(name).ok_or("its certificate names no user")
    }

    pub fn permission(&self, user: &[u8], vhost: &[u8]) -> Option<&Arc<PermissionDef>> {
        self.vhost(vhost)?.permissions.get(user)
    }

    /// The vhost, if the user may open it.
    pub fn open_vhost(&self, user: &[u8], name: &[u8]) -> Result<&Vhost, Error> {
        let reason = match self.vhost(name) {
            Some(vhost) if vhost.permissions.contains_key(user) || user == UserDef::OWNER => {
                return Ok(vhost);
            }
            Some(Vhost { def, .. }) => {
                format!("access to vhost '{}' refused for user '{}'", def.name, Name::from(user))
            }
            None => format!("vhost {} not found", Name::from(name)),
        };
        Err(ErrorKind::NotAllowed.because(reason))
    }

    /// Whether a limit counts this user's connections to this vhost, or their channels.
    pub fn limits_connections(&self, user: &[u8], vhost: &[u8]) -> bool {
        self.user(user).is_some_and(|it| it.max_connections.or(it.max_channels).is_some())
            || self.vhost(vhost).is_some_and(|it| it.def.max_connections.is_some())
    }

    pub fn check_right(
        &self,
        user: &[u8],
        right: Right,
        mut resource: Resource,
    ) -> Result<(), Error> {
        if resource.name.is_empty() {
            resource.name = DEFAULT_EXCHANGE.as_bytes();
        }
        let pattern = self.permission(user, resource.vhost).map(|permission| match right {
            Right::Configure => &permission.configure,
            Right::Write => &permission.write,
            Right::Read => &permission.read,
        });
        if pattern.is_some_and(|pattern| pattern.matches(resource.name)) || user == UserDef::OWNER {
            return Ok(());
        }
        let (right, user) = (right.name(), Name::from(user));
        Err(ErrorKind::AccessRefused
            .because(format_args!("{right} access to {resource} refused for user '{user}'")))
    }

    /// The user's topic permission for an exchange. Without one, all routing keys are allowed.
    pub fn topic_permission(
        &self,
        user: &Name,
        exchange: &ExchangeDef,
    ) -> Option<&Arc<TopicPermissionDef>> {
        let all = &self.vhost(&exchange.vhost)?.topic_permissions;
        (exchange.kind == Kind::Topic && !all.is_empty())
            .then(|| all.get(&(user.clone(), exchange.name.clone())))?
    }

    pub fn apply(&mut self, change: &Change) {
        if let Some((old, _)) = change.retirement() {
            self.vhost_mut(&old.vhost).remove_queue(old);
        }
        match change {
            Change::Add(entity) | Change::Replace { new: entity, .. } => self.put(entity.clone()),
            Change::Remove(entity) => self.remove(entity),
            Change::Author(_) | Change::DecidedHere(_) => {}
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
                self.vhost_mut(&def.vhost).put_exchange(&def);
                self.exchanges.insert(def.id, def);
            }
            Entity::Queue(def) => {
                self.vhost_mut(&def.vhost).put_queue(&def);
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
                self.vhost_mut(&def.vhost).remove_exchange(def);
                self.exchanges.remove(&def.id);
            }
            Entity::Queue(def) => {
                self.vhost_mut(&def.vhost).remove_queue(def);
                self.queues.remove(&def.id);
            }
            Entity::Binding(_) => {}
        }
    }

    fn vhost_mut(&mut self, name: &[u8]) -> &mut Vhost {
        self.vhosts.get_mut(name).expect("a vhost outlives its contents")
    }
}
