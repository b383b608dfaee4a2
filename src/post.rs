//! A shard's outgoing letters, gathered into one batch for each receiver.

use std::collections::VecDeque;

use crate::config::{CROWD_LETTERS, CROWD_LETTERS_EACH_MS};
use crate::ids::{ChannelAddr, ConnectionAddr, QueueAddr, ShardId};
use crate::letter::{
    Answer, Letter, Outcome, Publisher, Receipt, Settlement, Stretch, ToCatalog, ToChannel,
    ToQueue, ToShard,
};
use crate::message::Run;

/// What a letter takes beside its run, so that many tiny runs fill a window too.
const LETTER_BYTES: usize = 256;

/// What a run takes for each queue that it is to enter, so that a window bounds that work too.
const QUEUE_BYTES: usize = 256;

/// How much of its publisher's window a run takes on its way to so many queues of one shard.
pub fn window_bytes(run: &Run, queues: usize) -> usize {
    run.frames().len() + LETTER_BYTES + QUEUE_BYTES * queues.saturating_sub(1)
}

impl Publisher {
    pub fn shard(self) -> ShardId {
        match self {
            Self::Channel(channel) => channel.connection.shard,
            Self::Forwarder(shard) => shard,
        }
    }

    /// The letter that brings it a receipt.
    pub fn letter(self, receipt: Receipt) -> Letter {
        match self {
            Self::Channel(channel) => Letter::Channel(channel, ToChannel::Receipt(receipt)),
            Self::Forwarder(_) => Letter::Shard(ToShard::Forwarded(receipt)),
        }
    }
}

pub struct Post {
    own: ShardId,
    /// Letters for this shard's own queues and channels. They take the same path as any other.
    pub local: VecDeque<Letter>,
    /// The same, to be held back until the sockets have been served.
    pub next_turn: Vec<Letter>,
    /// Letters that any other may overtake, and when the next of them are due.
    crowd: VecDeque<(ShardId, Letter)>,
    crowd_due_ms: u64,
    batches: Vec<Vec<Letter>>,
    /// The shards whose batch is not empty.
    addressed: Vec<ShardId>,
    pub catalog: Vec<ToCatalog>,
}

impl Post {
    pub fn new(own: ShardId, shards: u16) -> Self {
        let batches = (0..shards).map(|_| Vec::new()).collect();
        Self {
            own,
            local: VecDeque::new(),
            next_turn: Vec::new(),
            crowd: VecDeque::new(),
            crowd_due_ms: 0,
            batches,
            addressed: Vec::new(),
            catalog: Vec::new(),
        }
    }

    pub fn shard(&self) -> ShardId {
        self.own
    }

    #[inline]
    pub fn send(&mut self, shard: ShardId, letter: Letter) {
        if shard == self.own {
            return self.local.push_back(letter);
        }
        let batch = &mut self.batches[shard.index()];
        if batch.is_empty() {
            self.addressed.push(shard);
        }
        batch.push(letter);
    }

    #[inline]
    pub fn to_queue(&mut self, queue: QueueAddr, letter: ToQueue) {
        self.send(queue.shard(), Letter::Queue(queue.id(), letter));
    }

    #[inline]
    pub fn to_channel(&mut self, channel: ChannelAddr, letter: ToChannel) {
        self.send(channel.connection.shard, Letter::Channel(channel, letter));
    }

    pub fn answer(&mut self, channel: ChannelAddr, answer: Answer) {
        self.to_channel(channel, ToChannel::Answer(answer));
    }

    /// Tells a queue whether a connection's socket has taken deliveries that need no acknowledgement.
    #[inline]
    pub fn settle_no_ack(
        &mut self,
        connection: ConnectionAddr,
        queue: QueueAddr,
        stretch: Stretch,
        outcome: Outcome,
    ) {
        let settlement = Settlement { consumer: None, stretch, outcome };
        self.to_queue(queue, ToQueue::Settle(connection.socket(), settlement));
    }

    /// Disposes of a letter for a channel that has ended. Its release undoes all else.
    pub fn bounce(&mut self, channel: ChannelAddr, letter: &ToChannel) {
        match letter {
            ToChannel::Deliver(_, delivery)
            | ToChannel::Answer(Answer::Got { delivery: Some(delivery), .. })
                if delivery.no_ack =>
            {
                let (queue, stretch) = (delivery.queue, delivery.stretch());
                self.settle_no_ack(channel.connection, queue, stretch, Outcome::Unwritten);
            }
            &ToChannel::Probe { asker, .. } => self.answer(asker, Answer::Done),
            _ => {}
        }
    }

    /// Gives back some of a publisher's window.
    pub fn credit(&mut self, publisher: Publisher, bytes: usize) {
        self.send(publisher.shard(), Letter::Shard(ToShard::Credit { publisher, bytes }));
    }

    /// Sends letters that nothing has to follow. Each receiver takes its letters in order, so a
    /// great many at once would hold up everybody's.
    pub fn send_crowd(&mut self, letters: impl ExactSizeIterator<Item = (ShardId, Letter)>) {
        match letters.len() {
            ..=CROWD_LETTERS => letters.for_each(|(shard, letter)| self.send(shard, letter)),
            _ => self.crowd.extend(letters),
        }
    }

    pub fn crowd_due_ms(&self) -> Option<u64> {
        (!self.crowd.is_empty()).then_some(self.crowd_due_ms)
    }

    pub fn send_due_crowd(&mut self, now_ms: u64) {
        if self.crowd_due_ms().is_some_and(|due_ms| due_ms <= now_ms) {
            self.crowd_due_ms = now_ms + 1;
            self.send_from_crowd(CROWD_LETTERS_EACH_MS);
        }
    }

    /// Sends up to `count` of the letters that [`Post::send_crowd`] has held back.
    pub fn send_from_crowd(&mut self, count: usize) {
        for _ in 0..count {
            let Some((shard, letter)) = self.crowd.pop_front() else {
                return self.crowd.shrink_to(CROWD_LETTERS_EACH_MS);
            };
            self.send(shard, letter);
        }
    }

    /// To every shard, this one too.
    pub fn broadcast(&mut self, letter: impl Fn() -> ToShard) {
        for shard in 0..self.batches.len() as u16 {
            self.send(ShardId(shard), Letter::Shard(letter()));
        }
    }

    pub fn take_batches(&mut self) -> impl Iterator<Item = (ShardId, Vec<Letter>)> {
        let batches = &mut self.batches;
        self.addressed.drain(..).map(|shard| (shard, std::mem::take(&mut batches[shard.index()])))
    }
}
