//! The sums of what the shards report.

use crate::stats::{Counts, DeathCounts, Logins, ShardReport};

/// A counter of connections, channels or queues that were opened or closed, with its names
/// in the API and among the metrics.
pub(in crate::admin) struct Churn {
    pub field: &'static str,
    /// Without its prefix.
    pub metric: &'static str,
    pub help: &'static str,
    pub value: fn(&ShardReport) -> u64,
}

pub(in crate::admin) const CHURN: [Churn; 7] = [
    Churn {
        field: "connection_created",
        metric: "connections_opened",
        help: "Connections opened",
        value: |it| it.counters.connections_opened,
    },
    Churn {
        field: "connection_closed",
        metric: "connections_closed",
        help: "Connections closed",
        value: |it| it.connections_closed,
    },
    Churn {
        field: "channel_created",
        metric: "channels_opened",
        help: "Channels opened",
        value: |it| it.counters.channels_opened,
    },
    Churn {
        field: "channel_closed",
        metric: "channels_closed",
        help: "Channels closed",
        value: |it| it.channels_closed,
    },
    Churn {
        field: "queue_declared",
        metric: "queues_declared",
        help: "Declarations of queues",
        value: |it| it.counters.queues_declared,
    },
    Churn {
        field: "queue_created",
        metric: "queues_created",
        help: "Queues created",
        value: |it| it.counters.queues_created,
    },
    Churn {
        field: "queue_deleted",
        metric: "queues_deleted",
        help: "Queues deleted",
        value: |it| it.counters.queues_deleted,
    },
];

/// The counts of the whole broker, made from one report of each shard.
pub(in crate::admin) struct NodeTotals {
    shards: Vec<ShardReport>,
}

impl NodeTotals {
    pub(in crate::admin) fn new(shards: Vec<ShardReport>) -> Self {
        Self { shards }
    }

    pub(in crate::admin) fn shards(&self) -> &[ShardReport] {
        &self.shards
    }

    pub(in crate::admin) fn sum(&self, value: impl Fn(&ShardReport) -> u64) -> u64 {
        self.shards.iter().map(value).sum()
    }

    pub(in crate::admin) fn messages(&self) -> Counts {
        Counts(std::array::from_fn(|at| self.sum(|it| it.counters.messages.0[at])))
    }

    pub(in crate::admin) fn churn(&self) -> [u64; CHURN.len()] {
        CHURN.map(|it| self.sum(it.value))
    }

    pub(in crate::admin) fn deaths(&self) -> DeathCounts {
        let mut sum = DeathCounts::default();
        self.shards.iter().for_each(|it| sum += &it.counters.deaths);
        sum
    }

    pub(in crate::admin) fn logins(&self) -> Logins {
        Logins {
            succeeded: self.sum(|it| it.counters.logins.succeeded),
            failed: self.sum(|it| it.counters.logins.failed),
        }
    }

    /// Its connections, channels and consumers.
    pub(in crate::admin) fn clients(&self) -> [u64; 3] {
        [self.sum(|it| it.connections), self.sum(|it| it.channels), self.sum(|it| it.consumers)]
    }

    /// Why all publishers are blocked, if they are.
    pub(in crate::admin) fn alarm(&self) -> Option<String> {
        let cause = match self.is_disk_full() {
            true => "the disk is nearly full",
            false if self.is_index_full() => "the index of the stored messages fills its memory",
            false => return None,
        };
        Some(format!("{cause}, and publishers are blocked"))
    }

    pub(in crate::admin) fn is_index_full(&self) -> bool {
        self.shards.iter().any(|it| it.is_index_full)
    }

    pub(in crate::admin) fn is_disk_full(&self) -> bool {
        self.shards.iter().any(|it| it.is_disk_full)
    }
}
