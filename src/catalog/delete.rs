//! The rules for deleting queues, exchanges and bindings, each with all that depends on it.

use std::sync::Arc;

use super::declare::resolve_binding;
use super::definitions::Definitions;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, ExchangeId, QueueId};
use crate::command::BindingRequest;
use crate::topology::{BindingDef, Change, Destination, Entity, ExchangeDef, Resource};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    Always,
    /// Only if the exchange is the source of no binding.
    IfUnused,
}

pub(super) fn queue(definitions: &mut Definitions, id: QueueId) {
    if let Some(def) = definitions.topology().queue(id).cloned() {
        unbind_queue(definitions, id);
        definitions.change(Change::Remove(Entity::Queue(def)));
    }
}

/// Deletes a queue unless it is retired. Only a retired queue itself knows when it may go.
pub(super) fn listed_queue(definitions: &mut Definitions, id: QueueId) {
    if definitions.topology().queue(id).is_some_and(|def| def.is_listed()) {
        queue(definitions, id);
    }
}

/// Takes a queue's name and bindings, and leaves it its id and its logs. It still counts against
/// the memory for definitions, which bounds how many retired queues there can be.
pub(super) fn retire_queue(definitions: &mut Definitions, id: QueueId, at_ms: u64) {
    if let Some(old) = definitions.topology().queue(id).cloned() {
        unbind_queue(definitions, id);
        let new = Entity::Queue(old.retired(at_ms).into());
        definitions.change(Change::Replace { old: Entity::Queue(old), new });
    }
}

fn unbind_queue(definitions: &mut Definitions, id: QueueId) {
    let bindings = definitions.bindings().to(Destination::Queue(id));
    let unused = remove_bindings(definitions, bindings);
    exchanges(definitions, unused);
}

/// Deletes queues that are given oldest first. Routers keep their targets in that order, and so
/// have least to move if the newest are removed first.
pub(super) fn queues(definitions: &mut Definitions, ids: Vec<QueueId>) {
    ids.into_iter().rev().for_each(|id| queue(definitions, id));
}

/// Deletes a connection's exclusive queues, except those with a dead-letter exchange, which it
/// returns. Each of those must first forward its dead letters, and then asks to be removed.
pub(super) fn exclusive_queues(
    definitions: &mut Definitions,
    owner: ConnectionAddr,
) -> Vec<QueueId> {
    let (dead_lettering, others) = definitions.exclusive_queues(owner).partition(|&id| {
        definitions.topology().queue(id).is_some_and(|it| it.settings.dead_lettering.is_some())
    });
    queues(definitions, others);
    dead_lettering
}

/// Deleting an exchange that does not exist succeeds, as in RabbitMQ.
pub(super) fn exchange(
    definitions: &mut Definitions,
    vhost: &[u8],
    name: &[u8],
    condition: Condition,
) -> Result<(), Error> {
    let resource = Resource::exchange(vhost, name);
    ExchangeDef::check_not_default(name)?;
    if resource.check_unreserved().is_err() {
        let reason = format!("deletion of system {resource} not allowed");
        return Err(ErrorKind::AccessRefused.because(reason));
    }
    let Ok(id) = definitions.topology().exchange_named(vhost, name).map(|def| def.id) else {
        return Ok(());
    };
    if condition == Condition::IfUnused && definitions.bindings().is_source(id) {
        return Err(ErrorKind::PreconditionFailed.because(format_args!("{resource} in use")));
    }
    exchanges(definitions, vec![id]);
    Ok(())
}

/// Deletes exchanges, and then the auto-delete exchanges that this leaves without a binding.
pub(super) fn exchanges(definitions: &mut Definitions, mut pending: Vec<ExchangeId>) {
    while let Some(id) = pending.pop() {
        let Some(def) = definitions.topology().exchange(id).cloned() else { continue };
        let outgoing = definitions.bindings().from(id);
        remove_bindings(definitions, outgoing);
        let incoming = definitions.bindings().to(Destination::Exchange(id));
        pending.extend(remove_bindings(definitions, incoming));
        definitions.change(Change::Remove(Entity::Exchange(def.clone())));
        def.hidden_queue.into_iter().for_each(|hidden| queue(definitions, hidden));
    }
}

/// Deleting a binding succeeds even if it, or one of its ends, does not exist.
pub(super) fn binding(
    definitions: &mut Definitions,
    request: &BindingRequest,
) -> Result<(), Error> {
    match resolve_binding(definitions.topology(), request).map(|(binding, _)| binding) {
        Ok(binding) if definitions.bindings().contains(&binding) => {
            let unused = remove_bindings(definitions, vec![binding.into()]);
            exchanges(definitions, unused);
        }
        Err(refusal) if refusal.kind != ErrorKind::NotFound => return Err(refusal),
        _ => {}
    }
    Ok(())
}

/// Returns the auto-delete exchanges that have lost their last binding.
fn remove_bindings(
    definitions: &mut Definitions,
    bindings: Vec<Arc<BindingDef>>,
) -> Vec<ExchangeId> {
    let mut unused = Vec::new();
    // The newest go first, for the reason given at `queues`.
    for binding in bindings.into_iter().rev() {
        let source = binding.source;
        definitions.change(Change::Remove(Entity::Binding(binding)));
        let auto_delete = definitions.topology().exchange(source).is_some_and(|it| it.auto_delete);
        if auto_delete && !definitions.bindings().is_source(source) {
            unused.push(source);
        }
    }
    unused
}
