//! Messages that share a buffer and their metadata.

use std::ops::Range;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::{BCC, Message, Row, TableBuf, Value, announce_body};

/// The properties that queues act on. All messages of a batch have the same, so a queue need not
/// look at a single one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "StoredMeta", try_from = "StoredMeta")]
pub struct BatchMeta {
    pub format: Format,
    pub persistent: bool,
    pub priority: u8,
    pub ttl_ms: Option<u64>,
    /// The header stays until delivery, as a delayed or dead message is routed again.
    pub has_bcc: bool,
    /// Whether the broker wrote its `x-death`. A publisher's own is no history.
    pub has_died: bool,
}

/// The protocol whose bytes a batch's messages are.
///
/// Every message is stored as three frames, so that queues and the store need know no other layout. For
/// another protocol they are an envelope: the first has the address, the second's headers are the
/// broker's annotations, such as deaths, and the body is the message as it came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// The frames are the ones that published the message.
    #[default]
    Amqp091 = 0,
}

/// A [`BatchMeta`] as it is stored. The first byte is twice the format's number, plus one if the
/// messages are persistent.
#[derive(Serialize, Deserialize)]
struct StoredMeta(u8, u8, Option<u64>, bool, bool);

impl From<BatchMeta> for StoredMeta {
    fn from(meta: BatchMeta) -> Self {
        let BatchMeta { format, persistent, priority, ttl_ms, has_bcc, has_died } = meta;
        Self((format as u8) << 1 | u8::from(persistent), priority, ttl_ms, has_bcc, has_died)
    }
}

impl TryFrom<StoredMeta> for BatchMeta {
    type Error = &'static str;

    fn try_from(stored: StoredMeta) -> Result<Self, Self::Error> {
        let StoredMeta(tag, priority, ttl_ms, has_bcc, has_died) = stored;
        let format = match tag >> 1 {
            0 => Format::Amqp091,
            _ => return Err("an unknown format"),
        };
        Ok(Self { format, persistent: tag & 1 == 1, priority, ttl_ms, has_bcc, has_died })
    }
}

/// What a queue says about the messages of a delivery. It travels beside their bytes, so that the
/// queue need not know how a protocol shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Annotations {
    #[default]
    None,
    /// How often they have come back to a quorum queue.
    DeliveryCount(u32),
    /// Where they stand in their stream, in their order. A filter leaves gaps.
    StreamOffsets(Box<[Range<u64>]>),
}

/// Messages that lie back to back in one buffer: the unit that is routed, queued and delivered.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "SentBatch", try_from = "SentBatch")]
pub struct Batch {
    frames: Bytes,
    count: u32,
    body_bytes: u32,
    /// The size of the allocation that `frames` keeps alive.
    pinned_bytes: u32,
    /// Whether it is one large message, whose buffer has a lease and so counts nowhere else.
    is_leased: bool,
    pub meta: BatchMeta,
}

/// A [`Batch`] between nodes. Whoever receives it counts its messages anew.
#[derive(Serialize, Deserialize)]
struct SentBatch(BatchMeta, Bytes);

impl From<Batch> for SentBatch {
    fn from(batch: Batch) -> Self {
        Self(batch.meta, batch.frames)
    }
}

impl TryFrom<SentBatch> for Batch {
    type Error = &'static str;

    fn try_from(SentBatch(meta, frames): SentBatch) -> Result<Self, Self::Error> {
        Self::parse(frames, meta).ok_or("the frames are no whole messages")
    }
}

/// The first messages of a batch, which a reader has left behind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Passed {
    pub count: u32,
    frame_bytes: u32,
    body_bytes: u32,
}

impl Batch {
    /// A batch whose maker has counted its messages and their bodies.
    pub fn counted(
        frames: Bytes,
        pinned: usize,
        count: u32,
        bodies: usize,
        meta: BatchMeta,
    ) -> Self {
        let (body_bytes, pinned_bytes) = (bodies as u32, pinned as u32);
        Self { frames, count, body_bytes, pinned_bytes, is_leased: false, meta }
    }

    /// The one message in a buffer that has a lease.
    pub fn leased(frames: Bytes, meta: BatchMeta) -> Self {
        Self::parse(frames, meta).expect("the frames are a whole message").into_leased()
    }

    /// For one message that is known to lie in such a buffer.
    pub fn into_leased(self) -> Self {
        assert_eq!(self.count, 1, "a lease is for one message");
        Self { is_leased: true, ..self }
    }

    /// As another node would see it.
    pub fn into_unleased(self) -> Self {
        Self { is_leased: false, ..self }
    }

    #[inline]
    pub fn is_leased(&self) -> bool {
        self.is_leased
    }

    /// The size of its frames, unless a lease covers them.
    #[inline]
    pub fn unleased_bytes(&self) -> usize {
        if self.is_leased { 0 } else { self.frames.len() }
    }

    /// One message, in an allocation of its own.
    pub fn copy_of(message: Message, meta: BatchMeta) -> Self {
        let frames = Bytes::copy_from_slice(message.frames);
        Self::counted(frames, message.frame_bytes, 1, message.body_bytes, meta)
    }

    /// `None` unless `frames` are whole messages, at least one.
    pub fn parse(frames: Bytes, meta: BatchMeta) -> Option<Self> {
        let (mut rest, mut count, mut bodies) = (&frames[..], 0, 0);
        while count == 0 || !rest.is_empty() {
            let message = Message::first_of(rest)?;
            rest = &rest[message.frame_bytes..];
            (count, bodies) = (count + 1, bodies + message.body_bytes);
        }
        let pinned = frames.len();
        Some(Self::counted(frames, pinned, count, bodies, meta))
    }

    /// Whether each message has the frames that a publish was checked to have.
    pub fn is_well_formed(&self) -> bool {
        let mut checked: &[u8] = &[];
        self.messages().all(|message| {
            let head = &message.frames[..message.header_at + message.header_bytes];
            (std::mem::replace(&mut checked, head) == head || message.has_sound_head())
                && message.has_sound_body()
        })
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

    /// As [`Batch::split_to`] on a copy that has first skipped `skipped` messages. If those include
    /// what is `passed`, it does not go over that again. `passed` is then moved behind the part.
    #[inline]
    pub fn part(&self, passed: &mut Passed, skipped: u64, count: u64, frame_bytes: usize) -> Self {
        if u64::from(passed.count) > skipped {
            *passed = Passed::default();
        }
        let mut part = self.clone();
        part.frames.advance(passed.frame_bytes as usize);
        part.count -= passed.count;
        part.body_bytes -= passed.body_bytes;
        part.skip(skipped - u64::from(passed.count));
        let (count, frame_bytes, body_bytes) = part.measure(count, frame_bytes);
        *passed = Passed {
            count: self.count - part.count + count,
            frame_bytes: (self.frames.len() - part.frames.len() + frame_bytes) as u32,
            body_bytes: self.body_bytes - part.body_bytes + body_bytes,
        };
        part.frames.truncate(frame_bytes);
        (part.count, part.body_bytes) = (count, body_bytes);
        part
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
        if self.is_leased { self.clone() } else { self.copied() }
    }

    /// The same messages in a new allocation, which has no lease.
    pub fn copied(&self) -> Self {
        let frames = Bytes::copy_from_slice(&self.frames);
        Self { pinned_bytes: frames.len() as u32, frames, is_leased: false, ..*self }
    }

    /// The messages as a client sees them: with what the broker adds as headers, and without `BCC`.
    #[inline]
    pub fn for_client(self, annotations: &Annotations) -> Self {
        let annotated = match annotations {
            Annotations::None => self,
            &Annotations::DeliveryCount(count) => {
                self.edited("x-delivery-count", || Some(Value::I64(count.into())))
            }
            Annotations::StreamOffsets(ranges) => {
                let mut offsets = ranges.iter().cloned().flatten();
                self.edited("x-stream-offset", || offsets.next().map(|it| Value::I64(it as i64)))
            }
        };
        if annotated.meta.has_bcc { annotated.edited(BCC, || None) } else { annotated }
    }

    /// The frames before the body of its one message, as [`Batch::for_client`] would have them.
    pub fn head_for_client(&self, annotations: &Annotations) -> Vec<u8> {
        let mut head = Message::head_in(&self.frames).frames.to_vec();
        announce_body(&mut head, 0);
        let bodiless = Self::parse(head.into(), self.meta).expect("it is a whole message");
        let mut head = Vec::from(bodiless.for_client(annotations).frames);
        announce_body(&mut head, self.body_bytes as usize);
        head
    }

    /// A copy in which each message has the header `name` set to the next `value`, or removed.
    fn edited(&self, name: &str, mut value: impl FnMut() -> Option<Value<'static>>) -> Self {
        let growth = self.count as usize * (name.len() + 14);
        let mut frames = Vec::with_capacity(self.frames.len() + growth);
        let mut headers = TableBuf::default();
        for message in self.messages() {
            message.write_edited(&mut frames, &mut headers, name, value());
        }
        Self {
            pinned_bytes: frames.capacity() as u32,
            frames: frames.into(),
            is_leased: false,
            ..*self
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::message::{Properties, write};

    pub(crate) fn batch_of(bodies: &[&str]) -> Batch {
        let mut frames = Vec::new();
        for body in bodies {
            write(&mut frames, b"x", b"key", &Properties::default(), body.as_bytes());
        }
        Batch::parse(frames.into(), BatchMeta::default()).unwrap()
    }

    fn bodies(batch: &Batch) -> Vec<&[u8]> {
        batch.messages().map(|message| message.body()).collect()
    }

    #[test]
    fn a_message_reads_back_as_written() {
        let batch = batch_of(&["", "body"]);
        assert_eq!((batch.count(), batch.body_bytes()), (2, 4));
        assert_eq!(bodies(&batch), [&b""[..], b"body"]);
        let message = batch.messages().next().unwrap();
        assert_eq!((message.exchange(), message.routing_key()), (&b"x"[..], &b"key"[..]));
    }

    #[test]
    fn a_split_stops_after_the_message_that_reaches_the_size() {
        let mut batch = batch_of(&["a", "bb", "ccc"]);
        assert_eq!(bodies(&batch.split_to(3, 1)), [b"a"]);
        assert_eq!(bodies(&batch.split_to(1, usize::MAX)), [b"bb"]);
        assert_eq!((batch.count(), batch.body_bytes()), (1, 3));
    }

    #[test]
    fn a_head_for_a_client_and_the_old_body_make_the_message_that_the_client_gets() {
        let (batch, annotations) = (batch_of(&["body"]), Annotations::DeliveryCount(3));
        let body_frame = &batch.frames()[Message::head_in(batch.frames()).frame_bytes..];
        let whole = [&batch.head_for_client(&annotations), body_frame].concat();
        assert_eq!(whole, batch.for_client(&annotations).frames()[..]);
    }

    #[test]
    fn a_cut_message_is_no_batch() {
        let frames = batch_of(&["whole", "cut"]).frames().clone();
        assert!(Batch::parse(frames.slice(..frames.len() - 1), BatchMeta::default()).is_none());
    }

    #[test]
    fn setting_a_header_replaces_the_old_value() {
        let offsets = |ranges: &[Range<u64>]| Annotations::StreamOffsets(ranges.into());
        let batch = batch_of(&["a", "b"]).for_client(&offsets(&[3..4, 5..6]));
        let batch = batch.for_client(&offsets(&[7..8, 9..10]));
        let last = batch.messages().last().unwrap();
        let headers: Vec<_> = last.properties().headers.unwrap().iter().collect();
        assert_eq!(
            (headers, last.body()),
            (vec![(&b"x-stream-offset"[..], Value::I64(9))], &b"b"[..])
        );
    }
}
