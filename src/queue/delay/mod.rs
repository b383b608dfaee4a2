//! A delay buffer: the hidden queue of an exchange that delays or deduplicates.
//!
//! The buffer has no consumers. It forwards each message to the exchange's queues, after its delay
//! or at once. A delayed message is confirmed when the buffer has it, and any other only when those
//! queues have answered.
//!
//! A sender offers a refused message again, which must not reach a queue twice. So if only some
//! queues refuse, a publisher's resend goes to those alone. From another queue, whose messages need
//! have no id, a durable buffer accepts such a message, and stores it as it would a delayed one. A
//! buffer that stores nothing leaves it with that queue, and tells it which queues are still owed it.
//! Such a buffer is sent only the messages that have an id.

mod hops;
mod parked;
mod partly_taken;
mod schedule;
mod unconfirmed;

use self::partly_taken::PartlyTaken;
use self::schedule::Schedule;
use self::unconfirmed::Unconfirmed;
use super::common::Common;
use super::context::Context;
use super::deduplication::{IdHash, seen_id};
use super::footprint::Footprint;
use super::forward::{ForwardCause, ForwardOutcome, OutgoingRange};
use super::incoming::{IncomingBatch, LateConfirm};
use super::outgoing::{Finished, OfferResult, Outgoing};
use super::split::ByteSplit;

use crate::command::{LateRefusal, Offer};
use crate::message::{Batch, BatchMeta};
use crate::store::SeenId;
use crate::topology::{QueueDef, Resource, delay_ms};

#[derive(Default)]
pub(super) struct DelayBuffer {
    schedule: Schedule,
    outgoing: Outgoing,
    unconfirmed: Unconfirmed,
    partly_taken: PartlyTaken,
}

/// Whether a message that only some queues take is left with the queue that has sent it, as the
/// buffer would lose it at a restart.
fn stays_with_sender(offer: Offer, def: &QueueDef) -> bool {
    !offer.is_final() && !def.is_stored()
}

impl DelayBuffer {
    pub(super) fn outgoing(&self) -> &Outgoing {
        &self.outgoing
    }

    /// How many of its messages are not ready in their lanes.
    pub(super) fn count_outside_lanes(&self) -> u64 {
        self.schedule.count() + self.outgoing.total().count
    }

    /// Takes a batch, in parts that have one delay each. `index` is that of its first message.
    pub(super) fn admit(
        &mut self,
        mut batch: Batch,
        mut index: u64,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let is_delaying = common.def.delays();
        while batch.count() > 0 {
            let mut delays = batch
                .messages()
                .map(|it| delay_ms(it.properties().headers).filter(|_| is_delaying));
            let first = delays.next().flatten();
            let count = 1 + delays.take_while(|&next| next == first).count() as u64;
            let part = batch.split_to(count, usize::MAX);
            match first {
                Some(ms) => {
                    if !self.schedule.begin_delay(part, ms, incoming, common, cx) {
                        incoming.refused.insert(index..index + count);
                    }
                }
                None => self.admit_undelayed(part, index, incoming, common, cx),
            }
            index += count;
        }
    }

    fn admit_undelayed(
        &mut self,
        batch: Batch,
        index: u64,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let persistent = common.lanes.stores_offered(batch.meta, incoming.offer);
        let lane = common.lanes.id_for(&common.def, BatchMeta { persistent, ..batch.meta });
        let range = common.lanes.append_to(lane, &common.def, batch.clone(), incoming, cx);

        let rule = common.def.settings.deduplication.as_ref();
        let (cause, mut split) = (ForwardCause::Undelayed(incoming.offer), ByteSplit::of(&range));
        for ((seq, index), message) in range.seqs.clone().zip(index..).zip(batch.messages()) {
            let admitted = rule.and_then(|rule| {
                let seen = seen_id(rule, message, cx.now_ms)?;
                Some(self.partly_taken.admit(seen, rule.cache_size, cx.now_ms))
            });
            let (id, refused_by) = admitted.unzip();
            self.unconfirmed.insert(range.lane, seq, id, incoming.confirm_later(index));
            self.outgoing.add_for(split.take(seq..seq + 1), cause, refused_by.flatten());
        }
    }

    /// Whether some queues have taken the message with this id, and others have yet to.
    pub(super) fn awaits_resend(&self, id: &IdHash) -> bool {
        self.partly_taken.contains(id)
    }

    /// Frees what it can. Returns what its ids take, and what its outgoing messages do.
    pub(super) fn shrink(&mut self) -> Footprint {
        let ids_bytes = self.partly_taken.shrink() + self.unconfirmed.shrink();
        Footprint { ids_bytes, outgoing_bytes: self.outgoing.shrink(), ..Footprint::default() }
    }

    /// Gives the duplicate at `index` the same answer as its original, if that has none yet.
    pub(super) fn confirm_with_original(
        &mut self,
        id: &IdHash,
        index: u64,
        incoming: &mut IncomingBatch,
    ) {
        self.unconfirmed.add_duplicate(id, || incoming.confirm_later(index));
    }

    pub(super) fn refuse_unconfirmed(&mut self, cx: &mut Context) {
        let confirms = self.unconfirmed.take_confirms();
        cx.late_confirms.extend(
            confirms.map(|message| LateConfirm { message, refusal: Some(LateRefusal::default()) }),
        );
    }

    /// For a buffer that is being removed.
    pub(super) fn warn_of_refused(&self, def: &QueueDef) {
        if let count @ 1.. = self.outgoing.refused_count() {
            let exchange = Resource::exchange(&def.vhost, &def.name).to_string();
            tracing::warn!(
                "{exchange:?} ends, and drops {count} messages that a queue has refused"
            );
        }
    }

    pub(super) fn advance(&mut self, common: &mut Common, cx: &mut Context) {
        self.partly_taken.expire(&mut common.timer, cx);
        // Whatever it waits for advances the queue again.
        _ = self.schedule.advance(&mut self.outgoing, common, cx);
    }

    pub(super) fn forward(&mut self, common: &mut Common, cx: &mut Context) {
        self.outgoing.forward(&common.def, &mut common.lanes, &mut common.timer, cx);
    }

    /// Returns how many delayed messages were dropped, as they were unroutable.
    pub(super) fn forwarded(
        &mut self,
        mut sent: OutgoingRange,
        outcome: &ForwardOutcome,
        common: &mut Common,
        cx: &mut Context,
    ) -> u64 {
        let (is_ending, mut dropped) = (common.lifecycle.is_ending(), 0);
        // A dead letter that a crash has left here may be the only copy: its id is remembered, so its
        // source's next offer counts as a duplicate.
        let awaits_route = outcome.have_died && !common.def.delays();
        let keeps = |cause, result| {
            cause == ForwardCause::DelayEnded
                && (result != OfferResult::Unroutable || awaits_route)
                && !is_ending
        };
        while let Some(finished) =
            self.outgoing.next_finished(&mut sent, outcome, common.def.id, cx, keeps)
        {
            if let ForwardCause::Undelayed(offer) = finished.cause {
                self.finish_undelayed(finished, offer, outcome.have_died, common, cx);
            } else {
                let Finished { range, result, .. } = finished;
                dropped += if result == OfferResult::Taken { 0 } else { range.count() };
                common.lanes.get(range.lane).settle(range, cx.store);
            }
        }
        dropped
    }

    fn finish_undelayed(
        &mut self,
        finished: Finished,
        offer: Offer,
        have_died: bool,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let is_refused = match finished.result {
            OfferResult::Taken => false,
            OfferResult::Refused | OfferResult::Abandoned => true,
            OfferResult::Unroutable => offer == Offer::AtLeastOnce,
        };
        let is_kept = match offer.is_final() {
            // A publisher hears of a refusal, but the queue of a dead letter would drop it.
            true => finished.result == OfferResult::Abandoned && have_died,
            false => {
                is_refused
                    && finished.refused_by.is_some()
                    && !stays_with_sender(offer, &common.def)
            }
        };
        self.confirm(&finished, offer, is_refused && !is_kept, common, cx);
        let Finished { range, refused_by, .. } = finished;
        if is_kept {
            self.outgoing.add_for(range, ForwardCause::DelayEnded, refused_by);
        } else {
            common.lanes.get(range.lane).settle(range, cx.store);
        }
    }

    /// Answers the senders of undelayed messages. A refused message's id is forgotten, so that it
    /// can be sent again, unless its sender goes on with it.
    fn confirm(
        &mut self,
        finished: &Finished,
        offer: Offer,
        is_refused: bool,
        common: &Common,
        cx: &mut Context,
    ) {
        let (Finished { range, refused_by, .. }, mut forgotten) = (finished, Vec::new());
        let owed = refused_by.clone().filter(|_| stays_with_sender(offer, &common.def));
        let (by, obstacle, is_over) =
            (common.def.id, finished.obstacle, is_refused && owed.is_none());
        let stored_refusers = match stays_with_sender(offer, &common.def) {
            true => finished.stored_refusers.clone(),
            false => Vec::new(),
        };
        let refusal = is_refused.then_some(LateRefusal { by, obstacle, owed, stored_refusers });
        for seq in range.seqs.clone() {
            let original = self.unconfirmed.remove(range.lane, seq);
            for (index, message) in original.confirms.into_iter().enumerate() {
                // A message that its sender goes on with needs none of its duplicates.
                let refusal = refusal.clone().filter(|_| is_over || index == 0);
                cx.late_confirms.push(LateConfirm { message, refusal });
            }
            let Some(id) = original.id.filter(|_| is_over) else { continue };
            forgotten.push(SeenId { until_ms: Some(0), ..id.seen });
            if let Some(refused_by) = refused_by {
                self.partly_taken.insert(id, refused_by.clone());
            }
        }
        if let Some(rule) = &common.def.settings.deduplication {
            cx.store.remember(
                common.def.id,
                forgotten,
                rule.cache_size,
                range.lane.is_durable(),
                None,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ExchangeId;
    use crate::queue::rig::{Rig, deduplication, with_ids};

    #[test]
    fn a_refusal_reaches_the_original_and_its_duplicate_and_the_id_can_be_used_again() {
        let rig = &mut Rig::new(|def| {
            (def.hidden_queue_of, def.settings.deduplication) =
                (Some(ExchangeId(1)), deduplication());
        });
        rig.advance_to(1);
        rig.publish_batch(with_ids("a a"));
        assert!(rig.take_late_refusals().is_empty());
        assert_eq!(rig.refuse_forwards(), "a");
        assert_eq!(rig.take_late_refusals(), [0, 1]);
        rig.publish_batch(with_ids("a"));
        assert_eq!(rig.take_forwards(), "a");
    }

    #[test]
    fn of_what_a_restart_finds_without_a_route_only_dead_letters_are_kept() {
        for (have_died, dropped) in [(true, 0), (false, 1)] {
            let rig = &mut Rig::new(|def| {
                (def.hidden_queue_of, def.settings.deduplication) =
                    (Some(ExchangeId(1)), deduplication());
            });
            rig.publish_batch(with_ids("a"));
            rig.advance_to(1);
            rig.with(|queue, cx| {
                let mut found = cx.forwards.pop().unwrap().outgoing;
                found.cause = ForwardCause::DelayEnded;
                let unroutable = ForwardOutcome { have_died, ..ForwardOutcome::default() };
                assert_eq!(queue.forwarded(found, &unroutable, cx), dropped);
            });
        }
    }
}
