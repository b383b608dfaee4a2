//! Threads that make the blocking calls on files for a shard that has no ring.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
// Not crossbeam's: its receivers yield before they sleep, which is slow on a shared core.
use std::sync::mpsc::{self, Sender};
use std::task::{Poll, Waker};
use std::thread;

use crate::store::Track;

/// A track has one call under way at a time, except when it syncs many segments together.
const IDLE_THREADS_MAX: usize = Track::Reads as usize + 1;

/// Takes the calls for one thread, which ends when the last of these is dropped.
type FileThread = Sender<Box<dyn FnOnce() + Send>>;

/// Each call has a thread to itself, so a slow sync of segments holds up no commit and no read.
pub(super) struct FileThreads {
    idle: RefCell<Vec<FileThread>>,
    /// Calls share this one if the process may start no more threads.
    first: FileThread,
    wake: Arc<dyn Fn(Waker) + Send + Sync>,
}

fn spawn() -> io::Result<FileThread> {
    let (thread, calls): (FileThread, _) = mpsc::channel();
    let serve = move || calls.into_iter().for_each(|call| call());
    thread::Builder::new().name("files".into()).spawn(serve)?;
    Ok(thread)
}

impl FileThreads {
    /// The threads run on this thread's CPUs, and end with `self`. They give `wake` the waker of
    /// each call that has ended.
    pub(super) fn start(wake: impl Fn(Waker) + Send + Sync + 'static) -> io::Result<Self> {
        let first = spawn()?;
        Ok(Self { idle: vec![first.clone()].into(), first, wake: Arc::new(wake) })
    }

    /// Must always be polled with the same waker.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let ((sender, outcome), wake) = (mpsc::sync_channel(1), self.wake.clone());
        let call = move || {
            // A shard that has stopped takes no outcome.
            _ = sender.send(work());
            wake(waker);
        };
        let own = self.idle.borrow_mut().pop().or_else(|| spawn().ok());
        own.as_ref().unwrap_or(&self.first).send(Box::new(call)).expect("a panic aborts");
        let outcome = poll_fn(|_| outcome.try_recv().map_or(Poll::Pending, Poll::Ready)).await;
        let mut idle = self.idle.borrow_mut();
        if idle.len() < IDLE_THREADS_MAX {
            idle.extend(own);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::Barrier;

    use super::*;
    use crate::runtime::wakeups::join_all;

    #[test]
    fn many_calls_all_run_at_once_and_leave_few_threads() {
        const CALLS: usize = 24;
        let threads = FileThreads::start(Waker::wake).unwrap();
        let (barrier, leaders) = (Arc::new(Barrier::new(CALLS)), Cell::new(0));
        let meet = async |_| {
            let barrier = barrier.clone();
            let is_leader = threads.call(move || barrier.wait().is_leader()).await;
            leaders.update(|it| it + usize::from(is_leader));
        };
        futures_lite::future::block_on(join_all((0..CALLS).map(meet)));
        assert_eq!((leaders.get(), threads.idle.borrow().len()), (1, IDLE_THREADS_MAX));
    }
}
