//! What all parts of a run share: chance, time, and the agenda of what happens next.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::{Range, RangeInclusive};
use std::rc::{Rc, Weak};
use std::task::Poll;

use leveret::base::ids::QueueId;
use leveret::command::{AdminRequest, Envelope, ToCatalog};
use leveret::shard::MigratingConnection;

use crate::clock::Clock;
use crate::history::{History, Moment};
use crate::link::Link;
use crate::pipe::Pipe;
use crate::plan::Plan;

/// In microseconds, the unit of the agenda.
pub const MS: u64 = 1000;
pub const SECOND: u64 = 1000 * MS;

/// Prints a line with the time if `SIMULATION_TRACE` is set.
macro_rules! trace {
    ($sim:expr, $($line:tt)*) => {
        if $sim.is_traced {
            eprintln!("{:>10.3} {}", $sim.now() as f64 / 1e3, format_args!($($line)*));
        }
    };
}
pub(crate) use trace;

pub enum Event {
    /// Polls a client's task.
    Task(usize),
    Fault,
    /// A client sends a heartbeat.
    Pulse(Rc<Pipe>),
    Broker(BrokerEvent),
}

pub enum BrokerEvent {
    Envelope(usize, Envelope),
    ToCatalog(Vec<ToCatalog>),
    /// The admin thread asks about the queue of this name.
    Inquire(String, Box<dyn FnOnce(QueueId) -> AdminRequest>),
    CatalogTurn,
    CatalogUpkeep,
    Turn(usize),
    /// The next step on one of a shard's tracks.
    Disk(usize, usize),
    Accept(Rc<Pipe>),
    /// A connection has come from the first shard to the second.
    Arrive([usize; 2], MigratingConnection),
    Readable(Rc<Pipe>),
    Writable(Rc<Pipe>),
}

#[derive(Default)]
pub struct Sim {
    pub plan: Plan,
    pub history: RefCell<History>,
    pub is_traced: bool,
    /// Whether clients start new work.
    pub is_busy: Cell<bool>,
    /// While it is calm nothing fails, and everything takes the same short time.
    pub is_calm: Cell<bool>,
    /// Whether clients have stopped resetting each other's connections too.
    pub is_orderly: Cell<bool>,
    /// Whether the broker is stopping or has ended.
    pub is_ending: Cell<bool>,
    pub shards: Cell<usize>,
    /// The task that is being polled.
    pub task: Cell<usize>,
    /// Connections on which any client may open a channel.
    pub links: RefCell<Vec<Weak<Link>>>,
    rng: RefCell<Chance>,
    now: Cell<u64>,
    pub clock: Clock,
    serial: Cell<u64>,
    agenda: RefCell<BTreeMap<(u64, u64), Event>>,
}

struct Chance(fastrand::Rng);

impl Default for Chance {
    fn default() -> Self {
        Self(fastrand::Rng::with_seed(0))
    }
}

impl Sim {
    pub fn new(plan: Plan, rng: fastrand::Rng) -> Rc<Self> {
        Rc::new(Self {
            plan,
            rng: Chance(rng).into(),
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
    pub fn scale(&self, max: u64) -> u64 {
        self.number(1..=max >> self.number(0..=max.ilog2().into()))
    }

    /// How long one thing takes.
    pub fn latency(&self) -> u64 {
        match self.number(0..=19) {
            _ if self.is_calm.get() => 10,
            0 => self.number(1..=self.plan.jitter),
            1..=4 => self.number(1..=300),
            _ => self.number(1..=20),
        }
    }

    /// How many of `bytes` pass through a socket at once.
    pub fn fragment(&self, bytes: usize) -> usize {
        let is_cut = bytes > 0 && !self.is_calm.get() && self.percent(self.plan.cut_percent);
        if is_cut { self.scale(bytes as u64) as usize } else { bytes }
    }

    pub fn now(&self) -> u64 {
        self.now.get()
    }

    pub fn serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn moment(&self) -> Moment {
        let life = self.history.borrow().endings.len();
        Moment { tick: self.serial(), life, ms: self.clock_ms(), elapsed_ms: self.elapsed_ms() }
    }

    pub fn schedule(&self, at: u64, event: Event) {
        self.agenda.borrow_mut().insert((at.max(self.now()), self.serial()), event);
    }

    pub fn soon(&self, event: Event) {
        self.schedule(self.now() + self.latency(), event);
    }

    /// Moves the time on to the next event, or to `limit` if there is none before it.
    pub fn next_event(&self, limit: u64) -> Option<Event> {
        let mut agenda = self.agenda.borrow_mut();
        let next = agenda.first_entry().filter(|next| next.key().0 <= limit);
        self.now.set(next.as_ref().map_or(limit, |next| next.key().0));
        next.map(|next| next.remove())
    }

    pub fn has_event(&self, is_wanted: impl Fn(&Event) -> bool) -> bool {
        self.agenda.borrow().values().any(is_wanted)
    }

    pub fn clear_agenda(&self) {
        self.agenda.take();
    }

    pub async fn sleep(&self, duration: u64) {
        let until = self.now() + duration;
        self.schedule(until, Event::Task(self.task.get()));
        poll_fn(|_| if self.now() < until { Poll::Pending } else { Poll::Ready(()) }).await;
    }
}
