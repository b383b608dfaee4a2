//! What all parts of a run share: random numbers, time, and the queue of events.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::{Range, RangeInclusive};
use std::rc::{Rc, Weak};
use std::task::Poll;

use leveret::base::ids::QueueId;
use leveret::command::cluster::Process;
use leveret::command::{AdminRequest, Envelope, ToCatalog};
use leveret::shard::MigratingConnection;

use crate::clock::{Clock, HOUR_MS, YEAR_MS};
use crate::cluster::ClusterEvent;
use crate::connection::Connection;
use crate::history::{History, Timestamp};
use crate::plan::Plan;
use crate::socket::Socket;

/// A millisecond in the unit of simulated time, which is the microsecond.
pub const MS: u64 = 1000;
pub const SECOND: u64 = 1000 * MS;

/// Prints a line with the time if `SIMULATION_TRACE` is set.
macro_rules! trace {
    ($sim:expr, $($line:tt)*) => {
        if $sim.is_traced {
            let node = $sim.process.get().map_or(String::new(), |it| format!("[{:.4}] ", it.node.0.to_string()));
            eprintln!("{:>10.3} {node}{}", $sim.now() as f64 / 1e3, format_args!($($line)*));
        }
    };
}
pub(crate) use trace;

pub enum Event {
    /// Polls a client's task.
    Task(usize),
    Fault,
    /// A client sends a heartbeat.
    Heartbeat(Rc<Socket>),
    Broker(BrokerEvent),
    Cluster(ClusterEvent),
}

pub enum BrokerEvent {
    Envelope(usize, Envelope),
    ToCatalog(Vec<ToCatalog>),
    /// The admin thread asks about the queue of this name.
    AdminRequest(String, Box<dyn FnOnce(QueueId) -> AdminRequest>),
    CatalogTurn,
    CatalogUpkeep,
    Turn(usize),
    /// The next step on one of a shard's tracks.
    Disk {
        shard: usize,
        track: usize,
    },
    Accept(Rc<Socket>),
    /// A migrating connection arrives at its new shard.
    Migrate {
        from: usize,
        to: usize,
        migrating: MigratingConnection,
    },
    Readable(Rc<Socket>),
    Writable(Rc<Socket>),
}

#[derive(Default)]
pub struct Sim {
    pub plan: Plan,
    pub history: RefCell<History>,
    pub is_traced: bool,
    /// Whether clients start new work.
    pub is_load_on: Cell<bool>,
    /// While this is set nothing fails, and every event has the same short latency.
    pub is_fault_free: Cell<bool>,
    /// The most connections that the shards have had since the start. What one has published can reach any
    /// shard, and after it has gone.
    pub connections_max: Cell<usize>,
    /// Whether clients have stopped resetting connections too, so that losing one is a failure.
    pub forbids_connection_loss: Cell<bool>,
    /// Whether the broker is stopping or has ended.
    pub is_broker_exiting: Cell<bool>,
    pub shards: Cell<usize>,
    /// In a cluster: the process that is running, to which all that is scheduled belongs, and how far
    /// its clock is ahead.
    pub process: Cell<Option<Process>>,
    pub clock_lead_ms: Cell<u64>,
    /// The task that is being polled.
    pub task: Cell<usize>,
    /// Connections on which any client may open a channel.
    pub connections: RefCell<Vec<Weak<Connection>>>,
    rng: RefCell<SeededRng>,
    now: Cell<u64>,
    pub clock: Clock,
    serial: Cell<u64>,
    events: RefCell<BTreeMap<(u64, u64), Scheduled>>,
}

/// With the process that it belongs to, in a cluster.
type Scheduled = (Event, Option<Process>);

struct SeededRng(fastrand::Rng);

impl Default for SeededRng {
    fn default() -> Self {
        Self(fastrand::Rng::with_seed(0))
    }
}

impl Sim {
    pub fn new(plan: Plan, rng: fastrand::Rng) -> Rc<Self> {
        Rc::new(Self {
            plan,
            rng: SeededRng(rng).into(),
            is_traced: std::env::var_os("SIMULATION_TRACE").is_some(),
            ..Self::default()
        })
    }

    pub fn percent(&self, percent: u64) -> bool {
        self.number(0..=99) < percent
    }

    pub fn number(&self, range: RangeInclusive<u64>) -> u64 {
        self.rng.borrow_mut().0.u64(range)
    }

    pub fn index(&self, range: Range<usize>) -> usize {
        self.rng.borrow_mut().0.usize(range)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.index(0..choices.len())].clone()
    }

    /// From 1 to `max`, with each order of magnitude about as likely.
    pub fn log_uniform(&self, max: u64) -> u64 {
        self.number(1..=max >> self.number(0..=max.ilog2().into()))
    }

    /// Draws the latency of one event.
    pub fn latency(&self) -> u64 {
        match self.number(0..=19) {
            _ if self.is_fault_free.get() => 10,
            0 => self.number(1..=self.plan.jitter),
            1..=4 => self.number(1..=300),
            _ => self.number(1..=20),
        }
    }

    /// How many of `bytes` pass through a socket at once.
    pub fn fragment(&self, bytes: usize) -> usize {
        let is_cut = bytes > 0 && !self.is_fault_free.get() && self.percent(self.plan.cut_percent);
        if is_cut { self.log_uniform(bytes as u64) as usize } else { bytes }
    }

    pub fn now(&self) -> u64 {
        self.now.get()
    }

    pub fn now_ms(&self) -> u64 {
        self.now() / MS
    }

    /// The broker's time.
    pub fn clock_ms(&self) -> u64 {
        self.clock.reading(self.now_ms()).now_ms + self.clock_lead_ms.get()
    }

    /// When the broker's time will be `at_ms`, unless the machine is suspended.
    pub fn time_of(&self, at_ms: u64) -> u64 {
        (self.now() / MS + at_ms.saturating_sub(self.clock_ms())) * MS
    }

    pub fn suspend(&self) {
        let ms = if self.percent(5) { HOUR_MS } else { self.number(1..=1500) };
        trace!(self, "{ms} ms pass");
        self.clock.skip(ms);
    }

    /// Sets the time of day wrong, or has a time server correct it.
    pub fn step_clock(&self) {
        let ms = self.pick(&[self.number(0..=3000), 2 * HOUR_MS, YEAR_MS]) as i64;
        let error_ms = self.pick(&[0, ms, -ms]);
        trace!(self, "the time of day is now off by {error_ms} ms");
        self.clock.set_error(error_ms);
    }

    /// A number that is higher than all before it.
    pub fn serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn timestamp(&self) -> Timestamp {
        let incarnation = self.history.borrow().exits.len();
        Timestamp {
            tick: self.serial(),
            incarnation,
            ms: self.clock_ms(),
            elapsed_ms: self.clock.elapsed_ms(self.now_ms()),
        }
    }

    pub fn schedule(&self, at: u64, event: Event) {
        self.events
            .borrow_mut()
            .insert((at.max(self.now()), self.serial()), (event, self.process.get()));
    }

    pub fn soon(&self, event: Event) {
        self.schedule(self.now() + self.latency(), event);
    }

    /// Moves the time on to the next event, or to `limit` if there is none before it.
    pub fn next_event(&self, limit: u64) -> Option<Event> {
        let mut events = self.events.borrow_mut();
        let next = events.first_entry().filter(|next| next.key().0 <= limit);
        self.now.set(next.as_ref().map_or(limit, |next| next.key().0));
        let (event, process) = next?.remove();
        self.process.set(process);
        Some(event)
    }

    pub fn has_event(&self, is_wanted: impl Fn(&Event) -> bool) -> bool {
        self.events.borrow().values().any(|(event, _)| is_wanted(event))
    }

    pub fn clear_events(&self) {
        self.events.take();
    }

    pub async fn sleep(&self, duration: u64) {
        let until = self.now() + duration;
        self.schedule(until, Event::Task(self.task.get()));
        poll_fn(|_| if self.now() < until { Poll::Pending } else { Poll::Ready(()) }).await;
    }
}
