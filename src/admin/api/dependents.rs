//! What would go with a queue, an exchange or a binding, and what would be left pointing at nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::bindings;
use super::flows::{name_of, subject};
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::flows::{Flows, Reach};
use crate::admin::json::text;
use crate::admin::stats::ManagementDb;
use crate::base::ids::{IdMap, IdSet, Name};
use crate::topology::{BindingDef, Destination, ExchangeDef};

const NAMES_SHOWN: usize = 10;

/// What a deletion takes with it. An auto-delete exchange goes with its last binding.
#[derive(Default)]
struct Removal<'a> {
    exchanges: Vec<&'a ExchangeDef>,
    bindings: BTreeSet<Arc<BindingDef>>,
}

impl<'a> Removal<'a> {
    /// `pending` are the first bindings to go, and `gone` is what is deleted, unless that is a binding.
    fn of(
        mut pending: Vec<Arc<BindingDef>>,
        gone: Option<Destination>,
        db: &'a ManagementDb,
    ) -> Self {
        let (mut removal, mut left) = (Self::default(), IdMap::default());
        while let Some(binding) = pending.pop() {
            let source = db.topology.exchange(binding.source).expect("both ends outlive a binding");
            let may_go = source.auto_delete && gone != Some(Destination::Exchange(source.id));
            if removal.bindings.insert(binding) && may_go {
                let left =
                    left.entry(source.id).or_insert_with(|| db.bindings.from(source.id).len());
                *left -= 1;
                if *left == 0 {
                    removal.exchanges.push(source);
                    pending.extend(db.bindings.to(Destination::Exchange(source.id)));
                }
            }
        }
        if let Some(Destination::Exchange(id)) = gone {
            removal.bindings.extend(db.bindings.from(id));
        }
        removal
    }
}

fn summary<'a>(names: impl Iterator<Item = &'a Name>) -> Value {
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    names.dedup();
    json!({"count": names.len(), "names": Value::from_iter(names.iter().take(NAMES_SHOWN).map(|it| text(it)))})
}

fn show(call: &Call, removal: &Removal, gone: Option<Destination>, db: &ManagementDb) -> Outcome {
    let (topology, vhost) = (&db.topology, call.part("vhost"));
    let gone_exchange = gone.filter(|it| matches!(it, Destination::Exchange(_)));
    let unused = || removal.exchanges.iter().map(|it| &it.name);
    let names =
        IdSet::from_iter(unused().chain(gone_exchange.and_then(|it| name_of(it, topology))));

    let queues = db.queues.get(vhost).into_iter().flat_map(|it| it.values()).filter(|queue| {
        queue.settings.dead_lettering.as_ref().is_some_and(|it| names.contains(&it.exchange))
    });
    let routed = gone.into_iter().flat_map(|it| Flows::new(db, vhost).dead_letter_sources(it));
    let routed = routed.filter(|it| it.reach != Reach::Possible).map(|it| it.from);
    let sources = queues.map(|it| Destination::Queue(it.id)).chain(routed);
    let sources = sources.filter(|&it| Some(it) != gone).filter_map(|it| name_of(it, topology));

    let ids = call.vhosts(topology).flat_map(|it| it.exchange_ids());
    let staying = ids.filter_map(|id| topology.exchange(id)).filter(|it| !names.contains(&it.name));
    let alternates = staying.filter(|it| it.alternate().is_some_and(|name| names.contains(&name)));
    call.one(Some(json!({
        "bindings": removal.bindings.len(),
        "auto_deleted_exchanges": summary(unused()),
        "dead_letter_sources": summary(sources),
        "alternate_of": summary(alternates.map(|it| &it.name)),
    })))
}

pub(super) async fn of_queue_or_exchange(call: Call) -> Outcome {
    let (id, db) = subject(&call)?;
    show(&call, &Removal::of(db.bindings.to(id), Some(id), &db), Some(id), &db)
}

pub(super) async fn of_binding(call: Call) -> Outcome {
    let db = call.db();
    let def = bindings::named(&call, &db)?.into_iter().next().ok_or_else(Failure::not_found)?;
    show(&call, &Removal::of(vec![def], None, &db), None, &db)
}
