//! Whether a replica reigns. An elected leader first proposes an opening, and reigns once it has
//! applied that, and so all that earlier leaders committed.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use openraft::type_config::alias::LogIdOf;

use super::consensus::Consensus;
use super::entry::{Place, Proposal};
use super::{RETRY_MS, Reign, Types};
use crate::base::ids::NodeId;

/// How long a hand-over may take before its leader opens a reign again.
const HAND_OVER_MS: u64 = 600;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    #[default]
    Following,
    Opening {
        nonce: u64,
    },
    /// With the place of the last proposal.
    Reigning {
        term: u64,
        place: Place,
    },
    /// It is handing over, and opens no reign before this time.
    Resigned {
        until_ms: u64,
    },
}

impl Role {
    fn reign(self) -> Option<Reign> {
        if let Self::Reigning { place, .. } = self { Some(place.reign) } else { None }
    }
}

#[derive(Default)]
pub(super) struct Leadership {
    /// The task of a proposal that fails changes it too.
    role: Rc<Cell<Role>>,
}

impl Leadership {
    pub(super) fn reign(&self) -> Option<Reign> {
        self.role.get().reign()
    }

    /// Opens or ends a reign. The replica leads in `led_term`, backed by a majority.
    pub(super) fn follow(&self, led_term: Option<u64>, consensus: &Consensus) {
        let now_ms = consensus.executor.now_ms();
        match (self.role.get(), led_term) {
            (Role::Following, Some(_)) => {
                let (nonce, role) = (consensus.executor.random(), self.role.clone());
                role.set(Role::Opening { nonce });
                consensus.spawn(|raft| async move {
                    let is_refused = raft.client_write(Proposal::Opening { nonce }).await.is_err();
                    if is_refused && role.get() == (Role::Opening { nonce }) {
                        role.set(Role::Resigned { until_ms: now_ms + RETRY_MS });
                    }
                });
            }
            (Role::Reigning { term, .. }, led) if led != Some(term) => {
                self.role.set(Role::Following)
            }
            (Role::Opening { .. }, None) => self.role.set(Role::Following),
            (Role::Resigned { until_ms }, led) if now_ms >= until_ms || led.is_none() => {
                self.role.set(Role::Following)
            }
            _ => {}
        }
    }

    /// Somebody's opening has been applied.
    pub(super) fn note_opening(&self, nonce: u64, log_id: LogIdOf<Types>) {
        match self.role.get() {
            role if role == (Role::Opening { nonce }) => {
                let place = Place { reign: Reign(log_id.index), number: 0 };
                self.role.set(Role::Reigning { term: log_id.leader_id.term, place });
            }
            Role::Reigning { .. } => self.role.set(Role::Following),
            _ => {}
        }
    }

    pub(super) fn propose(&self, data: Bytes, consensus: &Consensus) -> u64 {
        let Role::Reigning { term, mut place } = self.role.get() else {
            unreachable!("only a reigning leader proposes")
        };
        place.number += 1;
        let (role, at_ms) = (self.role.clone(), consensus.executor.now_ms());
        role.set(Role::Reigning { term, place });
        consensus.spawn(|raft| async move {
            let is_refused =
                raft.client_write(Proposal::Data { place, at_ms, data }).await.is_err();
            if is_refused && role.get().reign() == Some(place.reign) {
                role.set(Role::Following);
            }
        });
        place.number
    }

    pub(super) fn hand_over(&self, successor: NodeId, consensus: &Consensus) {
        self.role.set(Role::Resigned { until_ms: consensus.executor.now_ms() + HAND_OVER_MS });
        consensus.spawn(|raft| async move { _ = raft.trigger().transfer_leader(successor).await });
    }
}
