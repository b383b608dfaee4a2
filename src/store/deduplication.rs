//! What a queue asks and tells of the ids that it has seen, and when those are journalled.

use super::Store;
use super::record::Record;
use super::seen::SeenId;
use super::withheld::Sender;
use crate::base::ids::QueueId;

impl Store {
    pub fn has_seen(&self, queue: QueueId, id: &[u8; 16], now_ms: u64) -> bool {
        self.proposed.seen(queue).unwrap_or(&self.seen).contains(queue, id, now_ms)
    }

    pub fn has_room_for_ids(&self, queue: QueueId, count: usize, capacity: u64) -> bool {
        self.proposed.seen(queue).unwrap_or(&self.seen).has_room(queue, count, capacity)
    }

    /// Remembers ids. Their messages must have been appended, so that no crash keeps an id whose
    /// message it loses.
    pub fn remember(
        &mut self,
        queue: QueueId,
        seen_ids: Vec<SeenId>,
        capacity: u64,
        durable: bool,
        sender: Option<&Sender>,
    ) {
        if self.proposed.has(queue) {
            return self.proposed.remember(queue, seen_ids, capacity);
        }
        self.remember_committed(queue, seen_ids, capacity, durable, sender)
    }

    pub(super) fn remember_committed(
        &mut self,
        queue: QueueId,
        seen_ids: Vec<SeenId>,
        capacity: u64,
        mut durable: bool,
        sender: Option<&Sender>,
    ) {
        self.withheld.journal_due_ids(&mut self.seen, &mut self.journal);
        durable &=
            !self.withheld.withhold_ids(queue, &seen_ids, capacity, sender.filter(|_| durable));
        self.seen.insert(queue, &seen_ids, capacity, durable);
        if durable && !seen_ids.is_empty() {
            self.journal.append(&Record::Seen { queue, capacity, seen_ids }, None);
            self.seen.note_journalled(queue, &self.journal);
        }
    }

    /// For a duplicate whose sender does not wait for the journal as such.
    pub fn await_original(&mut self, queue: QueueId, id: [u8; 16], sender: &mut Sender) {
        let are_others_synced = self.seen.are_messages_synced(queue, &self.journal);
        self.withheld.await_original(queue, id, are_others_synced, sender);
    }

    pub fn forget_seen(&mut self, queue: QueueId) {
        self.seen.remove(queue);
    }
}
