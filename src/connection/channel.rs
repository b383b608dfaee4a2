//! A channel: its parts, the commands that it gets, and how it ends.

use super::chore::Chore;
use super::confirms::Confirms;
use super::consume::Consumers;
use super::prefetch::SharedPrefetch;
use super::publish::Publishing;
use super::reply_to::ReplyConsumer;
use super::transaction::Transaction;
use super::unacked::Unacked;
use super::waiting::{Then, Waiting};
use super::{Context, Fault, Link};
use crate::base::ids::{IdSet, Name, QueueAddr, SessionAddr, ShardId};
use crate::command::{Command, Question, Settlement, ToQueue, ToSession};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};
use crate::stats::Counts;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Open,
    /// The broker has sent `channel.close`, and discards all until the answer.
    Closing,
    /// Queues are letting go of what it had.
    Releasing,
    Closed,
}

pub(super) struct Channel {
    pub addr: SessionAddr,
    pub state: State,
    /// The method that is being carried out, for the `channel.close` that would refuse it.
    pub method: MethodId,
    pub waiting: Option<Waiting>,
    /// How many answers are to come.
    pub unanswered: usize,
    /// What is left to do of that method, if it takes several turns.
    pub chore: Option<Box<Chore>>,
    /// What an empty queue name stands for.
    pub last_queue: Option<Name>,
    pub publishing: Publishing,
    pub confirms: Option<Box<Confirms>>,
    pub transaction: Option<Box<Transaction>>,
    pub consumers: Consumers,
    pub shared_prefetch: SharedPrefetch,
    pub reply_consumer: Option<Box<ReplyConsumer>>,
    pub unacked: Unacked,
    pub counts: Counts,
    /// The settlement that the next may extend, so that a row of acks travels as one command.
    pub settling: Option<(QueueAddr, Settlement)>,
}

impl Channel {
    pub(super) fn new(addr: SessionAddr) -> Self {
        Self {
            addr,
            state: State::Open,
            method: MethodId::default(),
            waiting: None,
            unanswered: 0,
            chore: None,
            last_queue: None,
            publishing: Publishing::default(),
            confirms: None,
            transaction: None,
            consumers: Consumers::default(),
            shared_prefetch: SharedPrefetch::default(),
            reply_consumer: None,
            unacked: Unacked::default(),
            counts: Counts::default(),
            settling: None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    pub(super) fn handle(
        &mut self,
        command: ToSession,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        if self.state != State::Open {
            cx.outbox.bounce(self.addr, &command);
        }
        match command {
            ToSession::Answer(answer) => {
                return self
                    .answered(answer, link, cx)
                    .or_else(|refusal| self.fail(refusal, link, cx));
            }
            _ if self.state != State::Open => {}
            ToSession::Probe { secret, asker } => self.probed(secret, asker, cx),
            ToSession::Deliver(id, delivery) => self.deliver(id, delivery, link, cx),
            ToSession::Cancelled(id) => self.cancelled(id, link, cx),
            ToSession::CreditRequest(id, count) => self.wanted(id, count, cx),
            ToSession::CreditUsed(count) => self.spent(count, cx),
            ToSession::Continue => {
                return self.go_on(link, cx).or_else(|refusal| self.fail(refusal, link, cx));
            }
            ToSession::Receipt(receipt) if self.transaction.is_some() => {
                let outcome = self.take_commit_receipt(&receipt, link, cx);
                return outcome.or_else(|refusal| self.fail(refusal, link, cx));
            }
            ToSession::Receipt(receipt) => self.confirmed(receipt, link),
        }
        Ok(())
    }

    /// Closes the channel for a soft exception, and hands a hard one to the connection.
    pub(super) fn fail(
        &mut self,
        exception: Exception,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        if exception.code.is_hard() {
            return Err(Fault(exception, self.method));
        }
        self.refuse(&exception, self.method, link, cx);
        Ok(())
    }

    pub(super) fn refuse(
        &mut self,
        exception: &Exception,
        cause: MethodId,
        link: &mut Link,
        cx: &mut Context,
    ) {
        let (number, text) = (self.addr.number, exception.reply_text());
        // Clients probe with passive declares, so a 404 is no news.
        if exception.code != ReplyCode::NotFound {
            tracing::warn!("closing channel {number} of {}: {text:?}", link.peer.remote);
        }
        // The client hears at once, and its next requests must not overtake these.
        self.release(link, cx).for_each(|(shard, command)| cx.outbox.send(shard, command));
        (self.state, self.waiting) = (State::Closing, None);
        let (reply_code, reply_text) = (exception.code as u16, text.as_bytes());
        let MethodId { class: class_id, method: method_id } = cause;
        link.output.method(number, &ChannelClose { reply_code, reply_text, class_id, method_id });
    }

    /// Its connection is ending.
    pub(super) fn end(&mut self, link: &mut Link, cx: &mut Context) {
        match self.state {
            State::Open => self.close(Then::Reply(Vec::new()), link, cx),
            _ => self.state = State::Closed,
        }
    }

    pub(super) fn close(&mut self, then: Then, link: &mut Link, cx: &mut Context) {
        let releases = self.release(link, cx);
        cx.outbox.send_paced(releases);
        self.state = State::Releasing;
        self.wait(then);
        self.finish_waiting(link, cx).expect("nothing refuses a release");
    }

    /// Returns a command for each queue that may know the channel, to say that it has ended.
    fn release(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
    ) -> impl ExactSizeIterator<Item = (ShardId, Command)> + use<> {
        self.finish_chore(link, cx);
        self.send_confirms(link);
        cx.counters.messages += self.all_counts();
        self.drop_staged(link, cx);
        self.reply_consumer = None;
        let mut queues: IdSet<QueueAddr> = self.unacked.clear(&mut cx.gauges).collect();
        if let Some(Waiting { then: Then::Get { queue, .. }, .. }) = &self.waiting {
            queues.insert(*queue);
        }
        let mut consumers = self.consumers.clear(link, &mut cx.gauges);
        for queue in queues {
            consumers.entry(queue).or_default();
        }
        self.unanswered += consumers.len();
        let addr = self.addr;
        consumers.into_iter().map(move |(queue, ids)| {
            let release = ToQueue::Ask(addr, Question::Release(ids));
            (queue.shard(), Command::Queue(queue.id(), release))
        })
    }
}
