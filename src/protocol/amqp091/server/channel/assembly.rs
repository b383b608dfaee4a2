//! Putting together a message that comes in several body frames, or between other frames.
//!
//! Memory follows the bytes that have come, never the size that was declared.

use crate::message::frame::{self, ContentHeader, Frame};
use crate::protocol::amqp091::codec::method::BasicPublish;
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};

use crate::session::check_size;

/// The frames of a message so far, in the form in which it is kept.
pub(super) struct Assembly {
    frames: Vec<u8>,
    /// Known once the header has come.
    body: Option<Body>,
}

#[derive(Clone, Copy)]
struct Body {
    bytes: usize,
    missing: usize,
}

/// The frame that a message's frames begin with.
pub(super) fn method_in(frames: &[u8]) -> Frame<'_> {
    Frame::parse(frames, usize::MAX).ok().flatten().expect("it has been parsed before")
}

#[inline]
pub(super) fn decode_publish(method: Frame) -> Result<BasicPublish, Exception> {
    Ok(BasicPublish::decode(MethodId::split(method.payload)?.1)?)
}

impl Assembly {
    pub(super) fn begin(method: &[u8]) -> Result<Self, Exception> {
        decode_publish(method_in(method))?;
        Ok(Self { frames: method.to_vec(), body: None })
    }

    pub(super) fn bytes(&self) -> usize {
        self.frames.len()
    }

    pub(super) fn body_bytes(&self) -> usize {
        self.body.map_or(0, |body| body.bytes)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.body.is_some_and(|body| body.missing == 0)
    }

    pub(super) fn into_frames(self) -> Vec<u8> {
        assert!(self.is_whole());
        self.frames
    }

    fn add_header(&mut self, frame: Frame, message_max_bytes: usize) -> Result<(), Exception> {
        let header = ContentHeader::decode(frame.payload)?;
        if header.class != frame::BASIC_CLASS {
            return Err(ReplyCode::UnexpectedFrame.because(format_args!(
                "expected content header for class 60, got one for class {} instead",
                header.class
            )));
        }
        check_size(header.body_bytes, message_max_bytes)?;
        let body_bytes = header.body_bytes as usize;
        frame::write(&mut self.frames, frame::HEADER, 0, |out| {
            out.extend_from_slice(frame.payload)
        });
        if body_bytes > 0 {
            self.frames.extend_from_slice(&frame::head(frame::BODY, 0, body_bytes));
        }
        self.body = Some(Body { bytes: body_bytes, missing: body_bytes });
        Ok(())
    }

    pub(super) fn add(&mut self, frame: Frame, message_max_bytes: usize) -> Result<(), Exception> {
        let expected = match (&mut self.body, frame.kind) {
            (None, frame::HEADER) => return self.add_header(frame, message_max_bytes),
            (Some(Body { missing, .. }), frame::BODY) => {
                let part = frame.payload;
                if self.frames.capacity() - self.frames.len() <= part.len() {
                    self.frames
                        .reserve_exact((*missing + 1).min(4 * (self.frames.len() + part.len())));
                }
                *missing = missing.checked_sub(part.len()).ok_or_else(|| {
                    ReplyCode::FrameError.because("the body is longer than its header declared")
                })?;
                self.frames.extend_from_slice(part);
                self.frames.extend((*missing == 0).then_some(frame::END));
                return Ok(());
            }
            (None, _) => "content header for class 60, got non content header",
            (Some(_), _) => "content body, got non content body",
        };
        Err(ReplyCode::UnexpectedFrame.because(format_args!("expected {expected} frame instead")))
    }
}
