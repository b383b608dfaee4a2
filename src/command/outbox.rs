//! A shard's outgoing commands, gathered into one envelope for each receiver.

use std::collections::VecDeque;

use crate::base::ids::{ConnectionAddr, QueueAddr, SessionAddr, ShardId};
use crate::base::limits::{PACED_COMMANDS_EACH_MS, UNPACED_COMMANDS_MAX};
use crate::command::{
    Answer, Command, Outcome, Publisher, Receipt, SeqRange, Settlement, ToCatalog, ToQueue,
    ToSession, ToShard,
};
use crate::message::Batch;

/// What a command takes beside its batch, so that many tiny batches fill a window too.
const COMMAND_BYTES: usize = 256;

/// What a batch takes for each queue that it is to enter, so that a window bounds that work too.
const QUEUE_BYTES: usize = 256;

/// How much of its publisher's window a batch takes on its way to so many queues of one shard.
pub fn window_bytes(batch: &Batch, queues: usize) -> usize {
    batch.frames().len() + COMMAND_BYTES + QUEUE_BYTES * queues.saturating_sub(1)
}

impl Publisher {
    pub fn shard(self) -> ShardId {
        match self {
            Self::Session(channel) => channel.connection.shard,
            Self::Forwarder(shard) => shard,
        }
    }

    /// The command that brings it a receipt.
    pub fn command(self, receipt: Receipt) -> Command {
        match self {
            Self::Session(channel) => Command::Session(channel, ToSession::Receipt(receipt)),
            Self::Forwarder(_) => Command::Shard(ToShard::Forwarded(receipt)),
        }
    }
}

pub struct Outbox {
    own: ShardId,
    /// Commands for this shard's own queues and channels. They take the same path as any other.
    pub local: VecDeque<Command>,
    /// The same, to be held back until the sockets have been served.
    pub next_turn: Vec<Command>,
    /// Commands that any other may overtake, and when the next of them are due.
    paced: VecDeque<(ShardId, Command)>,
    paced_due_ms: u64,
    envelopes: Vec<Vec<Command>>,
    /// The shards whose envelope is not empty.
    addressed: Vec<ShardId>,
    pub catalog: Vec<ToCatalog>,
}

impl Outbox {
    pub fn new(own: ShardId, shards: u16) -> Self {
        let envelopes = (0..shards).map(|_| Vec::new()).collect();
        Self {
            own,
            local: VecDeque::new(),
            next_turn: Vec::new(),
            paced: VecDeque::new(),
            paced_due_ms: 0,
            envelopes,
            addressed: Vec::new(),
            catalog: Vec::new(),
        }
    }

    pub fn shard(&self) -> ShardId {
        self.own
    }

    #[inline]
    pub fn send(&mut self, shard: ShardId, command: Command) {
        if shard == self.own {
            return self.local.push_back(command);
        }
        let envelope = &mut self.envelopes[shard.index()];
        if envelope.is_empty() {
            self.addressed.push(shard);
        }
        envelope.push(command);
    }

    #[inline]
    pub fn to_queue(&mut self, queue: QueueAddr, command: ToQueue) {
        self.send(queue.shard(), Command::Queue(queue.id(), command));
    }

    #[inline]
    pub fn to_session(&mut self, channel: SessionAddr, command: ToSession) {
        self.send(channel.connection.shard, Command::Session(channel, command));
    }

    pub fn answer(&mut self, channel: SessionAddr, answer: Answer) {
        self.to_session(channel, ToSession::Answer(answer));
    }

    /// Tells a queue whether a connection's socket has taken deliveries that need no acknowledgement.
    #[inline]
    pub fn settle_no_ack(
        &mut self,
        connection: ConnectionAddr,
        queue: QueueAddr,
        range: SeqRange,
        outcome: Outcome,
    ) {
        let settlement = Settlement { consumer: None, range, outcome };
        self.to_queue(queue, ToQueue::Settle(connection.socket(), settlement));
    }

    /// Disposes of a command for a channel that has ended. Its release undoes all else.
    pub fn bounce(&mut self, channel: SessionAddr, command: &ToSession) {
        match command {
            ToSession::Deliver(_, delivery)
            | ToSession::Answer(Answer::Got { delivery: Some(delivery), .. })
                if delivery.no_ack =>
            {
                let (queue, range) = (delivery.queue, delivery.range());
                self.settle_no_ack(channel.connection, queue, range, Outcome::Unwritten);
            }
            &ToSession::Probe { asker, .. } => self.answer(asker, Answer::Done),
            _ => {}
        }
    }

    /// Gives back some of a publisher's window.
    pub fn return_window(&mut self, publisher: Publisher, bytes: usize) {
        self.send(publisher.shard(), Command::Shard(ToShard::PublishWindow { publisher, bytes }));
    }

    /// Sends commands that nothing has to follow. Each receiver takes its commands in order, so a
    /// great many at once would hold up everybody's.
    pub fn send_paced(&mut self, commands: impl ExactSizeIterator<Item = (ShardId, Command)>) {
        match commands.len() {
            ..=UNPACED_COMMANDS_MAX => {
                commands.for_each(|(shard, command)| self.send(shard, command))
            }
            _ => self.paced.extend(commands),
        }
    }

    pub fn paced_due_ms(&self) -> Option<u64> {
        (!self.paced.is_empty()).then_some(self.paced_due_ms)
    }

    pub fn send_due_paced(&mut self, now_ms: u64) {
        if self.paced_due_ms().is_some_and(|due_ms| due_ms <= now_ms) {
            self.paced_due_ms = now_ms + 1;
            self.release_paced(PACED_COMMANDS_EACH_MS);
        }
    }

    /// Sends up to `count` of the commands that [`Outbox::send_paced`] has held back.
    pub fn release_paced(&mut self, count: usize) {
        for _ in 0..count {
            let Some((shard, command)) = self.paced.pop_front() else {
                return self.paced.shrink_to(PACED_COMMANDS_EACH_MS);
            };
            self.send(shard, command);
        }
    }

    /// To every shard, this one too.
    pub fn broadcast(&mut self, command: impl Fn() -> ToShard) {
        for shard in 0..self.envelopes.len() as u16 {
            self.send(ShardId(shard), Command::Shard(command()));
        }
    }

    pub fn take_envelopes(&mut self) -> impl Iterator<Item = (ShardId, Vec<Command>)> {
        let envelopes = &mut self.envelopes;
        self.addressed.drain(..).map(|shard| (shard, std::mem::take(&mut envelopes[shard.index()])))
    }
}
