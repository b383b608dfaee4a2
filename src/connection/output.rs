//! What a connection has to write. Messages wait as runs until the flush.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

use super::writer::{Deliver, SLICES_MAX, Scratch, Socket, Writer};
use crate::amqp::{Encode, frame};
use crate::config::KIB;
use crate::message::Run;

/// What is kept of the buffer for replies between writes.
const KEPT_REPLY_BYTES: usize = KIB / 2;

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
            writer.run(content.channel, content.deliver.as_ref(), &content.run);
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
