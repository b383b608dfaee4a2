//! What the admin thread can ask of a shard or of one queue, and what it is told.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amqp::TableBuf;
use crate::ids::{ConnectionAddr, Name, QueueId};
use crate::message::Run;
use crate::stats::{Activity, ConnectionReport, ShardReport};

/// Takes an answer to the admin thread, which is no shard. Sending never blocks.
pub struct Slip<T>(pub Arc<dyn Fn(T) + Send + Sync>);

impl<T> Slip<T> {
    pub fn send(&self, answer: T) {
        self.0(answer);
    }
}

impl<T> Clone for Slip<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> std::fmt::Debug for Slip<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Slip")
    }
}

#[derive(Debug)]
pub enum Inquiry {
    Totals(Slip<ShardReport>),
    /// The first queues from this id on that have changed since they were last reported.
    Activity(QueueId, Slip<Activity>),
    /// The first connections from this slot on. None is the end.
    Connections(u32, Slip<Vec<ConnectionReport>>),
    Close {
        connection: ConnectionAddr,
        reason: Box<str>,
        /// Whether it was there.
        done: Slip<bool>,
    },
    /// The slips of these two are dropped if the queue is gone or stopped.
    Browse(QueueId, PageRequest, Slip<Page>),
    Redrive(QueueId, RedriveOrder, Slip<Option<RedriveProgress>>),
}

/// Where a message that a queue still has stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Ready,
    Unacked,
    /// Waiting for its time or for a retry, or on its way to another queue.
    Delayed,
}

#[derive(Clone, Copy, Debug)]
pub struct PageRequest {
    /// `None` is all.
    pub standing: Option<Standing>,
    pub offset: u64,
    pub count: usize,
}

#[derive(Debug, Default)]
pub struct Page {
    /// How many messages have the standing that was asked for.
    pub total: u64,
    pub items: Vec<Item>,
}

#[derive(Debug)]
pub struct Item {
    /// One message.
    pub run: Run,
    pub standing: Standing,
    pub redelivered: bool,
    pub age_ms: u64,
}

/// Which dead letters go back. The first three are compared with a message's latest death.
#[derive(Clone, Debug, Default)]
pub struct RedriveRequest {
    pub queue: Option<Name>,
    pub reason: Option<Name>,
    pub routing_key: Option<Name>,
    pub headers: TableBuf,
    pub count: Option<u64>,
    pub dry_run: bool,
    /// For a dry run, what each queue that has a length limit can still take.
    pub rooms: BTreeMap<Name, Room>,
}

/// How many more messages, and bytes of bodies, a queue's length limits let in.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub count: u64,
    pub body_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RedriveState {
    #[default]
    Running,
    Done,
    Cancelled,
    /// What it left behind lies in more pieces than a queue keeps track of.
    TooScattered,
}

#[derive(Clone, Debug, Default, Serialize)]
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

#[derive(Debug)]
pub enum RedriveOrder {
    Start(Box<RedriveRequest>),
    Report,
    Cancel,
}
