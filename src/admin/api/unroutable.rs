//! The messages that lately came to an exchange and reached no queue.

use std::cmp::Reverse;

use serde_json::json;

use super::explain::writable;
use crate::admin::call::Call;
use crate::admin::cluster::{Question, ask_each};
use crate::admin::failure::Outcome;
use crate::admin::flows::Flows;
use crate::admin::json::{encoded, table, text};
use crate::base::ids::ExchangeId;
use crate::message::{Properties, TableBuf};
use crate::session::routing_keys;
use crate::stats::{Miss, Unroutable};
use crate::topology::{Destination, ExchangeDef, Right, RouteTrace, RoutingTable, Topology};

/// The samples of so many exchanges are searched, the nearest first.
const EXCHANGES_MAX: usize = 64;

/// Whether a message that was sent to `first` comes to `exchange`, as the bindings are now.
fn passes(miss: &Miss, first: ExchangeId, exchange: ExchangeId, routing: &RoutingTable) -> bool {
    let headers = miss.headers.as_ref().map(TableBuf::as_table);
    let properties = Properties { headers, ..Properties::default() };
    let keys = routing_keys(&miss.key, &properties).unwrap_or_default();
    RouteTrace::new(routing, first, &keys, &properties)
        .hops
        .iter()
        .any(|it| it.exchange == exchange)
}

/// Whether the user has a right to the messages with this key.
fn may(call: &Call, right: Right, def: &ExchangeDef, key: &[u8], topology: &Topology) -> bool {
    let topics = topology.topic_permission(&call.user.name, def);
    topology.check_right(&call.user.name, right, def.resource()).is_ok()
        && topics.is_none_or(|it| it.check(right, key).is_ok())
}

/// A message is noted where it was sent, which may be an exchange that leads to this one. A user
/// sees only the keys with which it could publish itself, and the headers that it could consume.
pub(super) async fn list(call: Call) -> Outcome {
    let exchange = writable(&call)?;
    call.broker.refresh_own_stats().await?;
    let mut ids = Flows::new(&call.db(), &exchange.vhost)
        .exchanges_before(Destination::Exchange(exchange.id));
    ids.truncate(EXCHANGES_MAX);
    let others =
        ask_each::<Vec<Vec<Miss>>>(&call.broker, || Question::Unroutable(ids.clone())).await;
    let (mut db, mut all) = (call.db(), Unroutable::default());
    for (at, &id) in ids.iter().enumerate() {
        others.values().filter_map(|it| it.get(at)).for_each(|sample| all.merge(id, sample));
        all.merge(id, db.unroutable.of(id));
    }
    let mut misses =
        Vec::from_iter(ids.iter().flat_map(|&id| all.of(id).iter().map(move |it| (id, it))));
    misses.retain(|&(id, miss)| id == exchange.id || passes(miss, id, exchange.id, db.routing()));
    misses.sort_by_key(|(_, miss)| Reverse(miss.last_seen_ms));
    call.list(misses.into_iter().filter_map(|(id, miss)| {
        let first = db.topology.exchange(id)?;
        let may = |right| may(&call, right, first, &miss.key, &db.topology);
        let headers = miss.headers.as_ref().filter(|_| may(Right::Read)).map(|headers| {
            let mut shown = TableBuf::default();
            shown.extend(headers.as_table().iter().filter(|(name, _)| *name != b"BCC"));
            table(shown.as_table())
        });
        may(Right::Write).then(|| {
            json!({
                "exchange": text(&first.name),
                "routing_key": encoded(&miss.key),
                "headers": headers,
                "count": miss.count,
                "last_seen_ms": miss.last_seen_ms,
            })
        })
    }))
}
