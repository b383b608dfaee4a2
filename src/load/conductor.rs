//! Takes a run through its phases: decides when to stop publishing, and how long to wait then.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::anyhow;
use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::board::{Board, Phase, Progress};
use super::clock::{Nanos, nanos};
use super::driver::Report;
use super::plan::{Plan, Waiver};
use super::recorder::Recorder;
use super::timeline::Timeline;

/// How long to wait for what may never come by right.
const QUIET_SECONDS: f64 = 0.5;

pub struct Conductor<'a> {
    plan: &'a Plan,
    board: &'a Board,
    timeline: Timeline,
    interrupt: &'a AtomicBool,
    publishers_done: usize,
    consumers_done: usize,
    drivers_stopped: usize,
    /// When publishing ended.
    pub stopped_at: Nanos,
    /// When something last happened that shows the broker at work.
    last_progress: Nanos,
    /// Why not every message was waited for.
    pub cut_short: Waiver,
    /// Whether patience ran out.
    pub gave_up: bool,
    pub error: Option<anyhow::Error>,
}

impl<'a> Conductor<'a> {
    pub fn new(
        plan: &'a Plan,
        board: &'a Board,
        timeline: Timeline,
        interrupt: &'a AtomicBool,
    ) -> Self {
        Self {
            plan,
            board,
            timeline,
            interrupt,
            publishers_done: 0,
            consumers_done: 0,
            drivers_stopped: 0,
            stopped_at: Nanos::MAX,
            last_progress: timeline.clock.start,
            cut_short: None,
            gave_up: false,
            error: None,
        }
    }

    /// Returns when every driver has finished.
    pub fn conduct(&mut self, reports: &Receiver<Report>, recorder: &mut Recorder) {
        loop {
            // It may share a core with a driver, so it wakes rarely while that is measuring.
            let millis = if self.board.phase() == Phase::Running { 250 } else { 2 };
            match reports.recv_timeout(Duration::from_millis(millis)) {
                Ok(Report::Sample(sample)) => recorder.add(&sample),
                Ok(Report::PublishersDone(count)) => self.publishers_done += count,
                Ok(Report::ConsumersDone(count)) => self.consumers_done += count,
                Ok(Report::Stopped) => self.drivers_stopped += 1,
                Ok(Report::Failed(error)) => drop(self.error.get_or_insert(error)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            let now = self.timeline.clock.now();
            let phase = self.next_phase(now);
            if phase != self.board.phase() {
                self.stopped_at = self.stopped_at.min(now);
                self.last_progress = now;
                self.board.enter(phase);
            }
        }
        if self.error.is_some() {
            self.cut_short = Some("the run failed");
        }
    }

    fn next_phase(&mut self, now: Nanos) -> Phase {
        let (board, phase) = (self.board, self.board.phase());
        // Until then a publisher may still add to what is awaited.
        let have_all_stopped = self.drivers_stopped == board.inboxes.len();
        let (is_blocked, is_awaiting) = (board.blocked.load(SeqCst) > 0, self.is_awaiting());
        let may_rest = phase == Phase::Running && (is_blocked || !is_awaiting);
        let moved_at = if may_rest { now } else { board.moved_at.load(SeqCst) };
        self.last_progress = self.last_progress.max(moved_at);
        let waited = now.saturating_sub(self.last_progress);
        let is_overdue = waited > nanos(self.plan.workload.patience);
        match phase {
            Phase::Running | Phase::Draining if self.error.is_some() => Phase::Closing,
            Phase::Running | Phase::Draining if is_overdue => {
                (self.gave_up, self.cut_short) = (true, self.excuse());
                Phase::Closing
            }
            Phase::Running if self.is_time_to_stop(now) => Phase::Draining,
            Phase::Draining if have_all_stopped && !is_awaiting => {
                self.cut_short = self.excuse();
                Phase::Closing
            }
            Phase::Closing if self.error.is_some() && waited > nanos(QUIET_SECONDS) => Phase::Over,
            // A broker does not read the close of a connection that it has blocked.
            Phase::Closing if is_blocked && self.publishers_done == 0 => Phase::Over,
            Phase::Closing if is_overdue => {
                self.error.get_or_insert_with(|| anyhow!("the broker stopped answering"));
                Phase::Over
            }
            _ => phase,
        }
    }

    fn is_time_to_stop(&self, now: Nanos) -> bool {
        let workload = &self.plan.workload;
        let is_sent = workload.producers > 0 && self.publishers_done == workload.producers;
        // If it is not known how many messages will come, only silence tells that all have.
        let is_quiet = now > self.board.moved_at.load(SeqCst) + nanos(QUIET_SECONDS);
        let may_drain = self.is_traced()
            || workload.consumers == 0
            || workload.cmessages.is_none() && (is_quiet || self.plan.requeues());
        is_sent && may_drain
            || self.are_consumers_done()
            || self.drivers_stopped > 0
            || self.interrupt.load(SeqCst)
    }

    /// Whether every message is bound to arrive here, or its reply is.
    fn is_traced(&self) -> bool {
        self.plan.loss_waiver().is_none() || self.plan.workload.rpc
    }

    fn are_consumers_done(&self) -> bool {
        self.consumers_done > 0 && self.consumers_done == self.plan.consumers()
    }

    /// Whether confirms or deliveries are due.
    fn is_awaiting(&self) -> bool {
        let progress = &self.board.progress;
        let sum = |count: fn(&Progress) -> &AtomicU64| -> u64 {
            progress.iter().map(|each| count(each).load(SeqCst)).sum()
        };
        let is_consuming = self.is_traced() && !self.are_consumers_done();
        progress.iter().any(|each| each.has_unconfirmed.load(SeqCst))
            || is_consuming && sum(|p| &p.arrived) < sum(|p| &p.expected)
    }

    /// Why messages that have not arrived may not be the broker's fault.
    fn excuse(&self) -> Waiver {
        if self.board.progress.iter().all(Progress::is_settled) {
            None
        } else if self.consumers_done > 0 {
            Some("consumers stopped at their count")
        } else {
            (self.board.blocked.load(SeqCst) > 0).then_some("the broker had blocked publishers")
        }
    }
}
