//! A replica's log and state machine as openraft sees them. Both are in memory, and ask the
//! replica's owner for whatever must be stored or applied.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::{Stream, StreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{
    LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf,
};
use openraft::{LogState, RaftLogReader, RaftSnapshotBuilder, Snapshot};
use tokio::sync::oneshot;

use super::entry::{self, Applied, Entry, Proposal};
use super::{Output, Outputs, Types};
use crate::base::encoding::{decode, encode};
use crate::base::limits::MIB;
use crate::base::raft_log::{LogWrite, RaftLog};

/// One call replicates about this much.
const APPEND_BYTES: usize = MIB;

/// Tells Raft that all writes before it are on disk.
pub struct Flush(Waiter);

enum Waiter {
    Append(IOFlushed<Types>),
    Task(oneshot::Sender<()>),
}

impl Flush {
    pub(super) fn finish(self) {
        match self.0 {
            Waiter::Append(callback) => callback.io_completed(Ok(())),
            Waiter::Task(sender) => _ = sender.send(()),
        }
    }
}

/// A snapshot is only a place in the log. Its owner's state is sent when a follower needs it.
pub(super) struct SnapshotData {
    pub applied: Applied,
    /// Empty on the leader.
    pub state: Bytes,
}

#[derive(Default)]
struct State {
    vote: Option<VoteOf<Types>>,
    purged: Option<LogIdOf<Types>>,
    /// Those that follow `purged`, without a gap.
    entries: VecDeque<Entry>,
    entries_bytes: usize,
    /// Committed, and yet to be taken by the owner.
    committed: VecDeque<Entry>,
    committed_bytes: usize,
    applied: Applied,
}

impl State {
    fn last_log_id(&self) -> Option<LogIdOf<Types>> {
        self.entries.back().map(|it| it.log_id).or(self.purged)
    }

    /// Where the entry with this index is, or the nearest end.
    fn position(&self, index: u64) -> usize {
        let first = self.entries.front().map_or(0, |it| it.log_id.index);
        (index.saturating_sub(first) as usize).min(self.entries.len())
    }

    fn push(&mut self, entry: Entry) {
        self.entries_bytes += entry::weight_bytes(&entry);
        self.entries.push_back(entry);
    }

    fn remove(&mut self, positions: impl RangeBounds<usize>) {
        let removed = self.entries.drain(positions);
        self.entries_bytes -= removed.map(|it| entry::weight_bytes(&it)).sum::<usize>();
    }
}

#[derive(Clone)]
pub(super) struct Storage {
    state: Rc<RefCell<State>>,
    outputs: Outputs,
}

impl Storage {
    /// The log begins behind what is applied, so a follower that needs more gets the state.
    pub(super) fn load(log: &RaftLog, applied: Applied, outputs: Outputs) -> io::Result<Self> {
        let vote = log.vote().map(|it| decode(it)).transpose()?;
        let mut state = State { vote, purged: applied.log_id, applied, ..State::default() };
        for (_, bytes) in log.entries() {
            let (entry, last): (Entry, _) = (decode(bytes)?, state.last_log_id());
            // What an installed state has overtaken may still be there.
            if entry.log_id.index == last.map_or(0, |it| it.index + 1) && Some(entry.log_id) > last
            {
                state.push(entry);
            }
        }
        Ok(Self { state: Rc::new(state.into()), outputs })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.borrow().last_log_id().is_none()
    }

    pub(super) fn applied(&self) -> Applied {
        self.state.borrow().applied.clone()
    }

    pub(super) fn applied_index(&self) -> u64 {
        self.state.borrow().applied.log_id.map_or(0, |it| it.index)
    }

    pub(super) fn last_index(&self) -> u64 {
        self.state.borrow().last_log_id().map_or(0, |it| it.index)
    }

    pub(super) fn unapplied_bytes(&self) -> usize {
        self.state.borrow().committed_bytes
    }

    pub(super) fn log_bytes(&self) -> usize {
        self.state.borrow().entries_bytes
    }

    pub(super) fn commit_all(&self) {
        let state = &mut *self.state.borrow_mut();
        (state.committed, state.committed_bytes) = (state.entries.clone(), state.entries_bytes);
    }

    /// The next committed entry's proposal, after passing those that have none.
    pub(super) fn peek(&self) -> Option<Option<Proposal>> {
        let state = self.state.borrow();
        Some(match &state.committed.front()?.payload {
            openraft::EntryPayload::Normal(proposal) => Some(proposal.clone()),
            _ => None,
        })
    }

    /// Passes the next committed entry. See [`Applied::pass`].
    pub(super) fn pass(&self) -> Option<(LogIdOf<Types>, Proposal)> {
        let state = &mut *self.state.borrow_mut();
        let entry = state.committed.pop_front()?;
        state.committed_bytes -= entry::weight_bytes(&entry);
        Some((entry.log_id, state.applied.pass(entry)?))
    }

    /// The last applied entry that must go for the log to take at most `bytes`.
    pub(super) fn purge_index(&self, bytes: usize, spared_count: usize) -> Option<u64> {
        let state = self.state.borrow();
        let mut left_bytes = state.entries_bytes;
        let older = state.entries.iter().take(state.entries.len().saturating_sub(spared_count));
        let surplus = older.take_while(|it| {
            let is_surplus = left_bytes > bytes && Some(it.log_id) <= state.applied.log_id;
            left_bytes -= entry::weight_bytes(it);
            is_surplus
        });
        surplus.last().map(|it| it.log_id.index)
    }

    async fn flushed(&self) -> io::Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.outputs.push(Output::Flush(Flush(Waiter::Task(sender))));
        receiver.await.map_err(io::Error::other)
    }

    fn snapshot(&self) -> SnapshotOf<Types, SnapshotData> {
        let applied = self.applied();
        Snapshot {
            meta: applied.snapshot_meta(),
            snapshot: SnapshotData { applied, state: Bytes::new() },
        }
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64>>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let state = self.state.borrow();
        let start = match range.start_bound() {
            Bound::Included(&index) | Bound::Excluded(&index) => state.position(index),
            Bound::Unbounded => 0,
        };
        let entries = state
            .entries
            .range(start..)
            .skip_while(|it| Bound::Excluded(&it.log_id.index) == range.start_bound());
        Ok(entries.take_while(|it| range.contains(&it.log_id.index)).cloned().collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let (state, mut bytes) = (self.state.borrow(), 0);
        let entries = state.entries.range(state.position(start)..state.position(end));
        let fitting = entries.take_while(|it| {
            let has_room = bytes < APPEND_BYTES;
            bytes += entry::weight_bytes(it);
            has_room
        });
        Ok(fitting.cloned().collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.state.borrow().vote)
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.state.borrow();
        Ok(LogState { last_purged_log_id: state.purged, last_log_id: state.last_log_id() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.state.borrow_mut().vote = Some(*vote);
        self.outputs.push(Output::Write(LogWrite::Vote(encode(vote))));
        self.flushed().await
    }

    async fn append<I: IntoIterator<Item = Entry>>(
        &mut self,
        entries: I,
        callback: IOFlushed<Types>,
    ) -> io::Result<()> {
        for entry in entries {
            self.outputs.push(Output::Write(LogWrite::Entry(entry.log_id.index, encode(&entry))));
            self.state.borrow_mut().push(entry);
        }
        self.outputs.push(Output::Flush(Flush(Waiter::Append(callback))));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let (mut state, from) = (self.state.borrow_mut(), last.map_or(0, |it| it.index + 1));
        let position = state.position(from);
        state.remove(position..);
        self.outputs.push(Output::Write(LogWrite::Truncate { from }));
        Ok(())
    }

    /// The stored log loses its entries as they are applied, so this concerns only the memory.
    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let mut state = self.state.borrow_mut();
        let position = state.position(last.index + 1);
        state.remove(..position);
        state.purged = Some(last);
        Ok(())
    }
}

impl RaftSnapshotBuilder<Types> for Storage {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, SnapshotData>> {
        Ok(self.snapshot())
    }
}

impl RaftStateMachine<Types> for Storage {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let Applied { log_id, membership, .. } = self.applied();
        Ok((log_id, membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut state = self.state.borrow_mut();
            state.committed_bytes += entry::weight_bytes(&entry);
            state.committed.push_back(entry);
            responder.into_iter().for_each(|it| it.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMetaOf<Types>,
        data: SnapshotData,
    ) -> io::Result<()> {
        {
            let mut state = self.state.borrow_mut();
            state.committed.clear();
            (state.committed_bytes, state.applied) = (0, data.applied);
        }
        self.outputs.push(Output::Install(data.state));
        self.flushed().await
    }

    async fn get_current_snapshot(
        &mut self,
    ) -> io::Result<Option<SnapshotOf<Types, SnapshotData>>> {
        Ok(Some(self.snapshot()).filter(|it| it.meta.last_log_id.is_some()))
    }
}
