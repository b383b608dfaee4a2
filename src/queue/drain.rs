//! What an ending queue keeps track of while its dead letters leave: whether it has had itself
//! retired, whether clients still wait for it, and the confirms that it holds back.

use super::incoming::{LateConfirm, PendingConfirm};
use crate::base::limits::DRAIN_STALL_MS;
use crate::store::SyncPoint;

/// How far the queue is in asking the catalog to retire it.
#[derive(Clone, Copy)]
enum Retirement {
    Unasked { at_ms: u64, deaths: Option<SyncPoint> },
    Asked,
}

pub(super) struct Drain {
    retirement: Retirement,
    /// When the end began, or the forwarder last reported on dead letters.
    progress_ms: u64,
    is_unawaited: bool,
    held_confirms: Vec<PendingConfirm>,
    /// Who has deleted the queue.
    pub author: crate::command::Author,
}

impl Drain {
    /// For a queue whose end counts from `at_ms`.
    pub(super) fn new(at_ms: u64, now_ms: u64) -> Self {
        Self { retirement: Retirement::Unasked { at_ms, deaths: None }, ..Self::recovered(now_ms) }
    }

    /// For a queue that was retired before a restart.
    pub(super) fn recovered(now_ms: u64) -> Self {
        Self {
            retirement: Retirement::Asked,
            progress_ms: now_ms,
            is_unawaited: false,
            held_confirms: Vec::new(),
            author: None,
        }
    }

    /// The point at which the deaths before the end are on disk, until the retirement is asked for.
    pub(super) fn deaths(&mut self, request_sync: impl FnOnce() -> SyncPoint) -> Option<SyncPoint> {
        let Retirement::Unasked { deaths, .. } = &mut self.retirement else { return None };
        Some(*deaths.get_or_insert_with(request_sync))
    }

    /// Returns the time of the end, if the retirement has yet to be asked for.
    pub(super) fn ask_retirement(&mut self) -> Option<u64> {
        match std::mem::replace(&mut self.retirement, Retirement::Asked) {
            Retirement::Unasked { at_ms, .. } => Some(at_ms),
            Retirement::Asked => None,
        }
    }

    pub(super) fn note_progress(&mut self, now_ms: u64) {
        self.progress_ms = now_ms;
    }

    pub(super) fn is_stalled(&self, now_ms: u64) -> bool {
        now_ms >= self.progress_ms + DRAIN_STALL_MS
    }

    /// Whether clients are answered without waiting for the dead letters.
    pub(super) fn is_unawaited(&self) -> bool {
        self.is_unawaited
    }

    /// Returns false if that was so already.
    pub(super) fn stop_being_awaited(&mut self) -> bool {
        !std::mem::replace(&mut self.is_unawaited, true)
    }

    pub(super) fn hold_confirm(&mut self, confirm: PendingConfirm) {
        self.held_confirms.push(confirm);
    }

    pub(super) fn release_confirms(&mut self, out: &mut Vec<LateConfirm>) {
        let held = std::mem::take(&mut self.held_confirms);
        out.extend(held.into_iter().map(|message| LateConfirm { message, refusal: None }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_stalls_only_after_a_whole_period_without_progress() {
        let mut drain = Drain::new(0, 0);
        drain.note_progress(5);
        assert!(!drain.is_stalled(DRAIN_STALL_MS) && drain.is_stalled(5 + DRAIN_STALL_MS));
    }

    #[test]
    fn the_retirement_is_asked_for_once_and_not_again_after_a_restart() {
        let mut drain = Drain::new(3, 9);
        assert_eq!((drain.ask_retirement(), drain.ask_retirement()), (Some(3), None));
        assert_eq!(Drain::recovered(9).ask_retirement(), None);
    }
}
