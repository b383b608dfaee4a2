//! Runs openraft's tasks inside a turn, on the owner's clock and with a seeded generator. So Raft
//! does no I/O either, and a simulation replays it exactly.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_executor::{LocalExecutor, Task};
use futures_lite::FutureExt;
use openraft::async_runtime::AsyncRuntime;

use super::channels;

/// How many polls of tasks one run may make.
const RUN_POLLS: usize = 1024;
/// openraft sleeps this long between completed syncs, which must not take a whole millisecond.
const INSTANT_SLEEP: Duration = Duration::from_micros(1);

thread_local! {
    /// openraft reaches its runtime through functions without a receiver.
    static CURRENT: RefCell<Weak<State>> = const { RefCell::new(Weak::new()) };
}

struct State {
    tasks: LocalExecutor<'static>,
    now: Cell<Instant>,
    /// By their time, and then by the order in which they were made.
    timers: RefCell<BTreeMap<(Instant, u64), Waker>>,
    timer_count: Cell<u64>,
    random: RefCell<fastrand::Rng>,
    has_work: Cell<bool>,
}

fn current() -> Rc<State> {
    CURRENT.with_borrow(Weak::upgrade).expect("openraft is called only from a task")
}

/// All the Raft groups of one thread share one.
#[derive(Clone)]
pub struct Executor(Rc<State>);

impl Executor {
    pub fn new(seed: u64, now_ms: u64) -> Self {
        Self(Rc::new(State {
            tasks: LocalExecutor::new(),
            now: Cell::new(Instant(Duration::from_millis(now_ms))),
            timers: RefCell::default(),
            timer_count: Cell::new(0),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            has_work: Cell::new(false),
        }))
    }

    pub fn now_ms(&self) -> u64 {
        self.0.now.get().ms()
    }

    pub fn random(&self) -> u64 {
        self.0.random.borrow_mut().u64(..)
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.0.tasks.spawn(task).detach();
        self.note_work();
    }

    /// A task has been woken from outside.
    pub(super) fn note_work(&self) {
        self.0.has_work.set(true);
    }

    /// Runs the tasks until all wait, or for as long as a turn allows.
    pub fn run(&self, now_ms: u64) {
        if self.deadline_ms().is_none_or(|at_ms| at_ms > now_ms) {
            return self.advance_to(now_ms);
        }
        self.advance_to(now_ms);
        CURRENT.set(Rc::downgrade(&self.0));
        while self.wake_timer() {}
        let is_done = (0..RUN_POLLS).any(|_| !self.0.tasks.try_tick() && !self.wake_timer());
        self.0.has_work.set(!is_done);
    }

    pub fn advance_to(&self, now_ms: u64) {
        self.0.now.set(self.0.now.get().max(Instant(Duration::from_millis(now_ms))));
    }

    fn wake_timer(&self) -> bool {
        let (now, mut timers) = (self.0.now.get(), self.0.timers.borrow_mut());
        let Some(first) = timers.first_entry().filter(|it| it.key().0 <= now + INSTANT_SLEEP)
        else {
            return false;
        };
        self.0.now.set(now.max(first.key().0));
        first.remove().wake();
        true
    }

    /// When [`Executor::run`] next has something to do.
    pub fn deadline_ms(&self) -> Option<u64> {
        let timer_ms = || {
            let (at, _) = *self.0.timers.borrow().first_key_value()?.0;
            Some(at.0.as_nanos().div_ceil(1_000_000) as u64)
        };
        if self.0.has_work.get() { Some(0) } else { timer_ms() }
    }
}

/// The time since the beginning of the broker's timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    pub(super) fn ms(self) -> u64 {
        self.0.as_millis() as u64
    }
}

impl openraft::Instant for Instant {
    fn now() -> Self {
        current().now.get()
    }

    fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration).map(Self)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Self)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration))
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, duration: Duration) {
        *self = *self - duration;
    }
}

pub struct Sleep {
    state: Weak<State>,
    key: (Instant, u64),
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context) -> Poll<()> {
        let state = current();
        if state.now.get() >= self.key.0 {
            return Poll::Ready(());
        }
        state.timers.borrow_mut().insert(self.key, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(state) = self.state.upgrade() {
            state.timers.borrow_mut().remove(&self.key);
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it took too long")]
pub struct TimedOut;

pub struct Timeout<F> {
    future: Pin<Box<F>>,
    sleep: Sleep,
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, TimedOut>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        match self.future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => self.sleep.poll(cx).map(|()| Err(TimedOut)),
        }
    }
}

/// The task goes on if this is dropped.
pub struct JoinHandle<T>(Option<Task<T>>);

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        self.0.as_mut().expect("only a drop takes it").poll(cx).map(Ok)
    }
}

impl<T> Drop for JoinHandle<T> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Task::detach);
    }
}

pub struct Random;

impl rand::TryRng for Random {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(current().random.borrow_mut().u32(..))
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(current().random.borrow_mut().u64(..))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        current().random.borrow_mut().fill(bytes);
        Ok(())
    }
}

#[derive(Debug)]
pub struct Runtime;

impl AsyncRuntime for Runtime {
    type JoinError = Infallible;
    type JoinHandle<T: 'static> = JoinHandle<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = TimedOut;
    type Timeout<R, F: Future<Output = R>> = Timeout<F>;
    type ThreadLocalRng = Random;
    type Mpsc = channels::Mpsc;
    type Watch = channels::Watch;
    type Oneshot = channels::Oneshot;
    type Mutex<T: 'static> = channels::Mutex<T>;

    fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
        JoinHandle(Some(current().tasks.spawn(future)))
    }

    fn sleep(duration: Duration) -> Sleep {
        Self::sleep_until(current().now.get() + duration)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        let state = current();
        let number = state.timer_count.replace(state.timer_count.get() + 1);
        Sleep { state: Rc::downgrade(&state), key: (deadline, number) }
    }

    fn timeout<R, F: Future<Output = R>>(duration: Duration, future: F) -> Timeout<F> {
        Timeout { future: Box::pin(future), sleep: Self::sleep(duration) }
    }

    fn timeout_at<R, F: Future<Output = R>>(deadline: Instant, future: F) -> Timeout<F> {
        Timeout { future: Box::pin(future), sleep: Self::sleep_until(deadline) }
    }

    fn is_panic(never: &Infallible) -> bool {
        match *never {}
    }

    fn thread_rng() -> Random {
        Random
    }

    fn new(_threads: usize) -> Self {
        Self
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, _: F) -> T {
        unreachable!("only openraft's own tests block")
    }
}
