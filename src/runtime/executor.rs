//! Making a glommio executor, and giving way to its reactor.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use glommio::timer::Timer;
use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement, ReactorErrorKind};

/// An executor for this thread, which is pinned to `cpu`.
pub(super) fn pinned(cpu: usize) -> Result<LocalExecutor> {
    ensure!(
        core_affinity::set_for_current(core_affinity::CoreId { id: cpu }),
        "cannot run on CPU {cpu}"
    );
    LocalExecutorBuilder::new(Placement::Unbound)
        // It can park with runnable tasks if this timer expires just after being armed. The shard
        // shares the core by budgets of its own, so the timer is set out of reach.
        .preempt_timer(Duration::from_secs(3600))
        // That memory is for direct I/O, which is not used.
        .io_memory(0)
        .make()
        .map_err(|error| match error {
            GlommioError::ReactorError(ReactorErrorKind::MemLockLimit(limit, needed)) => anyhow!(
                "the limit on locked memory is {limit} bytes, and io_uring needs {needed}: raise it \
                 with `ulimit -l 8192`, systemd's LimitMEMLOCK=8M or Docker's --ulimit memlock=8388608"
            ),
            error => anyhow!(
                "cannot set up io_uring ({error}): it needs Linux 5.8 or later, the sysctl \
                 kernel.io_uring_disabled=0, enough locked memory (`ulimit -l`), and in a container \
                 a seccomp profile that allows it, which Docker's default does not"
            ),
        })
}

/// Lets the reactor submit and reap I/O. glommio's own yields do not, so a busy task would starve
/// every socket and timer. A timer that is about to be due does, without the executor parking.
pub(super) async fn poll_reactor() {
    let mut nanos = 64;
    loop {
        let (mut timer, mut polls) = (pin!(Timer::new(Duration::from_nanos(nanos))), 0);
        poll_fn(|cx| {
            polls += 1;
            if polls > 1 { Poll::Ready(()) } else { timer.as_mut().poll(cx).map(drop) }
        })
        .await;
        // One that was due at its first poll has not been through the reactor.
        if polls > 1 {
            return;
        }
        nanos *= 2;
    }
}
