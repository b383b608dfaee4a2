//! Room for deliveries on their way to sockets.
//!
//! A consumer's window admits one whole message however small the window is, so windows alone do
//! not bound what thousands of consumers hold. A shard's queues therefore deliver no more in a turn
//! than their part of what [`Use::Output`] has left, and take turns once that is spent.
//!
//! A delivery for another shard is lent from the pool while it travels. After the turn in which it
//! arrives, its connection is charged for what the socket has not taken.
//!
//! In a cluster, a large message is copied for each consumer, so those have a room of their own.

use std::collections::VecDeque;

use super::Delivery;
use crate::base::ids::{IdSet, QueueId, ShardId};
use crate::base::limits::SEALED_MIN_BYTES;
use crate::base::memory::{Account, Pool, Use, WaitingDeliveries};
use crate::base::transit::LargeExport;
use crate::message::Batch;

/// What a connection may come to keep for a delivery. A lease covers the body of a large message,
/// but neither the copy of its head nor what TLS has sealed of it.
#[inline]
fn kept_bytes(Delivery { batch, .. }: &Delivery) -> usize {
    let bytes = batch.frames().len();
    if batch.is_leased() { bytes - batch.body_bytes() as usize + SEALED_MIN_BYTES } else { bytes }
}

/// See [`LargeExport`]. On a single broker no message counts as large here.
struct LargeRoom {
    large_bytes: usize,
    left_bytes: usize,
    line: VecDeque<QueueId>,
    in_line: IdSet<QueueId>,
}

pub struct DeliveryRoom {
    left_bytes: usize,
    large: LargeRoom,
    /// The queues that found no room, in order, and the same as a set.
    line: VecDeque<QueueId>,
    in_line: IdSet<QueueId>,
    /// The queue that left the line last. It goes ahead of those that are still there.
    served: Option<QueueId>,
    /// How many queues have left the line.
    served_count: u64,
    /// What the pool has yet to hear of: deliveries to other shards, and from them.
    sent_bytes: usize,
    arrived_bytes: usize,
    /// Kept while the line is not empty.
    waiting: Option<WaitingDeliveries>,
}

impl Default for DeliveryRoom {
    fn default() -> Self {
        let (line, in_line, served, served_count, sent_bytes, arrived_bytes) = Default::default();
        let left_bytes = usize::MAX;
        let large = LargeRoom {
            large_bytes: usize::MAX,
            left_bytes,
            line: VecDeque::new(),
            in_line: IdSet::default(),
        };
        Self {
            left_bytes,
            large,
            line,
            in_line,
            served,
            served_count,
            sent_bytes,
            arrived_bytes,
            waiting: None,
        }
    }
}

impl DeliveryRoom {
    /// Whether a queue may make a delivery. If not, [`DeliveryRoom::next_due`] will name it.
    #[inline]
    pub fn admit(&mut self, queue: QueueId) -> bool {
        let has_room = self.left_bytes > 0 && (self.line.is_empty() || self.served == Some(queue));
        if !has_room && self.in_line.insert(queue) {
            self.line.push_back(queue);
        }
        has_room
    }

    #[inline]
    pub fn is_large(&self, batch: &Batch) -> bool {
        batch.frames().len() >= self.large.large_bytes && batch.count() == 1
    }

    /// The same as [`DeliveryRoom::admit`], for a queue that has been admitted and has `head` next.
    #[inline]
    pub fn admit_head(&mut self, queue: QueueId, head: &Batch) -> bool {
        let has_room = !self.is_large(head) || self.large.left_bytes > 0;
        if !has_room && self.large.in_line.insert(queue) {
            self.large.line.push_back(queue);
        }
        has_room
    }

    /// For a queue that had to ask for credit when it was admitted. It need not line up again.
    pub fn resume_turn(&mut self, queue: QueueId) {
        self.served = Some(queue);
    }

    pub fn has_due(&self) -> bool {
        self.left_bytes > 0 && !self.line.is_empty()
            || self.large.left_bytes > 0 && !self.large.line.is_empty()
    }

    pub fn is_awaited(&self) -> bool {
        !self.line.is_empty() || !self.large.line.is_empty()
    }

    pub fn served_count(&self) -> u64 {
        self.served_count
    }

    /// The queue that has waited longest, if there is room for it now.
    #[inline]
    pub fn next_due(&mut self) -> Option<QueueId> {
        if let Some(queue) = self.large.line.pop_front_if(|_| self.large.left_bytes > 0) {
            self.large.in_line.remove(&queue);
            self.served_count += 1;
            return Some(queue);
        }
        self.served = self.line.pop_front_if(|_| self.left_bytes > 0);
        self.served.inspect(|queue| {
            self.in_line.remove(queue);
            self.served_count += 1;
        })
    }

    #[inline]
    pub(super) fn note_sent(&mut self, delivery: &Delivery, to: ShardId) {
        let bytes = kept_bytes(delivery);
        match !to.is_local() && self.is_large(&delivery.batch) {
            true => {
                self.large.left_bytes =
                    self.large.left_bytes.saturating_sub(delivery.batch.frames().len())
            }
            false => self.left_bytes = self.left_bytes.saturating_sub(bytes),
        }
        self.sent_bytes += if delivery.queue.shard() == to { 0 } else { bytes };
    }

    #[inline]
    pub fn note_arrived(&mut self, delivery: &Delivery, at: ShardId) {
        if delivery.queue.shard() != at {
            self.arrived_bytes += kept_bytes(delivery);
        }
    }

    /// Comes before envelopes are sent, so that no receiver repays what has not been lent.
    #[inline]
    pub fn borrow_for_sent(&mut self, pool: &Pool) {
        if self.sent_bytes > 0 {
            pool.lend(Use::Output, 0, std::mem::take(&mut self.sent_bytes));
        }
    }

    /// For a node of a cluster. While the shard has slept, the others may have taken the room.
    pub fn begin_turn(&mut self, large_bytes: usize, pool: &Pool) {
        (self.large.large_bytes, self.large.left_bytes) =
            (large_bytes, LargeExport::room_bytes(pool));
    }

    /// Comes when the connections have been charged for what they have left to write.
    pub fn end_turn(&mut self, account: &Account) {
        let pool = account.pool();
        if self.arrived_bytes > 0 {
            pool.lend(Use::Output, std::mem::take(&mut self.arrived_bytes), 0);
        }
        self.left_bytes = account.room_bytes(Use::Output).div_ceil(pool.shards());
        if !self.large.line.is_empty() {
            self.large.left_bytes = LargeExport::room_bytes(pool);
        }
        if self.line.is_empty() != self.waiting.is_none() {
            self.waiting = (!self.line.is_empty()).then(|| WaitingDeliveries::begin(pool));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    #[test]
    fn queues_that_found_no_room_go_in_order_and_ahead_of_a_newcomer() {
        let (account, room) = (Account::new(Pool::new(64 * MIB)), &mut DeliveryRoom::default());
        let [first, second, newcomer] = [1, 2, 3].map(QueueId);
        let mut stalled = account.charge(Use::Output);
        stalled.set(64 * MIB);
        room.end_turn(&account);
        assert!(!room.admit(first) && !room.admit(second) && room.next_due().is_none());
        drop(stalled);
        room.end_turn(&account);
        assert!(!room.admit(newcomer) && account.pool().has_waiting_deliveries());
        for queue in [first, second, newcomer] {
            assert!(room.next_due() == Some(queue) && room.admit(queue));
        }
        room.end_turn(&account);
        assert!(!room.is_awaited() && !account.pool().has_waiting_deliveries());
    }
}
