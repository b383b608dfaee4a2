//! What the admin thread can ask of a shard or of one queue, and what it is told.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cluster::LogPosition;
use crate::base::ids::{ConnectionAddr, ExchangeId, GroupId, Name, QueueId};
use crate::message::{Batch, TableBuf};
use crate::stats::{Activity, ConnectionReport, ShardReport};

/// Takes an answer to the admin thread, which is no shard. Sending never blocks.
pub struct Responder<T>(pub Arc<dyn Fn(T) + Send + Sync>);

impl<T> Responder<T> {
    pub fn send(&self, answer: T) {
        self.0(answer);
    }
}

impl<T> Clone for Responder<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> std::fmt::Debug for Responder<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Responder")
    }
}

#[derive(Debug)]
pub enum AdminRequest {
    Totals(Responder<ShardReport>),
    /// The first queues from this id on that have changed since they were last reported.
    Activity(QueueId, Responder<Activity>),
    /// The first connections from this slot on. None is the end.
    Connections(u32, Responder<Vec<ConnectionReport>>),
    /// Those of each replicated group that the shard has a copy of.
    LogPositions {
        /// If set, the shard's leaders propose nothing for this long. Zero ends an earlier pause.
        pause_ms: Option<u64>,
        responder: Responder<Vec<(GroupId, LogPosition)>>,
    },
    Close {
        connection: ConnectionAddr,
        reason: Box<str>,
        /// Whether it was there.
        done: Responder<bool>,
    },
    /// Opens a tap, or renews the one that has its id.
    Tap(Tap),
    /// The responders of these two are dropped if the queue is gone or stopped.
    Browse(QueueId, PageRequest, Responder<Page>),
    Redrive(QueueId, RedriveCommand, Responder<Option<RedriveProgress>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TapPoint {
    /// What is offered to the queue.
    Queue(QueueId),
    /// What clients publish, and queues dead-letter, to the exchange or through it.
    Exchange(ExchangeId),
}

/// Asks a shard for copies of some of the messages that pass a point.
#[derive(Clone, Debug)]
pub struct Tap {
    pub id: u64,
    pub point: TapPoint,
    /// The most messages in a second, and how much of each body. A rate of 0 ends the tap.
    pub rate: usize,
    pub body_max_bytes: usize,
    pub sink: Responder<Tapped>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tapped {
    /// One message, whose body may be cut.
    pub batch: Batch,
    /// The size of the whole body.
    pub body_bytes: usize,
    /// Whether its headers are left out, as they are too large.
    pub lacks_headers: bool,
    /// The time of day.
    pub at_ms: u64,
}

/// Where a message that a queue still has stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MessageState {
    Ready,
    Unacked,
    /// Waiting for its time or for a retry, or on its way to another queue.
    Delayed,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PageRequest {
    /// `None` is all.
    pub state: Option<MessageState>,
    pub offset: u64,
    pub count: usize,
    /// The page ends with the message that brings it to this size.
    pub bytes_max: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Page {
    /// How many messages have the state that was asked for.
    pub total: u64,
    pub items: Vec<BrowsedMessage>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BrowsedMessage {
    /// One message.
    pub batch: Batch,
    pub state: MessageState,
    pub redelivered: bool,
    pub age_ms: u64,
    /// What is left of its delay, or of its wait for a retry.
    pub due_in_ms: Option<u64>,
}

/// Which dead letters go back. The first three are compared with a message's latest death.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RedriveRequest {
    pub queue: Option<Name>,
    pub reason: Option<Name>,
    pub routing_key: Option<Name>,
    pub headers: TableBuf,
    pub count: Option<u64>,
    pub dry_run: bool,
    /// For a dry run, what each queue that has a length limit can still take.
    pub rooms: BTreeMap<Name, Headroom>,
}

/// How many more messages, and bytes of bodies, a queue's length limits let in.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Headroom {
    pub count: u64,
    pub body_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RedriveState {
    #[default]
    Running,
    Done,
    Cancelled,
    /// What it left behind lies in more pieces than a queue keeps track of.
    TooScattered,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RedriveProgress {
    pub state: RedriveState,
    pub dry_run: bool,
    /// How many messages were ready at the start. No later one is looked at.
    pub total: u64,
    pub examined: u64,
    pub matched: u64,
    pub moved: u64,
    /// Their queue is gone or has no room for them. They stay where they were. A dry run counts
    /// those that would find no room.
    pub failed: u64,
    /// How many have matched, by the queue in which they died.
    #[serde(skip)]
    pub targets: BTreeMap<Name, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RedriveCommand {
    Start(Box<RedriveRequest>),
    Report,
    Cancel,
}
