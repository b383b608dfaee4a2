//! The metrics of a cluster, which are the same on each node that sees all the others.

use std::fmt;

use super::exposition::MetricsWriter;
use crate::admin::cluster::Health;
use crate::admin::stats::ManagementDb;

/// Erlang's states of a link to another node, which alerts compare with.
const LINK_PENDING: f64 = 1.0;
const LINK_UP: f64 = 3.0;

pub(super) fn write(db: &ManagementDb, out: &mut MetricsWriter) -> fmt::Result {
    let (view, queues) = (db.view(), |health| db.queues_in(health).count());
    if view.roster().is_none() {
        return Ok(());
    }
    let peers = view.nodes().iter().filter(|it| it.id != view.own());
    let links = Vec::from_iter(peers.map(|it| {
        (vec![("peer", it.name.clone())], if it.running.is_some() { LINK_UP } else { LINK_PENDING })
    }));
    let states = links.iter().map(|(labels, state)| (labels, *state));
    out.gauges("erlang_vm_dist_node_state", "3 if this node hears the peer, or else 1", states)?;
    let running = view.nodes().iter().filter(|it| it.running.is_some()).count();
    let gauges = [
        ("leveret_cluster_nodes", "Nodes in the cluster", view.nodes().len()),
        ("leveret_cluster_nodes_running", "Nodes that serve, and that this one hears", running),
        (
            "rabbitmq_unreachable_cluster_peers_count",
            "Nodes that are down or out of reach",
            view.nodes().len() - running,
        ),
        ("leveret_cluster_has_lease", "Whether this node may serve", view.has_lease().into()),
        (
            "leveret_cluster_queues_without_leader",
            "Queues that no node runs",
            queues(Health::LacksLeader),
        ),
        (
            "leveret_cluster_queues_lacking_copy",
            "Queues that run, with a copy down or behind",
            queues(Health::LacksCopy),
        ),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| out.gauge(name, help, value as u64))
}
