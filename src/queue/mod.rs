//! One queue. It knows messages only by their sequence numbers in the logs of its lanes.
//!
//! [`Queue`] coordinates three parts:
//! - `common` has what every queue has: a definition, a lifecycle, lanes, counts and a timer.
//! - `machine` is one of `work` (a classic or quorum queue), `stream` and `delay` (the hidden queue
//!   of an exchange that delays or deduplicates). It has the rules by which messages move.
//! - `requests` answers what sessions ask, and keeps the requests that must wait.
//!
//! A queue does no I/O. It leaves what it wants done in a [`Context`], and it stops when its
//! [`TurnBudget`] is spent or a message must be read. The shard then advances it again.

mod age;
mod browse;
mod common;
mod consumer_set;
mod context;
mod credit;
mod deduplication;
mod delay;
mod drain;
mod ending;
mod footprint;
mod forward;
mod grace;
pub mod history;
mod incoming;
mod lane;
mod lanes;
mod lifecycle;
mod machine;
mod outgoing;
mod rank;
mod remote;
mod reoffer;
mod report;
mod requests;
#[cfg(test)]
mod rig;
mod row;
mod split;
mod stream;
mod unacked;
mod work;

use std::sync::Arc;

use self::browse::Browses;
use self::common::Common;
pub use self::context::{Context, TurnBudget};
use self::credit::Credit;
pub use self::footprint::Footprint;
pub use self::forward::{Forward, ForwardCause, ForwardOutcome, OutgoingRange};
pub use self::incoming::{IncomingBatch, LateConfirm};
use self::lifecycle::Phase;
use self::machine::Machine;
use self::requests::Requests;
use crate::base::ids::{ConsumerAddr, LaneId, ShardId};
use crate::command::QueueRequest;
use crate::command::cluster::Claim;
use crate::command::{
    Offer, Page, PageRequest, RedriveCommand, RedriveProgress, Responder, ToQueue, ToSession,
};
use crate::message::Batch;
use crate::stats::{Counts, Event, QueueReport, QueueTimes};
pub use crate::store::DeathReason;
use crate::store::{LogKey, Store};
use crate::topology::QueueDef;
use crate::topology::StreamOffset;

pub struct Queue {
    common: Common,
    machine: Machine,
    requests: Requests,
    browses: Browses,
}

impl Queue {
    pub fn new(def: Arc<QueueDef>, now_ms: u64) -> Self {
        Self {
            machine: Machine::new(&def),
            common: Common::new(def, now_ms),
            requests: Requests::default(),
            browses: Browses::default(),
        }
    }

    /// Takes over a lane that recovery found.
    pub fn adopt(&mut self, lane: LaneId, cx: &mut Context) {
        let settings = &self.common.def.settings;
        let lane = self.common.lanes.open(lane, cx.store);
        lane.set_ttl_if_unknown(settings.message_ttl_ms, cx.store);
        if let Machine::Work(work) = &mut self.machine {
            work.recover(lane, settings, cx);
        }
    }

    /// Takes over the logs of a replicated queue, and what sessions say that they had of it.
    pub fn take_over(&mut self, claims: Vec<Claim>, cx: &mut Context) {
        let keys = cx.store.copied_logs(self.common.def.id);
        keys.iter().for_each(|key| _ = self.common.lanes.open(key.lane, cx.store));
        remote::restore(claims, &mut self.machine, &mut self.common, cx);
        keys.iter().for_each(|key| self.adopt(key.lane, cx));
    }

    /// It had a consumer under an earlier leader, who may have died with that.
    pub fn note_past_consumer(&mut self, cx: &mut Context) {
        if self.common.lifecycle.is_open() {
            self.requests.note_consumer_left(&mut self.machine, &mut self.common, cx);
        }
    }

    /// As [`Queue::handle`], for a session on another node. That may settle what it was given by an
    /// earlier process, and this queue has since given to another.
    pub fn handle_remote(&mut self, command: ToQueue, cx: &mut Context) {
        match command {
            ToQueue::Settle(session, settlement) => {
                remote::settle(session, settlement, &mut self.machine, &mut self.common, cx)
            }
            command => self.handle(command, cx),
        }
    }

    /// Ends the sessions that `have_gone` with their node. Nothing is dispatched in between, or what
    /// one gives back would go to the next, and use up its delivery limit.
    pub fn end_sessions(&mut self, have_gone: impl Fn(ShardId) -> bool, cx: &mut Context) {
        for (session, consumers) in remote::sessions(&self.machine, &self.common, &self.requests) {
            if have_gone(session.connection.shard) {
                let end = QueueRequest::EndSession(consumers);
                self.requests.take(session, end, &mut self.machine, &mut self.common, cx);
            }
        }
        self.drop_browses_unless_open();
    }

    /// Where a consumer would begin under another leader. `None` if there is no such consumer.
    pub fn consumer_offset(&self, consumer: ConsumerAddr) -> Option<StreamOffset> {
        remote::offset(consumer, &self.machine)
    }

    /// Applies other policies from now on. The messages that the queue has keep their TTLs.
    pub fn redefine(&mut self, def: Arc<QueueDef>, now_ms: u64) {
        if def.settings.expires_ms != self.common.def.settings.expires_ms {
            self.common.lifecycle.note_use(now_ms);
        }
        let old = std::mem::replace(&mut self.common.def, def);
        if let Machine::Work(work) = &mut self.machine {
            work.note_redefined(old);
        }
    }

    /// Takes as much of a batch as the queue lets in, and notes the result in `incoming`.
    pub fn enqueue(&mut self, batch: &Batch, incoming: &mut IncomingBatch, cx: &mut Context) {
        self.common.counts[Event::Publish] += u64::from(batch.count());
        match self.common.lifecycle.phase() {
            Phase::Open
                if incoming.offer == Offer::Tentative
                    && !self.machine.is_awaited(&self.common, cx.store) =>
            {
                incoming.refuse_all(batch)
            }
            Phase::Open => self.machine.enqueue(batch.clone(), incoming, &mut self.common, cx),
            Phase::Damaged(_) => incoming.refuse_all(batch),
            Phase::Expiring { .. } | Phase::Draining | Phase::Ended => {
                return ending::drop_batch(batch, incoming, &mut self.common);
            }
        }
        self.advance(cx);
        incoming.is_stored = self.common.lanes.stores_offered(batch.meta, incoming.offer);
    }

    /// Handles a command. What follows from it may wait for the next [`Queue::advance`], so that
    /// many acknowledgements are answered by one batch of deliveries.
    pub fn handle(&mut self, command: ToQueue, cx: &mut Context) {
        let Self { common, machine, .. } = self;
        match command {
            ToQueue::Request(session, request) => {
                // Earlier commands take effect first.
                self.advance(cx);
                self.requests.take(session, request, &mut self.machine, &mut self.common, cx);
                self.drop_browses_unless_open();
            }
            ToQueue::Settle(session, settlement) => machine.settle(session, settlement, common, cx),
            ToQueue::DeliveryWindow { consumer, bytes } => {
                machine.update_credit(consumer, |credit| credit.resize_window(bytes));
            }
            ToQueue::SharePrefetch(consumer, is_shared) => {
                let change =
                    if is_shared { Credit::share_prefetch } else { Credit::stop_sharing_prefetch };
                machine.update_credit(consumer, change);
                machine.stop_awaiting_credit(consumer);
            }
            ToQueue::Credit { consumer, count, reserved } => {
                self.use_credit(consumer, count, reserved, cx);
            }
            ToQueue::CreditExhausted(consumer) => machine.stop_awaiting_credit(consumer),
            ToQueue::Close => {
                ending::close(machine, common, cx);
                self.follow_lifecycle(cx);
            }
        }
    }

    /// Delivers what a session's credit allows at once, and lets the rest of the credit lapse.
    fn use_credit(&mut self, consumer: ConsumerAddr, count: u32, reserved: u32, cx: &mut Context) {
        self.machine.update_credit(consumer, |credit| credit.grant(count));
        cx.outbox.delivery_room.resume_turn(self.common.def.id);
        self.advance(cx);
        self.machine.update_credit(consumer, Credit::lapse);
        cx.outbox.to_session(consumer.session, ToSession::CreditUsed(reserved));
        // The consumer asks again for what has come meanwhile, before that loses its protection
        // from the TTL and the length limit.
        self.advance(cx);
        if let Machine::Work(work) = &mut self.machine {
            work.consumers_mut().stop_awaiting_credit_unless_requested(consumer);
        }
    }

    /// Does whatever is due and possible.
    pub fn advance(&mut self, cx: &mut Context) {
        let Self { common, machine, requests, .. } = self;
        common.timer.clear();
        if common.def.is_retired() {
            ending::confirm_dropped(common, cx);
        }
        requests.continue_releases(machine, common, cx);
        if let Machine::Work(work) = machine {
            work.continue_purges(common, cx);
            requests.answer_purges(work, common, cx);
        }
        match common.lifecycle.phase() {
            Phase::Open if !cx.is_stopping => self.advance_open(cx),
            Phase::Open if machine.has_transient_outgoing() => machine.forward(common, cx),
            Phase::Expiring { .. } | Phase::Draining => {
                ending::advance(machine, common, cx);
                self.follow_lifecycle(cx);
            }
            Phase::Open | Phase::Damaged(_) | Phase::Ended => {}
        }
        self.requests.continue_behind_marks(&mut self.machine, &mut self.common, cx);
        self.common.backlog_time.note(self.common.lanes.has_ready(), cx.now_ms);
    }

    #[inline]
    fn advance_open(&mut self, cx: &mut Context) {
        let Self { common, machine, requests, browses } = self;
        // Pages go first, or a queue that is always busy would never finish one.
        browses.serve(machine, common, cx);
        match machine {
            Machine::Work(work) => {
                work.advance(common, cx);
                requests.serve_gets(work, common, cx);
                requests.retry_removals(machine, common, cx);
                ending::begin_if_unused(machine, common, cx);
                if !common.lifecycle.is_open() {
                    return self.follow_lifecycle(cx);
                }
            }
            Machine::Stream(stream) => stream.advance(common, cx),
            Machine::Delay(buffer) => buffer.advance(common, cx),
        }
        machine.forward(common, cx);
        if let Machine::Work(work) = machine {
            work.continue_redrive(common, cx);
        }
        common.lanes.continue_loading_oldest_times(cx.store);
        if let Some(lane) = common.lanes.damaged(cx.store) {
            ending::stop_damaged(lane, machine, common, cx);
            self.follow_lifecycle(cx);
        }
    }

    /// Deals with all who wait for a queue that is no longer open.
    fn follow_lifecycle(&mut self, cx: &mut Context) {
        self.requests.follow_lifecycle(&self.machine, &self.common, cx);
        self.drop_browses_unless_open();
    }

    fn drop_browses_unless_open(&mut self) {
        if !self.common.lifecycle.is_open() {
            self.browses = Browses::default();
        }
    }

    /// Takes the shard's report on a [`Forward`]. Returns how many of its messages the queue has
    /// dropped, as they were unroutable or refused.
    pub fn forwarded(
        &mut self,
        sent: OutgoingRange,
        outcome: &ForwardOutcome,
        cx: &mut Context,
    ) -> u64 {
        if let Some(drain) = self.common.lifecycle.drain() {
            drain.note_progress(cx.now_ms);
        }
        match &mut self.machine {
            Machine::Work(work) => work.forwarded(sent, outcome, &mut self.common, cx),
            Machine::Delay(buffer) => buffer.forwarded(sent, outcome, &mut self.common, cx),
            Machine::Stream(_) => unreachable!("a stream forwards nothing"),
        }
    }

    /// Answers all who still wait and deletes the logs, as the catalog has removed the queue.
    pub fn remove(&mut self, cx: &mut Context) {
        if let Machine::Delay(buffer) = &self.machine {
            buffer.warn_of_refused(&self.common.def);
        }
        self.end(cx);
        self.common.lanes.iter().for_each(|lane| cx.store.delete(lane.key()));
        cx.store.forget_seen(self.common.def.id);
    }

    /// Answers all who still wait, as the queue is about to be dropped.
    pub fn end(&mut self, cx: &mut Context) {
        self.common.lifecycle.end();
        ending::confirm_dropped(&mut self.common, cx);
        ending::turn_away_clients(&mut self.machine, cx);
        self.requests.answer_all(&mut self.machine, &mut self.common, cx);
        self.drop_browses_unless_open();
    }

    /// Begins to read a page. The responder is dropped unanswered if the queue is not open, or
    /// ceases to be.
    pub fn browse(&mut self, request: PageRequest, responder: Responder<Page>, cx: &mut Context) {
        if self.common.lifecycle.is_open() {
            self.browses.begin(request, responder, &self.common, cx.store);
        }
    }

    /// Returns the progress of the latest redrive. For a start, `None` says that one is running.
    pub fn redrive(&mut self, command: RedriveCommand, cx: &Context) -> Option<RedriveProgress> {
        let Machine::Work(work) = &mut self.machine else { return None };
        work.redrive(command, &self.common.lanes, cx.store)
    }

    /// Frees what it no longer needs, and measures the rest. The shard calls this now and then,
    /// if the queue has acted. The flag asks it to advance the queue, and so to call again.
    pub fn upkeep(&mut self, store: &mut Store, now_ms: u64) -> (Footprint, bool) {
        let Self { common, machine, browses, .. } = self;
        let is_lane_in_use = !browses.is_empty() || !common.lifecycle.is_open();
        let is_done = is_lane_in_use || common.lanes.remove_empty(store);
        let was_held_back = common.is_held_back;
        let footprint = footprint::shrink(machine, common, store, now_ms);
        (footprint, !is_done || was_held_back || common.is_held_back)
    }

    /// When something next happens by the clock alone.
    pub fn deadline_ms(&self) -> Option<u64> {
        self.common.timer.deadline_ms()
    }

    pub fn def(&self) -> &QueueDef {
        &self.common.def
    }

    pub fn log_keys(&self) -> impl Iterator<Item = LogKey> {
        self.common.lanes.iter().map(|lane| lane.key())
    }

    pub fn has_outgoing(&self) -> bool {
        self.machine.outgoing().is_some_and(|it| !it.is_empty())
    }

    /// About how much of the `bytes` that its messages take is not waiting to go on to other queues.
    pub fn consumable_part(&self, bytes: u64, store: &Store) -> u64 {
        let live = self.common.lanes.live_count(store);
        let waiting = match &self.machine {
            _ if self.is_damaged() => live,
            Machine::Delay(_) => live,
            machine => machine.outgoing().map_or(0, |it| it.total().count),
        };
        (u128::from(bytes) * u128::from(live - waiting) / u128::from(live.max(1))) as u64
    }

    pub fn is_damaged(&self) -> bool {
        self.common.lifecycle.is_damaged()
    }

    /// How many dead letters a stop of the broker should wait for, as a restart would drop them.
    pub fn unsent_at_stop(&self) -> u64 {
        match self.common.lifecycle.phase() {
            Phase::Damaged(_) | Phase::Ended => 0,
            _ => self.machine.outgoing().map_or(0, |it| it.transient_count()),
        }
    }

    /// Whether the queue's report may be anything but zeros.
    pub fn has_been_used(&self) -> bool {
        !self.common.lanes.is_empty()
            || self.machine.has_had_consumers()
            || self.common.counts != Counts::default()
    }

    pub fn report(&self, store: &Store) -> QueueReport {
        report::report(&self.machine, &self.common, store)
    }

    /// How long the delivered messages had waited.
    pub fn waits(&self) -> Option<&QueueTimes> {
        self.common.waits.histogram()
    }

    /// Whether the oldest message may be older than the report says.
    pub fn lacks_oldest_time(&self, store: &Store) -> bool {
        !matches!(self.machine, Machine::Delay(_))
            && !self.is_damaged()
            && self.common.lanes.iter().any(|lane| lane.lacks_oldest_time(store))
    }

    /// Learns when the oldest message came. Returns false if that takes a read, after which the
    /// queue finishes the job by itself.
    pub fn load_oldest_time(&mut self, store: &mut Store) -> bool {
        self.common.lanes.load_oldest_times(store)
    }

    /// Notes the quantities that must return to zero when all clients and messages are gone.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        self.requests.balances(note);
        report::balances(&self.machine, &self.common.lanes, note);
    }
}
