//! Requests that are too long for one turn: a large commit, and settling very many deliveries.
//!
//! The channel waits as for any answer, and does a slice in each turn. What the client has asked
//! for is done in full even if the channel ends meanwhile, except that a commit settles nothing
//! unless it has heard that all its publishes were taken.

use std::collections::VecDeque;

use super::channel::Channel;
use super::transaction::Part;
use super::unacked::{Action, Tags};
use super::waiting::Then;
use super::{Context, Link};
use crate::base::ids::{IdSet, QueueAddr};
use crate::base::limits::TURN_SPANS;
use crate::command::{Answer, Command, Outcome, Question, Receipt, ToSession};
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

#[derive(Default)]
pub(super) struct Chore {
    pub parts: VecDeque<Part>,
    /// How many receipts for those are to come, and whether one has named a refusal.
    pub receipts: usize,
    pub is_refused: bool,
    /// Whether all are sent, and no further turn is asked for.
    pub awaits_receipts: bool,
    /// Their last tags are known to the channel, and none is zero.
    pub settlements: VecDeque<(Tags, Outcome)>,
    /// For a commit, the queues that must store what it has settled.
    pub to_sync: Option<IdSet<QueueAddr>>,
}

impl Channel {
    /// Its first slice waits for the next turn, or for [`Channel::go_on`].
    pub(super) fn begin_chore(&mut self, chore: Chore, then: Then) {
        self.chore = Some(chore.into());
        self.expect_answer();
        self.wait(then);
    }

    pub(super) fn go_on_next_turn(&self, cx: &mut Context) {
        cx.outbox.next_turn.push(Command::Session(self.addr, ToSession::Continue));
    }

    pub(super) fn go_on(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Exception> {
        if let Some(part) = self.chore.as_mut().and_then(|chore| chore.parts.pop_front()) {
            self.publish_part(part, link, cx);
        }
        let Some(mut chore) = self.chore.take() else { return Ok(()) };
        let is_published = chore.parts.is_empty();
        if is_published && chore.receipts == 0 {
            if chore.is_refused {
                return Err(ReplyCode::PreconditionFailed.because("partial tx completion"));
            }
            self.settle_slice(&mut chore, cx);
            if chore.settlements.is_empty() {
                chore.to_sync.into_iter().flatten().for_each(|it| self.ask(it, Question::Sync, cx));
                return self.answered(Answer::Done, link, cx);
            }
        }
        // Otherwise the last receipt goes on with it.
        if !is_published || chore.receipts == 0 {
            self.go_on_next_turn(cx);
        }
        chore.awaits_receipts = is_published && chore.receipts > 0;
        self.chore = Some(chore);
        Ok(())
    }

    /// The commit has sent batches that so many receipts will answer.
    pub(super) fn await_receipts(&mut self, count: usize) {
        self.chore.iter_mut().for_each(|chore| chore.receipts += count);
    }

    pub(super) fn take_commit_receipt(
        &mut self,
        receipt: &Receipt,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let chore = self.chore.as_mut().expect("a commit waits for its receipts");
        chore.receipts -= 1;
        chore.is_refused |= !receipt.refusals.is_empty();
        if chore.receipts == 0 && chore.awaits_receipts { self.go_on(link, cx) } else { Ok(()) }
    }

    /// The channel is ending.
    pub(super) fn finish_chore(&mut self, link: &mut Link, cx: &mut Context) {
        while let Some(part) = self.chore.as_mut().and_then(|chore| chore.parts.pop_front()) {
            self.publish_part(part, link, cx);
        }
        let chore = self.chore.take().filter(|chore| chore.receipts == 0 && !chore.is_refused);
        let Some(mut chore) = chore else { return };
        while !chore.settlements.is_empty() {
            self.settle_slice(&mut chore, cx);
        }
    }

    fn settle_slice(&mut self, chore: &mut Chore, cx: &mut Context) {
        let action = if chore.to_sync.is_some() { Action::SettleReserved } else { Action::Settle };
        let mut ranges = 0;
        while ranges < TURN_SPANS
            && let Some(&(mut tags, outcome)) = chore.settlements.front()
        {
            match self.unacked.slice_end(tags, action) {
                Some(last) => tags.last = last,
                None => _ = chore.settlements.pop_front(),
            }
            self.apply(tags, action, outcome, cx, |queue| {
                ranges += 1;
                chore.to_sync.iter_mut().for_each(|queues| _ = queues.insert(queue));
            });
        }
        self.send_settlements(cx);
    }
}
