//! One thread of the generator, which moves the bytes of its connections.
//!
//! A worker uses epoll directly. Whatever the generator spends on waking up is in every latency
//! that it reports, and epoll costs one system call where an io_uring executor's parking costs ten.
//! It also runs where io_uring is forbidden.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::OwnedFd;
use std::thread::Scope;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::Sender;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::redial::{Lost, Redialled, Redialler};
use super::socket::{ClientSocket, Readiness};
use crate::load::clock::{NEVER, Nanos};
use crate::load::measure::measurements::Measurements;
use crate::load::measure::sampling::{Sample, Sampling};
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::consumer::Consumer;
use crate::load::traffic::context::WorkerContext;
use crate::load::traffic::shared::{Phase, SharedState};
use crate::load::workload::plan::RunPlan;
use crate::protocol::amqp091::client::{Address, Transport};

/// The epoll tokens of the eventfd and the timerfd. A socket's token is its index.
const WAKEUP_TOKEN: u64 = u64::MAX;
const TIMER_TOKEN: u64 = u64::MAX - 1;
/// Heartbeats are due every half second at the most.
const KEEP_ALIVE_EVERY: Nanos = 250_000_000;

pub enum WorkerEvent {
    Sample(Box<Sample>),
    /// So many more publishers have reached their count.
    PublishersDone(usize),
    ConsumersDone(usize),
    /// This worker's publishers have sent their last message.
    Stopped,
    Failed(anyhow::Error),
}

/// What a socket is waiting for.
#[derive(Clone)]
struct Registration {
    interest: EventFlags,
    wake_at: Nanos,
    /// How many of its channels have been reported as done.
    done: usize,
}

pub struct Worker<'a> {
    context: WorkerContext<'a>,
    sampling: Sampling,
    reports: Sender<WorkerEvent>,
    /// Publishers come first, so that their connection `c` is at `c / workers`.
    sockets: Vec<ClientSocket>,
    registrations: Vec<Registration>,
    /// Those that are reconnecting count as open.
    open_sockets: usize,
    redialler: Redialler<'a>,
    epoll: OwnedFd,
    timer_fd: OwnedFd,
    timer_at: Nanos,
    timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    /// The read buffer, which all sockets share, so that it stays in the cache.
    buffer: Vec<u8>,
    sample: Sample,
}

impl<'a> Worker<'a> {
    pub fn new(
        nodes: &'a [Address],
        plan: &'a RunPlan,
        shared: &'a SharedState,
        worker: usize,
        sockets: Vec<ClientSocket>,
        sampling: Sampling,
        reports: Sender<WorkerEvent>,
    ) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer_fd = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // Edge-triggered, so that neither has to be read.
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, &timer_fd, EventData::new_u64(TIMER_TOKEN), edge)?;
        epoll::add(
            &epoll,
            shared.wakeups()[worker].event_fd(),
            EventData::new_u64(WAKEUP_TOKEN),
            edge,
        )?;
        let registration = Registration { interest: EventFlags::IN, wake_at: NEVER, done: 0 };
        for (index, transport) in sockets.iter().flat_map(ClientSocket::transport).enumerate() {
            watch(&epoll, transport, index)?;
        }
        let (now, measurements) = (sampling.clock.start, Measurements::default());
        Ok(Self {
            context: WorkerContext {
                plan,
                shared,
                worker,
                now,
                phase: Phase::Running,
                measurements,
            },
            sampling,
            reports,
            open_sockets: sockets.len(),
            redialler: Redialler::new(nodes, plan, shared, worker),
            registrations: vec![registration; sockets.len()],
            sockets,
            epoll,
            timer_fd,
            timer_at: 0,
            timers: BinaryHeap::new(),
            buffer: Vec::new(),
            sample: sampling.sample_from(now),
        })
    }

    /// Runs until every connection has closed, and returns them.
    pub fn run(mut self) -> Vec<LoadConnection> {
        std::thread::scope(|scope| {
            if let Err(error) = self.serve_until_closed(scope) {
                self.report(WorkerEvent::Failed(error));
            }
        });
        self.sample.end = self.context.now;
        self.end_sample();
        self.sockets.into_iter().map(ClientSocket::into_connection).collect()
    }

    fn serve_until_closed<'scope>(&mut self, scope: &'scope Scope<'scope, '_>) -> Result<()>
    where
        'a: 'scope,
    {
        let (shared, clock) = (self.context.shared, self.sampling.clock);
        let (mut events, mut woken) = (Vec::<Event>::with_capacity(1024), Vec::new());
        let mut keep_alive_at = clock.start + KEEP_ALIVE_EVERY;
        self.context.now = clock.now();
        for index in 0..self.sockets.len() {
            self.sockets[index].connection_mut().start(self.context.plan, self.context.now);
            self.serve(index, Readiness::Unknown);
        }
        self.record_work(clock.start, 0);
        while self.open_sockets > 0 && self.context.phase != Phase::Abandoned {
            self.redialler.start(scope)?;
            shared.wakeups()[self.context.worker].take(&mut woken);
            let timer = self.timers.peek().map_or(NEVER, |Reverse((time, _))| *time);
            let deadline = timer.min(self.sample.end).min(keep_alive_at);
            self.wait(&mut events, if woken.is_empty() { deadline } else { 0 })?;

            let now = clock.now();
            self.context.now = now;
            while now >= self.sample.end {
                self.end_sample();
            }
            let movements = self.context.measurements.movements();
            let mut is_busy = !events.is_empty() || !woken.is_empty() || timer <= now;
            self.follow_phase();
            // The channels of a connection are woken one by one, and served together.
            woken.sort_unstable();
            woken.dedup();
            for index in woken.drain(..) {
                self.serve(index, Readiness::Unknown);
            }
            for event in events.drain(..).filter(|event| event.data.u64() < TIMER_TOKEN) {
                let is_only_writable = { event.flags } == EventFlags::OUT;
                let readiness =
                    if is_only_writable { Readiness::Unknown } else { Readiness::Readable };
                self.serve(event.data.u64() as usize, readiness);
            }
            while let Some((index, found)) = self.redialler.take_found() {
                self.end_search(index, found);
                is_busy = true;
            }
            self.fire_timers(now);
            if now >= keep_alive_at {
                keep_alive_at = now + KEEP_ALIVE_EVERY;
                self.keep_alive();
            }
            if is_busy {
                self.record_work(now, movements);
            }
        }
        Ok(())
    }

    /// Records work that began at `since`, when so many `movements` had been counted.
    fn record_work(&mut self, since: Nanos, movements: u64) {
        let (now, shared) = (self.sampling.clock.now(), self.context.shared);
        self.context.now = now;
        self.sample.busy += now - since;
        if self.context.measurements.movements() != movements {
            self.context.measurements.last_activity = now;
            shared.note_movement(now);
        }
    }

    fn wait(&mut self, events: &mut Vec<Event>, deadline: Nanos) -> Result<()> {
        let may_sleep = !self.context.plan.workload.spin && deadline > self.context.now;
        // epoll's own timeout counts whole milliseconds, which is too coarse for a schedule.
        if may_sleep && (deadline < self.timer_at || self.timer_at <= self.context.now) {
            let it_value = Duration::from_nanos(deadline - self.context.now).try_into()?;
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.timer_fd, TimerfdTimerFlags::empty(), &once)?;
            self.timer_at = deadline;
        }
        let timeout = (!may_sleep).then(Timespec::default);
        rustix::io::retry_on_intr(|| {
            epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref())
        })?;
        Ok(())
    }

    fn follow_phase(&mut self) {
        let is_time_up = self.context.now >= self.sampling.measure_until;
        let least = if is_time_up { Phase::Draining } else { Phase::Running };
        let phase = self.context.shared.phase().max(least);
        let before = std::mem::replace(&mut self.context.phase, phase);
        if phase != before {
            if before == Phase::Running {
                self.report(WorkerEvent::Stopped);
            }
            (0..self.sockets.len()).for_each(|index| self.serve(index, Readiness::Unknown));
        }
    }

    fn fire_timers(&mut self, now: Nanos) {
        // Timers that are set meanwhile are later than `now`, so reading is never starved.
        while let Some(&Reverse((time, index))) = self.timers.peek().filter(|t| t.0.0 <= now) {
            self.timers.pop();
            if self.registrations[index].wake_at == time {
                self.registrations[index].wake_at = NEVER;
                self.serve(index, Readiness::Unknown);
            }
        }
    }

    fn keep_alive(&mut self) {
        for index in 0..self.sockets.len() {
            let socket = &mut self.sockets[index];
            match socket.connection_mut().keep_alive(self.context.now) {
                Err(error) => self.close_socket(index, Some(Lost::wrap(error))),
                Ok(()) if !socket.connection().output().is_empty() => {
                    self.serve(index, Readiness::Unknown)
                }
                Ok(()) => {}
            }
        }
    }

    fn serve(&mut self, index: usize, readiness: Readiness) {
        match self.read_and_write(index, readiness) {
            Err(error) => self.close_socket(index, Some(error)),
            Ok(()) if self.sockets[index].connection().is_closed() => {
                self.close_socket(index, None)
            }
            Ok(()) => {}
        }
        // Closing stops every consumer, which says nothing of its count.
        if self.context.plan.workload.is_counted() && self.context.phase < Phase::Closing {
            let (connection, registration) =
                (self.sockets[index].connection(), &mut self.registrations[index]);
            // A publisher that sends messages again has reached its count all the same.
            let done = connection.done().max(registration.done);
            match done - std::mem::replace(&mut registration.done, done) {
                0 => {}
                more if connection.is_publishing() => {
                    self.report(WorkerEvent::PublishersDone(more))
                }
                more => self.report(WorkerEvent::ConsumersDone(more)),
            }
        }
    }

    fn read_and_write(&mut self, index: usize, readiness: Readiness) -> Result<()> {
        let (socket, registration) = (&mut self.sockets[index], &mut self.registrations[index]);
        let (clock, context) = (self.sampling.clock, &mut self.context);
        let wake_at = socket.read_and_write(readiness, &mut self.buffer, clock, context)?;
        let Some(transport) = socket.transport() else { return Ok(()) };

        // While the socket is full, epoll wakes us when it drains, so no timer is needed.
        let is_stuck = !socket.connection().output().is_empty();
        if wake_at < registration.wake_at && !(is_stuck && wake_at <= context.now) {
            registration.wake_at = wake_at.max(context.now + 1);
            self.timers.push(Reverse((registration.wake_at, index)));
        }
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, !socket.connection().is_behind());
        interest.set(EventFlags::OUT, is_stuck);
        if std::mem::replace(&mut registration.interest, interest) != interest {
            epoll::modify(&self.epoll, transport, EventData::new_u64(index as u64), interest)?;
        }
        Ok(())
    }

    fn close_socket(&mut self, index: usize, error: Option<anyhow::Error>) {
        let socket = &mut self.sockets[index];
        if !socket.close() {
            return;
        }
        match (error, socket.dial()) {
            (Some(error), Some(dial)) if Lost::is_cause_of(&error) => {
                let connection = socket.connection_mut();
                let offsets = connection.consumers().map(Consumer::next_stream_offset).collect();
                let cause = format!("{}: {error:#}", connection.name());
                connection.disconnect(cause, &mut self.context);
                match self.context.phase < Phase::Closing {
                    true => self.redialler.add(index, dial, offsets),
                    false => self.retire(index, None),
                }
            }
            (error, _) => self.retire(index, error),
        }
    }

    fn end_search(&mut self, index: usize, found: Result<Redialled>) {
        let reconnected = found.and_then(|found| {
            watch(&self.epoll, &found.transport, index)?;
            self.sockets[index].reconnect(found, &self.context)
        });
        match reconnected {
            Ok(()) => {
                self.context.shared.remove_reconnecting();
                self.registrations[index].interest = EventFlags::IN;
                self.serve(index, Readiness::Unknown);
            }
            // It still counts as reconnecting, so that the run ends by this error and no other way.
            Err(error) => {
                let is_needed = self.context.shared.phase() < Phase::Closing;
                self.retire(index, is_needed.then_some(error));
            }
        }
    }

    /// Notes that a socket is closed for good.
    fn retire(&mut self, index: usize, error: Option<anyhow::Error>) {
        self.open_sockets -= 1;
        if let Some(error) = error {
            let name = self.sockets[index].connection().name().to_owned();
            self.report(WorkerEvent::Failed(error.context(name)));
        }
    }

    fn end_sample(&mut self) {
        let next = self.sampling.sample_from(self.sample.end);
        let mut sample = std::mem::replace(&mut self.sample, next);
        std::mem::swap(&mut sample.measurements, &mut self.context.measurements);
        self.report(WorkerEvent::Sample(Box::new(sample)));
    }

    fn report(&self, report: WorkerEvent) {
        self.reports.send(report).expect("the run outlives its workers");
    }
}

/// Lets epoll report when the socket with this index can be read.
fn watch(epoll: &OwnedFd, transport: &Transport, index: usize) -> Result<()> {
    transport.set_nonblocking()?;
    Ok(epoll::add(epoll, transport, EventData::new_u64(index as u64), EventFlags::IN)?)
}
