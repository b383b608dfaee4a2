//! A channel's synchronous requests to a queue.

use super::{Context, Queue, State};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConsumerAddr, ConsumerId, SessionAddr};
use crate::command::{Answer, Command, Question, Subscription, ToSession};
use crate::store::LogKey;
use crate::topology::QueueKind;

/// A request whose outcome depends on which messages are dead letters.
pub(super) struct Deferred {
    pub channel: SessionAddr,
    removal: Removal,
    asked_ms: u64,
}

#[derive(Clone, Copy)]
enum Removal {
    Purge,
    Delete { if_unused: bool, if_empty: bool },
}

impl Queue {
    pub(super) fn answer(&mut self, channel: SessionAddr, question: Question, cx: &mut Context) {
        // Earlier commands take effect first.
        self.advance(cx);
        let answer = match (question, self.unavailable(cx)) {
            (Question::Release(consumers), _) => {
                self.gets.retain(|&(waiting, _)| waiting != channel);
                let answer = self.cancel(channel, &consumers, cx);
                return self.release(channel, answer, cx);
            }
            (Question::Echo, _) => Answer::Done,
            (Question::Cancel(id), _) => self.cancel(channel, &[id], cx),
            (Question::Sync, _) => return self.answer_after_sync(channel, Answer::Done, cx),
            (Question::Delete { if_unused, if_empty }, _) if !self.is_ending() => {
                return self.remove_messages(channel, Removal::Delete { if_unused, if_empty }, cx);
            }
            (Question::Inspect, None) => {
                self.used_ms = cx.now_ms;
                self.counts(cx)
            }
            (Question::Consume(terms), None) => {
                self.consume(channel, *terms, cx).unwrap_or_else(Answer::Refused)
            }
            (Question::Get { no_ack }, None) => {
                self.used_ms = cx.now_ms;
                return self.gets.push_back((channel, no_ack));
            }
            (Question::Purge, None) => return self.remove_messages(channel, Removal::Purge, cx),
            (_, refusal) => refusal.expect("the queue is not open"),
        };
        self.reply(channel, answer, cx);
    }

    fn remove_messages(&mut self, channel: SessionAddr, removal: Removal, cx: &mut Context) {
        self.try_removal(Deferred { channel, removal, asked_ms: cx.now_ms }, cx);
    }

    pub(super) fn answer_deferred(&mut self, cx: &mut Context) {
        for deferred in std::mem::take(&mut self.deferred) {
            match self.unavailable(cx) {
                Some(answer) => self.reply(deferred.channel, answer, cx),
                None => self.try_removal(deferred, cx),
            }
        }
    }

    /// A purge must not take what was due to be dead-lettered. `if-empty` must not take dead
    /// letters that their target refuses, so it waits until each has been offered.
    fn try_removal(&mut self, request: Deferred, cx: &mut Context) {
        let Deferred { channel, removal, asked_ms } = request;
        match removal {
            Removal::Purge if self.catch_up(asked_ms, cx) => self.purge(Some(channel), cx),
            Removal::Purge => self.deferred.push(request),
            Removal::Delete { if_empty: true, .. }
                if self.state == State::Open
                    && self.length(cx) == 0
                    && self.dead_letters.refused_count() == 0
                    && self.kept_dead_letters().count > 0 =>
            {
                self.deferred.push(request);
            }
            Removal::Delete { if_unused, if_empty } => {
                let answer = self.delete(channel, if_unused, if_empty, cx);
                self.reply(channel, answer.unwrap_or_else(Answer::Refused), cx);
            }
        }
    }

    /// What a queue that is not open says to most things.
    pub(super) fn unavailable(&self, cx: &Context) -> Option<Answer> {
        match self.state {
            State::Open => None,
            State::Expiring { .. } | State::Draining | State::Closing => {
                Some(Answer::Gone { queue: self.id(), messages: 0 })
            }
            State::Damaged(lane) => {
                let damage = cx.store.damage(LogKey { queue: self.id(), lane })?;
                let resource = self.def.resource();
                Some(Answer::Refused(ErrorKind::PreconditionFailed.because(format_args!(
                    "{resource} is stopped until `leveret check --repair` is run: {damage}"
                ))))
            }
        }
    }

    pub(super) fn answer_after_sync(&self, channel: SessionAddr, answer: Answer, cx: &mut Context) {
        match self.lanes.iter().any(|lane| lane.id().is_durable()) {
            true => {
                let command = Command::Session(channel, ToSession::Answer(answer));
                cx.after_sync.push_back((
                    cx.store.request_sync(),
                    channel.connection.shard,
                    command,
                ));
            }
            false => cx.outbox.answer(channel, answer),
        }
    }

    pub(super) fn length(&self, cx: &Context) -> u64 {
        match self.def.kind {
            QueueKind::Stream => self.stream_length(cx.store),
            // What is over the limit is as good as dropped, though that may wait for a read.
            _ => {
                let excess = self.excess().map_or(0, |(count, _)| count.max(0) as u64);
                self.lanes.ready_count().saturating_sub(excess)
            }
        }
    }

    fn counts(&self, cx: &Context) -> Answer {
        Answer::Counts { messages: self.length(cx), consumers: self.consumers.len() }
    }

    fn consume(
        &mut self,
        channel: SessionAddr,
        terms: Subscription,
        cx: &mut Context,
    ) -> Result<Answer, Error> {
        let is_shared = !self.consumers.is_empty() || self.settings().single_active_consumer;
        if self.consumers.exclusive || terms.exclusive && is_shared {
            let reason = format!("{} in exclusive use", self.def.resource());
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        let is_stream = self.def.kind == QueueKind::Stream;
        let reader = is_stream.then(|| self.reader(terms.arguments.clone(), cx.store));
        self.consumers.add(ConsumerAddr { channel, id: terms.id }, &terms, reader);
        Ok(Answer::Done)
    }

    fn cancel(&mut self, channel: SessionAddr, ids: &[ConsumerId], cx: &mut Context) -> Answer {
        let removed = ids.iter().filter(|&&id| self.consumers.remove(ConsumerAddr { channel, id }));
        if removed.count() > 0 && self.consumers.is_empty() {
            self.used_ms = cx.now_ms;
            // Consumers that a stop of the broker sends away have not finished with the queue.
            if self.def.auto_delete && !cx.halted {
                self.close(cx.now_ms, cx);
            }
        }
        self.unavailable(cx).filter(|_| self.is_ending()).unwrap_or(Answer::Done)
    }

    fn delete(
        &mut self,
        asker: SessionAddr,
        if_unused: bool,
        if_empty: bool,
        cx: &mut Context,
    ) -> Result<Answer, Error> {
        let messages = self.length(cx);
        let objection = match () {
            () if if_empty && messages + self.dead_letters.refused_count() > 0 => "not empty",
            () if if_unused && !self.consumers.is_empty() => "in use",
            () => {
                self.dismiss_first(asker, cx);
                self.close(cx.now_ms, cx);
                return Ok(Answer::Gone { queue: self.id(), messages });
            }
        };
        Err(ErrorKind::PreconditionFailed
            .because(format_args!("{} {objection}", self.def.resource())))
    }
}
