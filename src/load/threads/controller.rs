//! Takes a run through its phases: decides when to stop publishing, and how long to wait then.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::anyhow;
use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::worker::WorkerEvent;
use crate::load::clock::{Nanos, nanos};
use crate::load::measure::recorder::Recorder;
use crate::load::measure::sampling::Sampling;
use crate::load::traffic::shared::{Phase, PublisherProgress, SharedState};
use crate::load::workload::plan::{RunPlan, SkipReason};

/// How long to wait for messages that need not come.
const QUIET_SECONDS: f64 = 0.5;
/// PerfTest's, for `--exit-when`.
const IDLE_SECONDS: f64 = 1.0;

/// How a run ended.
pub struct Ending {
    /// When publishing ended.
    pub stopped_at: Nanos,
    /// Why not every message was waited for.
    pub cut_short: SkipReason,
    /// Whether nothing had moved for `--patience` seconds.
    pub gave_up: bool,
    pub error: Option<anyhow::Error>,
}

pub struct Controller<'a> {
    plan: &'a RunPlan,
    shared: &'a SharedState,
    sampling: Sampling,
    interrupt: &'a AtomicBool,
    publishers_done: usize,
    consumers_done: usize,
    workers_stopped: usize,
    /// When something last happened that shows the broker at work.
    last_progress: Nanos,
    ending: Ending,
}

impl<'a> Controller<'a> {
    pub fn new(
        plan: &'a RunPlan,
        shared: &'a SharedState,
        sampling: Sampling,
        interrupt: &'a AtomicBool,
    ) -> Self {
        Self {
            plan,
            shared,
            sampling,
            interrupt,
            publishers_done: 0,
            consumers_done: 0,
            workers_stopped: 0,
            last_progress: sampling.clock.start,
            ending: Ending { stopped_at: Nanos::MAX, cut_short: None, gave_up: false, error: None },
        }
    }

    /// Returns when every worker has finished.
    pub fn run(mut self, reports: &Receiver<WorkerEvent>, recorder: &mut Recorder) -> Ending {
        loop {
            // This thread may share a core with a worker, so it wakes rarely while measuring.
            let millis = if self.shared.phase() == Phase::Running { 250 } else { 2 };
            match reports.recv_timeout(Duration::from_millis(millis)) {
                Ok(WorkerEvent::Sample(sample)) => recorder.add(&sample),
                Ok(WorkerEvent::PublishersDone(count)) => self.publishers_done += count,
                Ok(WorkerEvent::ConsumersDone(count)) => self.consumers_done += count,
                Ok(WorkerEvent::Stopped) => self.workers_stopped += 1,
                Ok(WorkerEvent::Failed(error)) => drop(self.ending.error.get_or_insert(error)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            let now = self.sampling.clock.now();
            let phase = self.next_phase(now);
            if phase != self.shared.phase() {
                self.ending.stopped_at = self.ending.stopped_at.min(now);
                self.last_progress = now;
                self.shared.enter(phase);
            }
        }
        if self.ending.error.is_some() {
            self.ending.cut_short = Some("the run failed");
        }
        self.ending
    }

    fn next_phase(&mut self, now: Nanos) -> Phase {
        let (shared, phase) = (self.shared, self.shared.phase());
        // Until every worker has stopped, a publisher may still add to what is awaited.
        let have_all_stopped = self.workers_stopped == shared.wakeups().len();
        let (is_blocked, is_awaiting) = (shared.is_blocked(), self.is_awaiting());
        let is_silence_fine = phase == Phase::Running && (is_blocked || !is_awaiting);
        let moved_at = if is_silence_fine { now } else { shared.moved_at() };
        self.last_progress = self.last_progress.max(moved_at);
        let waited = now.saturating_sub(self.last_progress);
        let is_overdue = waited > nanos(self.plan.workload.patience);
        match phase {
            Phase::Running | Phase::Draining if self.ending.error.is_some() => Phase::Closing,
            // A search for a node has its own patience, and a better error.
            Phase::Running | Phase::Draining if is_overdue && !shared.is_reconnecting() => {
                (self.ending.gave_up, self.ending.cut_short) = (true, self.early_end_reason());
                Phase::Closing
            }
            Phase::Running if self.is_time_to_stop(now) => Phase::Draining,
            Phase::Draining if have_all_stopped && !is_awaiting && !shared.is_reconnecting() => {
                self.ending.cut_short = self.early_end_reason();
                Phase::Closing
            }
            Phase::Closing if self.ending.error.is_some() && waited > nanos(QUIET_SECONDS) => {
                Phase::Abandoned
            }
            // A broker does not read the close of a connection that it has blocked.
            Phase::Closing if is_blocked && self.publishers_done == 0 => Phase::Abandoned,
            Phase::Closing if is_overdue => {
                self.ending.error.get_or_insert_with(|| anyhow!("the broker stopped answering"));
                Phase::Abandoned
            }
            _ => phase,
        }
    }

    fn is_time_to_stop(&self, now: Nanos) -> bool {
        let workload = &self.plan.workload;
        let is_sent = workload.producers > 0 && self.publishers_done == workload.producers;
        // If it is not known how many messages will come, only silence tells that all have.
        let is_quiet = now > self.shared.moved_at() + nanos(QUIET_SECONDS);
        let may_drain = self.expects_every_message()
            || workload.consumers == 0
            || workload.cmessages.is_none() && (is_quiet || self.plan.requeues());
        is_sent && may_drain
            || self.are_consumers_done()
            || workload.exit_when.is_some()
                && workload.producers == 0
                && self.are_consumers_idle(now)
            || self.workers_stopped > 0
            || self.interrupt.load(SeqCst)
    }

    /// Whether every message is bound to arrive here, or its reply is.
    fn expects_every_message(&self) -> bool {
        self.plan.loss_skip_reason().is_none() || self.plan.workload.rpc
    }

    /// The time that they take for a message, or wait between gets, does not count.
    fn are_consumers_idle(&self, now: Nanos) -> bool {
        let workload = &self.plan.workload;
        let slowest_micros = workload.variable_latency.iter().map(|it| it.value).max();
        let pace = slowest_micros.map(|it| f64::from(it) / 1e6);
        let pace = pace.or(workload.consume_rate().map(f64::recip)).unwrap_or(0.0);
        let pause = f64::from(workload.polling_interval) / 1e3;
        let since = self.shared.moved_at().max(self.sampling.clock.start);
        now.saturating_sub(since) > nanos(IDLE_SECONDS + pace + pause)
    }

    fn are_consumers_done(&self) -> bool {
        self.consumers_done > 0 && self.consumers_done == self.plan.consumers()
    }

    /// Whether confirms or deliveries are due.
    fn is_awaiting(&self) -> bool {
        let progress = self.shared.progress();
        let sum = |count: fn(&PublisherProgress) -> u64| progress.iter().map(count).sum::<u64>();
        let is_consuming = self.expects_every_message() && !self.are_consumers_done();
        progress.iter().any(PublisherProgress::has_unconfirmed)
            || is_consuming && sum(PublisherProgress::arrived) < sum(PublisherProgress::expected)
    }

    /// Why messages that have not arrived may not be the broker's fault.
    fn early_end_reason(&self) -> SkipReason {
        if self.shared.progress().iter().all(PublisherProgress::is_settled) {
            None
        } else if self.consumers_done > 0 {
            Some("consumers stopped at their count")
        } else {
            self.shared.is_blocked().then_some("the broker had blocked publishers")
        }
    }
}
