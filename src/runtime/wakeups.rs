//! What has woken a shard's task.
//!
//! One task serves all of a shard's sockets, its timer and its disk. Each of those has a waker of
//! its own, which queues its [`WakeSource`], so that the task need not poll them all.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WakeSource {
    /// Some socket has input, or the doorbell has rung.
    Poller,
    /// The socket in this connection slot has room to write.
    Writable(u32),
    Timer,
    Disk,
}

#[derive(Default)]
struct Wakeups {
    sources: VecDeque<WakeSource>,
    task: Option<Waker>,
}

thread_local! {
    // Every source is woken by the reactor of the thread that polled it.
    static WAKEUPS: RefCell<Wakeups> = RefCell::default();
}

struct SourceWaker(WakeSource);

impl Wake for SourceWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

impl WakeSource {
    pub(super) fn waker(self) -> Waker {
        Arc::new(SourceWaker(self)).into()
    }

    pub(super) fn wake(self) {
        let task = WAKEUPS.with_borrow_mut(|wakeups| {
            wakeups.sources.push_back(self);
            wakeups.task.take()
        });
        task.into_iter().for_each(Waker::wake);
    }
}

pub(super) fn next() -> Option<WakeSource> {
    WAKEUPS.with_borrow_mut(|wakeups| wakeups.sources.pop_front())
}

/// Waits until some source is ready.
pub(super) async fn any() {
    std::future::poll_fn(|cx| {
        WAKEUPS.with_borrow_mut(|wakeups| {
            if wakeups.sources.is_empty() {
                wakeups.task = Some(cx.waker().clone());
                return std::task::Poll::Pending;
            }
            std::task::Poll::Ready(())
        })
    })
    .await;
}
