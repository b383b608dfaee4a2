//! Seeing to it that a node has all that was confirmed, before its files are backed up.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::peers::ask_each;
use super::questions::Question;
use super::view::View;
use crate::admin::broker::Broker;
use crate::admin::failure::Failure;
use crate::base::ids::{GroupId, IdMap};
use crate::base::limits::PEER_QUEUE_MS;
use crate::command::AdminRequest;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How far a node has applied the log of each group that it has a copy of.
type Applied = IdMap<GroupId, u64>;

pub(super) async fn applied(broker: &Broker) -> Result<Applied, Failure> {
    let mut all = Applied::default();
    for shard in broker.shards() {
        all.extend(broker.request_shard(shard, AdminRequest::Applied).await?);
    }
    Ok(all)
}

/// A leader confirms only what it has applied. So this waits until each of the node's copies has
/// applied as much as its leader had at the call.
pub(in crate::admin) async fn catch_up(broker: &Arc<Broker>, view: &View) -> Result<(), Failure> {
    let refuse =
        |cause| Failure::unavailable(format_args!("cannot begin a backup now, as {cause}"));
    let mut by_node = ask_each::<Applied>(broker, || Question::Applied).await;
    by_node.insert(view.own(), applied(broker).await?);
    let mut goals = Vec::new();
    for (id, placement) in view.replicated_groups().filter(|it| it.1.members.contains(&view.own()))
    {
        if !placement.leader.is_some_and(|it| by_node.contains_key(&it)) {
            return Err(refuse("some queues have no leader that answers"));
        }
        // Another node may have taken the lead since the view was made.
        goals.push((id, by_node.values().filter_map(|it| it.get(&id).copied()).max()));
    }
    let caught_up = async {
        loop {
            let own = applied(broker).await?;
            if goals.iter().all(|(id, goal)| own.get(id).copied() >= *goal) {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let outcome = timeout(Duration::from_millis(PEER_QUEUE_MS), caught_up).await;
    outcome.map_err(|_| refuse("this node's copies are behind; ask another node, or wait"))?
}
