//! Asking the shards about their connections: all of them, or the few that a request is about.

use hashbrown::HashSet;

use super::broker::Broker;
use super::call::Call;
use super::failure::Failure;
use super::memory_budget::Reservation;
use super::stats::{ConnectionIndex, ConnectionKey, count_with_key};
use crate::base::ids::ShardId;
use crate::command::AdminRequest;
use crate::stats::{ChannelReport, ConnectionReport, ConsumerReport};

/// Looking up one connection costs a page of reports, so beyond this many it is about as cheap to
/// list them all.
const LOOKUPS_MAX: usize = 16;

async fn page(
    broker: &Broker,
    shard: ShardId,
    first_slot: u32,
) -> Result<Vec<ConnectionReport>, Failure> {
    broker.request_shard(shard, |responder| AdminRequest::Connections(first_slot, responder)).await
}

fn report_bytes(connection: &ConnectionReport) -> usize {
    let consumer = |it: &ConsumerReport| size_of_val(it) + it.arguments.as_table().as_bytes().len();
    let channel =
        |it: &ChannelReport| size_of_val(it) + it.consumers.iter().map(consumer).sum::<usize>();
    2 * size_of_val(connection)
        + connection.client_properties.as_table().as_bytes().len()
        + connection.channels.iter().map(channel).sum::<usize>()
}

/// Goes through every open connection, and makes the index anew. Returns those that are wanted.
pub(super) async fn all(
    call: &Call,
    is_wanted: impl Fn(&ConnectionReport) -> bool,
) -> Result<Vec<ConnectionReport>, Failure> {
    all_within(&call.broker, &call.memory, is_wanted).await
}

/// The same for a request that is not the API's, and has this memory.
pub(super) async fn all_within(
    broker: &Broker,
    memory: &Reservation,
    is_wanted: impl Fn(&ConnectionReport) -> bool,
) -> Result<Vec<ConnectionReport>, Failure> {
    let mut index = ConnectionIndex::default();
    let (mut wanted, mut seen) = (Vec::new(), HashSet::new());
    for shard in broker.shards() {
        let mut next = Some(0);
        while let Some(first_slot) = next {
            let some = page(broker, shard, first_slot).await?;
            next = some.last().map(|last| last.addr.slot + 1);
            // A connection that has migrated to a later shard meanwhile is seen twice.
            for it in some
                .into_iter()
                .filter(|it| seen.insert((it.peer.remote, it.peer.local, it.since_ms)))
            {
                index.add(&it, &broker.db().connections);
                if is_wanted(&it) {
                    memory.take(report_bytes(&it))?;
                    wanted.push(it);
                }
            }
        }
    }

    broker.db().connections = index;
    Ok(wanted)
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
    for addr in addresses {
        let reports = page(broker, addr.shard, addr.slot).await?;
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
