//! `x-delayed-retry-*`: a message that comes back waits before it is ready again.

use std::collections::BTreeMap;

use crate::base::ids::LaneId;
use crate::base::memory::{Charge, Use};
use crate::base::ranges::Ranges;
use crate::command::SeqRange;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::lane::Lane;
use crate::queue::split::{Amount, ByteSplit};
use crate::store::{Attempts, room};
use crate::topology::{Retry, RetryWhen};

/// How a delivered message has come back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReturnKind {
    /// By `basic.reject`.
    Failed,
    /// By the loss of the consumer, which counts as a failure too.
    Lost,
    /// By `basic.nack` or `basic.recover`.
    Returned,
}

pub(super) fn applies(rule: Retry, kind: ReturnKind) -> bool {
    match rule.when {
        RetryWhen::Always => true,
        RetryWhen::Failed => kind != ReturnKind::Returned,
        RetryWhen::Returned => kind == ReturnKind::Returned,
    }
}

/// The rule's minimum for each failure, up to its maximum.
pub(super) fn delay_ms(rule: Retry, attempts: Attempts) -> u64 {
    rule.min_ms.saturating_mul(attempts.failures.max(1).into()).min(rule.max_ms)
}

/// A queue keeps this many due times to the millisecond.
const EXACT_TIMES: usize = 64;
/// Further ones are rounded up, by at most the delay divided by this. So a steady flow of retries
/// has a few hundred due times, however long their delay.
const ROUNDING_DIVISOR: u64 = 256;
/// The same while memory is short.
const SHORT_ROUNDING_DIVISOR: u64 = 8;
/// What a due time takes beside its numbers, in a B-tree whose nodes are half full.
const TIME_BYTES: usize = 2 * size_of::<((u64, LaneId), Due)>();
/// What the first takes beside that, as it has a whole node.
const FIRST_TIME_BYTES: usize = 6 * TIME_BYTES;

/// The messages of one lane that are due at one time.
#[derive(Default)]
struct Due {
    seqs: Ranges,
    body_bytes: u64,
}

impl Due {
    fn bytes(&self) -> usize {
        if self.seqs.is_empty() { 0 } else { TIME_BYTES + self.seqs.heap_bytes() }
    }
}

struct Waiting {
    /// No entry is empty.
    by_due_ms: BTreeMap<(u64, LaneId), Due>,
    count: u64,
    charge: Charge,
}

/// The messages that wait. Only their numbers are here, so the messages can spill to the disk.
#[derive(Default)]
pub(super) struct Retries(Option<Box<Waiting>>);

impl Retries {
    pub(super) fn count(&self) -> u64 {
        self.0.as_ref().map_or(0, |waiting| waiting.count)
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |waiting| waiting.charge.bytes())
    }

    pub(super) fn due_ms(&self, lane: LaneId, seq: u64) -> Option<u64> {
        let mut all = self.0.as_ref()?.by_due_ms.iter();
        all.find(|(key, due)| key.1 == lane && due.seqs.overlaps(seq..seq + 1)).map(|it| it.0.0)
    }

    /// The clock shows whole milliseconds, so one is added to the delay, in order never to be early.
    pub(super) fn add(&mut self, delay_ms: u64, range: SeqRange, cx: &Context) {
        let account = cx.store.account();
        let Waiting { by_due_ms, count, charge } = &mut **self.0.get_or_insert_with(|| {
            let mut charge = account.charge(Use::Retries);
            charge.set(FIRST_TIME_BYTES);
            Box::new(Waiting { by_due_ms: BTreeMap::new(), count: 0, charge })
        });
        let late_ms = match room::has_room(account, Use::Retries, TIME_BYTES) {
            true if by_due_ms.len() < EXACT_TIMES => 0,
            true => delay_ms / ROUNDING_DIVISOR,
            false => delay_ms / SHORT_ROUNDING_DIVISOR,
        };
        let due_ms = (cx.now_ms + delay_ms + 1).next_multiple_of(1 << late_ms.max(1).ilog2());
        let due = by_due_ms.entry((due_ms, range.lane)).or_default();
        let before_bytes = due.bytes();
        *count += range.count();
        due.body_bytes += range.body_bytes;
        due.seqs.insert(range.seqs);
        charge.set(charge.bytes() - before_bytes + due.bytes());
    }

    /// Due times are not stored. After a restart a message that had come back waits its whole
    /// delay again, so that none is retried early.
    pub(super) fn recover(&mut self, rule: Retry, lane: &mut Lane, cx: &Context) {
        let mut split = lane.split_ready_bytes();
        for (seqs, attempts) in cx.store.log(lane.key()).attempts().iter() {
            let Attempts { returns, failures } = attempts;
            let waits = failures > 0 && applies(rule, ReturnKind::Failed)
                || returns > failures && applies(rule, ReturnKind::Returned);
            while waits && let Some(range) = lane.take_first_ready(seqs.clone(), &mut split) {
                self.add(delay_ms(rule, attempts), range, cx);
            }
        }
    }

    /// Makes ready the messages whose wait is over, and sets the timer for the next.
    #[inline]
    pub(super) fn make_due_ready(&mut self, common: &mut Common, cx: &mut Context) {
        while let Some((&(due_ms, _), _)) =
            self.0.as_ref().and_then(|it| it.by_due_ms.first_key_value())
        {
            if due_ms > cx.now_ms {
                return common.timer.wake_at(due_ms);
            }
            let Some(range) = cx.budget.take_step().then(|| self.pop_first()).flatten() else {
                return;
            };
            common.lanes.get(range.lane).make_ready(range);
        }
    }

    /// The first consecutive messages of those that are due first. Their bytes are an estimate.
    fn pop_first(&mut self) -> Option<SeqRange> {
        let Waiting { by_due_ms, count, charge } = &mut **self.0.as_mut()?;
        let mut first = by_due_ms.first_entry()?;
        let (lane, due) = (first.key().1, first.get_mut());
        let (whole, before_bytes) =
            (Amount { count: due.seqs.count(), body_bytes: due.body_bytes }, due.bytes());
        let range = ByteSplit::new(lane, whole).take(due.seqs.pop_first()?);
        *count -= range.count();
        due.body_bytes -= range.body_bytes;
        charge.set(charge.bytes() - before_bytes + due.bytes());
        if due.seqs.is_empty() {
            first.remove();
        }
        self.0.take_if(|waiting| waiting.count == 0);
        Some(range)
    }

    pub(super) fn into_ranges(mut self) -> impl Iterator<Item = SeqRange> {
        std::iter::from_fn(move || self.pop_first())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Outcome, QueueRequest, ToQueue};
    use crate::queue::rig::{Rig, SESSION};

    const DELAY_MS: u64 = 600_000;

    fn delivered(count: usize) -> Rig {
        let rule = Retry { when: RetryWhen::Always, min_ms: DELAY_MS, max_ms: DELAY_MS };
        let mut rig = Rig::new(|def| def.settings.retry = Some(rule));
        rig.publish(&vec!["a"; count].join(" "));
        rig.consume(1, 0);
        rig.take_commands();
        rig
    }

    #[test]
    fn scattered_retries_take_under_a_byte_each_and_a_purge_settles_them_in_few_records() {
        const COUNT: u64 = 12_000;
        let rig = &mut delivered(COUNT as usize);
        let outcomes = [Outcome::Accept, Outcome::Release { failed: true }];
        rig.settle_singly((0..COUNT).zip(outcomes.into_iter().cycle()));
        let retries_bytes =
            |rig: &mut Rig| rig.with(|_, cx| cx.store.account().used_bytes(Use::Retries));
        assert!(retries_bytes(rig) + rig.upkeep().ranges_bytes < COUNT as usize);
        rig.handle(ToQueue::Request(SESSION, QueueRequest::Purge));
        assert_eq!((rig.report().delayed, retries_bytes(rig)), (0, 0));
    }

    #[test]
    fn a_retry_is_never_early_and_late_by_a_bounded_part_of_its_delay() {
        const COUNT: u64 = 200;
        for divisor in [ROUNDING_DIVISOR, SHORT_ROUNDING_DIVISOR] {
            let rig = &mut delivered(COUNT as usize);
            let _taken = (divisor == SHORT_ROUNDING_DIVISOR).then(|| rig.take_room(Use::Retries));
            for seq in 0..COUNT {
                rig.advance_to(seq * 100);
                rig.settle_singly([(seq, Outcome::Release { failed: true })]);
            }
            let (mut returned, mut times) = (0, 0);
            rig.advance_to(COUNT * 100);
            while let Some(due_ms) = rig.deadline_ms() {
                rig.advance_to(due_ms);
                let before = std::mem::replace(&mut returned, COUNT - rig.report().delayed);
                assert!(due_ms > (returned - 1) * 100 + DELAY_MS);
                assert!(due_ms <= before * 100 + DELAY_MS + DELAY_MS / divisor);
                times += 1;
            }
            assert!(returned == COUNT && times < EXACT_TIMES + 10, "{times}");
        }
    }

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
