//! What comes of acting on a connection's input, and the input that is left over.

use bytes::{Buf, Bytes};

use crate::command::batcher::Input;
use crate::message::frame::{self, Frame};
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};
use crate::session::{Client, Context, Pause};

/// The outcome of one attempt to act on the front of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Parsed {
    /// So many bytes have been acted on.
    Consumed(usize),
    /// Nothing has, as the frame or the message is not yet whole.
    NeedMore,
    /// Nothing has, and the same bytes are tried again when the pause is over.
    Paused(Pause),
}

/// An exception that closes the connection, and the method that caused it.
pub(super) struct Fault {
    pub exception: Exception,
    pub cause: MethodId,
}

impl<E: Into<Exception>> From<E> for Fault {
    fn from(exception: E) -> Self {
        Self { exception: exception.into(), cause: MethodId::default() }
    }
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

/// Bytes that have been read and not yet acted on.
#[derive(Default)]
pub(super) struct Unparsed {
    input: Input,
    /// How many of them count against the client's staging.
    staged_bytes: usize,
}

impl Unparsed {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.input.bytes
    }

    /// The memory that they take, less what counts as staged.
    pub(super) fn unstaged_bytes(&self) -> usize {
        self.input.pinned_bytes.saturating_sub(self.staged_bytes)
    }

    /// Keeps a copy, so that an idle connection pins none of its shard's read buffers.
    pub(super) fn keep_copy(&mut self, rest: &[u8]) {
        self.input = Input { bytes: Bytes::copy_from_slice(rest), pinned_bytes: rest.len() };
    }

    pub(super) fn take(&mut self) -> Input {
        std::mem::take(&mut self.input)
    }

    /// Takes back what [`Unparsed::take`] gave, less its first `consumed` bytes.
    pub(super) fn put_back(&mut self, mut input: Input, consumed: usize) {
        input.bytes.advance(consumed);
        if !input.bytes.is_empty() {
            self.input = input;
        }
    }

    /// Counts the bytes as staged, as they are the start of a frame that is still arriving.
    pub(super) fn stage(&mut self, client: &mut Client, cx: &mut Context) {
        self.restage(self.input.bytes.len(), client, cx);
    }

    /// Bytes that wait for the broker are not the client's doing, so they do not count.
    pub(super) fn unstage(&mut self, client: &mut Client, cx: &mut Context) {
        self.restage(0, client, cx);
    }

    fn restage(&mut self, bytes: usize, client: &mut Client, cx: &mut Context) {
        match std::mem::replace(&mut self.staged_bytes, bytes) {
            before if before > bytes => client.staging.unstage(before - bytes, &mut cx.gauges),
            before if before < bytes => client.staging.stage(bytes - before, &mut cx.gauges),
            _ => {}
        }
    }
}
