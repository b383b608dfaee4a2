//! Exporting definitions, in the form that RabbitMQ imports.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::queues::TYPE_ARGUMENT;
use super::{bindings, exchanges, node, parameters, permissions, policies, users, vhosts};
use crate::admin::call::Call;
use crate::admin::failure::Outcome;
use crate::admin::json::{merged, table, text};
use crate::admin::listing::Record;
use crate::admin::response::reply;
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;
use crate::topology::{Destination, QueueDef};

const EXCHANGE_FIELDS: &[&str] =
    &["vhost", "name", "type", "durable", "auto_delete", "internal", "arguments"];
const BINDING_FIELDS: &[&str] =
    &["vhost", "source", "destination", "destination_type", "routing_key", "arguments"];

fn pick(record: impl Record, fields: &[&str]) -> Value {
    fields.iter().map(|&name| (name, record.field(name))).collect()
}

/// The type is spelt out, as the importer may have another default.
fn queue(def: &QueueDef) -> Value {
    json!({
        "vhost": text(&def.vhost),
        "name": text(&def.name),
        "durable": def.durable,
        "auto_delete": def.auto_delete,
        "arguments": merged(table(def.arguments.as_table()), json!({TYPE_ARGUMENT: def.kind.name()})),
    })
}

pub(super) async fn get(call: Call) -> Outcome {
    let (db, is_all_vhosts) = (&*call.db(), call.parameter("vhost").is_none());
    let topology = &db.topology;
    let vhosts: Vec<_> = call.vhosts(topology).collect();
    // Each entry becomes text at once, which takes a tenth of the memory of its tree.
    let section = |entries: &mut dyn Iterator<Item = Value>| {
        let entries = entries.map(|mut entry| {
            if let (Some(entry), false) = (entry.as_object_mut(), is_all_vhosts) {
                entry.remove("vhost");
            }
            raw(&entry)
        });
        raw(&entries.collect::<Vec<_>>())
    };
    let queues =
        vhosts.iter().filter_map(|it| db.queues.get(&it.def.name)).flat_map(|it| it.values());
    let exchanges = exchanges::all(&call, db);
    let declared = exchanges
        .iter()
        .filter(|it| !it.name.is_empty() && it.resource().check_unreserved().is_ok());
    let bindings =
        exchanges.iter().flat_map(|it| db.bindings.from(it.id)).filter(|it| match it.destination {
            Destination::Queue(id) => topology.queue(id).is_some_and(|it| it.owner.is_none()),
            Destination::Exchange(_) => true,
        });
    let policies = vhosts.iter().flat_map(|it| it.policies.values()).filter(|it| !it.is_operator);

    let mut header = merged(node::product(), json!({"rabbit_version": RABBITMQ_LEVEL}));
    let mut sections = vec![
        ("parameters", section(&mut vhosts.iter().flat_map(|it| parameters::of_vhost(it)))),
        ("policies", section(&mut policies.map(|it| policies::record(it)))),
        ("queues", section(&mut queues.filter(|it| it.owner.is_none()).map(|it| queue(it)))),
        (
            "exchanges",
            section(&mut declared.map(|def| pick(exchanges::Row { def, db }, EXCHANGE_FIELDS))),
        ),
        (
            "bindings",
            section(&mut bindings.map(|def| pick(bindings::Row { def, topology }, BINDING_FIELDS))),
        ),
    ];
    if is_all_vhosts {
        let permissions = vhosts.iter().flat_map(|it| it.permissions.values());
        let topics = vhosts.iter().flat_map(|it| it.topic_permissions.values());
        sections.extend([
            ("users", section(&mut topology.users().map(|it| users::record(it)))),
            ("vhosts", section(&mut vhosts.iter().map(|it| vhosts::exported(&it.def)))),
            ("permissions", section(&mut permissions.map(|it| permissions::record(it)))),
            ("topic_permissions", section(&mut topics.map(|it| permissions::topic_record(it)))),
            (
                "global_parameters",
                section(&mut topology.parameters.values().map(|it| parameters::record(it))),
            ),
        ]);
    } else if let Some(vhost) = vhosts.first() {
        header["metadata"] = vhosts::metadata(&vhost.def);
    }
    let header =
        header.as_object().into_iter().flatten().map(|(name, value)| (&**name, raw(value)));
    Ok(reply(&header.chain(sections).collect::<std::collections::BTreeMap<_, _>>()))
}

fn raw(value: &impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("keys are strings")
}
