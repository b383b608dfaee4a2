//! `basic.ack`, `nack`, `reject` and `recover`, and the time limit on all four.

use super::channel::Channel;
use super::chore::Chore;
use super::unacked::{Action, Tags};
use super::waiting::Then;
use super::{Context, Link};
use crate::base::ids::QueueAddr;
use crate::command::{Outcome, Settlement, ToQueue};
use crate::protocol::amqp091::codec::method::BasicRecoverOk;
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};

impl Channel {
    #[inline]
    pub(super) fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        outcome: Outcome,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let tags = Tags { last: tag, multiple };
        let is_known = match self.transaction {
            Some(_) => self.reserve(tags, outcome, cx),
            None if multiple && self.unacked.is_large() => {
                self.settle_many(tags, outcome, Then::Reply(Vec::new()), cx)
                    || self.apply(tags, Action::Settle, outcome, cx, |_| {})
            }
            None => self.apply(tags, Action::Settle, outcome, cx, |_| {}),
        };
        if !is_known {
            return Err(
                ReplyCode::PreconditionFailed.because(format_args!("unknown delivery tag {tag}"))
            );
        }
        Ok(())
    }

    /// Leaves tags to a chore, if they are too many for one turn.
    #[cold]
    fn settle_many(&mut self, tags: Tags, outcome: Outcome, then: Then, cx: &mut Context) -> bool {
        let is_long = |&tags: &Tags| self.unacked.slice_end(tags, Action::Settle).is_some();
        let Some(tags) = self.unacked.pin(tags).filter(is_long) else { return false };
        self.begin_chore(Chore { settlements: [(tags, outcome)].into(), ..Chore::default() }, then);
        self.go_on_next_turn(cx);
        true
    }

    /// Settles tags, and shows `touched` each queue that is told. Returns false if they are unknown.
    #[inline]
    pub(super) fn apply(
        &mut self,
        tags: Tags,
        action: Action,
        outcome: Outcome,
        cx: &mut Context,
        mut touched: impl FnMut(QueueAddr),
    ) -> bool {
        self.unacked.apply(tags, action, &mut cx.gauges, |origin, range| {
            let (queue, consumer) = (origin.queue, origin.consumer);
            if consumer.is_some() {
                self.shared_prefetch.unacked -= range.count();
            }
            touched(queue);
            if let Some((same_queue, last)) = &mut self.settling
                && (*same_queue, last.consumer, last.outcome) == (queue, consumer, outcome)
                && last.range.absorb(&range)
            {
                return;
            }
            if let Some((queue, last)) =
                self.settling.replace((queue, Settlement { consumer, range, outcome }))
            {
                last.count(&mut self.counts);
                cx.outbox.to_queue(queue, ToQueue::Settle(self.addr, last));
            }
        })
    }

    pub(super) fn send_settlements(&mut self, cx: &mut Context) {
        if let Some((queue, last)) = self.settling.take() {
            last.count(&mut self.counts);
            cx.outbox.to_queue(queue, ToQueue::Settle(self.addr, last));
            self.grant(cx);
        }
    }

    pub(super) fn recover(
        &mut self,
        requeue: bool,
        no_wait: bool,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        if !requeue {
            return Err(ReplyCode::NotImplemented.because("requeue=false"));
        }
        let (all, outcome) = (Tags { last: 0, multiple: true }, Outcome::Release { failed: false });
        let addr = self.addr;
        let then = || Then::reply(addr, &BasicRecoverOk {}, no_wait);
        if self.settle_many(all, outcome, then(), cx) {
            return Ok(());
        }
        self.apply(all, Action::Settle, outcome, cx, |_| {});
        self.wait(then());
        self.finish_waiting(link, cx)
    }

    pub(super) fn check_timeouts(&mut self, link: &mut Link, cx: &mut Context) {
        if let Some(tag) = self.unacked.overdue(cx.now_ms) {
            let exception = ReplyCode::PreconditionFailed.because(format_args!(
                "delivery acknowledgement on channel {} timed out for delivery tag {tag}. This \
                 timeout value can be configured, see consumers doc guide to learn more",
                self.addr.number
            ));
            self.refuse(&exception, MethodId::default(), link, cx);
        }
    }
}
