//! `x-delayed-retry-*`: a message that comes back waits before it is ready again.

use std::collections::BTreeMap;

use crate::command::SeqRange;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::lane::Lane;
use crate::store::Attempts;
use crate::topology::{Retry, RetryWhen};

/// How a delivered message has come back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReturnKind {
    /// By `basic.reject`, or the loss of the consumer.
    Failed,
    /// By `basic.nack` or `basic.recover`.
    Returned,
}

pub(super) fn applies(rule: Retry, kind: ReturnKind) -> bool {
    match rule.when {
        RetryWhen::Always => true,
        RetryWhen::Failed => kind == ReturnKind::Failed,
        RetryWhen::Returned => kind == ReturnKind::Returned,
    }
}

/// The rule's minimum for each failure, up to its maximum.
pub(super) fn delay_ms(rule: Retry, attempts: Attempts) -> u64 {
    rule.min_ms.saturating_mul(attempts.failures.max(1).into()).min(rule.max_ms)
}

/// The messages that wait. Only their numbers are here, so the messages can spill to the disk.
#[derive(Default)]
pub(super) struct Retries {
    by_due_ms: BTreeMap<u64, Vec<SeqRange>>,
    count: u64,
}

impl Retries {
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn add(&mut self, due_ms: u64, range: SeqRange) {
        self.count += range.count();
        let due = self.by_due_ms.entry(due_ms).or_default();
        if !due.last_mut().is_some_and(|last| last.absorb(&range)) {
            due.push(range);
        }
    }

    /// Due times are not stored. After a restart a message that had come back waits its whole
    /// delay again, so that none is retried early.
    pub(super) fn recover(&mut self, rule: Retry, lane: &mut Lane, cx: &Context) {
        let mut split = lane.split_ready_bytes();
        for (seqs, attempts) in cx.store.log(lane.key()).attempts().among(lane.ready()).iter() {
            let Attempts { returns, failures } = attempts;
            if failures > 0 && applies(rule, ReturnKind::Failed)
                || returns > failures && applies(rule, ReturnKind::Returned)
            {
                let range = lane.take_ready_range(split.take(seqs));
                self.add(cx.now_ms + delay_ms(rule, attempts), range);
            }
        }
    }

    /// Makes ready the messages whose wait is over, and sets the timer for the next.
    #[inline]
    pub(super) fn make_due_ready(&mut self, common: &mut Common, cx: &mut Context) {
        while let Some(first) = self.by_due_ms.first_entry() {
            if *first.key() > cx.now_ms {
                return common.timer.wake_at(*first.key());
            }
            if !cx.budget.take_step() {
                return;
            }
            for range in first.remove() {
                self.count -= range.count();
                common.lanes.get(range.lane).make_ready(range);
            }
        }
    }

    pub(super) fn into_ranges(self) -> impl Iterator<Item = SeqRange> {
        self.by_due_ms.into_values().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Outcome;
    use crate::queue::rig::Rig;

    #[test]
    fn each_failure_waits_longer_up_to_the_maximum_and_a_plain_return_not_at_all() {
        let rule = Retry { when: RetryWhen::Failed, min_ms: 10, max_ms: 25 };
        let rig = &mut Rig::new(|def| def.settings.retry = Some(rule));
        rig.publish("a");
        rig.consume(1, 0);
        rig.settle_deliveries(Outcome::Release { failed: false });
        for due_ms in [11, 11 + 21, 11 + 21 + 26] {
            assert_eq!(rig.settle_deliveries(Outcome::Release { failed: true }), "a");
            assert_eq!((rig.report().delayed, rig.deadline_ms()), (1, Some(due_ms)));
            rig.advance_to(due_ms);
        }
    }
}
