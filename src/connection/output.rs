//! What a connection has to write.
//!
//! Messages wait as runs, and are encoded into the shard's one scratch buffer just before the
//! write. Only what the socket does not take is copied to memory of the connection's own.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

use crate::amqp::Encode;
use crate::amqp::frame::{self, HEAD_BYTES, OVERHEAD_BYTES};
use crate::amqp::method::BasicDeliver;
use crate::config::{KIB, SOCKET_BATCH_BYTES, VECTORED_BODY_BYTES};
use crate::ids::Name;
use crate::message::{Message, Run};

/// How many buffers one write is given.
const SLICES_MAX: usize = 128;
/// What is kept of the buffer for replies between writes.
const KEPT_REPLY_BYTES: usize = KIB / 2;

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

struct Content {
    /// How much of `replies` comes before it.
    after: usize,
    channel: u16,
    /// `None` for one message whose method is among the replies.
    deliver: Option<Deliver>,
    run: Run,
}

#[derive(Default)]
pub(super) struct Output {
    replies: Vec<u8>,
    contents: Vec<Content>,
    /// Encoded, and not yet taken by the socket.
    backlog: VecDeque<Bytes>,
    /// What has been added since all was last written, in answer to the client's own methods.
    answered_bytes: usize,
    /// The same of direct replies, which have no window either.
    pub direct_reply_bytes: usize,
    /// Channels that have confirms to send.
    pub unconfirmed: Vec<u16>,
}

impl Output {
    pub(super) fn method(&mut self, channel: u16, method: &impl Encode) {
        method.encode(channel, &mut self.replies);
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        self.replies.extend_from_slice(bytes);
    }

    pub(super) fn heartbeat(&mut self) {
        if self.is_empty() {
            self.bytes(&frame::HEARTBEAT_FRAME);
        }
    }

    /// A method that carries the one message of `run`.
    pub(super) fn content(&mut self, channel: u16, method: &impl Encode, run: &Run) {
        self.method(channel, method);
        self.answered_bytes += run.frames().len();
        self.contents.push(Content {
            after: self.replies.len(),
            channel,
            deliver: None,
            run: run.clone(),
        });
    }

    pub(super) fn deliveries(&mut self, channel: u16, deliver: Deliver, run: Run) {
        self.contents.push(Content {
            after: self.replies.len(),
            channel,
            deliver: Some(deliver),
            run,
        });
    }

    pub(super) fn unsent_reply_bytes(&self) -> usize {
        self.answered_bytes + self.replies.len()
    }

    pub(super) fn has_news(&self) -> bool {
        !self.replies.is_empty() || !self.contents.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_news() && self.backlog.is_empty()
    }

    pub(super) fn flush(
        &mut self,
        frame_max: usize,
        socket: &mut impl Socket,
        scratch: &mut Scratch,
    ) {
        self.write_backlog(socket);
        let mut writer = Writer { socket, scratch, backlog: &mut self.backlog, frame_max };
        let mut written = 0;
        for content in self.contents.drain(..) {
            writer.scratch.put(&self.replies[written..content.after]);
            written = content.after;
            writer.content(&content);
        }
        writer.scratch.put(&self.replies[written..]);
        writer.write();
        self.answered_bytes += self.replies.len();
        self.replies.clear();
        self.replies.shrink_to(KEPT_REPLY_BYTES);
        self.contents.shrink_to(16);
        if self.backlog.is_empty() {
            (self.answered_bytes, self.direct_reply_bytes) = (0, 0);
            self.backlog.shrink_to(0);
        }
    }

    fn write_backlog(&mut self, socket: &mut impl Socket) {
        while !self.backlog.is_empty() {
            let slices: Vec<_> =
                self.backlog.iter().take(SLICES_MAX).map(|it| IoSlice::new(it)).collect();
            let mut taken = socket.write(&slices);
            let is_full = taken < slices.iter().map(|slice| slice.len()).sum();
            while let Some(whole) = self.backlog.pop_front_if(|first| first.len() <= taken) {
                taken -= whole.len();
            }
            if let (Some(first), true) = (self.backlog.front_mut(), is_full) {
                return first.advance(taken);
            }
        }
    }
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
    bytes: Vec<u8>,
    borrowed: Vec<Borrowed>,
    borrowed_bytes: usize,
    /// The `basic.deliver` of the present run, up to its exchange.
    prefix: Vec<u8>,
}

impl Scratch {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Copies frames, and moves those that begin at `starts` to `channel`.
    #[inline(always)]
    fn put_frames(&mut self, frames: &[u8], starts: [usize; 2], channel: u16) {
        let base = self.bytes.len();
        self.put(frames);
        for start in starts {
            if let Some(number) = self.bytes.get_mut(base + start + 1..base + start + 3) {
                number.copy_from_slice(&channel.to_be_bytes());
            }
        }
    }

    /// The parts of the next write in order, each with its body if it is a borrowed one.
    fn parts(&self) -> impl Iterator<Item = (&[u8], Option<&Borrowed>)> {
        let mut start = 0;
        let pairs = self.borrowed.iter().flat_map(move |body| {
            let before = &self.bytes[std::mem::replace(&mut start, body.after)..body.after];
            [(before, None), (&body.bytes[..], Some(body))]
        });
        pairs.chain([(&self.bytes[self.borrowed.last().map_or(0, |body| body.after)..], None)])
    }
}

struct Writer<'a, S> {
    socket: &'a mut S,
    scratch: &'a mut Scratch,
    backlog: &'a mut VecDeque<Bytes>,
    frame_max: usize,
}

impl<S: Socket> Writer<'_, S> {
    fn content(&mut self, &Content { channel, ref deliver, ref run, .. }: &Content) {
        let Some(Deliver { consumer_tag, first_tag, redelivered }) = deliver else {
            return run.messages().for_each(|message| self.message(message, channel, run));
        };
        let mut prefix = std::mem::take(&mut self.scratch.prefix);
        prefix.clear();
        BasicDeliver { consumer_tag, redelivered: *redelivered, ..Default::default() }
            .encode(channel, &mut prefix);
        // Without the two empty names and the frame's end, it stops after the tag and the flag.
        prefix.truncate(prefix.len() - 3);
        let tag_at = prefix.len() - 9;
        for (tag, message) in (*first_tag..).zip(run.messages()) {
            let out = &mut self.scratch.bytes;
            let start = out.len();
            out.extend_from_slice(&prefix);
            let payload_bytes = (prefix.len() - HEAD_BYTES + message.address.len()) as u32;
            let method = &mut out[start..];
            method[3..HEAD_BYTES].copy_from_slice(&payload_bytes.to_be_bytes());
            method[tag_at..tag_at + 8].copy_from_slice(&tag.to_be_bytes());
            out.extend_from_slice(message.address);
            out.push(frame::END);
            self.message(message, channel, run);
        }
        self.scratch.prefix = prefix;
    }

    /// A message's header and body.
    #[inline(always)]
    fn message(&mut self, message: Message, channel: u16, run: &Run) {
        let part_bytes = self.frame_max - OVERHEAD_BYTES;
        if message.body_bytes <= part_bytes.min(VECTORED_BODY_BYTES) {
            self.scratch.put_frames(message.content, [0, message.header_bytes], channel);
        } else {
            self.large_message(message, channel, run);
        }
        if self.scratch.bytes.len() + self.scratch.borrowed_bytes >= SOCKET_BATCH_BYTES {
            self.write();
        }
    }

    fn large_message(&mut self, message: Message, channel: u16, run: &Run) {
        self.scratch.put_frames(&message.content[..message.header_bytes], [0, 0], channel);
        for part in message.body().chunks(self.frame_max - OVERHEAD_BYTES) {
            let scratch = &mut *self.scratch;
            scratch.put(&frame::head(frame::BODY, channel, part.len()));
            scratch.borrowed_bytes += part.len();
            scratch.borrowed.push(Borrowed {
                after: scratch.bytes.len(),
                bytes: run.frames().slice_ref(part),
                may_linger: message.body_bytes >= run.pinned_bytes() / 2,
            });
            scratch.put(&[frame::END]);
            if scratch.borrowed.len() >= SLICES_MAX / 2 {
                self.write();
            }
        }
    }

    /// Empties the scratch buffer into the socket, and what that does not take into the backlog.
    fn write(&mut self) {
        let scratch = &mut *self.scratch;
        if scratch.bytes.is_empty() {
            return;
        }
        let mut taken = 0;
        if self.backlog.is_empty() {
            let slices = scratch.parts().map(|(part, _)| IoSlice::new(part));
            taken = self.socket.write(&slices.collect::<smallvec::SmallVec<[_; 16]>>());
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
        scratch.bytes.clear();
        scratch.borrowed.clear();
        scratch.borrowed_bytes = 0;
    }
}
