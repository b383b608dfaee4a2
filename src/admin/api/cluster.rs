//! The cluster's state, and draining, removing and rebalancing its nodes.

use serde_json::{Value, json};

use super::node_facts;
use crate::admin::call::Call;
use crate::admin::cluster::{Health, Node, View};
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::text;
use crate::admin::response::no_content;
use crate::admin::stats::ManagementDb;
use crate::base::ids::NodeId;
use crate::command::cluster::NodeEdit;
use crate::topology::QueueDef;
use crate::topology::roster::{Duty, Roster};

fn roster(view: &View) -> Result<&Roster, Failure> {
    view.roster().ok_or_else(|| Failure::bad("this broker is not a node of a cluster"))
}

/// The queues that only this node has, with the hidden ones of delayed exchanges.
fn one_copy_queues(db: &ManagementDb, node: NodeId) -> impl Iterator<Item = &QueueDef> {
    db.topology.queues().map(|it| &**it).filter(move |def| {
        let placement = db.view().placement(def.shard);
        !def.is_retired() && !placement.is_replicated && placement.members == [node]
    })
}

fn node_record(node: &Node, db: &ManagementDb, roster: &Roster) -> Value {
    let (view, id) = (db.view(), node.id);
    let groups = || view.replicated_groups().map(|(_, it)| it);
    let queues = || db.listed_queues().map(|def| view.placement(def.shard));
    json!({
        "name": node.name,
        "address": roster.nodes[&id].address,
        "running": node.running.is_some(),
        "state": match node.duty {
            Duty::Removed => "leaving",
            _ if node.running.is_none() => "down",
            Duty::Drained => "drained",
            Duty::Full => "running",
        },
        "cores": roster.nodes[&id].cores,
        "leads_catalog": view.catalog().leader == Some(id),
        "groups_led": groups().filter(|it| it.leader == Some(id)).count(),
        "groups_held": roster.replicated_groups().filter(|(_, it)| it.is_held_by(id)).count(),
        "queues_led": queues().filter(|it| it.is_replicated && it.leader == Some(id)).count(),
        "one_copy_queues": one_copy_queues(db, id).count(),
    })
}

pub(super) async fn get(call: Call) -> Outcome {
    call.broker.refresh_view().await?;
    let db = call.db();
    let (view, roster) = (db.view(), roster(db.view())?);
    let groups = |health| view.replicated_groups().filter(|it| it.1.health() == health).count();
    let is_moving = |id| roster.copies_of(id).is_some_and(|it| it.unsettled_epoch().is_some());
    let misled = view.replicated_groups().filter(|(_, it)| {
        let is_able = |node: &&NodeId| it.online.contains(node) && roster.is_on_duty(**node);
        it.members.iter().find(is_able).is_some_and(|&best| it.leader != Some(best))
    });
    call.one(Some(json!({
        "name": call.broker.cluster_name(&db),
        "node": call.broker.node,
        "copies": roster.copies,
        "nodes": view.nodes().iter().map(|it| node_record(it, &db, roster)).collect::<Value>(),
        "groups": {
            "total": view.replicated_groups().count(),
            "without_leader": groups(Health::LacksLeader),
            "lacking_copy": groups(Health::LacksCopy),
            "moving_copies": view.replicated_groups().filter(|it| is_moving(it.0)).count(),
            "moving_leader": misled.count(),
        },
        "queues": {
            "total": db.queue_count(),
            "without_leader": db.queues_in(Health::LacksLeader).count(),
            "lacking_copy": db.queues_in(Health::LacksCopy).count(),
        },
    })))
}

/// The queues that lack a leader, and then those that lack a copy.
pub(super) async fn troubled_queues(call: Call) -> Outcome {
    call.broker.refresh_view().await?;
    let db = call.db();
    let (view, all) = (db.view(), [Health::LacksLeader, Health::LacksCopy]);
    let queues = all.into_iter().flat_map(|health| db.queues_in(health));
    call.list_of(queues.filter(|def| call.may_access(&def.vhost, &db.topology)), |def| {
        let placement = view.placement(def.shard);
        json!({
            "name": text(&def.name),
            "vhost": text(&def.vhost),
            "leader": placement.leader.and_then(|it| view.name_of(it)),
            "members": view.names_of(&placement.members),
            "online": view.names_of(&placement.online),
        })
    })
}

/// What would be deleted with the node.
pub(super) async fn queues_of_node(call: Call) -> Outcome {
    let node = node_facts::find(&call).await?;
    call.broker.refresh_stats().await?;
    let db = call.db();
    let mut queues = Vec::from_iter(one_copy_queues(&db, node));
    queues.sort_by_key(|def| (&def.vhost, &def.name));
    call.list_of(queues, |def| {
        let report = db.queue_stats.get(&def.id).map(|it| it.report).unwrap_or_default();
        json!({
            "name": text(&def.name),
            "vhost": text(&def.vhost),
            "type": def.hidden_queue_of.map_or(def.kind.name(), |_| "delayed exchange"),
            "durable": def.durable,
            "exclusive": def.owner.is_some(),
            "messages": db.has_figures(def).then(|| report.messages()),
        })
    })
}

/// The node of the path, and its name in the roster.
async fn named(call: &Call) -> Result<(NodeId, String), Failure> {
    let (node, view) = (node_facts::find(call).await?, call.broker.view());
    Ok((node, roster(&view)?.nodes.get(&node).ok_or_else(Failure::not_found)?.name.clone()))
}

async fn edit(call: &Call, edit: NodeEdit) -> Outcome {
    let what = match &edit {
        NodeEdit::Drain(name) => format!("drains the node {name:?}"),
        NodeEdit::Revive(name) => format!("ends the drain of the node {name:?}"),
        NodeEdit::Remove(name) => format!("removes the node {name:?}"),
        NodeEdit::Rebalance => "rebalances the cluster".into(),
    };
    call.broker.edit_nodes(edit).await?;
    tracing::info!("the user {:?} {what}", call.user.name);
    Ok(no_content())
}

pub(super) async fn drain(call: Call) -> Outcome {
    edit(&call, NodeEdit::Drain(named(&call).await?.1)).await
}

pub(super) async fn revive(call: Call) -> Outcome {
    edit(&call, NodeEdit::Revive(named(&call).await?.1)).await
}

pub(super) async fn remove(call: Call) -> Outcome {
    let (node, name) = named(&call).await?;
    let count = one_copy_queues(&call.db(), node).count();
    if count > 0 && !call.flag("delete-queues") {
        return Err(Failure::bad(format_args!(
            "the node has the only copy of some queues ({count}); add ?delete-queues=true to delete them with it"
        )));
    }
    edit(&call, NodeEdit::Remove(name)).await
}

/// A single broker has nothing to move.
pub(super) async fn rebalance(call: Call) -> Outcome {
    match call.broker.peers {
        Some(_) => edit(&call, NodeEdit::Rebalance).await,
        None => Ok(no_content()),
    }
}
