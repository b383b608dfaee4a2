//! One core's part of the broker, as a state machine that does no I/O.
//!
//! Its driver feeds it sockets' bytes, mail, finished disk jobs and the time, in any order. After
//! each batch of those it calls [`Shard::turn`], which works off the letters and hands all output
//! to a [`Driver`]: one write for each socket and one batch for each peer.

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
pub use self::travel::Traveller;
use crate::config::{Settings, TICK_MS, TURN_LETTERS};
use crate::connection::{Context, Entropy, Gauges};
use crate::ids::{ConnectionAddr, ShardId};
use crate::letter::{Letter, Mail, Publisher, ToCatalog, ToShard};
use crate::post::{self, Post};
use crate::store::{Job, Purpose, Recovered, Store};
use crate::topology::{Change, Guesses};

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
    fn hand_over(&mut self, connection: ConnectionAddr, shard: ShardId, traveller: Traveller);
    fn send(&mut self, shard: ShardId, mail: Mail);
    fn tell_catalog(&mut self, letters: Vec<ToCatalog>);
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
                post: Post::new(id, settings.shards),
                guesses: Guesses::new(settings.shards),
                settings,
                budget,
                replica: Default::default(),
                routes: Default::default(),
                sorter: Default::default(),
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

    /// Milliseconds on the broker's [`crate::timeline`]. A time before the last one given is ignored.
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

    pub fn complete(&mut self, purpose: Purpose, outcome: io::Result<Bytes>) {
        self.store.complete(purpose, outcome);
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
        self.cx.post.send_due_crowd(self.cx.now_ms);
        self.work();
        if !self.cx.post.next_turn.is_empty() {
            self.cx.post.local.extend(self.cx.post.next_turn.drain(..));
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
        let is_busy = !self.cx.post.local.is_empty()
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
            self.cx.post.crowd_due_ms(),
        ];
        deadlines.into_iter().flatten().fold(self.next_tick_ms, u64::min)
    }

    /// Letters go first, then the queues that they touched, then what those give up, then the
    /// connections that wait.
    fn work(&mut self) {
        self.forwarder.begin_turn();
        if !self.fanouts.is_empty() {
            self.advance_fanouts();
        }
        let mut spent = 0;
        while spent < TURN_LETTERS {
            spent += 1;
            if let Some(letter) = self.cx.post.local.pop_front() {
                if let Some(letter) = self.fanouts.intercept(letter, self.cx.budget.fanout_queues) {
                    spent += fanout::weight(&letter) - 1;
                    self.dispatch(letter);
                }
            } else if !(self.advance_next_queue()
                || self.forward_next()
                || self.resume_next_client())
            {
                return;
            }
        }
    }

    fn dispatch(&mut self, letter: Letter) {
        match letter {
            Letter::Queue(id, letter) => self.deliver_to_queue(id, letter),
            Letter::Channel(channel, letter) => {
                let refused = match self.clients.touch(channel.connection) {
                    Some(connection) => connection.handle(channel, letter, &mut self.cx).err(),
                    None => Some(letter),
                };
                refused.iter().for_each(|letter| self.cx.post.bounce(channel, letter));
            }
            Letter::Shard(letter) => self.handle(letter),
        }
    }

    fn handle(&mut self, letter: ToShard) {
        match letter {
            ToShard::Enqueue(enqueue) => self.enqueue(enqueue),
            ToShard::Reply { to, run, publisher } => {
                let bytes = post::window_bytes(&run, 1);
                self.cx.post.credit(publisher, bytes);
                let is_taken = self
                    .clients
                    .touch(to.channel.connection)
                    .is_some_and(|it| it.reply(to, run, &mut self.cx));
                self.clients.dropped_replies += u64::from(!is_taken);
            }
            ToShard::Credit { publisher: Publisher::Channel(channel), bytes } => {
                self.credit_client(channel.connection, bytes)
            }
            ToShard::Credit { publisher: Publisher::Forwarder(_), bytes } => {
                self.credit_forwarder(bytes)
            }
            ToShard::Forwarded(receipt) => self.forwarded(receipt),
            ToShard::DiskFull(is_full) => self.note_full_disk(is_full),
            ToShard::CloseExclusive(owner, queues) => self.close_exclusive(owner, queues),
            ToShard::Disowned(connection) => {
                self.clients.touch(connection).into_iter().for_each(|it| it.disowned())
            }
            ToShard::Seated(connection, outcome) => {
                if let Some(connection) = self.clients.touch(connection) {
                    connection.seated(outcome, &mut self.cx);
                }
            }
            ToShard::MayMove(connection, is_allowed) => {
                if let Some(connection) = self.clients.touch(connection) {
                    connection.allow_move(is_allowed, &mut self.cx);
                }
            }
            ToShard::Guessed(guess) => _ = self.cx.guesses.count(guess),
            ToShard::Inquiry(inquiry) => self.answer_inquiry(inquiry),
            ToShard::Edited(slip, outcome) => slip.send(outcome),
            ToShard::Checkpointed => {
                self.checkpointed_shards += 1;
                if self.checkpointed_shards == self.cx.settings.shards {
                    self.store.retire_inherited();
                }
            }
            ToShard::Stop => self.begin_stop(),
            ToShard::Quiet => self.stop.note_quiet_shard(),
        }
    }

    fn send_output(&mut self, driver: &mut impl Driver) {
        self.store.poll(self.cx.now_ms, &mut self.jobs);
        self.jobs.drain(..).for_each(|job| driver.start(job));
        if self.store.has_checkpointed()
            && !std::mem::replace(&mut self.has_reported_checkpoint, true)
        {
            self.cx.post.send(ShardId(0), Letter::Shard(ToShard::Checkpointed));
        }
        let version = self.inbox.version_in_use();
        for (shard, letters) in self.cx.post.take_batches() {
            self.cx.counters.batches_sent += 1;
            self.cx.counters.letters_sent += letters.len() as u64;
            driver.send(shard, Mail::Letters { version, letters });
        }
        if !self.cx.post.catalog.is_empty() {
            driver.tell_catalog(std::mem::take(&mut self.cx.post.catalog));
        }
    }
}
