//! Messages, held as the frames that published them and shared as runs.
//!
//! A message is a `basic.publish` frame, a header frame and, unless it is empty, one body frame of
//! any size. Most arrive in just that form, so they are kept as read and delivered by one copy.

use std::ops::Range;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::amqp::frame::{self, CONTENT_HEAD_BYTES, HEAD_BYTES, OVERHEAD_BYTES};
use crate::amqp::method::BasicPublish;
use crate::amqp::{Encode, Properties, TableBuf, Value};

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

    /// Whether `frames` have their parts where this message has them.
    #[inline(always)]
    fn has_shape_of(&self, frames: &[u8]) -> bool {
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

    fn write_edited(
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
    BasicPublish { exchange, routing_key: key, ..Default::default() }.encode(0, out);
    frame::write_header(out, 0, body.len(), |out| properties.encode(out));
    frame::write_body(out, 0, body, usize::MAX);
}

/// The properties that queues act on. All messages of a run have the same, so a queue need not
/// look at a single one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traits {
    pub persistent: bool,
    pub priority: u8,
    pub ttl_ms: Option<u64>,
    /// The header stays until delivery, as a delayed or dead message is routed again.
    pub has_bcc: bool,
    /// Whether the broker wrote its `x-death`. A publisher's own is no history.
    pub has_died: bool,
}

/// Messages that lie back to back in one buffer: the unit that is routed, queued and delivered.
#[derive(Clone, Debug)]
pub struct Run {
    frames: Bytes,
    count: u32,
    body_bytes: u32,
    /// The size of the allocation that `frames` keeps alive.
    pinned_bytes: u32,
    pub traits: Traits,
}

impl Run {
    /// A run whose maker has counted its messages and their bodies.
    pub fn counted(
        frames: Bytes,
        pinned: usize,
        count: u32,
        bodies: usize,
        traits: Traits,
    ) -> Self {
        Self { frames, count, body_bytes: bodies as u32, pinned_bytes: pinned as u32, traits }
    }

    /// One message, in an allocation of its own.
    pub fn copy_of(message: Message, traits: Traits) -> Self {
        let frames = Bytes::copy_from_slice(message.frames);
        Self::counted(frames, message.frame_bytes, 1, message.body_bytes, traits)
    }

    /// `None` unless `frames` are whole messages, at least one.
    pub fn parse(frames: Bytes, traits: Traits) -> Option<Self> {
        let (mut rest, mut count, mut bodies) = (&frames[..], 0, 0);
        while count == 0 || !rest.is_empty() {
            let message = Message::first_of(rest)?;
            rest = &rest[message.frame_bytes..];
            (count, bodies) = (count + 1, bodies + message.body_bytes);
        }
        let pinned = frames.len();
        Some(Self::counted(frames, pinned, count, bodies, traits))
    }

    pub fn frames(&self) -> &Bytes {
        &self.frames
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn body_bytes(&self) -> u64 {
        self.body_bytes.into()
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pinned_bytes as usize
    }

    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        let mut rest = &self.frames[..];
        std::iter::from_fn(move || {
            let message = Message::first_of(rest)?;
            rest = &rest[message.frame_bytes..];
            Some(message)
        })
    }

    /// Its messages in rows, none of which has more than `count_max`.
    #[inline]
    pub fn rows(&self, count_max: usize) -> impl Iterator<Item = Row<'_>> {
        let mut rest = &self.frames[..];
        std::iter::from_fn(move || {
            let first = Message::first_of(rest)?;
            let (mut count, mut end) = (1, first.frame_bytes);
            while count < count_max
                && rest.get(end..end + first.frame_bytes).is_some_and(|it| first.has_shape_of(it))
            {
                (count, end) = (count + 1, end + first.frame_bytes);
            }
            Some(Row { first, count, frames: rest.split_off(..end)? })
        })
    }

    /// Takes up to `count` messages off the front, and stops after the one that reaches
    /// `frame_bytes`.
    #[inline]
    pub fn split_to(&mut self, count: u64, frame_bytes: usize) -> Self {
        let (count, frame_bytes, body_bytes) = self.measure(count, frame_bytes);
        self.count -= count;
        self.body_bytes -= body_bytes;
        Self { frames: self.frames.split_to(frame_bytes), count, body_bytes, ..*self }
    }

    /// Drops up to `count` messages from the front.
    #[inline]
    pub fn skip(&mut self, count: u64) {
        let (count, frame_bytes, body_bytes) = self.measure(count, usize::MAX);
        self.count -= count;
        self.body_bytes -= body_bytes;
        self.frames.advance(frame_bytes);
    }

    #[inline]
    fn measure(&self, count_max: u64, frame_bytes_max: usize) -> (u32, usize, u32) {
        if count_max >= self.count.into() && frame_bytes_max >= self.frames.len() {
            return (self.count, self.frames.len(), self.body_bytes);
        }
        let (mut count, mut frame_bytes, mut body_bytes) = (0, 0, 0);
        for message in self.messages().take(count_max as usize) {
            count += 1;
            frame_bytes += message.frame_bytes;
            body_bytes += message.body_bytes as u32;
            if frame_bytes >= frame_bytes_max {
                break;
            }
        }
        (count, frame_bytes, body_bytes)
    }

    /// The same messages in an allocation of their own, so that they pin no other.
    pub fn detached(&self) -> Self {
        let frames = Bytes::copy_from_slice(&self.frames);
        Self { pinned_bytes: frames.len() as u32, frames, ..*self }
    }

    /// A copy in which the message at each index has the header `name` set to `value(index)`.
    pub fn with_header(&self, name: &str, value: impl Fn(u64) -> Value<'static>) -> Self {
        self.edited(name, |index| Some(value(index)))
    }

    /// The messages as a client may see them.
    #[inline]
    pub fn without_bcc(self) -> Self {
        if self.traits.has_bcc { self.edited(BCC, |_| None) } else { self }
    }

    fn edited(&self, name: &str, value: impl Fn(u64) -> Option<Value<'static>>) -> Self {
        let growth = self.count as usize * (name.len() + 14);
        let mut frames = Vec::with_capacity(self.frames.len() + growth);
        let mut headers = TableBuf::default();
        for (index, message) in (0..).zip(self.messages()) {
            message.write_edited(&mut frames, &mut headers, name, value(index));
        }
        Self { pinned_bytes: frames.capacity() as u32, frames: frames.into(), ..*self }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn run_of(bodies: &[&str]) -> Run {
        let mut frames = Vec::new();
        for body in bodies {
            write(&mut frames, b"x", b"key", &Properties::default(), body.as_bytes());
        }
        Run::parse(frames.into(), Traits::default()).unwrap()
    }

    fn bodies(run: &Run) -> Vec<&[u8]> {
        run.messages().map(|message| message.body()).collect()
    }

    #[test]
    fn a_message_reads_back_as_written() {
        let run = run_of(&["", "body"]);
        assert_eq!((run.count(), run.body_bytes()), (2, 4));
        assert_eq!(bodies(&run), [&b""[..], b"body"]);
        let message = run.messages().next().unwrap();
        assert_eq!((message.exchange(), message.routing_key()), (&b"x"[..], &b"key"[..]));
    }

    #[test]
    fn a_split_stops_after_the_message_that_reaches_the_size() {
        let mut run = run_of(&["a", "bb", "ccc"]);
        assert_eq!(bodies(&run.split_to(3, 1)), [b"a"]);
        assert_eq!(bodies(&run.split_to(1, usize::MAX)), [b"bb"]);
        assert_eq!((run.count(), run.body_bytes()), (1, 3));
    }

    #[test]
    fn a_cut_message_is_no_run() {
        let frames = run_of(&["whole", "cut"]).frames().clone();
        assert!(Run::parse(frames.slice(..frames.len() - 1), Traits::default()).is_none());
    }

    #[test]
    fn setting_a_header_replaces_the_old_value() {
        let run = run_of(&["a", "b"]).with_header("n", |_| Value::Void);
        let run = run.with_header("n", |index| Value::I64(index as i64));
        let last = run.messages().last().unwrap();
        let headers: Vec<_> = last.properties().headers.unwrap().iter().collect();
        assert_eq!((headers, last.body()), (vec![(&b"n"[..], Value::I64(1))], &b"b"[..]));
    }
}
