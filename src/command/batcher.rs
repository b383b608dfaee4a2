//! Gathering routed messages into batches, and sending each batch once to each shard that it is for.
//!
//! A message joins the latest batch for the same queues, even if other batches began since, unless one
//! of those shares a queue with it. So each queue sees its messages in order, and traffic that
//! changes its key with every message still travels in batches.

use std::ops::Range;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::base::ids::{IdMap, QueueAddr};

use crate::command::outbox::{self, Outbox};
use crate::command::{Command, Enqueue, Offer, Publisher, ReceiptId, ToShard};
use crate::message::{Batch, BatchMeta, Message};

/// The numbers that a publisher gave the messages of a batch, in the batch's order.
pub type PublishNumbers = SmallVec<[Range<u64>; 1]>;

/// The numbers of the messages at `indexes` of their batch.
pub fn numbers_at(
    numbers: &PublishNumbers,
    indexes: &crate::base::ranges::Ranges,
) -> impl Iterator<Item = Range<u64>> {
    let mut index = 0;
    numbers.iter().flat_map(move |range| {
        let (first, start) = (index, range.start);
        index += range.end - range.start;
        let parts = indexes.within(first..index);
        parts.map(move |(part, ())| start + part.start - first..start + part.end - first)
    })
}

/// Bytes that came from a socket.
#[derive(Clone, Default)]
pub struct Input {
    pub bytes: Bytes,
    /// The size of the buffer that they lie in.
    pub pinned_bytes: usize,
}

/// Where a message's frames are.
pub enum Frames<'a> {
    /// In the input that [`Batcher::send`] will be given.
    Read(Range<usize>),
    /// They are copied, unless they are those of [`Batcher::set_leased`].
    Borrowed(&'a [u8]),
    Owned(Vec<u8>),
}

enum Piece {
    Read(Range<usize>),
    /// In the batcher's `copies`.
    Copied(Range<usize>),
    Whole(Vec<u8>),
    Leased(Bytes),
}

#[derive(Default)]
struct OpenBatch {
    queues: Vec<QueueAddr>,
    meta: BatchMeta,
    pieces: Vec<Piece>,
    numbers: PublishNumbers,
    count: u32,
    frame_bytes: usize,
    body_bytes: usize,
}

/// A batch that is being gathered.
#[derive(Clone, Copy)]
pub struct BatchId(usize);

/// A batch as it leaves its publisher.
pub struct SentBatch<'a> {
    pub batch: &'a Batch,
    pub numbers: PublishNumbers,
    /// The queues that it goes to, and on how many shards they are. Each shard sends one receipt.
    pub queues: &'a [QueueAddr],
    pub shards: usize,
}

pub struct Batcher {
    /// No message joins a batch that it would make larger than this.
    batch_max_bytes: usize,
    leased: Option<Bytes>,
    /// Those from `used` on are empty, and kept for their capacity.
    open: Vec<OpenBatch>,
    used: usize,
    /// The latest batch that each queue is in.
    latest: IdMap<QueueAddr, usize>,
    copies: Vec<u8>,
}

impl Batcher {
    pub fn new(batch_max_bytes: usize) -> Self {
        let (leased, open, used, latest, copies) = Default::default();
        Self { batch_max_bytes, leased, open, used, latest, copies }
    }

    /// Names the buffer of the large message that is being routed, for as long as that lasts. Whoever
    /// keeps the message then shares the buffer and its lease, and makes no copy.
    pub fn set_leased(&mut self, frames: Option<Bytes>) {
        self.leased = frames;
    }

    /// That buffer, if `frames` are its message.
    #[inline]
    pub fn leased(&self, frames: &[u8]) -> Option<&Bytes> {
        self.leased.as_ref().filter(|it| std::ptr::eq(&it[..], frames))
    }

    /// A batch of one message, which goes to no queue.
    pub fn keep(&self, message: Message, meta: BatchMeta) -> Batch {
        match self.leased(message.frames) {
            Some(frames) => Batch::leased(frames.clone(), meta),
            None => Batch::copy_of(message, meta),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    /// How many batches are being gathered.
    pub fn len(&self) -> usize {
        self.used
    }

    pub fn has_batch_for(&self, queue: QueueAddr) -> bool {
        self.latest.contains_key(&queue)
    }

    /// The batch that the next message for `queues` belongs to. It stays right for later messages
    /// until this is called again or the batches are sent.
    pub fn batch_for(
        &mut self,
        queues: &[QueueAddr],
        meta: BatchMeta,
        frame_bytes: usize,
    ) -> BatchId {
        let fits = |index: usize| {
            let open = &self.open[index];
            open.queues == queues
                && open.meta == meta
                && open.frame_bytes + frame_bytes <= self.batch_max_bytes
        };
        if let Some(&index) = self.latest.get(&queues[0])
            && fits(index)
            && (index + 1 == self.used || queues[1..].iter().all(|it| self.latest[it] == index))
        {
            return BatchId(index);
        }
        if self.used == self.open.len() {
            self.open.push(OpenBatch::default());
        }
        let open = &mut self.open[self.used];
        open.queues.extend_from_slice(queues);
        open.meta = meta;
        self.latest.extend(queues.iter().map(|&queue| (queue, self.used)));
        self.used += 1;
        BatchId(self.used - 1)
    }

    /// `number` is the publisher's own for the message, if it wants receipts.
    #[inline(always)]
    pub fn add(&mut self, id: BatchId, frames: Frames, body_bytes: usize, number: Option<u64>) {
        let leased =
            if let Frames::Borrowed(it) = frames { self.leased(it).cloned() } else { None };
        let open = &mut self.open[id.0];
        open.count += 1;
        open.body_bytes += body_bytes;
        match (number, open.numbers.last_mut()) {
            (None, _) => {}
            (Some(number), Some(last)) if last.end == number => last.end += 1,
            (Some(number), _) => open.numbers.push(number..number + 1),
        }
        let piece = match frames {
            Frames::Read(range) => Piece::Read(range),
            Frames::Owned(frames) => Piece::Whole(frames),
            Frames::Borrowed(_) if let Some(frames) = leased => Piece::Leased(frames),
            Frames::Borrowed(frames) => {
                self.copies.extend_from_slice(frames);
                Piece::Copied(self.copies.len() - frames.len()..self.copies.len())
            }
        };
        open.frame_bytes += match &piece {
            Piece::Read(range) | Piece::Copied(range) => range.len(),
            Piece::Whole(frames) => frames.len(),
            Piece::Leased(frames) => frames.len(),
        };
        match (open.pieces.last_mut(), piece) {
            (Some(Piece::Read(last)), Piece::Read(next))
            | (Some(Piece::Copied(last)), Piece::Copied(next))
                if last.end == next.start =>
            {
                last.end = next.end;
            }
            (_, piece) => open.pieces.push(piece),
        }
    }

    /// Sends the batches, and returns how much of the publisher's window they take. `receipt` is
    /// shown each, and says whether the publisher wants receipts for it.
    pub fn send(
        &mut self,
        input: &Input,
        publisher: Publisher,
        offer: Offer,
        outbox: &mut Outbox,
        mut receipt: impl FnMut(SentBatch) -> Option<ReceiptId>,
    ) -> usize {
        if self.used == 0 {
            return 0;
        }
        let mut window_bytes = 0;
        for open in &mut self.open[..std::mem::take(&mut self.used)] {
            let batch = open.take_batch(input, &self.copies);
            let by_shard = || open.queues.chunk_by(|a, b| a.shard() == b.shard());
            let receipt = receipt(SentBatch {
                batch: &batch,
                numbers: std::mem::take(&mut open.numbers),
                queues: &open.queues,
                shards: by_shard().count(),
            });
            for queues in by_shard() {
                window_bytes += outbox::window_bytes(&batch, queues.len());
                let (shard, queues) =
                    (queues[0].shard(), queues.iter().map(|it| it.id()).collect());
                let enqueue = Enqueue { batch: batch.clone(), queues, publisher, offer, receipt };
                outbox.send(shard, Command::Shard(ToShard::Enqueue(enqueue)));
            }
            open.queues.clear();
        }
        self.latest.clear();
        self.copies.clear();
        self.copies.shrink_to(2 * self.batch_max_bytes);
        window_bytes
    }
}

impl OpenBatch {
    /// A batch that fills a good part of its read buffer keeps that buffer. Any other is copied out,
    /// so that a lingering message pins little.
    fn take_batch(&mut self, input: &Input, copies: &[u8]) -> Batch {
        let owned = |frames: Vec<u8>| (frames.capacity(), Bytes::from(frames));
        let (pinned_bytes, frames) = match &mut self.pieces[..] {
            [Piece::Read(range)] if range.len() >= input.pinned_bytes / 8 => {
                (input.pinned_bytes, input.bytes.slice(range.clone()))
            }
            [Piece::Whole(frames)] => owned(std::mem::take(frames)),
            [Piece::Leased(frames)] => (frames.len(), frames.clone()),
            pieces => {
                let mut frames = Vec::with_capacity(self.frame_bytes);
                for piece in pieces {
                    frames.extend_from_slice(match piece {
                        Piece::Read(range) => &input.bytes[range.clone()],
                        Piece::Copied(range) => &copies[range.clone()],
                        Piece::Whole(whole) => whole,
                        Piece::Leased(whole) => whole,
                    });
                }
                owned(frames)
            }
        };
        let batch = Batch::counted(frames, pinned_bytes, self.count, self.body_bytes, self.meta);
        let batch =
            if let [Piece::Leased(_)] = self.pieces[..] { batch.into_leased() } else { batch };
        self.pieces.clear();
        (self.count, self.frame_bytes, self.body_bytes) = (0, 0, 0);
        batch
    }
}
