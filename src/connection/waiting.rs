//! The one synchronous method that a channel may be waiting on: asking, and acting on the answers.

use super::channel::{Channel, State};
use super::declare::Declaring;
use super::{Context, Link};
use crate::base::ids::{ConsumerId, Name, QueueAddr, SessionAddr};
use crate::command::{Answer, Question, Request, ToCatalog, ToQueue};
use crate::protocol::amqp091::codec::Exception;
use crate::protocol::amqp091::codec::method::*;

/// What to do when the answers are in.
pub(super) enum Then {
    /// Write these frames: none for a method with `no-wait`.
    Reply(Vec<u8>),
    Declare(Box<Declaring>),
    Consume {
        id: ConsumerId,
        no_wait: bool,
    },
    Cancel {
        id: ConsumerId,
        no_wait: bool,
    },
    Get {
        queue: QueueAddr,
        name: Name,
        no_ack: bool,
        timeout_ms: u64,
    },
    Purge {
        name: Name,
        no_wait: bool,
    },
    Delete {
        no_wait: bool,
        /// The channel's own consumers that have ended meanwhile.
        cancelled: Vec<ConsumerId>,
    },
    Commit,
}

impl Then {
    pub(super) fn reply(channel: SessionAddr, method: &impl Encode, no_wait: bool) -> Self {
        let mut frames = Vec::new();
        if !no_wait {
            method.encode(channel.number, &mut frames);
        }
        Self::Reply(frames)
    }
}

pub(super) struct Waiting {
    pub then: Then,
    /// The last answer that said more than "done".
    answer: Answer,
}

impl Channel {
    pub(super) fn is_cancelling(&self, consumer: ConsumerId) -> bool {
        matches!(self.waiting, Some(Waiting { then: Then::Cancel { id, .. }, .. }) if id == consumer)
    }

    /// Keeps the news of a consumer's end until after the `queue.delete-ok` that is awaited, if one
    /// is. Blocking clients fail on a `basic.cancel` that comes in place of their answer.
    pub(super) fn defers_cancel(&mut self, consumer: ConsumerId) -> bool {
        let Some(Waiting { then: Then::Delete { cancelled, .. }, .. }) = &mut self.waiting else {
            return false;
        };
        cancelled.push(consumer);
        true
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub(super) fn wait(&mut self, then: Then) {
        self.waiting = Some(Waiting { then, answer: Answer::Done });
    }

    pub(super) fn expect_answer(&mut self) {
        self.unanswered += 1;
    }

    pub(super) fn ask(&mut self, queue: QueueAddr, question: Question, cx: &mut Context) {
        self.expect_answer();
        cx.outbox.to_queue(queue, ToQueue::Ask(self.addr, question));
    }

    pub(super) fn request(&mut self, request: Request, cx: &mut Context) {
        self.expect_answer();
        cx.outbox.catalog.push(ToCatalog::Request(Some(self.addr), request));
    }

    pub(super) fn answered(
        &mut self,
        answer: Answer,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let Some(waiting) = &mut self.waiting else { return Ok(()) };
        self.unanswered -= 1;
        let gone = if let Answer::Gone { queue, .. } = answer { Some(queue) } else { None };
        if !matches!(answer, Answer::Done) {
            waiting.answer = answer;
        }
        // The client hears that a queue is gone only once it is gone for every connection.
        if let Some(queue) = gone {
            self.request(Request::RemoveQueue(queue), cx);
        }
        self.finish_waiting(link, cx)
    }

    pub(super) fn finish_waiting(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let Some(Waiting { then, answer }) = self.waiting.take_if(|_| self.unanswered == 0) else {
            return Ok(());
        };
        let number = self.addr.number;
        match (then, answer) {
            (Then::Reply(frames), _) if self.state == State::Releasing => {
                link.output.bytes(&frames);
                self.state = State::Closed;
            }
            (_, Answer::Refused(refusal)) => return Err(refusal.into()),
            (Then::Reply(frames), _) => link.output.bytes(&frames),
            (Then::Commit, _) => link.output.method(number, &TxCommitOk {}),
            (Then::Declare(declaring), answer) => {
                self.queue_declared(declaring, answer, link, cx)?
            }
            (Then::Consume { id, no_wait }, answer) => self.consuming(id, no_wait, answer, link)?,
            (Then::Cancel { id, no_wait }, _) => self.finish_cancel(id, no_wait, link, cx),
            (Then::Get { no_ack, timeout_ms, .. }, Answer::Got { delivery, remaining }) => {
                self.got(delivery, remaining, (!no_ack).then_some(timeout_ms), link, cx);
            }
            (Then::Purge { no_wait: true, .. }, Answer::Counts { .. }) => {}
            (Then::Purge { .. }, Answer::Counts { messages, .. }) => {
                link.output.method(number, &QueuePurgeOk { message_count: wire_count(messages) });
            }
            (Then::Delete { no_wait, cancelled }, answer) => {
                let messages =
                    if let Answer::Gone { messages, .. } = answer { messages } else { 0 };
                if !no_wait {
                    link.output
                        .method(number, &QueueDeleteOk { message_count: wire_count(messages) });
                }
                cancelled.into_iter().for_each(|id| self.cancelled(id, link, cx));
            }
            (Then::Get { name, .. } | Then::Purge { name, .. }, _) => {
                return Err(link.no_queue(&name));
            }
        }
        Ok(())
    }
}

/// A count as a method's field holds it.
pub(super) fn wire_count(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
