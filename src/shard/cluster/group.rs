//! This node's copy of a replicated group: its Raft replica, whose log is in the shard's journal,
//! and its leader while there is one here.

use std::collections::VecDeque;

use super::Parts;
use super::leader::Leader;
use super::ledger::{Ledger, Proposal};
use super::transfer::{Receiving, Sending};
use crate::base::encoding::{decode, encode};
use crate::base::ids::{GroupId, NodeId};
use crate::base::least;
use crate::base::limits::{KIB, REBALANCE_PAUSE_MS};
use crate::base::raft_log::{LogWrite, RaftLog};
use crate::command::cluster::{Core, GroupStatus, TransferStep};
use crate::raft::{self, Applied, Committed, Executor, Flush, Members, Output, Pace, Replica};
use crate::store::{Effects, Store, SyncPoint};
use crate::topology::Copies;
use crate::topology::roster::Roster;

/// The applied index is stored after entries of this size, and at each tick. Until then a
/// checkpoint must carry them forward.
const UNRECORDED_BYTES_MAX: usize = 256 * KIB;

/// A follower with a full disk counts as stuck once it has stood still for this long.
const STUCK_MS: u64 = 3000;

pub(super) struct Group {
    id: GroupId,
    pub replica: Replica,
    ledger: Ledger,
    flushes: VecDeque<(SyncPoint, Flush)>,
    /// The index that the journal has as applied, and what has been applied since.
    recorded_index: u64,
    unrecorded_bytes: usize,
    pub leader: Option<Leader>,
    /// Whom the leader is handing over to, and when it may next choose somebody.
    successor: Option<NodeId>,
    rebalance_ms: u64,
    sending: Vec<Sending>,
    /// While a disk is full: the index that was applied at the last look for stuck followers, and when.
    last_look: Option<(u64, u64)>,
    receiving: Receiving,
    /// See [`raft::Start::tail_bytes`].
    tail_bytes: usize,
    /// Whether committed entries wait for the disk to catch up.
    awaits_store: bool,
}

const SOUND: &str = "a checksum or TLS has vouched for what this release encoded";

impl Group {
    pub(super) fn start(
        id: GroupId,
        node: NodeId,
        founds: bool,
        tail_bytes: usize,
        executor: &Executor,
        store: &mut Store,
    ) -> Self {
        let log = store.raft_log(id);
        let (applied, ledger) = stored_state(log);
        let replica = Replica::start(
            raft::Start { node, log, applied, founds, tail_bytes, pace: Pace::CALM },
            executor,
        )
        .expect(SOUND);
        let (flushes, unrecorded_bytes, leader, successor, rebalance_ms, sending, receiving) =
            Default::default();
        let recorded_index = replica.applied_index();
        Self {
            id,
            replica,
            ledger,
            flushes,
            recorded_index,
            unrecorded_bytes,
            leader,
            successor,
            rebalance_ms,
            sending,
            last_look: None,
            receiving,
            tail_bytes,
            awaits_store: false,
        }
    }

    /// Tells Raft what the disk has synced. A follower that cannot keep up delays its answers.
    pub(super) fn note_synced(&mut self, store: &Store) {
        while self.has_synced(store) {
            self.replica.flushed(self.flushes.pop_front().expect("it has one").1);
        }
    }

    fn has_synced(&self, store: &Store) -> bool {
        self.flushes.front().is_some_and(|it| store.is_synced(it.0))
            && self.replica.unapplied_bytes() <= self.tail_bytes / 2
    }

    pub(super) fn deadline_ms(&self, may_lead: bool, store: &Store, now_ms: u64) -> Option<u64> {
        let has_work = self.has_synced(store)
            || self.receiving.has_stored(store)
            || self.sending.iter().any(Sending::is_cancelled)
            || self.awaits_store && !store.is_copy_behind()
            || self.leader.is_none() && may_lead && self.replica.reign().is_some();
        let read_ms = self.sending.iter().any(Sending::is_reading).then_some(now_ms + 1);
        if has_work {
            Some(0)
        } else {
            least(read_ms, self.leader.as_ref().and_then(|it| it.deadline_ms(store)))
        }
    }

    /// Does what Raft has asked for in the executor's last run.
    pub(super) fn follow_raft(&mut self, parts: &mut Parts) {
        while let Some(output) = self.replica.next_output() {
            let store = parts.queues.store_mut();
            match output {
                Output::Send(to, message) => parts.post.send_raft(to, self.id, message),
                Output::Write(write) => store.write_raft_log(self.id, write),
                Output::Flush(flush) => self.flushes.push_back((store.request_sync(), flush)),
                Output::Install(state) => {
                    self.ledger = decode(&state).expect(SOUND);
                    self.record_applied(store);
                }
                Output::Transfer(transfer) => {
                    match parts.reachable.iter().find(|it| it.node == transfer.to) {
                        Some(&to) => {
                            let (id, state) = (parts.executor.random(), encode(&self.ledger));
                            self.sending
                                .push(Sending::begin(self.id, id, to, transfer, state, parts));
                        }
                        None => self.replica.finish_transfer(transfer, None),
                    }
                }
            }
        }
        self.apply_committed(parts);
        self.replica.follow_raft();
        if let Some(leader) =
            self.leader.take_if(|it| Some(it.host.reign()) != self.replica.reign())
        {
            leader.end(parts);
            self.successor = None;
        }
    }

    fn apply_committed(&mut self, parts: &mut Parts) {
        let catalog_index = parts.applied_catalog_index;
        while !parts.queues.store().is_copy_behind()
            && let Some(committed) = self
                .replica
                .next_committed(|data| decode::<u64>(data).expect(SOUND) <= catalog_index)
        {
            let (proposal, effects) = open(self.id, &committed);
            parts.apply(effects);
            self.ledger.apply(proposal);
            self.unrecorded_bytes += committed.data.len();
            if let Some((leader, number)) = self.leader.as_mut().zip(committed.own_number) {
                leader.note_committed(number, parts);
            }
        }
        self.awaits_store =
            parts.queues.store().is_copy_behind() && self.replica.unapplied_bytes() > 0;
        if self.unrecorded_bytes > UNRECORDED_BYTES_MAX {
            self.record_applied(parts.queues.store_mut());
        }
    }

    fn record_applied(&mut self, store: &mut Store) {
        let applied = self.replica.applied();
        let (next_index, state) = (applied.next_index(), encode(&(applied, &self.ledger)));
        store.write_raft_log(self.id, LogWrite::Applied { next_index, state });
        (self.recorded_index, self.unrecorded_bytes) = (self.replica.applied_index(), 0);
    }

    pub(super) fn receive_transfer(
        &mut self,
        from: Core,
        id: u64,
        step: TransferStep,
        lead_ms: i64,
        parts: &mut Parts,
    ) {
        match step {
            TransferStep::Refused => {
                for sending in self.sending.extract_if(.., |it| it.id() == id) {
                    sending.give_up(&self.replica);
                }
            }
            TransferStep::Begin | TransferStep::Part(_) => {
                self.receiving.receive(self.id, from, id, step, lead_ms, parts)
            }
            _ => {
                if let Some(sending) = self.sending.iter_mut().find(|it| it.id() == id) {
                    sending.receive(self.id, step, parts);
                }
            }
        }
    }

    /// Takes up or lays down the lead, lets the queues work, and moves transfers on.
    pub(super) fn work(&mut self, roster: &Roster, may_lead: bool, parts: &mut Parts) {
        if let (None, Some(reign), true) = (&self.leader, self.replica.reign(), may_lead) {
            self.leader = Some(Leader::new(self.id, reign, self.tail_bytes / 2));
            self.follow_roster(roster, parts);
        }
        if let Some(successor) = self.successor
            && (self.leader.as_ref().is_none_or(Leader::has_resigned)
                || parts.queues.store().is_copy_stuck())
        {
            self.leader.take().into_iter().for_each(|leader| leader.end(parts));
            self.replica.hand_over(successor);
            self.successor = None;
        }
        self.leader.iter_mut().for_each(|leader| leader.work(&self.ledger, parts));
        self.receiving.answer_stored(self.id, parts);
        for sending in std::mem::take(&mut self.sending) {
            self.sending.extend(sending.advance(
                self.id,
                self.tail_bytes / 2,
                &self.replica,
                parts,
            ));
        }
    }

    pub(super) fn propose(&mut self, roster: &Roster, parts: &mut Parts) {
        // What a queue does about damage is never proposed, so no client notices it.
        let successor =
            self.leader.as_ref().filter(|it| it.is_serving() && parts.is_damaged(self.id));
        let successor = successor.and_then(|_| self.best_leader(roster, true, parts));
        let Some(leader) =
            self.leader.as_mut().filter(|it| Some(it.host.reign()) == self.replica.reign())
        else {
            return;
        };
        if successor.is_some() {
            self.successor = successor;
            leader.drop_queues(parts);
        }
        leader.propose(&self.replica, &self.ledger, parts);
        if self.successor.is_some() {
            leader.wind_down(parts);
        }
    }

    pub(super) fn follow_roster(&mut self, roster: &Roster, parts: &mut Parts) {
        self.leader
            .iter_mut()
            .for_each(|leader| leader.host.follow_roster(roster, &self.ledger, parts));
    }

    /// Moves towards the members that the roster gives it, and towards the first of them that can
    /// lead. With `is_leaving`, this node is not among those.
    pub(super) fn maintain(&mut self, roster: &Roster, is_leaving: bool, parts: &mut Parts) {
        if let Some(failure) = self.replica.failure() {
            panic!("group {} has stopped: {failure}", self.id.0);
        }
        if self.replica.applied_index() != self.recorded_index {
            self.ledger.forget_deleted(&parts.cx.routing.topology);
            self.record_applied(parts.queues.store_mut());
        }
        let (own, now_ms) = (parts.post.own().process.node, parts.cx.now_ms);
        // It may have been elected, and be unable even to begin its reign.
        if parts.queues.store().is_copy_stuck() && self.replica.leader() == Some(own) {
            self.successor = self.best_leader(roster, true, parts).or(self.successor);
        }
        let (Some(_), Some(copies)) = (self.replica.reign(), roster.copies_of(self.id)) else {
            return;
        };
        self.replica.seek_members(&members_of(copies));
        self.rescue_stuck(parts);
        // While a disk is full, the node that should lead may be stuck. Then only a drained one gives way.
        let may_rebalance = now_ms >= self.rebalance_ms
            && !(parts.cx.gauges.is_disk_full() && roster.is_on_duty(own));
        let is_needed = is_leaving || roster.serving(own).is_none() || parts.is_damaged(self.id);
        let best = self.best_leader(roster, is_needed, parts);
        if let Some(best) = best.filter(|&it| it != own)
            && (is_needed || may_rebalance)
        {
            (self.successor, self.rebalance_ms) = (Some(best), now_ms + REBALANCE_PAUSE_MS);
        }
    }

    /// A follower that has no room for an entry never gets to the acks after it. It is sent a
    /// transfer instead, again and again, as each begins with what it may drop.
    fn rescue_stuck(&mut self, parts: &Parts) {
        let now_ms = parts.cx.now_ms;
        self.last_look.take_if(|_| !parts.cx.gauges.is_disk_full());
        if let Some((index, _)) = self.last_look.take_if(|it| now_ms >= it.1 + STUCK_MS) {
            for sending in self.sending.extract_if(.., |it| !it.has_moved()) {
                sending.give_up(&self.replica);
            }
            if self.replica.has_laggard(index) {
                self.replica.purge(0);
            }
        }
        if parts.cx.gauges.is_disk_full() {
            self.last_look.get_or_insert((self.replica.applied_index(), now_ms));
        }
    }

    /// The first member that can lead. If `needs_other`, that is not this node, and may be off duty.
    fn best_leader(&self, roster: &Roster, needs_other: bool, parts: &Parts) -> Option<NodeId> {
        let (copies, online) = (roster.copies_of(self.id)?, self.replica.online());
        let own = parts.post.own().process.node;
        let is_able = |&node: &NodeId| {
            online.contains(&node) && !copies.is_damaged(node) && !(needs_other && node == own)
        };
        let mut able = copies.members().iter().copied().filter(is_able);
        let best = able.clone().find(|&it| roster.is_on_duty(it));
        best.or_else(|| able.find(|&it| needs_other && roster.serving(it).is_some()))
    }

    /// `None` unless it leads.
    pub(super) fn status(&self, roster: &Roster) -> Option<GroupStatus> {
        let (reign, copies) = (self.replica.reign()?, roster.copies_of(self.id)?);
        Some(GroupStatus {
            id: self.id,
            reign,
            is_serving: self.leader.as_ref().is_some_and(Leader::is_serving),
            voters: self.replica.voters(),
            online: self.replica.online(),
            settled_epoch: copies
                .unsettled_epoch()
                .filter(|_| self.replica.has_members(&members_of(copies))),
        })
    }
}

fn members_of(copies: &Copies) -> Members {
    Members { voters: copies.members().iter().copied().collect(), ..Members::default() }
}

fn stored_state(log: &RaftLog) -> (Applied, Ledger) {
    log.state().map_or_else(Default::default, |it| decode(it).expect(SOUND))
}

/// Its times are on this node's clock.
fn open(group: GroupId, committed: &Committed) -> (Proposal, Effects) {
    let (proposal, mut effects): (Proposal, _) =
        Effects::from_entry(group, committed.index, &committed.data).expect(SOUND);
    // The leader's own stamps stay as its queues have seen them.
    if committed.own_number.is_none() {
        effects.shift_times(committed.at_ms.wrapping_sub(proposal.now_ms) as i64);
    }
    (proposal, effects)
}

/// What a group that has ended may have confirmed, and this copy had yet to apply.
pub(in crate::shard) fn last_effects(
    group: GroupId,
    log: &RaftLog,
) -> impl Iterator<Item = Effects> {
    raft::rest_of(log, stored_state(log).0)
        .expect(SOUND)
        .into_iter()
        .map(move |it| open(group, &it).1)
}
