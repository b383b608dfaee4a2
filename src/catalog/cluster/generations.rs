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
pub(super) const GENERATION_MS: u64 = 500;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Generations(BTreeMap<NodeId, u64>);

impl Generations {
    pub(super) fn of(&self, node: NodeId) -> u64 {
        self.0.get(&node).copied().unwrap_or(0)
    }

    pub(super) fn note(&mut self, node: NodeId, generation: u64) {
        if generation > self.of(node) {
            self.0.insert(node, generation);
        }
    }

    /// Another node that has left the roster never has a vote again.
    pub(super) fn keep_only(&mut self, own: NodeId, roster: &Roster) {
        self.0.retain(|node, _| *node == own || roster.nodes.contains_key(node));
    }
}
