//! What every type of queue has. The queue lends it to its machine.

use std::sync::Arc;

use super::age::WaitTimes;
use super::context::Context;
use super::lanes::Lanes;
use super::lifecycle::Lifecycle;
use crate::base::limits::TICK_MS;
use crate::stats::{BacklogTime, Counts};
use crate::topology::QueueDef;

pub(super) struct Common {
    pub def: Arc<QueueDef>,
    pub lifecycle: Lifecycle,
    pub lanes: Lanes,
    pub counts: Counts,
    pub waits: WaitTimes,
    pub backlog_time: BacklogTime,
    pub timer: Timer,
    /// Whether it delivers only what has come back, and lets no delay end. See [`super::footprint`].
    pub is_held_back: bool,
}

impl Common {
    pub(super) fn new(def: Arc<QueueDef>, now_ms: u64) -> Self {
        Self {
            lifecycle: Lifecycle::new(now_ms, def.retired_ms),
            lanes: Lanes::new(&def),
            counts: Counts::default(),
            waits: WaitTimes::default(),
            backlog_time: BacklogTime::default(),
            timer: Timer::default(),
            is_held_back: false,
            def,
        }
    }
}

/// The earliest time at which a part of the queue wants to act. Each advance finds it anew.
#[derive(Default)]
pub(super) struct Timer {
    deadline_ms: Option<u64>,
}

impl Timer {
    pub(super) fn deadline_ms(&self) -> Option<u64> {
        self.deadline_ms
    }

    pub(super) fn clear(&mut self) {
        self.deadline_ms = None;
    }

    pub(super) fn wake_at(&mut self, at_ms: u64) {
        self.deadline_ms = Some(self.deadline_ms.map_or(at_ms, |earlier| earlier.min(at_ms)));
    }

    /// Wakes the queue soon, to see whether the disk has caught up. A full disk may take long.
    pub(super) fn poll_disk(&mut self, cx: &Context) {
        self.wake_at(cx.now_ms + if cx.store.is_disk_full() { TICK_MS } else { 1 });
    }
}
