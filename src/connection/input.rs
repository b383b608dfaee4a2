//! A connection's input: cutting it into frames, and acting on those that are for no open channel.

use bytes::Buf;

use super::seat::Wish;
use super::{Connection, Context, Fault, Pause, State};
use crate::command::batcher::Input;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, MethodId, PROTOCOL_HEADER, ReplyCode};

impl Connection {
    /// What the next input must begin with.
    pub fn unparsed(&self) -> &[u8] {
        &self.unparsed.bytes
    }

    /// Acts on [`Connection::unparsed`] and the bytes that followed it, given as one.
    pub fn receive(&mut self, input: &Input, cx: &mut Context) {
        self.heartbeat.note_received();
        let used = self.parse(input, cx);
        // The rest is copied, so that an idle connection pins no read buffer.
        let bytes = bytes::Bytes::copy_from_slice(&input.bytes[used..]);
        self.unparsed = Input { pinned_bytes: bytes.len(), bytes };
    }

    /// Goes on parsing, if what it was waiting for has happened.
    pub fn resume(&mut self, cx: &mut Context) {
        if self.pause().is_some() {
            let mut input = std::mem::take(&mut self.unparsed);
            input.bytes.advance(self.parse(&input, cx));
            if !input.bytes.is_empty() {
                self.unparsed = input;
            }
        }
    }

    /// Counts a frame that is still arriving as staged, and pauses if there is no room for more.
    /// What waits for the broker is not the client's doing, and goes by itself.
    pub(super) fn stage_unparsed(&mut self, cx: &mut Context) {
        let is_arriving =
            self.state == State::Open && matches!(self.pause(), None | Some(Pause::Staging));
        let bytes = if is_arriving { self.unparsed.bytes.len() } else { 0 };
        match std::mem::replace(&mut self.staged_input_bytes, bytes) {
            before if before > bytes => self.link.unstage(before - bytes, cx),
            before => self.link.stage(bytes - before, cx),
        }
        if bytes > 0 && self.pause().is_none() {
            self.link.may_stage(cx);
        }
    }

    /// Returns how many bytes it has used.
    fn parse(&mut self, input: &Input, cx: &mut Context) -> usize {
        self.link.flow.pause = None;
        let mut at = 0;
        while self.link.flow.pause.is_none() && at < input.bytes.len() {
            let before = at;
            match self.step(input, &mut at, cx) {
                Ok(()) if at == before => break,
                Ok(()) => {}
                Err(fault) => {
                    self.fail(fault, cx);
                    // A frame that could not even be delimited leaves nothing after it readable.
                    if at == before && self.state != State::Finished {
                        self.part_soon();
                    }
                }
            }
        }
        if matches!(self.state, State::Finished | State::Dead) { input.bytes.len() } else { at }
    }

    /// Acts on the frame at `at`, and on those of the same channel that follow it.
    fn step(&mut self, input: &Input, at: &mut usize, cx: &mut Context) -> Result<(), Fault> {
        let rest = &input.bytes[*at..];
        match self.state {
            State::Finished | State::Dead => return Ok(()),
            State::Parting => {
                *at = input.bytes.len();
                return Ok(());
            }
            _ if self.seating.asked.is_some() || self.is_moving() || self.is_login_delayed() => {
                self.link.flow.pause = Some(Pause::Answer);
                return Ok(());
            }
            State::AwaitingHeader => {
                if let Some(header) = rest.first_chunk() {
                    *at += PROTOCOL_HEADER.len();
                    self.greet(header, cx);
                }
                return Ok(());
            }
            _ => {}
        }
        let Some(frame) = Frame::parse(rest, self.link.session.frame_max)? else { return Ok(()) };
        if self.state == State::Open {
            if self.link.output.unsent_reply_bytes() > self.link.footprint.unsent_max_bytes()
                && (frame.kind, frame.channel) != (frame::HEARTBEAT, 0)
            {
                self.link.flow.pause = Some(Pause::Output);
                return Ok(());
            }
            if let Some(channel) = self.channels.get_mut(&frame.channel) {
                let outcome = channel.receive(input, at, &mut self.link, cx);
                self.reap(frame.channel);
                return outcome;
            }
            if frame.channel == 0
                && frame.kind == frame::METHOD
                && self.channels.values().any(|it| it.is_waiting())
            {
                self.link.flow.pause = Some(Pause::Answer);
                return Ok(());
            }
        }
        *at += frame.wire_bytes();
        self.handle_frame(frame, cx)
    }

    /// A frame that is for no open channel.
    fn handle_frame(&mut self, frame: Frame, cx: &mut Context) -> Result<(), Fault> {
        let is_ending = matches!(self.state, State::Releasing | State::Closing);
        match frame.kind {
            frame::METHOD if frame.channel == 0 || !is_ending => {}
            _ if is_ending => return Ok(()),
            frame::HEARTBEAT if frame.channel == 0 => return Ok(()),
            frame::HEADER | frame::BODY if self.stragglers.are_expected(frame.channel) => {
                return Ok(());
            }
            frame::HEADER | frame::BODY if frame.channel != 0 => return Err(expected_open().into()),
            _ => return Err(unexpected_frame(frame).into()),
        }
        let (id, _) = MethodId::split(frame.payload)?;
        let outcome = match (Method::decode(frame.payload)?, frame.channel, self.state) {
            (Method::ConnectionClose(_) | Method::ConnectionCloseOk(_), 0, State::Closing) => {
                if id == ConnectionClose::ID {
                    self.link.output.method(0, &ConnectionCloseOk {});
                }
                self.enter(State::Finished);
                Ok(())
            }
            _ if is_ending => Ok(()),
            (Method::ConnectionClose(close), 0, _) => {
                self.log_goodbye(&close);
                self.enter(State::Releasing);
                self.release(cx);
                self.finish_release();
                Ok(())
            }
            (method, 0, State::Open) => self.connection_method(method),
            (method, number, State::Open) => self.open_channel(method, number, cx),
            (method, number, _) => self.handshake(method, number, cx),
        };
        outcome.map_err(|exception| Fault(exception, id))
    }

    fn connection_method(&mut self, method: Method) -> Result<(), Exception> {
        match method {
            // A password is checked once, at login. RabbitMQ's own user store ignores this too.
            Method::ConnectionUpdateSecret(_) => {
                self.link.output.method(0, &ConnectionUpdateSecretOk {})
            }
            Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_) => {}
            other => {
                let reason =
                    format!("unexpected method {} in connection state running", other.name());
                return Err(ReplyCode::ChannelError.because(reason));
            }
        }
        Ok(())
    }

    fn open_channel(
        &mut self,
        method: Method,
        number: u16,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let limit = self.link.session.channel_max;
        match method {
            Method::ChannelOpen(_) if self.channels.len() >= limit.into() => {
                return Err(ReplyCode::NotAllowed.because(format_args!(
                    "number of channels opened ({limit}) has reached the negotiated channel_max ({limit})"
                )));
            }
            Method::ChannelOpen(_) => {
                self.link.check_room("channel", cx)?;
                self.wish(Wish::Channel(number), cx);
            }
            // The end of two closes that crossed.
            Method::ChannelCloseOk(_) => {}
            _ if !self.stragglers.are_expected(number) => return Err(expected_open()),
            Method::ChannelClose(_) => self.link.output.method(number, &ChannelCloseOk {}),
            _ => {}
        }
        Ok(())
    }
}

fn expected_open() -> Exception {
    ReplyCode::ChannelError.because("expected 'channel.open'")
}

pub(super) fn unexpected_frame(frame: Frame) -> Exception {
    let code = match frame.kind {
        frame::METHOD | frame::HEADER | frame::BODY | frame::HEARTBEAT => {
            ReplyCode::UnexpectedFrame
        }
        _ => ReplyCode::FrameError,
    };
    code.because(format_args!("frame of type {} on channel {}", frame.kind, frame.channel))
}
