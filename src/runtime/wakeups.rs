//! What has woken a shard's task.
//!
//! One task serves a shard's epoll set, its timer and the tracks of its disk. Each of those has a
//! waker of its own, which queues its [`WakeSource`], so that the task need not poll them all.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use crate::store::Track;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WakeSource {
    /// Some socket has input or room, or the doorbell has rung.
    Poller,
    Timer,
    /// The track has a first job, or an operation of its job has ended.
    Disk(Track),
}

#[derive(Default)]
struct Wakeups {
    sources: VecDeque<WakeSource>,
    task: Option<Waker>,
}

thread_local! {
    // Every source is woken on its shard's thread. A file thread sends the waker there.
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

    fn wake(self) {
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
    poll_fn(|cx| {
        WAKEUPS.with_borrow_mut(|wakeups| {
            if wakeups.sources.is_empty() {
                wakeups.task = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(())
        })
    })
    .await;
}

/// Runs the futures side by side, all with the caller's waker.
pub(super) async fn join_all(futures: impl Iterator<Item = impl Future<Output = ()>>) {
    let mut futures: Vec<_> = futures.map(Box::pin).collect();
    poll_fn(|cx| {
        futures.retain_mut(|it| it.as_mut().poll(cx).is_pending());
        if futures.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
