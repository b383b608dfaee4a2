//! The thread that runs the catalog.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::backup::Cut;
use super::clock::ClockRecorder;
use super::database::Database;
use super::node::NodeInput;
use crate::base::ids::ShardId;
use crate::base::limits::TURN_CHANGE_BYTES;
use crate::base::memory::Charge;
use crate::catalog::Catalog;
use crate::command::{Envelope, Responder, ToCatalog};
use crate::topology::Change;

pub(super) const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// A snapshot of the topology, and then each batch of changes. A batch is here before any shard
/// has it.
pub type Feed = Receiver<Arc<[Change]>>;

pub(super) enum CatalogInput {
    Commands(Vec<ToCatalog>),
    /// Asks for a [`Feed`], which replaces any earlier one.
    Watch(Responder<Feed>, Responder<()>),
    /// Has a backup's cut made, while nothing is committed.
    Cut {
        shards: u16,
        responder: Responder<anyhow::Result<Cut>>,
    },
    Stop,
    /// Only for a node of a cluster.
    Node(NodeInput),
}

/// The sending end of a [`Feed`].
pub(super) struct Watcher {
    changes: Sender<Arc<[Change]>>,
    wake: Responder<()>,
    /// The weight of the changes since the reader was last woken.
    unread_bytes: usize,
}

impl Watcher {
    pub(super) fn new(
        snapshot: Vec<Change>,
        responder: Responder<Feed>,
        wake: Responder<()>,
    ) -> Self {
        let (changes, feed) = crossbeam_channel::unbounded();
        _ = changes.send(snapshot.into());
        responder.send(feed);
        Self { changes, wake, unread_bytes: 0 }
    }

    /// Every shard is sent the same changes, so the feed gets a copy of the first's.
    ///
    /// Changes that wait in the feed keep deleted definitions in memory. Waking the reader for each
    /// would slow every declare.
    pub(super) fn observe(&mut self, shard: ShardId, envelope: &Envelope) {
        let (Envelope::Changes(changes), 0) = (envelope, shard.0) else { return };
        _ = self.changes.send(changes.clone());
        self.unread_bytes += changes.iter().map(Change::weight_bytes).sum::<usize>();
        if self.unread_bytes >= TURN_CHANGE_BYTES {
            self.unread_bytes = 0;
            self.wake.send(());
        }
    }
}

/// Serves `inputs` until it is told to stop, and calls `maintain` once a second.
pub(super) fn run(
    mut catalog: Catalog,
    mut database: Database,
    mut recorder: ClockRecorder,
    mut charge: Charge,
    inputs: &Receiver<CatalogInput>,
    send_to_shard: impl Fn(ShardId, Envelope),
    maintain: impl Fn(),
) {
    let (mut next_maintenance, mut is_stopping) = (Instant::now() + MAINTENANCE_INTERVAL, false);
    let mut watcher = None;
    while !is_stopping {
        charge.set(catalog.weight_bytes());
        let first = match inputs.recv_deadline(next_maintenance) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        // All the commands that came during the last commit share the next one.
        let mut commands = Vec::new();
        for input in first.into_iter().chain(inputs.try_iter()) {
            match input {
                CatalogInput::Commands(more) => commands.extend(more),
                CatalogInput::Watch(responder, wake) => {
                    watcher = Some(Watcher::new(catalog.snapshot(), responder, wake))
                }
                CatalogInput::Cut { shards, responder } => {
                    recorder.store(&mut database);
                    responder.send(Cut::make(shards, &send_to_shard, &mut database));
                }
                CatalogInput::Stop => is_stopping = true,
                CatalogInput::Node(_) => unreachable!("a single broker has no links"),
            }
        }
        catalog.handle(commands, &mut database, |shard, envelope| {
            watcher.iter_mut().for_each(|it| it.observe(shard, &envelope));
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
