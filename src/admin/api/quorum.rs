//! The members of a queue, and the health checks of a cluster.

use serde_json::{Value, json};

use super::health::{detailed_verdict, verdict};
use super::queues;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::text;
use crate::admin::stats::ManagementDb;
use crate::base::ids::Name;
use crate::topology::roster::Duty;
use crate::topology::{Pattern, QueueDef, QueueKind};

/// A failed check names at most so many queues.
const NAMED_QUEUES_MAX: usize = 100;

/// Those that the user may see, in RabbitMQ's form.
fn described<'a>(
    call: &Call,
    db: &ManagementDb,
    queues: impl Iterator<Item = &'a QueueDef>,
) -> Vec<Value> {
    let visible = queues.filter(|def| call.may_access(&def.vhost, &db.topology));
    let describe = |def: &QueueDef| {
        json!({
            "name": text(&def.name),
            "readable_name": def.resource().to_string(),
            "virtual_host": text(&def.vhost),
            "type": def.kind.name(),
        })
    };
    visible.take(NAMED_QUEUES_MAX).map(describe).collect()
}

/// A quorum queue that has one copy keeps no Raft log, and is its own leader.
pub(super) async fn status(call: Call) -> Outcome {
    let (view, def) = (call.broker.refresh_view().await?, queues::find(&call)?);
    let placement = view.placement(def.shard);
    if def.kind != QueueKind::Quorum && !placement.is_replicated {
        return verdict(Some(format!("{}_queue_not_supported", def.kind.name())));
    }
    let members = view.nodes().iter().filter(|it| placement.members.contains(&it.id));
    call.list(members.map(|node| {
        let state = match node.running {
            None => "noproc",
            Some(_) if placement.leader == Some(node.id) => "leader",
            Some(_) => "follower",
        };
        let membership = if placement.voters.contains(&node.id) { "voter" } else { "promotable" };
        json!({"Node Name": node.name, "Raft State": state, "Membership": membership})
    }))
}

/// Fails if stopping this node would leave the catalog or a group without a majority, even one that
/// has no queue yet.
pub(super) async fn is_critical(call: Call) -> Outcome {
    let view = call.broker.refresh_view().await?;
    let (db, own) = (call.db(), view.own());
    let is_catalog = view.catalog().depends_on(own);
    if !is_catalog && !view.replicated_groups().any(|(_, it)| it.depends_on(own)) {
        return verdict(None);
    }
    let critical = db.listed_queues().filter(|def| view.placement(def.shard).depends_on(own));
    let mut queues = described(&call, &db, critical);
    queues.extend(is_catalog.then(|| {
        json!({"name": "catalog", "readable_name": "the catalog", "virtual_host": "(not applicable)", "type": "process"})
    }));
    let reason =
        "There are quorum queues that would lose their quorum if the target node is shut down";
    detailed_verdict(Some(reason.into()), json!({"queues": queues}))
}

/// A queue that is stopped by damaged files counts as having none.
pub(super) async fn leaders(call: Call) -> Outcome {
    let pattern = call.parameter("pattern").map(Name::to_string).unwrap_or_default();
    let pattern = Pattern::new(&pattern).map_err(Failure::bad)?;
    call.broker.refresh_stats().await?;
    let db = call.db();
    let lacks_leader = |def: &&QueueDef| {
        let placement = db.view().placement(def.shard);
        let is_damaged = || db.queue_stats.get(&def.id).is_some_and(|it| it.report.is_damaged);
        (def.kind == QueueKind::Quorum || placement.is_replicated)
            && (placement.leader.is_none() || is_damaged())
            && call.path_matches("vhost", &def.vhost)
            && pattern.matches(&def.name)
    };
    let leaderless = Vec::from_iter(db.listed_queues().filter(lacks_leader));
    if leaderless.is_empty() {
        return verdict(None);
    }
    let queues = described(&call, &db, leaderless.iter().copied());
    let names = queues.iter().take(10).filter_map(|it| it["readable_name"].as_str());
    let names = String::from_iter(names.map(|it| format!("; {it}")));
    let reason = format!("queues that have no leader, or are stopped: {}{names}", leaderless.len());
    detailed_verdict(Some(reason), json!({"queues": queues}))
}

/// Passes if all nodes run, but for those that are being removed.
pub(super) async fn is_complete(call: Call) -> Outcome {
    let view = call.broker.refresh_view().await?;
    let staying = || view.nodes().iter().filter(|it| it.duty != Duty::Removed);
    let down = Vec::from_iter(staying().filter(|it| it.running.is_none()).map(|it| &*it.name));
    let reason =
        || format!("of {} nodes, these do not run: {}", staying().count(), down.join(", "));
    verdict((!down.is_empty()).then(reason))
}
