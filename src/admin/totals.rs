//! The sums of what the shards report.

use crate::stats::{Counts, ShardReport};

/// A count of things that come and go, with its names in the API and among the metrics.
pub(super) struct Churn {
    pub field: &'static str,
    pub metric: &'static str,
    pub help: &'static str,
    pub figure: fn(&ShardReport) -> u64,
}

pub(super) const CHURN: [Churn; 7] = [
    Churn {
        field: "connection_created",
        metric: "rabbitmq_connections_opened",
        help: "Connections opened",
        figure: |it| it.counters.connections_opened,
    },
    Churn {
        field: "connection_closed",
        metric: "rabbitmq_connections_closed",
        help: "Connections closed",
        figure: |it| it.connections_closed,
    },
    Churn {
        field: "channel_created",
        metric: "rabbitmq_channels_opened",
        help: "Channels opened",
        figure: |it| it.counters.channels_opened,
    },
    Churn {
        field: "channel_closed",
        metric: "rabbitmq_channels_closed",
        help: "Channels closed",
        figure: |it| it.channels_closed,
    },
    Churn {
        field: "queue_declared",
        metric: "rabbitmq_queues_declared",
        help: "Declarations of queues",
        figure: |it| it.counters.queues_declared,
    },
    Churn {
        field: "queue_created",
        metric: "rabbitmq_queues_created",
        help: "Queues created",
        figure: |it| it.counters.queues_created,
    },
    Churn {
        field: "queue_deleted",
        metric: "rabbitmq_queues_deleted",
        help: "Queues deleted",
        figure: |it| it.counters.queues_deleted,
    },
];

/// Each shard's.
pub(super) struct Totals(pub Vec<ShardReport>);

impl Totals {
    pub(super) fn sum(&self, figure: impl Fn(&ShardReport) -> u64) -> u64 {
        self.0.iter().map(figure).sum()
    }

    pub(super) fn messages(&self) -> Counts {
        Counts(std::array::from_fn(|at| self.sum(|it| it.counters.messages.0[at])))
    }

    pub(super) fn churn(&self) -> [u64; CHURN.len()] {
        CHURN.map(|it| self.sum(it.figure))
    }

    pub(super) fn is_disk_full(&self) -> bool {
        self.0.iter().any(|it| it.is_disk_full)
    }
}
