//! What feeds a queue or an exchange, and where a queue's dead letters go.

use std::sync::{Arc, MutexGuard};

use serde_json::{Value, json};

use super::{bindings, exchanges, queues};
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::flows::{End, Flows, Link, Via};
use crate::admin::json::text;
use crate::admin::listing::{Record, fields};
use crate::admin::stats::ManagementDb;
use crate::base::ids::Name;
use crate::message::Properties;
use crate::routing::{Binding, Kind, Router, Scratch};
use crate::topology::{BindingDef, Destination, Topology};

const BINDINGS_SHOWN: usize = 5;

/// The queue or the exchange of the path, and the database in which it is. That has its routing
/// tables if any queue has dead letters to route.
pub(super) fn subject(call: &Call) -> Result<(Destination, MutexGuard<'_, ManagementDb>), Failure> {
    let id = match call.path.starts_with("queues") {
        true => Destination::Queue(queues::find(call)?.id),
        false => Destination::Exchange(exchanges::find(call)?.id),
    };
    let mut db = call.db();
    name_of(id, &db.topology).ok_or_else(Failure::not_found)?;
    if db.routing_if_made().is_none()
        && db.listed_queues().any(|it| it.settings.dead_lettering.is_some())
    {
        db.routing();
    }
    Ok((id, db))
}

pub(super) fn name_of(id: Destination, topology: &Topology) -> Option<&Name> {
    match id {
        Destination::Queue(id) => topology.queue(id).map(|it| &it.name),
        Destination::Exchange(id) => topology.exchange(id).map(|it| &it.name),
    }
}

pub(super) fn type_of(id: Destination) -> &'static str {
    if let Destination::Queue(_) = id { "queue" } else { "exchange" }
}

/// The bindings that make up a link. If its key is known, those that do not match it are left out.
fn bindings_of(link: &Link, db: &ManagementDb) -> Vec<Arc<BindingDef>> {
    let (Via::Binding, Destination::Exchange(source), &End::Existing(to)) =
        (link.via, link.from, &link.to)
    else {
        return Vec::new();
    };
    let all = bindings::joining(source, to, db);
    let kind = db.topology.exchange(source).map(|it| it.kind);
    let (Some(key), Some(kind @ (Kind::Direct | Kind::Topic))) = (&link.key, kind) else {
        return all;
    };
    let mut router = Router::new(kind, Default::default());
    for (target, def) in all.iter().enumerate() {
        router.bind(Binding {
            key: &def.key,
            arguments: Default::default(),
            target,
            target_name: b"",
        });
    }
    let mut scratch = Scratch::default();
    router
        .route(key, &Properties::default(), &mut scratch)
        .iter()
        .map(|&at| all[at].clone())
        .collect()
}

struct Row<'a> {
    link: Link,
    db: &'a ManagementDb,
}

impl Row<'_> {
    fn destination(&self) -> (&'static str, Option<&Name>) {
        match &self.link.to {
            &End::Existing(id) => (type_of(id), name_of(id, &self.db.topology)),
            End::MissingQueue(name) => ("queue", Some(name)),
            End::MissingExchange(name) => ("exchange", Some(name)),
        }
    }

    fn first_bindings(&self) -> Value {
        let (first, topology) = (bindings_of(&self.link, self.db).into_iter(), &self.db.topology);
        first.take(BINDINGS_SHOWN).map(|def| bindings::Row { def, topology }.to_json()).collect()
    }
}

impl Record for Row<'_> {
    fields! { |it|
        "source" => name_of(it.link.from, &it.db.topology).map(|name| text(name)),
        "source_type" => type_of(it.link.from),
        "destination" => it.destination().1.map(|name| text(name)),
        "destination_type" => it.destination().0,
        "destination_exists" => matches!(it.link.to, End::Existing(_)),
        "via" => json!(it.link.via),
        "reach" => json!(it.link.reach),
        "routing_key" => it.link.key.as_ref().map(|key| text(key)),
        "binding_count" => bindings_of(&it.link, it.db).len(),
        "bindings" => it.first_bindings(),
    }
}

fn show(call: &Call, links: Vec<Link>, db: &ManagementDb) -> Outcome {
    call.list(links.into_iter().map(|link| Row { link, db }))
}

/// A way ends at the queue in which a message died. `source_type` asks for one kind of feeder.
pub(super) async fn feeders(call: Call) -> Outcome {
    let (id, db) = subject(&call)?;
    let flows = Flows::new(&db, call.part("vhost"));
    let links = match call.query.text("source_type") {
        Some("exchange") => flows.links_before(id),
        Some("queue") => flows.dead_letter_sources(id),
        Some(_) => return Err(Failure::bad("source_type: expected exchange or queue")),
        None => [flows.links_before(id), flows.dead_letter_sources(id)].concat(),
    };
    show(&call, links, &db)
}

pub(super) async fn dead_letter_path(call: Call) -> Outcome {
    let queue = queues::find(&call)?;
    let mut db = call.db();
    if queue.settings.dead_lettering.is_some() {
        db.routing();
    }
    show(&call, Flows::new(&db, &queue.vhost).dead_letter_path(&queue), &db)
}
