//! The next step from a group's present members to the ones that it should have.

use std::collections::BTreeSet;

use openraft::{ChangeMembers, EmptyNode, RaftMetrics};

use super::Types;
use crate::base::ids::NodeId;

/// A follower counts as up to date if it lacks no more entries than this.
const LAG_ENTRIES_MAX: u64 = 256;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Members {
    pub voters: BTreeSet<NodeId>,
    pub learners: BTreeSet<NodeId>,
}

/// Only the leader knows.
pub(super) fn is_up_to_date(node: NodeId, metrics: &RaftMetrics<Types>) -> bool {
    let matched = metrics.replication.as_ref().and_then(|it| *it.get(&node)?);
    node == metrics.id
        || matched >= metrics.purged
            && matched.is_some_and(|it| Some(it.index + LAG_ENTRIES_MAX) >= metrics.last_log_index)
}

/// A new member first learns, and votes once it is up to date. An old one leaves as a new one takes its place.
pub(super) fn next_change(
    wanted: &Members,
    metrics: &RaftMetrics<Types>,
) -> Option<ChangeMembers<NodeId, EmptyNode>> {
    let present = metrics.membership_config.membership();
    let nodes: BTreeSet<_> = present.nodes().map(|(&node, _)| node).collect();
    let (voters, all) =
        (BTreeSet::from_iter(present.voter_ids()), &wanted.voters | &wanted.learners);
    if wanted.voters.is_empty() {
        None
    } else if !all.is_subset(&nodes) {
        Some(ChangeMembers::AddNodes(
            all.difference(&nodes).map(|&it| (it, EmptyNode {})).collect(),
        ))
    } else if present.get_joint_config()[..] != *std::slice::from_ref(&wanted.voters) {
        let is_ready = |node: &NodeId| voters.contains(node) || is_up_to_date(*node, metrics);
        let mut next: BTreeSet<_> = wanted.voters.iter().copied().filter(is_ready).collect();
        let places = voters.len().min(wanted.voters.len()).saturating_sub(next.len());
        next.extend(voters.difference(&wanted.voters).take(places));
        // An even number of voters tolerates no more failures than one fewer, and has one more that can fail.
        let is_fragile =
            next.len() % 2 == 0 && (voters.len() + 1..wanted.voters.len()).contains(&next.len());
        (!is_fragile && present.get_joint_config()[..] != *std::slice::from_ref(&next))
            .then_some(ChangeMembers::ReplaceAllVoters(next))
    } else {
        (nodes != all).then(|| ChangeMembers::RemoveNodes(&nodes - &all))
    }
}

pub(super) fn are_committed(wanted: &Members, metrics: &RaftMetrics<Types>) -> bool {
    metrics.committed_membership_config == metrics.membership_config
        && metrics.membership_config.membership().get_joint_config()[..]
            == *std::slice::from_ref(&wanted.voters)
        && next_change(wanted, metrics).is_none()
}
