//! How soon a replica speaks, and how long it waits for a leader.

/// See [`Patience`].
const PATIENCE_MS: u64 = 400;
const PATIENCE_STEP_MS: u64 = 100;
const PATIENCE_MAX_MS: u64 = 1500;

/// How closely the replicas of a group watch each other.
#[derive(Clone, Copy)]
pub struct Pace {
    pub(super) heartbeat_ms: u64,
    /// A follower waits out its loyalty, and then between this and as long again.
    pub(super) election_ms: u64,
    /// A voter that has heard from its leader votes for no other for this long, unless that is dead
    /// or hands over.
    pub loyalty_ms: u64,
    /// A leader that has not heard from a majority for this long ends its reign.
    pub(super) unbacked_ms: u64,
}

impl Pace {
    /// For the group that must find out by itself that a node has failed.
    pub const BRISK: Self =
        Self { heartbeat_ms: 150, election_ms: 200, loyalty_ms: 500, unbacked_ms: 1000 };
    /// For the many that are told, by `Replica::note_dead` and `Replica::seek_leader`. Their
    /// heartbeats would be most of what an idle node does.
    pub const CALM: Self =
        Self { heartbeat_ms: 1000, election_ms: 2000, loyalty_ms: 3000, unbacked_ms: 3000 };
}

/// The silence after which a replica that seeks a leader stands for election. It is short after a
/// start, and grows with each try, so that an election on a slow disk comes to an end.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    since_ms: u64,
    least_ms: u64,
    /// Up to as long again, so that two replicas seldom stand at once.
    for_ms: u64,
}

impl Patience {
    pub(super) fn first(has_heard_leader: bool, now_ms: u64, random: u64) -> Self {
        Self::new(if has_heard_leader { PATIENCE_MS } else { PATIENCE_STEP_MS }, now_ms, random)
    }

    pub(super) fn next(self, now_ms: u64, random: u64) -> Self {
        Self::new((self.least_ms + PATIENCE_STEP_MS).min(PATIENCE_MAX_MS), now_ms, random)
    }

    fn new(least_ms: u64, since_ms: u64, random: u64) -> Self {
        Self { since_ms, least_ms, for_ms: least_ms + random % least_ms }
    }

    pub(super) fn is_over(self, leader_heard_ms: Option<u64>, now_ms: u64) -> bool {
        now_ms >= self.since_ms.max(leader_heard_ms.unwrap_or(0)) + self.for_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_begins_anew_with_a_leaders_call_and_grows_with_each_try() {
        let first = Patience::first(true, 1000, 0);
        assert!(first.is_over(None, 1400) && !first.is_over(Some(1001), 1400));
        assert!(!first.next(1000, 0).is_over(None, 1400));
    }
}
