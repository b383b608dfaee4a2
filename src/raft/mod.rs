//! One copy of a Raft group, as a state machine that does no I/O. Consensus is openraft's, and no
//! other part names it.
//!
//! The owner of a [`Replica`] feeds it messages, runs the [`Executor`], and then carries out its
//! [`Output`]s and applies what is committed. While it has a [`Reign`], it may propose.

mod candidacy;
mod channels;
mod consensus;
mod entry;
mod executor;
mod leadership;
mod membership;
mod network;
mod pace;
mod storage;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::{AsyncRuntime, WatchReceiver};
use openraft::{EmptyNode, RaftMetrics, ServerState};

use self::candidacy::Candidacy;
use self::consensus::Consensus;
use self::entry::Proposal;
pub use self::entry::{Applied, Reign};
pub use self::executor::Executor;
use self::executor::Runtime;
use self::leadership::Leadership;
pub use self::membership::Members;
use self::network::Network;
pub use self::network::{Message, Transfer};
pub use self::pace::Pace;
pub use self::storage::Flush;
use self::storage::Storage;
use crate::base::ids::NodeId;
use crate::base::raft_log::{LogWrite, RaftLog};

/// How long a step of openraft's is waited for before it is tried again.
const RETRY_MS: u64 = 150;

openraft::declare_raft_types!(
    pub Types: D = Proposal, R = (), NodeId = NodeId, Node = EmptyNode, AsyncRuntime = Runtime
);

type Raft = openraft::Raft<Types, Storage>;

/// What a replica's owner must do, in this order.
pub enum Output {
    /// It may be lost, but not overtaken by another of its kind.
    Send(NodeId, Message),
    Write(LogWrite),
    /// Goes to [`Replica::flushed`] once all that came before it is on disk.
    Flush(Flush),
    /// Goes to [`Replica::finish_transfer`], or is dropped if that fails.
    Transfer(Transfer),
    /// The owner takes on this state, and stores it with [`Replica::applied`].
    Install(Bytes),
}

#[derive(Clone, Default)]
struct Outputs(Rc<RefCell<VecDeque<Output>>>);

impl Outputs {
    fn push(&self, output: Output) {
        self.0.borrow_mut().push_back(output);
    }
}

/// A proposal that a majority has stored.
pub struct Committed {
    pub index: u64,
    /// The stored entry ends with these bytes.
    pub data: Bytes,
    /// When it was proposed, on this node's clock.
    pub at_ms: u64,
    /// What [`Replica::propose`] gave it, if that was in the present reign.
    pub own_number: Option<u64>,
}

/// The valid proposals that a log has after `applied`, whether or not a majority had them.
pub fn rest_of(log: &RaftLog, applied: Applied) -> io::Result<Vec<Committed>> {
    let storage = Storage::load(log, applied, Outputs::default())?;
    storage.commit_all();
    let passed = std::iter::from_fn(|| storage.peek().map(|_| storage.pass())).flatten();
    let data = passed.filter_map(|(log_id, proposal)| match proposal {
        Proposal::Data { at_ms, data, .. } => {
            Some(Committed { index: log_id.index, data, at_ms, own_number: None })
        }
        Proposal::Opening { .. } => None,
    });
    Ok(data.collect())
}

pub struct Replica {
    consensus: Consensus,
    candidacy: Candidacy,
    leadership: Leadership,
    storage: Storage,
    network: Network,
    outputs: Outputs,
    /// How much of the applied log is kept for followers that lag.
    tail_bytes: usize,
    pace: Pace,
    /// These two are cleared by the tasks that they stand for.
    is_changing_members: Rc<Cell<bool>>,
    is_purging: Rc<Cell<bool>>,
}

pub struct Start<'a> {
    pub node: NodeId,
    pub log: &'a RaftLog,
    pub applied: Applied,
    /// Whether this node begins the group, as its only member, unless it has done so.
    pub founds: bool,
    pub tail_bytes: usize,
    pub pace: Pace,
}

impl Replica {
    pub fn start(start: Start, executor: &Executor) -> io::Result<Self> {
        let (outputs, tail_bytes, pace) = (Outputs::default(), start.tail_bytes, start.pace);
        let storage = Storage::load(start.log, start.applied.clone(), outputs.clone())?;
        let network = Network::new(outputs.clone(), tail_bytes / 2, executor);
        Ok(Self {
            consensus: Consensus::start(&start, network.clone(), storage.clone(), executor),
            candidacy: Candidacy::default(),
            leadership: Leadership::default(),
            storage,
            network,
            outputs,
            tail_bytes,
            pace,
            is_changing_members: Rc::default(),
            is_purging: Rc::default(),
        })
    }

    pub fn receive(&self, from: NodeId, message: Message) {
        // An empty replica is a learner. Only a candidate that has missed its leaving takes it for a
        // voter, and must not win because the replica has dropped what it had.
        let may_take = !(message.asks_for_vote() && self.storage.is_empty());
        match self.consensus.raft().filter(|_| may_take) {
            Some(raft) => {
                self.network.receive(from, message, raft.clone(), &self.consensus.executor)
            }
            None => message
                .refusal()
                .into_iter()
                .for_each(|it| self.outputs.push(Output::Send(from, it))),
        }
    }

    /// The nodes with which messages can be exchanged in both directions.
    pub fn set_reachable(&self, nodes: &BTreeSet<NodeId>) {
        self.network.set_reachable(nodes);
        self.consensus.executor.note_work();
    }

    /// That node's process has ended, or is about to. If it led, an election need not wait for its lease to lapse.
    pub fn note_dead(&self, dead: NodeId) {
        self.candidacy.note_dead(dead, &self.consensus);
    }

    /// Comes again and again while no leader runs the group. One that is elected then keeps the others
    /// loyal, and the others stand for election if they hear nothing.
    pub fn seek_leader(&self) {
        self.candidacy.seek_leader(self.network.leader_heard_ms(), &self.consensus);
    }

    pub fn stop_seeking_leader(&self) {
        self.candidacy.stop_seeking_leader();
    }

    pub fn next_output(&self) -> Option<Output> {
        self.outputs.0.borrow_mut().pop_front()
    }

    pub fn flushed(&self, flush: Flush) {
        flush.finish();
        self.consensus.executor.note_work();
    }

    pub fn finish_transfer(&self, transfer: Transfer, state: Option<Bytes>) {
        state.into_iter().zip([transfer]).for_each(|(state, transfer)| transfer.finish(state));
        self.consensus.executor.note_work();
    }

    /// The next valid proposal, if `can_apply` finds its data ready to be applied. The owner must
    /// have carried out all outputs first.
    pub fn next_committed(&self, can_apply: impl Fn(&Bytes) -> bool) -> Option<Committed> {
        loop {
            if matches!(self.storage.peek()?, Some(Proposal::Data { data, .. }) if !can_apply(&data))
            {
                return None;
            }
            match self.storage.pass() {
                Some((log_id, Proposal::Data { place, at_ms, data })) => {
                    let own_number = (self.reign() == Some(place.reign)).then_some(place.number);
                    return Some(Committed { index: log_id.index, data, at_ms, own_number });
                }
                Some((log_id, Proposal::Opening { nonce })) => {
                    self.leadership.note_opening(nonce, log_id)
                }
                None => {}
            }
        }
    }

    pub fn applied(&self) -> Applied {
        self.storage.applied()
    }

    pub fn applied_index(&self) -> u64 {
        self.storage.applied_index()
    }

    /// That of its last entry, committed or not.
    pub fn last_index(&self) -> u64 {
        self.storage.last_index()
    }

    pub fn unapplied_bytes(&self) -> usize {
        self.storage.unapplied_bytes()
    }

    pub fn log_bytes(&self) -> usize {
        self.storage.log_bytes()
    }

    /// Set while this node leads, and has applied all that earlier leaders committed.
    pub fn reign(&self) -> Option<Reign> {
        self.leadership.reign()
    }

    /// Returns the proposal's number in the reign. If it fails, the reign ends.
    pub fn propose(&self, data: Bytes) -> u64 {
        self.leadership.propose(data, &self.consensus)
    }

    /// Opens or ends a reign, and keeps the log short. It comes after each run of the executor.
    pub fn follow_raft(&self) {
        let term = self
            .consensus
            .inspect(|it| (it.state == ServerState::Leader).then_some(it.current_term));
        let led_term = term.flatten().filter(|_| self.is_backed_within(self.pace.unbacked_ms));
        self.leadership.follow(led_term, &self.consensus);
        if self.storage.log_bytes() > self.tail_bytes {
            self.purge(self.tail_bytes / 4 * 3);
        }
    }

    /// For a leader: whether a majority has answered a call that it sent no longer ago.
    pub fn is_backed_within(&self, ms: u64) -> bool {
        let is_backed = |it: &RaftMetrics<Types>| {
            // This runs in every turn, and `voter_ids` allocates.
            let mut voters = it.membership_config.membership().get_joint_config().iter().flatten();
            let acked_ms = it.last_quorum_acked.map(|at| at.into_inner().ms());
            acked_ms.is_some_and(|at_ms| self.consensus.executor.now_ms() < at_ms + ms)
                || voters.all(|&it| it == self.consensus.node)
        };
        self.consensus.inspect(is_backed) == Some(true)
    }

    /// Whether it leads, and a follower that it can reach lacks the entry at `index`.
    pub fn has_laggard(&self, index: u64) -> bool {
        let has_laggard = |it: &RaftMetrics<Types>| {
            it.replication.iter().flatten().any(|(&node, matched)| {
                let lacks = matched.is_none_or(|it| it.index < index);
                lacks && node != self.consensus.node && self.network.is_reachable(node)
            })
        };
        self.consensus.inspect(has_laggard) == Some(true)
    }

    /// Drops applied entries until about `kept_bytes` are left. A follower that lacks one gets a transfer.
    pub fn purge(&self, kept_bytes: usize) {
        if self.is_purging.get() {
            return;
        }
        // The last ones stay however large they are, while a follower is taking them.
        let spared_count = if self.has_laggard(self.last_index()) { 2 } else { 0 };
        let Some(index) = self.storage.purge_index(kept_bytes, spared_count) else { return };
        self.network.give_up_through(index);
        self.consensus.spawn(|raft| {
            let is_purging = self.is_purging.clone();
            is_purging.set(true);
            async move {
                _ = raft.trigger().snapshot().await;
                // Raft purges only what it knows a snapshot to cover.
                let (mut metrics, pause) = (raft.metrics(), Duration::from_millis(RETRY_MS));
                let is_covered =
                    |it: &RaftMetrics<Types>| it.snapshot.is_some_and(|it| it.index >= index);
                _ = Runtime::timeout(pause, metrics.wait_until(is_covered)).await;
                _ = raft.trigger().purge_log(index).await;
                let is_purged =
                    |it: &RaftMetrics<Types>| it.purged.is_some_and(|it| it.index >= index);
                _ = Runtime::timeout(pause / 10, metrics.wait_until(is_purged)).await;
                is_purging.set(false);
            }
        });
    }

    /// Takes the next step towards these members, if this node leads.
    pub fn seek_members(&self, wanted: &Members) {
        if self.reign().is_none() || self.is_changing_members.get() {
            return;
        }
        // A founder may have had a state before the log began. So every new member gets the state.
        if self.consensus.inspect(|it| it.purged.is_none()) == Some(true) {
            return self.purge(0);
        }
        if let Some(change) =
            self.consensus.inspect(|it| membership::next_change(wanted, it)).flatten()
        {
            let is_changing = self.is_changing_members.clone();
            is_changing.set(true);
            self.consensus.spawn(|raft| async move {
                _ = raft.change_membership(change, true).await;
                is_changing.set(false);
            });
        }
    }

    /// Whether just these are its members, for good.
    pub fn has_members(&self, wanted: &Members) -> bool {
        self.consensus.inspect(|it| membership::are_committed(wanted, it)) == Some(true)
    }

    /// Ends the reign, and has `successor` elected at once.
    pub fn hand_over(&self, successor: NodeId) {
        self.leadership.hand_over(successor, &self.consensus);
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.consensus.inspect(|it| it.current_leader).flatten()
    }

    /// As of the last change of members that is committed.
    pub fn voters(&self) -> Vec<NodeId> {
        self.consensus
            .inspect(|it| it.committed_membership_config.voter_ids().collect())
            .unwrap_or_default()
    }

    /// For a leader: the voters that it reaches and that are up to date, itself included.
    pub fn online(&self) -> Vec<NodeId> {
        let is_online = |&node: &NodeId| {
            let is_up_to_date =
                self.consensus.inspect(|it| membership::is_up_to_date(node, it)) == Some(true);
            is_up_to_date && (node == self.consensus.node || self.network.is_reachable(node))
        };
        self.voters().into_iter().filter(is_online).collect()
    }

    /// openraft has stopped for good, which only a fault of ours can cause.
    pub fn failure(&self) -> Option<String> {
        self.consensus
            .inspect(|it| it.running_state.as_ref().err().map(ToString::to_string))
            .flatten()
    }
}
