//! Fetching the figures that have changed on the other nodes.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::questions::Question;
use crate::admin::broker::Broker;
use crate::admin::failure::Failure;
use crate::admin::stats::{Changes, Summary};
use crate::base::ids::NodeId;

/// Locked during a round, and holds when the last one began.
#[derive(Default)]
pub(in crate::admin) struct FigureRounds(Mutex<Option<Instant>>);

impl FigureRounds {
    /// One round serves all requests that came before it, so none waits for a slow node more than
    /// twice. This must not be cancelled.
    pub(in crate::admin) async fn fetch(&self, broker: &Arc<Broker>, came: Instant) {
        let mut began = self.0.lock().await;
        if *began > Some(came) {
            return;
        }
        *began = Some(Instant::now());
        let mut fetches = JoinSet::new();
        for node in broker.view().running_peers().map(|it| it.id) {
            let broker = broker.clone();
            fetches.spawn(async move {
                if let Err(failure) = fetch_from(&broker, node).await {
                    tracing::debug!("figures are left out, as {}", failure.reason);
                    broker.db().note_silent(node);
                }
            });
        }
        fetches.join_all().await;
    }
}

async fn fetch_from(broker: &Broker, node: NodeId) -> Result<(), Failure> {
    let Some(mut fetch) = broker.db().begin_fetch(node) else { return Ok(()) };
    let (mut changes, summary): (Changes, Summary) =
        broker.ask_node(node, Question::Figures(fetch.serial())).await?;
    loop {
        {
            let (is_last, mut db) = (changes.is_last(&summary), broker.db());
            if !db.record_changes(&mut fetch, changes) {
                return Err(Failure::unavailable("the node has fallen silent meanwhile"));
            } else if is_last {
                db.finish_fetch(fetch, summary);
                return Ok(());
            }
        }
        changes = broker.ask_node(node, Question::MoreFigures(fetch.serial())).await?;
    }
}

pub(super) async fn first_page(
    broker: &Arc<Broker>,
    serial: u64,
) -> Result<(Changes, Summary), Failure> {
    broker.refresh_own_stats().await?;
    let (totals, db) = (broker.totals().await?, broker.db());
    Ok((db.changes_after(serial), db.summary(&totals, &broker.listeners)))
}
