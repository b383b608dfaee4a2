//! All that a run's threads share. It is touched once for each read or write, not each message.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};

use super::ledger::Ledger;
use super::plan::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// Publishers have stopped, and what is under way arrives.
    Draining,
    Closing,
    /// Whoever has not closed by now is dropped.
    Over,
}

/// How far a publisher's messages have come. Each has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
pub struct Progress {
    /// Arrivals that are due: messages sent, times their copies.
    pub expected: AtomicU64,
    pub arrived: AtomicU64,
    /// Whether the publisher has stopped at its bound, and wants waking by the next arrival.
    pub is_waiting: AtomicBool,
    pub has_unconfirmed: AtomicBool,
}

impl Progress {
    pub fn is_settled(&self) -> bool {
        self.arrived.load(SeqCst) >= self.expected.load(SeqCst)
    }
}

/// How a driver is told which of its links may go on.
pub struct Inbox {
    pub bell: OwnedFd,
    links: Mutex<Vec<usize>>,
}

impl Inbox {
    pub fn take(&self, into: &mut Vec<usize>) {
        into.append(&mut lock(&self.links));
    }

    fn ring(&self) {
        // It fails only when full, and then it is ringing already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

pub struct Board {
    phase: AtomicU8,
    pub progress: Vec<Progress>,
    /// One for each outlet, then one for each publisher's replies.
    ledgers: Vec<Mutex<Ledger>>,
    /// The publishers' connection `c` runs on driver `c % drivers`.
    pub inboxes: Vec<Inbox>,
    publishers_each_connection: usize,
    /// Connections that the broker has blocked.
    pub blocked: AtomicUsize,
    /// About when a message last moved.
    pub moved_at: AtomicU64,
}

impl Board {
    pub fn new(plan: &Plan, drivers: usize) -> io::Result<Self> {
        let publishers = plan.workload.producers;
        let inbox = |_| {
            let bell = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
            Ok(Inbox { bell, links: Mutex::default() })
        };
        Ok(Self {
            phase: AtomicU8::new(Phase::Running as u8),
            progress: (0..publishers).map(|_| Progress::default()).collect(),
            ledgers: (0..plan.outlets() + publishers).map(|_| Mutex::default()).collect(),
            inboxes: (0..drivers).map(inbox).collect::<io::Result<_>>()?,
            publishers_each_connection: plan.workload.channels.into(),
            blocked: AtomicUsize::new(0),
            moved_at: AtomicU64::new(0),
        })
    }

    pub fn phase(&self) -> Phase {
        use Phase::*;
        [Running, Draining, Closing, Over][usize::from(self.phase.load(SeqCst))]
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, SeqCst);
        self.inboxes.iter().for_each(Inbox::ring);
    }

    pub fn ledger(&self, index: usize) -> MutexGuard<'_, Ledger> {
        lock(&self.ledgers[index])
    }

    pub fn ledgers(&self) -> impl Iterator<Item = MutexGuard<'_, Ledger>> {
        self.ledgers.iter().map(lock)
    }

    /// Notes arrivals of a publisher's messages, seen on `driver`.
    pub fn credit(&self, publisher: usize, arrivals: u64, driver: usize) {
        let progress = &self.progress[publisher];
        progress.arrived.fetch_add(arrivals, SeqCst);
        if progress.is_waiting.load(SeqCst) && progress.is_waiting.swap(false, SeqCst) {
            let connection = publisher / self.publishers_each_connection;
            let home = connection % self.inboxes.len();
            lock(&self.inboxes[home].links).push(connection / self.inboxes.len());
            if home != driver {
                self.inboxes[home].ring();
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics while it holds a lock")
}
