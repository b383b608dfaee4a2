//! Asking the shards about their connections: all of them, or the few that a request is about.

use std::net::SocketAddr;

use hashbrown::HashSet;

use super::broker::Broker;
use super::call::Call;
use super::cluster::connections as page;
use super::failure::Failure;
use super::memory_budget::Reservation;
use super::stats::{ConnectionIndex, ConnectionKey, count_with_key};
use crate::base::ids::ShardId;
use crate::stats::{ChannelReport, ConnectionReport, ConsumerReport};

/// Looking up one connection costs a page of reports, so beyond this many it is about as cheap to
/// list them all.
const LOOKUPS_MAX: usize = 16;

fn report_bytes(connection: &ConnectionReport) -> usize {
    let consumer = |it: &ConsumerReport| size_of_val(it) + it.arguments.as_table().as_bytes().len();
    let channel =
        |it: &ChannelReport| size_of_val(it) + it.consumers.iter().map(consumer).sum::<usize>();
    2 * size_of_val(connection)
        + connection.client_properties.as_table().as_bytes().len()
        + connection.channels.iter().map(channel).sum::<usize>()
}

/// Goes through the connections of some shards, and keeps those that are wanted.
struct Listing<'a> {
    broker: &'a Broker,
    memory: &'a Reservation,
    index: ConnectionIndex,
    wanted: Vec<ConnectionReport>,
    seen: HashSet<(SocketAddr, SocketAddr, u64)>,
}

impl<'a> Listing<'a> {
    async fn of_own_shards(
        broker: &'a Broker,
        memory: &'a Reservation,
        is_wanted: &impl Fn(&ConnectionReport) -> bool,
    ) -> Result<Self, Failure> {
        let (index, wanted, seen) = Default::default();
        let mut listing = Self { broker, memory, index, wanted, seen };
        listing.add(broker.shards().collect(), is_wanted).await??;
        Ok(listing)
    }

    /// The outer error is a lack of memory, and the inner one that a shard has not answered.
    async fn add(
        &mut self,
        shards: Vec<ShardId>,
        is_wanted: &impl Fn(&ConnectionReport) -> bool,
    ) -> Result<Result<(), Failure>, Failure> {
        for shard in shards {
            let mut next = Some(0);
            while let Some(first_slot) = next {
                let some = match page(self.broker, shard, first_slot).await {
                    Ok(some) => some,
                    Err(silence) => return Ok(Err(silence)),
                };
                next = some.last().map(|last| last.addr.slot + 1);
                // A connection that has migrated to a later shard meanwhile is seen twice.
                let is_new = |it: &ConnectionReport| {
                    self.seen.insert((it.peer.remote, it.peer.local, it.since_ms))
                };
                for it in some.into_iter().filter(is_new) {
                    self.index.add(&it, &self.broker.db().connections);
                    if is_wanted(&it) {
                        self.memory.take(report_bytes(&it))?;
                        self.wanted.push(it);
                    }
                }
            }
        }
        Ok(Ok(()))
    }
}

/// Goes through every open connection of the nodes that answer, and makes the index anew. Returns
/// those that are wanted.
pub(super) async fn all(
    call: &Call,
    is_wanted: impl Fn(&ConnectionReport) -> bool,
) -> Result<Vec<ConnectionReport>, Failure> {
    let view = call.broker.refresh_view().await?;
    let mut listing = Listing::of_own_shards(&call.broker, &call.memory, &is_wanted).await?;
    for node in view.running_peers() {
        if let Err(silence) = listing.add(view.shards_of(node.id), &is_wanted).await? {
            tracing::debug!("connections are left out, as {}", silence.reason);
        }
    }
    call.db().connections = listing.index;
    Ok(listing.wanted)
}

/// Those of this node, for a request that is not the API's, and has this memory.
pub(super) async fn own(
    broker: &Broker,
    memory: &Reservation,
    is_wanted: impl Fn(&ConnectionReport) -> bool,
) -> Result<Vec<ConnectionReport>, Failure> {
    Ok(Listing::of_own_shards(broker, memory, &is_wanted).await?.wanted)
}

/// Returns a list that includes the connections with `key`, of which `expected` sockets or
/// consumers should exist. They are looked for where the index last saw them. Only if any is
/// missing there are all connections listed.
pub(super) async fn including(
    call: &Call,
    key: ConnectionKey,
    expected: usize,
) -> Result<Vec<ConnectionReport>, Failure> {
    let (broker, has_key) =
        (&call.broker, |it: &_| count_with_key(std::slice::from_ref(it), key) > 0);
    let addresses = match broker.db().connections.addresses(key) {
        few if few.len() <= LOOKUPS_MAX => few.to_vec(),
        _ => Vec::new(),
    };
    let mut found = Vec::new();
    broker.refresh_view().await?;
    for addr in addresses {
        let Ok(reports) = page(broker, addr.shard, addr.slot).await else { break };
        found.extend(reports.into_iter().next().filter(|it| it.addr == addr));
    }
    if count_with_key(&found, key) == expected && broker.db().connections.try_update(&found) {
        return Ok(found);
    }
    let listed = all(call, has_key).await?;
    // A connection that was between two shards has arrived by the next listing. A connection that
    // has a consumer never migrates.
    let may_be_migrating =
        matches!(key, ConnectionKey::Socket { .. }) && count_with_key(&listed, key) < expected;
    if may_be_migrating { all(call, has_key).await } else { Ok(listed) }
}
