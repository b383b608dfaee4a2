//! The end of a queue, by a delete, the loss of its last consumer or its owner, or `x-expires`.
//!
//! It takes nothing more from that moment, but the catalog removes it only when its dead letters
//! have arrived. Until then it keeps its name and its logs, so a crash loses none of them, and
//! nobody is told that it is gone.

use super::{Context, Queue, Ruling, State};
use crate::base::ids::{LaneId, SessionAddr};
use crate::command::{Answer, Command, Request, ToCatalog, ToSession};

impl Queue {
    /// Messages that expire after `at_ms` go with the queue.
    pub(super) fn close(&mut self, at_ms: u64, cx: &mut Context) {
        self.state = State::Expiring { until_ms: at_ms };
        self.dead_letters.offer_refused();
        self.advance_ending(cx);
        self.dismiss(cx);
    }

    /// Dead-letters what had expired by `at_ms`, and what is over the length limit. Returns false
    /// if that takes a read or another turn.
    pub(super) fn catch_up(&mut self, at_ms: u64, cx: &mut Context) -> bool {
        if self.settings().dead_lettering.is_none() || cx.halted {
            return true;
        }
        if self.spares_head(cx) {
            return false;
        }
        let has_expired_all = self.expire_messages(at_ms, cx);
        self.drop_overflow(cx);
        has_expired_all && self.excess().is_none()
    }

    pub(super) fn advance_ending(&mut self, cx: &mut Context) {
        let is_damaged = self.lanes.damaged(cx.store).is_some();
        if let State::Expiring { until_ms } = self.state {
            self.consumers.asking.clear();
            if !(is_damaged || self.catch_up(until_ms, cx)) {
                return self.forward_dead_letters(cx);
            }
            self.state = State::Draining;
            // The dead letters may need the room on the disk that the other messages take.
            if self.dead_letters.total().count > 0 {
                self.purge(None, cx);
            }
        }
        if self.dead_letters.total().count > 0 && !is_damaged {
            return self.forward_dead_letters(cx);
        }
        self.state = State::Closing;
        cx.outbox.catalog.push(ToCatalog::Request(None, Request::RemoveQueue(self.id())));
        self.farewells.drain(..).for_each(|(channel, answer)| cx.outbox.answer(channel, answer));
    }

    /// A channel that hears [`Answer::Gone`] has the catalog remove the queue, so that one waits.
    pub(super) fn reply(&mut self, channel: SessionAddr, answer: Answer, cx: &mut Context) {
        match (self.state, &answer) {
            (State::Expiring { .. } | State::Draining, Answer::Gone { .. }) => {
                self.farewells.push((channel, answer));
            }
            _ => cx.outbox.answer(channel, answer),
        }
    }

    pub(super) fn fail(&mut self, lane: LaneId, cx: &mut Context) {
        self.state = State::Damaged(lane);
        if let Some(Answer::Refused(refusal)) = self.unavailable(cx) {
            tracing::error!("{:?}", refusal.reason);
        }
        self.dismiss(cx);
    }

    /// Sends away one channel's consumers ahead of a crowd of others, so that their tags are free
    /// by the time that the channel has its `delete-ok`.
    pub(super) fn dismiss_first(&mut self, channel: SessionAddr, cx: &mut Context) {
        for consumer in self.consumers.take(|it| it.channel == channel) {
            cx.outbox.to_session(channel, ToSession::Cancelled(consumer.id));
        }
    }

    /// Sends away its consumers, and all who wait for a message or an answer.
    fn dismiss(&mut self, cx: &mut Context) {
        self.browses.clear();
        cx.outbox.send_paced(self.consumers.take(|_| true).into_iter().map(|it| {
            (it.channel.connection.shard, Command::Session(it.channel, ToSession::Cancelled(it.id)))
        }));
        let deferred = std::mem::take(&mut self.deferred).into_iter().map(|it| it.channel);
        for channel in std::mem::take(&mut self.gets).into_iter().map(|it| it.0).chain(deferred) {
            self.reply(channel, self.unavailable(cx).expect("it is not open"), cx);
        }
        if let Some(transit) = &mut self.transit {
            cx.rulings
                .extend(transit.take_claims().map(|claim| Ruling { claim, is_refused: true }));
        }
    }

    /// The catalog has removed the queue.
    pub fn remove(&mut self, cx: &mut Context) {
        self.state = State::Closing;
        self.dismiss(cx);
        self.abandon_purges(cx);
        for (channel, answer) in self.ended.drain(..).chain(self.farewells.drain(..)) {
            cx.outbox.answer(channel, answer);
        }
        self.lanes.iter().for_each(|lane| cx.store.delete(lane.key));
        cx.store.forget_seen(self.id());
    }
}
