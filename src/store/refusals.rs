//! The messages of a log that some of their target queues have taken, and who is still owed them.
//! Without this, a restart would send them to all their targets again.

use std::ops::Range;
use std::sync::Arc;

use crate::base::ids::{IdMap, QueueId};
use crate::base::ranges::Ranges;

/// About what a list of a few queues takes.
const LIST_BYTES: usize = 96;

#[derive(Clone, Debug, Default)]
pub struct Refusals {
    /// Each message's index in `lists`.
    by_seq: Ranges<usize>,
    /// Sorted lists of queues. Some may no longer be in use.
    lists: Vec<Arc<[QueueId]>>,
    indexes: IdMap<Arc<[QueueId]>, usize>,
    /// How many lists were in use when the others were last forgotten.
    used_count: usize,
}

impl Refusals {
    /// The queues that have refused the first of `seqs`, and where within them that stops being so.
    pub fn leading(&self, seqs: Range<u64>) -> (Option<Arc<[QueueId]>>, u64) {
        let (index, end) = self.by_seq.leading(seqs);
        (index.map(|index| self.lists[index].clone()), end)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<u64>, &Arc<[QueueId]>)> {
        self.by_seq.iter().map(|(seqs, index)| (seqs, &self.lists[index]))
    }

    pub(super) fn set(&mut self, seqs: Range<u64>, queues: Arc<[QueueId]>) {
        // Forgetting visits every range, so it waits for as many lists as take the room of those.
        if self.lists.len() > 2 * self.used_count + 16 + self.by_seq.heap_bytes() / LIST_BYTES {
            let old = std::mem::take(self);
            old.iter().for_each(|(seqs, queues)| self.insert(seqs, queues.clone()));
            self.used_count = self.lists.len();
        }
        self.insert(seqs, queues);
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.by_seq.heap_bytes() + self.lists.len() * LIST_BYTES
    }

    fn insert(&mut self, seqs: Range<u64>, queues: Arc<[QueueId]>) {
        let index = *self.indexes.entry(queues.clone()).or_insert_with(|| {
            self.lists.push(queues);
            self.lists.len() - 1
        });
        self.by_seq.set(seqs, index);
    }

    /// Returns whether any are left.
    pub(super) fn remove(&mut self, seqs: Range<u64>) -> bool {
        self.by_seq.remove(seqs);
        !self.by_seq.is_empty()
    }

    pub(super) fn among(self: Box<Self>, live: &Ranges) -> Option<Box<Self>> {
        let by_seq = self.by_seq.among(live);
        (!by_seq.is_empty()).then(|| Self { by_seq, ..*self }.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_that_no_message_has_any_more_are_forgotten() {
        let mut refusals = Refusals::default();
        refusals.set(0..5, [QueueId(1)].into());
        (2..1000).for_each(|id| refusals.set(5..9, [QueueId(id)].into()));
        assert!(refusals.lists.len() < 30);
        assert_eq!(refusals.leading(3..20), (Some([QueueId(1)].into()), 5));
        assert_eq!(refusals.leading(5..20), (Some([QueueId(999)].into()), 9));
    }
}
