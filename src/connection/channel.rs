//! A channel: its life, and the one synchronous method that it may be waiting on.

use super::confirms::Confirms;
use super::consume::Consumers;
use super::declare::Declaring;
use super::prefetch::SharedPrefetch;
use super::publish::Publishing;
use super::reply_to::ReplyConsumer;
use super::transaction::Transaction;
use super::unacked::Unacked;
use super::{Context, Fault, Link, unexpected_frame};
use crate::amqp::frame::{self, Frame};
use crate::amqp::method::*;
use crate::amqp::{Exception, Method, MethodId, ReplyCode};
use crate::config::UNSENT_REPLIES_MAX_BYTES;
use crate::connection::Pause;
use crate::ids::{ChannelAddr, ConsumerId, IdSet, Name, QueueAddr};
use crate::letter::{
    Answer, Outcome, Question, Request, Settlement, ToCatalog, ToChannel, ToQueue,
};
use crate::sorter::Input;
use crate::stats::Counts;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The broker has sent `channel.close`, and discards all until the answer.
    Closing,
    /// Queues are letting go of what it had.
    Releasing,
    Closed,
}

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
    pub(super) fn reply(channel: ChannelAddr, method: &impl Encode, no_wait: bool) -> Self {
        let mut frames = Vec::new();
        if !no_wait {
            method.encode(channel.number, &mut frames);
        }
        Self::Reply(frames)
    }
}

struct Waiting {
    then: Then,
    /// The last answer that said more than "done".
    answer: Answer,
}

pub(super) struct Channel {
    pub addr: ChannelAddr,
    state: State,
    /// The method that is being carried out, for the `channel.close` that would refuse it.
    method: MethodId,
    waiting: Option<Waiting>,
    /// How many answers are to come.
    unanswered: usize,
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
    /// The settlement that the next may extend, so that a row of acks travels as one letter.
    pub settling: Option<(QueueAddr, Settlement)>,
}

impl Channel {
    pub(super) fn new(addr: ChannelAddr) -> Self {
        Self {
            addr,
            state: State::Open,
            method: MethodId::default(),
            waiting: None,
            unanswered: 0,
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

    pub(super) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Acts on the frames from `at` that are this channel's, as far as it can.
    pub(super) fn receive(
        &mut self,
        input: &Input,
        at: &mut usize,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        let outcome = self.frames(input, at, link, cx);
        self.send_gathered(input, link, cx);
        outcome.or_else(|exception| self.fail(exception, link, cx))
    }

    fn frames(
        &mut self,
        input: &Input,
        at: &mut usize,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        // A frame that cannot be delimited is left for the connection to refuse.
        while let Ok(Some(frame)) = Frame::parse(&input.bytes[*at..], link.session.frame_max)
            && frame.channel == self.addr.number
            && self.state != State::Closed
            && link.output.unsent_reply_bytes() <= UNSENT_REPLIES_MAX_BYTES
        {
            if self.waiting.is_some() {
                link.flow.pause = Some(Pause::Answer);
                break;
            }
            let before = *at;
            if self.state == State::Closing {
                *at += frame.wire_bytes();
                self.closing_frame(frame, link);
            } else if self.publishing.is_assembling() {
                self.method = BasicPublish::ID;
                self.assemble(frame, at, link, cx)?;
            } else {
                self.frame(frame, input, at, link, cx)?;
            }
            if *at == before || link.flow.pause.is_some() {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn frame(
        &mut self,
        frame: Frame,
        input: &Input,
        at: &mut usize,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let start = std::mem::replace(at, *at + frame.wire_bytes());
        self.method = MethodId::default();
        let fields;
        (self.method, fields) = match frame.kind {
            frame::METHOD => MethodId::split(frame.payload)?,
            frame::HEADER | frame::BODY => {
                let reason = "expected method frame, got non method frame instead";
                return Err(ReplyCode::UnexpectedFrame.because(reason));
            }
            _ => return Err(unexpected_frame(frame)),
        };
        // The two methods that come by the million go round the table of all methods.
        match self.method {
            BasicPublish::ID => {
                *at = start;
                self.publishes(input, at, link, cx)
            }
            BasicAck::ID => {
                let BasicAck { delivery_tag, multiple } = BasicAck::decode(fields)?;
                self.settle(delivery_tag, multiple, Outcome::Ack, cx)
            }
            _ => self.method(Method::decode(frame.payload)?, input, link, cx),
        }
    }

    fn method(
        &mut self,
        method: Method,
        input: &Input,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let number = self.addr.number;
        let rejected =
            |requeue, failed| if requeue { Outcome::Requeue { failed } } else { Outcome::Discard };
        match method {
            Method::BasicNack(it) => {
                return self.settle(it.delivery_tag, it.multiple, rejected(it.requeue, false), cx);
            }
            Method::BasicReject(it) => {
                return self.settle(it.delivery_tag, false, rejected(it.requeue, true), cx);
            }
            // Any other request must travel behind the publishes and settlements before it.
            _ => self.send_gathered(input, link, cx),
        }
        match method {
            Method::ExchangeDeclare(it) => self.declare_exchange(it, link, cx)?,
            Method::ExchangeDelete(it) => self.delete_exchange(it, link, cx)?,
            Method::ExchangeBind(_)
            | Method::ExchangeUnbind(_)
            | Method::QueueBind(_)
            | Method::QueueUnbind(_) => {
                self.rebind(method, link, cx)?;
            }
            Method::QueueDeclare(it) => self.declare_queue(it, link, cx)?,
            Method::QueuePurge(it) => self.purge(it, link, cx)?,
            Method::QueueDelete(it) => self.delete_queue(it, link, cx)?,
            Method::BasicQos(it) => self.qos(it, link, cx)?,
            Method::BasicConsume(it) => self.consume(it, link, cx)?,
            Method::BasicCancel(it) => self.cancel(it, link, cx),
            Method::BasicGet(it) => self.get(it, link, cx)?,
            Method::BasicRecoverAsync(it) => self.recover(it.requeue, cx)?,
            Method::BasicRecover(it) => {
                self.recover(it.requeue, cx)?;
                link.output.method(number, &BasicRecoverOk {});
            }
            Method::ConfirmSelect(it) => self.select_confirms(it, link)?,
            Method::TxSelect(_) => self.select_transactions(link)?,
            Method::TxCommit(_) => self.commit(link, cx)?,
            Method::TxRollback(_) => self.roll_back(link, cx)?,
            Method::ChannelFlow(ChannelFlow { active: true }) => {
                link.output.method(number, &ChannelFlowOk { active: true });
            }
            Method::ChannelFlow(_) => return Err(ReplyCode::NotImplemented.because("active=false")),
            Method::AccessRequest(_) => link.output.method(number, &AccessRequestOk { ticket: 1 }),
            // Some clients answer the broker's own cancel, though it asks for no answer.
            Method::BasicCancelOk(_) => {}
            Method::ChannelClose(_) => {
                self.close(Then::reply(self.addr, &ChannelCloseOk {}, false), link, cx)
            }
            Method::ChannelOpen(_) => {
                return Err(ReplyCode::ChannelError.because("second 'channel.open' seen"));
            }
            _ => {
                let reason = format!("unexpected method {} on channel {number}", method.name());
                return Err(ReplyCode::CommandInvalid.because(reason));
            }
        }
        Ok(())
    }

    fn closing_frame(&mut self, frame: Frame, link: &mut Link) {
        match MethodId::split(frame.payload)
            .map(|(id, _)| id)
            .ok()
            .filter(|_| frame.kind == frame::METHOD)
        {
            Some(ChannelClose::ID) => link.output.method(self.addr.number, &ChannelCloseOk {}),
            Some(ChannelCloseOk::ID) => {}
            _ => return,
        }
        self.state = State::Closed;
    }

    fn send_gathered(&mut self, input: &Input, link: &mut Link, cx: &mut Context) {
        self.send_runs(input, link, cx);
        self.send_settlements(cx);
    }

    pub(super) fn wait(&mut self, then: Then) {
        self.waiting = Some(Waiting { then, answer: Answer::Done });
    }

    pub(super) fn expect_answer(&mut self) {
        self.unanswered += 1;
    }

    pub(super) fn ask(&mut self, queue: QueueAddr, question: Question, cx: &mut Context) {
        self.expect_answer();
        cx.post.to_queue(queue, ToQueue::Ask(self.addr, question));
    }

    pub(super) fn request(&mut self, request: Request, cx: &mut Context) {
        self.expect_answer();
        cx.post.catalog.push(ToCatalog::Request(Some(self.addr), request));
    }

    pub(super) fn handle(
        &mut self,
        letter: ToChannel,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        match letter {
            ToChannel::Answer(answer) => {
                return self
                    .answered(answer, link, cx)
                    .or_else(|refusal| self.fail(refusal, link, cx));
            }
            ToChannel::Probe { secret, asker } => self.probed(secret, asker, cx),
            _ if self.state != State::Open => {}
            ToChannel::Deliver(id, delivery) => self.deliver(id, delivery, link, cx),
            ToChannel::Cancelled(id) => self.cancelled(id, link, cx),
            ToChannel::Want(id, count) => self.wanted(id, count, cx),
            ToChannel::Spent(count) => self.spent(count, cx),
            ToChannel::Receipt(receipt) if self.transaction.is_some() => {
                let outcome = self.answered(super::transaction::answer_for(&receipt), link, cx);
                return outcome.or_else(|refusal| self.fail(refusal, link, cx));
            }
            ToChannel::Receipt(receipt) => self.confirmed(receipt, link),
        }
        Ok(())
    }

    fn answered(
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
            (_, Answer::Refused(refusal)) => return Err(refusal),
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
        self.release(link, cx);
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

    fn close(&mut self, then: Then, link: &mut Link, cx: &mut Context) {
        self.release(link, cx);
        self.state = State::Releasing;
        self.wait(then);
        self.finish_waiting(link, cx).expect("nothing refuses a release");
    }

    /// Tells each queue that may know the channel that it has ended.
    fn release(&mut self, link: &mut Link, cx: &mut Context) {
        self.send_confirms(link);
        cx.counters.messages += self.all_counts();
        self.drop_staged(link, cx);
        self.reply_consumer = None;
        let mut queues: IdSet<QueueAddr> = self.unacked.clear(&mut cx.gauges).collect();
        if let Some(Waiting { then: Then::Get { queue, .. }, .. }) = &self.waiting {
            queues.insert(*queue);
        }
        let mut consumers = self.consumers.clear(&mut cx.gauges);
        for queue in queues {
            consumers.entry(queue).or_default();
        }
        for (queue, ids) in consumers {
            self.ask(queue, Question::Release(ids), cx);
        }
    }
}

/// A count as a method's field holds it.
pub(super) fn wire_count(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
