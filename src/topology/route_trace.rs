//! The whole route that a message would take, for explaining it without publishing it.

use std::collections::VecDeque;

use super::routing_table::RouteEvent;
use super::{DELAY_HEADER, Ingress, Routes, RoutingTable, delay_ms};
use crate::base::ids::{ExchangeId, IdMap, IdSet, QueueId, Target};
use crate::message::{Properties, TableBuf, Value};

/// How a message comes to an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Publish,
    Binding(ExchangeId),
    Alternate(ExchangeId),
}

/// What one exchange does with the message.
pub struct Hop {
    pub exchange: ExchangeId,
    pub via: Via,
    /// What the exchange matches, ascending and each once. Its alternate exchange is not included.
    pub targets: Vec<Target>,
    /// Whether the message gets here after its delay, and so has [`RouteTrace::delayed_headers`].
    pub is_after_delay: bool,
}

#[derive(Default)]
pub struct RouteTrace {
    /// Each hop comes after the one that leads to it.
    pub hops: Vec<Hop>,
    pub queues: IdSet<QueueId>,
    /// How long a delayed exchange on the route holds the message, if one does.
    pub delay_ms: Option<u64>,
    pub delayed_headers: TableBuf,
}

/// Where one routing pass begins: at the publish, or at an exchange that releases the message.
#[derive(Clone, Copy)]
struct PassStart {
    ingress: Ingress,
    via: Via,
    is_after_delay: bool,
}

/// The record of one routing pass. A pass ends at queues, hidden ones included, and each hidden
/// queue starts another when it releases the message.
#[derive(Default)]
struct Pass {
    hops: Vec<Hop>,
    /// The exchanges whose hidden queues take the message. Their matches count only on its release.
    diverted_by: Vec<(ExchangeId, Via)>,
    /// How each exchange was last reached. Routing follows the latest binding first.
    reached_via: IdMap<ExchangeId, Via>,
}

impl Pass {
    fn observe(&mut self, event: RouteEvent, start: PassStart) {
        let is_after_delay = start.is_after_delay;
        match (event, self.hops.last_mut()) {
            (RouteEvent::Started, _) => *self = Self::default(),
            (RouteEvent::Entered(exchange), _) => {
                let via = self.reached_via.get(&exchange).copied().unwrap_or(start.via);
                self.hops.push(Hop { exchange, via, targets: Vec::new(), is_after_delay });
            }
            (RouteEvent::Matched(target), Some(hop)) => hop.targets.push(target),
            (RouteEvent::Diverted, Some(hop)) => {
                self.diverted_by.push((hop.exchange, hop.via));
                self.hops.pop();
            }
            (RouteEvent::Passed { alternate }, Some(hop)) => {
                hop.targets.sort_unstable();
                hop.targets.dedup();
                let bound = hop.targets.iter().filter_map(|it| it.as_queue().err());
                self.reached_via.extend(bound.map(|id| (id, Via::Binding(hop.exchange))));
                self.reached_via.extend(alternate.map(|id| (id, Via::Alternate(hop.exchange))));
            }
            (_, None) => unreachable!("an exchange is entered first"),
        }
    }
}

impl RouteTrace {
    /// Traces a publish to `first`. Exchanges that deduplicate are assumed not to have seen it.
    pub fn new(
        routing: &RoutingTable,
        first: ExchangeId,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> Self {
        let (mut trace, mut routes) = (Self::default(), Routes::default());
        let asked_ms = delay_ms(properties.headers);
        if let (Some(headers), Some(ms)) = (properties.headers, asked_ms) {
            let others = headers.iter().filter(|(name, _)| *name != DELAY_HEADER.as_bytes());
            trace.delayed_headers.extend(others);
            trace.delayed_headers.push(DELAY_HEADER, Value::I64(-ms.cast_signed()));
        }
        let delayed = Properties { headers: Some(trace.delayed_headers.as_table()), ..*properties };
        let ingress = Ingress::Published(first);
        let mut starts =
            VecDeque::from([PassStart { ingress, via: Via::Publish, is_after_delay: false }]);
        let (mut released, mut listed) = (IdSet::default(), IdSet::default());
        while let Some(start) = starts.pop_front() {
            let PassStart { ingress, is_after_delay, .. } = start;
            let mut pass = Pass::default();
            let properties = if is_after_delay { &delayed } else { properties };
            let mut observe = |event| pass.observe(event, start);
            routing.route_observed(ingress, keys, properties, &mut routes, &mut observe);
            let queues = routes.queues.iter().filter_map(|it| routing.topology.queue(it.id()));
            trace.queues.extend(queues.filter(|it| it.hidden_queue_of.is_none()).map(|it| it.id));
            let is_new = |hop: &Hop| listed.insert((hop.exchange, hop.targets.clone()));
            trace.hops.extend(pass.hops.into_iter().filter(is_new));
            // A released message is routed as it was held, and only then has its delay negated.
            let delays = |id| routing.topology.exchange(id).is_some_and(|it| it.delayed);
            let ends_delay =
                asked_ms.is_some() && matches!(ingress, Ingress::Released(id) if delays(id));
            trace.delay_ms = trace.delay_ms.or(asked_ms.filter(|_| ends_delay));
            let is_after_delay = is_after_delay || ends_delay;
            for (exchange, via) in pass.diverted_by {
                if released.insert((exchange, is_after_delay)) {
                    starts.push_back(PassStart {
                        ingress: Ingress::Released(exchange),
                        via,
                        is_after_delay,
                    });
                }
            }
        }
        trace
    }
}
