//! What the admin thread knows of the broker: its own copy of the topology, and the statistics
//! that the shards report.

mod change_log;
mod connection_index;
mod db;
mod exchange_stats;
mod history;
mod message_stats;
mod node_totals;
mod peer_figures;
mod queue_stats;
mod rates;
mod samples;
mod series;
mod storage_quotas;
pub(super) mod time_in_queue;

pub(super) use self::connection_index::{ConnectionIndex, ConnectionKey, count_with_key};
pub(super) use self::db::{DEPTH_FIELDS, ManagementDb};
use self::exchange_stats::EXCHANGE_FIELDS;
pub(super) use self::history::{RESOURCE_FIELDS, Subject};
pub(super) use self::message_stats::{DELIVERIES, MessageStats, sum};
pub(super) use self::node_totals::{CHURN, NodeTotals};
pub(super) use self::peer_figures::{Changes, Summary};
pub(super) use self::queue_stats::{Depth, QueueStats};
pub(super) use self::rates::{Rate, RateCounters, rounded};
pub(super) use self::samples::Sampling;
pub(super) use self::series::RETENTION_S;
pub(super) use self::storage_quotas::{StorageQuotas, storage_quotas};
