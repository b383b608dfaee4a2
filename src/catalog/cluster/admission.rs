//! How the catalog's leader decides which nodes serve.
//!
//! A new node first enters the roster, and so is sent the catalog. Once it has that, and it and
//! the serving nodes hear each other, its incarnation serves. It does so under a lease, which each
//! of its statuses renews. When that lapses, the incarnation is gone for good.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::peers::Peers;
use crate::base::ids::NodeId;
use crate::base::limits::{LEASE_MS, NODES_MAX};
use crate::command::cluster::{Process, Status};
use crate::raft::Pace;
use crate::topology::roster::{Duty, NodeDef, Roster};

/// A node that lacks more entries than this is not yet admitted.
const LAG_ENTRIES_MAX: u64 = 16;
/// A node that is heard, but for this long does not apply the catalog, holds up every answer.
const LAG_MS_MAX: u64 = 15_000;
/// The clocks of two machines run apart by far less than this during one lease.
const DRIFT_MS: u64 = 10;

/// A leader renews leases only this long after a majority has answered it.
pub(super) const BACKING_MS: u64 = 350;

struct Lease {
    renewed_ms: u64,
    /// What the node has had to apply since `owed_ms`.
    owed_index: u64,
    owed_ms: u64,
}

/// What the leader knows at one moment.
pub(super) struct Outlook<'a> {
    pub own: NodeId,
    pub roster: &'a Roster,
    pub peers: &'a Peers,
    pub index: u64,
    /// Whether a majority has answered it within [`BACKING_MS`].
    pub is_backed: bool,
    pub now_ms: u64,
}

impl Outlook<'_> {
    /// Whether the node and each serving one that `counts` hear each other.
    fn is_connected(&self, node: NodeId, status: &Status, counts: impl Fn(NodeId) -> bool) -> bool {
        let mut others = self
            .peers
            .heard(self.now_ms)
            .filter(|(it, _)| it.serves_in(self.roster) && it.node != node && counts(it.node));
        others.all(|(other, theirs)| {
            status.heard.contains(&other.node) && theirs.heard.contains(&node)
        })
    }

    /// Why the node cannot be in the roster.
    pub(super) fn refusal(&self, node: NodeId, status: &Status) -> Option<String> {
        let name = &status.name;
        let namesake = self.roster.node_named(name).map(|(id, _)| id);
        Some(match self.roster.nodes.get(&node) {
            _ if status.cluster? != self.roster.id => {
                "its folder belongs to another cluster; start it with an empty folder".into()
            }
            Some(def) if def.name != *name => {
                format!("its folder is that of the node {:?}; start it under that name", def.name)
            }
            Some(_) => return None,
            None if self.peers.heard(self.now_ms).any(|(it, _)| Some(it.node) == namesake) => {
                format!("a node named {name:?} is running already; give this one another name")
            }
            None if status.applied_index > 0 => {
                "it has been removed or replaced; start it with an empty folder".into()
            }
            None if namesake.is_none() && self.roster.nodes.len() >= NODES_MAX => {
                format!("a cluster has at most {NODES_MAX} nodes")
            }
            None => return None,
        })
    }
}

pub(super) struct Admission {
    /// How long before this reign the last leader has renewed its last lease, at least.
    head_start_ms: u64,
    leases: BTreeMap<Process, Lease>,
}

impl Admission {
    /// Voters stay loyal for a while to a leader that has fallen silent. So if no lease has come for
    /// that long, the last leader has lacked its backing for the rest of that time.
    pub(super) fn new(unrenewed_ms: u64) -> Self {
        let Pace { loyalty_ms, .. } = Pace::BRISK;
        let head_start_ms = if unrenewed_ms > loyalty_ms { loyalty_ms - BACKING_MS } else { 0 };
        Self { head_start_ms, leases: BTreeMap::new() }
    }

    /// A new leader, and one that has just admitted the process, takes its lease as fresh.
    fn lease(&mut self, process: Process, now_ms: u64) -> &mut Lease {
        self.leases.entry(process).or_insert(Lease {
            renewed_ms: now_ms - self.head_start_ms,
            owed_index: 0,
            owed_ms: now_ms,
        })
    }

    fn has_lapsed(&mut self, process: Process, now_ms: u64) -> bool {
        now_ms > self.lease(process, now_ms).renewed_ms + LEASE_MS + DRIFT_MS
    }

    /// Of two nodes that cannot talk, the leader keeps its lease, or else the one with the lower id.
    pub(super) fn renew(&mut self, process: Process, status: &Status, outlook: &Outlook) -> bool {
        let (own, node, now_ms) = (outlook.own, process.node, outlook.now_ms);
        let is_preferred = |other| node != own && (other == own || other < node);
        if !outlook.is_backed
            || !process.serves_in(outlook.roster)
            || self.has_lapsed(process, now_ms)
            || !outlook.is_connected(node, status, is_preferred)
        {
            return false;
        }
        let lease = self.lease(process, now_ms);
        if status.applied_index >= lease.owed_index {
            (lease.owed_index, lease.owed_ms) = (outlook.index, now_ms);
        }
        let keeps_up = now_ms < lease.owed_ms + LAG_MS_MAX;
        if keeps_up {
            lease.renewed_ms = now_ms;
        }
        keeps_up
    }

    /// Stands in for [`Admission::update`] while a decision is under way. A lease that has lapsed stays
    /// so, as that decision may end its incarnation.
    pub(super) fn wait(&mut self, outlook: &Outlook) {
        for process in Process::all_serving(outlook.roster).filter(|_| !outlook.is_backed) {
            if !self.has_lapsed(process, outlook.now_ms) {
                self.lease(process, outlook.now_ms).renewed_ms = outlook.now_ms;
            }
        }
    }

    /// Ends the incarnations whose leases have lapsed, or else takes one node a step towards serving.
    pub(super) fn update(
        &mut self,
        roster: &mut Arc<Roster>,
        catalog_voters: &[NodeId],
        outlook: &Outlook,
    ) {
        let Outlook { peers, now_ms, .. } = *outlook;
        self.leases.retain(|process, _| process.serves_in(roster));
        let mut is_any_gone = false;
        for process in Process::all_serving(outlook.roster) {
            // A leader that is out of touch cannot tell whose fault that is.
            if !outlook.is_backed {
                self.lease(process, now_ms).renewed_ms = now_ms;
            }
            if peers.has_ended(process) || self.has_lapsed(process, now_ms) {
                Arc::make_mut(roster)
                    .nodes
                    .entry(process.node)
                    .and_modify(|def| def.is_serving = false);
                is_any_gone = true;
            }
        }
        self.head_start_ms = 0;
        // A new cluster serves once all its copies exist.
        let has_copies = roster.nodes.values().any(|it| it.incarnation.is_some())
            || catalog_voters.len() >= roster.catalog_voters().len()
                && roster.replicated_groups().all(|(_, it)| it.founder().is_none());
        let mut heard = peers.heard(now_ms).filter(|_| !is_any_gone);
        if let Some(next) =
            heard.find_map(|(process, status)| admit(process, status, has_copies, outlook))
        {
            *roster = next.into();
        }
    }
}

/// The roster after the node's next step towards serving, if it can take one.
fn admit(process: Process, status: &Status, has_copies: bool, outlook: &Outlook) -> Option<Roster> {
    let (Process { node, incarnation }, roster) = (process, outlook.roster);
    if status.cluster != Some(roster.id) || outlook.refusal(node, status).is_some() {
        return None;
    }
    let (mut next, def) = match (roster.nodes.get(&node), roster.node_named(&status.name)) {
        (Some(def), _) => {
            let is_new = !def.is_serving && def.incarnation != Some(incarnation);
            let has_catalog = status.applied_index > outlook.index.saturating_sub(LAG_ENTRIES_MAX);
            let is_ready =
                is_new && has_copies && has_catalog && outlook.is_connected(node, status, |_| true);
            let duty = if def.duty == Duty::Removed { def.duty } else { Duty::Full };
            (
                is_ready.then(|| roster.clone())?,
                NodeDef { incarnation: Some(incarnation), is_serving: true, duty, ..status.into() },
            )
        }
        (None, Some((old, def))) => {
            let mut next = (!def.is_serving).then(|| roster.clone())?;
            next.replace_node(old, node);
            (next, status.into())
        }
        (None, None) => (roster.clone(), status.into()),
    };
    next.nodes.insert(node, def);
    next.complete_groups(None);
    Some(next)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::Incarnation;

    #[test]
    fn while_a_decision_lacks_its_majority_no_lease_lapses_and_none_comes_back() {
        let process = Process { node: NodeId(2), incarnation: Incarnation(1) };
        let (mut roster, peers) = (Roster::new(1, 3), &Peers::default());
        let incarnation = Some(process.incarnation);
        let def = NodeDef { incarnation, is_serving: true, ..NodeDef::default() };
        roster.nodes.insert(process.node, def);
        let (roster, mut admission) = (&roster, Admission::new(0));
        let mut has_lapsed_at = |now_ms| {
            let own = NodeId(1);
            admission.wait(&Outlook { own, roster, peers, index: 0, is_backed: false, now_ms });
            admission.has_lapsed(process, now_ms)
        };
        assert!(![0, 1, 2, 3].iter().any(|it| has_lapsed_at(it * LEASE_MS)));
        assert!(has_lapsed_at(5 * LEASE_MS));
    }
}
