//! Exporting definitions, in the form that RabbitMQ imports.

use serde_json::{Value, json};

use super::queues::TYPE_ARGUMENT;
use super::{bindings, exchanges, node, parameters, permissions, policies, users, vhosts};
use crate::admin::answer::AnswerWriter;
use crate::admin::call::Call;
use crate::admin::failure::Outcome;
use crate::admin::json::{merged, streamed, table, text};
use crate::admin::listing::Record;
use crate::admin::response::{JSON_HEADERS, written};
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
    let mut header = merged(node::product(), json!({"rabbit_version": RABBITMQ_LEVEL}));
    if let Some(vhost) = vhosts.first().filter(|_| !is_all_vhosts) {
        header["metadata"] = vhosts::metadata(&vhost.def);
    }
    let (header, mut writer) = (header.to_string(), AnswerWriter::new(&call.memory));
    writer.text(header.strip_suffix('}').expect("it is an object").as_bytes());
    let mut section = |name: &str, entries: &mut dyn Iterator<Item = Value>| {
        writer.text(format!(",\"{name}\":").as_bytes());
        writer.json(&streamed(entries.map(|mut entry| {
            if let (Some(entry), false) = (entry.as_object_mut(), is_all_vhosts) {
                entry.remove("vhost");
            }
            entry
        })));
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

    if is_all_vhosts {
        let permissions = vhosts.iter().flat_map(|it| it.permissions.values());
        let topics = vhosts.iter().flat_map(|it| it.topic_permissions.values());
        section("users", &mut topology.users().map(|it| users::record(it)));
        section("vhosts", &mut vhosts.iter().map(|it| vhosts::exported(&it.def)));
        section("permissions", &mut permissions.map(|it| permissions::record(it)));
        section("topic_permissions", &mut topics.map(|it| permissions::topic_record(it)));
        section(
            "global_parameters",
            &mut topology.parameters.values().map(|it| parameters::record(it)),
        );
    }
    section("parameters", &mut vhosts.iter().flat_map(|it| parameters::of_vhost(it)));
    section("policies", &mut policies.map(|it| policies::record(it)));
    section("queues", &mut queues.filter(|it| it.owner.is_none()).map(|it| queue(it)));
    section(
        "exchanges",
        &mut declared.map(|def| pick(exchanges::Row { def, db }, EXCHANGE_FIELDS)),
    );
    section(
        "bindings",
        &mut bindings.map(|def| pick(bindings::Row { def, topology }, BINDING_FIELDS)),
    );
    writer.text(b"}");
    written(JSON_HEADERS, writer)
}
