//! What only a node itself can tell, asked of whichever the path names.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{health, memory, node};
use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::cluster::Question;
use crate::admin::failure::Failure;
use crate::admin::query::Query;
use crate::base::ids::NodeId;

#[derive(Serialize, Deserialize)]
pub(in crate::admin) enum Fact {
    /// Its entry in the list of nodes.
    Record(Query),
    Memory,
    RelativeMemory,
    Logins,
    /// Null, once those counts are 0 again.
    ResetLogins,
    /// Why its own health check fails, or null.
    Fault,
}

pub(in crate::admin) async fn of_this_node(
    broker: &Arc<Broker>,
    fact: Fact,
) -> Result<Value, Failure> {
    match fact {
        Fact::Record(query) => node::record(broker, &query).await,
        Fact::Memory => Ok(memory::breakdown(broker)),
        Fact::RelativeMemory => Ok(memory::shares(broker)),
        Fact::Logins => node::login_counts(broker).await,
        Fact::ResetLogins => {
            broker.login_counts.reset(&broker.shard_totals().await?);
            Ok(Value::Null)
        }
        Fact::Fault => health::own_fault(broker, None).await.map(Value::from),
    }
}

/// The node that the path names.
pub(super) async fn find(call: &Call) -> Result<NodeId, Failure> {
    let view = call.broker.refresh_view().await?;
    let found = view.nodes().iter().find(|it| *it.name.as_bytes() == **call.part("name"));
    found.map(|it| it.id).ok_or_else(Failure::not_found)
}

pub(super) fn parse(json: &str) -> Result<Value, Failure> {
    serde_json::from_str(json).map_err(Failure::unavailable)
}

pub(super) async fn of_node(call: &Call, node: NodeId, fact: Fact) -> Result<Value, Failure> {
    if node == call.broker.view().own() {
        return of_this_node(&call.broker, fact).await;
    }
    parse(&call.broker.ask_node::<String>(node, Question::Fact(fact)).await?)
}

pub(super) async fn of_named(call: &Call, fact: Fact) -> Result<Value, Failure> {
    of_node(call, find(call).await?, fact).await
}
