//! What one node asks another on an operator's behalf, and how that answers. The node that has the
//! request has checked the user's rights.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{figures, standstill};
use crate::admin::api::node_facts::{self, Fact};
use crate::admin::api::taps;
use crate::admin::broker::Broker;
use crate::admin::failure::Failure;
use crate::admin::open_taps::TapOrder;
use crate::base::encoding::encode;
use crate::base::ids::{ConnectionAddr, ExchangeId, Name, NodeId, QueueAddr, QueueId, ShardId};
use crate::base::limits::{
    PEER_PAGE_MAX_BYTES, PEER_QUESTIONS_MAX, PEER_QUEUE_MS, PEER_REPORT_MS,
    TAP_PROPERTIES_MAX_BYTES,
};
use crate::command::{AdminRequest, Page, PageRequest, RedriveCommand, RedriveProgress};
use crate::stats::ConnectionReport;

/// Each says what its answer is.
#[derive(Serialize, Deserialize)]
pub(in crate::admin) enum Question {
    /// The first [`crate::admin::stats::Changes`] after this serial, and the node's summary.
    Figures(u64),
    /// The next changes.
    MoreFigures(u64),
    /// JSON.
    Fact(Fact),
    /// For each, a list of [`crate::stats::Miss`].
    Unroutable(Vec<ExchangeId>),
    /// Nothing.
    OpenTap(TapOrder),
    /// A list of [`crate::command::Tapped`]. A node that lacks the tap opens it.
    ReadTap(TapOrder),
    /// Those of all its shards.
    LogPositions {
        pause_ms: Option<u64>,
    },
    /// These four are answered as [`AdminRequest`]'s are.
    Connections(ShardId, u32),
    Close(ConnectionAddr, String),
    Browse(QueueId, PageRequest),
    /// With the targets, which the progress leaves out when it is serialised.
    Redrive(QueueId, RedriveCommand),
}

impl Question {
    /// A list goes on without a slow node, but only a queue's own node can answer for it.
    pub(super) fn patience(&self) -> Duration {
        let is_for_queue = matches!(self, Self::Browse(..) | Self::Redrive(..));
        Duration::from_millis(if is_for_queue { PEER_QUEUE_MS } else { PEER_REPORT_MS })
    }
}

/// Answers the other nodes for as long as the process runs.
pub(in crate::admin) async fn serve(broker: Arc<Broker>) {
    let (Some(peers), room) = (&broker.peers, Arc::new(Semaphore::new(PEER_QUESTIONS_MAX))) else {
        return;
    };
    while let Some((asker, question)) = peers.next_question().await {
        let Ok(place) = room.clone().try_acquire_owned() else {
            let busy = Failure::unavailable(format_args!("the node {} is busy", broker.node));
            peers.answer(asker, Err(busy));
            continue;
        };
        let (broker, peers) = (broker.clone(), peers.clone());
        tokio::spawn(async move {
            if let Ok(outcome) = timeout(question.patience(), answer(&broker, question)).await {
                peers.answer(asker, outcome);
            }
            drop(place);
        });
    }
}

async fn answer(broker: &Arc<Broker>, question: Question) -> Result<Bytes, Failure> {
    broker.subscribe().await?;
    let addr =
        |id| broker.db().topology.queue(id).map(|it| it.addr()).ok_or_else(Failure::not_found);
    let own =
        |shard: ShardId| broker.shards().find(|&it| it == shard).ok_or_else(Failure::not_found);
    Ok(match question {
        Question::Figures(serial) => encode(&figures::first_page(broker, serial).await?),
        Question::MoreFigures(serial) => encode(&broker.db().changes_after(serial)),
        Question::Fact(fact) => encode(&node_facts::of_this_node(broker, fact).await?.to_string()),
        Question::Unroutable(exchanges) => {
            broker.refresh_own_stats().await?;
            let db = broker.db();
            encode(&Vec::from_iter(exchanges.into_iter().map(|id| db.unroutable.of(id))))
        }
        Question::OpenTap(order) => {
            taps::keep_open(broker, order, &broker.memory_budget.reserve_now(0)).await?;
            encode(&())
        }
        Question::ReadTap(order) => {
            let tap = taps::keep_open(broker, order, &broker.memory_budget.reserve_now(0)).await?;
            let mut passed = tap.read(async { Vec::new() }).await;
            passed.truncate(
                PEER_PAGE_MAX_BYTES / (tap.order.body_max_bytes + TAP_PROPERTIES_MAX_BYTES),
            );
            encode(&passed)
        }
        Question::LogPositions { pause_ms } => {
            encode(&standstill::positions(broker, pause_ms).await?)
        }
        Question::Connections(shard, slot) => {
            encode(&own_connections(broker, own(shard)?, slot).await?)
        }
        Question::Close(connection, reason) => {
            own(connection.shard)?;
            encode(&broker.close(connection, &reason).await?)
        }
        Question::Browse(id, request) => {
            let room_bytes = broker.memory_budget.reserve_now(0).expectable_bytes();
            // The page is copied twice on its way out.
            let bytes_max = request.bytes_max.min(PEER_PAGE_MAX_BYTES).min(room_bytes / 3).max(1);
            encode(&browse_here(broker, addr(id)?, PageRequest { bytes_max, ..request }).await?)
        }
        Question::Redrive(id, command) => {
            let progress = redrive_here(broker, addr(id)?, command).await?;
            encode(&progress.as_ref().map(|it| (it, &it.targets)))
        }
    })
}

/// The queue's leader, unless that is this node.
async fn other_leader(broker: &Broker, queue: QueueAddr) -> Result<Option<NodeId>, Failure> {
    let view = broker.refresh_view().await?;
    let leader = view.placement(queue.shard()).leader;
    let leader = leader.ok_or_else(|| Failure::unavailable("the queue has no leader now"))?;
    Ok(Some(leader).filter(|&it| it != view.own()))
}

async fn browse_here(
    broker: &Broker,
    queue: QueueAddr,
    request: PageRequest,
) -> Result<Page, Failure> {
    broker.request_queue(queue, |it| AdminRequest::Browse(queue.id(), request, it)).await
}

pub(in crate::admin) async fn browse(
    broker: &Broker,
    queue: QueueAddr,
    request: PageRequest,
) -> Result<Page, Failure> {
    match other_leader(broker, queue).await? {
        None => browse_here(broker, queue, request).await,
        Some(node) => broker.ask_node(node, Question::Browse(queue.id(), request)).await,
    }
}

async fn redrive_here(
    broker: &Broker,
    queue: QueueAddr,
    command: RedriveCommand,
) -> Result<Option<RedriveProgress>, Failure> {
    broker.request_queue(queue, |it| AdminRequest::Redrive(queue.id(), command, it)).await
}

pub(in crate::admin) async fn redrive(
    broker: &Broker,
    queue: QueueAddr,
    command: RedriveCommand,
) -> Result<Option<RedriveProgress>, Failure> {
    let Some(node) = other_leader(broker, queue).await? else {
        return redrive_here(broker, queue, command).await;
    };
    let answer: Option<(RedriveProgress, BTreeMap<Name, u64>)> =
        broker.ask_node(node, Question::Redrive(queue.id(), command)).await?;
    Ok(answer.map(|(progress, targets)| RedriveProgress { targets, ..progress }))
}

async fn own_connections(
    broker: &Broker,
    shard: ShardId,
    first_slot: u32,
) -> Result<Vec<ConnectionReport>, Failure> {
    broker.request_shard(shard, |it| AdminRequest::Connections(first_slot, it)).await
}

/// A page of any node's shard. Another node's connections have their public addresses.
pub(in crate::admin) async fn connections(
    broker: &Broker,
    shard: ShardId,
    first_slot: u32,
) -> Result<Vec<ConnectionReport>, Failure> {
    if shard.is_local() {
        return own_connections(broker, shard, first_slot).await;
    }
    let (node, core) = broker.view().core_of(shard).ok_or_else(Failure::not_found)?;
    let mut page: Vec<ConnectionReport> =
        broker.ask_node(node, Question::Connections(core, first_slot)).await?;
    page.iter_mut().for_each(|it| it.readdress(shard));
    Ok(page)
}

/// Closes a connection of any node. Returns whether it was still at that address.
pub(in crate::admin) async fn close(
    broker: &Broker,
    connection: ConnectionAddr,
    reason: &str,
) -> Result<bool, Failure> {
    if connection.shard.is_local() {
        return broker.close(connection, reason).await;
    }
    let (node, shard) = broker.view().core_of(connection.shard).ok_or_else(Failure::not_found)?;
    broker
        .ask_node(node, Question::Close(ConnectionAddr { shard, ..connection }, reason.into()))
        .await
}
