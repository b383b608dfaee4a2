//! Raft's calls between the replicas of a group, as messages that the owner carries.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::{FutureExt, Stream, StreamExt, stream};
use openraft::async_runtime::AsyncRuntime;
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{LogIdOf, SnapshotOf, VoteOf};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2, Snapshot};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::entry::{self, Applied};
use super::executor::{Executor, Runtime};
use super::storage::SnapshotData;
use super::{Output, Outputs, Raft, Types};
use crate::base::ids::NodeId;

/// How long a vote or a heartbeat is waited for, and how long what a follower must first store.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(1);
const STORE_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    id: u64,
    body: Body,
}

#[derive(Debug, Serialize, Deserialize)]
enum Body {
    Call(Call),
    Answer(Answer),
}

#[derive(Debug, Serialize, Deserialize)]
enum Call {
    Heartbeat(AppendEntriesRequest<Types>),
    /// With the sender's time.
    Append(AppendEntriesRequest<Types>, u64),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TakeOver(TransferLeaderRequest<Types>),
    Install(VoteOf<Types>, Applied, Bytes),
}

#[derive(Debug, Serialize, Deserialize)]
enum Answer {
    Appended(Option<LogIdOf<Types>>),
    /// With the follower's hint at what it has.
    Conflict(LogIdOf<Types>, Option<Vec<LogIdOf<Types>>>),
    HigherVote(VoteOf<Types>),
    Vote(VoteResponse<Types>),
    TakeOver(TransferLeaderResponse<Types>),
    Install(SnapshotResponse<Types>),
    /// The node has no running replica of the group.
    Absent,
}

impl From<AppendResult<Types>> for Answer {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(last) => Self::Appended(last),
            Err(AppendError::Conflict { log_id, hint }) => {
                Self::Conflict(log_id, hint.map(|it| it.log_ids))
            }
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl Message {
    /// Whether it may be large, or must keep its place among such messages.
    pub fn is_bulk(&self) -> bool {
        matches!(self.body, Body::Call(Call::Append(..) | Call::Install(..)))
    }

    pub(super) fn asks_for_vote(&self) -> bool {
        matches!(self.body, Body::Call(Call::Vote(_) | Call::PreVote(_)))
    }

    /// What a node answers that has no replica of the group.
    pub fn refusal(&self) -> Option<Self> {
        matches!(self.body, Body::Call(_))
            .then_some(Self { id: self.id, body: Body::Answer(Answer::Absent) })
    }
}

/// Raft wants the owner's state sent to a follower that the log cannot bring up to date.
pub struct Transfer {
    pub to: NodeId,
    /// The state that is sent must include all that was applied at this point.
    pub applied: Applied,
    done: oneshot::Sender<SnapshotData>,
}

impl Transfer {
    /// The follower is to install `state` as of `applied`, which is no earlier than that point.
    pub(super) fn finish(self, state: Bytes) {
        _ = self.done.send(SnapshotData { applied: self.applied, state });
    }

    pub fn is_cancelled(&self) -> bool {
        self.done.is_closed()
    }
}

struct Pending {
    to: NodeId,
    /// Of the first entry that it carries.
    index: Option<u64>,
    answer: oneshot::Sender<Answer>,
}

#[derive(Default)]
struct Calls {
    reachable: BTreeSet<NodeId>,
    pending: BTreeMap<u64, Pending>,
    last_id: u64,
    /// When a leader has last called.
    leader_heard_ms: u64,
}

#[derive(Clone)]
pub(super) struct Network {
    calls: Rc<RefCell<Calls>>,
    outputs: Outputs,
    /// How much may be on its way to one follower.
    window_bytes: usize,
}

fn unreachable() -> Unreachable<Types> {
    Unreachable::new(&std::io::Error::from(std::io::ErrorKind::NotConnected))
}

impl Network {
    pub(super) fn new(outputs: Outputs, window_bytes: usize, executor: &Executor) -> Self {
        // No answer to an earlier process is taken for one to this.
        let calls = Calls { last_id: executor.random() >> 16, ..Calls::default() };
        Self { calls: Rc::new(calls.into()), outputs, window_bytes }
    }

    pub(super) fn is_reachable(&self, node: NodeId) -> bool {
        self.calls.borrow().reachable.contains(&node)
    }

    pub(super) fn leader_heard_ms(&self) -> u64 {
        self.calls.borrow().leader_heard_ms
    }

    /// Calls to the others fail, now and from now on.
    pub(super) fn set_reachable(&self, nodes: &BTreeSet<NodeId>) {
        let mut calls = self.calls.borrow_mut();
        calls.reachable.clone_from(nodes);
        calls.pending.retain(|_, it| nodes.contains(&it.to));
    }

    /// Fails the calls that carry entries up to `index`, as Raft keeps those for them.
    pub(super) fn give_up_through(&self, index: u64) {
        self.calls.borrow_mut().pending.retain(|_, it| it.index.is_none_or(|first| first > index));
    }

    /// Sends the call at once.
    fn call(&self, to: NodeId, call: Call) -> impl Future<Output = Option<Answer>> + Unpin + use<> {
        let (answer, answered) = oneshot::channel();
        let (timeout, index) = match &call {
            Call::Append(request, _) => {
                (STORE_TIMEOUT, request.entries.first().map(|it| it.log_id.index))
            }
            Call::Install(..) => (STORE_TIMEOUT, None),
            _ => (SIGNAL_TIMEOUT, None),
        };
        let calls = &mut *self.calls.borrow_mut();
        while calls
            .pending
            .first_entry()
            .filter(|it| it.get().answer.is_closed())
            .map(|it| it.remove())
            .is_some()
        {}
        if calls.reachable.contains(&to) {
            calls.last_id += 1;
            calls.pending.insert(calls.last_id, Pending { to, index, answer });
            self.outputs
                .push(Output::Send(to, Message { id: calls.last_id, body: Body::Call(call) }));
        }
        let mut answered = Runtime::timeout(timeout, answered);
        std::future::poll_fn(move |cx| answered.poll(cx).map(|it| it.ok()?.ok()))
    }

    pub(super) fn receive(&self, from: NodeId, message: Message, raft: Raft, executor: &Executor) {
        let (id, outputs, now_ms) = (message.id, self.outputs.clone(), executor.now_ms());
        if let Body::Call(Call::Heartbeat(_) | Call::Append(..) | Call::Install(..)) = message.body
        {
            self.calls.borrow_mut().leader_heard_ms = now_ms;
        }
        match message.body {
            Body::Call(call) => executor.spawn(async move {
                let body =
                    Body::Answer(answer(call, &raft, now_ms).await.unwrap_or(Answer::Absent));
                outputs.push(Output::Send(from, Message { id, body }));
            }),
            Body::Answer(answer) => {
                let pending = self.calls.borrow_mut().pending.remove(&id);
                pending
                    .into_iter()
                    .zip([answer])
                    .for_each(|(it, answer)| _ = it.answer.send(answer));
                executor.note_work();
            }
        }
    }
}

async fn answer(call: Call, raft: &Raft, now_ms: u64) -> Option<Answer> {
    Some(match call {
        Call::Heartbeat(request) => raft.append_entries(request).await.ok()?.into(),
        Call::Append(mut request, sent_ms) => {
            let lead_ms = now_ms.wrapping_sub(sent_ms) as i64;
            request.entries.iter_mut().for_each(|it| entry::shift_time(it, lead_ms));
            raft.append_entries(request).await.ok()?.into()
        }
        Call::Vote(request) => Answer::Vote(raft.vote(request).await.ok()?),
        Call::PreVote(request) => Answer::Vote(raft.pre_vote(request).await.ok()?),
        Call::TakeOver(request) => {
            Answer::TakeOver(raft.handle_transfer_leader(request).await.ok()?)
        }
        Call::Install(vote, applied, state) => {
            let snapshot = Snapshot {
                meta: applied.snapshot_meta(),
                snapshot: SnapshotData { applied, state },
            };
            Answer::Install(raft.install_full_snapshot(vote, snapshot).await.ok()?)
        }
    })
}

pub(super) struct Client {
    network: Network,
    to: NodeId,
    is_for_heartbeats: bool,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, to: NodeId, _: &EmptyNode) -> Client {
        Client { network: self.clone(), to, is_for_heartbeats: false }
    }

    async fn new_heartbeat_client(&mut self, to: NodeId, _: &EmptyNode) -> Client {
        Client { network: self.clone(), to, is_for_heartbeats: true }
    }
}

type Outcome<T> = Result<T, RPCError<Types>>;

impl Client {
    fn append(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> impl Future<Output = Outcome<AppendResult<Types>>> + Unpin + use<> {
        let now: super::executor::Instant = openraft::Instant::now();
        let call = if self.is_for_heartbeats {
            Call::Heartbeat(request)
        } else {
            Call::Append(request, now.ms())
        };
        let mut answered = self.network.call(self.to, call);
        std::future::poll_fn(move |cx| {
            answered.poll(cx).map(|answer| match answer {
                Some(Answer::Appended(last)) => Ok(Ok(last)),
                Some(Answer::Conflict(log_id, hint)) => {
                    Ok(Err(AppendError::Conflict { log_id, hint: hint.map(ConflictHint::new) }))
                }
                Some(Answer::HigherVote(vote)) => Ok(Err(AppendError::HigherVote(vote))),
                _ => Err(unreachable().into()),
            })
        })
    }

    async fn ask_for_vote(&self, call: Call) -> Outcome<VoteResponse<Types>> {
        match self.network.call(self.to, call).await {
            Some(Answer::Vote(response)) => Ok(response),
            _ => Err(unreachable().into()),
        }
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Outcome<AppendResult<Types>> {
        self.append(request).await
    }

    /// Sends on without waiting for answers, as far as the window allows.
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Outcome<BoxStream<'s, Outcome<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Unpin + 'static,
    {
        let (mut requests, mut sent, mut sent_bytes) = (Some(requests), VecDeque::new(), 0);
        let answers = stream::poll_fn(move |cx| {
            while sent_bytes < self.network.window_bytes
                && let Some(Poll::Ready(request)) = requests.as_mut().map(|it| it.poll_next(cx))
            {
                let Some(request) = request else {
                    requests = None;
                    break;
                };
                let bytes: usize = request.entries.iter().map(entry::weight_bytes).sum();
                sent_bytes += bytes;
                sent.push_back((self.append(request), bytes));
            }
            let Some((answered, bytes)) = sent.front_mut() else {
                return if requests.is_some() { Poll::Pending } else { Poll::Ready(None) };
            };
            let outcome = std::task::ready!(answered.poll(cx));
            sent_bytes -= *bytes;
            sent.pop_front();
            if !matches!(outcome, Ok(Ok(_))) {
                requests = None;
                sent.clear();
            }
            Poll::Ready(Some(outcome))
        });
        Box::pin(async { Ok(answers.boxed_local()) })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Outcome<VoteResponse<Types>> {
        self.ask_for_vote(Call::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Outcome<VoteResponse<Types>> {
        self.ask_for_vote(Call::PreVote(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, SnapshotData>,
        cancel: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let transfer = async {
            let (to, (done, finished)) = (self.to, oneshot::channel());
            if self.network.is_reachable(to) {
                self.network.outputs.push(Output::Transfer(Transfer {
                    to,
                    applied: snapshot.snapshot.applied,
                    done,
                }));
            } else {
                drop(done);
            }
            let SnapshotData { applied, state } = finished.await.map_err(|_| unreachable())?;
            match self.network.call(to, Call::Install(vote, applied, state)).await {
                Some(Answer::Install(response)) => Ok(response),
                _ => Err(unreachable().into()),
            }
        };
        transfer.or(async { Err(cancel.await.into()) }).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Outcome<TransferLeaderResponse<Types>> {
        match self.network.call(self.to, Call::TakeOver(request)).await {
            Some(Answer::TakeOver(response)) => Ok(response),
            _ => Err(unreachable().into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_PAUSE)))
    }
}
