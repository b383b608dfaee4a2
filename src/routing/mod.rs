//! The exchange types: bindings in, opaque ordered targets out.

mod consistent_hash;
mod direct;
pub mod erlang_hash;
mod fanout;
mod headers;
mod modulus_hash;
mod near_miss;
mod operand;
mod random;
mod scratch;
mod targets;
#[cfg(test)]
mod tests;
mod topic;

use std::hash::{BuildHasher, Hasher};

use hashbrown::DefaultHashBuilder;
use serde::{Deserialize, Serialize};

use self::consistent_hash::ConsistentHash;
use self::direct::Direct;
use self::fanout::Fanout;
use self::headers::Headers;
use self::modulus_hash::ModulusHash;
pub use self::near_miss::{NearMiss, near_misses};
use self::random::Random;
pub use self::scratch::Scratch;
use self::topic::Topic;
use crate::base::error::Error;
use crate::message::{Properties, Table};

/// Bytes that need no allocation, and no pointer to follow, while they are short.
type Text = smallvec::SmallVec<[u8; 16]>;

/// Hashes bytes that are looked up below `parent`, such as a word below a node.
#[inline(always)]
fn hash_below(seed: &DefaultHashBuilder, parent: u32, bytes: &[u8]) -> u64 {
    let mut hasher = seed.build_hasher();
    hasher.write(bytes);
    hasher.write_u32(parent);
    hasher.finish()
}

/// Whether a table should give memory back. Waiting until three quarters are unused keeps the
/// cost of an unbind constant on average.
fn is_sparse(len: usize, capacity: usize) -> bool {
    len * 4 < capacity
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
    Random,
    /// The same, for classic queues only.
    LocalRandom,
    ModulusHash,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Direct,
        Self::Fanout,
        Self::Topic,
        Self::Headers,
        Self::ConsistentHash,
        Self::Random,
        Self::LocalRandom,
        Self::ModulusHash,
    ];

    pub fn from_name(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().as_bytes() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
            Self::Random => "x-random",
            Self::LocalRandom => "x-local-random",
            Self::ModulusHash => "x-modulus-hash",
        }
    }

    /// Whether an exchange of this kind can be declared with these arguments.
    pub fn check_exchange(self, arguments: Table) -> Result<(), Error> {
        match self {
            Self::ConsistentHash => consistent_hash::HashOn::parse(arguments).map(drop),
            Self::Direct
            | Self::Fanout
            | Self::Topic
            | Self::Headers
            | Self::Random
            | Self::LocalRandom
            | Self::ModulusHash => Ok(()),
        }
    }

    /// Whether an exchange of this kind can take such a binding.
    pub fn check_binding(self, key: &[u8], arguments: Table) -> Result<(), Error> {
        match self {
            Self::Headers => headers::Mode::parse(arguments).map(drop),
            Self::ConsistentHash => consistent_hash::parse_weight(key).map(drop),
            Self::LocalRandom => random::check_empty(key),
            Self::Direct | Self::Fanout | Self::Topic | Self::Random | Self::ModulusHash => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Binding<'a, T> {
    pub key: &'a [u8],
    pub arguments: Table<'a>,
    pub target: T,
    /// The name that hashing uses for the target, so that a key keeps its queue across
    /// restarts, core counts and orders of binding.
    pub target_name: &'a [u8],
}

/// The bindings of one exchange.
pub struct Router<T>(Matcher<T>);

enum Matcher<T> {
    Direct(Direct<T>),
    Fanout(Fanout<T>),
    Topic(Box<Topic<T>>),
    Headers(Box<Headers<T>>),
    ConsistentHash(Box<ConsistentHash<T>>),
    Random(Random<T>),
    ModulusHash(ModulusHash<T>),
}

impl<T: Copy + Ord> Router<T> {
    /// The arguments must have passed [`Kind::check_exchange`].
    pub fn new(kind: Kind, exchange_arguments: Table) -> Self {
        Self(match kind {
            Kind::Direct => Matcher::Direct(Direct::new()),
            Kind::Fanout => Matcher::Fanout(Fanout::new()),
            Kind::Topic => Matcher::Topic(Box::new(Topic::new())),
            Kind::Headers => Matcher::Headers(Box::new(Headers::new())),
            Kind::ConsistentHash => {
                Matcher::ConsistentHash(Box::new(ConsistentHash::new(exchange_arguments)))
            }
            Kind::Random | Kind::LocalRandom => Matcher::Random(Random::new()),
            Kind::ModulusHash => Matcher::ModulusHash(ModulusHash::new()),
        })
    }

    /// The binding must have passed [`Kind::check_binding`].
    pub fn bind(&mut self, binding: Binding<T>) {
        match &mut self.0 {
            Matcher::Direct(direct) => direct.bind(binding.key, binding.target),
            Matcher::Fanout(fanout) => fanout.bind(binding.target),
            Matcher::Topic(topic) => topic.bind(binding.key, binding.target),
            Matcher::Headers(headers) => headers.bind(binding.arguments, binding.target),
            Matcher::ConsistentHash(hash) => hash.bind(binding),
            Matcher::Random(random) => random.bind(binding.target),
            Matcher::ModulusHash(hash) => hash.bind(binding),
        }
    }

    /// Undoes one earlier [`Self::bind`].
    pub fn unbind(&mut self, binding: Binding<T>) {
        match &mut self.0 {
            Matcher::Direct(direct) => direct.unbind(binding.key, binding.target),
            Matcher::Fanout(fanout) => fanout.unbind(binding.target),
            Matcher::Topic(topic) => topic.unbind(binding.key, binding.target),
            Matcher::Headers(headers) => headers.unbind(binding.arguments, binding.target),
            Matcher::ConsistentHash(hash) => hash.unbind(binding),
            Matcher::Random(random) => random.unbind(binding.target),
            Matcher::ModulusHash(hash) => hash.unbind(binding),
        }
    }

    /// Whether the result of [`Self::route`] depends on more than the key. Bindings never
    /// change the answer.
    #[inline]
    fn reads_properties(&self) -> bool {
        match &self.0 {
            Matcher::Direct(_)
            | Matcher::Fanout(_)
            | Matcher::Topic(_)
            | Matcher::Random(_)
            | Matcher::ModulusHash(_) => false,
            Matcher::Headers(_) => true,
            Matcher::ConsistentHash(hash) => hash.reads_properties(),
        }
    }

    /// Whether all messages with one key go the same way.
    pub fn is_decided_by_key(&self) -> bool {
        !self.reads_properties() && !matches!(self.0, Matcher::Random(_))
    }

    /// Whether a message's `CC` and `BCC` keys can add targets to those of its routing key.
    pub fn reads_every_key(&self) -> bool {
        !matches!(self.0, Matcher::Fanout(_) | Matcher::Random(_) | Matcher::ModulusHash(_))
            && !self.reads_properties()
    }

    /// The matching targets, ascending, each once.
    #[inline]
    pub fn route<'r>(
        &'r self,
        key: &[u8],
        properties: &Properties,
        scratch: &'r mut Scratch<T>,
    ) -> &'r [T] {
        match &self.0 {
            Matcher::Direct(direct) => direct.route(key),
            Matcher::Fanout(fanout) => fanout.route(),
            Matcher::Topic(topic) => topic.route(key, scratch),
            Matcher::Headers(headers) => {
                headers.route(properties.headers.unwrap_or_default(), scratch)
            }
            Matcher::ConsistentHash(hash) => hash.route(key, properties, &mut scratch.steps),
            Matcher::Random(random) => random.route(scratch),
            Matcher::ModulusHash(hash) => hash.route(key),
        }
    }
}
