//! `basic.publish` and its content frames.
//!
//! A message that lies in the input as one method, one header and at most one body frame is kept
//! just as it was read, with no copy. Any other is put together by an [`Assembly`].

use super::arrival::{Arrival, are_alike, arrival};
use super::assembly::{Assembly, decode_publish, method_in};
use super::move_target::MoveTarget;
use crate::command::batcher::{BatchId, Frames, Input};
use crate::message::Message;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::method::BasicPublish;
use crate::protocol::amqp091::codec::{Exception, MethodId};
use crate::protocol::amqp091::server::input::Parsed;
use crate::protocol::amqp091::server::shared::Shared;
use crate::session::{Client, Context, Session};

#[derive(Default)]
pub(super) struct Publishes {
    assembly: Option<Box<Assembly>>,
    move_target: MoveTarget,
}

/// The frame at the start of `bytes`, if it is a publish on this channel.
#[inline(always)]
fn next_publish(bytes: &[u8], channel: u16, frame_max: usize) -> Option<Frame<'_>> {
    let frame = Frame::parse(bytes, frame_max).ok()??;
    let is_publish = matches!(MethodId::split(frame.payload), Ok((BasicPublish::ID, _)));
    (is_publish && (frame.kind, frame.channel) == (frame::METHOD, channel)).then_some(frame)
}

impl Publishes {
    #[inline]
    pub(super) fn is_assembling(&self) -> bool {
        self.assembly.is_some()
    }

    /// Takes the publishes that lie in a row from `start`, where their first `method` is.
    ///
    /// A message that differs from the last only in its body passes the same checks and goes the
    /// same way, so it joins that one's batch without being routed.
    pub(super) fn receive<'a>(
        &mut self,
        mut method: Frame<'a>,
        input: &'a Input,
        start: usize,
        session: &mut Session,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<Parsed, Exception> {
        let flow = &shared.client.flow;
        let admitted =
            session.admit_by_quota(&shared.client, cx).and_then(|()| flow.admit_publish(cx));
        let admitted = admitted.and_then(|()| {
            if session.is_transactional() { flow.admit_staging(cx) } else { Ok(()) }
        });
        if let Err(pause) = admitted {
            return Ok(Parsed::Paused(pause));
        }
        session.begin_publishing(cx);
        let (frame_max, message_max_bytes) =
            (shared.negotiated.frame_max, cx.settings.message_max_bytes);
        let (mut at, mut last): (_, Option<(&[u8], BatchId)>) = (start, None);
        loop {
            let rest = &input.bytes[at..];
            let (frame_bytes, head, body_bytes) =
                match arrival(rest, method, frame_max, message_max_bytes) {
                    Arrival::Whole { frame_bytes, head_bytes, body_bytes } => {
                        (frame_bytes, &rest[..head_bytes], body_bytes)
                    }
                    _ if at > start => break,
                    Arrival::Partial => return Ok(Parsed::NeedMore),
                    Arrival::Scattered => {
                        return self.begin_assembly(
                            &rest[..method.wire_bytes()],
                            &mut shared.client,
                            cx,
                        );
                    }
                };
            let batch = match last {
                Some((other, batch)) if are_alike(head, other, method.wire_bytes()) => batch,
                _ if shared.client.flow.admit_routing().is_err() => break,
                _ => match self.route(method, &rest[..frame_bytes], session, shared, cx) {
                    Ok(Some(batch)) => last.insert((head, batch)).1,
                    Ok(None) => return Ok(Parsed::Consumed(at + frame_bytes - start)),
                    // It begins the next row, and fails there.
                    Err(_) if at > start => break,
                    Err(refusal) => return Err(refusal),
                },
            };
            session.add(batch, Frames::Read(at..at + frame_bytes), body_bytes, cx);
            at += frame_bytes;
            let Some(next) = next_publish(&input.bytes[at..], method.channel, frame_max) else {
                break;
            };
            method = next;
        }
        Ok(Parsed::Consumed(at - start))
    }

    /// As [`Session::route`], for the frames of a whole message.
    #[inline(always)]
    fn route(
        &mut self,
        method: Frame,
        frames: &[u8],
        session: &mut Session,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<Option<BatchId>, Exception> {
        let publish = decode_publish(method)?;
        let message = Message::first_of(frames).expect("the frames are a whole message");
        if publish.immediate {
            return self
                .move_target
                .publish(message, session, &mut shared.client, cx)
                .map(|()| None);
        }
        Ok(session.route(message, publish.mandatory, &mut shared.client, cx)?)
    }

    fn begin_assembly(
        &mut self,
        method: &[u8],
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Parsed, Exception> {
        self.assembly = Some(Assembly::begin(method)?.into());
        client.flow.stage(method.len(), &mut cx.gauges);
        Ok(Parsed::Consumed(method.len()))
    }

    /// Takes the next frame while it [`Publishes::is_assembling`].
    pub(super) fn assemble(
        &mut self,
        frame: Frame,
        session: &mut Session,
        shared: &mut Shared,
        cx: &mut Context,
    ) -> Result<Parsed, Exception> {
        let (assembly, flow) =
            (self.assembly.as_mut().expect("it is assembling"), &mut shared.client.flow);
        if let Err(pause) = flow.admit_routing().and_then(|()| flow.admit_staging(cx)) {
            return Ok(Parsed::Paused(pause));
        }
        let before = assembly.bytes();
        assembly.add(frame, cx.settings.message_max_bytes)?;
        flow.stage(assembly.bytes() - before, &mut cx.gauges);
        match self.assembly.take_if(|it| it.is_whole()) {
            None => flow.check_staged(cx)?,
            Some(whole) => {
                flow.unstage(whole.bytes(), &mut cx.gauges);
                let (body_bytes, frames) = (whole.body_bytes(), whole.into_frames());
                if let Some(batch) = self.route(method_in(&frames), &frames, session, shared, cx)? {
                    session.add(batch, Frames::Owned(frames), body_bytes, cx);
                }
            }
        }
        Ok(Parsed::Consumed(frame.wire_bytes()))
    }

    pub(super) fn drop_unfinished(&mut self, client: &mut Client, cx: &mut Context) {
        let bytes = self.assembly.take().map_or(0, |assembly| assembly.bytes());
        client.flow.unstage(bytes, &mut cx.gauges);
    }
}
