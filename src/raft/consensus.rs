//! A replica's instance of openraft: starting it, looking at it, and having it act.

use std::cell::OnceCell;
use std::rc::Rc;

use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{Config, Membership, RaftMetrics, SnapshotPolicy};

use super::network::Network;
use super::storage::Storage;
use super::{Executor, Pace, Raft, Start, Types};
use crate::base::ids::NodeId;

type Metrics = WatchReceiverOf<Types, RaftMetrics<Types>>;

pub(super) struct Consensus {
    pub node: NodeId,
    pub executor: Executor,
    /// Empty until the executor has run.
    running: Rc<OnceCell<(Raft, Metrics)>>,
}

fn config(pace: Pace) -> Config {
    Config {
        heartbeat_interval: pace.heartbeat_ms,
        election_timeout_min: pace.election_ms,
        election_timeout_max: pace.loyalty_ms,
        enable_pre_vote: Some(true),
        enable_leader_restore: Some(false),
        // For a folder that has gone back too little for its generation to show it.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    }
}

impl Consensus {
    pub(super) fn start(
        &Start { node, founds, pace, .. }: &Start,
        network: Network,
        storage: Storage,
        executor: &Executor,
    ) -> Self {
        let made = Raft::new(node, config(pace).into(), network, storage.clone(), storage);
        let this = Self { node, executor: executor.clone(), running: Rc::default() };
        let running = Rc::downgrade(&this.running);
        executor.spawn(async move {
            let raft = made.await.expect("the settings are valid, and the log is whole");
            if let Some(running) = running.upgrade() {
                _ = running.set((raft.clone(), raft.metrics()));
            }
            if founds && raft.is_initialized().await.is_ok_and(|it| !it) {
                _ = raft.initialize(Membership::new_with_defaults(vec![[node].into()], [])).await;
            }
        });
        this
    }

    pub(super) fn raft(&self) -> Option<&Raft> {
        self.running.get().map(|(raft, _)| raft)
    }

    /// Has a task act on openraft, if that is running.
    pub(super) fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce(Raft) -> F) {
        if let Some(raft) = self.raft() {
            self.executor.spawn(task(raft.clone()));
        }
    }

    pub(super) fn inspect<T>(&self, inspect: impl FnOnce(&RaftMetrics<Types>) -> T) -> Option<T> {
        self.running.get().map(|(_, metrics)| inspect(&metrics.borrow_watched()))
    }
}

impl Drop for Consensus {
    fn drop(&mut self) {
        self.spawn(|raft| async move { _ = raft.shutdown().await });
    }
}
