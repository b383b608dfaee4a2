//! The rules for declaring queues, exchanges and bindings. A refusal has changed nothing.

use super::definitions::Definitions;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ExchangeId, QueueId};
use crate::command::{BindingRequest, DeclaredQueue};
use crate::topology::{
    BindingDef, Change, Destination, Entity, ExchangeDef, NamedBy, QueueDef, TRACE_EXCHANGE,
    Topology,
};

pub(super) fn queue(
    definitions: &mut Definitions,
    def: &QueueDef,
    named_by: NamedBy,
) -> Result<DeclaredQueue, Error> {
    let vhost = definitions.vhost(&def.vhost)?;
    let current = definitions.topology().queue_named(&def.vhost, &def.name).ok();
    let mut def = def.clone();
    if def.takes_default_kind() && named_by == NamedBy::Client {
        let default = definitions.default_queue_type(vhost);
        // A declaration that made a queue goes on matching it, whatever the default is by now.
        def.kind = current.filter(|it| it.takes_default_kind()).map_or(default, |it| it.kind);
    }
    if let Some(current) = current {
        current.check_redeclared(&def)?;
        return Ok(DeclaredQueue {
            queue: current.addr(),
            name: current.name.clone(),
            is_new: false,
        });
    }
    if let Some(limit) = vhost.def.max_queues.filter(|&it| vhost.queue_count() as u64 >= it) {
        return Err(ErrorKind::PreconditionFailed.because(format_args!(
            "cannot declare queue '{}': queue limit in vhost '{}' ({limit}) is reached",
            def.name, def.vhost
        )));
    }
    if named_by == NamedBy::Client {
        def.resource().check_unreserved()?;
    }
    def.check_new(named_by)?;
    definitions.check_room(def.resource())?;
    def.id = QueueId(definitions.new_id());
    def.shard = definitions.place(&def, named_by);
    let declared = DeclaredQueue { queue: def.addr(), name: def.name.clone(), is_new: true };
    add_queue(definitions, def);
    Ok(declared)
}

fn add_queue(definitions: &mut Definitions, def: QueueDef) {
    let def = definitions.queue_with_policies(def);
    definitions.change(Change::Add(Entity::Queue(def.into())));
}

pub(super) fn exchange(definitions: &mut Definitions, def: &ExchangeDef) -> Result<(), Error> {
    definitions.vhost(&def.vhost)?;
    ExchangeDef::check_not_default(&def.name)?;
    if let Ok(current) = definitions.topology().exchange_named(&def.vhost, &def.name) {
        return current.check_redeclared(def);
    }
    def.resource().check_unreserved()?;
    definitions.check_room(def.resource())?;
    add_exchange(definitions, def.clone());
    Ok(())
}

/// Adds one of the broker's own exchanges, if its vhost lacks it.
pub(super) fn exchange_of_broker(
    definitions: &mut Definitions,
    def: &ExchangeDef,
) -> Result<(), Error> {
    definitions.vhost(&def.vhost)?;
    if definitions.topology().exchange_named(&def.vhost, &def.name).is_err() {
        add_exchange(definitions, def.clone());
    }
    Ok(())
}

/// Adds an exchange without checks, and its hidden queue if it delays or deduplicates.
pub(super) fn add_exchange(definitions: &mut Definitions, mut def: ExchangeDef) {
    def.id = ExchangeId(definitions.new_id());
    if def.delayed || def.deduplicates() {
        let (id, hidden) = (QueueId(definitions.new_id()), QueueDef::holding_for(&def));
        let shard = definitions.place(&hidden, NamedBy::Client);
        add_queue(definitions, QueueDef { id, shard, ..hidden });
        def.hidden_queue = Some(id);
    }
    let def = definitions.exchange_with_policies(def);
    definitions.change(Change::Add(Entity::Exchange(def.into())));
}

pub(super) fn binding(
    definitions: &mut Definitions,
    request: &BindingRequest,
) -> Result<(), Error> {
    // A vhost that an earlier version has stored lacks this exchange until it is wanted.
    let start = definitions.savepoint();
    if *request.source == *TRACE_EXCHANGE.as_bytes() {
        exchange_of_broker(definitions, &ExchangeDef::of_broker(&request.vhost, TRACE_EXCHANGE))?;
    }
    add_binding(definitions, request).inspect_err(|_| _ = definitions.roll_back(start))
}

fn add_binding(definitions: &mut Definitions, request: &BindingRequest) -> Result<(), Error> {
    let (binding, source) = resolve_binding(definitions.topology(), request)?;
    source.kind.check_binding(&binding.key, binding.arguments.as_table())?;
    source.check_destination(match binding.destination {
        Destination::Queue(id) => definitions.topology().queue(id).map(|it| it.kind),
        Destination::Exchange(_) => None,
    })?;
    if !definitions.bindings().contains(&binding) {
        definitions.check_room(format_args!("a binding of {}", source.resource()))?;
        definitions.change(Change::Add(Entity::Binding(binding.into())));
    }
    Ok(())
}

/// Looks up both ends of a binding by their names. Returns the binding and its source exchange.
pub(super) fn resolve_binding<'a>(
    topology: &'a Topology,
    request: &BindingRequest,
) -> Result<(BindingDef, &'a ExchangeDef), Error> {
    let BindingRequest { vhost, source, destination, key, arguments, .. } = request;
    ExchangeDef::check_not_default(source)?;
    if request.to_exchange {
        ExchangeDef::check_not_default(destination)?;
    }
    let source = topology.exchange_named(vhost, source)?;
    let destination = if request.to_exchange {
        Destination::Exchange(topology.exchange_named(vhost, destination)?.id)
    } else {
        let queue = topology.queue_named(vhost, destination)?;
        queue.check_access(request.connection)?;
        Destination::Queue(queue.id)
    };
    Ok((BindingDef::new(source.id, destination, key.clone(), arguments.as_table()), source))
}
