//! Recognising a folder that has gone back in time, such as the snapshot of a disk. Its node has
//! forgotten what it acknowledged, so its vote could undo a confirm.
//!
//! A folder's **generation** rises while its node serves and stores something. A node tells the
//! others once that is on its disk, and they store the highest that they have heard.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::ids::NodeId;
use crate::topology::roster::Roster;

/// How often a busy node raises its generation, and stores those of the others.
const RAISE_MS: u64 = 500;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Generations(BTreeMap<NodeId, u64>);

impl Generations {
    fn of(&self, node: NodeId) -> u64 {
        self.0.get(&node).copied().unwrap_or(0)
    }
}

pub(super) struct GenerationWatch {
    node: NodeId,
    /// The highest that it knows, which the stored ones follow now and then.
    known: Generations,
    /// This node's own, as its disk has it, and as the commit under way does.
    stored: u64,
    committing: u64,
    due_ms: u64,
    /// How many entries the node had applied when it last raised its own.
    applied_entries: u64,
}

impl GenerationWatch {
    pub(super) fn new(node: NodeId, known: Generations) -> Self {
        let stored = known.of(node);
        Self { node, known, stored, committing: stored, due_ms: 0, applied_entries: 0 }
    }

    /// What the others are told.
    pub(super) fn own(&self) -> u64 {
        self.stored
    }

    /// Whether the node has had a later folder than one of this generation.
    pub(super) fn is_outdated(&self, node: NodeId, generation: u64) -> bool {
        generation < self.known.of(node)
    }

    pub(super) fn note(&mut self, node: NodeId, generation: u64) {
        if generation > self.known.of(node) {
            self.known.0.insert(node, generation);
        }
    }

    /// Returns what is to be stored, if it is time for that.
    pub(super) fn advance(
        &mut self,
        applied_entries: u64,
        roster: &Roster,
        now_ms: u64,
    ) -> Option<&Generations> {
        if now_ms < self.due_ms {
            return None;
        }
        self.due_ms = now_ms + RAISE_MS;
        if std::mem::replace(&mut self.applied_entries, applied_entries) != applied_entries {
            self.note(self.node, self.stored + 1);
        }
        // Another node that has left the roster never has a vote again.
        self.known.0.retain(|node, _| *node == self.node || roster.nodes.contains_key(node));
        Some(&self.known)
    }

    pub(super) fn begin_commit(&mut self, written: &Generations) {
        self.committing = written.of(self.node);
    }

    pub(super) fn finish_commit(&mut self) {
        self.stored = self.committing;
    }
}
