//! Backpressure on one connection's publishes.
//!
//! Bytes are *staged* while they are part of an unfinished message or an open transaction, and
//! count as *publishing* from when they leave for their queues until those have taken them.

use super::gauges::Gauges;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::ConnectionAddr;
use crate::base::limits::{KIB, MIB, STALL_MS, TICK_MS, TRANSACTION_MAX_BYTES, TURN_ROUTE_STEPS};
use crate::session::Context;

/// So much a connection may stage whatever others hold, so that small messages always move.
const STAGING_FREE_BYTES: usize = 16 * KIB;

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
    /// The connection's publishes have had their part of this turn.
    Turn,
}

pub struct Flow {
    addr: ConnectionAddr,
    publishing_bytes: usize,
    staged_bytes: usize,
    /// The work that routing its publishes has taken in this turn.
    steps: usize,
    /// For how long what it has staged has not grown, although it could have.
    stalled_ms: u64,
}

impl Flow {
    pub(super) fn new(addr: ConnectionAddr) -> Self {
        Self { addr, publishing_bytes: 0, staged_bytes: 0, steps: 0, stalled_ms: 0 }
    }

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

    /// The shard gives back its own part, with [`Gauges::return_window`].
    pub fn return_window(&mut self, bytes: usize) {
        self.publishing_bytes -= bytes;
    }

    /// Whether it may stage more.
    pub fn admit_staging(&self, cx: &mut Context) -> Result<(), Pause> {
        if self.staged_bytes < STAGING_FREE_BYTES {
            return Ok(());
        }
        // Any number of large messages can begin while the shard takes publishes. They must not
        // all end once it has stopped.
        if !cx.gauges.takes_publishes(&cx.budget) {
            return Err(Pause::ShardWindow);
        }
        let gauges = &mut cx.gauges;
        if gauges.staged_bytes > cx.budget.staging_bytes
            && *gauges.staging_overdraft.get_or_insert(self.addr) != self.addr
        {
            gauges.is_staging_contended = true;
            return Err(Pause::Staging);
        }
        Ok(())
    }

    pub fn stage(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.staged_bytes += bytes;
        // A trickle earns time in proportion to its bytes, at about a megabyte a second.
        self.stalled_ms = self.stalled_ms.saturating_sub((bytes / KIB) as u64);
        gauges.staged_bytes += bytes;
    }

    pub fn unstage(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.staged_bytes -= bytes;
        gauges.staged_bytes -= bytes;
        if self.staged_bytes < STAGING_FREE_BYTES {
            gauges.staging_overdraft.take_if(|holder| *holder == self.addr);
        }
    }

    /// Fails if the connection has staged more than any one may.
    pub fn check_staged(&self, cx: &Context) -> Result<(), Error> {
        let shared_bytes = cx.budget.staging_bytes.min(TRANSACTION_MAX_BYTES);
        let limit_bytes = shared_bytes.max(cx.settings.message_max_bytes + MIB);
        if self.staged_bytes > limit_bytes {
            return Err(ErrorKind::ResourceExhausted.because(format_args!(
                "unfinished messages and open transactions exceed {limit_bytes} bytes on this connection"
            )));
        }
        Ok(())
    }

    /// Fails if the connection has long sat on staged bytes that others are waiting for.
    pub fn tick(&mut self, pause: Option<Pause>, gauges: &Gauges) -> Result<(), Error> {
        let could_go_on = matches!(pause, None | Some(Pause::Output | Pause::StorageQuota));
        let is_stalled = self.staged_bytes > STAGING_FREE_BYTES && could_go_on;
        self.stalled_ms = if is_stalled { self.stalled_ms + TICK_MS } else { 0 };
        if self.stalled_ms > STALL_MS && gauges.is_staging_contended {
            return Err(ErrorKind::ResourceExhausted.because(format_args!(
                "{} bytes of unfinished messages or transactions have stalled, and the memory is needed",
                self.staged_bytes
            )));
        }
        Ok(())
    }

    pub(super) fn depart(&self, gauges: &mut Gauges) {
        assert_eq!(self.publishing_bytes, 0, "a connection moves once its publishes are taken");
        gauges.staged_bytes -= self.staged_bytes;
        gauges.staging_overdraft.take_if(|holder| *holder == self.addr);
    }

    pub(super) fn arrive(&mut self, addr: ConnectionAddr, gauges: &mut Gauges) {
        self.addr = addr;
        gauges.staged_bytes += self.staged_bytes;
    }

    /// Its part in `Shard::balances`.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes of publishers' windows", self.publishing_bytes as i64);
        note("bytes staged", self.staged_bytes as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::tests::{connection, context};

    #[test]
    fn past_the_budget_one_connection_stages_on_and_the_others_wait_for_it() {
        let cx = &mut context();
        let [mut first, mut second] = [1, 2].map(|slot| Flow::new(connection(slot)));
        let half_bytes = cx.budget.staging_bytes / 2 + 1;
        first.stage(half_bytes, &mut cx.gauges);
        second.stage(half_bytes, &mut cx.gauges);
        assert_eq!(
            (first.admit_staging(cx), second.admit_staging(cx)),
            (Ok(()), Err(Pause::Staging))
        );
        first.unstage(half_bytes, &mut cx.gauges);
        assert_eq!(second.admit_staging(cx), Ok(()));
    }

    #[test]
    fn a_stalled_connection_fails_only_if_another_needs_the_room() {
        let gauges = &mut Gauges::default();
        let mut flow = Flow::new(connection(1));
        flow.stage(MIB, gauges);
        assert!((0..100).all(|_| flow.tick(None, gauges).is_ok()));
        gauges.is_staging_contended = true;
        assert!(flow.tick(None, gauges).is_err());
        assert!(flow.tick(Some(Pause::ShardWindow), gauges).is_ok());
    }

    #[test]
    fn a_full_window_pauses_its_own_connection_alone() {
        let cx = &mut context();
        let [mut busy, other] = [1, 2].map(|slot| Flow::new(connection(slot)));
        busy.take_window(cx.budget.publish_window_bytes + 1, &mut cx.gauges);
        assert_eq!(
            (busy.admit_publish(cx), other.admit_publish(cx)),
            (Err(Pause::ClientWindow), Ok(()))
        );
    }
}
