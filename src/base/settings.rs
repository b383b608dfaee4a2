//! What an operator can set, and the memory budgets that follow from it.

use super::limits::{
    CLIENTS_MIN_BYTES, CONNECTION_BYTES, DEFINITIONS_MAX_BYTES, KIB, LIGHT_READ_BYTES, MIB,
    SOCKET_BATCH_BYTES, TRACKING_MIN_BYTES, TURN_COMMANDS,
};
use super::shares::{Shares, Use};

/// What an operator can set. The defaults are RabbitMQ's where it has the setting.
#[derive(Clone, Debug)]
pub struct Settings {
    pub shards: u16,
    /// Whether shards poll instead of ever parking. It lowers latency, and takes their cores whole.
    pub busy_poll: bool,
    /// Whether a connection stays on its shard, even if the queue that it uses is on another.
    pub fixed_connections: bool,
    pub memory_limit_bytes: usize,
    /// What the program and its threads take of that. A simulation has neither.
    pub overhead_bytes: usize,
    /// Publishers are blocked while less than this is free.
    pub disk_floor_bytes: u64,
    pub frame_max: u32,
    pub channel_max: u16,
    /// The most connections that may be open. Memory and open files may allow fewer.
    pub connection_limit: Option<u64>,
    /// The prefetch of a consumer whose channel has set none. Zero is no limit.
    pub default_prefetch: u16,
    pub heartbeat_seconds: u16,
    pub message_max_bytes: usize,
    /// How long a delivery may stay unacknowledged. Zero is for ever.
    pub consumer_timeout_ms: u64,
    /// Whether guest may log in from other machines.
    pub admits_remote_guest: bool,
    /// Whether guest may do so even with its default password.
    pub admits_known_password: bool,
    /// Other users that may log in only from this machine.
    pub loopback_users: Vec<String>,
    /// If not, an AMQP client logs in only by its certificate.
    pub admits_amqp_passwords: bool,
    /// The node's name, such as `rabbit@mq1`.
    pub node: String,
    /// The vhost whose `amq.rabbitmq.event` gets the events of all. Without one there are none.
    pub event_vhost: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            shards: 1,
            busy_poll: false,
            fixed_connections: false,
            memory_limit_bytes: 1024 * MIB,
            overhead_bytes: 0,
            disk_floor_bytes: 50_000_000,
            frame_max: 131_072,
            channel_max: 2047,
            connection_limit: None,
            default_prefetch: 0,
            heartbeat_seconds: 60,
            message_max_bytes: 16 * MIB,
            consumer_timeout_ms: 30 * 60 * 1000,
            admits_remote_guest: false,
            admits_known_password: false,
            loopback_users: Vec::new(),
            admits_amqp_passwords: true,
            node: "rabbit@localhost".into(),
            event_vhost: None,
        }
    }
}

/// What one shard may hold, and the sizes that follow from the memory limit.
///
/// The first group follows the account, and so changes with what other shards hold.
#[derive(Clone, Debug)]
pub struct Budget {
    /// Queued messages beyond this are spilled, the largest queue's first.
    pub cache_bytes: usize,
    /// Beyond this, spilling has fallen behind, and publishers wait for it.
    pub cache_max_bytes: usize,
    /// Publishes that no queue has taken yet, of all connections.
    pub publishing_bytes: usize,
    /// Unfinished messages and open transactions, other than those that have a lease.
    pub staging_bytes: usize,
    /// What has been read for connections that are paused.
    pub input_bytes: usize,
    /// The windows of all consumers.
    pub delivering_bytes: usize,
    /// The replies and requests of clients that do not read.
    pub unread_bytes: usize,
    /// Direct replies that requesters have yet to read.
    pub direct_reply_bytes: usize,
    /// The records of unacknowledged deliveries.
    pub tracking_bytes: usize,
    /// Connections, channels and consumers.
    pub clients_bytes: usize,

    /// The most that is read from a socket at once. Any window can be passed by about this much.
    pub read_bytes: usize,
    /// A message of this size is large, and needs a lease. No batch grows beyond it.
    pub large_bytes: usize,
    /// Publishes that no queue has taken yet, of one connection.
    pub publish_window_bytes: usize,
    /// The unfinished messages and open transactions of one connection.
    pub connection_staging_bytes: usize,
    /// The window of one consumer, at most.
    pub consumer_window_bytes: usize,
    /// Dead letters and delayed messages on their way to other queues.
    pub forwarding_bytes: usize,
    /// A batch for more of the shard's queues than this is enqueued in this many each turn.
    pub fanout_queues: usize,
    /// Writes that wait for the disk, in the journal and again in segments.
    pub writing_bytes: usize,
    /// A queue with more than this in memory spills, whatever the shard has to spare.
    pub queue_bytes: usize,
    /// A journal file is retired at this size. Recovery reads about one for each shard.
    pub journal_bytes: usize,
    /// Disk space comes back in files of this size.
    pub segment_bytes: usize,
    /// A segment is written, indexed and read in extents of this size.
    pub extent_bytes: usize,
    /// Publishers are blocked while less than this is free.
    pub disk_floor_bytes: u64,
}

impl Budget {
    /// Sets what the shard may hold, from the limit that it has for each use.
    pub fn set_limits(&mut self, limit_bytes: impl Fn(Use) -> usize) {
        self.cache_max_bytes = limit_bytes(Use::Messages);
        self.cache_bytes = self.cache_max_bytes / 4 * 3;
        self.publishing_bytes = limit_bytes(Use::Publishing).min(32 * MIB);
        self.staging_bytes = limit_bytes(Use::Staging) / 2;
        self.input_bytes = limit_bytes(Use::Input) / 2;
        let output_bytes = limit_bytes(Use::Output);
        self.delivering_bytes = output_bytes / 2;
        self.direct_reply_bytes = output_bytes / 4;
        self.unread_bytes = output_bytes / 8;
        self.tracking_bytes = (limit_bytes(Use::Tracking) / 2).max(TRACKING_MIN_BYTES);
        self.clients_bytes = (limit_bytes(Use::Clients) / 4 * 3).max(CLIENTS_MIN_BYTES);
    }
}

impl Settings {
    pub fn shares(&self) -> Shares {
        Shares::new(self.memory_limit_bytes - self.overhead_bytes, self.message_max_bytes)
    }

    /// What queues, exchanges and bindings may take before more are refused.
    pub fn definitions_bytes(&self) -> usize {
        self.shares().bytes(Use::Definitions)
    }

    /// A larger import could not fit into that, and reading it takes several times its size.
    pub fn import_max_bytes(&self) -> usize {
        (self.definitions_bytes() / 4).min(DEFINITIONS_MAX_BYTES)
    }

    /// How much of its log each of a node's groups keeps. As much again may be on its way to followers.
    pub fn raft_tail_bytes(&self, groups: usize) -> usize {
        (super::shares::cluster_bytes(self.memory_limit_bytes) / 4 / groups.max(1))
            .clamp(8 * KIB, 32 * MIB)
    }

    /// So many have room for one channel each.
    pub fn connections_max(&self) -> usize {
        self.shares().bytes(Use::Clients) / (CONNECTION_BYTES + KIB)
    }

    pub fn budget(&self) -> Budget {
        let (shares, shards) = (self.shares(), usize::from(self.shards));
        let share = (shares.total_bytes() + shares.overdraft_bytes()) / shards;
        let buffers_bytes = shares.buffers_bytes() / shards;
        // A checkpoint copies a journal's messages, and must find room for that above the floor.
        let floor_share = (self.disk_floor_bytes / u64::from(self.shards)) as usize;
        let read_bytes = (share / 256).clamp(LIGHT_READ_BYTES, SOCKET_BATCH_BYTES);
        let mut budget = Budget {
            cache_bytes: 0,
            cache_max_bytes: 0,
            publishing_bytes: 0,
            staging_bytes: 0,
            input_bytes: 0,
            delivering_bytes: 0,
            unread_bytes: 0,
            direct_reply_bytes: 0,
            tracking_bytes: 0,
            clients_bytes: 0,
            read_bytes,
            large_bytes: 2 * read_bytes,
            publish_window_bytes: (share / 64).min(2 * MIB),
            connection_staging_bytes: shares.connection_staging_bytes(),
            consumer_window_bytes: (share / 64).min(MIB),
            forwarding_bytes: (buffers_bytes / 6).min(4 * MIB),
            fanout_queues: (share / (16 * KIB)).clamp(1, TURN_COMMANDS),
            writing_bytes: (buffers_bytes / 3).min(8 * MIB),
            queue_bytes: (share / 8).min(32 * MIB),
            journal_bytes: (share / 8).min(32 * MIB).min(floor_share.max(4 * MIB)),
            segment_bytes: (share / 4).min(16 * MIB).min(self.disk_floor_bytes as usize / 2),
            extent_bytes: (share / 64).min(read_bytes),
            disk_floor_bytes: self.disk_floor_bytes,
        };
        budget.set_limits(|usage| shares.bytes(usage) / shards);
        budget
    }
}
