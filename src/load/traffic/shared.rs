//! The state that a run's threads share. They touch it once for each read or write, not for each
//! message.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};

use crate::load::clock::Nanos;
use crate::load::verify::arrivals::Arrivals;
use crate::load::workload::plan::RunPlan;

/// The time of the last movement is updated this rarely, so that threads do not fight over it.
const MOVED_AT_STEP: Nanos = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// Publishers have stopped, and what is under way arrives.
    Draining,
    Closing,
    /// Connections that have not closed by now are dropped.
    Abandoned,
}

/// How far a publisher's messages have come. Each has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
pub struct PublisherProgress {
    /// Arrivals that are due: messages sent, times their copies.
    expected: AtomicU64,
    arrived: AtomicU64,
    /// Whether the publisher has stopped at its bound, and is to be woken by the next arrival.
    is_waiting: AtomicBool,
    has_unconfirmed: AtomicBool,
}

impl PublisherProgress {
    pub fn expected(&self) -> u64 {
        self.expected.load(SeqCst)
    }

    pub fn arrived(&self) -> u64 {
        self.arrived.load(SeqCst)
    }

    pub fn is_settled(&self) -> bool {
        self.arrived() >= self.expected()
    }

    pub fn has_unconfirmed(&self) -> bool {
        self.has_unconfirmed.load(SeqCst)
    }

    pub(super) fn set_expected(&self, arrivals: u64) {
        self.expected.store(arrivals, SeqCst);
    }

    pub(super) fn set_has_unconfirmed(&self, has_unconfirmed: bool) {
        self.has_unconfirmed.store(has_unconfirmed, SeqCst);
    }

    /// The caller must read `arrived` again afterwards, or it could miss an arrival in between.
    pub(super) fn wake_at_next_arrival(&self) {
        self.is_waiting.store(true, SeqCst);
    }
}

/// Tells a worker which of its sockets may publish again.
pub struct Wakeups {
    event_fd: OwnedFd,
    sockets: Mutex<Vec<usize>>,
}

impl Wakeups {
    /// Becomes readable when another thread has news for the worker.
    pub fn event_fd(&self) -> &OwnedFd {
        &self.event_fd
    }

    pub fn take(&self, into: &mut Vec<usize>) {
        into.append(&mut lock(&self.sockets));
    }

    fn notify(&self) {
        // The write fails only when the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.event_fd, &1u64.to_ne_bytes());
    }
}

pub struct SharedState {
    phase: AtomicU8,
    progress: Vec<PublisherProgress>,
    /// One for each destination, then one for each publisher's replies.
    all_arrivals: Vec<Mutex<Arrivals>>,
    /// The publishers' connection `c` runs on worker `c % workers`.
    wakeups: Vec<Wakeups>,
    publishers_each_connection: usize,
    /// Connections that the broker has blocked.
    blocked: AtomicUsize,
    /// About when a message last moved.
    moved_at: AtomicU64,
}

impl SharedState {
    pub fn new(plan: &RunPlan, workers: usize) -> io::Result<Self> {
        let publishers = plan.workload.producers;
        let wakeups = |_| {
            let event_fd = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
            Ok(Wakeups { event_fd, sockets: Mutex::default() })
        };
        Ok(Self {
            phase: AtomicU8::new(Phase::Running as u8),
            progress: (0..publishers).map(|_| PublisherProgress::default()).collect(),
            all_arrivals: (0..plan.destinations() + publishers).map(|_| Mutex::default()).collect(),
            wakeups: (0..workers).map(wakeups).collect::<io::Result<_>>()?,
            publishers_each_connection: plan.workload.publishers_each().into(),
            blocked: AtomicUsize::new(0),
            moved_at: AtomicU64::new(0),
        })
    }

    pub fn phase(&self) -> Phase {
        use Phase::*;
        [Running, Draining, Closing, Abandoned][usize::from(self.phase.load(SeqCst))]
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, SeqCst);
        self.wakeups.iter().for_each(Wakeups::notify);
    }

    /// One for each publisher.
    pub fn progress(&self) -> &[PublisherProgress] {
        &self.progress
    }

    /// One for each worker.
    pub fn wakeups(&self) -> &[Wakeups] {
        &self.wakeups
    }

    /// Whether the broker is blocking any connection.
    pub fn is_blocked(&self) -> bool {
        self.blocked.load(SeqCst) > 0
    }

    pub(super) fn add_blocked(&self) {
        self.blocked.fetch_add(1, SeqCst);
    }

    pub(super) fn remove_blocked(&self) {
        let before = self.blocked.fetch_sub(1, SeqCst);
        assert!(before > 0, "only a blocked connection is unblocked");
    }

    pub fn moved_at(&self) -> Nanos {
        self.moved_at.load(SeqCst)
    }

    pub fn note_movement(&self, now: Nanos) {
        if now > self.moved_at.load(Relaxed) + MOVED_AT_STEP {
            self.moved_at.store(now, Relaxed);
        }
    }

    pub fn arrivals(&self, index: usize) -> MutexGuard<'_, Arrivals> {
        lock(&self.all_arrivals[index])
    }

    pub fn all_arrivals(&self) -> impl Iterator<Item = MutexGuard<'_, Arrivals>> {
        self.all_arrivals.iter().map(lock)
    }

    /// Notes arrivals of a publisher's messages, seen on `worker`, and wakes a waiting publisher.
    pub fn add_arrivals(&self, publisher: usize, arrivals: u64, worker: usize) {
        let progress = &self.progress[publisher];
        progress.arrived.fetch_add(arrivals, SeqCst);
        if progress.is_waiting.load(SeqCst) && progress.is_waiting.swap(false, SeqCst) {
            let connection = publisher / self.publishers_each_connection;
            let owner = connection % self.wakeups.len();
            lock(&self.wakeups[owner].sockets).push(connection / self.wakeups.len());
            if owner != worker {
                self.wakeups[owner].notify();
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics while it holds a lock")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::workload::plan::Peer;
    use crate::load::workload::settings::Workload;

    #[test]
    fn arrival_wakes_a_waiting_publisher_once_on_its_own_worker() {
        let workload = Workload { producers: 6, channels: 2, ..Workload::default() };
        let shared = SharedState::new(&RunPlan::new(&workload, Peer::Broker).unwrap(), 2).unwrap();
        shared.progress()[5].wake_at_next_arrival();
        [2, 5, 5].into_iter().for_each(|publisher| shared.add_arrivals(publisher, 1, 1));
        let mut woken = [Vec::new(), Vec::new()];
        shared.wakeups().iter().zip(&mut woken).for_each(|(wakeups, into)| wakeups.take(into));
        assert_eq!(woken, [vec![1], vec![]]);
        assert_eq!(shared.progress()[5].arrived(), 2);
    }
}
