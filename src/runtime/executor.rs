//! Making a glommio executor, and giving way to its reactor.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use glommio::timer::Timer;
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::process::{Resource, getrlimit};

use crate::cpus;

/// glommio refuses to start below this, with an error that cannot be told from others.
const MEMLOCK_MIN_BYTES: u64 = 512 << 10;

/// Makes an executor for this thread, which is pinned to `cpu` if there is one.
pub(super) fn new(cpu: Option<usize>) -> Result<LocalExecutor> {
    if let Some(id) = cpu {
        cpus::pin(id)?;
    }
    let memlock_bytes = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    ensure!(
        memlock_bytes >= MEMLOCK_MIN_BYTES,
        "the limit on locked memory (`ulimit -l`) is {} KiB, and at least {} are needed: raise it \
         to 8 MiB in /etc/security/limits.conf, with systemd's LimitMEMLOCK=8M or with Docker's \
         --ulimit memlock=8388608",
        memlock_bytes >> 10,
        MEMLOCK_MIN_BYTES >> 10
    );
    LocalExecutorBuilder::new(Placement::Unbound)
        // glommio can park with runnable tasks if this timer expires just after being armed. The
        // shard shares the core by budgets of its own, so the timer is set out of reach.
        .preempt_timer(Duration::from_secs(3600))
        // That memory is locked, and is for direct I/O. A journal's writes go from the heap instead.
        .io_memory(0)
        .make()
        .map_err(|error| {
            anyhow!(
                "cannot set up io_uring ({error}): it needs Linux 5.8 or later, the sysctl \
                 kernel.io_uring_disabled=0, enough locked memory (`ulimit -l`), and in a container \
                 a seccomp profile that allows it, which Docker's default does not"
            )
        })
}

/// Lets the reactor submit and reap I/O. glommio's own yields do not, so a busy task would starve
/// every socket and timer. Awaiting a timer of a few nanoseconds runs the reactor without parking.
pub(super) async fn poll_reactor() {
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
