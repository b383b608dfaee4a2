//! Encoding messages into the shard's one scratch buffer, just before they are written.
//!
//! Only what the socket does not take is copied to memory of the connection's own.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::amqp::Encode;
use crate::amqp::frame::{self, HEAD_BYTES, OVERHEAD_BYTES};
use crate::amqp::method::BasicDeliver;
use crate::config::{SOCKET_BATCH_BYTES, VECTORED_BODY_BYTES};
use crate::ids::Name;
use crate::message::{Message, Run};

/// How many buffers one write is given.
pub(super) const SLICES_MAX: usize = 128;
/// A copy of up to this size is made as one block, which may run past its end.
const BLOCK_BYTES: usize = 64;

/// A socket that never blocks.
pub trait Socket {
    /// Returns how many bytes it took. If that is not all, the connection must be flushed again
    /// once the socket can take more.
    fn write(&mut self, slices: &[IoSlice]) -> usize;
}

/// The `basic.deliver` that goes before each message of a run.
pub(super) struct Deliver {
    pub consumer_tag: Name,
    pub first_tag: u64,
    pub redelivered: bool,
}

/// A large body that is written from where it lies.
struct Borrowed {
    /// How much of the scratch buffer comes before it.
    after: usize,
    bytes: Bytes,
    /// Whether it is most of the buffer that it keeps alive.
    may_linger: bool,
}

/// One shard's buffer for encoding. It is empty between flushes.
#[derive(Default)]
pub struct Scratch {
    /// Only the first `used` bytes mean anything.
    bytes: Vec<u8>,
    used: usize,
    borrowed: Vec<Borrowed>,
    borrowed_bytes: usize,
    /// The `basic.deliver` of the present run.
    method: Vec<u8>,
}

/// Copies the first `count` bytes, and may overwrite more. For the few bytes of a small message,
/// a block of fixed size is several times quicker than a call to `memcpy`.
#[inline(always)]
fn copy(to: &mut [u8], from: &[u8], count: usize) {
    match (to.first_chunk_mut::<BLOCK_BYTES>(), from.first_chunk()) {
        (Some(to), Some(from)) if count <= BLOCK_BYTES => *to = *from,
        _ => to[..count].copy_from_slice(&from[..count]),
    }
}

impl Scratch {
    /// Takes `count` bytes into use, and returns them with at least a block's room after them.
    #[inline(always)]
    fn claim(&mut self, count: usize) -> &mut [u8] {
        let start = self.used;
        self.used += count;
        if self.bytes.len() < self.used + BLOCK_BYTES {
            self.bytes.resize(self.used + 64 * BLOCK_BYTES, 0);
        }
        &mut self.bytes[start..]
    }

    pub(super) fn put(&mut self, bytes: &[u8]) {
        self.claim(bytes.len())[..bytes.len()].copy_from_slice(bytes);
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
    pub backlog: &'a mut VecDeque<Bytes>,
    pub frame_max: usize,
}

impl<S: Socket> Writer<'_, S> {
    /// Writes a run's messages, each after a `basic.deliver` if there is one.
    pub(super) fn run(&mut self, channel: u16, deliver: Option<&Deliver>, run: &Run) {
        let Some(&Deliver { ref consumer_tag, first_tag, redelivered }) = deliver else {
            return run.messages().for_each(|message| self.content(message, channel, run));
        };
        let mut method = std::mem::take(&mut self.scratch.method);
        method.clear();
        BasicDeliver { consumer_tag, redelivered, ..Default::default() }
            .encode(channel, &mut method);
        // It ends with the tag, the flag, two empty names and the frame's end.
        let (tag_at, address_at) = (method.len() - 12, method.len() - 3);
        method.resize(method.len().max(BLOCK_BYTES), 0);
        let mut tag = first_tag;
        for message in run.messages() {
            let address = message.address();
            let end_at = address_at + address.len();
            let out = self.scratch.claim(end_at + 1);
            copy(out, &method, address_at);
            out[3..HEAD_BYTES].copy_from_slice(&((end_at - HEAD_BYTES) as u32).to_be_bytes());
            out[tag_at..][..8].copy_from_slice(&tag.to_be_bytes());
            copy(&mut out[address_at..], &message.onward[address.start..], address.len());
            out[end_at] = frame::END;
            self.content(message, channel, run);
            tag += 1;
        }
        self.scratch.method = method;
    }

    /// A message's header and body.
    #[inline(always)]
    fn content(&mut self, message: Message, channel: u16, run: &Run) {
        let is_small =
            message.body_bytes <= VECTORED_BODY_BYTES.min(self.frame_max - OVERHEAD_BYTES);
        let count =
            if is_small { message.frame_bytes - message.header_at } else { message.header_bytes };
        let out = self.scratch.claim(count);
        copy(out, &message.onward[message.header_at..], count);
        // If no body frame has been copied, the second lands in the room after the claim.
        for frame_at in [0, message.header_bytes] {
            out[frame_at + 1..][..2].copy_from_slice(&channel.to_be_bytes());
        }
        if !is_small {
            self.large_body(message.body(), channel, run);
        }
        if self.scratch.used >= SOCKET_BATCH_BYTES {
            self.write();
        }
    }

    #[inline(never)]
    fn large_body(&mut self, body: &[u8], channel: u16, run: &Run) {
        for part in body.chunks(self.frame_max - OVERHEAD_BYTES) {
            let scratch = &mut *self.scratch;
            scratch.put(&frame::head(frame::BODY, channel, part.len()));
            scratch.borrowed_bytes += part.len();
            scratch.borrowed.push(Borrowed {
                after: scratch.used,
                bytes: run.frames().slice_ref(part),
                may_linger: body.len() >= run.pinned_bytes() / 2,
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
        let mut taken = 0;
        if self.backlog.is_empty() {
            let slices = scratch.parts().map(|(part, _)| IoSlice::new(part));
            taken = self.socket.write(&slices.collect::<SmallVec<[_; 16]>>());
        }
        for (part, borrowed) in scratch.parts() {
            let rest = &part[taken.min(part.len())..];
            taken -= part.len() - rest.len();
            match borrowed {
                _ if rest.is_empty() => {}
                Some(body) if body.may_linger => self.backlog.push_back(body.bytes.slice_ref(rest)),
                _ => self.backlog.push_back(Bytes::copy_from_slice(rest)),
            }
        }
        scratch.borrowed.clear();
        (scratch.used, scratch.borrowed_bytes) = (0, 0);
    }
}
