//! Standing for election sooner than openraft's own timeouts would.

use std::cell::Cell;
use std::time::Duration;

use openraft::ServerState;
use openraft::async_runtime::{AsyncRuntime, WatchReceiver};
use openraft::raft::TransferLeaderRequest;
use openraft::type_config::alias::VoteOf;

use super::consensus::Consensus;
use super::executor::Runtime;
use super::pace::Patience;
use super::{Raft, Types};
use crate::base::ids::NodeId;

/// When a leader's process has ended, the survivors stand this far apart.
const STAGGER: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct Candidacy {
    /// Set while the replica seeks a leader.
    patience: Cell<Option<Patience>>,
    /// The last whose leader it was told is dead.
    dead_vote: Cell<Option<VoteOf<Types>>>,
}

impl Candidacy {
    pub(super) fn note_dead(&self, dead: NodeId, consensus: &Consensus) {
        let candidacy = consensus.inspect(|it| {
            let mut survivors = it.membership_config.voter_ids().filter(|&it| it != dead);
            let rank = survivors.position(|it| it == consensus.node);
            rank.filter(|_| it.vote.leader_id.node_id == dead).map(|rank| (it.vote, rank as u32))
        });
        let Some((vote, rank)) = candidacy.flatten() else { return };
        if self.dead_vote.replace(Some(vote)) == Some(vote) {
            return;
        }
        consensus.spawn(|raft| async move {
            end_loyalty(&raft, vote).await;
            Runtime::sleep(STAGGER / 5 + STAGGER * rank).await;
            for _ in 0..3 {
                if raft.metrics().borrow_watched().vote != vote {
                    return;
                }
                _ = raft.trigger().elect(true).await;
                Runtime::sleep(2 * STAGGER).await;
            }
        });
    }

    /// A leader has last called at `heard_ms`.
    pub(super) fn seek_leader(&self, heard_ms: Option<u64>, consensus: &Consensus) {
        let Some((state, vote)) = consensus.inspect(|it| (it.state, it.vote)) else { return };
        if state == ServerState::Leader {
            consensus.spawn(|raft| async move { _ = raft.trigger().heartbeat().await });
            return self.stop_seeking_leader();
        }
        let (now_ms, random) = (consensus.executor.now_ms(), consensus.executor.random());
        match self.patience.get() {
            None => self.patience.set(Some(Patience::first(heard_ms.is_some(), now_ms, random))),
            Some(patience) if patience.is_over(heard_ms, now_ms) => {
                self.patience.set(Some(patience.next(now_ms, random)));
                let is_anothers = vote.leader_id.node_id != consensus.node;
                consensus.spawn(|raft| async move {
                    if is_anothers {
                        end_loyalty(&raft, vote).await;
                    }
                    _ = raft.trigger().elect(true).await;
                });
            }
            Some(_) => {}
        }
    }

    pub(super) fn stop_seeking_leader(&self) {
        self.patience.set(None);
    }
}

/// A transfer to the leader itself ends its lease, and starts no election.
async fn end_loyalty(raft: &Raft, vote: VoteOf<Types>) {
    let request = TransferLeaderRequest::new(vote, vote.leader_id.node_id, None);
    _ = raft.handle_transfer_leader(request).await;
}
