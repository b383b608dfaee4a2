//! One reign over the catalog: deciding on requests and on the roster.
//!
//! The leader carries requests out on its definitions, undoes that, and proposes the changes. So it
//! changes only by applying the log, as every other copy does. One decision is under way at a time,
//! and the requests that come meanwhile share the next.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::admission::{Admission, Outlook};
use super::requests::Request;
use super::state::{Decision, State, Step};
use crate::base::encoding::{decode, encode};
use crate::base::ids::ShardId;
use crate::catalog::definitions::Definitions;
use crate::catalog::delete;
use crate::command::cluster::{CatalogPacket, Process, Status};
use crate::raft::{Members, Reign, Replica};
use crate::topology::roster::{GroupDef, Roster};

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
    pub(super) fn new(reign: Reign) -> Self {
        Self {
            reign,
            admission: Admission::default(),
            requests: BTreeMap::new(),
            is_deciding: false,
        }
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
        let refusal = outlook.refusal(from.node, status).map(CatalogPacket::Refusal);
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
            return;
        }
        let has_copies = replica.voters().len() > state.roster.catalog_voters().len() / 2;
        let next = self.admission.next_roster(has_copies, outlook);
        let (start, roster, mut answers) =
            (definitions.savepoint(), next.as_ref().unwrap_or(&state.roster), Vec::new());
        for gone in Process::all_serving(&state.roster).filter(|it| !it.serves_in(roster)) {
            delete_transient_queues(gone, roster, definitions);
        }
        self.requests.retain(|process, it| process.serves_in(roster) && !it.is_empty());
        for (&process, requests) in &mut self.requests {
            definitions.homes_mut().offer(usable_groups(roster), roster.core_shards(process.node));
            let first = state.position(process) + 1;
            *requests = requests.split_off(&first);
            for request in (first..).take(REQUESTS_MAX).map_while(|number| requests.remove(&number))
            {
                let mut request: Request =
                    decode(&request).expect("a node of this version has encoded it");
                answers.push((process, request.execute(definitions)));
            }
        }
        let steps = definitions.roll_back(start).iter().map(Step::from).collect();
        if next.is_some() || !answers.is_empty() {
            let decision = Decision {
                roster: next.map(Into::into),
                steps,
                next_id: definitions.next_id(),
                answers,
            };
            replica.propose(encode(&decision));
            self.is_deciding = true;
        }
    }
}

/// The replicated groups that have a majority, or all if none has.
fn usable_groups(roster: &Roster) -> Vec<ShardId> {
    let has_majority = |members: &[_]| {
        let serving = members.iter().filter(|&&it| roster.serving(it).is_some()).count();
        serving > members.len() / 2 && roster.nodes[&members[0]].incarnation.is_some()
    };
    let groups = Some(roster.replicated_groups(has_majority)).filter(|it| !it.is_empty());
    groups
        .unwrap_or_else(|| roster.replicated_groups(|_| true))
        .into_iter()
        .map(ShardId::of_group)
        .collect()
}

fn delete_transient_queues(gone: Process, roster: &Roster, definitions: &mut Definitions) {
    let cores = roster
        .groups()
        .filter(|(_, def)| matches!(def, GroupDef::Core { node, .. } if *node == gone.node));
    let queues = cores.flat_map(|(id, _)| definitions.topology().queues_on(ShardId::of_group(id)));
    let mut ids = Vec::from_iter(queues.filter(|def| !def.is_stored()).map(|def| def.id));
    ids.sort_unstable();
    delete::queues(definitions, ids);
}
