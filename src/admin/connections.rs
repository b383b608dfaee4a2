//! Asking the shards about their connections: all of them, or the few that a request is about.

use hashbrown::HashSet;

use super::broker::Broker;
use super::failure::Failure;
use super::stats::{ConnectionKey, count_with_key};
use crate::base::ids::ShardId;
use crate::command::AdminRequest;
use crate::stats::ConnectionReport;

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

/// Lists every open connection, and rebuilds the index from the list.
pub(super) async fn all(broker: &Broker) -> Result<Vec<ConnectionReport>, Failure> {
    let mut all = Vec::new();
    for shard in broker.shards() {
        let mut next = Some(0);
        while let Some(first_slot) = next {
            let some = page(broker, shard, first_slot).await?;
            next = some.last().map(|last| last.addr.slot + 1);
            all.extend(some);
        }
    }
    // A connection that has migrated to a later shard meanwhile has been seen twice.
    let mut seen = HashSet::with_capacity(all.len());
    all.retain(|it| seen.insert((it.peer.remote, it.peer.local, it.since_ms)));
    broker.db().connections.rebuild(&all);
    Ok(all)
}

/// Returns a list that includes the connections with `key`, of which `expected` sockets or
/// consumers should exist. They are looked for where the index last saw them. Only if any is
/// missing there are all connections listed.
pub(super) async fn including(
    broker: &Broker,
    key: ConnectionKey,
    expected: usize,
) -> Result<Vec<ConnectionReport>, Failure> {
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
    let listed = all(broker).await?;
    // A connection that was between two shards has arrived by the next listing. A connection that
    // has a consumer never migrates.
    let may_be_migrating =
        matches!(key, ConnectionKey::Socket { .. }) && count_with_key(&listed, key) < expected;
    if may_be_migrating { all(broker).await } else { Ok(listed) }
}
