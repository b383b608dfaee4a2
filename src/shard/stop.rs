//! The stages of a clean stop.
//!
//! Queues stop delivering while acknowledgements are still read. Then connections are closed, what
//! they held is requeued, and dead letters that a restart would drop are sent on. When every shard
//! has sent its last such command, the journal is closed.

use crate::base::limits::{STOP_DRAIN_MS, STOP_GRACE_MS};
use crate::session::Context;
use crate::store::SyncPoint;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Running,
    /// Consumers may still acknowledge what they have.
    Draining {
        until_ms: u64,
    },
    /// Clients have been asked to close.
    Closing {
        until_ms: u64,
    },
    /// The last connections give back what their sockets have not taken.
    HangingUp,
    /// It sends nothing more that could change a queue, and waits until no other shard does.
    Quiet,
    Syncing(SyncPoint),
}

/// What the shard must do to enter the next stage.
pub(super) enum StopStep {
    CloseConnections,
    HangUp,
    Quiesce,
    /// [`Stop::await_sync`] must follow.
    CloseJournal,
}

#[derive(Default)]
pub(super) struct Stop {
    stage: Stage,
    quiet_shards: u16,
}

impl Stop {
    pub(super) fn has_begun(&self) -> bool {
        self.stage != Stage::Running
    }

    /// Returns false if it had begun already.
    pub(super) fn begin(&mut self, has_clients: bool, now_ms: u64) -> bool {
        let is_new = !self.has_begun();
        if is_new {
            self.stage =
                Stage::Draining { until_ms: now_ms + if has_clients { STOP_DRAIN_MS } else { 0 } };
        }
        is_new
    }

    pub(super) fn note_quiet_shard(&mut self) {
        self.quiet_shards += 1;
    }

    pub(super) fn deadline_ms(&self) -> Option<u64> {
        match self.stage {
            Stage::Draining { until_ms } | Stage::Closing { until_ms } => Some(until_ms),
            _ => None,
        }
    }

    /// `is_idle` says whether the shard has no clients, and nothing left to send.
    #[inline]
    pub(super) fn can_advance(
        &self,
        is_idle: impl FnOnce() -> bool,
        has_enqueued_all: bool,
        cx: &Context,
    ) -> bool {
        match self.stage {
            Stage::Running | Stage::Syncing(_) => false,
            Stage::Draining { until_ms } => cx.now_ms >= until_ms,
            Stage::Closing { until_ms } => cx.now_ms >= until_ms || is_idle(),
            Stage::HangingUp => true,
            Stage::Quiet => self.quiet_shards == cx.settings.shards && has_enqueued_all,
        }
    }

    pub(super) fn advance(&mut self, now_ms: u64) -> StopStep {
        let step;
        (self.stage, step) = match self.stage {
            Stage::Draining { .. } => {
                (Stage::Closing { until_ms: now_ms + STOP_GRACE_MS }, StopStep::CloseConnections)
            }
            Stage::Closing { .. } => (Stage::HangingUp, StopStep::HangUp),
            Stage::HangingUp => (Stage::Quiet, StopStep::Quiesce),
            Stage::Quiet => (Stage::Quiet, StopStep::CloseJournal),
            Stage::Running | Stage::Syncing(_) => unreachable!("no stage follows"),
        };
        step
    }

    pub(super) fn await_sync(&mut self, point: SyncPoint) {
        assert!(self.stage == Stage::Quiet);
        self.stage = Stage::Syncing(point);
    }

    /// What must be on disk for the stop to be complete, once that is known.
    pub(super) fn last_sync(&self) -> Option<SyncPoint> {
        if let Stage::Syncing(point) = self.stage { Some(point) } else { None }
    }
}
