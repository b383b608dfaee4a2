//! A workload that has been checked and worked out: who sends what, and what must then hold.

use anyhow::{Result, ensure};

use super::fields::{Fields, Share};
use super::routes::Routes;
use super::stamp::{FLOW_BITS, Noise, STAMP_BYTES};
use super::workload::Workload;
use crate::base::limits::{LOAD_BODY_BYTES_MAX, LOAD_OBJECTS_MAX};

/// Why a check does not apply.
pub type Waiver = Option<&'static str>;

const SLOWED: &str = "slowed consumers leave a backlog";

pub struct Plan {
    pub workload: Workload,
    pub routes: Routes,
    pub is_relayed: bool,
    /// One round of body sizes, shuffled.
    pub sizes: Vec<usize>,
    pub noise: Noise,
    /// Random, so that messages left by other runs are told from ours.
    first_flow: u32,
}

impl Plan {
    pub fn new(workload: &Workload, is_relayed: bool) -> Result<Self> {
        validate(workload)?;
        let one_size = [Share { size: workload.size, weight: 1 }];
        let shares = if workload.sizes.is_empty() { &one_size[..] } else { &workload.sizes };
        let mut sizes: Vec<_> = shares.iter().flat_map(|s| vec![s.size; s.weight.into()]).collect();
        ensure!(!sizes.is_empty(), "--sizes needs a weight above 0");
        ensure!(
            sizes.iter().all(|size| *size <= LOAD_BODY_BYTES_MAX),
            "a body may have at most {LOAD_BODY_BYTES_MAX} bytes"
        );
        fastrand::Rng::with_seed(0).shuffle(&mut sizes);

        let routes = Routes::new(workload)?;
        let flows = workload.producers * routes.flows_each();
        ensure!(flows <= LOAD_OBJECTS_MAX, "publishers times queues is above {LOAD_OBJECTS_MAX}");
        let first_flow = fastrand::u32(1..(1 << FLOW_BITS) - flows as u32);
        let (workload, noise) = (workload.clone(), Noise::new());
        Ok(Self { workload, routes, is_relayed, sizes, noise, first_flow })
    }

    pub fn flow_id(&self, publisher: usize, flow: usize) -> u32 {
        self.first_flow + (publisher * self.routes.flows_each() + flow) as u32
    }

    /// `None` for a message of another run.
    pub fn publisher_of(&self, flow_id: u32) -> Option<usize> {
        let publisher = flow_id.checked_sub(self.first_flow)? as usize / self.routes.flows_each();
        (publisher < self.workload.producers).then_some(publisher)
    }

    /// The channel of the publisher or the consumer with this number.
    pub fn channel_of(&self, index: usize) -> u16 {
        (index % usize::from(self.workload.channels)) as u16 + 1
    }

    pub fn is_stream(&self) -> bool {
        self.workload.queue_type().is_some_and(|kind| kind == "stream")
    }

    /// An outlet must yield each of its messages once: a queue, or each consumer of a stream.
    /// Outlet `o` belongs to queue `o % queues`.
    pub fn outlets(&self) -> usize {
        let queues = self.routes.queues.len();
        match (self.is_relayed, self.is_stream()) {
            (true, _) if !self.routes.is_broadcast() => self.workload.producers,
            (false, true) => self.workload.consumers.max(queues),
            _ => queues,
        }
    }

    /// The outlets that a publisher's flow reaches. The relay cannot route, so there each
    /// publisher has a consumer for all its keys.
    pub fn outlets_of(&self, publisher: usize, flow: usize) -> impl Iterator<Item = usize> {
        match self.routes.queue_of(publisher, flow) {
            None => (0..self.outlets()).step_by(1),
            Some(_) if self.is_relayed => (publisher..publisher + 1).step_by(1),
            Some(queue) => (queue..self.outlets()).step_by(self.routes.queues.len()),
        }
    }

    pub fn consumers(&self) -> usize {
        if self.is_relayed { self.outlets() } else { self.workload.consumers }
    }

    /// How many arrivals finish one message: its deliveries, or the replies to them.
    pub fn copies(&self) -> u64 {
        self.outlets_of(0, 0).count() as u64
    }

    pub fn is_stamped(&self) -> bool {
        !self.workload.no_verify && self.sizes.iter().all(|size| *size >= STAMP_BYTES)
    }

    pub fn requeues(&self) -> bool {
        self.workload.nack && self.workload.requeue != Some(false)
    }

    /// Why some messages may rightly never arrive, or arrive many times.
    pub fn loss_waiver(&self) -> Waiver {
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
    pub fn body_waiver(&self) -> Waiver {
        let is_received = self.workload.consumers > 0 || self.workload.rpc;
        first_reason([
            (!is_received, "the consumers are elsewhere"),
            (self.workload.no_verify, "verification is off"),
            (!self.is_stamped(), "bodies under 16 bytes hold no stamp"),
        ])
    }

    pub fn repeat_waiver(&self) -> Waiver {
        self.body_waiver().or(first_reason([(self.requeues(), "messages are requeued")]))
    }

    pub fn order_waiver(&self) -> Waiver {
        let workload = &self.workload;
        let has_priorities =
            workload.priorities.is_some() || has(&workload.queue_args, "x-max-priority");
        self.repeat_waiver().or(first_reason([
            (workload.consumers == 0, "replies have no order"),
            (has_priorities, "priorities reorder messages"),
            (has(&workload.message_properties, "x-delay"), "delays reorder messages"),
        ]))
    }

    pub fn is_bounded(&self) -> bool {
        self.bound_waiver().is_none() && self.workload.in_flight != Some(0)
    }

    /// Why a publisher cannot know how many of its messages are under way.
    pub fn bound_waiver(&self) -> Waiver {
        let workload = &self.workload;
        if workload.rpc {
            return None;
        }
        let is_anonymous = !self.is_stamped() && workload.producers > 1;
        self.loss_waiver().or(first_reason([
            (workload.consume_rate().is_some(), SLOWED),
            (is_anonymous, "bodies do not name their publisher"),
        ]))
    }
}

fn has(fields: &Option<Fields>, name: &str) -> bool {
    fields.as_ref().is_some_and(|fields| fields.contains(name))
}

fn first_reason<const N: usize>(cases: [(bool, &'static str); N]) -> Waiver {
    cases.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

fn validate(workload: &Workload) -> Result<()> {
    let w = workload;
    let positive = [
        ("time", w.time),
        ("interval", Some(w.interval)),
        ("patience", Some(w.patience)),
        ("rate", w.rate),
        ("publishing-interval", w.publishing_interval),
        ("consumer-rate", w.consumer_rate),
        ("consumer-latency", w.consumer_latency),
        ("confirm", w.confirm.map(|n| n as f64)),
        ("ptxsize", w.ptxsize.map(|n| n as f64)),
        ("ctxsize", w.ctxsize.map(|n| n as f64)),
        ("channels", Some(w.channels.into())),
        ("shuffle-acks", w.shuffle_acks.map(f64::from)),
        ("multi-ack-every", Some(w.multi_ack_every as f64)),
        ("in-flight-bytes", Some(w.in_flight_bytes as f64)),
        ("priorities", w.priorities.map(f64::from)),
        ("queues", w.queues.map(|n| n as f64)),
        ("keys", w.keys.map(|n| n as f64)),
    ];
    for (name, value) in positive {
        ensure!(value.is_none_or(|n| n > 0.0 && n <= 1e9), "--{name} must be above 0, up to 10^9");
    }
    let counts = [Some(w.producers), Some(w.consumers), Some(w.idle), w.queues, w.bindings, w.keys];
    ensure!(
        counts.into_iter().flatten().all(|count| count <= LOAD_OBJECTS_MAX),
        "a run may have at most {LOAD_OBJECTS_MAX} of each: clients, queues, bindings, keys"
    );
    let unsettled_max = w.ctxsize.unwrap_or(1).next_multiple_of(w.settled_together());
    let fault = first_reason([
        (w.producers == 0 && w.consumers == 0, "a run needs a publisher or a consumer"),
        (!(0.0..=1e9).contains(&w.warmup_seconds()), "--warmup must be from 0 to 10^9"),
        (w.interval < 0.01, "--interval must be at least 0.01"),
        (w.framemax.is_some_and(|n| n > 0 && n < 4096), "--framemax must be at least 4096"),
        (w.rate.and(w.publishing_interval).is_some(), "--rate excludes --publishing-interval"),
        (w.consumer_rate.and(w.consumer_latency).is_some(), "-R excludes --consumer-latency"),
        (w.quorum_queue && w.stream_queue, "--quorum-queue excludes --stream-queue"),
        (w.autoack && w.nack, "--autoack excludes --nack"),
        (w.polling && w.consumer_args.is_some(), "--polling excludes --consumer-args"),
        (w.confirm.and(w.ptxsize).is_some(), "--confirm excludes --ptxsize"),
        (w.rpc && w.ptxsize.or(w.ctxsize).is_some(), "--rpc excludes transactions"),
        (w.autoack && w.ctxsize.is_some(), "--autoack excludes --ctxsize"),
        (w.autoack && w.shuffle_acks.is_some(), "--autoack excludes --shuffle-acks"),
        (w.multi_ack_every > 1 && w.shuffle_acks.is_some(), "-A excludes --shuffle-acks"),
        (
            w.channels > 1 && w.consume_rate().is_some(),
            "--channels excludes slowed consumers, since one would hold up the others",
        ),
        (
            w.in_flight.zip(w.ptxsize).is_some_and(|(most, size)| most > 0 && most < size),
            "--in-flight is below --ptxsize, so no transaction would ever fill",
        ),
        (
            w.prefetch().is_some_and(|prefetch| unsettled_max > prefetch),
            "-A, --shuffle-acks or --ctxsize is above the prefetch, so no ack would ever be sent",
        ),
    ]);
    fault.map_or(Ok(()), |fault| Err(anyhow::anyhow!(fault)))
}
