//! What the shard lends a queue for one call.

use std::collections::VecDeque;

use super::forward::Forward;
use super::incoming::LateConfirm;
use crate::base::ids::ShardId;
use crate::base::limits::{QUEUE_TURN_BYTES, QUEUE_TURN_STEPS};
use crate::base::time_history::TimeHistory;
use crate::command::Command;
use crate::command::outbox::Outbox;
use crate::stats::DeathCounts;
use crate::store::{Store, SyncPoint};

/// What a queue works with, and where it leaves what it wants done.
pub struct Context<'a> {
    pub now_ms: u64,
    pub time_history: &'a TimeHistory,
    pub outbox: &'a mut Outbox,
    pub store: &'a mut Store,
    /// Messages for the shard to route.
    pub forwards: &'a mut Vec<Forward>,
    /// How many more bytes of those the shard has room for.
    pub forward_room_bytes: usize,
    /// Whether a large one must wait for those that the queue has left there. It is advanced as they go.
    pub must_hold_large: bool,
    /// Answers for published messages that the queue could not answer for when it took them.
    pub late_confirms: &'a mut Vec<LateConfirm>,
    /// Commands that are sent once the journal has been synced this far.
    pub after_sync: &'a mut VecDeque<(SyncPoint, ShardId, Command)>,
    pub deaths: &'a mut DeathCounts,
    /// While the broker stops, messages stay where they are, unless a restart would drop them.
    pub is_stopping: bool,
    /// Whether any shard finds the disk full.
    pub is_disk_full: bool,
    /// Whether its vhost's quota lets it send nothing on.
    pub is_paused: bool,
    pub budget: TurnBudget,
}

impl Context<'_> {
    /// Whether what it sends on may have to wait until other messages have been consumed.
    pub(super) fn is_storage_full(&self) -> bool {
        self.is_disk_full || self.is_paused
    }

    pub(super) fn push_forward(&mut self, forward: Forward) {
        self.budget.spend_bytes(forward.batch.frames().len());
        self.forward_room_bytes = self.forward_room_bytes.saturating_sub(forward.weight_bytes());
        self.must_hold_large = true;
        self.forwards.push(forward);
    }

    /// Takes a step of work that must be finished before the broker stops. During a stop such work
    /// ignores the budget, as there may be no next turn.
    pub(super) fn take_step_or_finish(&mut self) -> bool {
        self.is_stopping || self.budget.take_step()
    }
}

/// The work cannot go on now: a message is being read from the disk, or the turn's budget is spent.
/// In both cases the shard advances the queue again later.
#[derive(Debug)]
pub(super) struct MustWait;

/// How much a queue may still do in this turn of the shard's loop, before others get the core.
pub struct TurnBudget {
    steps: u32,
    bytes: usize,
    ran_out: bool,
    awaits_forward_room: bool,
}

impl Default for TurnBudget {
    fn default() -> Self {
        Self {
            steps: QUEUE_TURN_STEPS,
            bytes: QUEUE_TURN_BYTES,
            ran_out: false,
            awaits_forward_room: false,
        }
    }
}

impl TurnBudget {
    /// For a queue that has already used up its budget in this turn.
    pub fn spent() -> Self {
        Self { steps: 0, ..Self::default() }
    }

    /// Whether the queue had more to do than the budget allowed.
    pub fn ran_out(&self) -> bool {
        self.ran_out
    }

    /// Whether the queue had messages to forward, but the shard had no room for them.
    pub fn awaits_forward_room(&self) -> bool {
        self.awaits_forward_room
    }

    /// The shard will advance the queue for another reason once there is room.
    pub fn stop_awaiting_forward_room(&mut self) {
        self.awaits_forward_room = false;
    }

    /// Returns false if the budget does not allow another step.
    pub(super) fn take_step(&mut self) -> bool {
        self.ran_out |= self.steps == 0 || self.bytes == 0;
        self.steps = self.steps.saturating_sub(1);
        !self.ran_out
    }

    /// The same for a step of forwarding, which also needs room in the shard.
    pub(super) fn take_forward_step(&mut self, room_bytes: usize) -> bool {
        self.awaits_forward_room = room_bytes == 0;
        !self.awaits_forward_room && self.take_step()
    }

    /// Counts bytes of messages that the queue has copied or examined.
    pub(super) fn spend_bytes(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_runs_out_only_when_a_step_is_denied() {
        let mut budget = TurnBudget::default();
        assert!(budget.take_step());
        budget.spend_bytes(QUEUE_TURN_BYTES);
        assert!(!budget.ran_out());
        assert!(!budget.take_step() && budget.ran_out());
    }

    #[test]
    fn waiting_for_room_to_forward_is_not_running_out() {
        let mut budget = TurnBudget::default();
        assert!(!budget.take_forward_step(0));
        assert!(budget.awaits_forward_room() && !budget.ran_out());
    }
}
