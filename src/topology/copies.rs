//! Which nodes have the copies of each replicated group, and which of them leads it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::ids::NodeId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copies {
    /// The first leads if it can.
    members: Vec<NodeId>,
    /// They keep their copies until Raft has let them go.
    leaving: Vec<NodeId>,
    /// They have found damage in their copies. Each leaves, and may come back once it has dropped that.
    damaged: Vec<NodeId>,
    /// Who has the first copy, until all members have one.
    founder: Option<NodeId>,
    /// How many members have lost their copies since it was last settled.
    lost: usize,
    /// Counts the changes of members, so that no word of an earlier set is taken for this one.
    epoch: u32,
    is_settled: bool,
}

impl Copies {
    pub fn members(&self) -> &[NodeId] {
        &self.members
    }

    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.members.contains(&node) || self.leaving.contains(&node)
    }

    pub fn is_damaged(&self, node: NodeId) -> bool {
        self.damaged.contains(&node)
    }

    pub(super) fn set_damaged(&mut self, node: NodeId, is_damaged: bool) {
        self.damaged.retain(|&it| it != node);
        self.damaged.extend(is_damaged.then_some(node));
    }

    /// A member with a damaged copy that the group can do without, if these are `online`.
    pub fn spare_damaged(&self, online: &[NodeId]) -> Option<NodeId> {
        let members = || self.members.iter().copied();
        let can_spare = self.is_settled
            && members().all(|it| online.contains(&it))
            && members().any(|it| !self.is_damaged(it));
        members().find(|&it| can_spare && self.is_damaged(it))
    }

    pub fn founder(&self) -> Option<NodeId> {
        self.founder
    }

    /// Whether so many copies are gone that it may never have a leader again.
    pub fn may_be_lost(&self) -> bool {
        self.lost > 0 && 2 * self.lost >= self.members.len()
    }

    /// It has no queue, and no node is to keep a copy.
    pub(super) fn give_up(&mut self) {
        self.members.clear();
        self.settle();
    }

    /// `None` once Raft has just these members.
    pub fn unsettled_epoch(&self) -> Option<u32> {
        (!self.is_settled).then_some(self.epoch)
    }

    pub(super) fn settle(&mut self) {
        (self.leaving, self.founder, self.is_settled) = (Vec::new(), None, true);
        self.lost = 0;
    }

    /// `old` has lost its copy.
    pub(super) fn replace(&mut self, old: NodeId, new: NodeId) {
        self.leaving.retain(|&it| it != old);
        self.set_damaged(old, false);
        if let Some(member) = self.members.iter_mut().find(|it| **it == old) {
            (*member, self.lost) = (new, self.lost + 1);
            self.unsettle();
        }
    }

    fn add(&mut self, node: NodeId) {
        self.leaving.retain(|&it| it != node);
        self.members.push(node);
        self.unsettle();
    }

    pub(super) fn remove(&mut self, node: NodeId) {
        self.members.retain(|&it| it != node);
        self.leaving.push(node);
        self.unsettle();
    }

    fn unsettle(&mut self) {
        (self.epoch, self.is_settled) = (self.epoch + 1, false);
    }
}

/// A node that may have copies.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub node: NodeId,
    pub cores: u16,
    pub is_serving: bool,
}

/// How many of something each candidate has.
struct Load(BTreeMap<NodeId, (usize, Candidate)>);

impl Load {
    fn new<'a>(candidates: &[Candidate], holders: impl Iterator<Item = &'a NodeId>) -> Self {
        let mut load = Self(candidates.iter().map(|&it| (it.node, (0, it))).collect());
        holders.for_each(|&node| load.add(node, 1));
        load
    }

    fn add(&mut self, node: NodeId, count: isize) {
        self.0.entry(node).and_modify(|it| it.0 = it.0.saturating_add_signed(count));
    }

    /// What the node would have for each core, in thousandths, with `more`.
    fn per_core(&self, node: NodeId, more: isize) -> usize {
        let (count, candidate) = self.0[&node];
        count.saturating_add_signed(more) * 1000 / usize::from(candidate.cores)
    }

    fn lightest(&self, is_eligible: impl Fn(&Candidate) -> bool) -> Option<NodeId> {
        let eligible = self.0.values().map(|it| &it.1).filter(|it| is_eligible(it));
        eligible.map(|it| it.node).min_by_key(|&node| self.per_core(node, 1))
    }

    /// One that serves, if there is any.
    fn lightest_beside(&self, taken: &[NodeId]) -> Option<NodeId> {
        let is_free = |it: &Candidate| !taken.contains(&it.node);
        self.lightest(|it| is_free(it) && it.is_serving).or_else(|| self.lightest(is_free))
    }

    /// Moves one, unless that would leave `to` with more than `from`.
    fn shift(&mut self, from: NodeId, to: NodeId) -> bool {
        let is_better = self.per_core(to, 1) <= self.per_core(from, -1);
        if is_better {
            self.add(from, -1);
            self.add(to, 1);
        }
        is_better
    }
}

/// Adds groups until there is one for each core, and gives each group `copies` among the candidates.
/// Then it evens out copies and leads, by one move for each settled group.
pub(super) fn deal(
    groups: &mut Vec<Copies>,
    candidates: &[Candidate],
    copies: usize,
    founder: Option<NodeId>,
) {
    let known = groups.len();
    for group in groups.iter_mut() {
        let mut gone = group.members.clone();
        gone.retain(|&node| candidates.iter().all(|it| it.node != node));
        gone.into_iter().for_each(|node| group.remove(node));
    }
    let mut leads = Load::new(candidates, groups.iter().filter_map(|it| it.members.first()));
    while groups.len() < candidates.iter().map(|it| usize::from(it.cores)).sum() {
        let node = leads.lightest(|_| true).expect("there is a candidate");
        leads.add(node, 1);
        groups.push(Copies {
            members: vec![node],
            leaving: Vec::new(),
            damaged: Vec::new(),
            founder: Some(node),
            lost: 0,
            epoch: 0,
            is_settled: false,
        });
    }
    let mut held = Load::new(candidates, groups.iter().flat_map(|it| &it.members));
    for group in groups.iter_mut() {
        while group.members.len() < copies
            && let Some(node) = held.lightest_beside(&[&group.members[..], &group.damaged].concat())
        {
            held.add(node, 1);
            group.add(node);
        }
    }
    for group in &mut groups[known..] {
        group.founder = founder.filter(|&it| group.is_held_by(it)).or(group.founder);
    }
    for group in groups.iter_mut().filter(|it| it.is_settled) {
        even_out(group, &mut leads, &mut held);
    }
}

fn even_out(group: &mut Copies, leads: &mut Load, held: &mut Load) {
    if let Some(best) = leads.lightest(|it| it.is_serving && group.members.contains(&it.node))
        && leads.shift(group.members[0], best)
    {
        group.members.sort_by_key(|&it| it != best);
    }
    let is_free =
        |it: &Candidate| it.is_serving && !group.is_held_by(it.node) && !group.is_damaged(it.node);
    let heaviest = group.members[1..].iter().copied().max_by_key(|&node| held.per_core(node, -1));
    if let Some((from, to)) = heaviest.zip(held.lightest(is_free))
        && held.shift(from, to)
    {
        group.remove(from);
        group.add(to);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Deals until nothing moves. Returns how many groups each node leads, and how many it has.
    fn deal_among(groups: &mut Vec<Copies>, nodes: std::ops::Range<u64>) -> Vec<(usize, usize)> {
        let candidates = Vec::from_iter(nodes.map(|node| Candidate {
            node: NodeId(node),
            cores: 4,
            is_serving: true,
        }));
        loop {
            let before = groups.clone();
            deal(groups, &candidates, 3, None);
            if *groups == before {
                let count = |is_meant: &dyn Fn(&Copies) -> bool| {
                    groups.iter().filter(|it| is_meant(it)).count()
                };
                let load =
                    |node| (count(&|it| it.members[0] == node), count(&|it| it.is_held_by(node)));
                return candidates.iter().map(|it| load(it.node)).collect();
            }
            groups.iter_mut().for_each(Copies::settle);
        }
    }

    #[test]
    fn copies_and_leads_stay_even_as_a_cluster_grows_and_shrinks() {
        let groups = &mut Vec::new();
        assert_eq!(deal_among(groups, 0..3), [(4, 12); 3]);
        assert_eq!(deal_among(groups, 0..5), [(4, 12); 5]);
        assert!(deal_among(groups, 2..5).iter().all(|it| matches!(it, (6 | 7, 20))));
    }

    #[test]
    fn a_damaged_copy_leaves_only_a_whole_group_and_returns_once_it_is_dropped() {
        let (groups, all) = (&mut Vec::new(), [0, 1, 2].map(NodeId));
        deal_among(groups, 0..3);
        groups[0].set_damaged(NodeId(1), true);
        assert_eq!(groups[0].spare_damaged(&all[..2]), None);
        assert_eq!(groups[0].spare_damaged(&all), Some(NodeId(1)));
        groups[0].remove(NodeId(1));
        groups[0].settle();
        deal_among(groups, 0..3);
        assert!(!groups[0].is_held_by(NodeId(1)));
        groups[0].set_damaged(NodeId(1), false);
        deal_among(groups, 0..3);
        assert_eq!(groups[0].members().len(), 3);
    }

    #[test]
    fn a_node_keeps_its_copy_until_the_group_is_settled_without_it() {
        let groups = &mut Vec::new();
        deal_among(groups, 0..3);
        let candidates =
            [1, 2, 3].map(|node| Candidate { node: NodeId(node), cores: 4, is_serving: true });
        deal(groups, &candidates, 3, None);
        assert!(groups.iter().all(|it| it.is_held_by(NodeId(0)) && it.unsettled_epoch().is_some()));
        groups[0].settle();
        assert!(!groups[0].is_held_by(NodeId(0)) && groups[0].members().contains(&NodeId(3)));
    }
}
