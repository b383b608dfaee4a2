//! Receives messages: checks, times, counts and acknowledges them.

use anyhow::{Context as _, Result};
use hashbrown::HashMap;

use super::acks::Acks;
use super::client::Context;
use super::clock::{NEVER, Nanos, nanos};
use super::ledger::Streak;
use super::plan::Plan;
use super::stamp::{Mark, Sent};
use crate::message::{Properties, frame};
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::{BasicGet, BasicPublish};

pub struct Delivery<'a> {
    /// `None` from the relay, which gives no tags.
    pub tag: Option<u64>,
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Consumer,
    /// A consumer that answers each message.
    Server {
        channel: u16,
        frame_max: usize,
    },
    /// The receiving half of this publisher, which gets the answers.
    Caller(usize),
}

/// A consumer that uses `basic.get`.
struct Poller {
    request: Vec<u8>,
    pause: Nanos,
    /// `NEVER` while a request is unanswered.
    next: Nanos,
}

/// The part of a consumer that changes with every message, small enough to stay in registers.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// Messages taken from the current read, and how many it may give.
    taken: u64,
    allowed: u64,
    streak: Streak,
    /// The time in the latest stamps, and how many in a row had it.
    sent: Sent,
    sent_count: u64,
}

impl Cursor {
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.taken == self.allowed
    }
}

pub struct Consumer {
    role: Role,
    ledger: usize,
    is_stamped: bool,
    acks: Option<Acks>,
    /// How many more messages it is to receive.
    remaining: u64,
    /// The time that it spends on each message, and when it is free for the next.
    pace: Nanos,
    free_at: Nanos,
    poller: Option<Poller>,
    /// Streaks of the current read, which go to the ledger under one lock.
    streaks: Vec<Streak>,
    /// For each flow, one past the highest sequence number received.
    reached: HashMap<u32, u64>,
}

impl Consumer {
    pub fn new(plan: &Plan, index: usize, queue: &str, frame_max: usize) -> Self {
        let (workload, channel) = (&plan.workload, plan.channel_of(index));
        let poller = workload.polling.then(|| {
            let mut request = Vec::new();
            let get = BasicGet { queue: queue.as_bytes(), no_ack: workload.autoack };
            get.encode(channel, &mut request);
            Poller { request, pause: u64::from(workload.polling_interval) * 1_000_000, next: 0 }
        });
        Self {
            role: if workload.rpc { Role::Server { channel, frame_max } } else { Role::Consumer },
            ledger: index % plan.outlets(),
            acks: (!workload.autoack).then(|| Acks::new(workload, channel)),
            remaining: workload.cmessages.unwrap_or(u64::MAX),
            pace: workload.consume_rate().map_or(0, |rate| nanos(rate.recip())),
            poller,
            ..Self::of_replies(plan, 0)
        }
    }

    pub fn of_replies(plan: &Plan, publisher: usize) -> Self {
        Self {
            role: Role::Caller(publisher),
            ledger: plan.outlets() + publisher,
            is_stamped: plan.is_stamped(),
            acks: None,
            remaining: u64::MAX,
            pace: 0,
            free_at: 0,
            poller: None,
            streaks: Vec::new(),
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
    pub fn begin(&mut self, now: Nanos) -> Cursor {
        // A slowed consumer may make up for a late wake-up, but saves no time while it is idle.
        const CATCH_UP: Nanos = 2_000_000;
        self.free_at = self.free_at.max(now - CATCH_UP);
        let turns = now
            .checked_sub(self.free_at)
            .map_or(0, |late| late.checked_div(self.pace).map_or(u64::MAX, |turns| turns + 1));
        Cursor { allowed: turns.min(self.remaining), ..Cursor::default() }
    }

    #[inline(always)]
    pub fn accept(
        &mut self,
        cursor: &mut Cursor,
        delivery: Delivery,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) -> Result<()> {
        cursor.taken += 1;
        if self.is_stamped {
            match context.plan.noise.verify(delivery.body) {
                None => context.tally.corrupt += 1,
                Some((mark, sent)) => {
                    if mark != cursor.streak.next {
                        self.end_streak(cursor.streak);
                        cursor.streak.first = mark;
                    }
                    cursor.streak.next = Mark(mark.0.wrapping_add(1));
                    if sent != cursor.sent {
                        self.time(cursor.sent, cursor.sent_count, context);
                        (cursor.sent, cursor.sent_count) = (sent, 0);
                    }
                    cursor.sent_count += 1;
                }
            }
        }
        if let Role::Server { channel, frame_max } = self.role {
            reply(delivery.properties, delivery.body, channel, frame_max, out)?;
        }
        if let Some(acks) = &mut self.acks {
            acks.add(delivery.tag, out);
        }
        Ok(())
    }

    /// Settles what it has received, and takes no more.
    pub fn stop(&mut self, out: &mut Vec<u8>) {
        self.acks.iter_mut().for_each(|acks| acks.finish(out));
        self.remaining = 0;
    }

    /// The size on the wire of the get or ack that makes room for more, and for how many.
    pub fn request_bytes_and_deliveries(&self) -> Option<(usize, u64)> {
        let get = self.poller.as_ref().map(|poller| (poller.request.len(), 1));
        get.or(self.acks.as_ref().map(Acks::frame_bytes_and_deliveries))
    }

    #[inline(never)]
    fn end_streak(&mut self, streak: Streak) {
        if streak.first != streak.next {
            self.streaks.push(streak);
        }
    }

    #[inline(never)]
    fn time(&self, sent: Sent, count: u64, context: &mut Context) {
        let workload = &context.plan.workload;
        if let Role::Caller(_) = self.role {
            context.tally.round_trip.record(sent.age(context.now), count);
        } else if workload.producers > 0 || workload.clocks_agree {
            context.tally.delivery.record(sent.age(context.now), count);
        }
    }

    /// Books the messages of a read, and tells their publishers.
    pub fn finish(&mut self, cursor: Cursor, context: &mut Context) {
        if cursor.taken == 0 {
            return;
        }
        self.time(cursor.sent, cursor.sent_count, context);
        self.end_streak(cursor.streak);
        self.remaining -= cursor.taken;
        self.free_at += cursor.taken * self.pace;
        self.on_answer(context.now);

        let Context { plan, board, driver, .. } = *context;
        let mut ledger = board.ledger(self.ledger);
        // Arrivals of this read that are not yet credited to their publisher.
        let mut owed = (0, 0);
        for streak in self.streaks.drain(..) {
            let flow = streak.first.flow();
            let new = ledger.record(streak, self.reached.entry(flow).or_default());
            let (Role::Consumer, Some(publisher)) = (self.role, plan.publisher_of(flow)) else {
                continue;
            };
            if publisher != owed.0 && owed.1 > 0 {
                board.credit(owed.0, std::mem::take(&mut owed.1), driver);
            }
            owed = (publisher, owed.1 + new);
        }
        if let Role::Caller(publisher) = self.role {
            context.tally.replies += cursor.taken;
            owed = (publisher, cursor.taken);
        } else {
            context.tally.delivered += cursor.taken;
            if self.role == Role::Consumer && !self.is_stamped && plan.workload.producers > 0 {
                owed = (0, cursor.taken);
            }
        }
        if owed.1 > 0 {
            board.credit(owed.0, owed.1, driver);
        }
    }

    /// Notes the answer to a `basic.get`.
    pub fn on_answer(&mut self, now: Nanos) {
        if let Some(poller) = &mut self.poller {
            poller.next = self.free_at.max(now + poller.pause);
        }
    }

    /// Sends a `basic.get` if one is due, and gives the time at which to ask again.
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
