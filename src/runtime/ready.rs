//! Which of a shard's many sources have woken its one task.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// Some socket has input, or the doorbell has rung.
    Inputs,
    Writable(u32),
    Timer,
    Disk,
}

#[derive(Default)]
struct Ready {
    sources: VecDeque<Source>,
    task: Option<Waker>,
}

thread_local! {
    // Every source is woken by the reactor of the thread that polled it.
    static READY: RefCell<Ready> = RefCell::default();
}

struct SourceWaker(Source);

impl Wake for SourceWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

impl Source {
    pub(super) fn waker(self) -> Waker {
        Arc::new(SourceWaker(self)).into()
    }

    pub(super) fn wake(self) {
        let task = READY.with_borrow_mut(|ready| {
            ready.sources.push_back(self);
            ready.task.take()
        });
        task.into_iter().for_each(Waker::wake);
    }
}

pub(super) fn next() -> Option<Source> {
    READY.with_borrow_mut(|ready| ready.sources.pop_front())
}

/// Waits until some source is ready.
pub(super) async fn any() {
    std::future::poll_fn(|cx| {
        READY.with_borrow_mut(|ready| {
            if ready.sources.is_empty() {
                ready.task = Some(cx.waker().clone());
                return std::task::Poll::Pending;
            }
            std::task::Poll::Ready(())
        })
    })
    .await;
}
