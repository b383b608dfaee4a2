//! A workload that has been checked and worked out: who sends what, and what must then hold.

use anyhow::{Result, ensure};

use super::bodies;
use super::fields::{Fields, WeightedSize};
use super::routes::Routes;
use super::settings::Workload;
use super::validate::{first_reason, validate};
use crate::base::limits::{LOAD_BODY_BYTES_MAX, LOAD_OBJECTS_MAX};
use crate::load::verify::body::{FLOW_BITS, Filler, PREAMBLE_BYTES};

/// Why a check does not apply, or `None` if it does.
pub type SkipReason = Option<&'static str>;

const SLOWED: &str = "slowed consumers leave a backlog";

/// The workload means nothing for this target, so a series goes on without the run.
#[derive(Debug, thiserror::Error)]
#[error("{what} cannot run this workload: {reason}")]
pub struct Unsupported {
    pub what: &'static str,
    pub reason: &'static str,
}

/// What the clients connect to.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Broker,
    Relay,
}

pub struct RunPlan {
    pub workload: Workload,
    pub routes: Routes,
    pub is_relayed: bool,
    /// One cycle of body sizes, shuffled. If they vary with time, it has each stage's.
    pub sizes: Vec<usize>,
    /// The bodies to send as they are, if any. Their preambles go into a header.
    pub bodies: Vec<Vec<u8>>,
    pub filler: Filler,
    /// The first flow's id. It is random, so that messages left by other runs are told from ours.
    first_flow: u32,
}

impl RunPlan {
    pub fn new(workload: &Workload, peer: Peer) -> Result<Self> {
        let is_relayed = peer == Peer::Relay;
        validate(workload)?;
        let one_size = [WeightedSize { size: workload.size, weight: 1 }];
        let shares = if workload.sizes.is_empty() { &one_size[..] } else { &workload.sizes };
        let mut sizes: Vec<_> = shares.iter().flat_map(|s| vec![s.size; s.weight.into()]).collect();
        ensure!(!sizes.is_empty(), "--sizes needs a weight above 0");
        fastrand::Rng::with_seed(0).shuffle(&mut sizes);
        let bodies = bodies::given(workload)?;
        if !bodies.is_empty() {
            sizes = bodies.iter().map(Vec::len).collect();
        } else if !workload.variable_size.is_empty() {
            sizes = workload.variable_size.iter().map(|stage| stage.value as usize).collect();
        }
        ensure!(
            sizes.iter().all(|size| *size <= LOAD_BODY_BYTES_MAX),
            "a body may have at most {LOAD_BODY_BYTES_MAX} bytes"
        );

        let routes = Routes::new(workload)?;
        let flows = workload.producers * routes.flows_each();
        ensure!(flows <= LOAD_OBJECTS_MAX, "publishers times queues is above {LOAD_OBJECTS_MAX}");
        let first_flow = fastrand::u32(1..(1 << FLOW_BITS) - flows as u32);
        let (workload, filler) = (workload.clone(), Filler::new());
        Ok(Self { workload, routes, is_relayed, sizes, bodies, filler, first_flow })
    }

    pub fn flow_id(&self, publisher: usize, flow: usize) -> u32 {
        self.first_flow + (publisher * self.routes.flows_each() + flow) as u32
    }

    /// The publisher of a flow, or `None` if the flow is another run's.
    pub fn publisher_of(&self, flow_id: u32) -> Option<usize> {
        let publisher = flow_id.checked_sub(self.first_flow)? as usize / self.routes.flows_each();
        (publisher < self.workload.producers).then_some(publisher)
    }

    pub fn channel_of_publisher(&self, index: usize) -> u16 {
        (index % usize::from(self.workload.publishers_each())) as u16 + 1
    }

    pub fn channel_of_consumer(&self, index: usize) -> u16 {
        (index % usize::from(self.workload.consumers_each())) as u16 + 1
    }

    pub fn is_stream(&self) -> bool {
        self.workload.queue_type().is_some_and(|kind| kind == "stream")
    }

    /// How many destinations there are. Each must yield each of its messages once: it is a queue,
    /// or one consumer of a stream. Number `n` belongs to queue `n % queues`.
    pub fn destinations(&self) -> usize {
        let queues = self.routes.queues.len();
        match (self.is_relayed, self.is_stream()) {
            (true, _) if !self.routes.is_broadcast() => self.workload.producers,
            (false, true) => self.workload.consumers.max(queues),
            _ => queues,
        }
    }

    /// The destinations that a publisher's flow reaches. The relay cannot route, so there each
    /// publisher has a consumer for all its keys.
    pub fn destinations_of(&self, publisher: usize, flow: usize) -> impl Iterator<Item = usize> {
        match self.routes.queue_of(publisher, flow) {
            None => (0..self.destinations()).step_by(1),
            Some(_) if self.is_relayed => (publisher..publisher + 1).step_by(1),
            Some(queue) => (queue..self.destinations()).step_by(self.routes.queues.len()),
        }
    }

    pub fn consumers(&self) -> usize {
        if self.is_relayed { self.destinations() } else { self.workload.consumers }
    }

    /// How many arrivals finish one message: its deliveries, or the replies to them.
    pub fn copies(&self) -> u64 {
        self.destinations_of(0, 0).count() as u64
    }

    pub fn has_preamble(&self) -> bool {
        !self.workload.no_verify && self.has_room_for_preamble()
    }

    pub fn has_room_for_preamble(&self) -> bool {
        !self.bodies.is_empty() || self.sizes.iter().all(|size| *size >= PREAMBLE_BYTES)
    }

    pub fn requeues(&self) -> bool {
        self.workload.nack && self.workload.requeue != Some(false)
    }

    /// Why some messages may rightly never arrive, or arrive many times.
    pub fn loss_skip_reason(&self) -> SkipReason {
        let (workload, queues) = (&self.workload, self.routes.queues.len());
        let limits = ["x-max-length", "x-max-length-bytes"];
        let longest = workload
            .time
            .map_or(f64::MAX, |time| workload.warmup_seconds() + time + workload.patience);
        let may_drop = limits.iter().any(|limit| has(&workload.queue_args, limit))
            || self.ttl_seconds().is_some_and(|ttl| ttl <= longest);
        let is_bound = !workload.skip_binding_queues || self.routes.exchange.is_empty();
        first_reason([
            (workload.producers == 0, "the publishers are elsewhere"),
            (workload.consumers == 0, "the consumers are elsewhere"),
            (workload.consumers < queues, "some queues have no consumer"),
            (self.is_stream() && workload.consumers % queues != 0, "streams differ in consumers"),
            (!self.routes.is_predictable() || !is_bound, "the routing is not known"),
            (may_drop && !workload.dead_letters, "a TTL or a length limit may drop messages"),
            (
                workload.dead_letters && !self.all_expire(),
                "not every message need be dead-lettered",
            ),
            (self.requeues(), "messages are requeued"),
            (
                workload
                    .stream_consumer_offset
                    .as_ref()
                    .is_some_and(|it| it.contains(|c: char| c.is_ascii_digit())),
                "consumers begin at an offset",
            ),
            (workload.consume_rate().is_some() && workload.pmessages.is_none(), SLOWED),
        ])
    }

    fn all_expire(&self) -> bool {
        let length = self.workload.queue_args.as_ref().and_then(|args| args.text("x-max-length"));
        self.ttl_seconds().is_some() || length.as_deref() == Some("0")
    }

    fn ttl_seconds(&self) -> Option<f64> {
        let Workload { queue_args, message_properties, .. } = &self.workload;
        let ttls = [(queue_args, "x-message-ttl"), (message_properties, "expiration")];
        let millis =
            |(fields, name): (&Option<Fields>, _)| fields.as_ref()?.text(name)?.parse().ok();
        ttls.into_iter().filter_map(millis).reduce(f64::min).map(|millis| millis / 1e3)
    }

    /// Why bodies cannot be checked.
    pub fn body_skip_reason(&self) -> SkipReason {
        let is_received = self.workload.consumers > 0 || self.workload.rpc;
        first_reason([
            (!is_received, "the consumers are elsewhere"),
            (self.workload.no_verify, "verification is off"),
            (!self.has_preamble(), "bodies under 16 bytes hold no stamp"),
        ])
    }

    pub fn repeat_skip_reason(&self) -> SkipReason {
        self.body_skip_reason().or(first_reason([(self.requeues(), "messages are requeued")]))
    }

    pub fn order_skip_reason(&self) -> SkipReason {
        let workload = &self.workload;
        let has_priorities =
            workload.priorities.is_some() || has(&workload.queue_args, "x-max-priority");
        self.repeat_skip_reason().or(first_reason([
            (workload.consumers == 0, "replies have no order"),
            (has_priorities, "priorities reorder messages"),
            (has(&workload.message_properties, "x-delay"), "delays reorder messages"),
        ]))
    }

    pub fn is_bounded(&self) -> bool {
        self.bound_skip_reason().is_none() && self.workload.in_flight != Some(0)
    }

    /// Why a publisher cannot know how many of its messages are under way.
    pub fn bound_skip_reason(&self) -> SkipReason {
        let workload = &self.workload;
        if workload.rpc {
            return None;
        }
        let is_anonymous = !self.has_preamble() && workload.producers > 1;
        self.loss_skip_reason().or(first_reason([
            (workload.consume_rate().is_some(), SLOWED),
            (is_anonymous, "bodies do not name their publisher"),
        ]))
    }
}

fn has(fields: &Option<Fields>, name: &str) -> bool {
    fields.as_ref().is_some_and(|fields| fields.contains(name))
}
