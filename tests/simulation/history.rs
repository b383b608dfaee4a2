//! All that clients have done and seen, in one order, for the checker to examine at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use leveret::command::cluster::Process;
use leveret::store::FileName;

#[derive(Clone, Copy, Debug, Default)]
pub struct Timestamp {
    /// A serial number, which orders all timestamps of a run.
    pub tick: u64,
    /// How often the broker had exited before.
    pub incarnation: usize,
    /// The broker's time. A restart can set it back.
    pub ms: u64,
    /// True time.
    pub elapsed_ms: u64,
}

impl Timestamp {
    pub fn ms_since(self, earlier: Self) -> u64 {
        self.elapsed_ms - earlier.elapsed_ms
    }
}

/// How an incarnation of the broker has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Clean,
    /// A clean stop whose grace period ended while messages were still on their way between queues.
    Slow,
    Crash,
}

/// What a publisher has heard about its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Confirm {
    /// The message's channel is not in confirm mode.
    #[default]
    NotRequested,
    Pending,
    /// Confirmed or committed.
    Ack,
    Nack,
    /// In a transaction for which no commit was sent.
    Uncommitted,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The queues of the plan that the message is routed to.
    pub queues: BTreeSet<usize>,
    pub persistent: bool,
    pub priority: u8,
    pub ttl_ms: Option<u64>,
    pub delay_ms: Option<u64>,
    /// The value of its deduplication header.
    pub dedup_id: Option<u64>,
    pub filter_value: Option<&'static str>,
    pub padding_bytes: usize,
    pub mandatory: bool,
    /// Whether it goes to queues outside the plan, of which its publisher keeps track.
    pub is_outside_plan: bool,
    /// Whether one of those queues has a length limit.
    pub may_be_refused: bool,
    pub channel: usize,
    pub sent: Timestamp,
    pub confirm: Confirm,
    pub answered: Timestamp,
    pub was_returned: bool,
}

impl Message {
    pub fn body(&self, id: usize) -> Vec<u8> {
        let mut body = (id as u32).to_be_bytes().to_vec();
        body.resize(4 + self.padding_bytes, id as u8 | 1);
        body
    }
}

pub fn id_of(body: &[u8]) -> usize {
    u32::from_be_bytes(*body.first_chunk().expect("a body has an id")) as usize
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ack,
    Requeue,
    Discard,
}

#[derive(Debug)]
pub struct Delivery {
    pub message: usize,
    pub subscription: usize,
    pub redelivered: bool,
    pub at: Timestamp,
    pub settled: Option<(Timestamp, Outcome)>,
    /// Whether `tx.commit-ok` has covered the settlement.
    pub is_committed: bool,
    /// The messages that were published in the transaction that settled it.
    pub relayed: Vec<usize>,
    /// Whether it was settled by `basic.reject`, which counts as a failure.
    pub is_failure: bool,
    pub offset: Option<i64>,
    pub death: Option<String>,
}

/// A durable queue that a race has asked to delete, and its persistent messages.
#[derive(Clone, Copy)]
pub struct EndingQueue {
    /// How many were rejected before the delete.
    pub rejected: usize,
    /// How many others were confirmed, and not returned.
    pub confirmed: usize,
}

/// A consumer, or one `basic.get`.
#[derive(Debug, Default)]
pub struct Subscription {
    /// `None` for a queue outside the plan.
    pub queue: Option<usize>,
    pub channel: usize,
    pub no_ack: bool,
    pub is_exclusive: bool,
    pub prefetch: u16,
    /// The shortest time limit that its deliveries may have, other than the broker's own.
    pub timeout_ms: Option<u64>,
    /// Of a stream: the offset that it asked for, the value that it wants, and whether it also
    /// wants messages that have none.
    pub offset: Option<i64>,
    pub filter: Option<(&'static str, bool)>,
    /// Whether this consumer is sent all that the queue has, while no other has any of it unacked.
    pub is_only_consumer: bool,
    pub is_get: bool,
    pub asked: Timestamp,
    pub granted_tick: Option<u64>,
    pub cancelled_tick: Option<u64>,
}

impl Subscription {
    pub fn wants(&self, message: &Message) -> bool {
        self.filter.is_none_or(|(wanted, unfiltered)| {
            message.filter_value.map_or(unfiltered, |value| value == wanted)
        })
    }
}

/// A request that removes a queue's messages.
#[derive(Debug)]
pub struct Purge {
    pub queue: usize,
    pub asked: Timestamp,
    pub answered_tick: Option<u64>,
    /// The messages that the request is known to have removed, once it is answered.
    pub removed: BTreeSet<usize>,
    /// The messages that its channel had not acknowledged, which go with a queue that is deleted.
    pub unacked: BTreeSet<usize>,
}

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    pub deliveries: Vec<Delivery>,
    pub subscriptions: Vec<Subscription>,
    pub purges: Vec<Purge>,
    /// The messages whose last byte a socket has taken, each with its consumer, or `None` for a get.
    pub written: BTreeSet<(usize, Option<usize>)>,
    /// The ticks between which the one queue with `has_policy` may have had its policy.
    pub policy_periods: Vec<Range<u64>>,
    /// For each channel, the tick of the last request that the broker answered. The channel was
    /// open until then, and the broker has acted on all that was sent on it before.
    pub open_until: Vec<u64>,
    pub exits: Vec<Exit>,
    /// In a cluster: the process of each channel.
    pub processes: Vec<Option<Process>>,
    pub lost_processes: usize,
    /// The ticks at which a node's process has ended, or been dropped.
    pub loss_ticks: Vec<u64>,
    /// The same for the process that had a queue's only copy, with that queue.
    pub lost_homes: Vec<(usize, u64)>,
    /// Whether replicated queues have had no leader for so long that they refused publishes.
    pub has_lacked_leader: bool,
    /// It rises when a leader in a cluster gives up its group.
    pub resignations: u64,
    /// Whether each queue was last known to be declared or deleted. None while that is in doubt.
    pub exists: BTreeMap<usize, bool>,
    /// Whether the whole plan has been declared at least once, and whether in this incarnation.
    pub is_declared: bool,
    pub is_set_up: bool,
    /// The names that races may have given to queues, and those among them of exclusive queues.
    pub race_queues: Vec<String>,
    pub exclusive_queues: Vec<String>,
    pub ending_queues: BTreeMap<String, EndingQueue>,
    pub vhosts: Vec<String>,
    pub flipped: Option<(FileName, u64)>,
    /// The queues that the broker has reported as stopped by that bit.
    pub damaged: BTreeSet<usize>,
    /// Whether the disk has been full, or has refused writes.
    pub disk_has_failed: bool,
    /// Whether the vhost of the plan may have had a `max-stored-bytes`.
    pub has_had_quota: bool,
    /// Whether the index of a backlog has taken all the memory that it may have.
    pub has_index_filled_memory: bool,
    pub last_delivery_at: u64,
    /// A checksum of every byte that clients have read, and of when they read it.
    pub digest: u32,
}
