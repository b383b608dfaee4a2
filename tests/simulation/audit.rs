//! What is checked inside a broker that has gone quiet. Each check returns the violation, if any.

use std::collections::BTreeMap;
use std::sync::Arc;

use leveret::base::limits::{CLIENT_FREE_BYTES, KIB, TRACKING_MIN_BYTES};
use leveret::base::memory::Use;
use leveret::message::Properties;
use leveret::shard::Shard;
use leveret::store::room;
use leveret::topology::{Change, Destination, Entity, Ingress, Routes, RoutingTable};

use crate::plan::{KEYS, Plan, headers_of};
use crate::process::Process;

/// Once every message has been settled, each credit has come back and each counter is zero.
pub fn balances<'a>(shards: impl IntoIterator<Item = &'a Shard>) -> Option<String> {
    let mut sums = BTreeMap::<_, i64>::new();
    for shard in shards {
        shard.balances(&mut |name, amount| {
            if amount != 0 {
                *sums.entry(name).or_default() += amount;
            }
        });
    }
    sums.retain(|_, sum| *sum != 0);
    (!sums.is_empty()).then(|| format!("counters do not return to zero: {sums:?}"))
}

/// A simulated limit is far below what a shard needs anyway, so each connection may add what it is
/// always granted, one message, and what one read's batches take in all queues. It also lacks the
/// core's own part, from which come the first indexes and records of deliveries. Large messages may
/// overdraw their share by one.
pub fn account_within_limit(shard: &Shard, connections: usize, plan: &Plan) -> Option<String> {
    let pool = shard.account().pool();
    let (lent_bytes, share_bytes) =
        (pool.lent_bytes(Use::LargeMessages), pool.share_bytes(Use::LargeMessages));
    if lent_bytes > 2 * share_bytes {
        return Some(format!("large messages take {lent_bytes} bytes of {share_bytes}"));
    }
    let used_bytes: usize = Use::all().map(|it| shard.account().used_bytes(it)).iter().sum();
    let of_core = room::USES.map(|it| shard.account().used_bytes(it).min(room::FREE_BYTES));
    // The one buffer of a message is counted for each group that it goes to.
    let groups = if plan.has_failovers() { plan.queues.len() } else { 1 };
    let granted_bytes = (connections + 1)
        * (CLIENT_FREE_BYTES + groups * plan.body_bytes_max as usize + plan.queues.len() * KIB)
        + of_core.iter().sum::<usize>()
        + shard.account().used_bytes(Use::Tracking).min(TRACKING_MIN_BYTES);
    (used_bytes > pool.shards() * plan.shard_memory_bytes + granted_bytes).then(|| {
        let uses = Use::all().map(|it| (it, shard.account().used_bytes(it)));
        format!("{connections} connections have taken the account past the limit: {uses:?}")
    })
}

/// Whether the shard has cause to block publishers for its index: that has outgrown what any shard may have,
/// the memory for it is spent twice over, and there are the messages to account for it.
pub fn index_fills_memory(shard: &Shard) -> bool {
    let (account, pool) = (shard.account(), shard.account().pool());
    let sum = |bytes: &dyn Fn(Use) -> usize| room::USES.into_iter().map(bytes).sum::<usize>();
    let messages = || shard.stored_messages().map(|(_, count)| count as usize).sum::<usize>();
    account.used_bytes(Use::Indexes) > room::FREE_BYTES
        && sum(&|it| pool.lent_bytes(it)) > 2 * sum(&|it| pool.share_bytes(it))
        && messages() * KIB > room::FREE_BYTES
}

/// An index that has filled the memory blocks publishers until an eighth of it has gone.
pub fn index_may_block(shard: &Shard) -> bool {
    shard.account().used_bytes(Use::Indexes) >= room::FREE_BYTES / 8 * 7
}

/// With no client and no message, only what belongs to queues as such is still charged.
pub fn account_is_clear<'a>(shards: impl IntoIterator<Item = &'a Shard>) -> Option<String> {
    let is_of_queues =
        |usage| matches!(usage, Use::Definitions | Use::Indexes | Use::Deduplication);
    shards.into_iter().find_map(|shard| {
        let (account, pool) = (shard.account(), shard.account().pool());
        let is_left = |&usage: &Use| match usage {
            _ if !is_of_queues(usage) && account.used_bytes(usage) > 0 => true,
            // Accounts keep an eighth of a share unused.
            Use::Output => pool.lent_bytes(usage) > pool.share_bytes(usage) / 8,
            Use::LargeMessages => pool.lent_bytes(usage) > 0 || pool.has_waiting_leases(),
            _ => false,
        };
        let left = Use::all()
            .into_iter()
            .find(is_left)
            .map(|it| format!("an empty broker is charged for {it:?}"));
        left.or_else(|| pool.is_short().then(|| "an empty broker is short of memory".into()))
    })
}

/// Shards share their definitions with the catalog, so equal ones lie at one address.
fn definitions(routing: &RoutingTable) -> Vec<*const ()> {
    let address = |entity| match entity {
        Entity::Vhost(it) => Arc::as_ptr(&it).cast(),
        Entity::User(it) => Arc::as_ptr(&it).cast(),
        Entity::Permission(it) => Arc::as_ptr(&it).cast(),
        Entity::TopicPermission(it) => Arc::as_ptr(&it).cast(),
        Entity::Policy(it) => Arc::as_ptr(&it).cast(),
        Entity::Parameter(it) => Arc::as_ptr(&it).cast(),
        Entity::Exchange(it) => Arc::as_ptr(&it).cast(),
        Entity::Queue(it) => Arc::as_ptr(&it).cast(),
        Entity::Binding(it) => Arc::as_ptr(&it).cast(),
    };
    let mut addresses: Vec<_> = routing.topology.entities().map(address).collect();
    addresses.sort_unstable();
    addresses
}

/// No binding outlives its ends, and each shard has the definitions and the routes of a routing
/// table that is built afresh from the catalog. `names` are the keys that races have bound.
pub fn topologies(process: &Process, names: &[&str]) -> Option<String> {
    let mut fresh = RoutingTable::default();
    for change in process.catalog.snapshot() {
        if let Change::Add(Entity::Binding(binding)) = &change {
            let has_destination = match binding.destination {
                Destination::Queue(id) => fresh.topology.queue(id).is_some(),
                Destination::Exchange(id) => fresh.topology.exchange(id).is_some(),
            };
            if !has_destination || fresh.topology.exchange(binding.source).is_none() {
                return Some(format!("a binding has outlived one of its ends: {binding:?}"));
            }
        }
        fresh.apply(&change);
    }
    let expected = definitions(&fresh);
    if let Some(shard) = process.shards().position(|it| definitions(it.routing()) != expected) {
        return Some(format!("shard {shard} disagrees with the catalog on the definitions"));
    }

    let (mut wanted, mut found) = (Routes::default(), Routes::default());
    for entity in fresh.topology.entities() {
        let Entity::Exchange(exchange) = entity else { continue };
        let keys = match &*exchange.name {
            b"" | b"amq.direct" => names,
            name if name.starts_with(b"amq.") => &[],
            _ => &KEYS,
        };
        for key in keys {
            let (entry, headers) = (Ingress::Released(exchange.id), headers_of(key));
            let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
            fresh.route(entry, &[key.as_bytes()], &properties, &mut wanted);
            for (index, shard) in process.shards().enumerate() {
                shard.routing().route(entry, &[key.as_bytes()], &properties, &mut found);
                if found.queues != wanted.queues {
                    let (name, found, wanted) = (&exchange.name, &found.queues, &wanted.queues);
                    return Some(format!(
                        "shard {index} routes {key} in {name:?} to {found:?}, not {wanted:?}"
                    ));
                }
            }
        }
    }
    None
}

/// All copies of a log count the same bytes. Whichever leads drops messages by that count.
pub fn copies_agree<'a>(shards: impl IntoIterator<Item = &'a Shard>) -> Option<String> {
    let mut known = BTreeMap::new();
    shards.into_iter().flat_map(Shard::stored_body_bytes).find_map(|(key, bytes)| {
        let other_bytes = known.insert(key, bytes).filter(|&it| it != bytes)?;
        Some(format!("copies of {key:?} count {bytes} and {other_bytes} bytes"))
    })
}
