//! What the entries of a Raft log hold, and which of them count.
//!
//! A leader works ahead of its commits, so each of its proposals builds on the one before. openraft
//! may refuse one proposal and take the next. So a leader first commits an *opening*, which begins
//! its **reign**, and numbers the proposals that follow. One that does not follow the last valid
//! entry is void on every copy.

use std::fmt;

use bytes::Bytes;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf};
use openraft::{EntryPayload, SnapshotMeta};
use serde::{Deserialize, Serialize};

use super::Types;

/// About what an entry takes in memory beside its data.
const ENTRY_BYTES: usize = 160;

pub(super) type Entry = EntryOf<Types>;

/// The index of a reign's opening, so a later reign of a group is greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reign(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub reign: Reign,
    /// The opening has zero.
    pub number: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Proposal {
    Opening {
        nonce: u64,
    },
    /// `at_ms` is when it was made, on the clock of the node that holds this copy.
    Data {
        place: Place,
        at_ms: u64,
        data: Bytes,
    },
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Opening { .. } => f.write_str("opening"),
            Self::Data { place, data, .. } => write!(f, "{place:?} of {} bytes", data.len()),
        }
    }
}

pub(super) fn weight_bytes(entry: &Entry) -> usize {
    match &entry.payload {
        EntryPayload::Normal(Proposal::Data { data, .. }) => ENTRY_BYTES + data.len(),
        _ => ENTRY_BYTES,
    }
}

/// Puts an entry's time on another node's clock, which is `lead_ms` ahead. It keeps its age.
pub(super) fn shift_time(entry: &mut Entry, lead_ms: i64) {
    if let EntryPayload::Normal(Proposal::Data { at_ms, .. }) = &mut entry.payload {
        *at_ms = at_ms.saturating_add_signed(lead_ms);
    }
}

/// How far a copy has applied the log. Its owner stores this with its state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Applied {
    pub(super) log_id: Option<LogIdOf<Types>>,
    pub(super) membership: StoredMembershipOf<Types>,
    pub(super) last_valid: Place,
}

impl Applied {
    /// The index of the first entry that has not been applied.
    pub fn next_index(&self) -> u64 {
        self.log_id.map_or(0, |it| it.index + 1)
    }

    pub(super) fn snapshot_meta(&self) -> openraft::type_config::alias::SnapshotMetaOf<Types> {
        SnapshotMeta { last_log_id: self.log_id, last_membership: self.membership.clone() }
    }

    /// Moves past the next entry. Returns its proposal, unless it has none or that is void.
    pub(super) fn pass(&mut self, entry: Entry) -> Option<Proposal> {
        self.log_id = Some(entry.log_id);
        let proposal = match entry.payload {
            EntryPayload::Blank => return None,
            EntryPayload::Membership(membership) => {
                self.membership = StoredMembershipOf::<Types>::new(self.log_id, membership);
                return None;
            }
            EntryPayload::Normal(proposal) => proposal,
        };
        let next = Place { number: self.last_valid.number + 1, ..self.last_valid };
        self.last_valid = match proposal {
            Proposal::Opening { .. } => Place { reign: Reign(entry.log_id.index), number: 0 },
            Proposal::Data { place, .. } if place == next => place,
            Proposal::Data { .. } => return None,
        };
        Some(proposal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proposal_is_void_after_a_gap_and_after_another_opening() {
        let data = |reign, number| Proposal::Data {
            place: Place { reign: Reign(reign), number },
            at_ms: 0,
            data: Bytes::new(),
        };
        let opening = || Proposal::Opening { nonce: 0 };
        let log = [opening(), data(1, 1), data(1, 3), opening(), data(1, 2), data(4, 1)];
        let mut applied = Applied::default();
        let are_valid = (1..).zip(log).map(|(index, proposal)| {
            let leader = openraft::Vote::new(1, crate::base::ids::NodeId(1)).leader_id;
            let log_id = LogIdOf::<Types>::new(leader, index);
            applied.pass(Entry { log_id, payload: EntryPayload::Normal(proposal) }).is_some()
        });
        assert_eq!(Vec::from_iter(are_valid), [true, true, false, true, false, true]);
    }
}
