//! One core's part of the broker, as a state machine that does no I/O.
//!
//! Its driver feeds it sockets' bytes, other threads' envelopes, finished disk jobs and the time, in
//! any order. It then calls [`Shard::turn`], which works off the commands and hands all output to a
//! [`Driver`]: one write for each socket, and one envelope for each other shard.

mod backup;
mod cluster;
mod connections;
mod driver;
mod forwarder;
mod inbox;
mod memory;
mod queues;
mod stop;
mod wide_batches;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::backup::Backup;
use self::cluster::{Cluster, Local};
use self::connections::Connections;
pub use self::connections::MigratingConnection;
pub use self::driver::Driver;
use self::forwarder::Forwarder;
use self::inbox::Inbox;
use self::memory::Memory;
use self::queues::Queues;
use self::stop::{Stop, StopStep};
use self::wide_batches::WideBatches;
use crate::base::error::ErrorKind;
use crate::base::ids::{ConnectionAddr, QueueAddr, QueueId, ShardId};
use crate::base::least;
use crate::base::limits::{TICK_MS, TURN_COMMANDS};
use crate::base::memory::{Account, Pool, Use};
use crate::base::peer::Peer;
use crate::base::settings::Settings;
use crate::base::time_history::TimeHistory;
use crate::command::cluster::{Core, Process};
use crate::command::{AdminRequest, Command, Envelope, Publisher, ToShard};
use crate::protocol::amqp091::server::Connection;
use crate::session::topology_events::Relation;
use crate::session::{
    ApiCall, ApiSessions, Cause, Context, Pause, can_trace_deliveries, client_events,
    topology_events, trace_deliveries,
};
use crate::stats::{Activity, SYNC_BOUNDS_MICROS, ShardReport};
use crate::store::{JobToken, LogKey, Recovered, Store};
use crate::topology::{Change, Entity, RoutingTable};

/// What a shard starts from.
pub struct Start<'a> {
    pub id: ShardId,
    pub settings: Settings,
    pub memory: Arc<Pool>,
    /// From [`crate::catalog::Catalog::open`].
    pub topology: &'a [Change],
    pub recovered: Recovered,
    /// Random, unless this is a simulation.
    pub seed: [u8; 32],
    pub now_ms: u64,
}

pub struct Shard {
    cx: Context,
    inbox: Inbox,
    connections: Connections,
    api_sessions: ApiSessions,
    queues: Queues,
    wide_batches: WideBatches,
    forwarder: Forwarder,
    stop: Stop,
    backup: Backup,
    memory: Memory,
    cluster: Option<Box<Cluster>>,
    next_tick_ms: u64,
}

/// What the driver tells it.
impl Shard {
    pub fn new(
        Start { id, settings, memory, topology, mut recovered, seed, now_ms }: Start,
    ) -> Self {
        let ended_groups = std::mem::take(&mut recovered.ended_groups);
        let cx = Context::new(id, settings, Account::new(memory), seed, now_ms);
        let secret = u32::from_le_bytes(*seed.first_chunk().expect("a seed has 32 bytes"));
        let queues = Queues::new(
            Store::new(cx.budget.clone(), cx.account.clone(), recovered, secret),
            &cx.budget,
        );
        let (inbox, connections, api_sessions, wide_batches, forwarder, stop) = Default::default();
        let mut shard = Self {
            memory: Memory::new(&cx.account),
            cx,
            inbox,
            connections,
            api_sessions,
            queues,
            wide_batches,
            forwarder,
            stop,
            backup: Backup::default(),
            cluster: None,
            next_tick_ms: now_ms + TICK_MS,
        };
        topology.iter().for_each(|change| shard.apply(change));
        for effects in ended_groups.iter().flat_map(|(&id, log)| cluster::last_effects(id, log)) {
            let is_own =
                |queue| shard.cx.routing.topology.queue(queue).is_some_and(|def| def.shard == id);
            shard.queues.store_mut().apply_ended(effects, is_own);
        }
        shard.queues.adopt_recovered(&mut shard.cx);
        shard.follow_account();
        shard
    }

    /// Makes it a shard of this process of a cluster, before its first turn.
    pub fn join_cluster(&mut self, process: Process, seed: u64) {
        let own = Core { process, shard: self.cx.outbox.shard() };
        (self.inbox.must_report, self.cx.gauges.is_suspended) = (true, true);
        self.cx.notices.join_cluster(&self.cx.settings);
        self.cluster = Some(Cluster::new(own, seed, self.cx.now_ms).into());
    }

    /// Milliseconds on the broker's [`crate::base::timeline`]. A time before the last one is ignored.
    pub fn set_time(&mut self, now_ms: u64) {
        self.cx.now_ms = self.cx.now_ms.max(now_ms);
        self.check_lease();
    }

    #[inline]
    fn check_lease(&mut self) {
        self.cx.gauges.is_suspended =
            self.cluster.as_ref().is_some_and(|it| !it.has_lease(self.cx.now_ms));
    }

    /// The time of day, in milliseconds since the Unix epoch. It is only ever shown. The driver
    /// gives it after the time, at the start and every [`TICK_MS`].
    pub fn set_wall_clock(&mut self, wall_ms: u64) {
        self.cx.wall_lead_ms = wall_ms as i64 - self.cx.now_ms as i64;
    }

    /// The driver gives this at the start, and whenever it changes.
    pub fn set_time_history(&mut self, history: TimeHistory) {
        if !history.has_same_downtimes(&self.cx.time_history) {
            self.queues.touch_all();
        }
        self.cx.time_history = history;
    }

    /// The driver gives this after each write, and every [`TICK_MS`].
    pub fn set_free_disk(&mut self, free_bytes: u64) {
        self.queues.store_mut().set_free_disk(free_bytes);
    }

    pub fn complete(&mut self, token: JobToken, outcome: io::Result<Bytes>) {
        self.backup.complete(token, outcome, self.queues.store_mut());
    }

    /// The driver gives this for each sync of the journal.
    pub fn note_sync(&mut self, took: Duration) {
        self.cx.counters.syncs.add(&SYNC_BOUNDS_MICROS, 1, took.as_micros() as u64);
    }

    pub fn receive(&mut self, envelope: Envelope) {
        match (envelope, &mut self.cluster) {
            (Envelope::Cluster(news), Some(cluster)) => {
                cluster.receive(*news, self.cx.now_ms);
                self.check_lease();
            }
            (envelope, _) => self.inbox.receive(envelope),
        }
    }

    pub fn call_api(&mut self, call: ApiCall) {
        self.api_sessions.call(call, &mut self.cx);
    }

    pub fn accept(&mut self, peer: Peer) -> ConnectionAddr {
        let addr = self.connections.accept(peer, &self.cx);
        self.refuse_if_stopping(addr)
    }

    /// As [`Shard::accept`], for what another shard has given to [`Driver::hand_over`].
    pub fn adopt(&mut self, migrating: MigratingConnection) -> ConnectionAddr {
        let addr = self.connections.adopt(migrating, &mut self.cx);
        self.refuse_if_stopping(addr)
    }

    fn refuse_if_stopping(&mut self, addr: ConnectionAddr) -> ConnectionAddr {
        if self.stop.has_begun() {
            self.hang_up(addr, "the broker is stopping");
        }
        addr
    }

    /// If not, the driver leaves the socket unread until [`Driver::resume_reading`].
    pub fn wants_input(&mut self, addr: ConnectionAddr) -> bool {
        self.connections.wants_input(addr)
    }

    /// Has `read` fill a buffer for a connection that wants input, and acts on the bytes.
    /// An error other than `WouldBlock` ends the connection.
    pub fn read(
        &mut self,
        addr: ConnectionAddr,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) {
        self.connections.read(addr, read, &mut self.cx);
    }

    /// The socket can take more.
    pub fn writable(&mut self, addr: ConnectionAddr) {
        self.connections.touch(addr);
    }

    /// The socket is dead.
    pub fn hang_up(&mut self, addr: ConnectionAddr, cause: &str) {
        self.connections.hang_up(addr, cause, &mut self.cx);
    }

    /// The socket is dead, but is not being read. What the client had sent is still taken, unless
    /// the pause may last for ever.
    pub fn lose_if_blocked(&mut self, addr: ConnectionAddr) {
        if self.connections.get(addr).is_some_and(|it| it.client().is_blocked(&self.cx)) {
            self.hang_up(addr, "the socket died while its publishes were blocked");
        }
    }
}

/// A turn.
impl Shard {
    /// Does a bounded amount of work, and hands over all output.
    pub fn turn(&mut self, driver: &mut impl Driver) {
        if self.cx.now_ms >= self.next_tick_ms {
            self.next_tick_ms = self.cx.now_ms + TICK_MS;
            self.queues.tick(self.cx.now_ms);
            self.cx.storage_quotas.tick();
            self.connections.tick(&mut self.cx);
            self.cx.login_throttle.advance(TICK_MS);
            self.cx.observer.taps.tick(self.cx.now_ms);
            self.cx.notices.tick(&self.cx.gauges);
        }
        self.open_inbox();
        self.queues.begin_turn(&mut self.cx);
        let version = self.inbox.applied_version();
        self.in_cluster(|cluster, local| cluster.begin_turn(version, local));
        if self.can_advance_stop() {
            self.advance_stop();
        }
        self.cx.outbox.send_due_paced(self.cx.now_ms);
        self.connections.retry_leases(&self.cx);
        self.work();
        self.advance_notices();
        self.update_storage_quotas();
        self.cx.outbox.end_turn();
        // Other shards and the disk get theirs first, as they can work while sockets are written.
        self.send_output(driver);
        // Writing gives windows back. What follows from that on this shard waits for the next
        // turn, so that a consumer with a backlog cannot keep sockets from being read.
        self.connections.flush(driver, &mut self.cx);
        self.queues.settle_written(&mut self.cx);
        self.send_output(driver);
        self.follow_account();
    }

    #[inline]
    fn in_cluster<T>(&mut self, act: impl FnOnce(&mut Cluster, Local) -> T) -> Option<T> {
        let Self { cluster, queues, forwarder, cx, .. } = self;
        cluster.as_mut().map(|cluster| act(cluster, Local { queues, forwarder, cx }))
    }

    fn follow_account(&mut self) {
        self.memory.end_turn(
            self.connections.await_leases(),
            self.queues.store_mut(),
            &mut self.cx,
        );
    }

    /// When the next turn is due if no input comes. A time that has passed means at once.
    pub fn deadline_ms(&self) -> u64 {
        let is_busy = self.cx.outbox.has_local()
            || self.can_apply_changes()
            || self.inbox.has_due_commands()
            || can_trace_deliveries(&self.cx)
            || self.cx.notices.has_due_clients(&self.cx.gauges)
            || self.cx.outbox.delivery_room.has_due()
            || self.queues.has_work()
            || self.cx.storage_quotas.has_changes()
            || !self.wide_batches.is_empty()
            || self.connections.has_work(&self.cx)
            || self.api_sessions.can_publish(&self.cx)
            || self.can_advance_stop();
        if is_busy {
            return 0;
        }
        let cluster_ms = self.cluster.as_ref().map(|cluster| match self.cx.outbox.has_remote() {
            true => 0,
            false => cluster.deadline_ms(
                self.inbox.applied_version(),
                self.queues.store(),
                self.cx.now_ms,
            ),
        });
        let others_ms =
            least(least(self.stop.deadline_ms(), cluster_ms), self.cx.outbox.paced_due_ms());
        least(self.queues.deadline_ms(), least(others_ms, self.memory.deadline_ms()))
            .map_or(self.next_tick_ms, |at_ms| at_ms.min(self.next_tick_ms))
    }

    /// Changes wait while their events pile up.
    #[inline]
    fn can_apply_changes(&self) -> bool {
        self.inbox.has_changes() && !self.cx.notices.holds_up(Cause::Topology, &self.cx.gauges)
    }

    /// Lets that go on which has waited for room for its traces or events.
    #[inline]
    fn advance_notices(&mut self) {
        let Self { cx, connections, .. } = self;
        if can_trace_deliveries(cx) {
            trace_deliveries(|addr| _ = connections.touch(addr), cx);
        }
        if cx.notices.take_due_clients(&cx.gauges) {
            connections.resume_for_events(cx);
        }
    }

    /// Applies the topology's changes, and lines up the commands that no longer wait for any.
    fn open_inbox(&mut self) {
        if self.can_apply_changes() {
            for changes in self.inbox.take_changes(&mut self.cx) {
                for change in changes.iter() {
                    self.apply(change);
                    if self.cx.has_events() {
                        self.announce(change);
                    }
                }
            }
            // A policy over many queues comes in many versions, and one visit does for all.
            self.connections.follow_changes(!self.inbox.has_changes(), &mut self.cx);
        }
        self.inbox.release_commands(&mut self.cx.outbox);
    }

    fn announce(&mut self, change: &Change) {
        let relation = |queue: QueueAddr| match &self.cluster {
            Some(cluster) if cluster.is_replicated(queue) => Relation::Replicated,
            _ if self.queues.runs(queue.id()) => Relation::Runs,
            _ => Relation::None,
        };
        topology_events::announce(change, relation, &mut self.cx);
    }

    fn apply(&mut self, change: &Change) {
        self.cx.routing.apply(change);
        self.cx.observer.apply(change);
        self.queues.apply(change, &mut self.cx);
        self.connections.apply(change, &mut self.cx);
        if let Change::Remove(Entity::Exchange(def)) = change {
            self.cx.exchange_counts.remove(&def.id);
            self.cx.unroutable.forget(def.id);
        }
    }

    /// Commands go first, then the queues that they touched, then the messages that those forward,
    /// then the publishers that wait.
    fn work(&mut self) {
        self.forwarder.begin_turn(self.inbox.applied_version());
        self.wide_batches.advance(&mut self.queues, &mut self.cx);
        self.cx.notices.send(&mut self.cx.outbox, &mut self.cx.gauges);
        let mut spent = 0;
        while spent < TURN_COMMANDS {
            spent += 1;
            if let Some(command) = self.cx.outbox.next_local() {
                if let Some(command) =
                    self.wide_batches.intercept(command, self.cx.budget.fanout_queues)
                {
                    spent += wide_batches::weight(&command) - 1;
                    self.dispatch(command);
                }
            } else if !(self.queues.advance_next(&mut self.cx)
                || self.forwarder.forward_next(&mut self.queues, &mut self.cx)
                || self.api_sessions.publish_next(&mut self.cx)
                || self.connections.resume_next(&mut self.cx))
            {
                return;
            }
        }
    }

    fn dispatch(&mut self, command: Command) {
        let cx = &mut self.cx;
        if let Command::Session(addr, command) = &command
            && let Some(delivery) = command.delivery()
        {
            cx.outbox.delivery_room.note_arrived(delivery, addr.connection.shard);
        }
        match command {
            Command::Queue(id, command) => self.queues.handle(id, command, cx),
            Command::Session(addr, command) => match self.connections.touch(addr.connection) {
                Some(connection) => connection.handle(addr, command, cx),
                None if addr.connection.is_api() => self.api_sessions.handle(addr, command, cx),
                None => cx.outbox.bounce(addr, &command),
            },
            Command::Shard(command) => self.handle(command),
        }
    }

    fn handle(&mut self, command: ToShard) {
        let Self { cx, connections, queues, .. } = self;
        match command {
            ToShard::Enqueue(enqueue) => {
                let entering = queues.begin_entering(&enqueue);
                queues.enter(&entering, &enqueue.queues, cx);
            }
            ToShard::DirectReply { to, batch, publisher } => {
                connections.deliver_direct_reply(to, batch, publisher, cx)
            }
            ToShard::PublishWindow { publisher: Publisher::Session(session), bytes } => {
                cx.gauges.return_window(bytes);
                cx.notices.return_window(session, bytes);
                connections.return_window(session.connection, bytes, cx);
            }
            ToShard::PublishWindow { publisher: Publisher::Forwarder(_, source), bytes } => {
                queues.return_window(source, bytes)
            }
            ToShard::Forwarded(receipt) => self.forwarder.take_receipt(receipt, queues, cx),
            ToShard::DiskFull(is_full) => self.note_disk(is_full),
            ToShard::Choked(is_choked) => queues.note_choked(is_choked, &mut cx.outbox),
            ToShard::IndexFull(is_full) => self.note_index(is_full),
            ToShard::StoredBytes(report) => cx.storage_quotas.receive(report),
            ToShard::CloseExclusive(owner, ids) => {
                queues.close_exclusive(owner, ids, &mut cx.outbox)
            }
            ToShard::ExclusiveStalled(owner, id) => {
                queues.note_exclusive_gone(owner, id, &mut cx.outbox)
            }
            ToShard::ExclusiveDeleted(addr) => {
                connections.touch(addr).into_iter().for_each(Connection::exclusive_queues_deleted)
            }
            ToShard::QuotaReserved(addr, outcome) => {
                _ = connections.touch(addr).map(|it| it.quota_reserved(outcome, cx))
            }
            ToShard::MigrationAllowed(addr, is_allowed) => {
                _ = connections.touch(addr).map(|it| it.allow_migration(is_allowed, cx))
            }
            ToShard::LoginFailed(failure) => _ = cx.login_throttle.record(failure),
            ToShard::AdminRequest(request) => self.answer(request),
            ToShard::Backup(request) => self.backup.handle(request, queues, cx),
            ToShard::Edited(responder, outcome) => responder.send(outcome),
            ToShard::Checkpointed => queues.note_checkpointed_shard(cx.settings.shards),
            ToShard::Stop => self.begin_stop(),
            ToShard::Quiesced => self.stop.note_quiet_shard(),
        }
    }

    fn note_index(&mut self, is_full: bool) {
        if self.cx.gauges.note_index(is_full) {
            self.connections.touch_all();
            self.announce_alarm("memory", is_full);
        }
    }

    /// Every shard hears of an alarm, and the first tells.
    fn announce_alarm(&mut self, source: &str, is_set: bool) {
        if self.cx.has_events() && self.cx.outbox.shard() == ShardId(0) {
            client_events::alarm(source, is_set, &mut self.cx);
        }
    }

    fn note_disk(&mut self, is_full: bool) {
        if self.cx.gauges.note_disk(is_full) {
            self.connections.touch_all();
            self.announce_alarm("disk", is_full);
            if !is_full {
                self.queues.note_room(&mut self.cx.outbox);
            }
            match (self.cx.outbox.shard().0, is_full) {
                (0, true) => tracing::warn!("the disk is nearly full: publishers are blocked"),
                (0, false) => tracing::info!("the disk has room again: publishers are unblocked"),
                _ => {}
            }
        }
    }

    #[inline]
    fn update_storage_quotas(&mut self) {
        let Self { cx, connections, queues, .. } = self;
        queues.measure(cx);
        if cx.storage_quotas.has_changes() {
            let changed = cx.storage_quotas.update(cx.now_ms, &mut cx.outbox);
            connections.touch_vhosts(&changed, cx.now_ms);
        }
    }

    fn send_output(&mut self, driver: &mut impl Driver) {
        let mut for_catalog = self.cx.outbox.take_for_catalog();
        self.in_cluster(|cluster, local| {
            let commands =
                cluster.send_output(for_catalog.take().unwrap_or_default(), driver, local);
            for_catalog = Some(commands).filter(|it| !it.is_empty());
        });
        self.queues.start_disk_jobs(driver, &mut self.cx);
        self.cx.notices.send(&mut self.cx.outbox, &mut self.cx.gauges);
        self.cx.outbox.delivery_room.borrow_for_sent(self.cx.account.pool());
        let version = self.inbox.applied_version();
        for (shard, commands) in self.cx.outbox.take_envelopes() {
            self.cx.counters.envelopes_sent += 1;
            self.cx.counters.commands_sent += commands.len() as u64;
            driver.send(shard, Envelope::Commands { version, commands });
        }
        if let Some(commands) = for_catalog {
            driver.tell_catalog(commands);
        }
    }
}

/// A clean stop. [`Stop`] has its stages.
impl Shard {
    fn begin_stop(&mut self) {
        if self.cluster.is_some() && self.stop.begin_handover(self.cx.now_ms) {
            self.in_cluster(|cluster, _| cluster.begin_leaving());
            self.cx.outbox.broadcast(|| ToShard::Stop);
        } else if !self.stop.is_handing_over() {
            self.begin_draining();
        }
    }

    fn begin_draining(&mut self) {
        if self.stop.begin(!self.connections.is_empty(), self.cx.now_ms) {
            self.queues.begin_stop();
            // The disk's reserve is for the messages that wait to be written.
            if self.cx.gauges.is_disk_full() {
                self.cx.notices.halt(&mut self.cx.outbox, &mut self.cx.gauges);
            }
            self.connections.begin_stop();
            // A queue elsewhere must know of the stop before this shard's consumers leave it.
            self.cx.outbox.broadcast(|| ToShard::Stop);
        }
    }

    #[inline]
    fn can_advance_stop(&self) -> bool {
        let is_idle = || {
            if self.stop.is_handing_over() {
                return self.cluster.as_ref().is_none_or(|it| !it.leads_any());
            }
            self.connections.is_empty()
                && self.cluster.as_ref().is_none_or(|it| it.is_idle())
                && !self.cx.outbox.has_local()
                && self.forwarder.is_idle()
                && self.cx.observer.untraced.is_empty()
                && self.queues.unsent_at_stop() == 0
        };
        self.stop.can_advance(is_idle, self.wide_batches.is_empty(), &self.cx)
    }

    fn advance_stop(&mut self) {
        if self.stop.is_handing_over() {
            return self.begin_draining();
        }
        let Self { cx, connections, queues, .. } = self;
        let unsent = queues.unsent_at_stop();
        match self.stop.advance(cx.now_ms, unsent, cx.gauges.is_store_full()) {
            StopStep::CloseConnections => {
                let reason = ErrorKind::ConnectionForced
                    .because("broker forced connection closure with reason 'shutdown'");
                connections.for_each(|connection| connection.close(reason.clone(), cx));
                self.api_sessions.stop(cx);
            }
            StopStep::HangUp => {
                connections.for_each(|connection| connection.hang_up("the broker is stopping", cx));
                self.in_cluster(|cluster, local| cluster.close_inlets(local));
            }
            StopStep::KeepForwarding => tracing::info!("the stop waits for {unsent} dead letters"),
            StopStep::Quiesce => {
                queues.forwards().halt();
                cx.notices.halt(&mut cx.outbox, &mut cx.gauges);
                cx.outbox.release_paced(usize::MAX);
                cx.outbox.broadcast(|| ToShard::Quiesced);
            }
            StopStep::CloseJournal => {
                if unsent > 0 {
                    tracing::warn!("the stop drops {unsent} dead letters that it cannot send on");
                }
                self.cluster.iter_mut().for_each(|cluster| cluster.stop_groups());
                self.stop.await_sync(queues.store_mut().close(cx.settings.shards))
            }
        }
    }

    /// Whether the stop waits for dead letters, which it does only while they move.
    pub fn is_forwarding_at_stop(&self) -> bool {
        self.stop.is_forwarding()
    }

    /// Whether the stop is complete and on disk.
    pub fn has_stopped(&self) -> bool {
        self.stop.last_sync().is_some_and(|point| self.queues.store().is_synced(point))
    }
}

/// Its figures. The admin thread asks for a long list a slice at a time, so clients are served in
/// between.
impl Shard {
    fn answer(&mut self, request: AdminRequest) {
        let Self { cx, connections, queues, .. } = self;
        match request {
            AdminRequest::Totals(responder) => responder.send(self.totals()),
            AdminRequest::Activity(from, responder) => {
                let mut activity = Activity {
                    exchanges: std::mem::take(&mut cx.exchange_counts),
                    unroutable: std::mem::take(&mut cx.unroutable),
                    now_ms: cx.now_ms,
                    ..queues.take_reports(from, cx)
                };
                self.cluster.iter().for_each(|cluster| cluster.complete(&mut activity));
                responder.send(activity)
            }
            AdminRequest::Connections(from_slot, responder) => {
                responder.send(connections.reports(from_slot, cx))
            }
            AdminRequest::LogPositions { pause_ms, responder } => {
                if let Some((cluster, pause_ms)) = self.cluster.as_mut().zip(pause_ms) {
                    cluster.pause_proposals(cx.now_ms + pause_ms);
                }
                responder.send(self.cluster.iter().flat_map(|it| it.log_positions()).collect())
            }
            AdminRequest::Tap(terms) => cx.observer.taps.open(terms, cx.now_ms),
            AdminRequest::Browse(id, request, responder) => {
                _ = queues.act(id, cx, |queue, cx| queue.browse(request, responder, cx))
            }
            AdminRequest::Redrive(id, command, responder) => {
                let progress = queues.act(id, cx, |queue, cx| {
                    (!queue.is_damaged()).then(|| queue.redrive(command, cx))
                });
                progress.flatten().into_iter().for_each(|progress| responder.send(progress));
            }
            AdminRequest::Close { connection, reason, done } => {
                let reason = ErrorKind::ConnectionForced.because(reason);
                done.send(connections.touch(connection).map(|it| it.close(reason, cx)).is_some());
            }
        }
    }

    /// It visits each session, as every tick does, and no queue.
    fn totals(&self) -> ShardReport {
        let gauges = &self.cx.gauges;

        let mut totals = ShardReport {
            counters: self.cx.counters.clone(),
            consumers: gauges.consumers() as u64,
            dropped_notices: self.cx.notices.dropped_count(),
            dropped_dead_letters: self.forwarder.dropped_count(),
            memory: Use::all().map(|usage| (usage.name(), self.cx.account.used_bytes(usage))),
            is_disk_full: gauges.is_disk_full(),
            is_index_full: gauges.is_index_full(),
            storage_quotas: self.cx.storage_quotas.reports(),
            ..ShardReport::default()
        };
        self.api_sessions.counts().for_each(|counts| totals.counters.messages += counts);
        self.connections.add_to(&mut totals);
        totals
    }

    /// For the simulator: each log that has messages, and how many.
    pub fn stored_messages(&self) -> impl Iterator<Item = (LogKey, u64)> {
        let store = self.queues.store();
        store
            .log_keys()
            .map(|key| (key, store.committed_log(key).live().count()))
            .filter(|it| it.1 > 0)
    }

    /// The bytes of the bodies in each of its logs that has messages.
    pub fn stored_body_bytes(&self) -> impl Iterator<Item = (LogKey, u64)> {
        let store = self.queues.store();
        self.stored_messages().map(|(key, _)| (key, store.committed_log(key).body_bytes()))
    }

    pub fn runs_queue(&self, id: QueueId) -> bool {
        self.queues.runs(id)
    }

    /// Whether a read has met a damaged segment.
    pub fn has_found_damage(&self) -> bool {
        self.queues.store().has_found_damage()
    }

    /// For the simulator: whether a replicated group has been without a leader for so long that it refused.
    pub fn has_lacked_leader(&self) -> bool {
        self.cluster.as_ref().is_some_and(|it| it.has_lacked_leader())
    }

    /// For the simulator: names each window and counter, with this shard's part of it. The parts of
    /// all shards add up to zero whenever every message has been settled.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        self.cx.gauges.balances(note);
        self.cx.storage_quotas.balances(note);
        self.forwarder.balances(note);
        self.cluster.iter().for_each(|cluster| cluster.balances(note));
        self.queues.balances(note);
        for connection in self.connections.connections() {
            connection.client().flow.balances(note);
            connection.client().staging.balances(note);
            connection.sessions().for_each(|session| session.balances(note));
        }
    }

    /// Whether a connection waits for the shard to take publishes, although it does.
    pub fn holds_up_needlessly(&self) -> bool {
        self.cx.gauges.takes_publishes(&self.cx.budget)
            && self.connections.connections().any(|it| it.pause() == Some(Pause::ShardWindow))
    }

    /// The bytes that its queues' messages pin in memory.
    pub fn cached_bytes(&self) -> usize {
        self.queues.store().held_bytes()
    }

    pub fn account(&self) -> &Account {
        &self.cx.account
    }

    pub fn routing(&self) -> &RoutingTable {
        &self.cx.routing
    }
}
