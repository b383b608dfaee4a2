//! This node's copy of the catalog: its Raft replica, what that has applied, and storing both.
//!
//! One commit is under way at a time. Nothing is applied meanwhile, and what was applied before it
//! reaches the shards only after it, so no shard's files are ever ahead of the stored catalog.

use std::io;

use super::Driver;
use super::generations::GenerationWatch;
use super::requests::Answer;
use super::state::{Membership, State};
use crate::base::limits::MIB;
use crate::catalog::definitions::Definitions;
use crate::command::cluster::{CatalogPacket, Packet, Process, Route};
use crate::raft::{self, Executor, Flush, Output, Pace, Replica};
use crate::topology::Change;

/// How much of the log is kept for nodes that lag. Beyond that, they are sent all definitions.
const TAIL_BYTES: usize = MIB;
const SOUND: &str = "a node of this version has encoded it";

/// What applying has done that the node must act on.
pub(super) enum Outcome {
    Answer(Process, Answer),
    /// This node's own decision is applied.
    Decided,
    Installed,
}

pub(super) struct Copy {
    pub definitions: Definitions,
    pub state: State,
    pub replica: Replica,
    pub generations: GenerationWatch,
    membership: Membership,
    /// The index that `membership` has as applied.
    recorded_index: u64,
    is_dirty: bool,
    /// Those that wait for the next commit, and for the one under way.
    flushes: Vec<Flush>,
    committing: Option<Vec<Flush>>,
    /// A snapshot that is installed after that.
    held: Option<bytes::Bytes>,
}

impl Copy {
    pub(super) fn start(
        definitions: Definitions,
        membership: Membership,
        executor: &Executor,
    ) -> io::Result<Self> {
        let ((applied, state), Membership { node, is_founder, log, .. }) =
            (membership.applied()?, &membership);
        let start = raft::Start {
            node: *node,
            log,
            applied,
            founds: *is_founder,
            tail_bytes: TAIL_BYTES,
            pace: Pace::BRISK,
        };
        let replica = Replica::start(start, executor)?;
        let (recorded_index, (is_dirty, flushes, committing, held)) =
            (replica.applied_index(), Default::default());
        Ok(Self {
            definitions,
            state,
            replica,
            generations: GenerationWatch::new(*node, membership.generations.clone()),
            membership,
            recorded_index,
            is_dirty,
            flushes,
            committing,
            held,
        })
    }

    pub(super) fn cluster(&self) -> u64 {
        self.membership.cluster
    }

    /// How far the definitions and the state have applied the log.
    pub(super) fn index(&self) -> u64 {
        self.recorded_index
    }

    /// Has the next commit store the generations, if they are due and have changed. The shards have
    /// applied `shard_entries`.
    pub(super) fn store_generations(&mut self, shard_entries: u64, now_ms: u64) {
        let entries = self.recorded_index + shard_entries;
        if let Some(due) = self.generations.advance(entries, &self.state.roster, now_ms)
            && self.membership.generations != *due
        {
            (self.membership.generations, self.is_dirty) = (due.clone(), true);
        }
    }

    /// Whether this node has the only copy of a durable queue.
    pub(super) fn has_only_copy(&self) -> bool {
        let mut cores = self.state.roster.core_shards(self.membership.node);
        cores.any(|shard| self.definitions.topology().queues_on(shard).any(|def| def.is_stored()))
    }

    pub(super) fn is_committing(&self) -> bool {
        self.committing.is_some()
    }

    /// Does what Raft has asked for, and applies what is committed.
    pub(super) fn follow_raft(
        &mut self,
        driver: &mut impl Driver,
        mut note: impl FnMut(Outcome, &State),
    ) {
        while let Some(output) = self.replica.next_output() {
            match output {
                Output::Send(to, message) => driver.send_to_node(
                    Route::of_raft(to, &message),
                    Packet::Catalog(CatalogPacket::Raft(message)),
                ),
                Output::Write(write) => {
                    self.membership.log.apply(write);
                    self.is_dirty = true;
                }
                Output::Flush(flush) => self.flushes.push(flush),
                Output::Install(snapshot) => self.held = Some(snapshot),
                Output::Transfer(mut transfer) => {
                    transfer.applied = self.replica.applied();
                    let snapshot = self
                        .held
                        .clone()
                        .unwrap_or_else(|| self.state.to_snapshot(&self.definitions));
                    self.replica.finish_transfer(transfer, Some(snapshot));
                }
            }
        }
        if !self.is_committing() {
            if let Some(snapshot) = self.held.take() {
                self.state.install(&snapshot, &mut self.definitions).expect(SOUND);
                note(Outcome::Installed, &self.state);
            }
            while let Some(committed) = self.replica.next_committed(|_| true) {
                let (data, own) = (&committed.data, self.membership.node);
                let answers = self.state.apply(data, own, &mut self.definitions).expect(SOUND);
                let answers =
                    answers.into_iter().map(|(process, answer)| Outcome::Answer(process, answer));
                answers
                    .chain(committed.own_number.map(|_| Outcome::Decided))
                    .for_each(|it| note(it, &self.state));
            }
            if self.recorded_index != self.replica.applied_index() {
                (self.recorded_index, self.is_dirty) = (self.replica.applied_index(), true);
                self.membership.set_applied(&self.replica.applied(), &self.state);
            }
        }
        self.replica.follow_raft();
    }

    pub(super) fn commit_if_due(&mut self, driver: &mut impl Driver) {
        if !self.is_committing() && (self.is_dirty || !self.flushes.is_empty()) {
            let mut writes = self.definitions.take_writes();
            writes.push(self.membership.to_write());
            driver.commit(writes);
            self.generations.begin_commit(&self.membership.generations);
            (self.committing, self.is_dirty) = (Some(std::mem::take(&mut self.flushes)), false);
        }
    }

    /// Returns the changes that are now stored.
    pub(super) fn finish_commit(&mut self) -> Vec<Change> {
        let flushes = self.committing.take().expect("a commit is under way");
        flushes.into_iter().for_each(|flush| self.replica.flushed(flush));
        self.generations.finish_commit();
        self.definitions.take_changes()
    }
}
