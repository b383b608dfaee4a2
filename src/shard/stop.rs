//! The stages of a clean stop.
//!
//! Queues stop delivering while acknowledgements are still read. Then connections are closed, what
//! they held is requeued, and dead letters that a restart would drop are sent on, for as long as
//! they move. When every shard
//! has sent its last such command, the journal is closed.

use crate::base::limits::{
    DRAIN_STALL_MS, HANDOVER_MS, STOP_DRAIN_MS, STOP_GRACE_MS, STOP_STALL_MS,
};
use crate::session::Context;
use crate::store::SyncPoint;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Running,
    /// In a cluster: other nodes take over what it leads.
    HandingOver {
        until_ms: u64,
    },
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
    /// Dead letters that a restart would drop are sent on. `unsent` is how many there were
    /// [`DRAIN_STALL_MS`] before `until_ms`, and since `moved_ms`.
    Forwarding {
        until_ms: u64,
        unsent: u64,
        moved_ms: u64,
    },
    /// It sends nothing more that could change a queue, and waits until no other shard does.
    Quiet,
    Syncing(SyncPoint),
}

/// What the shard must do to enter the next stage.
pub(super) enum StopStep {
    CloseConnections,
    HangUp,
    KeepForwarding,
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

    pub(super) fn is_forwarding(&self) -> bool {
        matches!(self.stage, Stage::Forwarding { .. })
    }

    /// Returns false if the stop had begun already.
    pub(super) fn begin_handover(&mut self, now_ms: u64) -> bool {
        let is_new = !self.has_begun();
        if is_new {
            self.stage = Stage::HandingOver { until_ms: now_ms + HANDOVER_MS };
        }
        is_new
    }

    pub(super) fn is_handing_over(&self) -> bool {
        matches!(self.stage, Stage::HandingOver { .. })
    }

    /// Returns false if it had begun already.
    pub(super) fn begin(&mut self, has_connections: bool, now_ms: u64) -> bool {
        let is_new = !self.has_begun() || self.is_handing_over();
        if is_new {
            self.stage = Stage::Draining {
                until_ms: now_ms + if has_connections { STOP_DRAIN_MS } else { 0 },
            };
        }
        is_new
    }

    pub(super) fn note_quiet_shard(&mut self) {
        self.quiet_shards += 1;
    }

    pub(super) fn deadline_ms(&self) -> Option<u64> {
        match self.stage {
            Stage::Draining { until_ms }
            | Stage::HandingOver { until_ms }
            | Stage::Closing { until_ms }
            | Stage::Forwarding { until_ms, .. } => Some(until_ms),
            _ => None,
        }
    }

    /// `is_idle` says whether the shard has no connections, and nothing left to send.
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
            Stage::HandingOver { until_ms }
            | Stage::Closing { until_ms }
            | Stage::Forwarding { until_ms, .. } => cx.now_ms >= until_ms || is_idle(),
            Stage::HangingUp => true,
            Stage::Quiet => self.quiet_shards == cx.settings.shards && has_enqueued_all,
        }
    }

    /// `unsent` is how many dead letters a restart would drop now.
    pub(super) fn advance(&mut self, now_ms: u64, unsent: u64, is_disk_full: bool) -> StopStep {
        let forwarding = |moved_ms| {
            (
                Stage::Forwarding { until_ms: now_ms + DRAIN_STALL_MS, unsent, moved_ms },
                StopStep::KeepForwarding,
            )
        };
        let step;
        (self.stage, step) = match self.stage {
            Stage::Draining { .. } => {
                (Stage::Closing { until_ms: now_ms + STOP_GRACE_MS }, StopStep::CloseConnections)
            }
            Stage::Closing { .. } => (Stage::HangingUp, StopStep::HangUp),
            Stage::HangingUp if unsent > 0 => forwarding(now_ms),
            Stage::Forwarding { unsent: before, .. } if unsent > 0 && unsent != before => {
                forwarding(now_ms)
            }
            // A disk that is only slow moves them yet.
            Stage::Forwarding { moved_ms, .. }
                if unsent > 0 && !is_disk_full && now_ms < moved_ms + STOP_STALL_MS =>
            {
                forwarding(moved_ms)
            }
            Stage::HangingUp | Stage::Forwarding { .. } => (Stage::Quiet, StopStep::Quiesce),
            Stage::Quiet => (Stage::Quiet, StopStep::CloseJournal),
            Stage::Running | Stage::HandingOver { .. } | Stage::Syncing(_) => {
                unreachable!("no stage follows")
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn hanging_up() -> Stop {
        Stop { stage: Stage::HangingUp, quiet_shards: 0 }
    }

    #[test]
    fn a_stop_waits_for_dead_letters_as_long_as_they_move() {
        let mut stop = hanging_up();
        for unsent in (1..100).rev() {
            let now_ms = stop.deadline_ms().unwrap_or(0);
            assert!(matches!(stop.advance(now_ms, unsent, true), StopStep::KeepForwarding));
        }
        assert!(matches!(stop.advance(stop.deadline_ms().unwrap(), 0, false), StopStep::Quiesce));
    }

    #[test]
    fn a_stop_gives_up_dead_letters_that_stand_still_soon_only_on_a_full_disk() {
        for (is_disk_full, expected_ms) in [(true, DRAIN_STALL_MS), (false, STOP_STALL_MS)] {
            let (mut stop, mut now_ms) = (hanging_up(), 0);
            while let StopStep::KeepForwarding = stop.advance(now_ms, 7, is_disk_full) {
                now_ms = stop.deadline_ms().unwrap();
            }
            assert_eq!(now_ms, expected_ms);
        }
    }
}
