//! The consumer's hot loop: deliveries that are three whole frames, one after another.

use anyhow::Result;

use super::consumer::{Consumer, ReadState, ReceivedMessage};
use super::context::WorkerContext;
use crate::load::verify::arrivals::Delivery;
use crate::message::frame::{self, CONTENT_HEAD_BYTES, ContentHeader, Frame, HEAD_BYTES};
use crate::protocol::amqp091::codec::MethodId;
use crate::protocol::amqp091::codec::method::{BasicDeliver, BasicPublish};

/// Where the parts of a message are. Parsing is a chain of loads that each wait for the one
/// before, whereas the next message nearly always has the same layout, which is quick to confirm.
#[derive(Clone, Copy)]
struct Layout {
    /// The relay's messages have no delivery tag.
    tag_at: Option<usize>,
    header_at: usize,
    body_at: usize,
    end: usize,
}

impl Layout {
    #[inline(always)]
    fn of(bytes: &[u8], channel: u16) -> Option<Self> {
        let frame_at = |at: usize, kind| {
            let frame = Frame::parse(bytes.get(at..)?, usize::MAX).ok()??;
            (frame.kind == kind && frame.channel == channel)
                .then(|| (frame.payload, at + frame.wire_bytes()))
        };
        let (method, header_at) = frame_at(0, frame::METHOD)?;
        let tag_at = match MethodId::split(method).ok()? {
            (BasicDeliver::ID, [name_bytes, fields @ ..]) => {
                let from_tag = fields.get(usize::from(*name_bytes)..).filter(|f| f.len() > 8)?;
                Some(header_at - 1 - from_tag.len())
            }
            (BasicPublish::ID, _) => None,
            _ => return None,
        };
        let (header, body_at) = frame_at(header_at, frame::HEADER)?;
        let (body, end) = frame_at(body_at, frame::BODY)?;
        let is_whole = ContentHeader::decode(header).ok()?.body_bytes == body.len() as u64;
        is_whole.then_some(Self { tag_at, header_at, body_at, end })
    }

    /// The byte that has the flag `redelivered`. Without a tag it is the frame's type.
    #[inline(always)]
    fn flags(self, message: &[u8]) -> u8 {
        message[self.tag_at.map_or(0, |at| at + 8)]
    }

    /// Every byte that `of` relies on: frame heads, end markers, the method's id and the lengths,
    /// and also the flags. It is only compared: a message with the same signature has the same layout.
    #[inline(always)]
    fn signature(self, message: &[u8]) -> (u64, u64, u64, u64, u64, u8, u8) {
        let Self { header_at, body_at, end, .. } = self;
        let size_at = header_at + HEAD_BYTES + CONTENT_HEAD_BYTES - 8;
        let at = |at| u64::from_ne_bytes(word(message, at));
        let (last, flags) = (message[end - 1], self.flags(message));
        (at(0), at(4), at(header_at - 1), at(size_at), at(body_at - 1), last, flags)
    }

    #[inline(always)]
    fn delivery(self, message: &[u8]) -> ReceivedMessage<'_> {
        ReceivedMessage {
            tag: self.tag_at.map(|at| u64::from_be_bytes(word(message, at))),
            properties: &message
                [self.header_at + HEAD_BYTES + CONTENT_HEAD_BYTES..self.body_at - 1],
            body: &message[self.body_at + HEAD_BYTES..self.end - 1],
        }
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> [u8; 8] {
    bytes[at..at + 8].try_into().expect("the slice is eight bytes long")
}

/// Hands the deliveries at the front of `rest` to the channel's consumer, and returns the rest.
#[inline(never)]
pub fn consume_whole_deliveries<'a>(
    mut rest: &'a [u8],
    channel: u16,
    consumer: &mut Consumer,
    read: &mut ReadState,
    out: &mut Vec<u8>,
    context: &mut WorkerContext,
) -> Result<&'a [u8]> {
    let mut local = *read;
    while let Some(layout) = Layout::of(rest, channel).filter(|_| !local.is_full()) {
        let signature = layout.signature(rest);
        let is_redelivered = layout.tag_at.is_some() && layout.flags(rest) & 1 != 0;
        consumer.expect(&mut local, Delivery::of_flag(is_redelivered));
        let alike = rest;
        while let Some((message, after)) = rest.split_at_checked(layout.end) {
            if layout.signature(message) != signature || local.is_full() {
                break;
            }
            consumer.accept(&mut local, layout.delivery(message), out, context)?;
            rest = after;
        }
        let last = &alike[alike.len() - rest.len() - layout.end..];
        consumer.mark(layout.delivery(last).properties);
    }
    *read = local;
    Ok(rest)
}
