//! Putting together a message that comes in several body frames, or between other frames.
//!
//! Memory follows the bytes that have come, never the size that was declared.

use super::channel::Channel;
use super::{Context, Link};
use crate::base::limits::MIB;
use crate::command::batcher::Frames;
use crate::message::frame::{self, ContentHeader, Frame, HEAD_BYTES};
use crate::protocol::amqp091::codec::method::BasicPublish;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

/// The frames of a message so far, in the form in which it is kept.
pub(super) struct Assembly {
    frames: Vec<u8>,
    method_bytes: usize,
    /// The size of the body and how much of it is to come, once the header has said so.
    body: Option<(usize, usize)>,
}

impl Assembly {
    fn add_header(&mut self, frame: Frame, message_max_bytes: usize) -> Result<(), Exception> {
        let header = ContentHeader::decode(frame.payload)?;
        if header.class != frame::BASIC_CLASS {
            return Err(ReplyCode::UnexpectedFrame.because(format_args!(
                "expected content header for class 60, got one for class {} instead",
                header.class
            )));
        }
        if header.body_bytes > message_max_bytes as u64 {
            return Err(ReplyCode::PreconditionFailed.because(format_args!(
                "message size {} is larger than configured max size {message_max_bytes}",
                header.body_bytes
            )));
        }
        let body_bytes = header.body_bytes as usize;
        frame::write(&mut self.frames, frame::HEADER, 0, |out| {
            out.extend_from_slice(frame.payload)
        });
        if body_bytes > 0 {
            self.frames.extend_from_slice(&frame::head(frame::BODY, 0, body_bytes));
        }
        self.body = Some((body_bytes, body_bytes));
        Ok(())
    }

    fn add(&mut self, frame: Frame, message_max_bytes: usize) -> Result<(), Exception> {
        let expected = match (&mut self.body, frame.kind) {
            (None, frame::HEADER) => return self.add_header(frame, message_max_bytes),
            (Some((_, missing)), frame::BODY) => {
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

    fn publish(&self) -> Result<BasicPublish<'_>, Exception> {
        Ok(BasicPublish::decode(&self.frames[HEAD_BYTES + 4..self.method_bytes - 1])?)
    }
}

impl Channel {
    pub(super) fn begin_assembly(
        &mut self,
        method: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let assembly = Assembly { frames: method.to_vec(), method_bytes: method.len(), body: None };
        assembly.publish()?;
        link.stage(method.len(), cx);
        self.publishing.assembly = Some(assembly.into());
        Ok(())
    }

    pub(super) fn assemble(
        &mut self,
        frame: Frame,
        at: &mut usize,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let Some(assembly) =
            self.publishing.assembly.as_mut().filter(|_| link.may_route() && link.may_stage(cx))
        else {
            return Ok(());
        };
        *at += frame.wire_bytes();
        let before = assembly.frames.len();
        assembly.add(frame, cx.settings.message_max_bytes)?;
        link.stage(assembly.frames.len() - before, cx);
        let Some(assembly) = self.publishing.assembly.take_if(|it| matches!(it.body, Some((_, 0))))
        else {
            return link.check_staged(cx);
        };
        link.unstage(assembly.frames.len(), cx);
        if let Some(group) = self.route(assembly.publish()?, &assembly.frames, link, cx)? {
            let body_bytes = assembly.body.map_or(0, |(body_bytes, _)| body_bytes);
            cx.batcher.add(group, Frames::Owned(assembly.frames), body_bytes, self.next_number());
        }
        Ok(())
    }

    /// Drops an unfinished message and an open transaction.
    pub(super) fn drop_staged(&mut self, link: &mut Link, cx: &mut Context) {
        let assembled = self.publishing.assembly.take().map_or(0, |it| it.frames.len());
        let deferred = self.transaction.as_mut().map_or(0, |it| it.clear());
        link.unstage(assembled + deferred, cx);
    }
}

impl Link {
    /// Refuses a connection that holds more in unfinished messages and transactions than any one may.
    pub(super) fn check_staged(&self, cx: &Context) -> Result<(), Exception> {
        let shared_bytes = cx.budget.staging_bytes.min(crate::base::limits::TRANSACTION_MAX_BYTES);
        let limit_bytes = shared_bytes.max(cx.settings.message_max_bytes + MIB);
        if self.flow.staged_bytes > limit_bytes {
            return Err(ReplyCode::ResourceError.because(format_args!(
                "unfinished messages and open transactions exceed {limit_bytes} bytes on this connection"
            )));
        }
        Ok(())
    }
}
