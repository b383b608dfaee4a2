//! What a group's log records beside its queues' messages, so that a new leader can go on.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::ids::QueueId;
use crate::command::cluster::{Core, Progress};
use crate::topology::Topology;

/// What an entry of a group's log has beside its effects.
#[derive(Serialize, Deserialize)]
pub(super) struct Proposal {
    /// A copy applies it once it knows every queue that the leader knew. It must stay the first field.
    pub catalog_index: u64,
    /// On the clock of the effects' times.
    pub now_ms: u64,
    pub progress: Vec<(Core, Progress)>,
    /// The origins whose progress is no longer needed.
    pub gone: Vec<Core>,
    /// Auto-delete queues that have been given a consumer.
    pub consumed: Vec<QueueId>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    streams: BTreeMap<Core, Progress>,
    /// The auto-delete queues that have had a consumer. A restart of the whole cluster ends none of
    /// them, as that of a single broker does not. So this is forgotten once all streams have gone at once.
    consumed: BTreeSet<QueueId>,
}

impl Ledger {
    pub(super) fn apply(&mut self, Proposal { progress, gone, consumed, .. }: Proposal) {
        self.streams.retain(|origin, _| !gone.contains(origin));
        if self.streams.is_empty() {
            self.consumed.clear();
        }
        self.streams.extend(progress);
        self.consumed.extend(consumed);
    }

    pub(super) fn forget_deleted(&mut self, topology: &Topology) {
        self.consumed.retain(|&queue| topology.queue(queue).is_some());
    }

    pub(super) fn progress_of(&self, origin: Core) -> Progress {
        self.streams.get(&origin).cloned().unwrap_or_default()
    }

    pub(super) fn origins(&self) -> impl Iterator<Item = Core> {
        self.streams.keys().copied()
    }

    /// The queues that end if no consumer of theirs is left.
    pub(super) fn consumed(&self, serves: impl Fn(Core) -> bool) -> impl Iterator<Item = QueueId> {
        let has_lived_on = self.origins().any(serves);
        self.consumed.iter().copied().filter(move |_| has_lived_on)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{Incarnation, NodeId, ShardId};
    use crate::command::cluster::Process;

    fn origin(number: u64) -> Core {
        let process = Process { node: NodeId(number), incarnation: Incarnation(number) };
        Core { process, shard: ShardId(0) }
    }

    fn proposal(come: &[u64], gone: &[u64], consumed: &[QueueId]) -> Proposal {
        Proposal {
            catalog_index: 0,
            now_ms: 0,
            progress: come.iter().map(|&it| (origin(it), Progress::default())).collect(),
            gone: gone.iter().copied().map(origin).collect(),
            consumed: consumed.into(),
        }
    }

    #[test]
    fn that_a_queue_has_had_a_consumer_outlasts_a_rolling_restart_but_not_one_of_all_nodes() {
        let mut ledger = Ledger::default();
        ledger.apply(proposal(&[1, 2], &[], &[QueueId(7)]));
        ledger.apply(proposal(&[3], &[1], &[]));
        ledger.apply(proposal(&[4], &[2], &[]));
        assert_eq!(Vec::from_iter(ledger.consumed(|it| it == origin(4))), [QueueId(7)]);
        assert_eq!(ledger.consumed(|it| it == origin(5)).count(), 0);
        ledger.apply(proposal(&[5], &[3, 4], &[]));
        assert_eq!(ledger.consumed(|it| it == origin(5)).count(), 0);
    }
}
