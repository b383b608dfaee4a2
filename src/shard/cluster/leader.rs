//! One reign over a replicated group: running its queues ahead of the log, and letting nothing
//! leave them until a majority has stored what led to it.

use std::collections::{BTreeMap, VecDeque};

use super::Parts;
use super::group::Proposal;
use super::host::{Host, Report};
use crate::base::ids::GroupId;
use crate::command::ToCatalog;
use crate::command::cluster::{Core, Progress};
use crate::raft::{Reign, Replica};

/// With so many uncommitted, what follows gathers into one. An entry costs as much as dozens of batches.
const UNCOMMITTED_PROPOSALS_MAX: usize = 3;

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
    /// It proposes nothing more, and resigns when the last proposal is committed.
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
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        self.stage == Stage::Serving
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

    pub(super) fn has_work(&self, store: &crate::store::Store) -> bool {
        self.is_serving()
            && self.host.has_inputs()
            && store.effects_bytes(self.group) < self.room_bytes()
    }

    pub(super) fn work(&mut self, parts: &mut Parts) {
        if self.stage == Stage::AwaitingClaims
            && let Some(claims) = self.host.take_claims()
        {
            self.stage = Stage::Serving;
            parts.queues.take_over(self.group, claims, parts.cx);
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

    pub(super) fn withhold(&mut self, command: ToCatalog) {
        self.for_catalog.push(command);
    }

    /// Makes one proposal of all that has happened since the last.
    pub(super) fn propose(
        &mut self,
        replica: &Replica,
        known: &BTreeMap<Core, Progress>,
        parts: &mut Parts,
    ) {
        let store = parts.queues.store_mut();
        let bytes = store.effects_bytes(self.group);
        let has_news = bytes > 0 || self.host.has_news() || !self.for_catalog.is_empty();
        if !has_news || !self.is_serving() || self.withheld.len() >= UNCOMMITTED_PROPOSALS_MAX {
            return;
        }
        let reports = self.host.take_reports();
        let proposal = Proposal {
            catalog_index: parts.post.catalog_index,
            now_ms: parts.cx.now_ms,
            progress: reports.iter().map(|it| (it.origin, it.progress.clone())).collect(),
            gone: known.keys().copied().filter(|&origin| !self.host.has_origin(origin)).collect(),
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

    /// Returns whether nothing is left to wait for.
    pub(super) fn prepare_to_resign(&mut self) -> bool {
        self.stage = Stage::Resigning;
        self.withheld.is_empty()
    }

    /// Drops the queues, with all that is not committed. The origins send that to the next leader.
    pub(super) fn end(self, parts: &mut Parts) {
        self.host.resign(parts);
        let abandoned = parts.queues.abandon(self.group, parts.cx);
        parts.forwarder.abandon(|source| abandoned.contains(&source));
    }
}
