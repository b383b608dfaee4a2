//! What a connection has to write. Messages wait as batches until the flush.

mod backlog;
mod body_frames;
mod stall;
mod writer;

use self::backlog::Backlog;
pub use self::backlog::Socket;
pub(super) use self::stall::{Awaited, Stall};
pub use self::writer::Scratch;
use self::writer::{Deliver, Writer, wire_bytes};
use crate::base::ids::{ConnectionAddr, Name};
use crate::base::limits::KIB;
use crate::command::outbox::Outbox;
use crate::message::{Annotations, Batch, Message, frame};
use crate::protocol::amqp091::codec::Encode;
use crate::session::{Delivered, NoAckSource, RowSize, Unwritten};

/// What is kept of the buffer for replies between writes.
const KEPT_REPLY_BYTES: usize = KIB / 2;

struct Content {
    /// How much of `replies` comes before it.
    after: usize,
    channel: u16,
    /// `None` for one message whose method is among the replies.
    deliver: Option<Deliver>,
    batch: Batch,
    /// The frames that go before the body of a large message, which is never copied to edit those.
    head: Option<Box<[u8]>>,
    /// Set if its queue waits to hear that it is written.
    source: Option<NoAckSource>,
    /// Where it ends in the output, once it is encoded.
    end: u64,
}

/// The messages as the client is to see them, with their [`Content::head`].
#[inline]
fn for_client(batch: Batch, annotations: &Annotations) -> (Batch, Option<Box<[u8]>>) {
    if !batch.is_leased() {
        return (batch.for_client(annotations), None);
    }
    let head = batch.head_for_client(annotations);
    (batch, Some(head.into()))
}

#[derive(Default)]
pub(super) struct Output {
    replies: Vec<u8>,
    contents: Vec<Content>,
    backlog: Backlog,
    unwritten: Unwritten,
    /// At most this much of what is unwritten answers the client's own methods.
    answered_bytes: usize,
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

    /// A method that carries the one message of `batch`.
    pub(super) fn content(
        &mut self,
        channel: u16,
        method: &impl Encode,
        batch: &Batch,
        annotations: &Annotations,
        source: Option<NoAckSource>,
    ) {
        self.method(channel, method);
        let (batch, head) = for_client(batch.clone(), annotations);
        self.answered_bytes += batch.frames().len();
        self.contents.push(Content {
            after: self.replies.len(),
            channel,
            deliver: None,
            batch,
            head,
            source,
            end: 0,
        });
    }

    #[inline]
    pub(super) fn deliveries(&mut self, channel: u16, consumer_tag: Name, delivered: Delivered) {
        let Delivered { first_tag, redelivered, batch, annotations, no_ack: source } = delivered;
        let deliver = Some(Deliver { consumer_tag, first_tag, redelivered });
        let (batch, head) = for_client(batch, &annotations);
        self.contents.push(Content {
            after: self.replies.len(),
            channel,
            deliver,
            batch,
            head,
            source,
            end: 0,
        });
    }

    /// After a flush, all that the socket has yet to take.
    pub(super) fn unwritten_bytes(&self) -> usize {
        self.backlog.unwritten_bytes()
    }

    /// The part of that which lies in large messages.
    pub(super) fn leased_bytes(&self) -> usize {
        self.backlog.leased_bytes()
    }

    /// All that the socket has taken.
    pub(super) fn written_bytes(&self) -> u64 {
        self.backlog.written_bytes()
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

    /// Whether the socket has taken all so far, and may take more.
    pub(super) fn has_caught_up(&self) -> bool {
        self.is_empty() && !self.backlog.is_broken()
    }

    /// Returns whether the socket took any of what it had left before.
    pub(super) fn write_backlog(&mut self, socket: &mut impl Socket) -> bool {
        let before = self.backlog.written_bytes();
        self.backlog.write(socket);
        self.backlog.written_bytes() > before
    }

    /// Encodes and writes what is new, and tells queues which no-ack deliveries are written.
    pub(super) fn flush(
        &mut self,
        connection: ConnectionAddr,
        frame_max: usize,
        socket: &mut impl Socket,
        scratch: &mut Scratch,
        outbox: &mut Outbox,
    ) {
        let mut writer = Writer { socket, scratch, backlog: &mut self.backlog, frame_max };
        let mut copied = 0;
        for content in &mut self.contents {
            writer.scratch.put(&self.replies[copied..content.after]);
            copied = content.after;
            let head = content.head.as_deref().map(Message::head_in);
            writer.batch(content.channel, content.deliver.as_ref(), &content.batch, head);
            content.end = writer.position();
        }
        writer.scratch.put(&self.replies[copied..]);
        writer.write();

        let written = self.backlog.written_bytes();
        for Content { deliver, batch, head, source, end, .. } in self.contents.drain(..) {
            match source {
                None => {}
                Some(source) if end <= written => source.settle(&batch, connection, outbox),
                Some(source) => {
                    let sizes = batch.rows(usize::MAX).map(|row| {
                        let shown = head.as_deref().map_or(row.first, Message::head_in);
                        let shown = Message { body_bytes: row.first.body_bytes, ..shown };
                        let wire_bytes = wire_bytes(shown, deliver.as_ref(), frame_max);
                        RowSize {
                            count: row.count as u64,
                            body_bytes: row.first.body_bytes as u64,
                            wire_bytes: wire_bytes as u64,
                        }
                    });
                    self.unwritten.add(source, end, sizes);
                }
            }
        }
        self.unwritten.advance(written, connection, outbox);
        if self.backlog.is_broken() {
            self.give_back(connection, outbox);
        }
        let unwritten_bytes = self.backlog.unwritten_bytes();
        self.answered_bytes = (self.answered_bytes + self.replies.len()).min(unwritten_bytes);

        self.replies.clear();
        self.replies.shrink_to(KEPT_REPLY_BYTES);
        self.contents.shrink_to(16);
    }

    /// Nothing more will be written.
    pub(super) fn give_back(&mut self, connection: ConnectionAddr, outbox: &mut Outbox) {
        self.unwritten.give_back(connection, outbox);
    }
}
