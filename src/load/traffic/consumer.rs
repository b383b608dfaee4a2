//! Receives messages: checks, times, counts and acknowledges them.

use anyhow::{Context as _, Result};
use hashbrown::HashMap;

use super::acks::{Acknowledger, CreditFrame};
use super::context::WorkerContext;
use crate::load::clock::{NEVER, Nanos, Stage, nanos};
use crate::load::verify::arrivals::MessageRange;
use crate::load::verify::body::{FlowPosition, SendTime, verify_by_header};
use crate::load::workload::plan::RunPlan;
use crate::message::{Properties, frame};
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::{BasicGet, BasicPublish};

pub struct ReceivedMessage<'a> {
    /// `None` from the relay, which sends no tags.
    pub tag: Option<u64>,
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
enum ConsumerRole {
    Consumer,
    /// A consumer that answers each message.
    RpcServer {
        channel: u16,
        frame_max: usize,
    },
    /// The receiving half of this publisher, which gets the answers.
    RpcClient(usize),
}

/// A consumer that uses `basic.get`.
struct Poller {
    request: Vec<u8>,
    pause: Nanos,
    /// When to send the next request. `NEVER` while one is unanswered.
    next: Nanos,
}

/// The part of a consumer that changes with every message, small enough to stay in registers.
#[derive(Clone, Copy, Default)]
pub struct ReadState {
    /// Messages taken from the current read, and how many may be.
    taken: u64,
    allowed: u64,
    range: MessageRange,
    /// The time in the latest preambles, and how many in a row had it.
    sent: SendTime,
    sent_count: u64,
}

impl ReadState {
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.taken == self.allowed
    }
}

pub struct Consumer {
    role: ConsumerRole,
    /// The index of the record of arrivals that the messages go to.
    arrivals_index: usize,
    has_preamble: bool,
    acks: Option<Acknowledger>,
    /// How many more messages the consumer is to receive.
    remaining: u64,
    /// The time that the consumer spends on each message, and when it is free for the next.
    pace: Nanos,
    free_at: Nanos,
    /// The microseconds that `pace` is in turn, if it varies, counted from the first read.
    paces: Vec<Stage>,
    first_read: Option<Nanos>,
    poller: Option<Poller>,
    /// The ranges of the current read, which are recorded under one lock.
    ranges: Vec<MessageRange>,
    /// For each flow, one past the highest sequence number received.
    reached: HashMap<u32, u64>,
}

impl Consumer {
    pub fn new(plan: &RunPlan, index: usize, queue: &str, frame_max: usize) -> Self {
        let (workload, channel) = (&plan.workload, plan.channel_of_consumer(index));
        let poller = workload.polling.then(|| {
            let mut request = Vec::new();
            let get = BasicGet { queue: queue.as_bytes(), no_ack: workload.autoack };
            get.encode(channel, &mut request);
            Poller { request, pause: u64::from(workload.polling_interval) * 1_000_000, next: 0 }
        });
        Self {
            role: if workload.rpc {
                ConsumerRole::RpcServer { channel, frame_max }
            } else {
                ConsumerRole::Consumer
            },
            arrivals_index: index % plan.destinations(),
            acks: (!workload.autoack).then(|| Acknowledger::new(workload, channel)),
            remaining: workload.cmessages.unwrap_or(u64::MAX),
            pace: workload.consume_rate().map_or(0, |rate| nanos(rate.recip())),
            paces: workload.variable_latency.clone(),
            poller,
            ..Self::of_replies(plan, 0)
        }
    }

    pub fn of_replies(plan: &RunPlan, publisher: usize) -> Self {
        Self {
            role: ConsumerRole::RpcClient(publisher),
            arrivals_index: plan.destinations() + publisher,
            has_preamble: plan.has_preamble(),
            acks: None,
            remaining: u64::MAX,
            pace: 0,
            free_at: 0,
            paces: Vec::new(),
            first_read: None,
            poller: None,
            ranges: Vec::new(),
            reached: HashMap::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.remaining == 0
    }

    /// When a slowed consumer is free for its next message.
    pub fn free_at(&self) -> Nanos {
        self.free_at
    }

    /// Starts on a read, which `finish` ends.
    pub fn begin(&mut self, now: Nanos) -> ReadState {
        // A slowed consumer may make up for a late wake-up, but saves no time while it is idle.
        const CATCH_UP: Nanos = 2_000_000;
        if !self.paces.is_empty() {
            let stage = Stage::index_at(&self.paces, now - *self.first_read.get_or_insert(now));
            self.pace = Nanos::from(self.paces[stage].value) * 1000;
        }
        self.free_at = self.free_at.max(now - CATCH_UP);
        let share = now
            .checked_sub(self.free_at)
            .map_or(0, |late| late.checked_div(self.pace).map_or(u64::MAX, |share| share + 1));
        ReadState { allowed: share.min(self.remaining), ..ReadState::default() }
    }

    #[inline(always)]
    pub fn accept(
        &mut self,
        read: &mut ReadState,
        delivery: ReceivedMessage,
        out: &mut Vec<u8>,
        context: &mut WorkerContext,
    ) -> Result<()> {
        read.taken += 1;
        if self.has_preamble {
            let by_header = || verify_by_header(delivery.properties, delivery.body);
            match context.plan.filler.verify(delivery.body).or_else(by_header) {
                None => context.measurements.corrupt += 1,
                Some((position, sent)) => {
                    if position != read.range.next {
                        self.end_range(read.range);
                        read.range.first = position;
                    }
                    read.range.next = FlowPosition(position.0.wrapping_add(1));
                    if sent != read.sent {
                        self.record_latency(read.sent, read.sent_count, context);
                        (read.sent, read.sent_count) = (sent, 0);
                    }
                    read.sent_count += 1;
                }
            }
        }
        if let ConsumerRole::RpcServer { channel, frame_max } = self.role {
            reply(delivery.properties, delivery.body, channel, frame_max, out)?;
        }
        if let Some(acks) = &mut self.acks {
            acks.add(delivery.tag, out);
        }
        Ok(())
    }

    /// Settles what has been received, and takes no more.
    pub fn stop(&mut self, out: &mut Vec<u8>) {
        self.acks.iter_mut().for_each(|acks| acks.finish(out));
        self.remaining = 0;
    }

    /// The get or the ack with which this consumer asks for more.
    pub fn credit_frame(&self) -> Option<CreditFrame> {
        let get = self
            .poller
            .as_ref()
            .map(|poller| CreditFrame { bytes: poller.request.len(), deliveries: 1 });
        get.or(self.acks.as_ref().map(Acknowledger::credit_frame))
    }

    #[inline(never)]
    fn end_range(&mut self, range: MessageRange) {
        if range.first != range.next {
            self.ranges.push(range);
        }
    }

    #[inline(never)]
    fn record_latency(&self, sent: SendTime, count: u64, context: &mut WorkerContext) {
        let workload = &context.plan.workload;
        if let ConsumerRole::RpcClient(_) = self.role {
            context.measurements.round_trip.record(sent.age(context.now), count);
        } else if workload.producers > 0 || workload.clocks_agree {
            context.measurements.delivery.record(sent.age(context.now), count);
        }
    }

    /// Records the messages of a read, and tells their publishers.
    pub fn finish(&mut self, read: ReadState, context: &mut WorkerContext) {
        if read.taken == 0 {
            return;
        }
        self.record_latency(read.sent, read.sent_count, context);
        self.end_range(read.range);
        self.remaining -= read.taken;
        self.free_at += read.taken * self.pace;
        self.on_get_reply(context.now);

        let WorkerContext { plan, shared, worker, .. } = *context;
        let mut arrivals = shared.arrivals(self.arrivals_index);
        // Consecutive arrivals of one publisher are reported to it together.
        let (mut sender, mut unreported) = (0, 0);
        for range in self.ranges.drain(..) {
            let flow = range.first.flow();
            let new = arrivals.record(range, self.reached.entry(flow).or_default());
            let (ConsumerRole::Consumer, Some(publisher)) = (self.role, plan.publisher_of(flow))
            else {
                continue;
            };
            if publisher != sender && unreported > 0 {
                shared.add_arrivals(sender, std::mem::take(&mut unreported), worker);
            }
            (sender, unreported) = (publisher, unreported + new);
        }
        if let ConsumerRole::RpcClient(publisher) = self.role {
            context.measurements.replies += read.taken;
            (sender, unreported) = (publisher, read.taken);
        } else {
            context.measurements.delivered += read.taken;
            if self.role == ConsumerRole::Consumer
                && !self.has_preamble
                && plan.workload.producers > 0
            {
                (sender, unreported) = (0, read.taken);
            }
        }
        if unreported > 0 {
            shared.add_arrivals(sender, unreported, worker);
        }
    }

    /// Notes the answer to a `basic.get`.
    pub fn on_get_reply(&mut self, now: Nanos) {
        if let Some(poller) = &mut self.poller {
            poller.next = self.free_at.max(now + poller.pause);
        }
    }

    /// Sends a `basic.get` if one is due, and returns the time at which to ask again.
    pub fn poll(&mut self, now: Nanos, out: &mut Vec<u8>) -> Nanos {
        let Some(poller) = self.poller.as_mut().filter(|_| self.remaining > 0) else {
            return NEVER;
        };
        if poller.next <= now {
            out.extend_from_slice(&poller.request);
            poller.next = NEVER;
        }
        poller.next
    }
}

/// Sends a request's body back to where it asks.
#[inline(never)]
fn reply(
    properties: &[u8],
    body: &[u8],
    channel: u16,
    frame_max: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    let Properties { reply_to, correlation_id, .. } = Properties::decode(properties)?;
    let routing_key = reply_to.context("a message has no reply-to: publish with --rpc as well")?;
    BasicPublish { routing_key, ..Default::default() }.encode(channel, out);
    let properties = Properties { correlation_id, ..Default::default() };
    frame::write_header(out, channel, body.len(), |out| properties.encode(out));
    frame::write_body(out, channel, body, frame_max);
    Ok(())
}
