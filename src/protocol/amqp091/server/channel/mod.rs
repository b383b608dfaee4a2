//! A channel: its frames become calls on a [`Session`], and that session's events become frames.

mod arrival;
mod assembly;
mod methods;
mod move_target;
mod publishes;
mod replies;

use self::publishes::Publishes;
use self::replies::Replies;
use super::input::{Fault, Parsed, unexpected_frame};
use super::log;
use super::shared::Shared;
use crate::base::error::Error;
use crate::base::ids::SessionAddr;
use crate::command::batcher::Input;
use crate::command::{Outcome, ToSession};
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, MethodId, ReplyCode};
use crate::session::{Context, Event, Pause, Reply, Session, Tags, client_events};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The client has asked to close it, and queues are taking back what it held.
    Releasing,
    /// The broker has sent `channel.close`, and discards all until the reply.
    AwaitingCloseOk,
    Closed,
}

pub(super) struct Channel {
    state: State,
    session: Session,
    publishes: Publishes,
    replies: Replies,
}

impl Channel {
    pub(super) fn new(addr: SessionAddr) -> Self {
        Self {
            state: State::Open,
            session: Session::new(addr),
            publishes: Publishes::default(),
            replies: Replies::new(addr.number),
        }
    }

    pub(super) fn session(&self) -> &Session {
        &self.session
    }

    /// Only for calls that give no event.
    pub(super) fn session_mut(&mut self) -> &mut Session {
        &mut self.session
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Acts on `frame`, which lies at `start`, and on as many of this channel's as follow it.
    pub(super) fn receive<'a>(
        &mut self,
        mut frame: Frame<'a>,
        input: &'a Input,
        start: usize,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<Parsed, Fault> {
        debug_assert!(cx.events.is_empty(), "another session's events were not taken");
        let mut at = start;
        let outcome = loop {
            match self.receive_frame(frame, input, at, shared, cx) {
                Ok(Parsed::Consumed(bytes)) => at += bytes,
                // The frame that could not be acted on begins the next attempt.
                Ok(_) if at > start => break Ok(Parsed::Consumed(at - start)),
                outcome => break outcome,
            }
            self.write_events(shared, cx);
            match Frame::parse(&input.bytes[at..], shared.negotiated.frame_max) {
                Ok(Some(next))
                    if next.channel == frame.channel
                        && !self.is_closed()
                        && !shared.is_behind_in_reading() =>
                {
                    frame = next
                }
                _ => break Ok(Parsed::Consumed(at - start)),
            }
        };
        self.session.send_gathered(input, &mut shared.client, cx);
        outcome.or_else(|exception| {
            self.fail(exception, shared, cx)?;
            Ok(Parsed::Consumed(at + frame.wire_bytes() - start))
        })
    }

    #[inline]
    fn receive_frame(
        &mut self,
        frame: Frame,
        input: &Input,
        at: usize,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<Parsed, Exception> {
        let consumed = Parsed::Consumed(frame.wire_bytes());
        if self.session.is_busy() || shared.client.is_migrating() {
            return Ok(Parsed::Paused(Pause::Reply));
        } else if self.state == State::AwaitingCloseOk {
            self.receive_while_closing(frame, shared);
            return Ok(consumed);
        } else if self.publishes.is_assembling() {
            return self.publishes.assemble(frame, &mut self.session, shared, cx);
        }
        self.replies.begin(MethodId::default());
        let (id, fields) = match frame.kind {
            frame::METHOD => MethodId::split(frame.payload)?,
            frame::HEADER | frame::BODY => {
                return Err(ReplyCode::UnexpectedFrame
                    .because("expected method frame, got non method frame instead"));
            }
            _ => return Err(unexpected_frame(frame)),
        };
        self.replies.begin(id);
        // The two methods that come by the million go round the table of all methods.
        match id {
            BasicPublish::ID => {
                self.publishes.receive(frame, input, at, &mut self.session, shared, cx)
            }
            BasicAck::ID => {
                let BasicAck { delivery_tag: last, multiple } = BasicAck::decode(fields)?;
                self.session.settle(
                    Tags { last, multiple },
                    Outcome::Accept,
                    input,
                    &mut shared.client,
                    cx,
                )?;
                Ok(consumed)
            }
            _ => {
                let method = Method::decode(frame.payload)?;
                if methods::must_migrate_first(&method, &self.replies, &mut shared.client, cx) {
                    return Ok(Parsed::Paused(Pause::Reply));
                }
                if let Method::BasicConsume(_) = method
                    && let Err(pause) = client_events::admit(cx)
                {
                    return Ok(Parsed::Paused(pause));
                }
                if let Method::ChannelClose(_) = method {
                    self.session.send_gathered(input, &mut shared.client, cx);
                    self.release(shared, cx);
                } else {
                    methods::call(method, input, &mut self.session, &mut self.replies, shared, cx)?;
                }
                Ok(consumed)
            }
        }
    }

    fn receive_while_closing(&mut self, frame: Frame, shared: &mut Shared) {
        match (frame.kind, MethodId::split(frame.payload)) {
            (frame::METHOD, Ok((ChannelClose::ID, _))) => {
                shared.output.method(frame.channel, &ChannelCloseOk {})
            }
            (frame::METHOD, Ok((ChannelCloseOk::ID, _))) => {}
            _ => return,
        }
        self.state = State::Closed;
    }

    #[inline]
    pub(super) fn handle(
        &mut self,
        command: ToSession,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        debug_assert!(cx.events.is_empty(), "another session's events were not taken");
        let outcome = self.session.handle(command, &mut shared.client, cx);
        self.write_events(shared, cx);
        outcome.or_else(|error| self.fail(error.into(), shared, cx))
    }

    /// Follows every call on the session.
    #[inline(always)]
    fn write_events(&mut self, shared: &mut Shared, cx: &mut Context) {
        if !cx.events.is_empty() {
            self.write_each_event(shared, cx);
        }
    }

    fn write_each_event(&mut self, shared: &mut Shared, cx: &mut Context) {
        while let Some(event) = cx.events.pop_front() {
            if let Event::Reply(Reply::Closed) = event {
                self.state = State::Closed;
            }
            self.replies.write(event, self.session.is_busy(), shared);
        }
    }

    pub(super) fn send_confirms(&mut self, shared: &mut Shared, cx: &mut Context) {
        self.session.poll_confirms(cx);
        self.write_events(shared, cx);
    }

    pub(super) fn check_timeouts(&mut self, shared: &mut Shared, cx: &mut Context) {
        if let Err(error) = self.session.check_timeouts(cx.now_ms) {
            self.refuse(error, MethodId::default(), shared, cx);
        }
    }

    /// Returns whether it is closed, as a consumer may no longer read its queue.
    pub(super) fn recheck_rights(&mut self, shared: &mut Shared, cx: &mut Context) -> bool {
        let refusal = self.session.check_rights(&shared.client, cx).err();
        refusal.map(|error| self.refuse(error, BasicConsume::ID, shared, cx)).is_some()
    }

    /// Closes the channel for a soft exception, and hands a hard one to the connection.
    fn fail(
        &mut self,
        exception: Exception,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        self.write_events(shared, cx);
        let cause = self.replies.method();
        if exception.code.is_hard() {
            return Err(Fault { exception, cause });
        }
        self.close_with(&exception, cause, shared, cx);
        Ok(())
    }

    fn refuse(&mut self, error: Error, cause: MethodId, shared: &mut Shared, cx: &mut Context) {
        self.close_with(&error.into(), cause, shared, cx);
    }

    fn close_with(
        &mut self,
        exception: &Exception,
        cause: MethodId,
        shared: &mut Shared,
        cx: &mut Context,
    ) {
        let number = self.session.addr().number;
        log::closing_channel(shared, number, exception);
        self.publishes.drop_unfinished(&mut shared.client, cx);
        self.session.abort(&mut shared.client, cx);
        self.write_events(shared, cx);
        self.state = State::AwaitingCloseOk;
        let (text, reply_code) = (exception.reply_text(), exception.code as u16);
        let MethodId { class: class_id, method: method_id } = cause;
        shared.output.method(
            number,
            &ChannelClose { reply_code, reply_text: text.as_bytes(), class_id, method_id },
        );
    }

    /// Its connection is ending, so it gets no `channel.close-ok`.
    pub(super) fn end(&mut self, shared: &mut Shared, cx: &mut Context) {
        if self.state != State::Open {
            self.state = State::Closed;
            return;
        }
        self.replies.begin(MethodId::default());
        self.release(shared, cx);
        self.write_events(shared, cx);
    }

    fn release(&mut self, shared: &mut Shared, cx: &mut Context) {
        self.publishes.drop_unfinished(&mut shared.client, cx);
        self.session.close(&mut shared.client, cx);
        self.state = State::Releasing;
    }
}
