//! `tx.*`: publishes and settlements wait in the channel until the commit.
//!
//! As in RabbitMQ, a message is routed when it is published, and a commit is not atomic.

use std::ops::Range;

use super::channel::Channel;
use super::publish::Fate;
use super::unacked::{Action, Tags};
use super::waiting::Then;
use super::{Context, Link};
use crate::amqp::method::{TxRollbackOk, TxSelectOk};
use crate::amqp::{Exception, ReplyCode};
use crate::config::SOCKET_BATCH_BYTES;
use crate::ids::{IdSet, QueueAddr};
use crate::letter::{Answer, Outcome, Question, Receipt};
use crate::message::Traits;
use crate::sorter::Input;

struct Deferred {
    fate: Fate,
    traits: Traits,
    frames: Range<usize>,
    queues: Range<usize>,
}

#[derive(Default)]
pub(super) struct Transaction {
    publishes: Vec<Deferred>,
    frames: Vec<u8>,
    queues: Vec<QueueAddr>,
    /// Their tags are reserved, so there are no more of these than unacknowledged deliveries.
    settlements: Vec<(Tags, Outcome)>,
}

impl Transaction {
    pub(super) fn uncommitted(&self) -> [usize; 2] {
        [self.publishes.len(), self.settlements.len()]
    }

    fn staged_bytes(&self) -> usize {
        self.frames.len() + size_of_val(&self.publishes[..]) + size_of_val(&self.queues[..])
    }

    /// Returns how many bytes it had staged.
    pub(super) fn clear(&mut self) -> usize {
        std::mem::take(self).staged_bytes()
    }
}

/// A receipt for a commit's run counts as an answer to the commit.
pub(super) fn answer_for(receipt: &Receipt) -> Answer {
    match receipt.refusals.is_empty() {
        true => Answer::Done,
        false => Answer::Refused(ReplyCode::PreconditionFailed.because("partial tx completion")),
    }
}

impl Channel {
    pub(super) fn select_transactions(&mut self, link: &mut Link) -> Result<(), Exception> {
        if self.confirms.is_some() {
            return Err(
                ReplyCode::PreconditionFailed.because("cannot switch from confirm to tx mode")
            );
        }
        self.transaction.get_or_insert_default();
        link.output.method(self.addr.number, &TxSelectOk {});
        Ok(())
    }

    fn open_transaction(&mut self) -> Result<&mut Transaction, Exception> {
        let refusal = || ReplyCode::PreconditionFailed.because("channel is not transactional");
        self.transaction.as_deref_mut().ok_or_else(refusal)
    }

    /// Keeps a message for the queues in `cx.routes`.
    pub(super) fn defer(
        &mut self,
        fate: Fate,
        traits: Traits,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let open = self.open_transaction()?;
        let (before, frames_at, queues_at) =
            (open.staged_bytes(), open.frames.len(), open.queues.len());
        open.frames.extend_from_slice(frames);
        open.queues.extend_from_slice(&cx.routes.queues);
        let (frames, queues) = (frames_at..open.frames.len(), queues_at..open.queues.len());
        open.publishes.push(Deferred { fate, traits, frames, queues });
        link.stage(open.staged_bytes() - before, cx);
        link.check_staged(cx)
    }

    /// Keeps a settlement. Returns false if its tags are unknown.
    pub(super) fn reserve(&mut self, tags: Tags, outcome: Outcome, cx: &mut Context) -> bool {
        // "All" must not grow to take in later deliveries.
        let tags = match tags {
            Tags { last: 0, multiple: true } => match self.unacked.last_unreserved() {
                Some(last) => Tags { last, multiple: true },
                None => return true,
            },
            tags => tags,
        };
        let is_known = self.unacked.apply(tags, Action::Reserve, &mut cx.gauges, |_, _| {});
        if let (Some(open), true) = (&mut self.transaction, is_known) {
            open.settlements.push((tags, outcome));
        }
        is_known
    }

    pub(super) fn commit(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Exception> {
        let open = std::mem::take(self.open_transaction()?);
        link.unstage(open.staged_bytes(), cx);
        let mut sent_bytes = 0;
        for Deferred { fate, traits, frames, queues } in open.publishes {
            cx.routes.queues.clear();
            cx.routes.queues.extend_from_slice(&open.queues[queues]);
            self.dispose(fate, traits, &open.frames[frames.clone()], link, cx);
            if frames.end - sent_bytes > SOCKET_BATCH_BYTES {
                self.send_runs(&Input::default(), link, cx);
                sent_bytes = frames.end;
            }
        }
        self.send_runs(&Input::default(), link, cx);
        let mut touched = IdSet::default();
        for (tags, outcome) in open.settlements {
            self.apply(tags, Action::SettleReserved, outcome, cx, |queue| {
                _ = touched.insert(queue)
            });
        }
        self.send_settlements(cx);
        touched.into_iter().for_each(|queue| self.ask(queue, Question::Sync, cx));
        self.wait(Then::Commit);
        self.finish_waiting(link, cx)
    }

    pub(super) fn roll_back(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Exception> {
        link.unstage(self.open_transaction()?.clear(), cx);
        self.unacked.drop_reservations();
        link.output.method(self.addr.number, &TxRollbackOk {});
        Ok(())
    }
}
