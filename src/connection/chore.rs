//! Requests that are too long for one turn: a large commit, and settling very many deliveries.
//!
//! The channel waits as for any answer, and does a slice in each turn. What the client has asked
//! for is done in full even if the channel ends meanwhile.

use std::collections::VecDeque;

use super::channel::Channel;
use super::transaction::Batch;
use super::unacked::{Action, Tags};
use super::waiting::Then;
use super::{Context, Link};
use crate::amqp::Exception;
use crate::config::TURN_SPANS;
use crate::ids::{IdSet, QueueAddr};
use crate::letter::{Answer, Letter, Outcome, Question, ToChannel};

#[derive(Default)]
pub(super) struct Chore {
    pub batches: VecDeque<Batch>,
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
        cx.post.next_turn.push(Letter::Channel(self.addr, ToChannel::GoOn));
    }

    pub(super) fn go_on(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Exception> {
        self.do_slice(link, cx);
        if self.chore.is_none() {
            return self.answered(Answer::Done, link, cx);
        }
        self.go_on_next_turn(cx);
        Ok(())
    }

    pub(super) fn finish_chore(&mut self, link: &mut Link, cx: &mut Context) {
        while self.chore.is_some() {
            self.do_slice(link, cx);
        }
    }

    fn do_slice(&mut self, link: &mut Link, cx: &mut Context) {
        let Some(mut chore) = self.chore.take() else { return };
        if let Some(batch) = chore.batches.pop_front() {
            self.publish_batch(batch, link, cx);
        }
        if chore.batches.is_empty() {
            self.settle_slice(&mut chore, cx);
        }
        if !chore.batches.is_empty() || !chore.settlements.is_empty() {
            self.chore = Some(chore);
            return;
        }
        chore.to_sync.into_iter().flatten().for_each(|queue| self.ask(queue, Question::Sync, cx));
    }

    fn settle_slice(&mut self, chore: &mut Chore, cx: &mut Context) {
        let action = if chore.to_sync.is_some() { Action::SettleReserved } else { Action::Settle };
        let mut stretches = 0;
        while stretches < TURN_SPANS
            && let Some(&(mut tags, outcome)) = chore.settlements.front()
        {
            match self.unacked.slice_end(tags, action) {
                Some(last) => tags.last = last,
                None => _ = chore.settlements.pop_front(),
            }
            self.apply(tags, action, outcome, cx, |queue| {
                stretches += 1;
                chore.to_sync.iter_mut().for_each(|queues| _ = queues.insert(queue));
            });
        }
        self.send_settlements(cx);
    }
}
