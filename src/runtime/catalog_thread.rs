//! The thread that runs the catalog.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::backup::Cut;
use super::clock::ClockRecorder;
use super::database::Database;
use crate::base::ids::ShardId;
use crate::catalog::Catalog;
use crate::command::{Envelope, Responder, ToCatalog};
use crate::topology::Change;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// A snapshot of the topology, and then each batch of changes. A batch is here before any shard
/// has it.
pub type Feed = Receiver<Arc<[Change]>>;

pub(super) enum CatalogInput {
    Commands(Vec<ToCatalog>),
    /// Asks for a [`Feed`], which replaces any earlier one.
    Watch(Responder<Feed>),
    /// Has a backup's cut made, while nothing is committed.
    Cut {
        shards: u16,
        responder: Responder<anyhow::Result<Cut>>,
    },
    Stop,
}

/// Serves `inputs` until it is told to stop, and calls `maintain` once a second.
pub(super) fn run(
    mut catalog: Catalog,
    mut database: Database,
    mut recorder: ClockRecorder,
    inputs: &Receiver<CatalogInput>,
    send_to_shard: impl Fn(ShardId, Envelope),
    maintain: impl Fn(),
) {
    let (mut next_maintenance, mut is_stopping) = (Instant::now() + MAINTENANCE_INTERVAL, false);
    let mut watcher = None;
    while !is_stopping {
        let first = match inputs.recv_deadline(next_maintenance) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        // All the commands that came during the last commit share the next one.
        let mut commands = Vec::new();
        for input in first.into_iter().chain(inputs.try_iter()) {
            match input {
                CatalogInput::Commands(more) => commands.extend(more),
                CatalogInput::Watch(responder) => {
                    let (changes, feed) = crossbeam_channel::unbounded();
                    _ = changes.send(catalog.snapshot().into());
                    watcher = Some(changes);
                    responder.send(feed);
                }
                CatalogInput::Cut { shards, responder } => {
                    recorder.store(&mut database);
                    responder.send(Cut::make(shards, &send_to_shard, &mut database));
                }
                CatalogInput::Stop => is_stopping = true,
            }
        }
        catalog.handle(commands, &mut database, |shard, envelope| {
            // Every shard is sent the same changes, so the watcher gets a copy of the first's.
            if let (Some(watcher), Envelope::Changes(changes), 0) = (&watcher, &envelope, shard.0) {
                _ = watcher.send(changes.clone());
            }
            send_to_shard(shard, envelope)
        });
        if Instant::now() >= next_maintenance {
            next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
            recorder.store_if_due(&mut database);
            maintain();
        }
    }
    recorder.store(&mut database);
}
