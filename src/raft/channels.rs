//! openraft's channels, for one thread. tokio's `watch` wakes in random order, which no simulation
//! could replay, and its `mpsc` doubles the size of a replica.

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};

use openraft::async_runtime::{self as rt, mpsc, watch};
use tokio::sync::oneshot;

/// The tasks that wait on a channel, in the order of their arrival.
#[derive(Default)]
struct Waiters(RefCell<Vec<Waker>>);

impl Waiters {
    fn add<T>(&self, waker: &Waker) -> Poll<T> {
        let mut wakers = self.0.borrow_mut();
        if !wakers.iter().any(|it| it.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        Poll::Pending
    }

    fn wake(&self) {
        self.0.borrow_mut().drain(..).for_each(Waker::wake);
    }
}

/// What a channel's two ends share.
struct Channel<T> {
    contents: RefCell<T>,
    /// How often a watched value has changed.
    version: Cell<u64>,
    waiters: Waiters,
    has_senders: Cell<bool>,
}

/// All the senders of a channel share one, and the channel closes with it.
struct SendingEnd<T>(Rc<Channel<T>>);

impl<T> Drop for SendingEnd<T> {
    fn drop(&mut self) {
        self.0.has_senders.set(false);
        self.0.waiters.wake();
    }
}

pub struct Sender<T>(Rc<SendingEnd<T>>);

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Sender<T> {
    fn new(contents: T) -> Self {
        let (contents, version, waiters) = (contents.into(), 0.into(), Waiters::default());
        Self(
            SendingEnd(Channel { contents, version, waiters, has_senders: true.into() }.into())
                .into(),
        )
    }

    fn channel(&self) -> &Rc<Channel<T>> {
        &self.0.0
    }

    fn has_receivers(&self) -> bool {
        Rc::strong_count(self.channel()) > 1
    }
}

/// It has no bound. Windows of bytes bound what enters Raft.
pub struct Mpsc;

pub struct Receiver<T>(Rc<Channel<VecDeque<T>>>);

pub struct WeakSender<T>(Weak<SendingEnd<VecDeque<T>>>);

impl<T> Clone for WeakSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl rt::Mpsc for Mpsc {
    type Sender<T> = Sender<VecDeque<T>>;
    type Receiver<T> = Receiver<T>;
    type WeakSender<T> = WeakSender<T>;

    fn channel<T>(_bound: usize) -> (Self::Sender<T>, Receiver<T>) {
        let sender = Sender::new(VecDeque::new());
        let receiver = Receiver(sender.channel().clone());
        (sender, receiver)
    }
}

impl<T> rt::MpscSender<Mpsc, T> for Sender<VecDeque<T>> {
    async fn send(&self, item: T) -> Result<(), mpsc::SendError<T>> {
        if !self.has_receivers() {
            return Err(mpsc::SendError(item));
        }
        self.channel().contents.borrow_mut().push_back(item);
        self.channel().waiters.wake();
        Ok(())
    }

    fn downgrade(&self) -> WeakSender<T> {
        WeakSender(Rc::downgrade(&self.0))
    }
}

impl<T> rt::MpscWeakSender<Mpsc, T> for WeakSender<T> {
    fn upgrade(&self) -> Option<Sender<VecDeque<T>>> {
        self.0.upgrade().map(Sender)
    }
}

impl<T> rt::MpscReceiver<T> for Receiver<T> {
    fn recv(&mut self) -> impl Future<Output = Option<T>> {
        poll_fn(|cx| match self.try_recv() {
            Err(mpsc::TryRecvError::Empty) => self.0.waiters.add(cx.waker()),
            received => Poll::Ready(received.ok()),
        })
    }

    fn try_recv(&mut self) -> Result<T, mpsc::TryRecvError> {
        self.0.contents.borrow_mut().pop_front().ok_or(match self.0.has_senders.get() {
            true => mpsc::TryRecvError::Empty,
            false => mpsc::TryRecvError::Disconnected,
        })
    }
}

impl<T> Drop for Receiver<T> {
    /// The items may hold the senders of answers that somebody waits for.
    fn drop(&mut self) {
        drop(self.0.contents.take());
    }
}

pub struct Watch;

pub struct Watcher<T> {
    channel: Rc<Channel<T>>,
    seen_version: u64,
}

impl<T> Clone for Watcher<T> {
    fn clone(&self) -> Self {
        Self { channel: self.channel.clone(), ..*self }
    }
}

impl rt::Watch for Watch {
    type Sender<T> = Sender<T>;
    type Receiver<T> = Watcher<T>;
    type Ref<'a, T: 'a> = Ref<'a, T>;

    fn channel<T>(value: T) -> (Sender<T>, Watcher<T>) {
        let sender = Sender::new(value);
        let watcher = rt::WatchSender::subscribe(&sender);
        (sender, watcher)
    }
}

impl<T> rt::WatchSender<Watch, T> for Sender<T> {
    fn send(&self, value: T) -> Result<(), watch::SendError<T>> {
        if !self.has_receivers() {
            return Err(watch::SendError(value));
        }
        self.send_if_modified(|old| {
            *old = value;
            true
        });
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        let channel = self.channel();
        let is_modified = modify(&mut channel.contents.borrow_mut());
        if is_modified {
            channel.version.set(channel.version.get() + 1);
            channel.waiters.wake();
        }
        is_modified
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.channel().contents.borrow()
    }

    fn subscribe(&self) -> Watcher<T> {
        Watcher { channel: self.channel().clone(), seen_version: self.channel().version.get() }
    }
}

impl<T> rt::WatchReceiver<Watch, T> for Watcher<T> {
    fn changed(&mut self) -> impl Future<Output = Result<(), watch::RecvError>> {
        poll_fn(|cx| {
            let version = self.channel.version.get();
            if std::mem::replace(&mut self.seen_version, version) != version {
                Poll::Ready(Ok(()))
            } else if self.channel.has_senders.get() {
                self.channel.waiters.add(cx.waker())
            } else {
                Poll::Ready(Err(watch::RecvError(())))
            }
        })
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.channel.contents.borrow()
    }

    fn borrow_and_update(&mut self) -> Ref<'_, T> {
        self.seen_version = self.channel.version.get();
        self.channel.contents.borrow()
    }
}

pub struct Oneshot;

pub struct OneshotSender<T>(oneshot::Sender<T>);

impl rt::Oneshot for Oneshot {
    type Sender<T> = OneshotSender<T>;
    type Receiver<T> = oneshot::Receiver<T>;
    type ReceiverError = oneshot::error::RecvError;

    fn channel<T>() -> (OneshotSender<T>, oneshot::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        (OneshotSender(sender), receiver)
    }
}

impl<T> rt::OneshotSender<T> for OneshotSender<T> {
    fn send(self, value: T) -> Result<(), T> {
        self.0.send(value)
    }
}

pub struct Mutex<T>(tokio::sync::Mutex<T>);

impl<T: 'static> rt::Mutex<T> for Mutex<T> {
    type Guard<'a> = tokio::sync::MutexGuard<'a, T>;

    fn new(value: T) -> Self {
        Self(value.into())
    }

    fn lock(&self) -> impl Future<Output = Self::Guard<'_>> {
        self.0.lock()
    }
}
