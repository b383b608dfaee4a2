//! What runs a shard's task: glommio where io_uring can be had, and otherwise the bare thread.

use std::future::poll_fn;
use std::os::fd::RawFd;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use glommio::io::{PollState, PollableFd};
use glommio::timer::Timer;
use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::clock::Clock;
use super::wakeups::{self, WakeSource};
use super::yields::YieldPolicy;

/// glommio refuses to start below this, with an error that cannot be told from others.
const MEMLOCK_MIN_BYTES: u64 = 512 << 10;

/// How a shard reaches its files, and what it parks on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum IoDriver {
    IoUring,
    /// With [`super::file_threads`].
    Epoll,
}

pub(super) enum Executor {
    Ring(LocalExecutor),
    Bare { why_no_ring: String },
}

impl Executor {
    /// For this thread. Each tries for itself, as locked memory can run out after any ring.
    pub(super) fn new() -> Self {
        glommio_executor()
            .map_or_else(|error| Self::Bare { why_no_ring: error.to_string() }, Self::Ring)
    }

    pub(super) fn driver(&self) -> IoDriver {
        match self {
            Self::Ring(_) => IoDriver::IoUring,
            Self::Bare { .. } => IoDriver::Epoll,
        }
    }

    pub(super) fn why_no_ring(&self) -> Option<String> {
        match self {
            Self::Ring(_) => None,
            Self::Bare { why_no_ring } => Some(why_no_ring.clone()),
        }
    }

    pub(super) fn run<T>(&self, task: impl Future<Output = T>) -> T {
        match self {
            Self::Ring(executor) => executor.run(task),
            Self::Bare { .. } => futures_lite::future::block_on(task),
        }
    }
}

fn glommio_executor() -> Result<LocalExecutor> {
    let memlock_bytes = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    let memlock =
        format!("the limit on locked memory (`ulimit -l`) is {} KiB", memlock_bytes >> 10);
    ensure!(
        memlock_bytes >= MEMLOCK_MIN_BYTES,
        "{memlock}, and a ring needs {}",
        MEMLOCK_MIN_BYTES >> 10
    );
    LocalExecutorBuilder::new(Placement::Unbound)
        // glommio can park with runnable tasks if this timer expires just after being armed. The
        // shard shares the core by budgets of its own, so the timer is set out of reach.
        .preempt_timer(Duration::from_secs(3600))
        // That memory is locked, and is for direct I/O. A journal's writes go from the heap instead.
        .io_memory(0)
        .make()
        .map_err(|error| match os_error(error) {
            error if error.kind() == std::io::ErrorKind::OutOfMemory => {
                anyhow!("no memory for another ring; {memlock}")
            }
            error => error.into(),
        })
}

/// The system's error without glommio's context. Whoever logs it names the file.
pub(super) fn os_error(error: GlommioError<()>) -> std::io::Error {
    match error {
        GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

/// A timer that wakes [`WakeSource::Timer`] unless it is dropped first.
struct Alarm {
    due_ms: u64,
    _timer: Pin<Box<Timer>>,
}

/// Parks glommio's executor.
pub(super) struct Parker {
    epoll: PollableFd<RawFd>,
    in_ring: PollState,
    /// The shard has one timer only, as glommio scans all pending timers in every turn.
    alarm: Option<Alarm>,
}

impl Parker {
    /// Must be called inside the executor. `epoll` is the shard's epoll set, which outlives this.
    pub(super) fn new(epoll: RawFd) -> std::io::Result<Self> {
        Ok(Self { epoll: PollableFd::new(epoll)?, in_ring: PollState::default(), alarm: None })
    }

    /// Waits until the deadline, or until the ring reports a file or the epoll set.
    pub(super) async fn park(&mut self, clock: Clock, deadline_ms: u64) {
        if self.alarm.as_ref().is_none_or(|alarm| deadline_ms < alarm.due_ms) {
            let mut timer = Box::pin(Timer::new(clock.until(deadline_ms)));
            if timer.as_mut().poll(&mut Context::from_waker(&WakeSource::Timer.waker())).is_ready()
            {
                return;
            }
            self.alarm = Some(Alarm { due_ms: deadline_ms, _timer: timer });
        }
        let waker = WakeSource::Poller.waker();
        while let Poll::Ready(outcome) =
            self.epoll.poll_readable(&mut Context::from_waker(&waker), &mut self.in_ring)
        {
            outcome.expect("the ring can poll an epoll instance");
        }
        wakeups::any().await;
    }
}

/// How a shard waits for its files.
pub(super) enum Waiter {
    Ring(Parker),
    /// A file thread wakes the shard through its mailbox.
    Threads(YieldPolicy),
}

impl Waiter {
    /// Lets file operations begin and end, without waiting for them.
    pub(super) async fn give_way(&mut self) {
        match self {
            Self::Ring(_) => poll_reactor().await,
            Self::Threads(policy) => policy.yield_unless_paused(),
        }
    }

    /// To be called on [`WakeSource::Timer`].
    pub(super) fn note_alarm(&mut self) {
        if let Self::Ring(parker) = self {
            parker.alarm = None;
        }
    }
}

/// Lets the reactor submit and reap I/O. glommio's own yields do not, so a busy task would starve
/// every file and timer. Awaiting a timer of a few nanoseconds runs the reactor without parking.
async fn poll_reactor() {
    let mut nanos = 64;
    loop {
        let (mut timer, mut polls) = (pin!(Timer::new(Duration::from_nanos(nanos))), 0);
        poll_fn(|cx| {
            polls += 1;
            if polls > 1 { Poll::Ready(()) } else { timer.as_mut().poll(cx).map(drop) }
        })
        .await;
        // A timer that was due at its first poll has not been through the reactor.
        if polls > 1 {
            // The timer is woken ahead of the tasks whose I/O has ended.
            return futures_lite::future::yield_now().await;
        }
        nanos *= 2;
    }
}
