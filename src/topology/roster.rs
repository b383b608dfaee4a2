//! The nodes and groups of a cluster, as its catalog has them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::copies::{self, Candidate, Copies};
use crate::base::ids::{GroupId, Incarnation, NodeId, ShardId};

/// So many nodes vote on the catalog. The others only learn it.
const CATALOG_VOTERS_MAX: usize = 5;

/// What the operator wants of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duty {
    #[default]
    Full,
    /// Until it starts again, it leads only what no other node can.
    Drained,
    /// It leaves the roster once other nodes have its copies.
    Removed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeDef {
    pub name: String,
    pub address: String,
    pub cores: u16,
    /// The latest that was admitted.
    pub incarnation: Option<Incarnation>,
    /// Whether that one still serves. Once it is gone, it never does again.
    pub is_serving: bool,
    pub duty: Duty,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupDef {
    /// The queues that have one copy, on this core. They use no Raft.
    Core {
        node: NodeId,
        core: u16,
    },
    Replicated(Copies),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// Random, and made when the cluster was founded. Zero until this node has learnt it.
    pub id: u64,
    pub copies: usize,
    pub nodes: BTreeMap<NodeId, NodeDef>,
    /// By [`GroupId`]. No group is ever removed.
    groups: Vec<GroupDef>,
}

impl Roster {
    pub fn new(id: u64, copies: usize) -> Self {
        Self { id, copies, ..Self::default() }
    }

    pub fn group(&self, id: GroupId) -> Option<&GroupDef> {
        self.groups.get(usize::from(id.0))
    }

    pub fn groups(&self) -> impl Iterator<Item = (GroupId, &GroupDef)> {
        (0..).map(GroupId).zip(&self.groups)
    }

    pub fn copies_of(&self, id: GroupId) -> Option<&Copies> {
        if let GroupDef::Replicated(copies) = self.group(id)? { Some(copies) } else { None }
    }

    /// A group is given up if it has no queue, and has lost its founder before it was formed, or later
    /// most of its copies.
    pub fn replicated_groups(&self) -> impl Iterator<Item = (GroupId, &Copies)> {
        let is_there = |node| {
            self.nodes.get(&node).is_some_and(|it| it.is_serving || it.duty != Duty::Removed)
        };
        let all = self.groups().filter_map(|(id, _)| Some((id, self.copies_of(id)?)));
        all.filter(move |(_, copies)| {
            !copies.members().is_empty() && copies.founder().is_none_or(is_there)
        })
    }

    pub fn node_named(&self, name: &str) -> Option<(NodeId, &NodeDef)> {
        self.nodes.iter().find(|(_, def)| def.name == name).map(|(&id, def)| (id, def))
    }

    /// The node's incarnation, if that serves.
    pub fn serving(&self, node: NodeId) -> Option<Incarnation> {
        self.nodes.get(&node).filter(|it| it.is_serving)?.incarnation
    }

    pub fn serving_nodes(&self) -> impl Iterator<Item = (NodeId, Incarnation)> {
        self.nodes.keys().filter_map(|&node| Some((node, self.serving(node)?)))
    }

    /// Whether the node should lead anything.
    pub fn is_on_duty(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|it| it.is_serving && it.duty == Duty::Full)
    }

    /// Those that are not being removed.
    pub fn staying_nodes(&self) -> impl Iterator<Item = (NodeId, &NodeDef)> {
        self.nodes
            .iter()
            .filter(|(_, def)| def.duty != Duty::Removed)
            .map(|(&node, def)| (node, def))
    }

    pub fn catalog_voters(&self) -> BTreeSet<NodeId> {
        self.staying_nodes().map(|(node, _)| node).take(CATALOG_VOTERS_MAX).collect()
    }

    /// The group of one core's own queues.
    pub fn core_group(&self, node: NodeId, core: u16) -> Option<GroupId> {
        self.groups().find(|(_, def)| **def == GroupDef::Core { node, core }).map(|(id, _)| id)
    }

    /// Those of all cores that the node has ever had, as shards, the first core's first.
    pub fn core_shards(&self, node: NodeId) -> impl Iterator<Item = ShardId> {
        let own = self
            .groups()
            .filter(move |(_, def)| matches!(def, GroupDef::Core { node: it, .. } if *it == node));
        own.map(|(id, _)| ShardId::of_group(id))
    }

    /// A node with an empty folder takes the place of the one that had its name.
    pub fn replace_node(&mut self, old: NodeId, new: NodeId) {
        let def = self.nodes.remove(&old).expect("it is in the roster");
        self.nodes.insert(new, NodeDef { incarnation: None, is_serving: false, ..def });
        for group in &mut self.groups {
            match group {
                GroupDef::Core { node, .. } if *node == old => *node = new,
                GroupDef::Core { .. } => {}
                GroupDef::Replicated(copies) => copies.replace(old, new),
            }
        }
    }

    fn copies_mut(&mut self, id: GroupId) -> &mut Copies {
        match &mut self.groups[usize::from(id.0)] {
            GroupDef::Replicated(copies) => copies,
            GroupDef::Core { .. } => unreachable!("a core's group has no copies"),
        }
    }

    /// The group's Raft has just the members that it should have.
    pub fn settle(&mut self, id: GroupId) {
        self.copies_mut(id).settle();
    }

    pub fn set_damaged(&mut self, id: GroupId, node: NodeId, is_damaged: bool) {
        self.copies_mut(id).set_damaged(node, is_damaged);
    }

    /// Another group takes its place.
    pub fn give_up(&mut self, id: GroupId) {
        self.copies_mut(id).give_up();
        self.complete_groups(None);
    }

    pub fn remove_copy(&mut self, id: GroupId, node: NodeId) {
        self.copies_mut(id).remove(node);
    }

    /// Makes a group of its own for each core and as many replicated ones, and deals their copies out
    /// evenly. A new group begins on `founder` if that is a member.
    pub fn complete_groups(&mut self, founder: Option<NodeId>) {
        let candidate = |(node, def): (_, &NodeDef)| Candidate {
            node,
            cores: def.cores,
            is_serving: def.is_serving,
        };
        let candidates = Vec::from_iter(self.staying_nodes().map(candidate));
        let (ids, mut all): (Vec<_>, Vec<_>) =
            self.replicated_groups().map(|(id, it)| (id, it.clone())).unzip();
        copies::deal(&mut all, &candidates, self.copies, founder);
        let mut all = all.into_iter().map(GroupDef::Replicated);
        ids.into_iter().zip(&mut all).for_each(|(id, def)| self.groups[usize::from(id.0)] = def);
        self.groups.extend(all);
        for Candidate { node, cores, .. } in candidates {
            let known = self.core_shards(node).count() as u16;
            self.groups.extend((known..cores).map(|core| GroupDef::Core { node, core }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wiped_node_gets_the_copies_and_cores_of_its_name_but_founds_no_group_again() {
        let mut roster = Roster::new(1, 3);
        roster
            .nodes
            .extend((0..3).map(|node| (NodeId(node), NodeDef { cores: 1, ..NodeDef::default() })));
        roster.complete_groups(Some(NodeId(0)));
        (0..2).for_each(|id| roster.settle(GroupId(id)));
        roster.replace_node(NodeId(0), NodeId(9));
        roster.complete_groups(None);
        let groups = Vec::from_iter(
            roster.replicated_groups().map(|(id, it)| (id.0, it.members().contains(&NodeId(9)))),
        );
        assert_eq!(groups, [(0, true), (1, true), (6, true)]);
        assert_eq!(roster.core_group(NodeId(9), 0), Some(GroupId(3)));
    }
}
