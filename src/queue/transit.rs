//! Messages between an exchange that deduplicates and its queues.
//!
//! Their publishers are answered only once those queues have been, so that a refusal becomes a
//! nack. A duplicate of such a message shares its fate.

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::base::ids::{IdMap, LaneId};

/// One message of a batch whose receipt the shard is holding back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The shard's key for the batch.
    pub admission: usize,
    pub index: u64,
}

/// What the exchange's queues have said to one such message.
pub struct Ruling {
    pub claim: Claim,
    pub is_refused: bool,
}

pub(super) struct Passage {
    pub id: Option<[u8; 16]>,
    /// The message's own, and those of its duplicates.
    pub claims: SmallVec<[Claim; 1]>,
}

#[derive(Default)]
pub(super) struct Transit {
    by_seq: IdMap<(LaneId, u64), Passage>,
    /// The latest message with each id.
    by_id: HashMap<[u8; 16], (LaneId, u64)>,
}

impl Transit {
    pub(super) fn begin(&mut self, lane: LaneId, seq: u64, id: Option<[u8; 16]>, claim: Claim) {
        self.by_id.extend(id.map(|id| (id, (lane, seq))));
        self.by_seq.insert((lane, seq), Passage { id, claims: [claim].into() });
    }

    /// Adds a duplicate's claim to its original. Returns false if that is not in transit.
    pub(super) fn join(&mut self, id: &[u8; 16], claim: Claim) -> bool {
        let original = self.by_id.get(id).and_then(|place| self.by_seq.get_mut(place));
        original.map(|passage| passage.claims.push(claim)).is_some()
    }

    pub(super) fn end(&mut self, lane: LaneId, seq: u64) -> Passage {
        let passage = self.by_seq.remove(&(lane, seq)).expect("a passage ends once");
        if let Some(id) = passage.id.filter(|id| self.by_id.get(id) == Some(&(lane, seq))) {
            self.by_id.remove(&id);
        }
        passage
    }

    /// Takes out all claims. Their passages may still end.
    pub(super) fn take_claims(&mut self) -> impl Iterator<Item = Claim> {
        self.by_seq.values_mut().flat_map(|passage| std::mem::take(&mut passage.claims))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_waits_with_its_original_only_while_that_is_in_transit() {
        let (mut transit, id) = (Transit::default(), [7; 16]);
        let [first, second] = [0, 1].map(|index| Claim { admission: 3, index });
        transit.begin(LaneId(0), 5, Some(id), first);
        assert!(transit.join(&id, second) && !transit.join(&[8; 16], second));
        assert_eq!(transit.end(LaneId(0), 5).claims[..], [first, second]);
        assert!(!transit.join(&id, second));
    }
}
