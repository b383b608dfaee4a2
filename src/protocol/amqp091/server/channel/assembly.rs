//! Putting together a message that comes in several body frames, or between other frames.
//!
//! Memory follows the bytes that have come, never the size that was declared. A large message has
//! room set aside at its header, though, so that it need not stop halfway.

use bytes::Bytes;

use crate::base::lease::{Lease, leased};
use crate::message::frame::{self, ContentHeader, Frame, OVERHEAD_BYTES};
use crate::protocol::amqp091::codec::method::BasicPublish;
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};
use crate::protocol::amqp091::server::input::Parsed;
use crate::session::{Client, Context, Session, check_size};

/// The frames of a message so far, in the form in which it is kept.
pub(super) struct Assembly {
    frames: Vec<u8>,
    /// Known once the header has come.
    body: Option<Body>,
    /// Until it has this, all of `frames` are staged as small.
    room: Option<Room>,
}

#[derive(Clone, Copy)]
struct Body {
    bytes: usize,
    missing: usize,
}

struct Room {
    lease: Lease,
    bytes: usize,
}

/// A message whose last frame has come.
pub(super) enum Assembled {
    Small(Vec<u8>),
    /// It stays staged until `end_large` is called with `staged_bytes`.
    Large {
        frames: Bytes,
        staged_bytes: usize,
    },
}

/// The frame that a message's frames begin with.
pub(super) fn method_in(frames: &[u8]) -> Frame<'_> {
    Frame::parse(frames, usize::MAX).ok().flatten().expect("it has been parsed before")
}

#[inline]
pub(super) fn decode_publish(method: Frame) -> Result<BasicPublish, Exception> {
    Ok(BasicPublish::decode(MethodId::split(method.payload)?.1)?)
}

fn declared_bytes(header: Frame, cx: &Context) -> Result<usize, Exception> {
    let header = ContentHeader::decode(header.payload)?;
    if header.class != frame::BASIC_CLASS {
        return Err(ReplyCode::UnexpectedFrame.because(format_args!(
            "expected content header for class 60, got one for class {} instead",
            header.class
        )));
    }
    check_size(header.body_bytes, cx.settings.message_max_bytes)?;
    Ok(header.body_bytes as usize)
}

fn unexpected(expected: &str) -> Exception {
    ReplyCode::UnexpectedFrame.because(format_args!("expected {expected} frame instead"))
}

impl Assembly {
    pub(super) fn begin(
        method: &[u8],
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Self, Exception> {
        decode_publish(method_in(method))?;
        client.staging.begin_message();
        client.staging.stage(method.len(), &mut cx.gauges);
        Ok(Self { frames: method.to_vec(), body: None, room: None })
    }

    pub(super) fn body_bytes(&self) -> usize {
        self.body.map_or(0, |body| body.bytes)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.body.is_some_and(|body| body.missing == 0)
    }

    pub(super) fn finish(self, client: &mut Client, cx: &mut Context) -> Assembled {
        assert!(self.is_whole());
        client.staging.end_message();
        let Some(Room { lease, bytes }) = self.room else {
            client.staging.unstage(self.frames.len(), &mut cx.gauges);
            return Assembled::Small(self.frames);
        };
        Assembled::Large { frames: leased(self.frames, lease), staged_bytes: bytes }
    }

    pub(super) fn abandon(self, client: &mut Client, cx: &mut Context) {
        client.staging.end_message();
        match self.room {
            Some(room) => client.staging.end_large(room.bytes, &mut cx.gauges),
            None => client.staging.unstage(self.frames.len(), &mut cx.gauges),
        }
    }

    pub(super) fn add(
        &mut self,
        frame: Frame,
        session: &Session,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Parsed, Exception> {
        let (body, more_bytes) = match (self.body, frame.kind) {
            (None, frame::HEADER) => {
                let bytes = declared_bytes(frame, cx)?;
                (Body { bytes, missing: bytes }, frame.wire_bytes() + OVERHEAD_BYTES + bytes)
            }
            (Some(Body { bytes, missing: before }), frame::BODY) => {
                let missing = before.checked_sub(frame.payload.len()).ok_or_else(|| {
                    ReplyCode::FrameError.because("the body is longer than its header declared")
                })?;
                (Body { bytes, missing }, before + 1)
            }
            (None, _) => {
                return Err(unexpected("content header for class 60, got non content header"));
            }
            (Some(_), _) => return Err(unexpected("content body, got non content body")),
        };
        let (before, large_bytes) = (self.frames.len(), cx.budget.large_bytes);
        let is_large = before + more_bytes >= large_bytes;
        if self.room.is_none() {
            // Beside another large message, it gets its room only when it has shown its size.
            let admitted = if is_large
                && (!client.staging.is_receiving_large()
                    || before + frame.wire_bytes() >= large_bytes)
            {
                client.staging.check_room(more_bytes, cx)?;
                let bytes = before + more_bytes;
                client.staging.begin_large(bytes, cx).map(|lease| {
                    client.staging.unstage(before, &mut cx.gauges);
                    self.room = Some(Room { lease, bytes });
                })
            } else {
                client.staging.admit(cx)
            };
            if let Err(pause) = admitted {
                return Ok(Parsed::Paused(pause));
            }
        }
        match self.body.replace(body) {
            None => self.add_header(frame, is_large.then_some(session)),
            Some(_) => self.add_body(frame.payload, body.missing),
        }
        if self.room.is_some() {
            client.staging.note_progress(frame.wire_bytes());
        } else {
            client.staging.stage(self.frames.len() - before, &mut cx.gauges);
            client.staging.check_room(0, cx)?;
        }
        Ok(Parsed::Consumed(frame.wire_bytes()))
    }

    /// `rewriter` is given for a large message.
    fn add_header(&mut self, frame: Frame, rewriter: Option<&Session>) {
        frame::write(&mut self.frames, frame::HEADER, 0, |out| {
            out.extend_from_slice(frame.payload)
        });
        let body_bytes = self.body_bytes();
        rewriter.inspect(|session| session.rewrite_head(&mut self.frames, body_bytes));
        if body_bytes > 0 {
            self.frames.extend_from_slice(&frame::head(frame::BODY, 0, body_bytes));
        }
    }

    fn add_body(&mut self, part: &[u8], missing_bytes: usize) {
        if self.frames.capacity() - self.frames.len() <= part.len() {
            let (all_bytes, step_bytes) =
                (part.len() + missing_bytes + 1, 4 * (self.frames.len() + part.len()));
            let bytes = if self.room.is_some() { all_bytes } else { all_bytes.min(step_bytes) };
            self.frames.reserve_exact(bytes);
        }
        self.frames.extend_from_slice(part);
        self.frames.extend((missing_bytes == 0).then_some(frame::END));
    }
}
