//! Whether the store can take more messages, or their senders must wait for memory or the disk.

use super::Store;
use crate::base::ids::QueueId;
use crate::message::Batch;

impl Store {
    /// The bytes that queued messages pin in memory.
    pub fn held_bytes(&self) -> usize {
        self.meter.bytes()
    }

    /// Whether publishers must wait for spills to free memory. They do not wait for a pinned
    /// message, as its queue may need their window to send it on.
    pub fn is_memory_full(&self) -> bool {
        self.meter.bytes() > self.budget.cache_max_bytes.max(self.spills.pinned_bytes)
    }

    /// Whether work that reads before it appends, such as dead-lettering, must wait. What it has
    /// read may itself fill the memory, so it waits only while a spill is under way.
    pub fn is_spilling_behind(&self) -> bool {
        self.is_memory_full() && !self.spills.is_idle()
    }

    /// Whether publishers of persistent messages must wait for the journal or a checkpoint.
    pub fn is_journal_behind(&self) -> bool {
        self.journal.unstored_bytes() > self.budget.writing_bytes
            || self.journal.replay_bytes()
                > 2 * (self.budget.journal_bytes + self.checkpoint.cost_bytes())
            || !self.space.allows_spills() && self.is_worth_retiring(self.journal.file_bytes())
    }

    /// Whether the journal of a node's copies takes much of the last room of its disk. A copy must write
    /// even those messages that are consumed at once, so leaders take no more until it has been retired.
    pub fn is_choked(&self) -> bool {
        let bytes = self.journal.file_bytes();
        let all_bytes = || bytes as u64 * u64::from(self.journal.shards());
        self.space.is_low()
            && !self.raft_logs.is_empty()
            && self.is_worth_retiring(bytes)
            && 4 * all_bytes() > self.space.usable_bytes()
    }

    /// Whether a checkpoint would give back much of what a journal of this size takes.
    pub(super) fn is_worth_retiring(&self, journal_bytes: usize) -> bool {
        journal_bytes > 2 * (self.budget.extent_bytes + self.checkpoint.cost_bytes())
    }

    /// Whether all publishers must wait for room on the disk.
    pub fn is_disk_full(&self) -> bool {
        self.space.is_low() || self.is_out_of_room() || self.withheld.is_stuck(&self.space)
    }

    /// Whether no message can be written until something is consumed or removed.
    pub fn is_out_of_room(&self) -> bool {
        self.space.is_out_of_room()
    }

    /// Whether the journal can take a batch now.
    #[inline]
    pub fn can_journal(&self, batch: &Batch) -> bool {
        self.space.can_journal(batch, &self.journal)
    }

    /// If so, the queue's next appends must be withheld too.
    #[inline]
    pub fn is_withholding(&self, queue: QueueId) -> bool {
        self.withheld.has_any_of(queue)
    }
}
