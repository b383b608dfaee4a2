//! Where a message would go, and why.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bindings::{self, Row};
use super::exchanges;
use super::messages::PropertiesBody;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, ShortBytes, lenient, merged, streamed, text};
use crate::admin::listing::Record;
use crate::admin::stats::ManagementDb;
use crate::base::ids::{Name, Target};
use crate::base::limits::{EXPLAIN_MATCHES_MAX, EXPLAIN_MISSES_MAX, EXPLAIN_MISSING_HOPS_MAX};
use crate::message::Properties;
use crate::routing::{Binding, Kind, Router, Scratch, near_misses};
use crate::session::routing_keys;
use crate::topology::{BindingDef, Destination, ExchangeDef, Hop, Right, RouteTrace, Via};

#[derive(Deserialize)]
struct ExplainBody {
    #[serde(default)]
    routing_key: ShortBytes,
    headers: Option<FieldTable>,
    properties: Option<PropertiesBody>,
    /// The message may be one that the broker itself brings to the exchange.
    #[serde(default, deserialize_with = "lenient")]
    allow_internal: bool,
}

#[derive(Serialize)]
struct Explanation<Q, H> {
    queues: Q,
    delay_ms: Option<u64>,
    hops: H,
}

/// The exchange of the path, if the user may write to it.
pub(super) fn writable(call: &Call) -> Result<Arc<ExchangeDef>, Failure> {
    let exchange = exchanges::find(call)?;
    call.check_right(Right::Write, exchange.resource()).map(|()| exchange)
}

pub(super) async fn explain(call: Call) -> Outcome {
    call.check_may_connect()?;
    let (exchange, body) = (writable(&call)?, call.entry::<ExplainBody>()?);
    if !body.allow_internal {
        exchange.check_not_internal().map_err(|it| Failure::unauthorised(it.reason))?;
    }
    let mut properties = body.properties.as_ref().map(|it| it.borrowed()).unwrap_or_default();
    if let Some(FieldTable(headers)) = &body.headers {
        if properties.headers.is_some_and(|it| !it.is_empty()) {
            return Err(Failure::bad("give headers or properties.headers, not both"));
        }
        properties.headers = Some(headers.as_table());
    }
    let keys =
        routing_keys(&body.routing_key.0, &properties).map_err(|it| Failure::bad(it.reason))?;
    let mut db = call.db();
    if let Some(topics) = db.topology.topic_permission(&call.user.name, &exchange) {
        keys.iter()
            .try_for_each(|key| topics.check(Right::Write, key))
            .map_err(|it| Failure::unauthorised(it.reason))?;
    }

    let trace = RouteTrace::new(db.routing(), exchange.id, &keys, &properties);
    let delayed = Properties { headers: Some(trace.delayed_headers.as_table()), ..properties };
    let hops = trace.hops.iter().enumerate().map(|(index, hop)| {
        let properties = if hop.is_after_delay { &delayed } else { &properties };
        let misses_max = if index < EXPLAIN_MISSING_HOPS_MAX { EXPLAIN_MISSES_MAX } else { 0 };
        HopExplanation { db: &db, hop, keys: &keys, properties }.json(misses_max)
    });
    let queues = trace.queues.iter().filter_map(|&id| Some(&db.topology.queue(id)?.name));
    let mut queues: Vec<_> = queues.collect();
    queues.sort_unstable();
    let queues = streamed(queues.into_iter().map(|name| text(name)));
    call.reply(&Explanation { queues, delay_ms: trace.delay_ms, hops: streamed(hops) })
}

/// Explains what one exchange on the route does with the message.
struct HopExplanation<'a> {
    db: &'a ManagementDb,
    hop: &'a Hop,
    keys: &'a [&'a [u8]],
    properties: &'a Properties<'a>,
}

impl HopExplanation<'_> {
    fn reaches(&self, destination: Destination) -> bool {
        let target = match destination {
            Destination::Queue(id) => self.db.topology.queue(id).map(|it| Target::queue(it.addr())),
            Destination::Exchange(id) => Some(Target::exchange(id)),
        };
        target.is_some_and(|target| self.hop.targets.binary_search(&target).is_ok())
    }

    /// Whether each binding matches. A route names only destinations, so where one has several
    /// bindings, those go into a router of their own, in which each is its own target.
    fn matches(&self, exchange: &ExchangeDef, all: &[Arc<BindingDef>]) -> Vec<bool> {
        let mut router = Router::new(exchange.kind, exchange.arguments.as_table());
        let mut matches = Vec::with_capacity(all.len());
        for siblings in all.chunk_by(|one, other| one.destination == other.destination) {
            let is_reached = self.reaches(siblings[0].destination);
            let is_ambiguous =
                is_reached && siblings.len() > 1 && exchange.kind != Kind::ConsistentHash;
            for def in siblings {
                if is_ambiguous {
                    let (key, arguments) = (&def.key, def.arguments.as_table());
                    router.bind(Binding {
                        key,
                        arguments,
                        target: matches.len(),
                        target_name: b"",
                    });
                }
                matches.push(is_reached && !is_ambiguous);
            }
        }
        let mut scratch = Scratch::default();
        for key in self.keys {
            let found = router.route(key, self.properties, &mut scratch);
            found.iter().for_each(|&index| matches[index] = true);
        }
        matches
    }

    fn json(&self, misses_max: usize) -> Value {
        let topology = &self.db.topology;
        let exchange =
            topology.exchange(self.hop.exchange).expect("the routing tables follow this topology");
        let all = bindings::from(exchange, self.db);
        let matches = self.matches(exchange, &all);
        let with_match = |wanted| all.iter().zip(&matches).filter(move |it| *it.1 == wanted);
        let record = |def: &Arc<BindingDef>| Row { def: def.clone(), topology }.to_json();

        let missed: Vec<_> = with_match(false).filter(|_| misses_max > 0).map(|it| it.0).collect();
        let patterns: Vec<_> =
            missed.iter().map(|it| (&*it.key, it.arguments.as_table())).collect();
        let kind = (exchange.kind, exchange.arguments.as_table());
        let misses =
            near_misses(kind, &patterns, self.keys, self.properties, misses_max).into_iter();
        let misses =
            misses.map(|it| merged(record(missed[it.index]), json!({"reason": it.reason})));
        let (via, from) = match self.hop.via {
            Via::Publish => ("publish", None),
            Via::Binding(from) => ("binding", topology.exchange(from)),
            Via::Alternate(from) => ("alternate", topology.exchange(from)),
        };
        let is_missing = |name: &Name| topology.exchange_named(&exchange.vhost, name).is_err();
        let missing_alternate =
            exchange.alternate().filter(|name| self.hop.targets.is_empty() && is_missing(name));
        json!({
            "missing_alternate": missing_alternate.map(|name| text(&name)),
            "exchange": text(&exchange.name),
            "type": exchange.type_name(),
            "via": via,
            "from": from.map(|it| text(&it.name)),
            "deduplicates": exchange.deduplicates(),
            "bindings": all.len(),
            "matched_count": with_match(true).count(),
            "matched": with_match(true).take(EXPLAIN_MATCHES_MAX).map(|it| record(it.0)).collect::<Value>(),
            "near_misses": misses.collect::<Value>(),
        })
    }
}
