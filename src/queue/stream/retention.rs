//! `x-max-age` and `x-max-length-bytes` on a stream.

use crate::queue::common::Timer;
use crate::queue::context::Context;
use crate::store::LogKey;
use crate::topology::QueueSettings;

/// When the size limit applies: as messages come and when it is changed, but not because of a start.
#[derive(Default)]
pub(super) struct Retention {
    /// The log's next number and the limit, as they were found, until either changes.
    found: Option<(u64, Option<u64>)>,
    has_changed: bool,
}

impl Retention {
    pub(super) fn apply(
        &mut self,
        key: LogKey,
        settings: &QueueSettings,
        timer: &mut Timer,
        cx: &mut Context,
    ) {
        let now = (cx.store.log(key).next_seq(), settings.max_length_bytes);
        self.has_changed |= *self.found.get_or_insert(now) != now;
        trim(
            key,
            settings.max_length_bytes.filter(|_| self.has_changed),
            settings.max_age_ms,
            timer,
            cx,
        );
    }
}

/// Drops the oldest span while it is too old, or the rest reach the size limit without it. The
/// newest span always stays, as the last segment does in RabbitMQ.
fn trim(
    key: LogKey,
    max_bytes: Option<u64>,
    max_age_ms: Option<u64>,
    timer: &mut Timer,
    cx: &mut Context,
) {
    if max_bytes.is_none() && max_age_ms.is_none() {
        return;
    }
    // In a cluster, what has been dropped stays in the committed log for a moment.
    let mut dropped = (0, 0);
    while let log = cx.store.committed_log(key)
        && let Some(live) = cx.store.log(key).live().first()
        && let Some(span) = log.span_from(live.start).filter(|it| it.seqs.end < log.next_seq())
    {
        let (seq, dropped_bytes) = &mut dropped;
        while let Some(it) = log.span_from(*seq).filter(|it| it.seqs.end <= live.start) {
            (*seq, *dropped_bytes) = (it.seqs.end, *dropped_bytes + it.stored_bytes);
        }
        let rest_bytes = log.stored_bytes().saturating_sub(*dropped_bytes + span.stored_bytes);
        let is_surplus = max_bytes.is_some_and(|max| rest_bytes >= max);
        let last_ms = cx.time_history.backdated_ms(span.last_ms);
        let too_old_ms = max_age_ms.map(|age_ms| last_ms.saturating_add(age_ms));
        if !is_surplus && too_old_ms.is_none_or(|at_ms| at_ms > cx.now_ms) {
            return too_old_ms.into_iter().for_each(|at_ms| timer.wake_at(at_ms));
        }
        if !cx.budget.take_step() {
            return;
        }
        cx.store.settle(key, live.start..span.seqs.end, span.body_bytes);
    }
}

#[cfg(test)]
mod tests {
    use crate::queue::rig::Rig;
    use crate::topology::QueueKind;

    #[test]
    fn size_limit_counts_what_is_stored_beside_the_bodies() {
        let rig = &mut Rig::new(|def| {
            (def.kind, def.settings.max_length_bytes) = (QueueKind::Stream, Some(20))
        });
        ["a", "b", "c"].into_iter().for_each(|body| _ = rig.publish(body));
        assert_eq!(rig.report().ready, 1);
    }

    #[test]
    fn old_messages_go_but_the_newest_stay_however_old() {
        let rig = &mut Rig::new(|def| {
            (def.kind, def.settings.max_age_ms) = (QueueKind::Stream, Some(100))
        });
        rig.publish("a b");
        rig.advance_to(10);
        rig.publish("c");
        assert_eq!((rig.report().ready, rig.deadline_ms()), (3, Some(100)));
        rig.advance_to(1000);
        assert_eq!(rig.report().ready, 1);
    }
}
