//! A shard's queues and their store: letting a queue act, and doing what it then asks for.

mod forwards;
mod growth;
mod receipts;
mod reservations;
mod table;
mod upkeep;
mod usage;

use self::forwards::Forwards;
use self::growth::Growth;
use self::receipts::{Entered, Receipts};
use self::table::QueueTable;
pub(super) use self::usage::Routed;
use self::usage::Usage;
use super::driver::Driver;
use crate::base::ids::{ConnectionAddr, ConsumerAddr, GroupId, IdMap, IdSet, QueueId, ShardId};
use crate::base::least;
use crate::base::settings::Budget;
use crate::command::cluster::{Claim, Claimed};
use crate::command::outbox::Outbox;
use crate::command::{
    Command, Enqueue, Offer, Outcome, Publisher, Settlement, ToCatalog, ToQueue, ToSession, ToShard,
};
use crate::message::Batch;
use crate::queue::{self, Forward, IncomingBatch, LateConfirm, Queue};
use crate::session::Context;
use crate::stats::Activity;
use crate::store::{Job, MemoryCharge, Sender, Store};
use crate::topology::{Change, Entity};
use crate::topology::{QueueDef, StreamOffset};
use std::sync::Arc;

/// A batch that is entering its queues.
pub(super) struct Entering {
    key: usize,
    batch: Batch,
    offer: Offer,
    charge: MemoryCharge,
    /// Whether the journal had room for it. It is asked once, as all its queues share one copy there.
    has_room: bool,
    publisher: Publisher,
}

pub(super) struct Queues {
    table: QueueTable,
    store: Store,
    receipts: Receipts,
    forwards: Forwards,
    growth: Growth,
    usage: Usage,
    /// These two are empty between calls.
    late_confirms: Vec<LateConfirm>,
    jobs: Vec<Job>,
    /// The exclusive queues that each closing connection still waits for.
    closing_exclusive: IdMap<ConnectionAddr, IdSet<QueueId>>,
    /// The replicated groups whose queues it runs.
    led: IdSet<GroupId>,
    is_stopping: bool,
    /// What the other shards were last told.
    is_disk_full: bool,
    is_index_full: bool,
    has_reported_checkpoint: bool,
    /// How many shards no longer need the journals of earlier starts.
    checkpointed_shards: u16,
}

impl Queues {
    pub(super) fn new(store: Store, budget: &Budget) -> Self {
        Self {
            table: QueueTable::new(store.account()),
            store,
            receipts: Receipts::default(),
            forwards: Forwards::new(budget.forwarding_bytes),
            growth: Growth::default(),
            usage: Usage::default(),
            late_confirms: Vec::new(),
            jobs: Vec::new(),
            closing_exclusive: IdMap::default(),
            led: IdSet::default(),
            is_stopping: false,
            is_disk_full: false,
            is_index_full: false,
            has_reported_checkpoint: false,
            checkpointed_shards: 0,
        }
    }

    pub(super) fn store(&self) -> &Store {
        &self.store
    }

    pub(super) fn store_mut(&mut self) -> &mut Store {
        &mut self.store
    }

    pub(super) fn runs(&self, id: QueueId) -> bool {
        self.table.contains(id)
    }

    pub(super) fn forwards(&mut self) -> &mut Forwards {
        &mut self.forwards
    }

    /// See [`Forwards::pop`]. The source is advanced, as its line has room again.
    pub(super) fn pop_forward(&mut self) -> Option<Forward> {
        self.forwards.pop().inspect(|forward| self.table.touch(forward.source.id))
    }

    pub(super) fn return_window(&mut self, source: QueueId, bytes: usize) {
        self.forwards.return_window(source, bytes);
        self.table.touch(source);
    }

    /// No disk is full any more, on any node.
    pub(super) fn note_room(&mut self, outbox: &mut Outbox) {
        self.growth.release_all(outbox);
    }

    pub(super) fn note_choked(&mut self, is_choked: bool, outbox: &mut Outbox) {
        for id in self.growth.set_choked(is_choked) {
            self.growth.note_length(id, self.store.led_length(id), outbox);
        }
    }

    /// Whether it keeps the window of what it has taken. See [`forwards`].
    #[inline]
    fn is_relay(&self, id: QueueId) -> bool {
        self.store.is_withholding(id) || self.growth.has(id)
    }

    /// Lets a queue act, if it is there, and has it advanced later in this turn.
    #[inline]
    pub(super) fn act<T>(
        &mut self,
        id: QueueId,
        cx: &mut Context,
        act: impl FnOnce(&mut Queue, &mut queue::Context) -> T,
    ) -> Option<T> {
        let outcome = self.call(id, cx, act);
        self.table.touch(id);
        outcome
    }

    /// The same for a call that leaves the queue nothing to do.
    #[inline]
    fn call<T>(
        &mut self,
        id: QueueId,
        cx: &mut Context,
        call: impl FnOnce(&mut Queue, &mut queue::Context) -> T,
    ) -> Option<T> {
        let is_paused = !self.is_stopping && self.usage.pauses(id);
        let forward_room_bytes = match is_paused {
            true => 0,
            false if self.is_relay(id) => self.forwards.room_bytes_for_relay(id),
            false => self.forwards.room_bytes_for(id),
        };
        // A large message passes the window. In a cluster, no lease bounds those that have arrived.
        let awaits_window =
            cx.gauges.is_disk_full() && cx.is_in_cluster() && self.forwards.is_sending(id);
        let outcome = self.table.act(id, |queue, budget| {
            let mut cx = queue::Context {
                now_ms: cx.now_ms,
                time_history: &cx.time_history,
                outbox: &mut cx.outbox,
                store: &mut self.store,
                forward_room_bytes,
                must_hold_large: awaits_window || self.forwards.has_unrouted(id),
                forwards: self.forwards.fresh(),
                late_confirms: &mut self.late_confirms,
                after_sync: self.receipts.after_sync(),
                deaths: &mut cx.counters.deaths,
                is_stopping: self.is_stopping,
                is_disk_full: cx.gauges.is_store_full(),
                is_paused,
                budget,
            };
            let (outcome, mut budget) = (call(queue, &mut cx), cx.budget);
            if budget.awaits_forward_room() && (is_paused || self.forwards.has_unrouted(id)) {
                budget.stop_awaiting_forward_room();
            }
            (outcome, budget)
        });
        self.forwards.take_fresh();
        if self.growth.has(id) {
            self.growth.note_length(id, self.store.led_length(id), &mut cx.outbox);
        }
        if self.is_relay(id) {
            self.forwards.note_relay(id);
        }
        self.usage.touch(id);
        if !self.late_confirms.is_empty() {
            self.take_late_confirms(id, &mut cx.outbox);
        }
        outcome
    }

    fn take_late_confirms(&mut self, id: QueueId, outbox: &mut Outbox) {
        for confirm in std::mem::take(&mut self.late_confirms) {
            self.receipts.note_late_confirm(id, confirm, &mut self.store, outbox);
        }
    }

    pub(super) fn handle(&mut self, id: QueueId, command: ToQueue, cx: &mut Context) {
        match command {
            _ if self.table.contains(id) => {
                _ = self.act(id, cx, |queue, cx| queue.handle(command, cx))
            }
            ToQueue::Request(session, request) => {
                cx.outbox.reply(session, request.reply_without_queue(id))
            }
            ToQueue::Credit { consumer, reserved, .. } => {
                cx.outbox.to_session(consumer.session, ToSession::CreditUsed(reserved))
            }
            _ => {}
        }
    }

    /// Removes the no-ack deliveries that sockets have just taken. That frees no credit, so it needs
    /// no further turn.
    pub(super) fn settle_written(&mut self, cx: &mut Context) {
        let is_written = |command: &Command| {
            matches!(
                command,
                Command::Queue(_, ToQueue::Settle(_, Settlement { outcome: Outcome::Written, .. }))
            )
        };
        while let Some(Command::Queue(id, command)) = cx.outbox.next_local_if(is_written) {
            self.call(id, cx, |queue, cx| queue.handle(command, cx));
        }
    }

    /// [`Queues::enter`] must follow for each of its queues.
    #[inline]
    pub(super) fn begin_entering(&mut self, enqueue: &Enqueue) -> Entering {
        let (key, batch) = (self.receipts.begin(enqueue), enqueue.batch.clone());
        let (charge, has_room) = (self.store.charge(&batch), self.store.can_journal(&batch));
        Entering {
            key,
            offer: enqueue.offer,
            charge,
            batch,
            has_room,
            publisher: enqueue.publisher,
        }
    }

    /// Offers a batch to some or all of its queues.
    pub(super) fn enter(&mut self, entering: &Entering, ids: &[QueueId], cx: &mut Context) {
        let &Entering { key, ref batch, offer, ref charge, has_room, publisher } = entering;
        let is_from_queue = matches!(publisher, Publisher::Forwarder(..));
        let must_not_grow =
            cx.gauges.is_disk_full() && (is_from_queue || publisher.is_of_notices());
        let mut grown = Vec::new();
        if !cx.observer.taps.is_empty() {
            let wall_ms = cx.wall_ms();
            cx.observer.taps.show_entering(batch, ids, wall_ms);
        }
        let mut entered = Entered { queues: ids.len() as u64, ..Entered::default() };
        for &id in ids {
            let mut incoming = IncomingBatch::new(charge, offer, key);
            if (!has_room || self.store.is_withholding(id)) && !self.is_stopping {
                incoming.sender = Some(Sender::new(key, is_from_queue));
            }
            let length = must_not_grow.then(|| self.store.led_length(id));
            if self.call(id, cx, |queue, cx| queue.enqueue(batch, &mut incoming, cx)).is_none() {
                incoming.note_queue_gone(batch);
            }
            if let Some(length) =
                length.filter(|&it| self.growth.must_hold(it, self.store.led_length(id)))
            {
                grown.push((id, length));
                self.table.touch(id);
            }
            // The receipt of a replicated queue waits for its group instead.
            entered.is_stored |= incoming.is_stored
                && !self.store.is_led(id)
                && incoming.sender.as_ref().is_none_or(Sender::awaits_sync);
            if let Some(sender) = &incoming.sender {
                entered.withheld += sender.withheld_count();
                // It may have become a relay, and so have room to send.
                self.table.touch(id);
            }
            entered.unconfirmed += incoming.unconfirmed;
            if !batch.meta.has_died {
                self.usage.reserve(id, incoming.taken(batch), &mut self.table, cx);
            }
            if !incoming.refused.is_empty() {
                self.receipts.note_refusal(key, id, incoming.refused);
            }
        }
        if !grown.is_empty() {
            self.growth.hold(publisher, self.receipts.take_window(key), grown);
        }
        self.receipts.note_entered(key, entered, &mut self.store, &mut cx.outbox);
    }

    /// Has every queue advanced, so that it finds its deadlines anew.
    pub(super) fn touch_all(&mut self) {
        self.table.touch_all();
    }

    /// Acts on the time, and on what the disk has done.
    pub(super) fn begin_turn(&mut self, cx: &mut Context) {
        self.table.wake(&mut self.store, cx.now_ms);
        self.table.keep_up(&mut self.store, cx.now_ms);
        self.receipts.send_due(&mut self.store, &mut cx.outbox);
        let is_full = self.store.is_disk_full();
        if std::mem::replace(&mut self.is_disk_full, is_full) != is_full {
            cx.outbox.broadcast(|| ToShard::DiskFull(is_full));
        }
        let is_full = self.store.is_index_full();
        if std::mem::replace(&mut self.is_index_full, is_full) != is_full {
            cx.outbox.broadcast(|| ToShard::IndexFull(is_full));
        }
    }

    /// Returns false if no queue had anything to do.
    pub(super) fn advance_next(&mut self, cx: &mut Context) -> bool {
        let next = cx.outbox.delivery_room.next_due();
        let next = next.or_else(|| self.table.pop_next(self.forwards.room_bytes()));
        next.map(|id| self.call(id, cx, Queue::advance)).is_some()
    }

    pub(super) fn has_work(&self) -> bool {
        self.table.has_work(self.forwards.room_bytes())
            || self.forwards.has_next()
            || self.store.has_woken()
            || self.is_disk_full != self.store.is_disk_full()
            || self.is_index_full != self.store.is_index_full()
            || self.receipts.has_due(&self.store)
            || self.usage.has_work()
    }

    pub(super) fn deadline_ms(&self) -> Option<u64> {
        least(self.table.deadline_ms(), self.store.deadline_ms())
    }

    pub(super) fn tick(&mut self, now_ms: u64) {
        self.store.tick(now_ms);
        self.usage.tick();
    }

    /// Tells the vhosts' quotas what the queues that have acted now hold.
    #[inline]
    pub(super) fn measure(&mut self, cx: &mut Context) {
        if self.usage.has_work() {
            self.usage.measure(&self.table, &self.store, cx);
        }
        self.usage.resume(&mut self.table, &cx.storage_quotas);
    }

    /// Takes note of what the forwarder has made of some of a queue's messages.
    pub(super) fn note_routed(&mut self, source: QueueId, routed: Routed, cx: &Context) {
        self.usage.note_routed(source, routed, &cx.storage_quotas);
    }

    pub(super) fn start_disk_jobs(&mut self, driver: &mut impl Driver, cx: &mut Context) {
        self.store.poll(cx.now_ms, &mut self.jobs);
        self.jobs.drain(..).for_each(|job| driver.start(job));
        if self.store.has_checkpointed()
            && !std::mem::replace(&mut self.has_reported_checkpoint, true)
        {
            cx.outbox.broadcast(|| ToShard::Checkpointed);
        }
    }

    pub(super) fn note_checkpointed_shard(&mut self, shards: u16) {
        self.checkpointed_shards += 1;
        if self.checkpointed_shards == shards {
            self.store.retire_inherited();
        }
    }

    pub(super) fn apply(&mut self, change: &Change, cx: &mut Context) {
        self.usage.apply(change, &mut cx.storage_quotas);
        match change {
            Change::Add(Entity::Queue(def)) if def.shard == cx.outbox.shard() => {
                cx.counters.queues_created += u64::from(def.hidden_queue_of.is_none());
                self.usage.add(def, &cx.storage_quotas);
                self.table.insert(def.id, Queue::new(def.clone(), cx.now_ms));
            }
            Change::Add(Entity::Queue(def))
                if def.shard.group().is_some_and(|it| self.led.contains(&it)) =>
            {
                cx.counters.queues_created += u64::from(def.hidden_queue_of.is_none());
                self.lead(def, cx);
            }
            Change::Replace { new: Entity::Queue(def), .. } => {
                _ = self.act(def.id, cx, |queue, cx| queue.redefine(def.clone(), cx.now_ms))
            }
            Change::Remove(Entity::Queue(def)) => {
                let is_ours = self.call(def.id, cx, Queue::remove).is_some();
                cx.counters.queues_deleted += u64::from(is_ours && def.hidden_queue_of.is_none());
                self.table.remove(def.id);
                self.growth.forget(def.id, &mut cx.outbox);
                if !def.shard.is_local() {
                    self.store.delete_copy(def.id);
                }
                def.owner
                    .into_iter()
                    .for_each(|owner| self.note_exclusive_gone(owner, def.id, &mut cx.outbox));
            }
            _ => {}
        }
    }

    pub(super) fn adopt_recovered(&mut self, cx: &mut Context) {
        for key in self.store.log_keys().collect::<Vec<_>>() {
            if self.call(key.queue, cx, |queue, cx| queue.adopt(key.lane, cx)).is_none() {
                self.store.open_copy(key);
            }
        }
    }

    fn lead(&mut self, def: &Arc<QueueDef>, cx: &Context) {
        self.store.lead(def.id, def.shard.group().expect("it is replicated"));
        self.table.insert(def.id, Queue::new(def.clone(), cx.now_ms));
    }

    /// Makes a group's queues from their logs, and from what sessions claim.
    pub(super) fn take_over(
        &mut self,
        group: GroupId,
        mut claims: IdMap<QueueId, Vec<Claim>>,
        cx: &mut Context,
    ) {
        self.led.insert(group);
        for def in Vec::from_iter(cx.routing.topology.queues_on(ShardId::of_group(group)).cloned())
        {
            self.lead(&def, cx);
            let claims = claims.remove(&def.id).unwrap_or_default();
            self.call(def.id, cx, |queue, cx| queue.take_over(claims, cx));
        }
        for Claim { session, claimed, .. } in claims.into_values().flatten() {
            if let Claimed::Consumer(consumer) = claimed {
                cx.outbox.to_session(session, ToSession::Cancelled(consumer.terms.id));
            }
        }
    }

    /// Drops a group's queues and all that they have yet to commit. Returns their ids.
    pub(super) fn abandon(&mut self, group: GroupId, cx: &mut Context) -> IdSet<QueueId> {
        self.led.remove(&group);
        let ids = IdSet::from_iter(
            cx.routing.topology.queues_on(ShardId::of_group(group)).map(|def| def.id),
        );
        for &id in &ids {
            self.call(id, cx, Queue::end);
            self.table.remove(id);
            self.store.end_lead(id);
            self.growth.forget(id, &mut cx.outbox);
        }
        self.store.take_effects(group);
        self.forwards.abandon(|source| ids.contains(&source));
        ids
    }

    /// See [`Queue::handle_remote`].
    pub(super) fn handle_remote(&mut self, id: QueueId, command: ToQueue, cx: &mut Context) {
        match self.table.contains(id) {
            true => _ = self.act(id, cx, |queue, cx| queue.handle_remote(command, cx)),
            false => self.handle(id, command, cx),
        }
    }

    pub(super) fn consumer_offset(
        &self,
        id: QueueId,
        consumer: ConsumerAddr,
    ) -> Option<StreamOffset> {
        self.table.get(id)?.consumer_offset(consumer)
    }

    /// See [`Queue::end_sessions`].
    pub(super) fn end_sessions(&mut self, have_gone: impl Fn(ShardId) -> bool, cx: &mut Context) {
        for id in
            Vec::from_iter(self.table.iter().filter(|it| it.has_been_used()).map(|it| it.def().id))
        {
            self.act(id, cx, |queue, cx| queue.end_sessions(&have_gone, cx));
        }
    }

    /// Has a connection's queues send their dead letters and ask for their own removal, newest first.
    pub(super) fn close_exclusive(
        &mut self,
        owner: ConnectionAddr,
        mut ids: Vec<QueueId>,
        outbox: &mut Outbox,
    ) {
        ids.retain(|&id| self.table.contains(id));
        if ids.is_empty() {
            return outbox.to_catalog(ToCatalog::DeleteExclusive(owner));
        }
        self.closing_exclusive.insert(owner, ids.iter().copied().collect());
        outbox.send_paced(
            ids.into_iter().rev().map(|id| (owner.shard, Command::Queue(id, ToQueue::Close))),
        );
    }

    pub(super) fn note_exclusive_gone(
        &mut self,
        owner: ConnectionAddr,
        id: QueueId,
        outbox: &mut Outbox,
    ) {
        if self
            .closing_exclusive
            .get_mut(&owner)
            .is_some_and(|ids| ids.remove(&id) && ids.is_empty())
        {
            self.closing_exclusive.remove(&owner);
            outbox.to_catalog(ToCatalog::DeleteExclusive(owner));
        }
    }

    pub(super) fn begin_stop(&mut self) {
        self.is_stopping = true;
        self.usage.resume_all(&mut self.table);
        self.store.journal_all_withheld();
    }

    /// How many messages that a restart would drop are still to be sent on.
    pub(super) fn unsent_at_stop(&self) -> u64 {
        self.forwards.transient_count() + self.table.iter().map(Queue::unsent_at_stop).sum::<u64>()
    }

    pub(super) fn take_reports(&mut self, from: QueueId, cx: &Context) -> Activity {
        let mut activity = self.table.take_reports(from, &mut self.store);
        for (_, report) in &mut activity.queues {
            report.oldest_ms = report.oldest_ms.map(|it| cx.time_history.backdated_ms(it));
        }
        activity
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("commands that wait for the disk", self.receipts.waiting_count() as i64);
        note("queues that keep a window", self.growth.len() as i64);
        note("bytes of the forwarder's window", self.forwards.used_bytes() as i64);
        self.table.iter().for_each(|queue| queue.balances(note));
    }
}
