//! The whole way that a message would take, through the exchanges that hold it first too.

use std::collections::VecDeque;

use super::routing_table::Step;
use super::{DELAY_HEADER, Ingress, Routes, RoutingTable, delay_ms};
use crate::base::ids::{ExchangeId, IdMap, IdSet, QueueId, Target};
use crate::message::{Properties, TableBuf, Value};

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
    /// Ascending, each once. The exchange's alternate is not among them.
    pub targets: Vec<Target>,
    /// Whether the message has been held again since its delay, and so has [`RouteTrace::delayed_headers`].
    pub is_after_delay: bool,
}

#[derive(Default)]
pub struct RouteTrace {
    /// Each after the one that leads to it.
    pub hops: Vec<Hop>,
    pub queues: IdSet<QueueId>,
    /// If an exchange on the way holds it for so long.
    pub delay_ms: Option<u64>,
    pub delayed_headers: TableBuf,
}

/// The steps of one call of [`RoutingTable::trace`].
#[derive(Default)]
struct Leg {
    hops: Vec<Hop>,
    /// The exchanges that hold the message. What they match counts only when they release it.
    holders: Vec<(ExchangeId, Via)>,
    /// The latest way to each exchange, as the walk takes the latest first.
    ways: IdMap<ExchangeId, Via>,
}

impl Leg {
    fn note(&mut self, step: Step, first: Via, is_after_delay: bool) {
        match (step, self.hops.last_mut()) {
            (Step::Began, _) => *self = Self::default(),
            (Step::Entered(exchange), _) => {
                let via = self.ways.get(&exchange).copied().unwrap_or(first);
                self.hops.push(Hop { exchange, via, targets: Vec::new(), is_after_delay });
            }
            (Step::Matched(target), Some(hop)) => hop.targets.push(target),
            (Step::Held, Some(hop)) => {
                self.holders.push((hop.exchange, hop.via));
                self.hops.pop();
            }
            (Step::Passed { alternate }, Some(hop)) => {
                hop.targets.sort_unstable();
                hop.targets.dedup();
                let bound = hop.targets.iter().filter_map(|it| it.as_queue().err());
                self.ways.extend(bound.map(|id| (id, Via::Binding(hop.exchange))));
                self.ways.extend(alternate.map(|id| (id, Via::Alternate(hop.exchange))));
            }
            (_, None) => unreachable!("an exchange is entered first"),
        }
    }
}

impl RoutingTable {
    /// An exchange that deduplicates is taken not to have seen the message.
    pub fn journey(
        &self,
        first: ExchangeId,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> RouteTrace {
        let (mut journey, mut routes) = (RouteTrace::default(), Routes::default());
        let asked_ms = delay_ms(properties.headers);
        if let (Some(headers), Some(ms)) = (properties.headers, asked_ms) {
            let others = headers.iter().filter(|(name, _)| *name != DELAY_HEADER.as_bytes());
            journey.delayed_headers.extend(others);
            journey.delayed_headers.push(DELAY_HEADER, Value::I64(-ms.cast_signed()));
        }
        let delayed =
            Properties { headers: Some(journey.delayed_headers.as_table()), ..*properties };
        let mut legs = VecDeque::from([(Ingress::Published(first), Via::Publish, false)]);
        let (mut released, mut listed) = (IdSet::default(), IdSet::default());
        while let Some((entry, via, is_after_delay)) = legs.pop_front() {
            let mut leg = Leg::default();
            let properties = if is_after_delay { &delayed } else { properties };
            let mut note = |step| leg.note(step, via, is_after_delay);
            self.trace(entry, keys, properties, &mut routes, &mut note);
            let queues = routes.queues.iter().filter_map(|it| self.topology.queue(it.id()));
            journey.queues.extend(queues.filter(|it| it.holds_for.is_none()).map(|it| it.id));
            let is_new = |hop: &Hop| listed.insert((hop.exchange, hop.targets.clone()));
            journey.hops.extend(leg.hops.into_iter().filter(is_new));
            // A released message is routed as it was held, and only then has its delay negated.
            let delays = |id| self.topology.exchange(id).is_some_and(|it| it.delayed);
            let ends_delay =
                asked_ms.is_some() && matches!(entry, Ingress::Released(id) if delays(id));
            journey.delay_ms = journey.delay_ms.or(asked_ms.filter(|_| ends_delay));
            let is_after_delay = is_after_delay || ends_delay;
            for (holder, via) in leg.holders {
                if released.insert((holder, is_after_delay)) {
                    legs.push_back((Ingress::Released(holder), via, is_after_delay));
                }
            }
        }
        journey
    }
}
