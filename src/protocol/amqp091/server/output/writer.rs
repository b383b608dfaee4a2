//! Encoding messages into the shard's one scratch buffer, just before they are written.
//!
//! Only what the socket does not take is copied to memory of the connection's own.

use std::io::IoSlice;
use std::slice::ChunksExactMut;

use bytes::Bytes;
use smallvec::SmallVec;

use super::backlog::{Backlog, SLICES_MAX, Socket};
use super::body_frames::BodyFrames;
use crate::base::ids::Name;
use crate::base::limits::{SOCKET_BATCH_BYTES, VECTORED_BODY_BYTES};
use crate::message::frame::{self, HEAD_BYTES, OVERHEAD_BYTES};
use crate::message::{Batch, Message, Row};
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::BasicDeliver;

/// How many messages are encoded between two looks at how full the buffer is.
const ROW_MESSAGES: usize = 64;

/// The `basic.deliver` that goes before each message of a batch.
pub(super) struct Deliver {
    pub consumer_tag: Name,
    pub first_tag: u64,
    pub redelivered: bool,
}

/// How many bytes a message takes on the wire, with its `basic.deliver` if it has one.
pub(super) fn wire_bytes(message: Message, deliver: Option<&Deliver>, frame_max: usize) -> usize {
    /// The class and method ids, the length of the consumer tag, the delivery tag and a flag.
    const FIELD_BYTES: usize = 4 + 1 + 8 + 1;
    let method_bytes = deliver.map_or(0, |deliver| {
        OVERHEAD_BYTES + FIELD_BYTES + deliver.consumer_tag.len() + message.address().len()
    });
    let body_frames = message.body_bytes.div_ceil(frame_max - OVERHEAD_BYTES);
    method_bytes + message.header_bytes + message.body_bytes + body_frames * OVERHEAD_BYTES
}

/// A large body that is written from where it lies.
struct Borrowed {
    /// How much of the scratch buffer comes before it.
    after: usize,
    bytes: Bytes,
    /// Whether it is most of the buffer that it keeps alive.
    may_linger: bool,
    is_leased: bool,
}

/// One shard's buffer for encoding. It is empty between flushes.
#[derive(Default)]
pub struct Scratch {
    /// Only the first `used` bytes mean anything.
    bytes: Vec<u8>,
    used: usize,
    borrowed: Vec<Borrowed>,
    borrowed_bytes: usize,
    /// The `basic.deliver` of the present batch.
    method: Vec<u8>,
}

/// Copies `count` bytes from the start of each source to `at` in its target. For the few bytes of
/// a small message, two blocks that overlap are several times quicker than a call to `memcpy`.
#[inline(always)]
fn copy_column<'a>(
    targets: ChunksExactMut<u8>,
    at: usize,
    sources: impl Iterator<Item = &'a [u8]>,
    count: usize,
) {
    #[inline(always)]
    fn ends<const N: usize>((to, from): (&mut [u8], &[u8])) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..].copy_from_slice(&from[last..]);
    }
    let pairs = targets.zip(sources).map(|(to, from)| (&mut to[at..at + count], &from[..count]));
    match count {
        16..=32 => {
            for pair in pairs {
                ends::<16>(pair);
            }
        }
        33..=64 => {
            for pair in pairs {
                ends::<32>(pair);
            }
        }
        _ => {
            for (to, from) in pairs {
                to.copy_from_slice(from);
            }
        }
    }
}

impl Scratch {
    /// Takes the next `count` bytes into use.
    #[inline]
    fn claim(&mut self, count: usize) -> &mut [u8] {
        let start = self.used;
        self.used += count;
        if self.bytes.len() < self.used {
            self.bytes.resize(self.used, 0);
        }
        &mut self.bytes[start..self.used]
    }

    /// Appends the deliveries of a row, up to byte `end` of each message. `method` is the start of
    /// a `basic.deliver`, up to its exchange.
    #[inline(never)]
    fn put_deliveries(&mut self, row: &Row, end: usize, method: &mut [u8], first_tag: u64) {
        let Message { header_at, header_bytes, frame_bytes, .. } = row.first;
        let address = row.first.address();
        let (tag_at, end_at) = (method.len() - 9, method.len() + address.len());
        let channel = [method[1], method[2]];
        method[3..HEAD_BYTES].copy_from_slice(&((end_at - HEAD_BYTES) as u32).to_be_bytes());
        let delivery_bytes = end_at + 1 + end - header_at;
        let (out, messages) =
            (self.claim(row.count * delivery_bytes), row.frames.chunks_exact(frame_bytes));
        // One part of all messages at a time, so that each loop is a few instructions. The publish
        // is copied for its address alone: with what is around that, it is never too short for a
        // block. The rest of it is written over.
        copy_column(
            out.chunks_exact_mut(delivery_bytes),
            method.len() - address.start,
            messages.clone(),
            address.end + 1,
        );
        copy_column(
            out.chunks_exact_mut(delivery_bytes),
            0,
            std::iter::repeat(&*method),
            method.len(),
        );
        copy_column(
            out.chunks_exact_mut(delivery_bytes),
            end_at + 1,
            messages.map(|it| &it[header_at..]),
            end - header_at,
        );
        let last_frame_at =
            if end > header_at + header_bytes { end_at + 1 + header_bytes } else { end_at + 1 };
        for (delivery, tag) in out.chunks_exact_mut(delivery_bytes).zip(first_tag..) {
            delivery[tag_at..tag_at + 8].copy_from_slice(&tag.to_be_bytes());
            delivery[end_at..end_at + 4].copy_from_slice(&[
                frame::END,
                frame::HEADER,
                channel[0],
                channel[1],
            ]);
            delivery[last_frame_at + 1..last_frame_at + 3].copy_from_slice(&channel);
        }
    }

    pub(super) fn put(&mut self, bytes: &[u8]) {
        self.claim(bytes.len()).copy_from_slice(bytes);
    }

    /// The parts of the next write in order, each with its body if it is a borrowed one.
    fn parts(&self) -> impl Iterator<Item = (&[u8], Option<&Borrowed>)> {
        let mut start = 0;
        let pairs = self.borrowed.iter().flat_map(move |body| {
            let before = &self.bytes[std::mem::replace(&mut start, body.after)..body.after];
            [(before, None), (&body.bytes[..], Some(body))]
        });
        let last_start = self.borrowed.last().map_or(0, |body| body.after);
        pairs.chain([(&self.bytes[last_start..self.used], None)])
    }
}

pub(super) struct Writer<'a, S> {
    pub socket: &'a mut S,
    pub scratch: &'a mut Scratch,
    pub backlog: &'a mut Backlog,
    pub frame_max: usize,
}

impl<S: Socket> Writer<'_, S> {
    /// How many bytes the connection has had to write so far.
    pub(super) fn position(&self) -> u64 {
        self.backlog.encoded_bytes() + (self.scratch.used + self.scratch.borrowed_bytes) as u64
    }

    /// Writes a batch's messages, each after a `basic.deliver` if there is one. `head` stands for
    /// all but the body of a batch's only message.
    pub(super) fn batch(
        &mut self,
        channel: u16,
        deliver: Option<&Deliver>,
        batch: &Batch,
        head: Option<Message>,
    ) {
        let mut method = std::mem::take(&mut self.scratch.method);
        method.clear();
        if let Some(&Deliver { ref consumer_tag, redelivered, .. }) = deliver {
            BasicDeliver { consumer_tag, redelivered, ..Default::default() }
                .encode(channel, &mut method);
            // Two empty names and the frame's end go.
            method.truncate(method.len() - 3);
        }
        let mut tag = deliver.map_or(0, |deliver| deliver.first_tag);
        let copied_max_bytes = VECTORED_BODY_BYTES.min(self.frame_max - OVERHEAD_BYTES);
        for row in batch.rows(ROW_MESSAGES) {
            let Message { body_bytes, frame_bytes, .. } = row.first;
            if body_bytes <= copied_max_bytes && deliver.is_some() && head.is_none() {
                self.scratch.put_deliveries(&row, frame_bytes, &mut method, tag);
            } else {
                for (tag, frames) in (tag..).zip(row.frames.chunks_exact(frame_bytes)) {
                    let message = Message { frames, ..row.first };
                    let first @ Message { frames, header_at, header_bytes, .. } =
                        head.unwrap_or(message);
                    let head_bytes = header_at + header_bytes;
                    if deliver.is_some() {
                        self.scratch.put_deliveries(
                            &Row { first, count: 1, frames },
                            head_bytes,
                            &mut method,
                            tag,
                        );
                    } else {
                        self.scratch.put(&frame::head(
                            frame::HEADER,
                            channel,
                            header_bytes - OVERHEAD_BYTES,
                        ));
                        self.scratch.put(&frames[header_at + HEAD_BYTES..head_bytes]);
                    }
                    self.borrow_body(message.body(), channel, batch);
                }
            }
            tag += row.count as u64;
            if self.scratch.used >= SOCKET_BATCH_BYTES {
                self.write();
            }
        }
        self.scratch.method = method;
    }

    /// Cuts a body into frames that are written from where it lies.
    fn borrow_body(&mut self, body: &[u8], channel: u16, batch: &Batch) {
        let (part_bytes, is_leased) = (self.frame_max - OVERHEAD_BYTES, batch.is_leased());
        let may_linger = is_leased || body.len() >= batch.pinned_bytes() / 2;
        // What cannot go in one write is kept whole, as each frame would take two buffers.
        let parts_max = if self.backlog.is_empty() { SLICES_MAX / 2 } else { 1 };
        if may_linger && body.len() > parts_max * part_bytes {
            self.write();
            let frames = BodyFrames::new(batch.frames().slice_ref(body), channel, self.frame_max);
            return self.backlog.add_body(frames, is_leased, self.socket);
        }
        for part in body.chunks(part_bytes) {
            let scratch = &mut *self.scratch;
            scratch.put(&frame::head(frame::BODY, channel, part.len()));
            scratch.borrowed_bytes += part.len();
            scratch.borrowed.push(Borrowed {
                after: scratch.used,
                bytes: batch.frames().slice_ref(part),
                may_linger,
                is_leased,
            });
            scratch.put(&[frame::END]);
            if scratch.borrowed.len() >= SLICES_MAX / 2
                || scratch.borrowed_bytes >= 4 * SOCKET_BATCH_BYTES
            {
                self.write();
            }
        }
    }

    /// Empties the scratch buffer into the socket, and what that does not take into the backlog.
    #[inline(never)]
    pub(super) fn write(&mut self) {
        let scratch = &mut *self.scratch;
        if scratch.used == 0 {
            return;
        }
        let slices: SmallVec<[_; 16]> =
            scratch.parts().map(|(part, _)| IoSlice::new(part)).collect();
        let mut taken =
            self.backlog.offer(&slices, scratch.used + scratch.borrowed_bytes, self.socket);
        drop(slices);
        for (part, borrowed) in scratch.parts() {
            let rest = &part[taken.min(part.len())..];
            taken -= part.len() - rest.len();
            match borrowed {
                _ if rest.is_empty() => {}
                Some(body) if body.may_linger => {
                    self.backlog.keep(body.bytes.slice_ref(rest), body.is_leased)
                }
                _ => self.backlog.keep(Bytes::copy_from_slice(rest), false),
            }
        }
        scratch.borrowed.clear();
        (scratch.used, scratch.borrowed_bytes) = (0, 0);
    }
}
