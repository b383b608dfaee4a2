//! The events that tell of changes to the topology.
//!
//! Every shard applies every change, and tells only the queues that it runs itself. So each queue
//! hears of each change once, and in the catalog's order.
//!
//! A replicated queue runs nowhere while its leader changes. It is told instead by the first shard of
//! the node that has decided on the change, whose stream to it outlasts that.

use super::event::Event;
use super::notices::Cause;
use crate::base::ids::{QueueAddr, ShardId};
use crate::message::{TableBuf, Value};
use crate::session::Context;
use crate::topology::{
    BindingDef, Change, Destination, Entity, ExchangeDef, PolicyDef, QueueDef, Topology, UserDef,
    VhostDef,
};

/// How a shard stands to a queue.
pub enum Relation {
    Runs,
    Replicated,
    None,
}

/// For a change that the shard has just applied.
pub fn announce(change: &Change, relation: impl Fn(QueueAddr) -> Relation, cx: &mut Context) {
    let tells_replicated = cx.observer.is_decided_here && cx.outbox.shard() == ShardId(0);
    let is_told = |&queue: &QueueAddr| match relation(queue) {
        Relation::Runs => true,
        Relation::Replicated => tells_replicated,
        Relation::None => false,
    };
    let topology = &cx.routing.topology;
    let events = match change {
        Change::Add(entity) => added(entity, topology),
        Change::Remove(entity) => removed(entity, topology).into_iter().collect(),
        Change::Replace { old, new } => replaced(old, new, topology),
        Change::Author(_) | Change::DecidedHere(_) => return,
    };
    for event in events {
        let event = event.by(cx.observer.author.as_ref());
        event.publish_to(Cause::Topology, is_told, cx);
    }
}

fn named(key: &'static str, vhost: &[u8], name: &[u8]) -> Event {
    Event::new(key).text("vhost", vhost).text("name", name)
}

fn queue(key: &'static str, def: &QueueDef) -> Event {
    named(key, &def.vhost, &def.name).text("type", format!("rabbit_{}_queue", def.kind.name()))
}

fn queue_created(def: &QueueDef) -> Event {
    queue("queue.created", def)
        .flag("durable", def.durable)
        .flag("auto_delete", def.auto_delete)
        .flag("exclusive", def.owner.is_some())
        .table("arguments", &def.arguments)
}

fn exchange_created(def: &ExchangeDef) -> Event {
    named("exchange.created", &def.vhost, &def.name)
        .text("type", def.type_name())
        .flag("durable", def.durable)
        .flag("auto_delete", def.auto_delete)
        .flag("internal", def.internal)
        .text("policy", def.policies.policy.as_ref().map_or(&[][..], |it| &it.name))
        .table("arguments", &def.arguments)
}

/// Both ends outlive a binding.
fn binding(key: &'static str, def: &BindingDef, topology: &Topology) -> Option<Event> {
    let source = topology.exchange(def.source)?;
    let (kind, destination) = match def.destination {
        Destination::Queue(id) => ("queue", &topology.queue(id)?.name),
        Destination::Exchange(id) => ("exchange", &topology.exchange(id)?.name),
    };
    let event = Event::new(key)
        .text("vhost", &*source.vhost)
        .text("source_name", &*source.name)
        .text("source_kind", "exchange")
        .text("destination_name", &**destination)
        .text("destination_kind", kind)
        .text("routing_key", &*def.key);
    Some(event.table("arguments", &def.arguments))
}

fn with_rule(event: Event, def: &PolicyDef) -> Event {
    event
        .text("pattern", def.pattern.as_str())
        .text("apply-to", def.apply_to.name())
        .number("priority", def.priority)
        .table("definition", &def.definition)
}

fn policy_key(def: &PolicyDef, is_set: bool) -> &'static str {
    match (def.is_operator, is_set) {
        (false, true) => "policy.set",
        (false, false) => "policy.cleared",
        (true, true) => "operator.policy.set",
        (true, false) => "operator.policy.cleared",
    }
}

fn global_parameter(key: &'static str, name: &[u8]) -> Event {
    Event::new(key).text("component", "global").text("name", name)
}

fn user(key: &'static str, def: &UserDef) -> Event {
    Event::new(key).text("name", &*def.name)
}

fn tags_set(def: &UserDef) -> Event {
    user("user.tags.set", def).texts("tags", &def.tags)
}

fn limits(def: &VhostDef) -> TableBuf {
    let all = [
        ("max-connections", def.max_connections),
        ("max-queues", def.max_queues),
        ("max-stored-bytes", def.max_stored_bytes),
    ];
    let mut table = TableBuf::default();
    table.extend(
        all.into_iter()
            .filter_map(|(name, it)| Some((name.as_bytes(), Value::I64(it?.cast_signed())))),
    );
    table
}

fn limits_changed(old: &VhostDef, new: &VhostDef) -> Option<Event> {
    let limits = Some(limits(new)).filter(|it| *it != limits(old))?;
    let key =
        if limits.as_table().is_empty() { "vhost.limits.cleared" } else { "vhost.limits.set" };
    let event = named(key, &new.name, b"limits");
    Some(
        limits
            .as_table()
            .iter()
            .fold(event, |event, (name, value)| event.with(&String::from_utf8_lossy(name), value)),
    )
}

fn added(entity: &Entity, topology: &Topology) -> Vec<Event> {
    let event = match entity {
        Entity::Vhost(def) => {
            let created = Event::new("vhost.created")
                .text("name", &*def.name)
                .text("description", &def.description)
                .texts("tags", &def.tags)
                .flag("tracing", def.is_traced);
            return [created]
                .into_iter()
                .chain(limits_changed(&VhostDef::default(), def))
                .collect();
        }
        Entity::User(def) => return vec![user("user.created", def), tags_set(def)],
        Entity::Permission(def) => Event::new("permission.created")
            .text("vhost", &*def.vhost)
            .text("user", &*def.user)
            .text("configure", def.configure.as_str())
            .text("write", def.write.as_str())
            .text("read", def.read.as_str()),
        Entity::TopicPermission(def) => Event::new("topic.permission.created")
            .text("vhost", &*def.vhost)
            .text("user", &*def.user)
            .text("exchange", &*def.exchange)
            .text("write", def.write.as_str())
            .text("read", def.read.as_str()),
        Entity::Policy(def) => with_rule(named(policy_key(def, true), &def.vhost, &def.name), def),
        // Its value is left out, as tools keep secrets there.
        Entity::Parameter(def) => global_parameter("parameter.set", &def.name),
        Entity::Exchange(def) => exchange_created(def),
        Entity::Queue(def) => return Vec::from_iter(def.is_listed().then(|| queue_created(def))),
        Entity::Binding(def) => return Vec::from_iter(binding("binding.created", def, topology)),
    };
    vec![event]
}

fn removed(entity: &Entity, topology: &Topology) -> Option<Event> {
    Some(match entity {
        Entity::Vhost(def) => Event::new("vhost.deleted").text("name", &*def.name),
        Entity::User(def) => user("user.deleted", def),
        Entity::Permission(def) => {
            Event::new("permission.deleted").text("vhost", &*def.vhost).text("user", &*def.user)
        }
        Entity::TopicPermission(def) => Event::new("topic.permission.deleted")
            .text("vhost", &*def.vhost)
            .text("user", &*def.user)
            .text("exchange", &*def.exchange),
        Entity::Policy(def) => named(policy_key(def, false), &def.vhost, &def.name),
        Entity::Parameter(def) => global_parameter("parameter.cleared", &def.name),
        Entity::Exchange(def) => named("exchange.deleted", &def.vhost, &def.name),
        Entity::Queue(def) => def.is_listed().then(|| queue("queue.deleted", def))?,
        Entity::Binding(def) => binding("binding.deleted", def, topology)?,
    })
}

fn replaced(old: &Entity, new: &Entity, topology: &Topology) -> Vec<Event> {
    match (old, new) {
        (Entity::Vhost(old), Entity::Vhost(new)) => Vec::from_iter(limits_changed(old, new)),
        (Entity::User(old), Entity::User(new)) => {
            let hash = new.password.salted_hash();
            let key =
                if hash.is_empty() { "user.password.cleared" } else { "user.password.changed" };
            let password = (hash != old.password.salted_hash()).then(|| user(key, new));
            password.into_iter().chain((new.tags != old.tags).then(|| tags_set(new))).collect()
        }
        // To clients a queue is deleted when it is retired.
        (_, Entity::Queue(def)) if def.is_retired() => Vec::from_iter(removed(old, topology)),
        (_, Entity::Queue(def)) => {
            vec![match def.policies.policy.as_ref().or(def.policies.operator.as_ref()) {
                Some(policy) => with_rule(queue("queue.policy.updated", def), policy),
                None => queue("queue.policy.cleared", def),
            }]
        }
        (_, Entity::Exchange(_)) => Vec::new(),
        _ => added(new, topology),
    }
}
