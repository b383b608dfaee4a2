//! The frames of an open channel, and which part of it each method goes to.

use super::channel::{Channel, State};
use super::input::unexpected_frame;
use super::unacked::Tags;
use super::waiting::Then;
use super::{Context, Fault, Link};
use crate::command::Outcome;
use crate::command::batcher::Input;
use crate::connection::Pause;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, MethodId, ReplyCode};

impl Channel {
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
            && link.output.unsent_reply_bytes() <= link.footprint.unsent_max_bytes()
        {
            if self.waiting.is_some() || link.moving.is_under_way() {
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
                if !cx.batcher.is_empty() {
                    self.send_batches_before(
                        Tags { last: delivery_tag, multiple },
                        input,
                        link,
                        cx,
                    );
                }
                self.settle(delivery_tag, multiple, Outcome::Accept, cx)
            }
            _ => match Method::decode(frame.payload)? {
                method if self.moves_first(&method, link, cx) => {
                    *at = start;
                    Ok(())
                }
                method => self.method(method, input, link, cx),
            },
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
            |requeue, failed| if requeue { Outcome::Release { failed } } else { Outcome::Reject };
        match method {
            // What comes back counts against a length limit, so it keeps its place among publishes.
            Method::BasicNack(it) => {
                self.send_batches(input, link, cx);
                return self.settle(it.delivery_tag, it.multiple, rejected(it.requeue, false), cx);
            }
            Method::BasicReject(it) => {
                self.send_batches(input, link, cx);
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
            Method::BasicRecoverAsync(it) => self.recover(it.requeue, true, link, cx)?,
            Method::BasicRecover(it) => self.recover(it.requeue, false, link, cx)?,
            Method::ConfirmSelect(it) => self.select_confirms(it, link)?,
            Method::TxSelect(_) => self.select_transactions(link)?,
            Method::TxCommit(_) => self.commit(link, cx)?,
            Method::TxRollback(_) => self.roll_back(link, cx)?,
            Method::ChannelFlow(ChannelFlow { active: true }) => {
                link.output.method(number, &ChannelFlowOk { active: true });
            }
            Method::ChannelFlow(_) => return Err(ReplyCode::NotImplemented.because("active=false")),
            Method::AccessRequest(_) => {
                link.output.method(number, &AccessRequestOk { sync_point: 1 })
            }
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

    /// An ack lets its queue deliver, and so makes room in it. It keeps its place among the
    /// publishes to that queue. Those to others stay in their batches.
    #[inline(never)]
    fn send_batches_before(&mut self, ack: Tags, input: &Input, link: &mut Link, cx: &mut Context) {
        if self.unacked.queues(ack).any(|queue| cx.batcher.has_batch_for(queue)) {
            self.send_batches(input, link, cx);
        }
    }

    fn send_gathered(&mut self, input: &Input, link: &mut Link, cx: &mut Context) {
        self.send_batches(input, link, cx);
        self.send_settlements(cx);
    }
}
