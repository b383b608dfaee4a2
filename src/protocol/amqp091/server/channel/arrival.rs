//! Finding whole messages in the input, so that they can be kept as they were read.

use crate::base::limits::KIB;
use crate::message::frame::{
    self, CONTENT_HEAD_BYTES, ContentHeader, Frame, HEAD_BYTES, OVERHEAD_BYTES,
};
use crate::session::Context;

/// A message up to this size is waited for until it is whole, and then kept as it was read.
const WHOLE_MAX_BYTES: usize = 129 * KIB;

/// The same under a shard's settings. What is large, or too large, is put together.
pub(super) fn whole_max_bytes(cx: &Context) -> usize {
    WHOLE_MAX_BYTES.min(cx.budget.large_bytes - OVERHEAD_BYTES).min(cx.settings.message_max_bytes)
}

/// How a publish lies in the input.
pub(super) enum Arrival {
    /// One method, one header and at most one body frame, which is how a message is kept.
    Whole { frame_bytes: usize, head_bytes: usize, body_bytes: usize },
    /// The same so far, and the rest has yet to be read.
    Partial,
    /// In several body frames, between other frames, or malformed.
    Scattered,
}

/// Looks at the frames that follow a publish's method frame.
#[inline(always)]
pub(super) fn arrival(
    input: &[u8],
    method: Frame,
    frame_max: usize,
    whole_max_bytes: usize,
) -> Arrival {
    let next = |at: usize, kind: u8| match Frame::parse(&input[at..], frame_max) {
        Ok(Some(frame)) if (frame.kind, frame.channel) == (kind, method.channel) => Ok(frame),
        Ok(None) => Err(Arrival::Partial),
        _ => Err(Arrival::Scattered),
    };
    let whole = || {
        let header = next(method.wire_bytes(), frame::HEADER)?;
        let head_bytes = method.wire_bytes() + header.wire_bytes();
        let content = ContentHeader::decode(header.payload).map_err(|_| Arrival::Scattered)?;
        let body_max_bytes = whole_max_bytes.saturating_sub(head_bytes).min(frame_max);
        if content.class != frame::BASIC_CLASS || content.body_bytes > body_max_bytes as u64 {
            return Err(Arrival::Scattered);
        }
        let body_bytes = content.body_bytes as usize;
        let frame_bytes = match body_bytes {
            0 => head_bytes,
            _ => match next(head_bytes, frame::BODY)? {
                body if body.payload.len() == body_bytes => head_bytes + body.wire_bytes(),
                _ => return Err(Arrival::Scattered),
            },
        };
        Ok(Arrival::Whole { frame_bytes, head_bytes, body_bytes })
    };
    whole().unwrap_or_else(|arrival| arrival)
}

/// Whether two messages differ only in their bodies. Each is given up to its body.
#[inline(always)]
pub(super) fn are_alike(one: &[u8], other: &[u8], method_bytes: usize) -> bool {
    let properties_at = method_bytes + HEAD_BYTES + CONTENT_HEAD_BYTES;
    one == other
        || one.len() == other.len()
            && one[..method_bytes] == other[..method_bytes]
            && one[properties_at..] == other[properties_at..]
}
