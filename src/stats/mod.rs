//! What a shard counts, and the reports in which it tells the admin thread. Every counter is a
//! plain integer of its owner's, raised once for a batch.

mod backlog_time;
mod deaths;
mod published_queues;
mod unroutable;

use std::borrow::Cow;
use std::ops::{AddAssign, Index, IndexMut, SubAssign};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::backlog_time::BacklogTime;
pub use self::deaths::{DeadLetterStrategy, DeathCounts, Deaths};
pub use self::published_queues::PublishedQueues;
pub use self::unroutable::{Miss, Unroutable};
use crate::base::ids::{
    ConnectionAddr, ConsumerAddr, ExchangeId, GroupId, IdMap, Name, QueueId, SessionAddr, ShardId,
};
use crate::message::TableBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Publish,
    /// Published on a channel in confirm mode.
    PublishToConfirm,
    /// Answered with an ack or a nack.
    Confirm,
    /// A copy sent to a queue.
    Route,
    ReturnUnroutable,
    DropUnroutable,
    Deliver,
    DeliverNoAck,
    Get,
    GetNoAck,
    GetEmpty,
    Redeliver,
    Ack,
    /// Rejected or requeued.
    Reject,
}

pub const EVENTS: usize = Event::Reject as usize + 1;

/// Messages, by what happened to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts(pub [u64; EVENTS]);

impl Counts {
    /// `event` is one of the four ways in which a message leaves.
    #[inline]
    pub fn delivered(&mut self, event: Event, count: u32, redelivered: bool) {
        self[event] += u64::from(count);
        if redelivered {
            self[Event::Redeliver] += u64::from(count);
        }
    }
}

impl Index<Event> for Counts {
    type Output = u64;

    fn index(&self, event: Event) -> &u64 {
        &self.0[event as usize]
    }
}

impl IndexMut<Event> for Counts {
    #[inline]
    fn index_mut(&mut self, event: Event) -> &mut u64 {
        &mut self.0[event as usize]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum += more);
    }
}

impl SubAssign for Counts {
    fn sub_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, less)| *sum -= less);
    }
}

/// RabbitMQ's bounds for the size of a body.
pub const SIZE_BOUNDS_BYTES: [u64; 8] =
    [100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000];
pub const SYNC_BOUNDS_MICROS: [u64; 8] = [100, 300, 1000, 3000, 10_000, 30_000, 100_000, 1_000_000];
/// From a millisecond to a day.
pub const WAIT_BOUNDS_MS: [u64; 19] = [
    1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000, 900_000,
    3_600_000, 21_600_000, 86_400_000,
];

/// How long messages had been in a queue when it delivered them.
pub type QueueTimes = Histogram<{ WAIT_BOUNDS_MS.len() + 1 }>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(bound(
    serialize = "[u64; BUCKETS]: Serialize",
    deserialize = "[u64; BUCKETS]: Deserialize<'de>"
))]
pub struct Histogram<const BUCKETS: usize = 9> {
    /// One bucket for each bound, and one for the values above them all.
    pub buckets: [u64; BUCKETS],
    pub sum: u64,
}

impl<const BUCKETS: usize> Default for Histogram<BUCKETS> {
    fn default() -> Self {
        Self { buckets: [0; BUCKETS], sum: 0 }
    }
}

impl<const BUCKETS: usize> Histogram<BUCKETS> {
    /// Adds what another histogram has counted between two snapshots of it.
    pub fn add_growth(&mut self, before: &Self, after: &Self) {
        (0..BUCKETS).for_each(|at| self.buckets[at] += after.buckets[at] - before.buckets[at]);
        self.sum = self.sum.saturating_add(after.sum - before.sum);
    }

    /// Counts `count` values that add up to `sum`, each as their mean.
    #[inline]
    pub fn add(&mut self, bounds: &[u64], count: u64, sum: u64) {
        self.buckets[bounds.iter().take_while(|&&bound| bound * count < sum).count()] += count;
        self.sum = self.sum.saturating_add(sum);
    }
}

/// What a shard has counted since it started.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// In a shard, this counts only the channels that have ended. A report adds the open ones.
    pub messages: Counts,
    pub sizes: Histogram,
    pub syncs: Histogram,
    pub deaths: DeathCounts,
    pub logins: Logins,
    pub socket_bytes: SocketBytes,
    pub connections_opened: u64,
    pub channels_opened: u64,
    pub queues_declared: u64,
    pub queues_created: u64,
    pub queues_deleted: u64,
    /// How many commands went to other shards, and in how many envelopes.
    pub commands_sent: u64,
    pub envelopes_sent: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Logins {
    pub succeeded: u64,
    pub failed: u64,
}

impl Logins {
    pub fn note(&mut self, has_succeeded: bool) {
        *if has_succeeded { &mut self.succeeded } else { &mut self.failed } += 1;
    }
}

/// What became of the messages that were published to an exchange since the last report.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExchangeCount {
    pub published: u64,
    /// The copies that went to queues.
    pub routed: u64,
    /// Those that came on a channel in confirm mode.
    pub to_confirm: u64,
    /// These two reached no queue.
    pub returned: u64,
    pub dropped: u64,
}

pub type ExchangeCounts = IdMap<ExchangeId, ExchangeCount>;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SocketBytes {
    pub read: u64,
    pub written: u64,
}

#[derive(Clone, Debug, Default)]
pub struct ShardReport {
    pub counters: Counters,
    pub connections: u64,
    pub channels: u64,
    pub channel_load: ChannelLoad,
    pub connections_closed: u64,
    pub channels_closed: u64,
    pub publishers: u64,
    pub consumers: u64,
    pub dropped_replies: u64,
    pub dropped_dead_letters: u64,
    /// Traces and events for which there was no room.
    pub dropped_notices: u64,
    /// Bytes, by what holds them.
    pub memory: [(&'static str, usize); crate::base::memory::Use::COUNT],
    pub is_disk_full: bool,
    pub is_index_full: bool,
    pub storage_quotas: Vec<StorageQuotaReport>,
    /// The CPU time of the shard's thread. The runtime fills it in.
    pub busy: Duration,
}

/// A vhost that has a `max-stored-bytes`.
#[derive(Clone, Debug)]
pub struct StorageQuotaReport {
    pub vhost: Name,
    pub limit_bytes: u64,
    pub stored_bytes: u64,
    pub is_blocked: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub ready: u64,
    pub ready_bytes: u64,
    pub unacked: u64,
    pub unacked_bytes: u64,
    /// Waiting for a retry, or on their way to a dead-letter exchange.
    pub delayed: u64,
    pub delayed_bytes: u64,
    pub persistent: u64,
    pub persistent_bytes: u64,
    /// The messages that have not spilled, the ready ones among them, and about what their bodies take.
    pub in_memory: u64,
    pub ready_in_memory: u64,
    pub in_memory_bytes: u64,
    pub consumers: u64,
    /// Set only for a queue with a single active consumer.
    pub active_consumer: Option<ConsumerAddr>,
    pub is_damaged: bool,
    /// When the oldest message came.
    pub oldest_ms: Option<u64>,
    /// That message's `timestamp` property.
    pub head_timestamp: Option<u64>,
    pub backlog_time: BacklogTime,
    pub counts: Counts,
}

impl QueueReport {
    /// All that the queue holds. As in RabbitMQ, that is more than the ready and unacknowledged ones.
    pub fn messages(&self) -> u64 {
        self.ready + self.unacked + self.delayed
    }

    pub fn message_bytes(&self) -> u64 {
        self.ready_bytes + self.unacked_bytes + self.delayed_bytes
    }

    pub fn unacked_in_memory(&self) -> u64 {
        (self.in_memory - self.ready_in_memory).min(self.unacked)
    }
}

/// A part of what has changed on a shard since its last report.
#[derive(Debug, Default)]
pub struct Activity {
    pub queues: Vec<(QueueId, QueueReport)>,
    /// For each of `queues` that has delivered messages.
    pub waits: Vec<(QueueId, QueueTimes)>,
    /// Whether some queues must read from disk to learn when their oldest message came.
    pub lacks_oldest_times: bool,
    pub exchanges: ExchangeCounts,
    pub unroutable: Unroutable,
    /// The replicated groups whose queues the shard runs, each with the number of its reign.
    pub reigns: Vec<(GroupId, u64)>,
    pub now_ms: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectionReport {
    pub addr: ConnectionAddr,
    pub peer: crate::base::peer::Peer,
    pub user: Name,
    pub vhost: Name,
    pub mechanism: Name,
    pub client_properties: TableBuf,
    pub since_ms: u64,
    pub frame_max: usize,
    pub channel_max: u16,
    pub heartbeat_seconds: u64,
    /// RabbitMQ's word: `running`, `flow`, `blocking` or `blocked`.
    pub state: Cow<'static, str>,
    pub bytes: SocketBytes,
    pub channels: Vec<ChannelReport>,
}

impl ConnectionReport {
    pub fn name(&self) -> String {
        self.peer.connection_name().to_string()
    }

    /// Gives it the addresses under which another node knows it.
    pub fn readdress(&mut self, shard: ShardId) {
        self.addr.shard = shard;
        for channel in &mut self.channels {
            channel.addr = channel.addr.on(shard);
            channel.consumers.iter_mut().for_each(|it| it.addr.session = channel.addr);
        }
    }

    pub fn channel_name(&self, channel: &ChannelReport) -> String {
        format!("{} ({})", self.name(), channel.addr.number)
    }
}

/// What a channel has under way, or several have together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ChannelLoad {
    pub consumers: u64,
    pub unacked: u64,
    pub unconfirmed: u64,
    /// These two are in its open transaction.
    pub uncommitted_publishes: u64,
    pub uncommitted_settlements: u64,
    pub prefetch: u64,
    pub shared_prefetch: u64,
}

impl AddAssign for ChannelLoad {
    fn add_assign(&mut self, other: Self) {
        self.consumers += other.consumers;
        self.unacked += other.unacked;
        self.unconfirmed += other.unconfirmed;
        self.uncommitted_publishes += other.uncommitted_publishes;
        self.uncommitted_settlements += other.uncommitted_settlements;
        self.prefetch += other.prefetch;
        self.shared_prefetch += other.shared_prefetch;
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChannelReport {
    pub addr: SessionAddr,
    pub confirms: bool,
    pub is_transactional: bool,
    pub load: ChannelLoad,
    pub counts: Counts,
    pub consumers: Vec<ConsumerReport>,
    pub published_queues: PublishedQueues,
    /// That of its latest publish.
    pub exchange: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ConsumerReport {
    pub addr: ConsumerAddr,
    pub tag: Name,
    pub queue: QueueId,
    pub queue_name: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub timeout_ms: u64,
    pub arguments: TableBuf,
    pub held: Held,
}

/// The deliveries that a consumer has not settled.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Held {
    pub count: u64,
    /// How long ago the first of them was delivered.
    pub longest_ms: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_count_in_the_first_bucket_whose_bound_their_mean_does_not_exceed() {
        let mut histogram = Histogram::<3>::default();
        for (count, sum) in [(2, 20), (4, 41), (1, 101)] {
            histogram.add(&[10, 100], count, sum);
        }
        assert_eq!((histogram.buckets, histogram.sum), ([2, 4, 1], 162));
    }
}
