//! The nodes and groups of a cluster, as its catalog has them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::ids::{GroupId, Incarnation, NodeId, ShardId};

/// So many nodes vote on the catalog. The others only learn it.
const CATALOG_VOTERS_MAX: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeDef {
    pub name: String,
    pub address: String,
    pub cores: u16,
    /// The latest that was admitted.
    pub incarnation: Option<Incarnation>,
    /// Whether that one still serves. Once it is gone, it never does again.
    pub is_serving: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupDef {
    /// The queues that have one copy, on this core. They use no Raft.
    Core { node: NodeId, core: u16 },
    /// The first member leads if it can. The founder had the group's first copy.
    Replicated { members: Vec<NodeId>, founder: NodeId },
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

    pub fn catalog_voters(&self) -> BTreeSet<NodeId> {
        self.nodes.keys().copied().take(CATALOG_VOTERS_MAX).collect()
    }

    /// The group of one core's own queues.
    pub fn core_group(&self, node: NodeId, core: u16) -> Option<GroupId> {
        self.groups().find(|(_, def)| **def == GroupDef::Core { node, core }).map(|(id, _)| id)
    }

    /// The groups of the cores that the node has now, as shards.
    pub fn core_shards(&self, node: NodeId) -> Vec<ShardId> {
        let cores = 0..self.nodes.get(&node).map_or(0, |def| def.cores);
        cores.filter_map(|core| self.core_group(node, core)).map(ShardId::of_group).collect()
    }

    /// The nodes that have a copy of the group.
    pub fn members(&self, id: GroupId) -> &[NodeId] {
        match self.group(id) {
            Some(GroupDef::Core { node, .. }) => std::slice::from_ref(node),
            Some(GroupDef::Replicated { members, .. }) => members,
            None => &[],
        }
    }

    /// The replicated groups of which `is_meant` holds for the members.
    pub fn replicated_groups(&self, is_meant: impl Fn(&[NodeId]) -> bool) -> Vec<GroupId> {
        let is_meant = |def: &GroupDef| matches!(def, GroupDef::Replicated { members, .. } if is_meant(members));
        self.groups().filter(|(_, def)| is_meant(def)).map(|(id, _)| id).collect()
    }

    /// A node with an empty folder takes the place of the one that had its name.
    pub fn replace_node(&mut self, old: NodeId, new: NodeId) {
        let def = self.nodes.remove(&old).expect("it is in the roster");
        self.nodes.insert(new, NodeDef { incarnation: None, is_serving: false, ..def });
        for group in &mut self.groups {
            let nodes = match group {
                GroupDef::Core { node, .. } => std::slice::from_mut(node),
                GroupDef::Replicated { members, .. } => members,
            };
            nodes.iter_mut().filter(|it| **it == old).for_each(|it| *it = new);
        }
    }

    /// Gives each core of each node a replicated group to lead and a group of its own, and each
    /// replicated group its copies. A new group begins on `founder` if that is a member.
    pub fn complete_groups(&mut self, founder: Option<NodeId>) {
        let nodes = Vec::from_iter(self.nodes.iter().map(|(&node, def)| (node, def.cores)));
        let known_groups = self.groups.len();
        for &(node, cores) in &nodes {
            let led = self.replicated_groups(|members| members[0] == node).len();
            let group = GroupDef::Replicated { members: vec![node], founder: node };
            self.groups.extend(std::iter::repeat_n(group, usize::from(cores).saturating_sub(led)));
        }
        for id in self.replicated_groups(|_| true) {
            while self.members(id).len() < self.copies.min(nodes.len()) {
                let others = nodes.iter().filter(|(node, _)| !self.members(id).contains(node));
                let load = |&&(node, cores): &&(NodeId, u16)| {
                    self.replicated_groups(|it| it.contains(&node)).len() * 1024
                        / usize::from(cores)
                };
                let (node, _) = *others.min_by_key(load).expect("some node is no member");
                if let GroupDef::Replicated { members, .. } = &mut self.groups[usize::from(id.0)] {
                    members.push(node);
                }
            }
        }
        for group in &mut self.groups[known_groups..] {
            if let GroupDef::Replicated { members, founder: first } = group {
                *first = founder.filter(|it| members.contains(it)).unwrap_or(*first);
            }
        }
        for (node, core) in
            nodes.iter().flat_map(|&(node, cores)| (0..cores).map(move |core| (node, core)))
        {
            if self.core_group(node, core).is_none() {
                self.groups.push(GroupDef::Core { node, core });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(nodes: u64, cores: u16) -> Roster {
        let mut roster = Roster::new(1, 3);
        for node in 0..nodes {
            let (name, address) = (node.to_string(), String::new());
            roster.nodes.insert(
                NodeId(node),
                NodeDef { name, address, cores, incarnation: None, is_serving: false },
            );
        }
        roster.complete_groups(Some(NodeId(0)));
        roster
    }

    #[test]
    fn every_core_leads_a_group_of_three_and_no_node_has_many_more_copies_than_another() {
        let roster = of(5, 4);
        assert_eq!(roster.replicated_groups(|it| BTreeSet::from_iter(it).len() == 3).len(), 20);
        for node in (0..5).map(NodeId) {
            assert_eq!(roster.replicated_groups(|it| it[0] == node).len(), 4);
            assert!((10..=14).contains(&roster.replicated_groups(|it| it.contains(&node)).len()));
            assert!(roster.core_group(node, 3).is_some());
        }
    }

    #[test]
    fn a_wiped_node_gets_the_copies_of_its_name_but_founds_none_again() {
        let mut roster = of(3, 1);
        roster.replace_node(NodeId(0), NodeId(9));
        roster.complete_groups(None);
        assert_eq!(roster.replicated_groups(|it| it.contains(&NodeId(9))).len(), 3);
        let founds =
            |def: &GroupDef| matches!(def, GroupDef::Replicated { founder: NodeId(9), .. });
        assert!(!roster.groups().any(|(_, def)| founds(def)));
    }
}
