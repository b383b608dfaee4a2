//! The connections that have moved to a queue's shard. Connections are dealt out evenly, and these
//! limits keep them nearly so.

use crate::base::ids::{ConnectionAddr, IdMap, QueueAddr, ShardId};
use crate::base::limits::{QUEUE_MIGRATIONS_MAX, SHARD_SURPLUS_MAX};

struct Guest {
    queue: QueueAddr,
    /// Where it was dealt to.
    origin: ShardId,
}

#[derive(Default)]
pub(super) struct Guests {
    all: IdMap<ConnectionAddr, Guest>,
    /// No entry is zero.
    by_queue: IdMap<QueueAddr, u32>,
    /// How many more connections each shard has gained than lost.
    surplus: IdMap<ShardId, i64>,
}

impl Guests {
    /// Whether the connection may move. If so, it is counted as having done so.
    pub(super) fn admit(&mut self, connection: ConnectionAddr, queue: QueueAddr) -> bool {
        let has_room = self
            .by_queue
            .get(&queue)
            .is_none_or(|&guests| guests < QUEUE_MIGRATIONS_MAX)
            && self.surplus.get(&queue.shard()).is_none_or(|&gained| gained < SHARD_SURPLUS_MAX);
        if has_room {
            let guest = Guest { queue, origin: connection.shard };
            *self.by_queue.entry(queue).or_default() += 1;
            self.shift(&guest, 1);
            self.all.insert(connection, guest);
        }
        has_room
    }

    pub(super) fn readdress(&mut self, from: ConnectionAddr, to: ConnectionAddr) {
        let guest = self.all.remove(&from).expect("only a guest moves");
        self.all.insert(to, guest);
    }

    pub(super) fn forget(&mut self, connection: ConnectionAddr) {
        let Some(guest) = self.all.remove(&connection) else { return };
        self.shift(&guest, -1);
        let guests = self.by_queue.get_mut(&guest.queue).expect("a guest is counted");
        *guests -= 1;
        if *guests == 0 {
            self.by_queue.remove(&guest.queue);
        }
    }

    fn shift(&mut self, guest: &Guest, count: i64) {
        *self.surplus.entry(guest.queue.shard()).or_default() += count;
        *self.surplus.entry(guest.origin).or_default() -= count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::QueueId;

    fn connection(shard: u16, slot: u32) -> ConnectionAddr {
        ConnectionAddr { shard: ShardId(shard), slot, generation: 0 }
    }

    fn queue(shard: u16, id: u32) -> QueueAddr {
        QueueAddr::new(ShardId(shard), QueueId(id.into()))
    }

    #[test]
    fn busy_queues_that_all_lie_on_one_shard_draw_only_a_few_connections() {
        let mut guests = Guests::default();
        let moved = (0..100).filter(|&n| guests.admit(connection(1, n), queue(0, n))).count();
        assert_eq!(moved as i64, SHARD_SURPLUS_MAX);
        guests.readdress(connection(1, 0), connection(0, 7));
        guests.forget(connection(0, 7));
        assert!(guests.admit(connection(1, 100), queue(0, 100)));
    }

    #[test]
    fn moves_that_balance_are_allowed_up_to_each_queues_share() {
        let mut guests = Guests::default();
        let mut moved = 0;
        for n in 0..100 {
            assert!(guests.admit(connection(0, n), queue(1, n + 1)));
            assert!(guests.admit(connection(1, n), queue(0, n + 1)));
            moved += u32::from(guests.admit(connection(n as u16 + 2, 0), queue(1, 0)));
            guests.admit(connection(1, n + 100), queue(n as u16 + 2, 0));
        }
        assert_eq!(moved, QUEUE_MIGRATIONS_MAX);
    }
}
