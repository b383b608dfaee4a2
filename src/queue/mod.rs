//! One queue: its ready and unacknowledged messages, its consumers, and the rules that move
//! messages between them. It knows messages only by their place in its lanes' logs.

mod age;
mod balances;
mod browse;
mod consumers;
mod dead_letters;
mod deduplication;
mod delay;
mod dispatch;
mod ending;
mod expiry;
pub mod history;
mod intake;
mod lane;
mod leave;
mod length;
mod order;
mod purge;
mod questions;
mod redrive;
mod refused;
mod report;
mod retry;
mod returns;
mod single_active;
mod stream;
mod transit;

use std::collections::VecDeque;
use std::sync::Arc;

use self::age::Ages;
use self::consumers::Consumers;
use self::dead_letters::DeadLetters;
pub use self::dead_letters::{Cause, Departure, Forward, Reception};
pub use self::intake::Intake;
use self::lane::Lanes;
use self::retry::Retries;
pub use self::transit::{Claim, Ruling};
use crate::base::ids::{LaneId, QueueId, SessionAddr, ShardId};
use crate::base::limits::{QUEUE_TURN_BYTES, QUEUE_TURN_STEPS};
use crate::command::outbox::Outbox;
use crate::command::{Answer, Command, ToQueue};
use crate::stats::Counts;
pub use crate::store::DeathReason;
use crate::store::{Store, SyncPoint};
use crate::topology::{QueueDef, QueueKind, QueueSettings};

/// What a queue works with, and where it leaves what it wants done.
pub struct Context<'a> {
    pub now_ms: u64,
    pub outbox: &'a mut Outbox,
    pub store: &'a mut Store,
    /// Messages for the shard to route, and how many more bytes of them it has room for.
    pub forwards: &'a mut Vec<Forward>,
    pub forward_room_bytes: usize,
    /// Late answers for messages that it has taken.
    pub rulings: &'a mut Vec<Ruling>,
    /// Commands that are sent once the journal has been synced this far.
    pub after_sync: &'a mut VecDeque<(SyncPoint, ShardId, Command)>,
    /// While the broker stops, messages stay where they are, unless a restart would drop them.
    pub halted: bool,
    pub turn: Turn,
}

/// How much a queue may still do before others get the core.
pub struct Turn {
    steps: u32,
    bytes: usize,
    /// Set when the queue had more to do, but not the allowance.
    pub ran_out: bool,
    /// Set when it had messages to forward, but the shard no room for them.
    pub awaits_room: bool,
}

impl Default for Turn {
    fn default() -> Self {
        Self {
            steps: QUEUE_TURN_STEPS,
            bytes: QUEUE_TURN_BYTES,
            ran_out: false,
            awaits_room: false,
        }
    }
}

impl Turn {
    /// For a queue that has had its turn.
    pub fn spent() -> Self {
        Self { steps: 0, ..Self::default() }
    }

    /// Whether there is allowance for one more step.
    fn step(&mut self) -> bool {
        self.ran_out |= self.steps == 0 || self.bytes == 0;
        self.steps = self.steps.saturating_sub(1);
        !self.ran_out
    }

    fn spend(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// A segment is damaged. It takes and gives nothing, but can be deleted.
    Damaged(LaneId),
    /// It is ending, and dead-letters what had expired or overflowed by then.
    Expiring {
        until_ms: u64,
    },
    /// It is ending, and waits for its dead letters to arrive.
    Draining,
    /// It has asked the catalog to remove it.
    Closing,
}

pub struct Queue {
    def: Arc<QueueDef>,
    state: State,
    lanes: Lanes,
    consumers: Consumers,
    /// Each `basic.get` that waits for a read, and whether it is no-ack.
    gets: VecDeque<(SessionAddr, bool)>,
    /// Channels that have ended, and what each is told once all that it held is back.
    ended: VecDeque<(SessionAddr, Answer)>,
    /// Purges and deletes that wait for the messages that are due to die.
    deferred: Vec<questions::Deferred>,
    purges: VecDeque<purge::Purge>,
    /// The answers that say that it is gone, while it is not quite.
    farewells: Vec<(SessionAddr, Answer)>,
    dead_letters: DeadLetters,
    transit: Option<Box<transit::Transit>>,
    retries: Retries,
    browses: Vec<browse::Browse>,
    /// The latest, which may have ended.
    redrive: Option<Box<redrive::Redrive>>,
    counts: Counts,
    ages: Ages,
    /// When it was last declared, polled or left by a consumer.
    used_ms: u64,
    /// When something next happens by the clock alone.
    deadline_ms: Option<u64>,
}

impl Queue {
    pub fn new(def: Arc<QueueDef>, now_ms: u64) -> Self {
        Self {
            state: State::Open,
            lanes: Lanes::new(&def),
            consumers: Consumers::new(&def),
            gets: VecDeque::new(),
            ended: VecDeque::new(),
            deferred: Vec::new(),
            purges: VecDeque::new(),
            farewells: Vec::new(),
            dead_letters: DeadLetters::default(),
            transit: None,
            retries: Retries::default(),
            browses: Vec::new(),
            redrive: None,
            counts: Counts::default(),
            ages: Ages::default(),
            used_ms: now_ms,
            deadline_ms: None,
            def,
        }
    }

    /// Takes over a lane that recovery found.
    pub fn adopt(&mut self, lane: LaneId, cx: &mut Context) {
        let lane = self.lanes.open(lane, cx.store);
        if lane.ttls.is_empty() {
            lane.set_ttl(self.def.settings.message_ttl_ms, cx.store);
        }
        self.dead_letters.resume(lane, cx.store);
        if let Some(retry) = self.def.settings.retry {
            self.retries.resume(retry, lane, cx);
        }
    }

    /// Other policies apply from now on. The messages that it has keep their TTLs.
    pub fn redefine(&mut self, def: Arc<QueueDef>, now_ms: u64) {
        if def.settings.expires_ms != self.settings().expires_ms {
            self.used_ms = now_ms;
        }
        self.dead_letters.outlive(&self.def);
        self.def = def;
    }

    pub fn def(&self) -> &Arc<QueueDef> {
        &self.def
    }

    fn id(&self) -> QueueId {
        self.def.id
    }

    fn settings(&self) -> &QueueSettings {
        &self.def.settings
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.deadline_ms
    }

    pub fn is_damaged(&self) -> bool {
        matches!(self.state, State::Damaged(_))
    }

    fn is_ending(&self) -> bool {
        !matches!(self.state, State::Open | State::Damaged(_))
    }

    /// Whether a stop should wait for it, as it has dead letters that a restart would drop.
    pub fn delays_stop(&self) -> bool {
        self.dead_letters.has_transient()
            && !matches!(self.state, State::Damaged(_) | State::Closing)
    }

    /// Handles a command. What follows from it may wait for the next [`Queue::advance`], so that a
    /// batch of acknowledgements is answered by one batch of deliveries.
    pub fn handle(&mut self, command: ToQueue, cx: &mut Context) {
        match command {
            ToQueue::Ask(channel, question) => self.answer(channel, question, cx),
            ToQueue::Settle(channel, settlement) => self.settle(channel, settlement, cx),
            ToQueue::DeliveryWindow { consumer, bytes } => {
                self.consumers.update(consumer, |it| it.window_bytes += bytes);
            }
            ToQueue::SharePrefetch(consumer, shares) => {
                self.consumers.update(consumer, |it| it.share_prefetch(shares));
                self.consumers.asking.remove(&consumer);
            }
            ToQueue::Credit { consumer, count, reserved } => {
                self.spend_grant(consumer, count, reserved, cx)
            }
            ToQueue::Close if self.is_ending() => {}
            ToQueue::Close => self.close(cx.now_ms, cx),
            ToQueue::CreditExhausted(consumer) => _ = self.consumers.asking.remove(&consumer),
        }
    }

    /// Does whatever is due and possible.
    pub fn advance(&mut self, cx: &mut Context) {
        self.deadline_ms = None;
        if !self.ended.is_empty() {
            self.requeue_ended(cx);
        }
        if !self.purges.is_empty() {
            self.advance_purges(cx);
        }
        match self.state {
            State::Open if !cx.halted => {}
            State::Open if self.delays_stop() => return self.forward_dead_letters(cx),
            State::Expiring { .. } | State::Draining => return self.advance_ending(cx),
            State::Open | State::Damaged(_) | State::Closing => return,
        }
        // Pages go first, or a queue that is always busy would never finish one.
        self.serve_browses(cx);
        if self.def.holds_for.is_some() {
            self.release_due(cx);
        } else if self.def.kind == QueueKind::Stream {
            self.retain(cx);
            self.feed_readers(cx);
        } else {
            self.retry_due(cx);
            self.dispatch(false, cx);
            if !self.spares_head(cx) {
                self.expire_messages(cx.now_ms, cx);
                self.drop_overflow(cx);
            }
            self.serve_gets(cx);
            if !self.deferred.is_empty() {
                self.answer_deferred(cx);
            }
            if self.state == State::Open {
                self.expire_if_unused(cx);
            }
            if self.state != State::Open {
                return;
            }
        }
        self.forward_dead_letters(cx);
        if self.redrive.is_some() {
            self.advance_redrive(cx);
            self.forward_dead_letters(cx);
        }
        if self.ages.is_reading {
            self.date(cx.store);
        }
        if let Some(lane) = self.lanes.damaged(cx.store) {
            self.fail(lane, cx);
        }
    }

    fn wake_at(&mut self, at_ms: u64) {
        self.deadline_ms = Some(self.deadline_ms.map_or(at_ms, |earlier| earlier.min(at_ms)));
    }
}
