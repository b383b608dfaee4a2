//! `x-delayed-retry-*`: a message that comes back waits before it is ready again.

use std::collections::BTreeMap;

use super::lane::Lane;
use super::{Context, Queue};
use crate::command::SeqRange;
use crate::store::Attempts;
use crate::topology::{Retry, RetryWhen};

impl Retry {
    pub(super) fn applies(self, failed: bool) -> bool {
        self.when == RetryWhen::Always || (self.when == RetryWhen::Failed) == failed
    }

    /// The minimum for each failure, up to the maximum.
    pub(super) fn delay_ms(self, attempts: Attempts) -> u64 {
        self.min_ms.saturating_mul(attempts.failures.max(1).into()).min(self.max_ms)
    }
}

/// Waiting messages by when they are due. Only their numbers are here, so they can spill.
#[derive(Default)]
pub(super) struct Retries {
    by_due_ms: BTreeMap<u64, Vec<SeqRange>>,
    count: u64,
}

impl Retries {
    pub(super) fn add(&mut self, due_ms: u64, range: SeqRange) {
        self.count += range.count();
        let due = self.by_due_ms.entry(due_ms).or_default();
        if !due.last_mut().is_some_and(|last| last.absorb(&range)) {
            due.push(range);
        }
    }

    /// Due times are not stored. After a restart a message that had come back waits its whole
    /// delay again, so none is retried early.
    pub(super) fn resume(&mut self, retry: Retry, lane: &mut Lane, cx: &mut Context) {
        let mut shares = lane.ready_shares();
        for (seqs, attempts) in cx.store.log(lane.key).attempts().among(&lane.ready).iter() {
            let Attempts { returns, failures } = attempts;
            if failures > 0 && retry.applies(true) || returns > failures && retry.applies(false) {
                self.add(
                    cx.now_ms + retry.delay_ms(attempts),
                    lane.unready_range(shares.take(seqs)),
                );
            }
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn into_ranges(self) -> impl Iterator<Item = SeqRange> {
        self.by_due_ms.into_values().flatten()
    }
}

impl Queue {
    pub(super) fn retry_due(&mut self, cx: &mut Context) {
        while let Some(first) = self.retries.by_due_ms.first_entry() {
            let due_ms = *first.key();
            if due_ms > cx.now_ms {
                return self.wake_at(due_ms);
            }
            if !cx.turn.step() {
                return;
            }
            for range in first.remove() {
                self.retries.count -= range.count();
                self.lanes.get(range.lane).make_ready(range);
            }
        }
    }
}
