//! One reign over a replicated group: running its queues ahead of the log, and letting nothing
//! leave them until a majority has stored what led to it.

use std::collections::VecDeque;

use super::Parts;
use super::host::{Host, Report};
use super::ledger::{Ledger, Proposal};
use crate::base::ids::GroupId;
use crate::base::least;
use crate::command::ToCatalog;
use crate::raft::{Reign, Replica};
use crate::store::Store;

/// With so many uncommitted, what follows gathers into one. An entry costs as much as dozens of batches.
const UNCOMMITTED_PROPOSALS_MAX: usize = 3;

/// What nobody waits for, such as an ack, waits this long to share an entry and its syncs.
const LINGER_MS: u64 = 2;
/// How long a leader that is to hand over waits for a moment with no dead letter on its way. Such a
/// letter would arrive twice.
const WINDING_DOWN_MS: u64 = 40;

/// What leaves once a proposal is committed.
struct Withheld {
    number: u64,
    bytes: usize,
    reports: Vec<Report>,
    for_catalog: Vec<ToCatalog>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No queue exists until every shard that serves has said what it has of them.
    AwaitingClaims,
    Serving,
    /// It serves until a good moment to resign, or until this time.
    WindingDown {
        until_ms: u64,
    },
    /// Its queues are gone, and it resigns when the last proposal is committed.
    Resigning,
}

pub(super) struct Leader {
    group: GroupId,
    pub host: Host,
    stage: Stage,
    withheld: VecDeque<Withheld>,
    /// A queue that has lost its majority without knowing it must not end.
    for_catalog: Vec<ToCatalog>,
    /// How many bytes of effects may be uncommitted.
    window_bytes: usize,
    /// When what has happened is proposed, even if nobody waits for it.
    due_ms: Option<u64>,
    /// Nothing is proposed before this time, as a node is making a backup's cut.
    paused_until_ms: u64,
}

impl Leader {
    pub(super) fn new(group: GroupId, reign: Reign, window_bytes: usize) -> Self {
        let (withheld, for_catalog) = Default::default();
        Self {
            group,
            host: Host::new(group, reign),
            stage: Stage::AwaitingClaims,
            withheld,
            for_catalog,
            window_bytes,
            due_ms: None,
            paused_until_ms: 0,
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Serving | Stage::WindingDown { .. })
    }

    pub(super) fn has_queues(&self) -> bool {
        self.stage != Stage::AwaitingClaims
    }

    /// How much more the queues may do before some of it is committed.
    fn room_bytes(&self) -> usize {
        self.window_bytes
            .saturating_sub(self.withheld.iter().map(|it| it.bytes).sum())
            .min(self.window_bytes / 2)
    }

    pub(super) fn deadline_ms(&self, store: &Store) -> Option<u64> {
        let (has_work, until_ms) = match self.stage {
            Stage::AwaitingClaims => return self.host.has_all_claims().then_some(0),
            Stage::Resigning => return self.has_resigned().then_some(0),
            Stage::Serving => (self.has_inputs_with_room(store), None),
            Stage::WindingDown { until_ms } => (self.has_inputs_with_room(store), Some(until_ms)),
        };
        let may_propose = self.withheld.len() < UNCOMMITTED_PROPOSALS_MAX && self.has_news(store);
        let due_ms =
            may_propose.then(|| self.due_ms.filter(|_| !self.is_urgent(store)).unwrap_or(0));
        let due_ms = due_ms.map(|it| it.max(self.paused_until_ms));
        if has_work { Some(0) } else { least(due_ms, until_ms) }
    }

    fn has_inputs_with_room(&self, store: &Store) -> bool {
        self.host.has_inputs() && store.effects_bytes(self.group) < self.room_bytes()
    }

    fn has_news(&self, store: &Store) -> bool {
        store.effects_bytes(self.group) > 0 || self.host.has_news() || !self.for_catalog.is_empty()
    }

    fn is_urgent(&self, store: &Store) -> bool {
        self.host.has_outputs()
            || !self.for_catalog.is_empty()
            || self.stage != Stage::Serving
            || store.effects_bytes(self.group) >= self.room_bytes()
    }

    pub(super) fn work(&mut self, ledger: &Ledger, parts: &mut Parts) {
        if self.stage == Stage::AwaitingClaims
            && let Some(claims) = self.host.take_claims()
        {
            self.stage = Stage::Serving;
            parts.queues.take_over(self.group, claims, parts.cx);
            for queue in ledger.consumed(|origin| self.host.has_origin(origin)) {
                parts.queues.act(queue, parts.cx, |queue, cx| queue.note_past_consumer(cx));
            }
        }
        if self.is_serving() {
            let (group, room_bytes) = (self.group, self.room_bytes());
            self.host.work(
                |queues| queues.store().effects_bytes(group) < room_bytes,
                parts.queues,
                parts.cx,
            );
        }
    }

    pub(super) fn pause(&mut self, until_ms: u64) {
        self.paused_until_ms = until_ms;
    }

    pub(super) fn withhold(&mut self, command: ToCatalog) {
        self.for_catalog.push(command);
    }

    /// Makes one proposal of all that has happened since the last.
    pub(super) fn propose(&mut self, replica: &Replica, ledger: &Ledger, parts: &mut Parts) {
        let (store, now_ms) = (parts.queues.store_mut(), parts.cx.now_ms);
        if !self.is_serving()
            || !self.has_news(store)
            || now_ms < self.paused_until_ms
            || self.withheld.len() >= UNCOMMITTED_PROPOSALS_MAX
        {
            return;
        }
        if !self.is_urgent(store) && now_ms < *self.due_ms.get_or_insert(now_ms + LINGER_MS) {
            return;
        }
        self.due_ms = None;
        let bytes = store.effects_bytes(self.group);
        let reports = self.host.take_reports();
        let proposal = Proposal {
            catalog_index: parts.post.catalog_index,
            now_ms: parts.cx.now_ms,
            progress: reports.iter().map(|it| (it.origin, it.progress.clone())).collect(),
            gone: ledger.origins().filter(|&origin| !self.host.has_origin(origin)).collect(),
            consumed: reports.iter().flat_map(|it| &it.consumed).copied().collect(),
        };
        let (number, for_catalog) = (
            replica.propose(store.take_effects(self.group).to_entry(&proposal)),
            std::mem::take(&mut self.for_catalog),
        );
        self.withheld.push_back(Withheld { number, bytes, reports, for_catalog });
    }

    pub(super) fn note_committed(&mut self, number: u64, parts: &mut Parts) {
        while let Some(Withheld { reports, for_catalog, .. }) =
            self.withheld.pop_front_if(|it| it.number <= number)
        {
            self.host.release(reports, parts.post);
            parts.for_catalog.extend(for_catalog);
        }
    }

    /// Takes the next step towards handing over. It comes after the turn's proposal.
    pub(super) fn wind_down(&mut self, parts: &mut Parts) {
        let (now_ms, topology) = (parts.cx.now_ms, &parts.cx.routing.topology);
        if self.stage == Stage::Serving {
            self.host.wind_down(parts.post);
        }
        // While it proposes nothing, no good moment can come.
        if self.stage == Stage::Serving || self.is_serving() && now_ms < self.paused_until_ms {
            let until_ms = now_ms.max(self.paused_until_ms) + WINDING_DOWN_MS;
            self.stage = Stage::WindingDown { until_ms };
        }
        let is_own = |source| {
            topology.queue(source).is_some_and(|def| def.shard.group() == Some(self.group))
        };
        let is_quiet = || {
            !self.has_news(parts.queues.store())
                && !self.host.owes_receipts()
                && !parts.forwarder.is_forwarding_for(is_own)
        };
        if !matches!(self.stage, Stage::WindingDown { until_ms } if now_ms < until_ms && !is_quiet())
        {
            self.drop_queues(parts);
        }
    }

    pub(super) fn has_resigned(&self) -> bool {
        self.stage == Stage::Resigning && self.withheld.is_empty()
    }

    /// All that is not proposed goes with them. The origins send that to the next leader.
    pub(super) fn drop_queues(&mut self, parts: &mut Parts) {
        if self.is_serving() {
            let abandoned = parts.queues.abandon(self.group, parts.cx);
            parts.forwarder.abandon(|source| abandoned.contains(&source));
        }
        self.stage = Stage::Resigning;
    }

    pub(super) fn end(mut self, parts: &mut Parts) {
        self.drop_queues(parts);
        self.host.resign(parts);
    }
}
