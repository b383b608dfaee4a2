//! A shard's outgoing commands, gathered into one envelope for each receiver.

use std::collections::VecDeque;

use super::delivery_room::DeliveryRoom;
use super::{
    Command, Outcome, Publisher, QueueReply, SeqRange, Settlement, ToCatalog, ToQueue, ToSession,
    ToShard,
};
use crate::base::ids::{ConnectionAddr, QueueAddr, SessionAddr, ShardId};
use crate::base::limits::{PACED_COMMANDS_EACH_MS, SOCKET_BATCH_BYTES, UNPACED_COMMANDS_MAX};
use crate::message::Batch;

/// What a batch counts for each queue that it is to enter, beside its own bytes. So a window also
/// bounds the work that tiny batches and wide fanouts make.
pub const QUEUE_BYTES: usize = 256;

/// The most that a large message counts for. Its lease bounds the memory, and this keeps the turns fair.
const LEASED_BYTES: usize = SOCKET_BATCH_BYTES;

/// How much of its publisher's window a batch takes on its way to so many queues of one shard.
pub fn window_bytes(batch: &Batch, queues: usize) -> usize {
    let bytes = if batch.is_leased() { LEASED_BYTES } else { batch.frames().len() };
    bytes.min(batch.frames().len()) + QUEUE_BYTES * queues
}

pub struct Outbox {
    own: ShardId,
    pub delivery_room: DeliveryRoom,
    /// Commands for this shard's own queues and sessions. They take the same path as any other.
    local: VecDeque<Command>,
    /// The same, held back until the sockets have been served.
    next_turn: Vec<Command>,
    /// Commands that any other may overtake, and when the next of them are due.
    paced: VecDeque<(ShardId, Command)>,
    paced_due_ms: u64,
    /// By shard.
    envelopes: Vec<Vec<Command>>,
    /// The shards whose envelope is not empty.
    addressed: Vec<ShardId>,
    catalog: Vec<ToCatalog>,
    /// In a cluster: those that leave through streams.
    remote: Vec<(ShardId, Command)>,
}

impl Outbox {
    pub fn new(own: ShardId, shards: u16) -> Self {
        Self {
            own,
            delivery_room: DeliveryRoom::default(),
            local: VecDeque::new(),
            next_turn: Vec::new(),
            paced: VecDeque::new(),
            paced_due_ms: 0,
            envelopes: (0..shards).map(|_| Vec::new()).collect(),
            addressed: Vec::new(),
            catalog: Vec::new(),
            remote: Vec::new(),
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
        let Some(envelope) = self.envelopes.get_mut(shard.index()) else {
            return self.remote.push((shard, command));
        };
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
    pub fn to_session(&mut self, session: SessionAddr, command: ToSession) {
        if let Some(delivery) = command.delivery() {
            self.delivery_room.note_sent(delivery, session.connection.shard);
        }
        self.send(session.connection.shard, Command::Session(session, command));
    }

    pub fn to_catalog(&mut self, command: ToCatalog) {
        self.catalog.push(command);
    }

    /// To every shard, this one too.
    pub fn broadcast(&mut self, command: impl Fn() -> ToShard) {
        for shard in 0..self.envelopes.len() as u16 {
            self.send(ShardId(shard), Command::Shard(command()));
        }
    }

    pub fn reply(&mut self, session: SessionAddr, reply: QueueReply) {
        self.to_session(session, ToSession::QueueReply(reply));
    }

    /// Gives back some of a publisher's window.
    pub fn return_window(&mut self, publisher: Publisher, bytes: usize) {
        self.send(publisher.shard(), Command::Shard(ToShard::PublishWindow { publisher, bytes }));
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

    /// Disposes of a command for a session that has ended. Most need nothing, as the session's
    /// `EndSession` request is behind them and undoes them.
    pub fn bounce(&mut self, session: SessionAddr, command: &ToSession) {
        if let Some(delivery) = command.delivery().filter(|it| it.no_ack) {
            self.settle_no_ack(
                session.connection,
                delivery.queue,
                delivery.range(),
                Outcome::Unwritten,
            );
        } else if let &ToSession::FindRequester { asker, .. } = command {
            self.to_session(asker, ToSession::RequesterFound(false));
        }
    }

    /// Has a session of this shard go on with a long request, once the sockets have been served.
    pub fn continue_next_turn(&mut self, session: SessionAddr) {
        self.next_turn.push(Command::Session(session, ToSession::Continue));
    }

    /// The turn's work is over, so what was held back for the next one joins the line.
    pub fn end_turn(&mut self) {
        if !self.next_turn.is_empty() {
            self.local.extend(self.next_turn.drain(..));
        }
    }

    /// Sends commands that nothing has to follow. A receiver takes its commands in order, so a
    /// great many at once would hold up everybody's: they are sent a few hundred each millisecond.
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

    /// Lines up commands that have come from other shards, behind this shard's own.
    pub fn receive(&mut self, commands: Vec<Command>) {
        self.local.extend(commands);
    }

    pub fn has_local(&self) -> bool {
        !self.local.is_empty()
    }

    /// The next command that this shard is to handle.
    #[inline]
    pub fn next_local(&mut self) -> Option<Command> {
        self.local.pop_front()
    }

    #[inline]
    pub fn next_local_if(&mut self, is_wanted: impl FnOnce(&Command) -> bool) -> Option<Command> {
        self.local.pop_front_if(|command| is_wanted(command))
    }

    pub fn take_envelopes(&mut self) -> impl Iterator<Item = (ShardId, Vec<Command>)> {
        let envelopes = &mut self.envelopes;
        self.addressed.drain(..).map(|shard| (shard, std::mem::take(&mut envelopes[shard.index()])))
    }

    pub fn has_remote(&self) -> bool {
        !self.remote.is_empty()
    }

    pub fn take_remote(&mut self) -> Vec<(ShardId, Command)> {
        std::mem::take(&mut self.remote)
    }

    #[inline]
    pub fn take_for_catalog(&mut self) -> Option<Vec<ToCatalog>> {
        (!self.catalog.is_empty()).then(|| std::mem::take(&mut self.catalog))
    }
}
