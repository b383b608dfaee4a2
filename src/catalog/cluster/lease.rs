//! Whether this node may serve, as far as it knows itself.

use crate::base::limits::{ISOLATION_MS, LEASE_MS};
use crate::command::cluster::Process;
use crate::raft::Reign;
use crate::topology::roster::Roster;

/// It only ever moves down this list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Joining,
    Serving,
    /// For this reason the incarnation is over. The node must start again to rejoin.
    Dropped(&'static str),
    /// For this reason the cluster will not have the node.
    Refused(String),
    /// Its folder is older than one that it has had. It must start again with an empty one.
    Outdated,
}

#[derive(Default)]
pub(super) struct Lease {
    standing: Standing,
    /// Who has renewed it last, and when.
    leader: Option<(Reign, Process)>,
    renewed_ms: u64,
    /// Renewals that count once the catalog is applied to their index, each with its end.
    offered: Vec<(u64, u64)>,
    until_ms: u64,
}

impl Lease {
    pub(super) fn standing(&self) -> &Standing {
        &self.standing
    }

    pub(super) fn leader(&self) -> Option<Process> {
        self.leader.map(|(_, process)| process)
    }

    pub(super) fn renewed_ms(&self) -> u64 {
        self.renewed_ms
    }

    pub(super) fn holds(&self, now_ms: u64) -> bool {
        now_ms < self.until_ms
    }

    /// Returns whether it begins a new reign.
    pub(super) fn renew(
        &mut self,
        from: Process,
        reign: Reign,
        sent_ms: u64,
        index: u64,
        now_ms: u64,
    ) -> bool {
        self.offered.push((index, sent_ms + LEASE_MS));
        self.renewed_ms = now_ms;
        let is_new = self.leader.is_none_or(|(known, _)| reign > known);
        if is_new {
            self.leader = Some((reign, from));
        }
        is_new
    }

    /// A node that serves is not stopped by a stranger's word.
    pub(super) fn give_up_joining(&mut self, standing: Standing) {
        if self.standing == Standing::Joining {
            self.standing = standing;
        }
    }

    /// Returns when the lease ends, if that has changed.
    pub(super) fn update(
        &mut self,
        own: Process,
        roster: &Roster,
        applied_index: u64,
        now_ms: u64,
    ) -> Option<u64> {
        let before_ms = self.until_ms;
        let due = self.offered.extract_if(.., |it| it.0 <= applied_index || it.1 <= now_ms);
        self.until_ms = due.fold(before_ms, |until_ms, it| until_ms.max(it.1));
        let was_admitted =
            roster.nodes.get(&own.node).is_some_and(|it| it.incarnation == Some(own.incarnation));
        match self.standing {
            Standing::Joining | Standing::Serving
                if !own.serves_in(roster)
                    && (was_admitted || self.standing == Standing::Serving) =>
            {
                self.standing = Standing::Dropped("the other nodes have declared it gone")
            }
            Standing::Joining if own.serves_in(roster) && self.holds(now_ms) => {
                self.standing = Standing::Serving
            }
            Standing::Serving if now_ms > self.renewed_ms + ISOLATION_MS => {
                self.standing = Standing::Dropped("it cannot reach a majority of the nodes")
            }
            _ => {}
        }
        if self.standing != Standing::Serving {
            self.until_ms = 0;
        }
        (self.until_ms != before_ms).then_some(self.until_ms)
    }
}
