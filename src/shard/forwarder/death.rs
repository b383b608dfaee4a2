//! A dead letter's history in its headers, and the rule that ends automatic cycles.

use crate::message::{self, ArrayBuf, Message, Properties, Table, TableBuf, Value};
use crate::queue::DeathReason;
use crate::queue::history::{DEATHS, deaths, text};
use crate::session::{Context, routing_keys};
use crate::topology::{Ingress, QueueDef, Routes, Topology};

const FIRST: [&str; 3] = ["x-first-death-exchange", "x-first-death-queue", "x-first-death-reason"];
const LAST: [&str; 3] = ["x-last-death-exchange", "x-last-death-queue", "x-last-death-reason"];

#[derive(Clone, Copy)]
pub(super) struct Death<'a> {
    pub source: &'a QueueDef,
    pub reason: DeathReason,
    /// Whether this is its first death since it was published. Any history that it came with is then replaced.
    pub is_first: bool,
}

/// The buffers in which a dead letter gets its `x-death` headers.
#[derive(Default)]
pub(super) struct DeathRecord {
    keys: ArrayBuf,
    death: TableBuf,
    deaths: ArrayBuf,
    headers: TableBuf,
}

/// Whether the message has died in `queue` before, and no client has rejected it since.
fn is_cycle(headers: Table, queue: &[u8]) -> bool {
    let mut automatic = deaths(headers).take_while(|&death| text(death, "reason") != b"rejected");
    automatic.any(|death| text(death, "queue") == queue)
}

/// Takes out of `cx.routes` the queues that would close an automatic cycle. A hidden queue only has
/// the name of its exchange, so the queues behind it are checked when it releases the message.
pub(super) fn drop_cyclic_routes(headers: Table, topology: &Topology, routes: &mut Routes) {
    let is_loop =
        |queue: &QueueDef| queue.hidden_queue_of.is_none() && is_cycle(headers, &queue.name);
    routes.queues.retain(|addr| !topology.queue(addr.id()).is_some_and(|def| is_loop(def)));
}

impl DeathRecord {
    /// Leaves the dead letter's queues in `cx.routes`, and the message for them in `out`.
    pub(super) fn route(
        &mut self,
        message: Message,
        death @ Death { source, reason, .. }: Death,
        cx: &mut Context,
        out: &mut Vec<u8>,
    ) {
        let Some(target) = &source.settings.dead_lettering else { return };
        let topology = &cx.routing.topology;
        let old = message.properties();
        let mut keys = routing_keys(message.routing_key(), &old).unwrap_or_default();
        self.record(message, &old, death, cx.wall_ms());
        if let Some(key) = &target.routing_key {
            keys = smallvec::smallvec![&**key];
        }
        let headers = self.headers.as_table();
        let properties = Properties { headers: Some(headers), expiration: None, ..old };
        let key = keys.first().copied().unwrap_or(message.routing_key());
        if let Ok(exchange) = topology.exchange_named(&source.vhost, &target.exchange) {
            cx.routing.route(Ingress::Published(exchange.id), &keys, &properties, &mut cx.routes);
            if cx.routes.queues.is_empty() {
                cx.unroutable.note(exchange.id, key, Some(headers), cx.wall_ms());
            }
        }
        if reason != DeathReason::Rejected {
            drop_cyclic_routes(headers, topology, &mut cx.routes);
        }
        message::write(out, &target.exchange, key, &properties, message.body());
    }

    /// Fills `self.headers`.
    fn record(
        &mut self,
        message: Message,
        old: &Properties,
        Death { source, reason, is_first }: Death,
        wall_ms: u64,
    ) {
        let headers = old.headers.unwrap_or_default();
        let history = if is_first { Table::default() } else { headers };
        let is_same = |death: &Table| {
            (text(*death, "queue"), text(*death, "reason"))
                == (&source.name, reason.name().as_bytes())
        };
        let earlier = deaths(history).find(is_same);
        let count = earlier.and_then(|death| death.get("count")?.as_integer()).unwrap_or(0);

        self.death.clear();
        self.death.push("count", Value::I64(count.saturating_add(1)));
        if let Some(earlier) = earlier {
            self.death.extend(earlier.iter().filter(|(name, _)| *name != b"count"));
        } else {
            self.keys.clear();
            self.keys.push(Value::String(message.routing_key()));
            if let Some(Value::Array(copies)) = headers.get("CC") {
                copies
                    .iter()
                    .filter(|key| key.as_string().is_some())
                    .for_each(|key| self.keys.push(key));
            }
            self.death.push("reason", reason.name());
            self.death.push("queue", Value::String(&source.name));
            self.death.push("time", Value::Timestamp(wall_ms / 1000));
            self.death.push("exchange", Value::String(message.exchange()));
            self.death.push("routing-keys", Value::Array(self.keys.as_array()));
            self.death.extend(
                old.expiration.map(|ttl| (&b"original-expiration"[..], Value::String(ttl))),
            );
        }
        self.deaths.clear();
        self.deaths.push(Value::Table(self.death.as_table()));
        deaths(history)
            .filter(|death| !is_same(death))
            .for_each(|death| self.deaths.push(Value::Table(death)));

        let has_new_key =
            source.settings.dead_lettering.as_ref().is_some_and(|it| it.routing_key.is_some());
        let summaries = if is_first { &[FIRST, LAST][..] } else { &[LAST] };
        let is_replaced = |name: &[u8]| {
            name == DEATHS.as_bytes()
                || summaries.iter().flatten().any(|it| it.as_bytes() == name)
                || has_new_key && matches!(name, b"CC" | b"BCC")
        };
        self.headers.clear();
        self.headers.extend(headers.iter().filter(|(name, _)| !is_replaced(name)));
        self.headers.push(DEATHS, Value::Array(self.deaths.as_array()));
        let facts = [message.exchange(), &source.name, reason.name().as_bytes()].map(Value::String);
        for names in summaries {
            names.iter().zip(facts).for_each(|(name, fact)| self.headers.push(name, fact));
        }
    }
}
