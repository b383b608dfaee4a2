//! Backpressure: when a connection stops reading, and the shard-wide counts that decide it.

use super::{Context, Link};
use crate::base::ids::ConnectionAddr;
use crate::base::limits::{KIB, STAGING_STALL_MS, TICK_MS, TURN_ROUTE_STEPS, WINDOW_MIN_BYTES};
use crate::base::settings::Budget;
use crate::protocol::amqp091::codec::method::{ConnectionBlocked, ConnectionUnblocked};
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

/// So much a connection may stage whatever others hold, so that small messages always move.
const STAGING_FREE_BYTES: usize = 16 * KIB;

/// What parsing waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The answer to a synchronous method.
    Answer,
    /// The client, to read its replies.
    Output,
    /// Queues, to take the connection's earlier publishes.
    Window,
    /// The same for the whole shard, or room on the disk.
    Gate,
    /// Room for unfinished messages.
    Staging,
    /// The next turn, as its publishes have had their part of this one.
    Turn,
}

/// What the connections of one shard hold between them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    /// Published, and not yet taken by queues.
    pub publishing_bytes: usize,
    /// In unfinished messages and open transactions.
    pub staged_bytes: usize,
    /// In the records of unacknowledged deliveries.
    pub tracking_bytes: usize,
    pub consumers: usize,
    /// In channels and consumers.
    pub client_bytes: usize,
    /// In the replies and requests of clients that are waited for to read.
    pub unread_bytes: usize,
    /// How many shards have no room on the disk.
    pub full_disks: usize,
    /// The one connection that may stage beyond the budget, so that somebody always finishes.
    pub(super) staging_turn: Option<ConnectionAddr>,
    /// Whether a connection has waited for that since the last tick.
    pub staging_contended: bool,
}

impl Gauges {
    /// Whether the shard takes publishes.
    pub fn is_gate_open(&self, budget: &Budget) -> bool {
        self.full_disks == 0 && self.publishing_bytes <= budget.publishing_bytes
    }

    pub fn has_staging_room(&self, budget: &Budget) -> bool {
        self.staged_bytes <= budget.staging_bytes || self.staging_turn.is_none()
    }

    /// The window that a consumer gets now.
    pub(super) fn window_bytes(&self, budget: &Budget) -> usize {
        let share = budget.delivering_bytes / self.consumers.max(1);
        share.min(budget.consumer_window_bytes).max(WINDOW_MIN_BYTES)
    }
}

#[derive(Default)]
pub(super) struct Flow {
    pub pause: Option<Pause>,
    pub publishing_bytes: usize,
    pub staged_bytes: usize,
    /// The work that its publishes have taken in this turn.
    pub steps: usize,
    /// For how long what it has staged has not grown, though it might have.
    stalled_ms: u64,
    /// Whether the client has been told `connection.blocked`.
    is_blocked: bool,
}

impl Flow {
    /// Fails a connection that sits on staged bytes which others are waiting for.
    pub(super) fn check_staging(&mut self, gauges: &Gauges) -> Result<(), Exception> {
        let is_idle = matches!(self.pause, None | Some(Pause::Output));
        let is_stalled = self.staged_bytes > STAGING_FREE_BYTES && is_idle;
        self.stalled_ms = if is_stalled { self.stalled_ms + TICK_MS } else { 0 };
        if self.stalled_ms > STAGING_STALL_MS && gauges.staging_contended {
            return Err(ReplyCode::ResourceError.because(format_args!(
                "{} bytes of unfinished messages or transactions have stalled, and the memory is needed",
                self.staged_bytes
            )));
        }
        Ok(())
    }
}

impl Link {
    /// Whether a publish may begin. If not, parsing pauses.
    #[inline]
    pub(super) fn may_publish(&mut self, cx: &Context) -> bool {
        if !cx.gauges.is_gate_open(&cx.budget) {
            self.flow.pause = Some(Pause::Gate);
        } else if self.flow.publishing_bytes > cx.budget.publish_window_bytes {
            self.flow.pause = Some(Pause::Window);
        }
        self.flow.pause.is_none() && self.may_route()
    }

    /// Whether another message may be routed in this turn. If not, parsing pauses.
    #[inline]
    pub(super) fn may_route(&mut self) -> bool {
        let may = self.flow.steps <= TURN_ROUTE_STEPS;
        if !may {
            self.flow.pause = Some(Pause::Turn);
        }
        may
    }

    pub(super) fn charge_publishing(&mut self, bytes: usize, cx: &mut Context) {
        self.flow.publishing_bytes += bytes;
        self.footprint.is_publishing |= bytes > 0;
        cx.gauges.publishing_bytes += bytes;
    }

    /// Whether it may stage more. If not, parsing pauses.
    pub(super) fn may_stage(&mut self, cx: &mut Context) -> bool {
        if self.flow.staged_bytes < STAGING_FREE_BYTES {
            return true;
        }
        // Any number of large messages can begin while the gate is open. They must not all end.
        if !cx.gauges.is_gate_open(&cx.budget) {
            self.flow.pause = Some(Pause::Gate);
            return false;
        }
        let gauges = &mut cx.gauges;
        let may = gauges.staged_bytes <= cx.budget.staging_bytes
            || *gauges.staging_turn.get_or_insert(self.addr) == self.addr;
        if !may {
            (self.flow.pause, gauges.staging_contended) = (Some(Pause::Staging), true);
        }
        may
    }

    pub(super) fn stage(&mut self, bytes: usize, cx: &mut Context) {
        self.flow.staged_bytes += bytes;
        // A trickle earns time in proportion to its bytes, at about a megabyte a second.
        self.flow.stalled_ms = self.flow.stalled_ms.saturating_sub((bytes / KIB) as u64);
        cx.gauges.staged_bytes += bytes;
    }

    pub(super) fn unstage(&mut self, bytes: usize, cx: &mut Context) {
        self.flow.staged_bytes -= bytes;
        cx.gauges.staged_bytes -= bytes;
        if self.flow.staged_bytes < STAGING_FREE_BYTES {
            cx.gauges.staging_turn.take_if(|holder| *holder == self.addr);
        }
    }

    /// Tells a publisher when the disk begins and ceases to hold it up. One that waits for
    /// confirms may never publish again, so it is told without that.
    pub(super) fn notify_blocked(&mut self, awaits_confirms: impl FnOnce() -> bool, cx: &Context) {
        let is_held_up = matches!(self.flow.pause, Some(Pause::Gate | Pause::Window));
        let is_blocked =
            cx.gauges.full_disks > 0 && (self.flow.is_blocked || is_held_up || awaits_confirms());
        if std::mem::replace(&mut self.flow.is_blocked, is_blocked) != is_blocked
            && self.session.hears_blocked
        {
            match is_blocked {
                true => self.output.method(0, &ConnectionBlocked { reason: b"low on disk" }),
                false => self.output.method(0, &ConnectionUnblocked {}),
            }
        }
    }
}
