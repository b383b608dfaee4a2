//! The queues that a channel has published to, so that a queue can name its publishers.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::base::ids::{QueueAddr, QueueId};
use crate::base::limits::PUBLISHED_QUEUES_MAX;

/// The first few, which take no allocation. A channel that has more pays one test for a batch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PublishedQueues {
    first: SmallVec<[QueueId; PUBLISHED_QUEUES_MAX]>,
    has_more: bool,
}

impl PublishedQueues {
    #[inline]
    pub fn note(&mut self, queues: &[QueueAddr]) {
        for queue in queues.iter().map(|it| it.id()) {
            if self.has_more {
                return;
            } else if !self.first.contains(&queue) {
                self.has_more = self.first.len() == PUBLISHED_QUEUES_MAX;
                self.first.extend((!self.has_more).then_some(queue));
            }
        }
    }

    /// `None` if it is not known.
    pub fn includes(&self, queue: QueueId) -> Option<bool> {
        Some(self.first.contains(&queue)).filter(|&is_noted| is_noted || !self.has_more)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;

    #[test]
    fn a_queue_is_ruled_out_only_while_all_have_been_noted() {
        let (mut queues, last) = (PublishedQueues::default(), PUBLISHED_QUEUES_MAX as u64);
        let addr = |id| QueueAddr::new(ShardId(0), QueueId(id));
        (0..2 * last).for_each(|id| queues.note(&[addr(id % last)]));
        assert_eq!([0, last].map(|id| queues.includes(QueueId(id))), [Some(true), Some(false)]);
        queues.note(&[addr(last)]);
        assert_eq!([0, last].map(|id| queues.includes(QueueId(id))), [Some(true), None]);
    }
}
