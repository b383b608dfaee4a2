//! The ids of [withheld](crate::store::withheld) messages.
//!
//! No crash may keep an id whose message it loses, or the sender's second try would be dropped. So such an
//! id is remembered as a transient one, and becomes durable once its message has been journalled or
//! settled. For the same reason, the sender of a duplicate gets no receipt until then.

use std::collections::BTreeMap;

use super::SeenId;
use crate::base::ids::QueueId;

/// A batch in one of its queues, by the key that [`crate::store::Answer`]s have.
type BatchKey = (QueueId, usize);

/// The ids that one queue has from one batch.
#[derive(Default)]
pub(in crate::store) struct BatchIds {
    pub capacity: u64,
    pub seen_ids: Vec<SeenId>,
    /// The key of the batch of each duplicate.
    pub duplicates: Vec<usize>,
    /// Whether any of the messages was journalled, and not settled first.
    pub is_journalled: bool,
    /// How many of the batch's appends are withheld.
    appends: usize,
}

#[derive(Default)]
pub(in crate::store) struct WithheldIds {
    batches: BTreeMap<BatchKey, BatchIds>,
    /// The batch of the latest message with each id, unless the id has been forgotten since.
    owners: BTreeMap<(QueueId, [u8; 16]), usize>,
}

impl WithheldIds {
    /// `appends` is how many the batch now has withheld in the queue.
    pub(in crate::store) fn insert(
        &mut self,
        (queue, batch_key): BatchKey,
        appends: usize,
        seen_ids: &[SeenId],
        capacity: u64,
    ) {
        self.owners.extend(seen_ids.iter().map(|it| ((queue, it.id), batch_key)));
        let ids = self.batches.entry((queue, batch_key)).or_default();
        (ids.capacity, ids.appends) = (capacity, appends);
        ids.seen_ids.extend(seen_ids);
    }

    /// For ids that have been forgotten, or have come again with messages that are not withheld.
    pub(in crate::store) fn remove(&mut self, queue: QueueId, seen_ids: &[SeenId]) {
        if !self.owners.is_empty() {
            seen_ids.iter().for_each(|it| _ = self.owners.remove(&(queue, it.id)));
        }
    }

    /// Returns false if the original is not withheld.
    pub(in crate::store) fn add_duplicate(
        &mut self,
        queue: QueueId,
        id: [u8; 16],
        batch_key: usize,
    ) -> bool {
        let owner = self.owners.get(&(queue, id));
        let original = owner.and_then(|&owner| self.batches.get_mut(&(queue, owner)));
        original.map(|it| it.duplicates.push(batch_key)).is_some()
    }

    /// Takes note that one append is no longer withheld. Returns the batch's ids if it was the last.
    pub(in crate::store) fn note_answered(
        &mut self,
        key @ (queue, batch_key): BatchKey,
        is_journalled: bool,
    ) -> Option<BatchIds> {
        let ids = self.batches.get_mut(&key)?;
        ids.is_journalled |= is_journalled;
        ids.appends -= 1;
        if ids.appends > 0 {
            return None;
        }
        let mut ids = self.batches.remove(&key)?;
        ids.seen_ids.retain(|it| {
            self.owners.get(&(queue, it.id)) == Some(&batch_key)
                && self.owners.remove(&(queue, it.id)).is_some()
        });
        Some(ids)
    }
}
