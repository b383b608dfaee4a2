//! What nodes say to each other, and what a node's catalog tells its shards of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    DirectReplyAddr, Enqueue, Holdings, Publisher, Receipt, Subscription, ToQueue, ToSession,
};
use crate::base::ids::{
    ConsumerAddr, GroupId, Incarnation, LaneId, Name, NodeId, QueueId, SessionAddr, ShardId,
    Version,
};
use crate::base::ranges::Ranges;
use crate::message::Batch;
use crate::raft::{self, Reign};
use crate::store::{Effects, LogKey};
use crate::topology::StreamOffset;
use crate::topology::roster::Roster;

/// One process of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Process {
    pub node: NodeId,
    pub incarnation: Incarnation,
}

impl Process {
    pub fn serves_in(self, roster: &Roster) -> bool {
        roster.serving(self.node) == Some(self.incarnation)
    }

    pub fn all_serving(roster: &Roster) -> impl Iterator<Item = Self> {
        roster.serving_nodes().map(|(node, incarnation)| Self { node, incarnation })
    }
}

/// What a node's links tell its catalog.
#[derive(Debug)]
pub enum LinkEvent {
    Up(Process),
    /// Packets may have been lost. With `is_dead`, the process is known to have ended.
    Down {
        process: Process,
        is_dead: bool,
    },
    Received(Process, CatalogPacket),
}

/// One shard of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Core {
    pub process: Process,
    pub shard: ShardId,
}

impl Core {
    pub fn all_serving(roster: &Roster) -> impl Iterator<Item = Self> {
        Process::all_serving(roster).flat_map(|process| {
            let shards = (0..roster.nodes[&process.node].cores).map(ShardId);
            shards.map(move |shard| Self { process, shard })
        })
    }
}

/// How a packet travels to another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// These two may lose packets, and each keeps the order of the others.
    Control(NodeId),
    Bulk(NodeId),
    /// Once and in order, for as long as both processes serve.
    Reliable(Process),
}

impl Route {
    pub fn of_raft(to: NodeId, message: &raft::Message) -> Self {
        if message.is_bulk() { Self::Bulk(to) } else { Self::Control(to) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Packet {
    Catalog(CatalogPacket),
    Raft(GroupId, raft::Message),
    Shard(ShardPacket),
    /// From one admin thread to another.
    Admin(Bytes),
}

impl Packet {
    /// The shard that it is for, on a node with so many. `None` is the catalog or the admin thread.
    pub fn shard_among(&self, shards: u16) -> Option<ShardId> {
        match self {
            Self::Catalog(_) | Self::Admin(_) => None,
            Self::Shard(ShardPacket { to: Some(shard), .. }) => Some(ShardId(shard.0 % shards)),
            Self::Raft(group, _) | Self::Shard(ShardPacket { group, .. }) => {
                Some(group.shard_among(shards))
            }
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CatalogPacket {
    Status(Box<Status>),
    /// The leader's answer to a status. The lease counts from `sent_ms` of that, once the node has
    /// applied the catalog up to `index`.
    Lease {
        to: Incarnation,
        reign: Reign,
        sent_ms: u64,
        index: u64,
    },
    /// The leader does not admit the node, for this reason.
    Refusal {
        to: Incarnation,
        reason: String,
    },
    /// A process numbers its requests from one.
    Request {
        number: u64,
        request: Bytes,
    },
    Raft(raft::Message),
    /// What these now have on the sender.
    Usage(Vec<(Holder, Usage)>),
}

/// What a shard or a node lacks for more messages. The first two block the publishers of all nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarms {
    pub is_disk_full: bool,
    pub is_index_full: bool,
    /// See [`crate::store::Store::is_choked`].
    pub is_choked: bool,
    pub is_out_of_room: bool,
}

impl FromIterator<Self> for Alarms {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        all.into_iter().fold(Self::default(), |a, b| Self {
            is_disk_full: a.is_disk_full || b.is_disk_full,
            is_index_full: a.is_index_full || b.is_index_full,
            is_choked: a.is_choked || b.is_choked,
            is_out_of_room: a.is_out_of_room || b.is_out_of_room,
        })
    }
}

impl Alarms {
    /// Whether leaders wait for the choked among these nodes. One that is out of room may never
    /// recover by itself, so a majority goes on without it.
    pub fn is_cluster_choked(nodes: impl Iterator<Item = Self> + Clone) -> bool {
        let mut choked = nodes.clone().filter(|it| it.is_choked);
        2 * choked.clone().count() >= nodes.count() || choked.any(|it| !it.is_out_of_room)
    }
}

/// What each node tells all others, five times a second and whenever it has applied a change or
/// hears other nodes than before.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub address: String,
    pub cores: u16,
    /// See [`Roster::id`]. `None` until the node belongs to a cluster.
    pub cluster: Option<u64>,
    /// The address of the catalog's leader, while the sender knows that a majority backs it.
    pub leader_address: Option<String>,
    /// Whether its folder was a single broker's.
    pub has_data: bool,
    /// How far all its shards have applied the catalog.
    pub applied_index: u64,
    /// The nodes that it hears from.
    pub heard: BTreeSet<NodeId>,
    pub alarms: Alarms,
    /// The replicated groups that it leads.
    pub groups: Vec<GroupStatus>,
    /// The replicated groups in whose copy it has found damage.
    pub damaged: Vec<GroupId>,
    /// That of its folder. It rises while the node stores anything.
    pub generation: u64,
    /// Those whose folder has a lower generation than their node once had.
    pub outdated: Vec<Process>,
    pub sent_ms: u64,
}

/// Whose connections a limit counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    User(Name),
    Vhost(Name),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub connections: u64,
    pub channels: u64,
}

/// What a shard tells its catalog of its copies of replicated groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupReport {
    pub led: Vec<GroupStatus>,
    pub damaged: Vec<GroupId>,
    /// The sum of the indexes to which it has applied them.
    pub applied_entries: u64,
}

/// The indexes of two entries in one copy of a group's log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogPosition {
    pub applied: u64,
    /// It may not be committed.
    pub last: u64,
}

/// What a replicated group's leader says of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupStatus {
    pub id: GroupId,
    pub reign: Reign,
    /// Whether its queues run.
    pub is_serving: bool,
    pub voters: Vec<NodeId>,
    /// The voters that the leader reaches and that are up to date.
    pub online: Vec<NodeId>,
    /// Set if Raft has just the members that the roster asks for in this epoch, and the roster has yet to say so.
    pub settled_epoch: Option<u32>,
}

/// An operator's change to the roster. Nodes go by their names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeEdit {
    Drain(String),
    /// The node's queues with one copy are deleted with it.
    Remove(String),
    /// Ends every drain, and evens out copies and leads.
    Rebalance,
    /// Ends one drain.
    Revive(String),
}

/// The whole cluster, as one node sees it.
#[derive(Clone, Debug)]
pub struct Overview {
    pub own: Process,
    /// Whether this node holds a lease.
    pub is_serving: bool,
    pub roster: Arc<Roster>,
    pub catalog_leader: Option<NodeId>,
    pub catalog_voters: Vec<NodeId>,
    /// Those that it hears from, itself included.
    pub statuses: Vec<(Process, Status)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShardPacket {
    pub group: GroupId,
    pub from: ShardId,
    /// `None` is the shard that has the node's copy of the group.
    pub to: Option<ShardId>,
    /// It waits until its receiver has applied the catalog this far.
    pub catalog_index: u64,
    pub sent_ms: u64,
    pub body: Body,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Body {
    ToHost(Reign, ToHost),
    ToOrigin(Reign, ToOrigin),
    /// With the transfer's id.
    Transfer(u64, TransferStep),
    /// What the sender's queues hold in a vhost that has a quota.
    StoredBytes(Name, Holdings),
}

/// From the shard of some sessions to the shard that runs a group's queues.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// Answers an invitation, with what its sessions have of the group's queues.
    Attach(Vec<Claim>),
    /// The next inputs. The origin has the receipts of all inputs below `collected`.
    Inputs {
        inputs: Vec<Input>,
        collected: u64,
    },
    Imported(Imported),
}

/// So many more deliveries have found room on the origin's node. The host's own node counts no small ones.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Imported {
    pub small_count: usize,
    pub large_count: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToOrigin {
    /// The sender now runs the group's queues.
    Invite(Progress),
    /// The inputs up to `position` have taken effect for good, and these have followed.
    Outputs { position: u64, outputs: Vec<Output> },
    /// The sender is about to hand over. It is to get only what queues send on, so that those come to rest.
    WindDown,
    /// The sender no longer runs them.
    Resign,
}

/// How far a group has come with one stream. Its log records this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// How many of the stream's inputs have been handled.
    pub position: u64,
    /// The batches among those that were not simply taken, by their numbers. `None` has had no receipt.
    pub exceptions: BTreeMap<u64, Option<Receipt>>,
}

/// A command for a group's queues, or for a session on the core that the group stands for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Enqueue(Enqueue),
    Queue(QueueId, ToQueue),
    DirectReply {
        to: DirectReplyAddr,
        batch: Batch,
        publisher: Publisher,
    },
    FindRequester {
        requester: DirectReplyAddr,
        asker: SessionAddr,
    },
    /// The origin has heard that it has a consumer of this auto-delete queue, and so would claim that.
    Consuming(QueueId),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    Session(SessionAddr, ToSession),
    /// The same for a delivery that the host counts as a large message.
    Large(SessionAddr, ToSession),
    /// Its id is the number of the input.
    Receipt(Receipt),
    Window(Publisher, usize),
    /// A consumer has been added. A later leader must know this of it.
    Subscribed {
        queue: QueueId,
        consumer: ConsumerAddr,
        seniority: Seniority,
        offset: StreamOffset,
    },
}

/// The order in which a group's consumers have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seniority(pub Reign, pub u64);

/// Something that a session has of a queue.
#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    pub queue: QueueId,
    pub session: SessionAddr,
    pub claimed: Claimed,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Claimed {
    Consumer(ConsumerState),
    /// They are unacknowledged.
    Deliveries {
        lane: LaneId,
        seqs: Ranges,
        body_bytes: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerState {
    pub terms: Subscription,
    pub seniority: Seniority,
    pub unacked: u64,
    pub window_bytes: i64,
}

/// How a leader brings a copy up to date that its log no longer reaches.
#[derive(Debug, Serialize, Deserialize)]
pub enum TransferStep {
    Begin,
    /// The follower has had each log's messages below this number.
    Known(BTreeMap<LogKey, u64>),
    Part(Effects),
    /// The follower has synced the oldest part that it had not yet answered for.
    Stored,
    /// The node has no copy that could take it now.
    Refused,
}

/// What a shard is told of the cluster.
#[derive(Debug)]
pub enum News {
    /// The catalog has applied its log up to `index`. The changes up to `version` follow this.
    Applied {
        index: u64,
        version: Version,
        roster: Arc<Roster>,
    },
    /// The other processes with which packets can be exchanged.
    Reachable(Vec<Process>),
    /// That node's process is known to have ended.
    Dead(NodeId),
    /// The node may serve until this time.
    Lease {
        until_ms: u64,
    },
    Received(Process, Packet),
}
