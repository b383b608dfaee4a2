//! One message, read in place from the AMQP 0-9-1 frames that published it.
//!
//! It is a `basic.publish` frame, a header frame and, unless it is empty, one body frame of any
//! size. Most arrive in just that form, so they are kept as read and delivered by one copy.

use std::ops::Range;

use super::field::{Reader, Writer};
use super::frame::{self, CONTENT_HEAD_BYTES, ContentHeader, Frame, HEAD_BYTES, OVERHEAD_BYTES};
use super::{Properties, TableBuf, Value};

/// The class and method ids of `basic.publish`.
const PUBLISH: u32 = (frame::BASIC_CLASS as u32) << 16 | 40;
/// The frame's head, the class and method ids and a reserved field come before the exchange.
const ADDRESS_AT: usize = HEAD_BYTES + 6;
/// Where a frame has the size of its payload.
const SIZE_AT: usize = 3;
/// Where a header frame has the lower half of the body's size. No body needs the upper.
const BODY_SIZE_AT: usize = HEAD_BYTES + CONTENT_HEAD_BYTES - 4;

/// The header with routing keys that no client gets to see.
pub const BCC: &str = "BCC";

/// A view of one message.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub frames: &'a [u8],
    /// Where the header frame begins, and its size.
    pub header_at: usize,
    pub header_bytes: usize,
    pub body_bytes: usize,
    /// The size of all its frames.
    pub frame_bytes: usize,
}

#[inline(always)]
fn number_at(frames: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*frames.get(at..)?.first_chunk()?) as usize)
}

impl<'a> Message<'a> {
    /// The message that `frames` begin with.
    #[inline(always)]
    pub fn first_of(frames: &'a [u8]) -> Option<Self> {
        let header_at = number_at(frames, SIZE_AT)? + OVERHEAD_BYTES;
        let header_bytes = number_at(frames, header_at + SIZE_AT)? + OVERHEAD_BYTES;
        let body_bytes = number_at(frames, header_at + BODY_SIZE_AT)?;
        let body_frame_bytes = if body_bytes == 0 { 0 } else { body_bytes + OVERHEAD_BYTES };
        let frame_bytes = header_at + header_bytes + body_frame_bytes;
        Some(Self {
            frames: frames.get(..frame_bytes)?,
            header_at,
            header_bytes,
            body_bytes,
            frame_bytes,
        })
    }

    /// The method and header frames that `frames` begin with, as a message that has no body.
    pub fn head_in(frames: &'a [u8]) -> Self {
        let frame_bytes_at =
            |at| number_at(frames, at + SIZE_AT).expect("a frame") + OVERHEAD_BYTES;
        let header_at = frame_bytes_at(0);
        let header_bytes = frame_bytes_at(header_at);
        let frame_bytes = header_at + header_bytes;
        Self { frames: &frames[..frame_bytes], header_at, header_bytes, body_bytes: 0, frame_bytes }
    }

    /// Whether `frames` have their parts where this message has them.
    #[inline(always)]
    pub(super) fn has_shape_of(&self, frames: &[u8]) -> bool {
        number_at(frames, SIZE_AT) == Some(self.header_at - OVERHEAD_BYTES)
            && number_at(frames, self.header_at + SIZE_AT)
                == Some(self.header_bytes - OVERHEAD_BYTES)
            && number_at(frames, self.header_at + BODY_SIZE_AT) == Some(self.body_bytes)
    }

    /// Where the exchange and the routing key are, each with its length, as a delivery carries
    /// them too.
    #[inline(always)]
    pub fn address(&self) -> Range<usize> {
        ADDRESS_AT..self.header_at - 2
    }

    pub fn exchange(&self) -> &'a [u8] {
        &self.frames[ADDRESS_AT + 1..][..self.frames[ADDRESS_AT].into()]
    }

    pub fn routing_key(&self) -> &'a [u8] {
        &self.frames[self.address()][self.exchange().len() + 2..]
    }

    #[inline]
    pub fn property_bytes(&self) -> &'a [u8] {
        &self.frames[self.header_at..][HEAD_BYTES + CONTENT_HEAD_BYTES..self.header_bytes - 1]
    }

    pub fn properties(&self) -> Properties<'a> {
        Properties::decode(self.property_bytes())
            .expect("properties are checked when they are published")
    }

    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.properties().headers?.get(name)
    }

    #[inline]
    pub fn body(&self) -> &'a [u8] {
        &self.frames[self.frame_bytes - 1 - self.body_bytes..self.frame_bytes - 1]
    }

    /// Whether the frames before its body are as a publish was checked to have them.
    pub(super) fn has_sound_head(&self) -> bool {
        let (method, rest) = self.frames.split_at(self.header_at);
        let header = payload(&rest[..self.header_bytes], frame::HEADER).map(ContentHeader::decode);
        payload(method, frame::METHOD).is_some_and(is_publish)
            && matches!(header, Some(Ok(header)) if header.class == frame::BASIC_CLASS
                && header.body_bytes == self.body_bytes as u64
                && Properties::decode(header.properties).is_ok())
    }

    pub(super) fn has_sound_body(&self) -> bool {
        let body = &self.frames[self.header_at + self.header_bytes..];
        body.is_empty() || payload(body, frame::BODY).is_some()
    }

    /// Appends a copy with one header set. `headers` is scratch space.
    pub fn write_with_header(
        &self,
        out: &mut Vec<u8>,
        headers: &mut TableBuf,
        name: &str,
        value: Value,
    ) {
        self.write_edited(out, headers, name, Some(value));
    }

    pub(super) fn write_edited(
        &self,
        out: &mut Vec<u8>,
        headers: &mut TableBuf,
        name: &str,
        value: Option<Value>,
    ) {
        let mut properties = self.properties();
        let others = properties.headers.unwrap_or_default().iter();
        headers.clear();
        headers.extend(others.filter(|(other, _)| *other != name.as_bytes()));
        headers.extend(value.map(|value| (name.as_bytes(), value)));
        properties.headers = Some(headers.as_table());
        write(out, self.exchange(), self.routing_key(), &properties, self.body());
    }
}

/// Messages in a row whose parts all have the same sizes. Finding a message's end takes three
/// loads, each of which waits for the one before; a loop over a row has fixed offsets instead.
pub struct Row<'a> {
    pub first: Message<'a>,
    pub count: usize,
    pub frames: &'a [u8],
}

/// Appends a message.
pub fn write(out: &mut Vec<u8>, exchange: &[u8], key: &[u8], properties: &Properties, body: &[u8]) {
    frame::write(out, frame::METHOD, 0, |out| {
        Writer::new(out).write(PUBLISH).write(0_u16).write(exchange).write(key).write(0_u8);
    });
    frame::write_header(out, 0, body.len(), |out| properties.encode(out));
    frame::write_body(out, 0, body, usize::MAX);
}

/// Sets the size of the body in a message's header frame.
pub fn announce_body(frames: &mut [u8], body_bytes: usize) {
    let at = Message::head_in(frames).header_at + BODY_SIZE_AT;
    frames[at..at + 4].copy_from_slice(&(body_bytes as u32).to_be_bytes());
}

/// The payload, if `bytes` are one frame of that kind.
fn payload(bytes: &[u8], kind: u8) -> Option<&[u8]> {
    let frame = Frame::parse(bytes, usize::MAX).ok()??;
    (frame.kind == kind && frame.wire_bytes() == bytes.len()).then_some(frame.payload)
}

/// The ids, a reserved field, the exchange, the routing key and the flags.
fn is_publish(payload: &[u8]) -> bool {
    let mut reader = Reader::new(payload);
    reader.read() == Ok(PUBLISH)
        && reader.read::<u16>().is_ok()
        && (0..2).all(|_| reader.read::<&[u8]>().is_ok())
        && reader.read::<u8>().is_ok()
        && reader.finish().is_ok()
}
