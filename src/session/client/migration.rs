//! Moving a connection to the shard of the queue that it uses, so that its messages wake no other.
//!
//! A connection moves once at most, and only while no queue knows its address: before its first
//! consume or get, and when all that it has published has been taken. It needs the catalog's
//! permission, since only the catalog can keep the shards even.

use crate::base::ids::{QueueAddr, ShardId};
use crate::base::limits::MIGRATE_AFTER_ROUTES;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Undecided,
    /// Each of the messages or batches that it has routed so far went to this queue alone.
    PublishingTo {
        queue: QueueAddr,
        routes: u32,
    },
    Requested(ShardId),
    Allowed(ShardId),
    Arrived,
    Staying,
}

#[derive(Default)]
pub(super) struct Migration(State);

impl Migration {
    #[inline]
    pub(super) fn is_undecided(&self) -> bool {
        matches!(self.0, State::Undecided | State::PublishingTo { .. })
    }

    #[inline]
    pub(super) fn is_under_way(&self) -> bool {
        matches!(self.0, State::Requested(_) | State::Allowed(_))
    }

    pub(super) fn is_known_to_catalog(&self) -> bool {
        self.is_under_way() || self.0 == State::Arrived
    }

    #[inline]
    pub(super) fn destination(&self) -> Option<ShardId> {
        if let State::Allowed(shard) = self.0 { Some(shard) } else { None }
    }

    /// Takes note of a publish's queues. Returns the queue that it is time to move to.
    #[inline]
    pub(super) fn note_route(&mut self, queues: &[QueueAddr]) -> Option<QueueAddr> {
        self.0 = match (self.0, queues) {
            (State::Undecided, &[queue]) => State::PublishingTo { queue, routes: 1 },
            (State::PublishingTo { queue, routes }, &[same]) if same == queue => match routes {
                ..MIGRATE_AFTER_ROUTES => State::PublishingTo { queue, routes: routes + 1 },
                _ => return Some(queue),
            },
            (State::Undecided | State::PublishingTo { .. }, _) => State::Staying,
            _ => return None,
        };
        None
    }

    pub(super) fn request(&mut self, shard: ShardId) {
        assert!(self.is_undecided(), "a connection moves once");
        self.0 = State::Requested(shard);
    }

    /// Returns false if no request was waiting for the catalog's reply.
    pub(super) fn decide(&mut self, is_allowed: bool) -> bool {
        let State::Requested(shard) = self.0 else { return false };
        self.0 = if is_allowed { State::Allowed(shard) } else { State::Staying };
        true
    }

    pub(super) fn arrive(&mut self) {
        assert!(self.destination().is_some(), "a connection moves only when allowed");
        self.0 = State::Arrived;
    }

    pub(super) fn stay(&mut self) {
        self.0 = State::Staying;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::QueueId;

    #[test]
    fn a_publisher_moves_only_if_its_first_routes_all_lead_to_one_queue() {
        let [one, other] = [1, 2].map(|id| QueueAddr::new(ShardId(1), QueueId(id)));
        let [mut faithful, mut mixed] = [(); 2].map(|()| Migration::default());
        mixed.note_route(&[other]);
        for _ in 0..MIGRATE_AFTER_ROUTES {
            assert_eq!((faithful.note_route(&[one]), mixed.note_route(&[one])), (None, None));
        }
        assert_eq!((faithful.note_route(&[one]), mixed.note_route(&[one])), (Some(one), None));
    }
}
