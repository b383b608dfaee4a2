//! The thread that writes a node's catalog, so that a slow disk delays no heartbeat and no lease.

use std::time::Instant;

use crossbeam_channel::{Receiver, RecvTimeoutError};

use crate::catalog::{Storage, Write};
use crate::runtime::catalog_thread::MAINTENANCE_INTERVAL;
use crate::runtime::clock::ClockRecorder;
use crate::runtime::database::Database;

pub(super) enum Job {
    Commit(Vec<Write>),
    /// It runs between two commits.
    Use(Box<dyn FnOnce(&mut Database) + Send>),
}

/// Commits each job and reports it `done`, until there is no sender. One that fails is tried again
/// each second, when it also calls `maintain`.
pub(super) fn run(
    mut database: Database,
    mut recorder: ClockRecorder,
    jobs: &Receiver<Job>,
    done: impl Fn(),
    maintain: impl Fn(),
) {
    let (mut next_maintenance, mut job, mut has_failed) =
        (Instant::now() + MAINTENANCE_INTERVAL, None, false);
    loop {
        match jobs.recv_deadline(next_maintenance) {
            Ok(Job::Commit(writes)) => job = Some(writes),
            Ok(Job::Use(act)) => {
                recorder.store(&mut database);
                act(&mut database);
            }
            Err(RecvTimeoutError::Timeout) => {
                next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
                recorder.store_if_due(&mut database);
                maintain();
            }
            Err(RecvTimeoutError::Disconnected) => return recorder.store(&mut database),
        }
        match job.as_ref().map(|writes| database.commit(writes)) {
            Some(Ok(())) => {
                (job, has_failed) = (None, false);
                done();
            }
            Some(Err(error)) if !std::mem::replace(&mut has_failed, true) => {
                tracing::error!("cannot write the catalog, and will keep trying: {error}")
            }
            _ => {}
        }
    }
}
