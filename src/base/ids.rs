//! Ids, addresses and names.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A map for keys that the broker hands out. No client chooses them, so the hash needs no secret,
/// and a simulation iterates over it in the same order every time.
pub type IdMap<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;
pub type IdSet<K> = hashbrown::HashSet<K, foldhash::fast::FixedState>;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($number:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $number);
    )*};
}

ids! {
    ShardId(u16);
    /// Never reused, so nothing meant for a deleted queue reaches a new one of the same name.
    QueueId(u64);
    ExchangeId(u64);
    /// One of a queue's sequences of messages.
    LaneId(u16);
    /// Unique within a channel.
    ConsumerId(u32);
    /// How many batches of topology changes have been applied.
    Version(u64);
    /// Random, and made with a data folder. So a node that has lost its disk has another.
    NodeId(u64);
    /// One start of a node's process. It is random.
    Incarnation(u64);
    /// Where queues live in a cluster: in a Raft group, or on one core of one node.
    GroupId(u16);
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl GroupId {
    /// The shard that has a node's copy of the group.
    pub fn shard_among(self, shards: u16) -> ShardId {
        ShardId(self.0 % shards)
    }
}

/// In a cluster, ids above those of the node's own shards stand for what is reached by a stream.
impl ShardId {
    /// Each stands for the far end of one stream into this shard.
    pub const INLETS: std::ops::Range<u16> = 0x1000..0x4000;
    /// Each stands for whoever leads a group.
    pub const GROUPS: std::ops::Range<u16> = 0x4000..0x8000;

    pub fn of_group(group: GroupId) -> Self {
        Self(Self::GROUPS.start + group.0)
    }

    pub fn group(self) -> Option<GroupId> {
        Self::GROUPS.contains(&self.0).then(|| GroupId(self.0 - Self::GROUPS.start))
    }

    #[inline]
    pub fn is_local(self) -> bool {
        self.0 < Self::INLETS.start
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A queue and its shard, in one word that sorts by shard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueAddr(u64);

impl QueueAddr {
    const ID_BITS: u32 = 48;

    pub fn new(shard: ShardId, id: QueueId) -> Self {
        assert!(id.0 >> Self::ID_BITS == 0 && shard.0 >> 15 == 0);
        Self(u64::from(shard.0) << Self::ID_BITS | id.0)
    }

    pub fn shard(self) -> ShardId {
        ShardId((self.0 >> Self::ID_BITS) as u16)
    }

    pub fn id(self) -> QueueId {
        QueueId(self.0 & ((1 << Self::ID_BITS) - 1))
    }
}

impl fmt::Debug for QueueAddr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "queue {} on shard {}", self.id().0, self.shard().0)
    }
}

/// Where a binding leads, in one word. Queues sort by shard, and before all exchanges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target(u64);

impl Target {
    const EXCHANGE: u64 = 1 << 63;

    pub fn queue(addr: QueueAddr) -> Self {
        Self(addr.0)
    }

    pub fn exchange(id: ExchangeId) -> Self {
        Self(id.0 | Self::EXCHANGE)
    }

    /// The queue, or else the exchange.
    #[inline]
    pub fn as_queue(self) -> Result<QueueAddr, ExchangeId> {
        match self.0 & Self::EXCHANGE {
            0 => Ok(QueueAddr(self.0)),
            _ => Err(ExchangeId(self.0 ^ Self::EXCHANGE)),
        }
    }
}

/// A connection's address. The generation keeps a late command from reaching a later connection in
/// the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionAddr {
    pub shard: ShardId,
    pub slot: u32,
    pub generation: u32,
}

impl ConnectionAddr {
    /// Stands for the operator, who owns no exclusive queue.
    pub const OPERATOR: Self = Self { shard: ShardId(u16::MAX), slot: 0, generation: 0 };

    /// No socket has this slot.
    const API_SLOT: u32 = u32::MAX;

    /// The address of one request of the management API.
    pub fn for_api(shard: ShardId, serial: u32) -> Self {
        Self { shard, slot: Self::API_SLOT, generation: serial }
    }

    #[inline]
    pub fn is_api(self) -> bool {
        self.slot == Self::API_SLOT
    }

    /// The address that owns no-ack deliveries until the socket has taken them. It is that of
    /// channel 0, which no client can open.
    pub fn socket(self) -> SessionAddr {
        SessionAddr { connection: self, number: 0, generation: 0 }
    }
}

/// A channel's address. The generation keeps a late command from reaching a later channel of the
/// same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SessionAddr {
    pub connection: ConnectionAddr,
    pub number: u16,
    pub generation: u32,
}

impl SessionAddr {
    /// The same session, as a shard knows it that reaches it through `shard`.
    pub fn on(self, shard: ShardId) -> Self {
        Self { connection: ConnectionAddr { shard, ..self.connection }, ..self }
    }
}

/// Every delivery and ack looks one up, and one word hashes several times faster than five fields.
/// Each shard counts its connections' generations, so few sessions share this word.
impl Hash for SessionAddr {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let ConnectionAddr { shard, generation, .. } = self.connection;
        state.write_u64(
            u64::from(generation) << 32 | u64::from(shard.0) << 16 | u64::from(self.number),
        );
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConsumerAddr {
    pub session: SessionAddr,
    pub id: ConsumerId,
}

/// A name or a key as a client sent it: any bytes, shared between the shards.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(Arc<[u8]>);

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Name {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        String::from_utf8_lossy(self).fmt(f)
    }
}

/// Quoted and escaped, which is how a name goes into a log.
impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&String::from_utf8_lossy(self), f)
    }
}

impl LaneId {
    /// The ranks below this stand for priorities, and the others for the hops of a delay.
    pub const PRIORITY_RANKS: u16 = 256;

    pub fn is_for_hops(self) -> bool {
        self.0 >> 1 >= Self::PRIORITY_RANKS
    }

    /// Whether the lane survives a restart. Queues give the others odd numbers.
    pub fn is_durable(self) -> bool {
        self.0 & 1 == 0
    }
}
