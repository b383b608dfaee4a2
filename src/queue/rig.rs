//! Drives one queue against a store in memory, with no shard, for the tests of this module.
//!
//! Messages are written as words: `"a b"` is two messages with those bodies. After each call the
//! rig takes the queue's report, which asserts that every live message is in exactly one state.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::credit::AckMode;
use super::machine::Machine;
use super::{
    Context, Footprint, Forward, ForwardOutcome, IncomingBatch, LateConfirm, Queue, TurnBudget,
};
use crate::base::ids::{
    ConnectionAddr, ConsumerAddr, ConsumerId, LaneId, QueueId, SessionAddr, ShardId,
};
use crate::base::memory::{Account, Charge, Pool, Use};
use crate::base::settings::Settings;
use crate::base::time_history::TimeHistory;
use crate::command::outbox::Outbox;
use crate::command::{
    Command, Offer, Outcome, SeqRange, Settlement, Subscription, ToQueue, ToSession,
};
use crate::message::{self, Batch, BatchMeta, Properties, TableBuf, Value};
use crate::stats::QueueReport;
use crate::store::{Recovered, Store, SyncPoint};
use crate::topology::{DeadLettering, Deduplication, QueueDef};

/// The session of every consumer.
pub(super) const SESSION: SessionAddr = SessionAddr {
    connection: ConnectionAddr { shard: ShardId(0), slot: 0, generation: 0 },
    number: 1,
    generation: 0,
};

pub(super) fn consumer(id: u32) -> ConsumerAddr {
    ConsumerAddr { session: SESSION, id: ConsumerId(id) }
}

pub(super) fn subscription(id: u32, prefetch: u16) -> Subscription {
    Subscription {
        id: ConsumerId(id),
        no_ack: false,
        exclusive: false,
        prefetch,
        shares_prefetch: false,
        window_bytes: 1 << 20,
        arguments: Default::default(),
    }
}

/// Messages of one byte each.
pub(super) fn range(seqs: Range<u64>) -> SeqRange {
    SeqRange { lane: LaneId(0), body_bytes: seqs.end - seqs.start, seqs }
}

pub(super) fn dead_lettering() -> Option<DeadLettering> {
    Some(DeadLettering { exchange: b"dead"[..].into(), routing_key: None, at_least_once: false })
}

pub(super) fn deduplication() -> Option<Deduplication> {
    Some(Deduplication { header: b"id"[..].into(), cache_size: 100, ttl_ms: None })
}

/// Messages whose bodies are also their ids for [`deduplication`].
pub(super) fn with_ids(words: &str) -> Batch {
    with_headers(words, |word| TableBuf::default().with("id", Value::String(word.as_bytes())))
}

pub(super) fn with_headers(words: &str, headers: impl Fn(&str) -> TableBuf) -> Batch {
    let mut frames = Vec::new();
    for word in words.split(' ') {
        let headers = headers(word);
        let properties = Properties { headers: Some(headers.as_table()), ..Properties::default() };
        message::write(&mut frames, b"", b"key", &properties, word.as_bytes());
    }
    Batch::parse(frames.into(), BatchMeta::default()).unwrap()
}

pub(super) fn bodies<'a>(batches: impl Iterator<Item = &'a Batch>) -> String {
    let bodies: Vec<_> = batches.flat_map(Batch::messages).map(|it| it.body()).collect();
    String::from_utf8(bodies.join(&b' ')).unwrap()
}

pub(super) struct Rig {
    queue: Queue,
    now_ms: u64,
    pub(super) time_history: TimeHistory,
    store: Store,
    outbox: Outbox,
    forwards: Vec<Forward>,
    late_confirms: Vec<LateConfirm>,
    after_sync: VecDeque<(SyncPoint, ShardId, Command)>,
}

impl Rig {
    /// A transient classic queue at time 0, but for what `define` changes.
    pub(super) fn new(define: impl FnOnce(&mut QueueDef)) -> Self {
        let mut def = QueueDef::default();
        define(&mut def);
        Self {
            queue: Queue::new(Arc::new(def), 0),
            now_ms: 0,
            time_history: TimeHistory::default(),
            store: Store::new(
                Settings::default().budget(),
                Account::new(Pool::new(Settings::default().memory_limit_bytes)),
                Recovered::empty(1, ShardId(0), 1),
                0,
            ),
            outbox: Outbox::new(ShardId(0), 1),
            forwards: Vec::new(),
            late_confirms: Vec::new(),
            after_sync: VecDeque::new(),
        }
    }

    /// Lets the queue act, with a fresh budget.
    pub(super) fn with<T>(&mut self, act: impl FnOnce(&mut Queue, &mut Context) -> T) -> T {
        let mut cx = Context {
            now_ms: self.now_ms,
            time_history: &self.time_history,
            outbox: &mut self.outbox,
            store: &mut self.store,
            forwards: &mut self.forwards,
            forward_room_bytes: usize::MAX,
            late_confirms: &mut self.late_confirms,
            after_sync: &mut self.after_sync,
            deaths: &mut Default::default(),
            must_hold_large: false,
            is_stopping: false,
            is_disk_full: false,
            is_paused: false,
            budget: TurnBudget::default(),
        };
        let outcome = act(&mut self.queue, &mut cx);
        self.report();
        outcome
    }

    pub(super) fn report(&self) -> QueueReport {
        self.queue.report(&self.store)
    }

    pub(super) fn deadline_ms(&self) -> Option<u64> {
        self.queue.deadline_ms()
    }

    pub(super) fn advance_to(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        self.with(Queue::advance);
    }

    pub(super) fn handle(&mut self, command: ToQueue) {
        self.with(|queue, cx| queue.handle(command, cx));
        self.with(Queue::advance);
    }

    /// Lets the journal's pending write succeed.
    pub(super) fn sync(&mut self) {
        let mut jobs = Vec::new();
        self.store.poll(self.now_ms, &mut jobs);
        jobs.into_iter().for_each(|job| self.store.complete(job.token, Ok(Bytes::new())));
        self.with(Queue::advance);
    }

    /// Returns the indexes of the messages that the queue refused.
    pub(super) fn publish(&mut self, words: &str) -> Vec<u64> {
        self.publish_with(words, |_| {})
    }

    pub(super) fn publish_with(
        &mut self,
        words: &str,
        edit: impl FnOnce(&mut BatchMeta),
    ) -> Vec<u64> {
        let mut batch = with_headers(words, |_| TableBuf::default());
        edit(&mut batch.meta);
        self.publish_batch(batch)
    }

    pub(super) fn publish_batch(&mut self, batch: Batch) -> Vec<u64> {
        let charge = self.store.charge(&batch);
        let mut incoming = IncomingBatch::new(&charge, Offer::Publish, 0);
        self.with(|queue, cx| queue.enqueue(&batch, &mut incoming, cx));
        incoming.refused.into_ranges().flatten().collect()
    }

    pub(super) fn consume(&mut self, id: u32, prefetch: u16) {
        self.subscribe(subscription(id, prefetch));
    }

    pub(super) fn subscribe(&mut self, terms: Subscription) {
        self.with(|queue, cx| {
            queue.machine.add_consumer(SESSION, terms, &mut queue.common, cx.store).unwrap();
            queue.advance(cx);
        });
        if matches!(&self.queue.machine, Machine::Work(work) if work.awaited_mark().is_some()) {
            self.sync();
        }
    }

    /// Takes all that the queue has sent to the session.
    pub(super) fn take_commands(&mut self) -> Vec<ToSession> {
        let to_session = |command| match command {
            Command::Session(_, command) => command,
            other => panic!("a queue sends commands only to sessions, not {other:?}"),
        };
        std::iter::from_fn(|| self.outbox.next_local()).map(to_session).collect()
    }

    /// Settles all that has been delivered so far, and returns the bodies.
    pub(super) fn settle_deliveries(&mut self, outcome: Outcome) -> String {
        let mut batches = Vec::new();
        for command in self.take_commands() {
            if let ToSession::Deliver(id, delivery) = command {
                let settlement =
                    Settlement { consumer: Some(id), range: delivery.range(), outcome };
                self.with(|queue, cx| queue.handle(ToQueue::Settle(SESSION, settlement), cx));
                batches.push(delivery.batch);
            }
        }
        self.with(Queue::advance);
        bodies(batches.iter())
    }

    /// Settles delivered messages of the first lane one by one, and does not advance the queue.
    pub(super) fn settle_singly(&mut self, outcomes: impl IntoIterator<Item = (u64, Outcome)>) {
        self.with(|queue, cx| {
            for (seq, outcome) in outcomes {
                let range = SeqRange { lane: queue.common.lanes[0].id(), ..range(seq..seq + 1) };
                let settlement = Settlement { consumer: None, range, outcome };
                queue.handle(ToQueue::Settle(SESSION, settlement), cx);
            }
        });
    }

    pub(super) fn get_and_accept(&mut self) {
        let get = |Queue { machine, common, .. }: &mut Queue, cx: &mut Context| {
            let Machine::Work(work) = machine else { panic!("only a work queue has gets") };
            let got = work.get(SESSION, AckMode::from_no_ack(false), common, cx)?.unwrap();
            work.settle(SESSION, got.range(), Outcome::Accept, common, cx);
            Ok::<_, super::context::MustWait>(())
        };
        if self.with(get).is_err() {
            self.sync();
            self.with(get).unwrap();
        }
    }

    pub(super) fn upkeep(&mut self) -> Footprint {
        self.with(|queue, cx| queue.upkeep(cx.store, cx.now_ms).0)
    }

    pub(super) fn set_free_disk(&mut self, free_bytes: u64) {
        self.store.set_free_disk(free_bytes);
    }

    /// Exhausts the memory for a use, for as long as the charge lives.
    pub(super) fn take_room(&self, usage: Use) -> Charge {
        let mut charge = self.store.account().charge(usage);
        charge.set(Settings::default().memory_limit_bytes);
        charge
    }

    /// Has one target take all that has been forwarded so far, and returns the bodies.
    pub(super) fn take_forwards(&mut self) -> String {
        self.answer_forwards(|_, _| {})
    }

    /// The same, but the target refuses.
    pub(super) fn refuse_forwards(&mut self) -> String {
        self.answer_forwards(|outcome, seqs| {
            outcome.refusals.entry(QueueId(9)).or_default().insert(seqs)
        })
    }

    fn answer_forwards(&mut self, edit: impl Fn(&mut ForwardOutcome, Range<u64>)) -> String {
        let mut batches = Vec::new();
        for Forward { outgoing, batch, .. } in std::mem::take(&mut self.forwards) {
            let mut outcome = ForwardOutcome::default();
            outcome.targets.set(outgoing.range.seqs.clone(), 1);
            edit(&mut outcome, outgoing.range.seqs.clone());
            self.with(|queue, cx| queue.forwarded(outgoing, &outcome, cx));
            batches.push(batch);
        }
        self.with(Queue::advance);
        bodies(batches.iter())
    }

    /// The indexes of the messages that the queue has refused after taking them.
    pub(super) fn take_late_refusals(&mut self) -> Vec<u64> {
        self.late_confirms
            .drain(..)
            .filter(|it| it.refusal.is_some())
            .map(|it| it.message.index)
            .collect()
    }
}
