//! `queue.purge`. The messages leave the queue at once, and its logs a slice at a time.

use super::{Context, Queue};
use crate::base::ids::SessionAddr;
use crate::command::{Answer, SeqRange};

pub(super) struct Purge {
    rest: Box<dyn Iterator<Item = SeqRange>>,
    /// Who is told what, once it is all on disk.
    reply: Option<(SessionAddr, Answer)>,
}

impl Queue {
    /// Removes the messages that are ready, wait for a retry or were refused as dead letters.
    pub(super) fn purge(&mut self, asker: Option<SessionAddr>, cx: &mut Context) {
        let (retries, refused): (_, Vec<_>) =
            (std::mem::take(&mut self.retries), self.dead_letters.recall_refused().collect());
        let refused_count: u64 = refused.iter().map(SeqRange::count).sum();
        let messages = self.length(cx) + retries.count() + refused_count;
        let take_ready = |lane: &mut super::lane::Lane| {
            let (mut shares, ready) = (lane.ready_shares(), std::mem::take(&mut lane.ready));
            lane.ready_bytes = 0;
            ready.into_ranges().map(move |seqs| shares.take(seqs))
        };
        let ready: Vec<_> = self.lanes.iter_mut().map(take_ready).collect();
        let rest = ready.into_iter().flatten().chain(retries.into_ranges()).chain(refused);
        let answer = Answer::Counts { messages, consumers: self.consumers.len() };
        self.purges.push_back(Purge { rest: Box::new(rest), reply: asker.map(|it| (it, answer)) });
        self.advance_purges(cx);
    }

    /// In a stop it does not end with the turn, as there may be no next one.
    pub(super) fn advance_purges(&mut self, cx: &mut Context) {
        while let Some(purge) = self.purges.front_mut()
            && (cx.halted || cx.turn.step())
        {
            if let Some(range) = purge.rest.next() {
                self.lanes.get(range.lane).settle(range, cx.store);
            } else if let Some((channel, answer)) = self.purges.pop_front().and_then(|it| it.reply)
            {
                self.answer_after_sync(channel, answer, cx);
            }
        }
    }

    /// The queue is gone, and its logs with it.
    pub(super) fn abandon_purges(&mut self, cx: &mut Context) {
        for (channel, answer) in self.purges.drain(..).filter_map(|purge| purge.reply) {
            cx.outbox.answer(channel, answer);
        }
    }
}
