//! A work queue's dead letters, from their death until other queues have them.

use std::sync::Arc;

use crate::command::SeqRange;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::forward::{ForwardCause, ForwardOutcome, OutgoingRange};
use crate::queue::lane::Lane;
use crate::queue::outgoing::{Finished, OfferResult, Outgoing};
use crate::queue::row::Row;
use crate::queue::split::Amount;
use crate::store::{Death, DeathReason, Store};
use crate::topology::{Overflow, QueueDef, QueueSettings};

/// Whether the queue keeps a dead letter until some queue takes it.
fn is_at_least_once(settings: &QueueSettings) -> bool {
    settings.dead_lettering.as_ref().is_some_and(|it| it.at_least_once)
}

#[derive(Default)]
pub(in crate::queue) struct DeadLetters {
    /// Messages that are being redriven travel with them.
    outgoing: Outgoing,
    /// The latest earlier definition with a dead-letter exchange, while any message is outgoing.
    former_def: Option<Arc<QueueDef>>,
    /// How many kept dead letters the queue's end has dropped that the log does not yet tell of.
    unlogged_drops: u64,
}

impl DeadLetters {
    pub(in crate::queue) fn outgoing(&self) -> &Outgoing {
        &self.outgoing
    }

    /// The dead letters that are kept until a queue takes them.
    pub(in crate::queue) fn kept(&self) -> Amount {
        self.outgoing.at_least_once()
    }

    /// Kept dead letters count against the length limits, so that they cannot pile up unseen. Under
    /// another overflow mode they would cost live messages their place, and no more are added.
    pub(super) fn in_length(&self, settings: &QueueSettings) -> Amount {
        if settings.overflow == Overflow::Reject { self.kept() } else { Amount::default() }
    }

    /// Dead-letters messages that are no longer ready or unacknowledged, or drops them if the queue
    /// has no dead-letter exchange.
    pub(super) fn dead_letter(
        &mut self,
        range: SeqRange,
        reason: DeathReason,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let death = Death { reason, is_at_least_once: is_at_least_once(&common.def.settings) };
        let (lane, cause) = (common.lanes.get(range.lane), ForwardCause::Died(death));
        cx.deaths.note(&common.def, reason, range.count());
        if common.def.settings.dead_lettering.is_none() {
            return lane.settle(range, cx.store);
        }
        cx.store.note_death(lane.key(), range.seqs.clone(), death);
        if death.is_at_least_once {
            // With the death on disk, no crash can make a message ready that another queue has.
            self.outgoing.add_after_sync(range, cause, cx.store.request_sync());
        } else {
            self.outgoing.add(range, cause);
        }
    }

    pub(super) fn add_redriven(&mut self, range: SeqRange) {
        self.outgoing.add(range, ForwardCause::Redriven);
    }

    /// Takes over the dead letters that had not arrived before a restart.
    pub(super) fn recover(&mut self, lane: &mut Lane, settings: &QueueSettings, store: &Store) {
        let mut split = lane.split_ready_bytes();
        for (seqs, mut death) in store.log(lane.key()).dead().iter() {
            // A data folder of format 1 does not have the strategy.
            death.is_at_least_once |= is_at_least_once(settings);
            while let Some(range) = lane.take_first_ready(seqs.clone(), &mut split) {
                self.outgoing.add(range, ForwardCause::Died(death));
            }
        }
    }

    /// Messages that have already died still go where `old` says, if the queue no longer has a
    /// dead-letter exchange. After a restart they have no route until it has one again.
    pub(super) fn note_redefined(&mut self, old: Arc<QueueDef>) {
        if !self.outgoing.is_empty() && old.settings.dead_lettering.is_some() {
            self.former_def = Some(old);
        }
    }

    /// See [`Outgoing::shrink`].
    pub(in crate::queue) fn shrink(&mut self) -> usize {
        self.outgoing.shrink()
    }

    pub(in crate::queue) fn reoffer_all(&mut self) {
        self.outgoing.reoffer_all();
    }

    /// Gives up on the dead letters that wait to be offered again, and returns them.
    pub(super) fn withdraw_refused(&mut self) -> Vec<Row> {
        let refused = self.outgoing.withdraw_refused();
        self.former_def.take_if(|_| self.outgoing.is_empty());
        refused
    }

    /// Counts kept dead letters that an ending queue drops, and warns once when the last has left.
    pub(super) fn note_finished(&mut self, finished: &Finished, def: &QueueDef) {
        if finished.cause.is_at_least_once_death() && finished.result != OfferResult::Taken {
            self.unlogged_drops += finished.range.count();
        }
        if self.kept().count == 0
            && let count @ 1.. = std::mem::take(&mut self.unlogged_drops)
        {
            let queue = def.resource().to_string();
            tracing::warn!(
                "{queue:?} ends, and drops {count} at-least-once dead letters that were refused or \
                 had no route"
            );
        }
    }

    #[inline]
    pub(in crate::queue) fn forward(&mut self, common: &mut Common, cx: &mut Context) {
        if self.outgoing.is_empty() {
            return;
        }
        let Common { def, lanes, timer, .. } = common;
        let former = self.former_def.as_ref().filter(|_| def.settings.dead_lettering.is_none());
        self.outgoing.forward(former.unwrap_or(def), lanes, timer, cx);
    }

    /// See [`Outgoing::next_finished`]. A queue that is ending offers nothing again. Any other also
    /// keeps those whose route was abandoned, whatever their strategy.
    pub(super) fn next_finished(
        &mut self,
        sent: &mut OutgoingRange,
        outcome: &ForwardOutcome,
        common: &Common,
        cx: &mut Context,
    ) -> Option<Finished> {
        let keeps = !common.lifecycle.is_ending();
        let finished =
            self.outgoing.next_finished(sent, outcome, common.def.id, cx, |cause, result| {
                keeps && (cause.is_at_least_once_death() || result == OfferResult::Abandoned)
            });
        self.former_def.take_if(|_| self.outgoing.is_empty());
        finished.inspect(|it| {
            if it.cause.is_at_least_once_death() && it.result == OfferResult::Taken {
                cx.deaths.confirmed += it.range.count();
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::command::Outcome;
    use crate::queue::rig::{Rig, dead_lettering};
    use crate::topology::DeadLettering;

    fn with_rejected_message(dead_lettering: Option<DeadLettering>) -> Rig {
        let mut rig =
            Rig::new(|def| (def.durable, def.settings.dead_lettering) = (true, dead_lettering));
        rig.publish_with("a", |meta| meta.persistent = true);
        rig.consume(1, 0);
        rig.settle_deliveries(Outcome::Reject);
        rig
    }

    #[test]
    fn a_dead_letter_stays_in_its_log_until_its_target_has_answered() {
        let rig = &mut with_rejected_message(dead_lettering());
        assert_eq!(rig.report().persistent, 1);
        assert_eq!(rig.refuse_forwards(), "a");
        assert_eq!(rig.report().persistent, 0);
    }

    #[test]
    fn an_at_least_once_dead_letter_waits_for_the_disk_and_is_offered_until_it_is_taken() {
        let at_least_once = dead_lettering().map(|it| DeadLettering { at_least_once: true, ..it });
        let rig = &mut with_rejected_message(at_least_once);
        assert_eq!(rig.take_forwards(), "");
        rig.sync();
        assert_eq!(rig.refuse_forwards(), "a");
        rig.advance_to(rig.deadline_ms().unwrap());
        assert_eq!(rig.take_forwards(), "a");
        assert_eq!(rig.report().persistent, 0);
    }

    #[test]
    fn a_dead_letter_keeps_the_strategy_under_which_it_died() {
        let at_least_once = dead_lettering().map(|it| DeadLettering { at_least_once: true, ..it });
        let rig = &mut with_rejected_message(at_least_once);
        rig.sync();
        rig.with(|queue, _| queue.redefine(Default::default(), 0));
        assert_eq!(rig.refuse_forwards(), "a");
        rig.advance_to(rig.deadline_ms().unwrap());
        assert_eq!(rig.take_forwards(), "a");
    }
}
