//! Bindings, with the one that each queue has from the default exchange.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::Deserialize;

use super::exchanges::{self, amqp_name};
use super::flows::{name_of, type_of};
use super::queues;
use crate::admin::api_session::check_arguments;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, ShortText, table, text};
use crate::admin::listing::{Record, fields};
use crate::admin::response::no_content;
use crate::admin::stats::ManagementDb;
use crate::base::ids::{ConnectionAddr, ExchangeId, Name};
use crate::command::BindingRequest;
use crate::routing::erlang_hash;
use crate::session::{self, BindingSpec};
use crate::topology::{BindingDef, Destination, ExchangeDef, QueueDef, Topology};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum DestinationType {
    #[serde(rename = "queue", alias = "q")]
    Queue,
    #[serde(rename = "exchange", alias = "e")]
    Exchange,
}

#[derive(Deserialize)]
pub(super) struct BindingEntry {
    vhost: ShortText,
    source: ShortText,
    destination: ShortText,
    destination_type: DestinationType,
    #[serde(default)]
    routing_key: ShortText,
    #[serde(default)]
    arguments: FieldTable,
}

impl From<BindingEntry> for BindingRequest {
    fn from(entry: BindingEntry) -> Self {
        Self {
            connection: ConnectionAddr::OPERATOR,
            vhost: entry.vhost.0,
            source: amqp_name(&entry.source.0).into(),
            destination: entry.destination.0,
            to_exchange: entry.destination_type == DestinationType::Exchange,
            key: entry.routing_key.0,
            arguments: entry.arguments.0,
            author: None,
        }
    }
}

pub(super) struct Row<'a> {
    pub def: Arc<BindingDef>,
    pub topology: &'a Topology,
}

/// What tells a binding from others between the same ends. Tools build it themselves, or have kept
/// it from RabbitMQ, so it is spelt as there.
fn properties_key(def: &BindingDef) -> String {
    let key = percent_encode(&def.key, ESCAPED).to_string().replace("%20", "+");
    let arguments = def.arguments.as_table();
    if arguments.is_empty() {
        return if key.is_empty() { "~".into() } else { key };
    }
    let hash = erlang_hash::of_table(arguments).to_be_bytes();
    format!("{key}~{}", BASE64_URL_SAFE_NO_PAD.encode(hash))
}

/// How well the key in a path names a binding: 0 is best, and `None` not at all. Some tools escape
/// it once where they should do it twice, and so leave a `+` for a space beside a bare `/`.
fn rank_by_key(def: &BindingDef, given: &str) -> Option<u8> {
    let own = properties_key(def);
    let unescaped = |key: &str| Vec::from_iter(percent_decode_str(&key.replace('+', " ")));
    if own == given {
        Some(0)
    } else if *def.key == *given.as_bytes() && def.arguments.as_table().is_empty() {
        Some(1)
    } else {
        // A `~` that is part of the routing key is escaped, and must not pass for the separator.
        let has_like_end = own.contains('~') == given.contains('~');
        (has_like_end && unescaped(&own) == unescaped(given)).then_some(2)
    }
}

impl Row<'_> {
    fn source(&self) -> &ExchangeDef {
        self.topology.exchange(self.def.source).expect("both ends outlive a binding")
    }
}

impl Record for Row<'_> {
    fields! { |it|
        "vhost" => text(&it.source().vhost),
        "source" => text(&it.source().name),
        "destination" => name_of(it.def.destination, it.topology).map(|name| text(name)),
        "destination_type" => type_of(it.def.destination),
        "routing_key" => text(&it.def.key),
        "arguments" => table(it.def.arguments.as_table()),
        "properties_key" => properties_key(&it.def),
    }
}

/// The binding that every queue has from the default exchange.
fn implicit(source: &ExchangeDef, queue: &QueueDef) -> Arc<BindingDef> {
    BindingDef::new(source.id, Destination::Queue(queue.id), queue.name.clone(), Default::default())
        .into()
}

pub(super) fn from(source: &ExchangeDef, db: &ManagementDb) -> Vec<Arc<BindingDef>> {
    match db.queues.get(&source.vhost).filter(|_| source.name.is_empty()) {
        Some(queues) => queues.values().map(|queue| implicit(source, queue)).collect(),
        None => db.bindings.from(source.id),
    }
}

/// A queue's binding to the default exchange.
fn implicit_to(destination: Destination, db: &ManagementDb) -> Option<Arc<BindingDef>> {
    let queue = if let Destination::Queue(id) = destination { db.topology.queue(id) } else { None };
    queue.and_then(|it| Some(implicit(db.topology.exchange_named(&it.vhost, b"").ok()?, it)))
}

pub(super) fn to(destination: Destination, db: &ManagementDb) -> Vec<Arc<BindingDef>> {
    implicit_to(destination, db).into_iter().chain(db.bindings.to(destination)).collect()
}

pub(super) fn joining(
    source: ExchangeId,
    destination: Destination,
    db: &ManagementDb,
) -> Vec<Arc<BindingDef>> {
    let first = implicit_to(destination, db).filter(|it| it.source == source);
    first.into_iter().chain(db.bindings.between(source, destination)).collect()
}

fn show(call: &Call, find: impl FnOnce(&ManagementDb) -> Vec<Arc<BindingDef>>) -> Outcome {
    let db = call.db();
    call.list(find(&db).into_iter().map(|def| Row { def, topology: &db.topology }))
}

pub(super) async fn list(call: Call) -> Outcome {
    show(&call, |db| exchanges::all(&call, db).into_iter().flat_map(|it| from(it, db)).collect())
}

pub(super) async fn from_exchange(call: Call) -> Outcome {
    let source = exchanges::find(&call)?;
    show(&call, |db| from(&source, db))
}

pub(super) async fn to_exchange(call: Call) -> Outcome {
    let id = exchanges::find(&call)?.id;
    show(&call, |db| to(Destination::Exchange(id), db))
}

pub(super) async fn to_queue(call: Call) -> Outcome {
    let id = queues::find(&call)?.id;
    show(&call, |db| to(Destination::Queue(id), db))
}

/// The bindings between the path's source and destination, and with its key if it has one, the
/// best match first. An end that does not exist has none.
pub(super) fn named(call: &Call, db: &ManagementDb) -> Result<Vec<Arc<BindingDef>>, Failure> {
    let (ends, topology) = (BindingRequest::from(call.entry::<BindingEntry>()?), &db.topology);
    let destination = match ends.to_exchange {
        true => topology
            .exchange_named(&ends.vhost, &ends.destination)
            .map(|it| Destination::Exchange(it.id)),
        false => {
            topology.queue_named(&ends.vhost, &ends.destination).map(|it| Destination::Queue(it.id))
        }
    };
    let source = topology.exchange_named(&ends.vhost, &ends.source);
    let Some((source, destination)) = source.ok().zip(destination.ok()) else {
        return Ok(Vec::new());
    };
    let mut defs = to(destination, db);
    defs.retain(|def| def.source == source.id);
    if let Some(key) = call.parameter("key").map(Name::to_string) {
        defs.retain(|def| rank_by_key(def, &key).is_some());
        defs.sort_by_cached_key(|def| rank_by_key(def, &key));
    }
    Ok(defs)
}

pub(super) async fn between(call: Call) -> Outcome {
    let db = call.db();
    call.list(named(&call, &db)?.into_iter().map(|def| Row { def, topology: &db.topology }))
}

pub(super) async fn get(call: Call) -> Outcome {
    let db = call.db();
    call.one(named(&call, &db)?.into_iter().next().map(|def| Row { def, topology: &db.topology }))
}

fn spec(binding: &BindingRequest) -> BindingSpec<'_> {
    let kind = if binding.to_exchange {
        session::Destination::Exchange
    } else {
        session::Destination::Queue
    };
    let (source, key, arguments) = (&*binding.source, &*binding.key, binding.arguments.as_table());
    BindingSpec { source, destination: kind(&binding.destination), key, arguments }
}

pub(super) async fn post(call: Call) -> Outcome {
    let mut session = call.open_session()?;
    let binding = BindingRequest::from(call.entry::<BindingEntry>()?);
    check_arguments(binding.arguments.as_table())?;
    let request = binding.clone();
    session.request(move |session, client, cx| session.bind(spec(&request), client, cx)).await?;
    // The key depends on neither end.
    let anywhere = Destination::Exchange(Default::default());
    let key = properties_key(&BindingDef::new(
        Default::default(),
        anywhere,
        binding.key,
        binding.arguments.as_table(),
    ));
    let [destination, key] =
        [&*binding.destination, key.as_bytes()].map(|it| percent_encode(it, ESCAPED));
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("{destination}/{key}"))]).into_response())
}

pub(super) async fn delete(call: Call) -> Outcome {
    let mut session = call.open_session()?;
    let def = named(&call, &call.db())?.into_iter().next().ok_or_else(Failure::not_found)?;
    let (key, arguments) = (def.key.clone(), def.arguments.clone());
    let binding = BindingRequest { key, arguments, ..call.entry::<BindingEntry>()?.into() };
    session.request(move |session, client, cx| session.unbind(spec(&binding), client, cx)).await?;
    Ok(no_content())
}
