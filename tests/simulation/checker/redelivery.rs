//! A delivery has one owner, and a message comes again only where it may.

use std::collections::BTreeMap;

use super::Verdict;
use crate::history::{Answer, Delivery, Ending, Outcome};
use crate::plan::Kind;

impl Verdict<'_> {
    /// What is wrong with a second delivery of one message.
    pub(super) fn repeated(
        &self,
        queue: usize,
        first: &Delivery,
        second: &Delivery,
    ) -> Option<&'static str> {
        let (message, spec) = (&self.history.messages[first.message], &self.plan.queues[queue]);
        let endings = &self.history.endings;
        let (source, has_died) = (
            &self.plan.queues[self.source(queue)],
            first.death.is_some() || second.death.is_some(),
        );
        // Which of several targets had taken it while another refused is forgotten at a restart.
        let has_refuser = message
            .queues
            .iter()
            .any(|&it| it != self.source(queue) && self.plan.queues[it].may_refuse());
        let is_forgetful = has_died && source.at_least_once && source.graves.len() > 1
            || message.delay_ms.is_some() && has_refuser;
        let may_repeat = |&ending: &Ending| ending != Ending::Clean || is_forgetful;
        let may_be_two = (has_died || message.delay_ms.is_some())
            && endings[message.sent.life..second.at.life].iter().any(may_repeat);
        if may_be_two || has_died && source.is_redriven {
            return None;
        }
        if spec.kind == Kind::Stream {
            let is_safe = message.answer == Answer::Ack || first.at.life == second.at.life;
            return (is_safe && first.offset != second.offset).then_some("changed its offset");
        }
        let (is_same_life, open_until) = (first.at.life == second.at.life, self.open_until(first));
        let is_later = !is_same_life
            || second.at.tick < self.open_until(second) && !self.subscription(second).no_ack;
        if !second.redelivered && (is_later || !first.redelivered) {
            return Some("was repeated without the flag");
        }
        let settled = first.settled.filter(|(at, _)| at.tick < second.at.tick);
        let Some((at, outcome)) = settled.filter(|_| is_later) else {
            return (is_later && second.at.tick < open_until).then_some("had two owners");
        };
        let is_final = match outcome {
            Outcome::Ack | Outcome::Discard => {
                is_same_life || first.is_committed || endings[first.at.life] != Ending::Crash
            }
            Outcome::Requeue => false,
        };
        let is_early = spec
            .retry_ms(first.is_failure)
            .is_some_and(|ms| is_same_life && second.at.ms < at.ms + ms);
        match () {
            () if at.tick > open_until => None,
            () if is_final => Some("came back after it was settled"),
            () => is_early.then_some("was retried early"),
        }
    }

    pub(super) fn check_duplicates(&self) {
        let mut firsts = BTreeMap::new();
        for (&(queue, id), deliveries) in &self.deliveries {
            let (message, spec) = (&self.history.messages[id], &self.plan.queues[queue]);
            let is_checked = spec.deduplicates && deliveries[0].death.is_none();
            let Some(identity) = message.identity.filter(|_| is_checked) else { continue };
            // What was remembered of it is safe with its confirm.
            let is_safe = message.answer == Answer::Ack
                && spec.stores(message.persistent)
                && message.delay_ms.is_none();
            let lives = message.sent.life..=deliveries[0].at.life;
            if let Some((other, was_safe, other_lives)) =
                firsts.insert((queue, identity), (id, is_safe, lives.clone()))
                && (was_safe && is_safe || lives == other_lives && lives.start() == lives.end())
            {
                self.fail(queue, id, &format!("is a duplicate of message {other}"));
            }
        }
    }

    /// However often it dies and is redriven, a message is acknowledged in one place only.
    pub(super) fn check_one_end(&self) {
        for &(queue, id) in self.deliveries.keys() {
            let source = self.source(queue);
            let [grave] = self.plan.queues[source].graves[..] else { continue };
            let is_acked = |it: &&&Delivery| {
                it.settled
                    .is_some_and(|(at, how)| how == Outcome::Ack && at.tick < self.open_until(it))
            };
            let acks = self.of(source, id).iter().chain(self.of(grave, id)).filter(is_acked);
            let endings = &self.history.endings[self.history.messages[id].sent.life..];
            if acks.count() > 1 && endings.iter().all(|&it| it == Ending::Clean) {
                self.fail(source, id, "was acknowledged twice");
            }
        }
    }
}
