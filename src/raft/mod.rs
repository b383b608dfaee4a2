//! One copy of a Raft group, as a state machine that does no I/O. Consensus is openraft's, and no
//! other part names it.
//!
//! The owner of a [`Replica`] feeds it messages, runs the [`Executor`], and then carries out its
//! [`Output`]s and applies what is committed. While it has a [`Reign`], it may propose.

mod channels;
mod entry;
mod executor;
mod membership;
mod network;
mod storage;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::{AsyncRuntime, WatchReceiver};
use openraft::raft::TransferLeaderRequest;
use openraft::type_config::alias::{VoteOf, WatchReceiverOf};
use openraft::{Config, EmptyNode, Membership, RaftMetrics, ServerState, SnapshotPolicy};

pub use self::entry::{Applied, Reign};
use self::entry::{Place, Proposal};
pub use self::executor::Executor;
use self::executor::Runtime;
pub use self::membership::Members;
use self::network::Network;
pub use self::network::{Message, Transfer};
pub use self::storage::Flush;
use self::storage::Storage;
use crate::base::ids::NodeId;
use crate::base::raft_log::{LogWrite, RaftLog};

/// How long a step of openraft's is waited for before it is tried again.
const RETRY_MS: u64 = 150;
/// How long a hand-over may take before its leader opens a reign again.
const HAND_OVER_MS: u64 = 600;
/// A replica that is told to seek a leader stands for election after a silence of this, and up to as
/// long again. It begins at one step if it has never heard a leader, and grows by one with each try.
const PATIENCE_MS: u64 = 400;
const PATIENCE_STEP_MS: u64 = 100;
const PATIENCE_MAX_MS: u64 = 1500;
/// When a leader's process has ended, the survivors stand for election this far apart.
const CANDIDACY_STAGGER: Duration = Duration::from_millis(25);

/// How closely the replicas of a group watch each other.
#[derive(Clone, Copy)]
pub struct Pace {
    heartbeat_ms: u64,
    /// A follower waits out its loyalty, and then between this and as long again.
    election_ms: u64,
    /// A voter that has heard from its leader votes for no other for this long, unless that is dead
    /// or hands over.
    pub loyalty_ms: u64,
    /// A leader that has not heard from a majority for this long ends its reign.
    unbacked_ms: u64,
}

impl Pace {
    /// For the group that must find out by itself that a node has failed.
    pub const BRISK: Self =
        Self { heartbeat_ms: 150, election_ms: 200, loyalty_ms: 500, unbacked_ms: 1000 };
    /// For the many that are told, by [`Replica::note_dead`] and [`Replica::seek_leader`]. Their
    /// heartbeats would be most of what an idle node does.
    pub const CALM: Self =
        Self { heartbeat_ms: 1000, election_ms: 2000, loyalty_ms: 3000, unbacked_ms: 3000 };
}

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Following,
    Opening {
        nonce: u64,
    },
    /// With the place of the last proposal.
    Reigning {
        term: u64,
        place: Place,
    },
    /// It is handing over, and opens no reign before this time.
    Resigned {
        until_ms: u64,
    },
}

/// What a replica shares with its tasks.
struct Shared {
    raft: OnceCell<(Raft, WatchReceiverOf<Types, RaftMetrics<Types>>)>,
    role: Cell<Role>,
    is_changing_members: Cell<bool>,
    is_purging: Cell<bool>,
}

pub struct Replica {
    node: NodeId,
    executor: Executor,
    shared: Rc<Shared>,
    storage: Storage,
    network: Network,
    outputs: Outputs,
    /// How much of the applied log is kept for followers that lag.
    tail_bytes: usize,
    pace: Pace,
    /// While it seeks a leader: since when it has waited, and for how long it will.
    patience: Cell<Option<Patience>>,
    /// The last whose leader it was told is dead.
    dead_vote: Cell<Option<VoteOf<Types>>>,
}

#[derive(Clone, Copy)]
struct Patience {
    since_ms: u64,
    least_ms: u64,
    for_ms: u64,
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
        let Start { node, log, applied, founds, tail_bytes, pace } = start;
        let outputs = Outputs::default();
        let storage = Storage::load(log, applied, outputs.clone())?;
        let network = Network::new(outputs.clone(), tail_bytes / 2, executor);
        let (raft, is_changing_members, is_purging) = Default::default();
        let shared =
            Rc::new(Shared { raft, role: Role::Following.into(), is_changing_members, is_purging });
        let config = Config {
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
        };
        let made =
            Raft::new(node, config.into(), network.clone(), storage.clone(), storage.clone());
        let owner = Rc::downgrade(&shared);
        executor.spawn(async move {
            let raft = made.await.expect("the settings are valid, and the log is whole");
            if let Some(shared) = owner.upgrade() {
                _ = shared.raft.set((raft.clone(), raft.metrics()));
            }
            if founds && raft.is_initialized().await.is_ok_and(|it| !it) {
                _ = raft.initialize(Membership::new_with_defaults(vec![[node].into()], [])).await;
            }
        });
        let (executor, (patience, dead_vote)) = (executor.clone(), Default::default());
        Ok(Self {
            node,
            executor,
            shared,
            storage,
            network,
            outputs,
            tail_bytes,
            pace,
            patience,
            dead_vote,
        })
    }

    /// Has a task act on openraft, once that is running.
    fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce(Raft, Rc<Shared>) -> F) {
        if let Some((raft, _)) = self.shared.raft.get() {
            self.executor.spawn(task(raft.clone(), self.shared.clone()));
        }
    }

    fn inspect<T>(&self, inspect: impl FnOnce(&RaftMetrics<Types>) -> T) -> Option<T> {
        self.shared.raft.get().map(|(_, metrics)| inspect(&metrics.borrow_watched()))
    }

    pub fn receive(&self, from: NodeId, message: Message) {
        // An empty replica is a learner. Only a candidate that has missed its leaving takes it for a
        // voter, and must not win because the replica has dropped what it had.
        let may_take = !(message.asks_for_vote() && self.storage.is_empty());
        match self.shared.raft.get().filter(|_| may_take) {
            Some((raft, _)) => self.network.receive(from, message, raft.clone(), &self.executor),
            None => message
                .refusal()
                .into_iter()
                .for_each(|it| self.outputs.push(Output::Send(from, it))),
        }
    }

    /// The nodes with which messages can be exchanged in both directions.
    pub fn set_reachable(&self, nodes: &BTreeSet<NodeId>) {
        self.network.set_reachable(nodes);
        self.executor.note_work();
    }

    /// That node's process has ended, or is about to. If it led, an election need not wait for its lease to lapse.
    pub fn note_dead(&self, dead: NodeId) {
        let candidacy = self.inspect(|it| {
            let rank = it
                .membership_config
                .voter_ids()
                .filter(|&it| it != dead)
                .position(|it| it == self.node);
            rank.filter(|_| it.vote.leader_id.node_id == dead).map(|rank| (it.vote, rank as u32))
        });
        let Some((vote, rank)) = candidacy.flatten() else { return };
        if self.dead_vote.replace(Some(vote)) == Some(vote) {
            return;
        }
        self.spawn(|raft, _| async move {
            end_loyalty(&raft, vote).await;
            Runtime::sleep(CANDIDACY_STAGGER / 5 + CANDIDACY_STAGGER * rank).await;
            for _ in 0..3 {
                if raft.metrics().borrow_watched().vote != vote {
                    return;
                }
                _ = raft.trigger().elect(true).await;
                Runtime::sleep(2 * CANDIDACY_STAGGER).await;
            }
        });
    }

    /// Comes again and again while no leader runs the group. One that is elected then keeps the others
    /// loyal, and the others stand for election if they hear nothing.
    pub fn seek_leader(&self) {
        let now_ms = self.executor.now_ms();
        let Some((state, vote)) = self.inspect(|it| (it.state, it.vote)) else { return };
        let is_over =
            |it: &Patience| now_ms >= it.since_ms.max(self.network.leader_heard_ms()) + it.for_ms;
        if state == ServerState::Leader {
            self.spawn(|raft, _| async move { _ = raft.trigger().heartbeat().await });
            return self.patience.set(None);
        } else if self.patience.get().is_some_and(|it| !is_over(&it)) {
            return;
        }
        let least_ms = match self.patience.get() {
            Some(last) => (last.least_ms + PATIENCE_STEP_MS).min(PATIENCE_MAX_MS),
            None if self.network.leader_heard_ms() == 0 => PATIENCE_STEP_MS,
            None => PATIENCE_MS,
        };
        let for_ms = least_ms + self.executor.random() % least_ms;
        if self.patience.replace(Some(Patience { since_ms: now_ms, least_ms, for_ms })).is_some() {
            let is_anothers = vote.leader_id.node_id != self.node;
            self.spawn(|raft, _| async move {
                if is_anothers {
                    end_loyalty(&raft, vote).await;
                }
                _ = raft.trigger().elect(true).await;
            });
        }
    }

    pub fn stop_seeking_leader(&self) {
        self.patience.set(None);
    }

    pub fn next_output(&self) -> Option<Output> {
        self.outputs.0.borrow_mut().pop_front()
    }

    pub fn flushed(&self, flush: Flush) {
        flush.finish();
        self.executor.note_work();
    }

    pub fn finish_transfer(&self, transfer: Transfer, state: Option<Bytes>) {
        state.into_iter().zip([transfer]).for_each(|(state, transfer)| transfer.finish(state));
        self.executor.note_work();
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
                Some((log_id, Proposal::Opening { nonce })) => match self.shared.role.get() {
                    role if role == (Role::Opening { nonce }) => {
                        let place = Place { reign: Reign(log_id.index), number: 0 };
                        self.shared.role.set(Role::Reigning { term: log_id.leader_id.term, place });
                    }
                    Role::Reigning { .. } => self.shared.role.set(Role::Following),
                    _ => {}
                },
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

    pub fn unapplied_bytes(&self) -> usize {
        self.storage.unapplied_bytes()
    }

    pub fn log_bytes(&self) -> usize {
        self.storage.log_bytes()
    }

    /// Set while this node leads, and has applied all that earlier leaders committed.
    pub fn reign(&self) -> Option<Reign> {
        if let Role::Reigning { place, .. } = self.shared.role.get() {
            Some(place.reign)
        } else {
            None
        }
    }

    /// Returns the proposal's number in the reign. If it fails, the reign ends.
    pub fn propose(&self, data: Bytes) -> u64 {
        let Role::Reigning { term, mut place } = self.shared.role.get() else {
            unreachable!("only a reigning leader proposes")
        };
        place.number += 1;
        self.shared.role.set(Role::Reigning { term, place });
        let is_current =
            move |role| matches!(role, Role::Reigning { place: it, .. } if it.reign == place.reign);
        self.write(Proposal::Data { place, at_ms: self.executor.now_ms(), data }, is_current);
        place.number
    }

    fn write(&self, proposal: Proposal, is_current: impl Fn(Role) -> bool + 'static) {
        self.spawn(|raft, shared| async move {
            if raft.client_write(proposal).await.is_err() && is_current(shared.role.get()) {
                shared.role.set(Role::Following);
            }
        });
    }

    /// Opens or ends a reign, and keeps the log short. It comes after each run of the executor.
    pub fn follow_raft(&self) {
        let now_ms = self.executor.now_ms();
        let term = self.inspect(|it| (it.state == ServerState::Leader).then_some(it.current_term));
        let led_term = term.flatten().filter(|_| self.is_backed_within(self.pace.unbacked_ms));
        match (self.shared.role.get(), led_term) {
            (Role::Following, Some(_)) => {
                let nonce = self.executor.random();
                self.shared.role.set(Role::Opening { nonce });
                self.spawn(|raft, shared| async move {
                    let is_refused = raft.client_write(Proposal::Opening { nonce }).await.is_err();
                    if is_refused && shared.role.get() == (Role::Opening { nonce }) {
                        shared.role.set(Role::Resigned { until_ms: now_ms + RETRY_MS });
                    }
                });
            }
            (Role::Reigning { term, .. }, led) if led != Some(term) => {
                self.shared.role.set(Role::Following)
            }
            (Role::Opening { .. }, None) => self.shared.role.set(Role::Following),
            (Role::Resigned { until_ms }, led) if now_ms >= until_ms || led.is_none() => {
                self.shared.role.set(Role::Following)
            }
            _ => {}
        }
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
            acked_ms.is_some_and(|at_ms| self.executor.now_ms() < at_ms + ms)
                || voters.all(|&it| it == self.node)
        };
        self.inspect(is_backed) == Some(true)
    }

    fn purge(&self, kept_bytes: usize) {
        if self.shared.is_purging.get() {
            return;
        }
        let Some(index) = self.storage.purge_index(kept_bytes) else { return };
        self.network.give_up_through(index);
        self.spawn(|raft, shared| {
            shared.is_purging.set(true);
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
                shared.is_purging.set(false);
            }
        });
    }

    /// Takes the next step towards these members, if this node leads.
    pub fn seek_members(&self, wanted: &Members) {
        if self.reign().is_none() || self.shared.is_changing_members.get() {
            return;
        }
        // A founder may have had a state before the log began. So every new member gets the state.
        if self.inspect(|it| it.purged.is_none()) == Some(true) {
            return self.purge(0);
        }
        if let Some(change) = self.inspect(|it| membership::next_change(wanted, it)).flatten() {
            self.shared.is_changing_members.set(true);
            self.spawn(|raft, shared| async move {
                _ = raft.change_membership(change, true).await;
                shared.is_changing_members.set(false);
            });
        }
    }

    /// Whether just these are its members, for good.
    pub fn has_members(&self, wanted: &Members) -> bool {
        self.inspect(|it| membership::are_committed(wanted, it)) == Some(true)
    }

    /// Ends the reign, and has `successor` elected at once.
    pub fn hand_over(&self, successor: NodeId) {
        self.shared.role.set(Role::Resigned { until_ms: self.executor.now_ms() + HAND_OVER_MS });
        self.spawn(|raft, _| async move { _ = raft.trigger().transfer_leader(successor).await });
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.inspect(|it| it.current_leader).flatten()
    }

    /// As of the last change of members that is committed.
    pub fn voters(&self) -> Vec<NodeId> {
        self.inspect(|it| it.committed_membership_config.voter_ids().collect()).unwrap_or_default()
    }

    /// For a leader: the voters that it reaches and that are up to date, itself included.
    pub fn online(&self) -> Vec<NodeId> {
        let is_online = |&node: &NodeId| {
            let is_up_to_date =
                self.inspect(|it| membership::is_up_to_date(node, it)) == Some(true);
            is_up_to_date && (node == self.node || self.network.is_reachable(node))
        };
        self.voters().into_iter().filter(is_online).collect()
    }

    /// openraft has stopped for good, which only a fault of ours can cause.
    pub fn failure(&self) -> Option<String> {
        self.inspect(|it| it.running_state.as_ref().err().map(ToString::to_string)).flatten()
    }
}

/// A transfer to the leader itself ends its lease, and starts no election.
async fn end_loyalty(raft: &Raft, vote: VoteOf<Types>) {
    let request = TransferLeaderRequest::new(vote, vote.leader_id.node_id, None);
    _ = raft.handle_transfer_leader(request).await;
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.spawn(|raft, _| async move { _ = raft.shutdown().await });
    }
}
