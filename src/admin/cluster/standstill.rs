//! A moment at which this node's copies have all that their groups have done, for a backup's cut.
//!
//! Copies lag each by its own. Say a dead letter arrives in a queue of group 2, and its source in
//! group 1 then lets it go. A node that has applied the second step and not the first has it nowhere.
//!
//! So the leaders pause, the node applies their logs to the end, and then makes its cut. That is sound if
//! no log has grown meanwhile. The pause only makes that likely, so it may lapse, or miss a new leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::peers::ask_each;
use super::questions::Question;
use crate::admin::broker::Broker;
use crate::admin::failure::Failure;
use crate::base::ids::{GroupId, IdMap};
use crate::base::limits::{BACKUP_PAUSE_MS, PEER_QUEUE_MS};
use crate::command::AdminRequest;
use crate::command::cluster::LogPosition;

const POLL_INTERVAL: Duration = Duration::from_millis(1);
const TRIES: u64 = 4;

/// For each group that a node has a copy of.
type Positions = IdMap<GroupId, LogPosition>;
/// The last index that any node has, for each group of which this one is a member.
type Ends = BTreeMap<GroupId, Option<u64>>;

fn refusal(cause: &str) -> Failure {
    Failure::unavailable(format_args!("cannot begin a backup now, as {cause}"))
}

/// See [`AdminRequest::LogPositions`].
pub(super) async fn positions(
    broker: &Broker,
    pause_ms: Option<u64>,
) -> Result<Positions, Failure> {
    let mut all = Positions::default();
    for shard in broker.shards() {
        let request = |responder| AdminRequest::LogPositions { pause_ms, responder };
        all.extend(broker.request_shard(shard, request).await?);
    }
    Ok(all)
}

async fn ends(broker: &Arc<Broker>, pause_ms: Option<u64>) -> Result<Ends, Failure> {
    let view = broker.refresh_view().await?;
    let mut by_node = ask_each::<Positions>(broker, || Question::LogPositions { pause_ms }).await;
    if let Some(node) = view.running_peers().find(|it| !by_node.contains_key(&it.id)) {
        return Err(refusal(&format!("the node {} does not answer", node.name)));
    }
    by_node.insert(view.own(), positions(broker, pause_ms).await?);
    let held = view.replicated_groups().filter(|it| it.1.members.contains(&view.own()));
    held.map(|(id, placement)| match placement.leader {
        Some(_) => Ok((id, by_node.values().filter_map(|it| Some(it.get(&id)?.last)).max())),
        None => Err(refusal("some queues have no leader")),
    })
    .collect()
}

async fn catch_up(broker: &Broker, ends: &Ends, within_ms: u64) -> Result<(), Failure> {
    let caught_up = async {
        loop {
            let own = positions(broker, None).await?;
            if ends.iter().all(|(id, end)| own.get(id).map(|it| it.applied) >= *end) {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let outcome = timeout(Duration::from_millis(within_ms), caught_up).await;
    outcome.map_err(|_| refusal("this node's copies are behind; ask another node, or wait"))?
}

async fn try_once<T>(
    broker: &Arc<Broker>,
    cut: &impl Fn() -> Result<T, Failure>,
) -> Result<T, Failure> {
    // So no client waits for a node that is far behind.
    catch_up(broker, &ends(broker, None).await?, PEER_QUEUE_MS / TRIES).await?;
    let paused = async {
        let before = ends(broker, Some(BACKUP_PAUSE_MS)).await?;
        catch_up(broker, &before, BACKUP_PAUSE_MS / 2).await?;
        Ok::<_, Failure>((cut()?, before))
    };
    let (outcome, after) = (paused.await, ends(broker, Some(0)).await);
    let (made, before) = outcome?;
    if before == after? { Ok(made) } else { Err(refusal("leaders are changing; try again")) }
}

/// What `cut` has made is dropped if its moment turns out not to have been such a one.
pub(in crate::admin) async fn at_standstill<T>(
    broker: &Arc<Broker>,
    cut: impl Fn() -> Result<T, Failure>,
) -> Result<T, Failure> {
    for _ in 1..TRIES {
        if let Ok(made) = try_once(broker, &cut).await {
            return Ok(made);
        }
    }
    try_once(broker, &cut).await
}
