//! The rules: which changes a request makes, and why it may be refused.

use std::fmt;
use std::sync::Arc;

use super::Catalog;
use super::edit::no_vhost;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ExchangeId, QueueId, ShardId};
use crate::command::{Answer, BindingRequest, Request};
use crate::topology::{
    BindingDef, Change, Destination, Entity, ExchangeDef, QueueDef, QueueSettings, Resource,
};

impl Catalog {
    /// A request that is refused has changed nothing.
    pub(super) fn plan(&mut self, request: &Request) -> Result<Answer, Error> {
        match request {
            Request::DeclareQueue { def, server_named, may_make } => {
                if self.topology.queue_named(&def.vhost, &def.name).is_err() {
                    may_make.clone()?;
                }
                return self.declare_queue(def, *server_named);
            }
            Request::RemoveQueue(id) => self.remove_queue(*id),
            Request::DeclareExchange { def, may_make } => {
                if self.topology.exchange_named(&def.vhost, &def.name).is_err() {
                    may_make.clone()?;
                }
                self.declare_exchange(def)?;
            }
            Request::DeleteExchange { vhost, name, if_unused } => {
                self.delete_exchange(vhost, name, *if_unused)?;
            }
            Request::Bind(request) => self.bind(request)?,
            Request::Unbind(request) => self.unbind(request)?,
        }
        Ok(Answer::Done)
    }

    pub(super) fn make(&mut self, change: Change) {
        self.note_write(&change);
        self.apply(&change);
        self.changes.push(change);
    }

    pub(super) fn apply(&mut self, change: &Change) {
        self.topology.apply(change);
        self.bindings.apply(change);
        match change {
            Change::Add(entity) => self.weight_bytes += entity.weight_bytes(self.applied.len()),
            Change::Remove(entity) => self.weight_bytes -= entity.weight_bytes(self.applied.len()),
            Change::Replace { .. } => {}
        }
        match change {
            Change::Add(Entity::Queue(def)) => {
                if let Some(owner) = def.owner {
                    self.exclusive.entry(owner).or_default().insert(def.id);
                }
            }
            Change::Remove(Entity::Queue(def)) => {
                if let Some(owner) = def.owner
                    && self
                        .exclusive
                        .get_mut(&owner)
                        .is_some_and(|it| it.remove(&def.id) && it.is_empty())
                {
                    self.exclusive.remove(&owner);
                }
            }
            _ => {}
        }
    }

    /// The last definition that it lets in may overshoot.
    fn check_room(&self, what: impl fmt::Display) -> Result<(), Error> {
        if self.weight_bytes >= self.weight_max_bytes {
            return Err(ErrorKind::PreconditionFailed.because(format_args!(
                "queues, exchanges and bindings take the {} bytes that memory-limit gives them: \
                 no room for {what}",
                self.weight_max_bytes
            )));
        }
        Ok(())
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    /// Completes a queue's definition with what is not stored.
    pub(super) fn place(&mut self, mut def: QueueDef, shard: Option<ShardId>) -> Arc<QueueDef> {
        def.shard = shard.unwrap_or_else(|| {
            self.next_shard = (self.next_shard + 1) % self.applied.len() as u16;
            ShardId(self.next_shard)
        });
        def.policies = self
            .topology
            .vhost(&def.vhost)
            .map(|it| it.policies_for_queue(&def))
            .unwrap_or_default();
        def.settings = QueueSettings::of(&def);
        def.into()
    }

    /// The same for an exchange.
    pub(super) fn with_policy(&self, mut def: ExchangeDef) -> Arc<ExchangeDef> {
        def.policies = self
            .topology
            .vhost(&def.vhost)
            .map(|it| it.policies_for_exchange(&def))
            .unwrap_or_default();
        def.into()
    }

    pub(super) fn declare_queue(
        &mut self,
        def: &QueueDef,
        server_named: bool,
    ) -> Result<Answer, Error> {
        let declared = |def: &QueueDef, is_new| Answer::Declared {
            queue: def.addr(),
            name: def.name.clone(),
            is_new,
        };
        let vhost = self.topology.vhost(&def.vhost).ok_or_else(|| no_vhost(&def.vhost))?;
        let current = self.topology.queue_named(&def.vhost, &def.name).ok();
        let mut def = def.clone();
        if def.takes_default_kind() && !server_named {
            let default = vhost.def.default_queue_type.unwrap_or(self.default_queue_type);
            // A declaration that made a queue goes on matching it, whatever the default is by now.
            def.kind = current.filter(|it| it.takes_default_kind()).map_or(default, |it| it.kind);
        }
        if let Some(current) = current {
            return current.check_redeclared(&def).map(|()| declared(current, false));
        }
        if let Some(limit) = vhost.def.max_queues.filter(|&it| vhost.queue_count() as u64 >= it) {
            return Err(ErrorKind::PreconditionFailed.because(format_args!(
                "cannot declare queue '{}': queue limit in vhost '{}' ({limit}) is reached",
                def.name, def.vhost
            )));
        }
        if !server_named {
            def.resource().check_unreserved()?;
        }
        def.check_new(server_named)?;
        self.check_room(def.resource())?;
        let is_private = server_named || def.owner.is_some();
        let def = QueueDef { id: QueueId(self.new_id()), ..def };
        let shard = is_private.then_some(def.shard);
        let def = self.place(def, shard);
        self.make(Change::Add(Entity::Queue(def.clone())));
        Ok(declared(&def, true))
    }

    fn remove_queue(&mut self, id: QueueId) {
        if let Some(def) = self.topology.queue(id).cloned() {
            self.remove_bindings(self.bindings.to(Destination::Queue(id)));
            self.make(Change::Remove(Entity::Queue(def)));
        }
    }

    /// They are given oldest first. Routers keep their targets in that order, and so have least
    /// to move if the newest go first.
    pub(super) fn remove_queues(&mut self, ids: Vec<QueueId>) {
        ids.into_iter().rev().for_each(|id| self.remove_queue(id));
    }

    pub(super) fn declare_exchange(&mut self, def: &ExchangeDef) -> Result<(), Error> {
        self.topology.vhost(&def.vhost).ok_or_else(|| no_vhost(&def.vhost))?;
        ExchangeDef::check_not_default(&def.name)?;
        if let Ok(current) = self.topology.exchange_named(&def.vhost, &def.name) {
            return current.check_redeclared(def);
        }
        def.resource().check_unreserved()?;
        self.check_room(def.resource())?;
        self.add_exchange(def.clone());
        Ok(())
    }

    pub(super) fn add_exchange(&mut self, mut def: ExchangeDef) {
        def.id = ExchangeId(self.new_id());
        if def.delayed || def.deduplicates() {
            let queue = QueueDef { id: QueueId(self.new_id()), ..QueueDef::holding_for(&def) };
            def.holding = Some(queue.id);
            let queue = self.place(queue, None);
            self.make(Change::Add(Entity::Queue(queue)));
        }
        self.make(Change::Add(Entity::Exchange(self.with_policy(def))));
    }

    fn delete_exchange(&mut self, vhost: &[u8], name: &[u8], if_unused: bool) -> Result<(), Error> {
        let resource = Resource::exchange(vhost, name);
        ExchangeDef::check_not_default(name)?;
        if resource.check_unreserved().is_err() {
            let reason = format!("deletion of system {resource} not allowed");
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        let Ok(id) = self.topology.exchange_named(vhost, name).map(|def| def.id) else {
            return Ok(());
        };
        if if_unused && self.bindings.is_source(id) {
            return Err(ErrorKind::PreconditionFailed.because(format_args!("{resource} in use")));
        }
        self.remove_exchanges(vec![id]);
        Ok(())
    }

    /// Removes exchanges, and the auto-delete exchanges that this leaves without a binding.
    pub(super) fn remove_exchanges(&mut self, mut doomed: Vec<ExchangeId>) {
        while let Some(id) = doomed.pop() {
            let Some(def) = self.topology.exchange(id).cloned() else { continue };
            self.unbind_all(self.bindings.from(id));
            doomed.extend(self.unbind_all(self.bindings.to(Destination::Exchange(id))));
            self.make(Change::Remove(Entity::Exchange(def.clone())));
            def.holding.into_iter().for_each(|queue| self.remove_queue(queue));
        }
    }

    fn remove_bindings(&mut self, bindings: Vec<Arc<BindingDef>>) {
        let doomed = self.unbind_all(bindings);
        self.remove_exchanges(doomed);
    }

    /// Returns the auto-delete exchanges that have lost their last binding.
    fn unbind_all(&mut self, bindings: Vec<Arc<BindingDef>>) -> Vec<ExchangeId> {
        let mut doomed = Vec::new();
        // Newest first, as queues are removed.
        for binding in bindings.into_iter().rev() {
            let source = binding.source;
            self.make(Change::Remove(Entity::Binding(binding)));
            let auto_delete = self.topology.exchange(source).is_some_and(|def| def.auto_delete);
            doomed.extend((auto_delete && !self.bindings.is_source(source)).then_some(source));
        }
        doomed
    }

    fn binding(&self, request: &BindingRequest) -> Result<(BindingDef, &ExchangeDef), Error> {
        let BindingRequest { vhost, source, destination, key, arguments, .. } = request;
        ExchangeDef::check_not_default(source)?;
        if request.to_exchange {
            ExchangeDef::check_not_default(destination)?;
        }
        let source = self.topology.exchange_named(vhost, source)?;
        let destination = if request.to_exchange {
            Destination::Exchange(self.topology.exchange_named(vhost, destination)?.id)
        } else {
            let queue = self.topology.queue_named(vhost, destination)?;
            queue.check_access(request.connection)?;
            Destination::Queue(queue.id)
        };
        Ok((BindingDef::new(source.id, destination, key.clone(), arguments.as_table()), source))
    }

    pub(super) fn bind(&mut self, request: &BindingRequest) -> Result<(), Error> {
        let (binding, source) = self.binding(request)?;
        source.kind.check_binding(&binding.key, binding.arguments.as_table())?;
        if !self.bindings.contains(&binding) {
            self.check_room(format_args!("a binding of {}", source.resource()))?;
            self.make(Change::Add(Entity::Binding(binding.into())));
        }
        Ok(())
    }

    fn unbind(&mut self, request: &BindingRequest) -> Result<(), Error> {
        match self.binding(request).map(|(binding, _)| binding) {
            Ok(binding) if self.bindings.contains(&binding) => {
                self.remove_bindings(vec![binding.into()])
            }
            Err(refusal) if refusal.kind != ErrorKind::NotFound => return Err(refusal),
            _ => {}
        }
        Ok(())
    }
}
