//! A shard's part in a backup's cut: the files as a loss of power at one moment would leave them.
//!
//! Shards cannot make their cuts at the same moment. Say shard 1 makes its own, and then syncs a
//! dead letter of shard 0 and sends the receipt. Shard 0 settles the message, syncs that, and makes
//! its cut. The message is now in neither.
//!
//! So from its cut until all have made theirs, a shard is not told what its disk has done, and the
//! catalog stores nothing. At the moment of the last cut, no shard and no client has then acted on
//! any write that the backup lacks. It is as if the power had failed, and those writes were lost.

use std::io;

use bytes::Bytes;

use super::queues::Queues;
use crate::command::{BackupRequest, Responder};
use crate::session::Context;
use crate::store::{JobToken, Store, SyncPoint};

#[derive(Default)]
pub(super) struct Backup {
    awaited_sync: Option<(SyncPoint, Responder<()>)>,
    /// From the cut until the shard resumes: the jobs that have ended meanwhile.
    held_back: Option<Vec<(JobToken, io::Result<Bytes>)>>,
}

impl Backup {
    pub(super) fn handle(&mut self, request: BackupRequest, queues: &mut Queues, cx: &mut Context) {
        let store = queues.store_mut();
        match request {
            BackupRequest::Sync(responder) => {
                self.awaited_sync = Some((store.request_sync(), responder));
                self.answer_if_synced(store);
            }
            BackupRequest::Cut(responder) => {
                assert!(self.held_back.replace(Vec::new()).is_none(), "one cut is made at a time");
                responder.send(store.pin_files());
            }
            BackupRequest::Resume => {
                for (token, outcome) in self.held_back.take().expect("a cut came first") {
                    self.complete(token, outcome, store);
                }
                queues.begin_turn(cx);
            }
            BackupRequest::Unpin(file, responder) => responder.send(store.unpin(file)),
            BackupRequest::End => store.unpin_all(),
        }
    }

    /// Tells the store of a job that has ended, now or once the shard resumes.
    pub(super) fn complete(
        &mut self,
        token: JobToken,
        outcome: io::Result<Bytes>,
        store: &mut Store,
    ) {
        match &mut self.held_back {
            Some(held_back) => held_back.push((token, outcome)),
            None => {
                store.complete(token, outcome);
                self.answer_if_synced(store);
            }
        }
    }

    fn answer_if_synced(&mut self, store: &Store) {
        if let Some((_, responder)) = self.awaited_sync.take_if(|it| store.is_synced(it.0)) {
            responder.send(());
        }
    }
}
