//! Backpressure on one connection's publishes.
//!
//! Bytes count as *publishing* from when they leave for their queues until those have taken them.

use super::gauges::Gauges;
use crate::base::ids::SessionAddr;
use crate::base::limits::TURN_ROUTE_STEPS;
use crate::session::Context;

/// Why a connection's input must wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The reply to an earlier request has yet to come.
    Reply,
    /// The client has too many replies unread.
    Output,
    /// Queues have yet to take the connection's earlier publishes.
    ClientWindow,
    /// The same for the whole shard, or the disk is full.
    ShardWindow,
    /// The vhost has reached its `max-stored-bytes`, or that is not yet known.
    StorageQuota,
    /// The shard has no room for more unfinished messages and transactions.
    Staging,
    /// The broker has no room for its large message or its large transaction.
    Lease,
    /// Queues have yet to take the events about earlier logins, channels and consumers.
    Events,
    /// The connection's publishes have had their part of this turn.
    Turn,
}

#[derive(Default)]
pub struct Flow {
    publishing_bytes: usize,
    /// The work that routing its publishes has taken in this turn.
    steps: usize,
    /// The sessions whose commits wait for the window.
    committing: Vec<SessionAddr>,
}

impl Flow {
    /// Whether a publish may begin.
    #[inline]
    pub fn admit_publish(&self, cx: &Context) -> Result<(), Pause> {
        if !cx.gauges.takes_publishes(&cx.budget) {
            Err(Pause::ShardWindow)
        } else if self.publishing_bytes > cx.budget.publish_window_bytes {
            Err(Pause::ClientWindow)
        } else {
            self.admit_routing()
        }
    }

    /// Whether another message may be routed in this turn.
    #[inline]
    pub fn admit_routing(&self) -> Result<(), Pause> {
        if self.steps <= TURN_ROUTE_STEPS { Ok(()) } else { Err(Pause::Turn) }
    }

    #[inline]
    pub(in crate::session) fn spend_steps(&mut self, steps: usize) {
        self.steps += steps;
    }

    pub fn end_turn(&mut self) {
        self.steps = 0;
    }

    pub(super) fn publishing_bytes(&self) -> usize {
        self.publishing_bytes
    }

    pub(in crate::session) fn take_window(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.publishing_bytes += bytes;
        gauges.publishing_bytes += bytes;
    }

    /// Whether a commit may send more. If not, its session is told to continue when it may.
    pub(in crate::session) fn admit_commit(&mut self, session: SessionAddr, cx: &Context) -> bool {
        let is_open = self.has_commit_room(cx);
        self.committing.extend((!is_open).then_some(session));
        is_open
    }

    /// A commit never waits for other connections, as nothing would wake it.
    fn has_commit_room(&self, cx: &Context) -> bool {
        self.publishing_bytes == 0
            || self.publishing_bytes <= cx.budget.publish_window_bytes
                && cx.gauges.publishing_bytes <= cx.budget.publishing_bytes
    }

    /// The shard gives back its own part first, with [`Gauges::return_window`].
    pub fn return_window(&mut self, bytes: usize, cx: &mut Context) {
        self.publishing_bytes -= bytes;
        if !self.committing.is_empty() && self.has_commit_room(cx) {
            std::mem::take(&mut self.committing)
                .into_iter()
                .for_each(|it| cx.outbox.continue_next_turn(it));
        }
    }

    /// Its part in `Shard::balances`.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes of publishers' windows", self.publishing_bytes as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::tests::context;

    #[test]
    fn a_full_window_pauses_its_own_connection_alone() {
        let cx = &mut context();
        let [mut busy, other] = [(); 2].map(|()| Flow::default());
        busy.take_window(cx.budget.publish_window_bytes + 1, &mut cx.gauges);
        assert_eq!(
            (busy.admit_publish(cx), other.admit_publish(cx)),
            (Err(Pause::ClientWindow), Ok(()))
        );
    }
}
