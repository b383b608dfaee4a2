//! A clean stop.
//!
//! Queues stop delivering while acknowledgements are still read. Then connections are closed, and
//! what they held is requeued, and dead letters that a restart would drop are sent on.
//! When every shard has sent its last such command, the journal is closed.

use super::Shard;
use crate::base::error::ErrorKind;
use crate::base::limits::{STOP_DRAIN_MS, STOP_GRACE_MS};
use crate::command::ToShard;
use crate::queue::Queue;
use crate::store::SyncPoint;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Running,
    Draining {
        until_ms: u64,
    },
    Closing {
        until_ms: u64,
    },
    /// The last connections give back what their sockets have not taken.
    HangingUp,
    /// Waiting for the other shards.
    Quiet,
    Syncing(SyncPoint),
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

    pub(super) fn note_quiet_shard(&mut self) {
        self.quiet_shards += 1;
    }

    pub(super) fn deadline_ms(&self) -> Option<u64> {
        match self.stage {
            Stage::Draining { until_ms } | Stage::Closing { until_ms } => Some(until_ms),
            _ => None,
        }
    }
}

impl Shard {
    pub(super) fn begin_stop(&mut self) {
        if !self.stop.has_begun() {
            let drain_ms = if self.clients.is_empty() { 0 } else { STOP_DRAIN_MS };
            self.stop.stage = Stage::Draining { until_ms: self.cx.now_ms + drain_ms };
            // A queue elsewhere must know of the stop before this shard's consumers leave it.
            self.cx.outbox.broadcast(|| ToShard::Stop);
        }
    }

    /// Whether [`Shard::advance_stop`] would go on to the next stage.
    pub(super) fn can_advance_stop(&self) -> bool {
        match self.stop.stage {
            Stage::Running | Stage::Syncing(_) => false,
            Stage::Draining { until_ms } => self.cx.now_ms >= until_ms,
            Stage::Closing { until_ms } => {
                self.cx.now_ms >= until_ms
                    || self.clients.is_empty()
                        && self.cx.outbox.local.is_empty()
                        && self.forwarder.is_idle()
                        && !self.queues.iter().any(Queue::delays_stop)
            }
            Stage::HangingUp => true,
            Stage::Quiet => {
                self.stop.quiet_shards == self.cx.settings.shards && self.fanouts.is_empty()
            }
        }
    }

    pub(super) fn advance_stop(&mut self) {
        if !self.can_advance_stop() {
            return;
        }
        self.stop.stage = match self.stop.stage {
            Stage::Draining { .. } => {
                let reason = ErrorKind::ConnectionForced
                    .because("broker forced connection closure with reason 'shutdown'");
                for addr in self.clients.addrs() {
                    self.clients
                        .touch(addr)
                        .into_iter()
                        .for_each(|it| it.close(reason.clone().into(), &mut self.cx));
                }
                Stage::Closing { until_ms: self.cx.now_ms + STOP_GRACE_MS }
            }
            Stage::Closing { .. } => {
                self.clients
                    .addrs()
                    .into_iter()
                    .for_each(|addr| self.hang_up(addr, "the broker is stopping"));
                Stage::HangingUp
            }
            Stage::HangingUp => {
                self.forwarder.halt();
                self.cx.outbox.release_paced(usize::MAX);
                self.cx.outbox.broadcast(|| ToShard::Quiesced);
                Stage::Quiet
            }
            _ => Stage::Syncing(self.store.close(self.cx.settings.shards)),
        };
    }

    /// Whether the stop is complete and on disk.
    pub fn has_stopped(&self) -> bool {
        matches!(self.stop.stage, Stage::Syncing(sync_point) if self.store.is_synced(sync_point))
    }
}
