//! Making a backup's cut across the shards and the catalog. `shard/backup.rs` says why it is sound.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::base::ids::{ShardId, Version};
use crate::command::{BackupRequest, Command, Envelope, Responder, ToShard};
use crate::runtime::database::Database;
use crate::store::PinnedFile;

/// Shards answer within a turn or a sync. Only one that has stopped, or whose disk takes no write,
/// lets this much time pass.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub(in crate::runtime) struct Cut {
    /// The catalog's log.
    pub(super) catalog: Vec<u8>,
    /// Each shard's files, which stay pinned until it is told otherwise.
    pub(super) files: Vec<(ShardId, Vec<PinnedFile>)>,
}

/// Has `send` ask each of `shards`, and waits for their answers. `None` if one is late.
pub(super) fn ask_each<T: Send + 'static>(
    shards: impl Iterator<Item = ShardId>,
    send: impl Fn(ShardId, Responder<T>),
) -> Option<Vec<(ShardId, T)>> {
    let (sender, answers) = crossbeam_channel::unbounded();
    let mut count = 0;
    for shard in shards {
        let sender = sender.clone();
        send(shard, Responder(Arc::new(move |answer| _ = sender.send((shard, answer)))));
        count += 1;
    }
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    (0..count).map(|_| answers.recv_deadline(deadline).ok()).collect()
}

impl Cut {
    /// This must run on the thread that writes the catalog, so that no commit comes between the shards' cuts.
    pub(in crate::runtime) fn make(
        shards: u16,
        send: impl Fn(ShardId, Envelope),
        database: &mut Database,
    ) -> Result<Self> {
        let shards = (0..shards).map(ShardId);
        let tell = |shard, request| {
            let commands = vec![Command::Shard(ToShard::Backup(request))];
            send(shard, Envelope::Commands { version: Version(0), commands });
        };
        let files = ask_each(shards.clone(), |shard, it| tell(shard, BackupRequest::Cut(it)));
        shards.for_each(|shard| tell(shard, BackupRequest::Resume));
        Ok(Self {
            files: files.context("a core did not answer in time")?,
            catalog: database.log_bytes().context("cannot read the catalog")?,
        })
    }
}
