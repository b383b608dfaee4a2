//! Ids of messages that some of an exchange's queues took and others refused.
//!
//! The publisher gets a nack, and its resend goes only to the queues that refused. Such an id is
//! kept as long as the exchange would have kept it: for its TTL, and until newer ids fill the cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::base::ids::QueueId;
use crate::queue::common::Timer;
use crate::queue::context::Context;
use crate::queue::deduplication::IdHash;
use crate::store::SeenId;

/// About what an id takes in `oldest_first`, with its list of queues.
const ID_BYTES: usize = 80;

/// An id, and how many new ones had come before it.
#[derive(Clone, Copy)]
pub(super) struct NumberedId {
    pub seen: SeenId,
    pub number: u64,
}

#[derive(Default)]
pub(super) struct PartlyTaken {
    by_id: HashMap<IdHash, (NumberedId, Arc<[QueueId]>)>,
    /// The keys of `by_id`, by their numbers.
    oldest_first: BTreeMap<u64, IdHash>,
    next_number: u64,
}

impl PartlyTaken {
    /// Numbers the id of a message that is no duplicate. If the message is a resend, also returns
    /// the queues that lack it.
    pub(super) fn admit(
        &mut self,
        seen: SeenId,
        cache_size: u64,
        now_ms: u64,
    ) -> (NumberedId, Option<Arc<[QueueId]>>) {
        while let Some(oldest) = self.oldest_first.first_entry()
            && self.next_number - oldest.key() > cache_size
        {
            self.by_id.remove(&oldest.remove());
        }
        match self.remove(&seen.id) {
            Some((id, refused_by)) if id.seen.until_ms.is_none_or(|ms| now_ms < ms) => {
                (id, Some(refused_by))
            }
            _ => {
                self.next_number += 1;
                (NumberedId { seen, number: self.next_number - 1 }, None)
            }
        }
    }

    pub(super) fn contains(&self, id: &IdHash) -> bool {
        self.by_id.contains_key(id)
    }

    /// Forgets the oldest ids while they have expired, and sets the timer for the next.
    pub(super) fn expire(&mut self, timer: &mut Timer, cx: &mut Context) {
        while let Some((_, &id)) = self.oldest_first.first_key_value()
            && let Some(until_ms) = self.by_id[&id].0.seen.until_ms
        {
            if cx.now_ms < until_ms {
                return timer.wake_at(until_ms);
            }
            if !cx.budget.take_step() {
                return;
            }
            self.remove(&id);
        }
    }

    /// Frees the room of forgotten ids, and returns what the others take.
    pub(super) fn shrink(&mut self) -> usize {
        self.by_id.shrink_to(4 * self.by_id.len());
        self.by_id.allocation_size() + self.by_id.len() * ID_BYTES
    }

    pub(super) fn insert(&mut self, id: NumberedId, refused_by: Arc<[QueueId]>) {
        self.remove(&id.seen.id);
        self.oldest_first.insert(id.number, id.seen.id);
        self.by_id.insert(id.seen.id, (id, refused_by));
    }

    fn remove(&mut self, id: &IdHash) -> Option<(NumberedId, Arc<[QueueId]>)> {
        self.by_id.remove(id).inspect(|(id, _)| _ = self.oldest_first.remove(&id.number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has one queue refuse the id, in a cache of two. Returns whether it was a resend.
    fn refuse(ids: &mut PartlyTaken, id: u8, now_ms: u64) -> bool {
        let seen = SeenId { id: [id; 16], until_ms: Some(now_ms + 100) };
        let (id, refused_by) = ids.admit(seen, 2, now_ms);
        ids.insert(id, [QueueId(1)].into());
        refused_by.is_some()
    }

    #[test]
    fn an_id_is_kept_until_newer_ones_fill_the_cache() {
        let ids = &mut PartlyTaken::default();
        let resends = [1, 2, 2, 2, 1, 3, 1].map(|id| refuse(ids, id, 0));
        assert_eq!(resends, [false, false, true, true, true, false, false]);
    }

    #[test]
    fn an_id_is_kept_for_its_ttl() {
        let ids = &mut PartlyTaken::default();
        assert_eq!([0, 99, 100].map(|now_ms| refuse(ids, 1, now_ms)), [false, true, false]);
    }
}
