//! One core's part of the broker, as a state machine that does no I/O.
//!
//! Its driver feeds it sockets' bytes, mail, finished disk jobs and the time, in any order. After
//! each envelope of those it calls [`Shard::turn`], which works off the commands and hands all output
//! to a [`Driver`]: one write for each socket and one envelope for each peer.

mod admission;
mod audit;
mod clients;
mod death;
mod fanout;
mod forwarder;
mod inbox;
mod inquiry;
mod queues;
mod read_buffers;
mod reroute;
mod stop;
mod travel;

use std::io::{self, IoSlice};

use bytes::Bytes;

use self::admission::Admission;
use self::clients::Clients;
use self::fanout::Fanouts;
use self::forwarder::Forwarder;
use self::inbox::Inbox;
use self::queues::Queues;
use self::stop::Stop;
pub use self::travel::MigratingConnection;
use crate::base::ids::{ConnectionAddr, ShardId};
use crate::base::limits::{TICK_MS, TURN_COMMANDS};
use crate::base::settings::Settings;
use crate::command::outbox::{self, Outbox};
use crate::command::{Command, Envelope, Publisher, ToCatalog, ToShard};
use crate::connection::{Context, Entropy, Gauges};
use crate::store::{Job, JobToken, Recovered, Store};
use crate::topology::{Change, LoginThrottle};

/// Where a shard's output goes. No call blocks.
pub trait Driver {
    /// Returns how many bytes the socket took, or `None` if it is broken. If it took only some,
    /// the driver calls [`Shard::writable`] once it can take more.
    fn write(&mut self, connection: ConnectionAddr, slices: &[IoSlice]) -> Option<usize>;
    /// The connection reads again, after [`Shard::wants_input`] had said that it does not.
    fn resume_reading(&mut self, connection: ConnectionAddr);
    /// The connection is over, and its address means nothing from now on.
    fn close(&mut self, connection: ConnectionAddr);
    /// The connection goes on with [`Shard::adopt`] there. Its address here means nothing more.
    fn hand_over(
        &mut self,
        connection: ConnectionAddr,
        shard: ShardId,
        connection_in_transit: MigratingConnection,
    );
    fn send(&mut self, shard: ShardId, mail: Envelope);
    fn tell_catalog(&mut self, commands: Vec<ToCatalog>);
    /// The driver answers with [`Shard::complete`].
    fn start(&mut self, job: Job);
}

/// What a shard starts from.
pub struct Start<'a> {
    pub id: ShardId,
    pub settings: Settings,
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
    clients: Clients,
    queues: Queues,
    store: Store,
    forwarder: Forwarder,
    admission: Admission,
    fanouts: Fanouts,
    stop: Stop,
    /// How many shards no longer need the journals of earlier epochs. Only the first one counts.
    checkpointed_shards: u16,
    has_reported_checkpoint: bool,
    next_tick_ms: u64,
    jobs: Vec<Job>,
}

impl Shard {
    pub fn new(start: Start) -> Self {
        let Start { id, settings, topology, recovered, seed, now_ms } = start;
        let budget = settings.budget();
        let mut shard = Self {
            inbox: Inbox::default(),
            clients: Clients::default(),
            queues: Queues::default(),
            store: Store::new(budget.clone(), recovered),
            forwarder: Forwarder::default(),
            admission: Admission::default(),
            fanouts: Fanouts::default(),
            stop: Stop::default(),
            checkpointed_shards: 0,
            has_reported_checkpoint: false,
            next_tick_ms: now_ms + TICK_MS,
            jobs: Vec::new(),
            cx: Context {
                now_ms,
                wall_lead_ms: 0,
                outbox: Outbox::new(id, settings.shards),
                guesses: LoginThrottle::new(settings.shards),
                settings,
                budget,
                routing: Default::default(),
                routes: Default::default(),
                batcher: Default::default(),
                entropy: Entropy::new(seed),
                gauges: Gauges::default(),
                counters: Default::default(),
                exchange_counts: Default::default(),
                unroutable: Default::default(),
            },
        };
        topology.iter().for_each(|change| shard.apply(change));
        shard.adopt_recovered();
        shard
    }

    /// Milliseconds on the broker's [`crate::base::timeline`]. A time before the last one given is ignored.
    pub fn set_time(&mut self, now_ms: u64) {
        self.cx.now_ms = self.cx.now_ms.max(now_ms);
    }

    /// The time of day, in milliseconds since the Unix epoch. It is only ever shown, or compared
    /// with a client's own. The driver gives it after the time, at the start and every [`TICK_MS`].
    pub fn set_wall_clock(&mut self, wall_ms: u64) {
        self.cx.wall_lead_ms = wall_ms as i64 - self.cx.now_ms as i64;
    }

    /// The driver gives this after each write, and every [`TICK_MS`].
    pub fn set_free_disk(&mut self, free_bytes: u64) {
        self.store.set_free_disk(free_bytes);
    }

    pub fn complete(&mut self, token: JobToken, outcome: io::Result<Bytes>) {
        self.store.complete(token, outcome);
    }

    /// Does a bounded amount of work, and hands over all output.
    pub fn turn(&mut self, driver: &mut impl Driver) {
        if self.cx.now_ms >= self.next_tick_ms {
            self.next_tick_ms = self.cx.now_ms + TICK_MS;
            self.store.tick(self.cx.now_ms);
            self.tick_clients();
            self.cx.guesses.advance(TICK_MS);
        }
        self.open_mail();
        self.wake_queues();
        self.admit_waiting();
        self.advance_stop();
        self.cx.outbox.send_due_paced(self.cx.now_ms);
        self.work();
        if !self.cx.outbox.next_turn.is_empty() {
            self.cx.outbox.local.extend(self.cx.outbox.next_turn.drain(..));
        }
        // Peers and the disk get theirs first, as they can work while sockets are written.
        self.send_output(driver);
        // Writing gives windows back. What follows from that on this shard waits for the next
        // turn, so that a consumer with a backlog cannot keep sockets from being read.
        self.flush_clients(driver);
        self.send_output(driver);
    }

    /// When the next turn is due if no input comes. A time that has passed means at once.
    pub fn deadline_ms(&self) -> u64 {
        let is_busy = !self.cx.outbox.local.is_empty()
            || self.inbox.has_work()
            || self.has_queue_work()
            || self.forwarder.has_work(&self.cx.budget)
            || !self.fanouts.is_empty()
            || self.clients.has_touched()
            || self.can_resume_waiting()
            || self.can_admit()
            || self.can_advance_stop();
        let deadlines = [
            is_busy.then_some(0),
            self.store.deadline_ms(),
            self.queues.deadline_ms(),
            self.stop.deadline_ms(),
            self.cx.outbox.paced_due_ms(),
        ];
        deadlines.into_iter().flatten().fold(self.next_tick_ms, u64::min)
    }

    /// Commands go first, then the queues that they touched, then what those give up, then the
    /// connections that wait.
    fn work(&mut self) {
        self.forwarder.begin_turn();
        if !self.fanouts.is_empty() {
            self.advance_fanouts();
        }
        let mut spent = 0;
        while spent < TURN_COMMANDS {
            spent += 1;
            if let Some(command) = self.cx.outbox.local.pop_front() {
                if let Some(command) = self.fanouts.intercept(command, self.cx.budget.fanout_queues)
                {
                    spent += fanout::weight(&command) - 1;
                    self.dispatch(command);
                }
            } else if !(self.advance_next_queue()
                || self.forward_next()
                || self.resume_next_client())
            {
                return;
            }
        }
    }

    fn dispatch(&mut self, command: Command) {
        match command {
            Command::Queue(id, command) => self.deliver_to_queue(id, command),
            Command::Session(channel, command) => {
                let refused = match self.clients.touch(channel.connection) {
                    Some(connection) => connection.handle(channel, command, &mut self.cx).err(),
                    None => Some(command),
                };
                refused.iter().for_each(|command| self.cx.outbox.bounce(channel, command));
            }
            Command::Shard(command) => self.handle(command),
        }
    }

    fn handle(&mut self, command: ToShard) {
        match command {
            ToShard::Enqueue(enqueue) => self.enqueue(enqueue),
            ToShard::DirectReply { to, batch, publisher } => {
                let bytes = outbox::window_bytes(&batch, 1);
                self.cx.outbox.return_window(publisher, bytes);
                let is_taken = self
                    .clients
                    .touch(to.channel.connection)
                    .is_some_and(|it| it.reply(to, batch, &mut self.cx));
                self.clients.dropped_replies += u64::from(!is_taken);
            }
            ToShard::PublishWindow { publisher: Publisher::Session(channel), bytes } => {
                self.credit_client(channel.connection, bytes)
            }
            ToShard::PublishWindow { publisher: Publisher::Forwarder(_), bytes } => {
                self.credit_forwarder(bytes)
            }
            ToShard::Forwarded(receipt) => self.forwarded(receipt),
            ToShard::DiskFull(is_full) => self.note_full_disk(is_full),
            ToShard::CloseExclusive(owner, queues) => self.close_exclusive(owner, queues),
            ToShard::ExclusiveDeleted(connection) => {
                self.clients.touch(connection).into_iter().for_each(|it| it.disowned())
            }
            ToShard::QuotaReserved(connection, outcome) => {
                if let Some(connection) = self.clients.touch(connection) {
                    connection.seated(outcome.map_err(Into::into), &mut self.cx);
                }
            }
            ToShard::MigrationAllowed(connection, is_allowed) => {
                if let Some(connection) = self.clients.touch(connection) {
                    connection.allow_move(is_allowed, &mut self.cx);
                }
            }
            ToShard::LoginFailed(guess) => _ = self.cx.guesses.record(guess),
            ToShard::AdminRequest(inquiry) => self.answer_inquiry(inquiry),
            ToShard::Edited(responder, outcome) => responder.send(outcome),
            ToShard::Checkpointed => {
                self.checkpointed_shards += 1;
                if self.checkpointed_shards == self.cx.settings.shards {
                    self.store.retire_inherited();
                }
            }
            ToShard::Stop => self.begin_stop(),
            ToShard::Quiesced => self.stop.note_quiet_shard(),
        }
    }

    fn send_output(&mut self, driver: &mut impl Driver) {
        self.store.poll(self.cx.now_ms, &mut self.jobs);
        self.jobs.drain(..).for_each(|job| driver.start(job));
        if self.store.has_checkpointed()
            && !std::mem::replace(&mut self.has_reported_checkpoint, true)
        {
            self.cx.outbox.send(ShardId(0), Command::Shard(ToShard::Checkpointed));
        }
        let version = self.inbox.version_in_use();
        for (shard, commands) in self.cx.outbox.take_envelopes() {
            self.cx.counters.envelopes_sent += 1;
            self.cx.counters.commands_sent += commands.len() as u64;
            driver.send(shard, Envelope::Commands { version, commands });
        }
        if !self.cx.outbox.catalog.is_empty() {
            driver.tell_catalog(std::mem::take(&mut self.cx.outbox.catalog));
        }
    }
}
