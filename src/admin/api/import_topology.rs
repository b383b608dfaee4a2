//! What an import does with each exchange, queue and binding. One that exists stays as it is.

use hashbrown::HashSet;

use super::bindings::BindingEntry;
use super::exchanges::ExchangeEntry;
use super::import::Action;
use super::queues::QueueEntry;
use crate::admin::failure::Failure;
use crate::base::ids::{ConnectionAddr, Name};
use crate::command::{BindingRequest, Edit};
use crate::topology::{EVENT_EXCHANGE, Entity, ExchangeDef, QueueDef, Topology};

/// The exchange types of RabbitMQ and its plugins that leveret lacks. Any other is a mistake.
const FOREIGN_TYPES: &[&str] = &[
    "x-recent-history",
    "x-jms-topic",
    "x-federation-upstream",
    "x-message-deduplication",
    "x-lvc",
    "x-rtopic",
];

/// Names, each with its vhost.
type Names = HashSet<(Name, Name)>;

pub(super) struct TopologyImport<'a> {
    topology: &'a Topology,
    /// Whether the file may lack exchanges that it has bindings of. `rabbitmqctl` exports no internal ones.
    may_lack_exchanges: bool,
    /// The exchanges that the file has made so far.
    exchanges: Names,
    /// What the file has and the import leaves out, so that its bindings must be left out too.
    refused_exchanges: Names,
    refused_queues: Names,
}

/// Line ends are dropped from the names that a client gives, so a request to purge or delete what
/// had one in its name would reach something else.
fn check_one_line(name: &[u8]) -> Result<(), Failure> {
    if name.iter().any(|byte| b"\r\n".contains(byte)) {
        return Err(Failure::bad("a name cannot have a line end in it"));
    }
    Ok(())
}

/// For an entry that exists already, and how the two compare.
fn kept(comparison: Result<(), Failure>) -> Action {
    let remark =
        |it: Failure| Action::remark(format!("the one that exists stays as it is: {}", it.reason));
    comparison.map_or_else(remark, |()| Action::default())
}

const RESERVED: &str = "its name begins with amq.";

impl<'a> TopologyImport<'a> {
    pub(super) fn new(topology: &'a Topology, may_lack_exchanges: bool) -> Self {
        let (exchanges, refused_exchanges, refused_queues) = Default::default();
        Self { topology, may_lack_exchanges, exchanges, refused_exchanges, refused_queues }
    }

    /// Whether the exchange is there once the file's vhosts and exchanges are.
    fn has_exchange(&self, vhost: &Name, name: &Name) -> bool {
        self.topology.exchange_named(vhost, name).is_ok()
            || self.exchanges.contains(&(vhost.clone(), name.clone()))
            || ExchangeDef::predeclared(vhost).any(|def| def.name == *name)
    }

    pub(super) fn exchange(&mut self, entry: &ExchangeEntry) -> Result<Action, Failure> {
        let (vhost, spec, kind) = (&entry.vhost.0, entry.declaration(), entry.kind.0.to_string());
        let (name, declared) = (Name::from(spec.name), ExchangeDef::declared(vhost.clone(), &spec));
        let is_reserved = name.is_empty() || name.starts_with(b"amq.");
        if is_reserved && self.has_exchange(vhost, &name) {
            return Ok(Action::default());
        } else if let Ok(current) = self.topology.exchange_named(vhost, &name) {
            return Ok(kept(
                declared.and_then(|def| current.check_redeclared(&def)).map_err(Failure::from),
            ));
        } else if is_reserved || FOREIGN_TYPES.contains(&&*kind) {
            self.refused_exchanges.insert((vhost.clone(), name));
            let lacking = format!("leveret does not have the type {kind}");
            return Ok(Action::left_out(if is_reserved { RESERVED } else { &lacking }));
        }
        check_one_line(&name)?;
        self.exchanges.insert((vhost.clone(), name));
        Ok(Entity::Exchange(declared?.into()).into())
    }

    pub(super) fn queue(&mut self, mut entry: QueueEntry) -> Result<Action, Failure> {
        let (vhost, name) = (entry.vhost.0.clone(), entry.name.0.clone());
        let declared = entry.declaration().and_then(|spec| {
            Ok(QueueDef::declared(vhost.clone(), &spec, ConnectionAddr::OPERATOR)?)
        });
        if let Ok(current) = self.topology.queue_named(&vhost, &name) {
            return Ok(kept(declared.and_then(|def| {
                let kind = if def.takes_default_kind() { current.kind } else { def.kind };
                Ok(current.check_redeclared(&QueueDef { kind, ..def })?)
            })));
        } else if name.starts_with(b"amq.") && !name.starts_with(b"amq.gen-") {
            self.refused_queues.insert((vhost, name));
            return Ok(Action::left_out(RESERVED));
        }
        check_one_line(&name)?;
        Ok(Entity::Queue(declared?.into()).into())
    }

    pub(super) fn binding(&self, entry: BindingEntry) -> Action {
        let binding = Box::new(BindingRequest::from(entry));
        let BindingRequest { vhost, source, destination, to_exchange, key, .. } = &*binding;
        if source.is_empty() && !to_exchange && key == destination {
            return Action::default();
        } else if source.is_empty() {
            return Action::left_out("the default exchange has no bindings but each queue's own");
        } else if !to_exchange
            && self.refused_queues.contains(&(vhost.clone(), destination.clone()))
        {
            return Action::left_out(&format!("so is the queue {destination:?}"));
        }
        let exchanges = [source].into_iter().chain(to_exchange.then_some(destination));
        for end in exchanges.filter(|end| !self.has_exchange(vhost, end)) {
            if **end == *EVENT_EXCHANGE.as_bytes() {
                return Action::left_out("event-exchange does not name this vhost");
            } else if self.refused_exchanges.contains(&(vhost.clone(), end.clone())) {
                return Action::left_out(&format!("so is the exchange {end:?}"));
            } else if end.starts_with(b"amq.rabbitmq.") {
                return Action::left_out(&format!("there is no exchange {end:?}"));
            } else if self.may_lack_exchanges {
                return Action::left_out(&format!(
                    "the file lacks the exchange {end:?}; rabbitmqctl exports no internal exchange, \
                     and RabbitMQ's HTTP API does"
                ));
            }
        }
        Edit::Bind(binding).into()
    }
}
