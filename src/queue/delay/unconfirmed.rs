//! Undelayed messages on their way from a delay buffer to the exchange's queues.
//!
//! Their publishers are answered only when those queues have answered, so that a refusal becomes a
//! nack. A duplicate of such a message gets the same answer.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::partly_taken::NumberedId;
use crate::base::ids::{IdMap, LaneId};
use crate::queue::deduplication::IdHash;
use crate::queue::incoming::PendingConfirm;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MessageKey {
    lane: LaneId,
    seq: u64,
}

/// A message that is on its way.
pub(super) struct Original {
    pub id: Option<NumberedId>,
    /// The message's own confirm, and those of its duplicates.
    pub confirms: SmallVec<[PendingConfirm; 1]>,
}

#[derive(Default)]
pub(super) struct Unconfirmed {
    originals: IdMap<MessageKey, Original>,
    /// The latest of `originals` with each id.
    by_id: HashMap<IdHash, MessageKey>,
}

impl Unconfirmed {
    pub(super) fn insert(
        &mut self,
        lane: LaneId,
        seq: u64,
        id: Option<NumberedId>,
        confirm: PendingConfirm,
    ) {
        let key = MessageKey { lane, seq };
        self.by_id.extend(id.map(|id| (id.seen.id, key)));
        self.originals.insert(key, Original { id, confirms: [confirm].into() });
    }

    /// Adds a duplicate's confirm to its original. `confirm` is not called if that has arrived.
    pub(super) fn add_duplicate(&mut self, id: &IdHash, confirm: impl FnOnce() -> PendingConfirm) {
        if let Some(key) = self.by_id.get(id) {
            let original = self.originals.get_mut(key).expect("an id goes with its message");
            original.confirms.push(confirm());
        }
    }

    pub(super) fn remove(&mut self, lane: LaneId, seq: u64) -> Original {
        let key = MessageKey { lane, seq };
        let original = self.originals.remove(&key).expect("a message is answered once");
        if let Some(id) =
            original.id.map(|id| id.seen.id).filter(|id| self.by_id.get(id) == Some(&key))
        {
            self.by_id.remove(&id);
        }
        original
    }

    /// Frees the room of messages that have arrived, and returns what the others take.
    pub(super) fn shrink(&mut self) -> usize {
        self.originals.shrink_to(4 * self.originals.len());
        self.by_id.shrink_to(4 * self.by_id.len());
        self.originals.capacity() * size_of::<(MessageKey, Original)>()
            + self.by_id.allocation_size()
    }

    /// Takes out all confirms. The messages stay, as their queues may still answer.
    pub(super) fn take_confirms(&mut self) -> impl Iterator<Item = PendingConfirm> {
        self.originals.values_mut().flat_map(|original| std::mem::take(&mut original.confirms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::SeenId;

    #[test]
    fn a_duplicate_waits_with_its_original_only_while_that_is_on_its_way() {
        let (mut unconfirmed, id) = (Unconfirmed::default(), [7; 16]);
        let [first, second] = [0, 1].map(|index| PendingConfirm { batch_key: 3, index });
        let numbered = NumberedId { seen: SeenId { id, until_ms: None }, number: 0 };
        unconfirmed.insert(LaneId(0), 5, Some(numbered), first);
        unconfirmed.add_duplicate(&id, || second);
        unconfirmed.add_duplicate(&[8; 16], || panic!("no message has this id"));
        assert_eq!(unconfirmed.remove(LaneId(0), 5).confirms[..], [first, second]);
        unconfirmed.add_duplicate(&id, || panic!("the original has arrived"));
    }
}
