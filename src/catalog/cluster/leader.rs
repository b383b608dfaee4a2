//! One reign over the catalog: deciding on requests and on the roster.
//!
//! The leader carries requests out on its definitions, undoes that, and proposes the changes. So it
//! changes only by applying the log, as every other copy does. One decision is under way at a time,
//! and the requests that come meanwhile share the next.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::admission::{Admission, Outlook};
use super::nodes;
use super::requests::Request;
use super::state::{Decision, State, Step};
use crate::base::encoding::{decode, encode};
use crate::base::ids::ShardId;
use crate::catalog::definitions::Definitions;
use crate::catalog::delete;
use crate::command::cluster::{CatalogPacket, Process, Status};
use crate::raft::{Members, Reign, Replica};
use crate::topology::Copies;
use crate::topology::roster::Roster;

/// One decision answers so many requests of each process.
const REQUESTS_MAX: usize = 256;

pub(super) struct Leader {
    reign: Reign,
    admission: Admission,
    /// By their numbers.
    requests: BTreeMap<Process, BTreeMap<u64, Bytes>>,
    is_deciding: bool,
}

impl Leader {
    pub(super) fn new(reign: Reign, admission: Admission) -> Self {
        Self { reign, admission, requests: BTreeMap::new(), is_deciding: false }
    }

    pub(super) fn reign(&self) -> Reign {
        self.reign
    }

    pub(super) fn answer(
        &mut self,
        from: Process,
        status: &Status,
        outlook: &Outlook,
    ) -> Option<CatalogPacket> {
        let lease = CatalogPacket::Lease {
            to: from.incarnation,
            reign: self.reign,
            sent_ms: status.sent_ms,
            index: outlook.index,
        };
        // A leader that is out of touch may have a successor, whose roster has the node.
        let refusal = outlook.refusal(from.node, status).filter(|_| outlook.is_backed);
        let refusal = refusal.map(|reason| CatalogPacket::Refusal { to: from.incarnation, reason });
        refusal.or_else(|| self.admission.renew(from, status, outlook).then_some(lease))
    }

    pub(super) fn add_request(&mut self, from: Process, number: u64, request: Bytes) {
        self.requests.entry(from).or_default().insert(number, request);
    }

    /// Its decision has been applied.
    pub(super) fn note_applied(&mut self) {
        self.is_deciding = false;
    }

    pub(super) fn seek_members(roster: &Roster, replica: &Replica) {
        let voters = roster.catalog_voters();
        let learners = roster.nodes.keys().copied().filter(|it| !voters.contains(it)).collect();
        replica.seek_members(&Members { voters, learners });
    }

    pub(super) fn decide(
        &mut self,
        state: &State,
        definitions: &mut Definitions,
        outlook: &Outlook,
        replica: &Replica,
    ) {
        if self.is_deciding {
            return self.admission.wait(outlook);
        }
        let (start, mut roster, mut answers) =
            (definitions.savepoint(), state.roster.clone(), Vec::new());
        let voters = replica.voters();
        self.admission.update(&mut roster, &voters, outlook);
        nodes::follow_groups(&mut roster, &voters, outlook);
        give_up_lost_groups(&mut roster, definitions);
        delete_lost_queues(&state.roster, &roster, definitions);
        self.requests.retain(|process, it| process.serves_in(&roster) && !it.is_empty());
        for (&process, requests) in &mut self.requests {
            let cores =
                roster.core_shards(process.node).take(roster.nodes[&process.node].cores.into());
            definitions.homes_mut().offer(usable_groups(&roster), cores.collect());
            let first = state.position(process) + 1;
            *requests = requests.split_off(&first);
            for request in (first..).take(REQUESTS_MAX).map_while(|number| requests.remove(&number))
            {
                let mut request: Request =
                    decode(&request).expect("a node of this version has encoded it");
                let before = definitions.savepoint();
                answers.push((process, request.execute(definitions, &mut roster)));
                definitions.attribute(before, request.author());
            }
        }
        let roster = Some(roster).filter(|it| !Arc::ptr_eq(it, &state.roster));
        let steps = definitions.roll_back(start).iter().map(Step::from).collect();
        if roster.is_some() || !answers.is_empty() {
            let (leader, next_id) = (outlook.own, definitions.next_id());
            let decision = Decision { leader, roster, steps, next_id, answers };
            replica.propose(encode(&decision));
            self.is_deciding = true;
        }
    }
}

/// A group that has lost most of its copies stays until the operator has deleted its queues.
fn give_up_lost_groups(roster: &mut Arc<Roster>, definitions: &Definitions) {
    let is_empty = |id| definitions.topology().queues_on(ShardId::of_group(id)).next().is_none();
    let lost = roster.replicated_groups().filter(|&(id, it)| it.may_be_lost() && is_empty(id));
    // A new queue needs a formed group at any time.
    let has_others = roster.replicated_groups().any(|(_, it)| it.unsettled_epoch().is_none());
    for id in Vec::from_iter(lost.map(|(id, _)| id).filter(|_| has_others)) {
        Arc::make_mut(roster).give_up(id);
    }
}

/// The formed groups that have a majority, or all if none has.
fn usable_groups(roster: &Roster) -> Vec<ShardId> {
    let formed = || roster.replicated_groups().filter(|(_, it)| it.founder().is_none());
    let has_majority = |copies: &Copies| {
        let serving = copies.members().iter().filter(|&&it| roster.serving(it).is_some());
        2 * serving.count() > copies.members().len() && !copies.may_be_lost()
    };
    let takes_any = !formed().any(|(_, it)| has_majority(it));
    formed()
        .filter(|(_, it)| takes_any || has_majority(it))
        .map(|(id, _)| ShardId::of_group(id))
        .collect()
}

/// A node's transient queues end with its incarnation, and all its queues with its removal.
fn delete_lost_queues(old: &Roster, new: &Roster, definitions: &mut Definitions) {
    for &node in old.nodes.keys() {
        let is_removed = !new.nodes.contains_key(&node);
        if is_removed || old.serving(node).is_some_and(|it| new.serving(node) != Some(it)) {
            let queues =
                new.core_shards(node).flat_map(|shard| definitions.topology().queues_on(shard));
            let mut ids = Vec::from_iter(
                queues.filter(|def| is_removed || !def.is_stored()).map(|def| def.id),
            );
            ids.sort_unstable();
            delete::queues(definitions, ids);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{Incarnation, NodeId};
    use crate::catalog::cluster::peers::Peers;

    #[test]
    fn only_a_leader_that_a_majority_backs_refuses_a_node_that_it_does_not_know() {
        let (roster, peers) = (&Roster::new(1, 3), &Peers::default());
        let stranger = Process { node: NodeId(2), incarnation: Incarnation(1) };
        let status = Status { cluster: Some(roster.id), applied_index: 9, ..Status::default() };
        let answer = |is_backed| {
            let outlook = Outlook { own: NodeId(1), roster, peers, index: 5, is_backed, now_ms: 0 };
            Leader::new(Reign(1), Admission::new(0)).answer(stranger, &status, &outlook)
        };
        assert!(matches!(answer(true), Some(CatalogPacket::Refusal { .. })));
        assert!(answer(false).is_none());
    }
}
