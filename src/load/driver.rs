//! Moves the bytes of one core's clients.
//!
//! It uses epoll directly. Whatever the generator spends on waking up is in every latency that it
//! reports, and this costs one system call where an io_uring executor's parking costs ten. It also
//! runs where io_uring is forbidden.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::Sender;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::board::{Board, Phase};
use super::client::{Client, Context};
use super::clock::{NEVER, Nanos};
use super::link::Link;
use super::plan::Plan;
use super::tally::Tally;
use super::timeline::{Sample, Timeline};

const BELL: u64 = u64::MAX;
const ALARM: u64 = u64::MAX - 1;
/// Heartbeats are due every half second at the most.
const KEEP_ALIVE_EVERY: Nanos = 250_000_000;

pub enum Report {
    Sample(Box<Sample>),
    /// So many more have reached their count.
    PublishersDone(usize),
    ConsumersDone(usize),
    /// This driver's publishers have sent their last message.
    Stopped,
    Failed(anyhow::Error),
}

/// What a link is waiting for.
#[derive(Clone)]
struct Watch {
    interest: EventFlags,
    wake_at: Nanos,
    /// How many of its channels have been reported as done.
    done: usize,
}

pub struct Driver<'a> {
    context: Context<'a>,
    timeline: Timeline,
    reports: Sender<Report>,
    /// Publishers come first, so that their connection `c` is at `c / drivers`.
    links: Vec<Link>,
    watches: Vec<Watch>,
    open_links: usize,
    poller: OwnedFd,
    alarm: OwnedFd,
    alarm_at: Nanos,
    timers: BinaryHeap<Reverse<(Nanos, usize)>>,
    /// Shared by all links, so that it stays in the cache.
    buffer: Vec<u8>,
    sample: Sample,
}

impl<'a> Driver<'a> {
    pub fn new(
        plan: &'a Plan,
        board: &'a Board,
        driver: usize,
        links: Vec<Link>,
        timeline: Timeline,
        reports: Sender<Report>,
    ) -> Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let alarm = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // Edge-triggered, so that neither has to be read.
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&poller, &alarm, EventData::new_u64(ALARM), edge)?;
        epoll::add(&poller, &board.inboxes[driver].bell, EventData::new_u64(BELL), edge)?;
        let watch = Watch { interest: EventFlags::IN, wake_at: NEVER, done: 0 };
        for (index, stream) in links.iter().flat_map(|link| &link.stream).enumerate() {
            stream.set_nonblocking()?;
            epoll::add(&poller, stream, EventData::new_u64(index as u64), watch.interest)?;
        }
        let (now, tally) = (timeline.clock.start, Tally::default());
        Ok(Self {
            context: Context { plan, board, driver, now, phase: Phase::Running, tally },
            timeline,
            reports,
            open_links: links.len(),
            watches: vec![watch; links.len()],
            links,
            poller,
            alarm,
            alarm_at: 0,
            timers: BinaryHeap::new(),
            buffer: Vec::new(),
            sample: timeline.sample_from(now),
        })
    }

    /// Runs until every connection has closed, and gives the clients back.
    pub fn run(mut self) -> Vec<Client> {
        if let Err(error) = self.turn_until_closed() {
            self.report(Report::Failed(error));
        }
        self.sample.end = self.context.now;
        self.cut();
        self.links.into_iter().map(|link| link.client).collect()
    }

    fn turn_until_closed(&mut self) -> Result<()> {
        let (board, clock) = (self.context.board, self.timeline.clock);
        let (mut events, mut woken) = (Vec::<Event>::with_capacity(1024), Vec::new());
        let mut keep_alive_at = clock.start + KEEP_ALIVE_EVERY;
        self.context.now = clock.now();
        for index in 0..self.links.len() {
            self.links[index].client.start(self.context.plan, self.context.now);
            self.serve(index, false);
        }
        self.account(clock.start, 0);
        while self.open_links > 0 && self.context.phase != Phase::Over {
            board.inboxes[self.context.driver].take(&mut woken);
            let timer = self.timers.peek().map_or(NEVER, |Reverse((time, _))| *time);
            let deadline = timer.min(self.sample.end).min(keep_alive_at);
            self.wait(&mut events, if woken.is_empty() { deadline } else { 0 })?;

            let now = clock.now();
            self.context.now = now;
            while now >= self.sample.end {
                self.cut();
            }
            let movements = self.context.tally.movements();
            let is_busy = !events.is_empty() || !woken.is_empty() || timer <= now;
            self.follow_phase();
            // The channels of a connection are woken one by one, and served together.
            woken.sort_unstable();
            woken.dedup();
            for index in woken.drain(..) {
                self.serve(index, false);
            }
            for event in events.drain(..).filter(|event| event.data.u64() < ALARM) {
                self.serve(event.data.u64() as usize, { event.flags } != EventFlags::OUT);
            }
            self.fire_timers(now);
            if now >= keep_alive_at {
                keep_alive_at = now + KEEP_ALIVE_EVERY;
                self.keep_alive();
            }
            if is_busy {
                self.account(now, movements);
            }
        }
        Ok(())
    }

    /// Books a stretch of work that began at `since`, when the tally stood at `movements`.
    fn account(&mut self, since: Nanos, movements: u64) {
        let (now, board) = (self.timeline.clock.now(), self.context.board);
        self.context.now = now;
        self.sample.busy += now - since;
        if self.context.tally.movements() != movements {
            self.context.tally.last_activity = now;
            // Rarely, so that the drivers do not fight over its cache line.
            if now > board.moved_at.load(Relaxed) + 1_000_000 {
                board.moved_at.store(now, Relaxed);
            }
        }
    }

    fn wait(&mut self, events: &mut Vec<Event>, deadline: Nanos) -> Result<()> {
        let may_sleep = !self.context.plan.workload.spin && deadline > self.context.now;
        // epoll's own timeout counts whole milliseconds, which is too coarse for a schedule.
        if may_sleep && (deadline < self.alarm_at || self.alarm_at <= self.context.now) {
            let it_value = Duration::from_nanos(deadline - self.context.now).try_into()?;
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once)?;
            self.alarm_at = deadline;
        }
        let timeout = (!may_sleep).then(Timespec::default);
        rustix::io::retry_on_intr(|| {
            epoll::wait(&self.poller, spare_capacity(events), timeout.as_ref())
        })?;
        Ok(())
    }

    fn follow_phase(&mut self) {
        let is_time_up = self.context.now >= self.timeline.measure_until;
        let least = if is_time_up { Phase::Draining } else { Phase::Running };
        let phase = self.context.board.phase().max(least);
        let before = std::mem::replace(&mut self.context.phase, phase);
        if phase != before {
            if before == Phase::Running {
                self.report(Report::Stopped);
            }
            (0..self.links.len()).for_each(|index| self.serve(index, false));
        }
    }

    fn fire_timers(&mut self, now: Nanos) {
        // Those that are set meanwhile are later than `now`, so reading is never starved.
        while let Some(&Reverse((time, index))) = self.timers.peek().filter(|t| t.0.0 <= now) {
            self.timers.pop();
            if self.watches[index].wake_at == time {
                self.watches[index].wake_at = NEVER;
                self.serve(index, false);
            }
        }
    }

    fn keep_alive(&mut self) {
        for index in 0..self.links.len() {
            let link = &mut self.links[index];
            match link.client.keep_alive(self.context.now) {
                Err(error) => self.drop_link(index, Some(error)),
                Ok(()) if !link.client.output().is_empty() => self.serve(index, false),
                Ok(()) => {}
            }
        }
    }

    fn serve(&mut self, index: usize, is_readable: bool) {
        match self.exchange(index, is_readable) {
            Err(error) => self.drop_link(index, Some(error)),
            Ok(()) if self.links[index].client.is_closed() => self.drop_link(index, None),
            Ok(()) => {}
        }
        // Closing stops every consumer, which says nothing of its count.
        if self.context.plan.workload.is_counted() && self.context.phase < Phase::Closing {
            let (client, watch) = (&self.links[index].client, &mut self.watches[index]);
            let done = client.done();
            match done - std::mem::replace(&mut watch.done, done) {
                0 => {}
                more if client.is_publishing() => self.report(Report::PublishersDone(more)),
                more => self.report(Report::ConsumersDone(more)),
            }
        }
    }

    fn exchange(&mut self, index: usize, is_readable: bool) -> Result<()> {
        let (link, watch) = (&mut self.links[index], &mut self.watches[index]);
        let (clock, context) = (self.timeline.clock, &mut self.context);
        let wake_at = link.exchange(is_readable, &mut self.buffer, clock, context)?;
        let Some(stream) = &link.stream else { return Ok(()) };

        // While the socket is full, it is its draining that wakes us.
        let is_stuck = !link.client.output().is_empty();
        if wake_at < watch.wake_at && !(is_stuck && wake_at <= context.now) {
            watch.wake_at = wake_at.max(context.now + 1);
            self.timers.push(Reverse((watch.wake_at, index)));
        }
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, !link.client.is_behind());
        interest.set(EventFlags::OUT, is_stuck);
        if std::mem::replace(&mut watch.interest, interest) != interest {
            epoll::modify(&self.poller, stream, EventData::new_u64(index as u64), interest)?;
        }
        Ok(())
    }

    fn drop_link(&mut self, index: usize, error: Option<anyhow::Error>) {
        if self.links[index].stream.take().is_some() {
            self.open_links -= 1;
            if let Some(error) = error {
                self.report(Report::Failed(error.context(self.links[index].client.name.clone())));
            }
        }
    }

    fn cut(&mut self) {
        let next = self.timeline.sample_from(self.sample.end);
        let mut sample = std::mem::replace(&mut self.sample, next);
        std::mem::swap(&mut sample.tally, &mut self.context.tally);
        self.report(Report::Sample(Box::new(sample)));
    }

    fn report(&self, report: Report) {
        self.reports.send(report).expect("the run outlives its drivers");
    }
}
