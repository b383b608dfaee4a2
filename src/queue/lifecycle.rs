//! Whether a queue is open, damaged or ending. `ending` does the work of each phase.

use super::drain::Drain;
use crate::base::ids::LaneId;

/// A queue only ever moves down this list, and may skip phases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// A segment of this lane is damaged. The queue takes and gives nothing, but can be deleted.
    Damaged(LaneId),
    /// The queue is ending, and dead-letters what had expired or overflowed by `until_ms`.
    Expiring {
        until_ms: u64,
    },
    /// The queue is ending, and waits for its dead letters to arrive.
    Draining,
    /// The queue has asked the catalog to remove it, or the catalog has done so.
    Ended,
}

pub(super) struct Lifecycle {
    phase: Phase,
    /// When the queue was last declared, polled or left by its last consumer, for `x-expires`.
    used_ms: u64,
    /// How many dead letters the queue had had when it was found unused.
    unused_deaths: Option<u64>,
    /// A queue has this once it has begun its own end.
    drain: Option<Box<Drain>>,
}

impl Lifecycle {
    /// A queue that was retired before a restart goes on with its end.
    pub(super) fn new(now_ms: u64, retired_ms: Option<u64>) -> Self {
        Self {
            phase: retired_ms.map_or(Phase::Open, |until_ms| Phase::Expiring { until_ms }),
            used_ms: now_ms,
            unused_deaths: None,
            drain: retired_ms.map(|_| Drain::recovered(now_ms).into()),
        }
    }

    pub(super) fn drain(&mut self) -> Option<&mut Drain> {
        self.drain.as_deref_mut()
    }

    /// Whether clients may hear that the queue is gone.
    pub(super) fn is_gone(&self) -> bool {
        self.phase == Phase::Ended || self.drain.as_ref().is_some_and(|it| it.is_unawaited())
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub(super) fn is_damaged(&self) -> bool {
        matches!(self.phase, Phase::Damaged(_))
    }

    /// Whether the queue's end has begun. That stays true once it has ended.
    pub(super) fn is_ending(&self) -> bool {
        !matches!(self.phase, Phase::Open | Phase::Damaged(_))
    }

    pub(super) fn note_use(&mut self, now_ms: u64) {
        (self.used_ms, self.unused_deaths) = (now_ms, None);
    }

    /// Returns the `deaths` of the first call since the queue was last used.
    pub(super) fn note_unused(&mut self, deaths: u64) -> u64 {
        *self.unused_deaths.get_or_insert(deaths)
    }

    /// The first moment at which the queue has gone unused for longer than `period_ms`.
    pub(super) fn unused_at_ms(&self, period_ms: u64) -> u64 {
        self.used_ms + period_ms + 1
    }

    pub(super) fn mark_damaged(&mut self, lane: LaneId) {
        assert!(self.is_open(), "only an open queue looks for damage");
        self.phase = Phase::Damaged(lane);
    }

    pub(super) fn begin_expiring(&mut self, until_ms: u64, now_ms: u64) {
        assert!(!self.is_ending(), "a queue ends once");
        self.drain = Some(Drain::new(until_ms, now_ms).into());
        self.phase = Phase::Expiring { until_ms };
    }

    pub(super) fn begin_draining(&mut self) {
        assert!(matches!(self.phase, Phase::Expiring { .. }), "draining follows expiring");
        self.phase = Phase::Draining;
    }

    pub(super) fn end(&mut self) {
        self.phase = Phase::Ended;
    }
}
