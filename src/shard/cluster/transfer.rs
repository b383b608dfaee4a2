//! Bringing a copy of a group up to date that the leader's log no longer reaches.
//!
//! The follower says how far it has had each log. The leader sends which of those messages are
//! still live, and then the live ones beyond. The follower then goes on from the entry at
//! which the transfer began. If the log has moved past that meanwhile, Raft asks for another
//! transfer, which is shorter.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Parts;
use crate::base::ids::GroupId;
use crate::command::cluster::{Body, Core, Process, TransferStep};
use crate::raft::{Replica, Transfer};
use crate::store::{LogSender, Store, SyncPoint};

/// So many parts may be on their way.
const PARTS_MAX: usize = 4;

pub(super) struct Sending {
    id: u64,
    to: Process,
    transfer: Transfer,
    /// The group's own state, as of the beginning.
    state: Bytes,
    /// Set once the follower has said what it has.
    logs: Option<LogSender>,
    unstored_parts: usize,
    has_moved: bool,
}

impl Sending {
    pub(super) fn begin(
        group: GroupId,
        id: u64,
        to: Process,
        transfer: Transfer,
        state: Bytes,
        parts: &mut Parts,
    ) -> Self {
        parts.post.send_to_copy(to, group, Body::Transfer(id, TransferStep::Begin));
        Self { id, to, transfer, state, logs: None, unstored_parts: 0, has_moved: true }
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn receive(&mut self, group: GroupId, step: TransferStep, parts: &Parts) {
        self.has_moved = true;
        match step {
            TransferStep::Known(known) => {
                self.logs = Some(LogSender::new(parts.queues_of(group), known))
            }
            _ => self.unstored_parts -= 1,
        }
    }

    /// Whether it may be waiting for a read, which wakes only a queue.
    pub(super) fn is_reading(&self) -> bool {
        self.unstored_parts < PARTS_MAX && self.logs.as_ref().is_some_and(|it| !it.is_done())
    }

    /// Whether the follower has answered anything since the last call.
    pub(super) fn has_moved(&mut self) -> bool {
        std::mem::take(&mut self.has_moved)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.transfer.is_cancelled()
    }

    /// Raft then begins another.
    pub(super) fn give_up(self, replica: &Replica) {
        replica.finish_transfer(self.transfer, None);
    }

    /// Returns it unless it has ended.
    pub(super) fn advance(
        mut self,
        group: GroupId,
        part_bytes: usize,
        replica: &Replica,
        parts: &mut Parts,
    ) -> Option<Self> {
        if self.is_cancelled() || !parts.reachable.contains(&self.to) {
            self.give_up(replica);
            return None;
        }
        let Some(logs) = &mut self.logs else { return Some(self) };
        while self.unstored_parts < PARTS_MAX
            && let effects =
                logs.next_part(part_bytes / PARTS_MAX, parts.queues.store_mut(), parts.cx.now_ms)
            && !effects.is_empty()
        {
            self.unstored_parts += 1;
            parts.post.send_to_copy(
                self.to,
                group,
                Body::Transfer(self.id, TransferStep::Part(effects)),
            );
        }
        if logs.is_done() && self.unstored_parts == 0 {
            replica.finish_transfer(self.transfer, Some(self.state));
            parts.queues_of(group).into_iter().for_each(|it| parts.queues.store_mut().recount(it));
            return None;
        }
        Some(self)
    }
}

/// The parts that a follower has yet to answer for.
#[derive(Default)]
pub(super) struct Receiving(VecDeque<Unanswered>);

struct Unanswered {
    sync_point: SyncPoint,
    from: Core,
    id: u64,
    /// One without any is answered even on a full disk, on which the next may make room.
    has_messages: bool,
}

impl Receiving {
    pub(super) fn receive(
        &mut self,
        group: GroupId,
        from: Core,
        id: u64,
        step: TransferStep,
        lead_ms: i64,
        parts: &mut Parts,
    ) {
        if let TransferStep::Part(mut effects) = step {
            effects.shift_times(lead_ms);
            let has_messages = effects.has_messages();
            parts.apply(effects);
            let sync_point = parts.queues.store_mut().request_sync();
            return self.0.push_back(Unanswered { sync_point, from, id, has_messages });
        }
        let store = parts.queues.store();
        let keys = parts.queues_of(group).into_iter().flat_map(|queue| store.copied_logs(queue));
        let known = keys.map(|key| (key, store.committed_log(key).next_seq())).collect();
        parts.post.send(from, group, Body::Transfer(id, TransferStep::Known(known)));
    }

    pub(super) fn has_stored(&self, store: &Store) -> bool {
        let is_behind = |it: &Unanswered| it.has_messages && store.is_disk_behind();
        self.0.front().is_some_and(|it| store.is_synced(it.sync_point) && !is_behind(it))
    }

    pub(super) fn answer_stored(&mut self, group: GroupId, parts: &mut Parts) {
        while self.has_stored(parts.queues.store()) {
            let Unanswered { from, id, .. } = self.0.pop_front().expect("it has one");
            parts.post.send(from, group, Body::Transfer(id, TransferStep::Stored));
        }
    }
}
