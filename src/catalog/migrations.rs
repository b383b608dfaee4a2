//! The connections that have migrated to the shard of a queue that they use. New connections are
//! spread evenly over the shards, and the limits here keep them nearly so.

use crate::base::ids::{ConnectionAddr, IdMap, QueueAddr, ShardId};
use crate::base::limits::{QUEUE_MIGRATIONS_MAX, SHARD_SURPLUS_MAX};

struct Migration {
    queue: QueueAddr,
    /// The shard that accepted the connection.
    origin: ShardId,
}

#[derive(Default)]
pub(super) struct Migrations {
    by_connection: IdMap<ConnectionAddr, Migration>,
    /// How many connections have migrated to each queue. No entry is zero.
    by_queue: IdMap<QueueAddr, u32>,
    /// How many more connections each shard has gained than lost.
    surplus: IdMap<ShardId, i64>,
}

impl Migrations {
    /// Whether the connection may migrate. If so, it is counted as having done so.
    pub(super) fn allow(&mut self, connection: ConnectionAddr, queue: QueueAddr) -> bool {
        let has_room = self.by_queue.get(&queue).is_none_or(|&count| count < QUEUE_MIGRATIONS_MAX)
            && self.surplus.get(&queue.shard()).is_none_or(|&gained| gained < SHARD_SURPLUS_MAX);
        if has_room {
            let migration = Migration { queue, origin: connection.shard };
            *self.by_queue.entry(queue).or_default() += 1;
            self.add_to_surplus(&migration, 1);
            self.by_connection.insert(connection, migration);
        }
        has_room
    }

    pub(super) fn readdress(&mut self, from: ConnectionAddr, to: ConnectionAddr) {
        let migration =
            self.by_connection.remove(&from).expect("every migration was allowed first");
        self.by_connection.insert(to, migration);
    }

    pub(super) fn forget(&mut self, connection: ConnectionAddr) {
        let Some(migration) = self.by_connection.remove(&connection) else { return };
        self.add_to_surplus(&migration, -1);
        let count = self.by_queue.get_mut(&migration.queue).expect("every migration is counted");
        *count -= 1;
        if *count == 0 {
            self.by_queue.remove(&migration.queue);
        }
    }

    fn add_to_surplus(&mut self, migration: &Migration, count: i64) {
        *self.surplus.entry(migration.queue.shard()).or_default() += count;
        *self.surplus.entry(migration.origin).or_default() -= count;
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
        let mut migrations = Migrations::default();
        let moved = (0..100).filter(|&n| migrations.allow(connection(1, n), queue(0, n))).count();
        assert_eq!(moved as i64, SHARD_SURPLUS_MAX);
        migrations.readdress(connection(1, 0), connection(0, 7));
        migrations.forget(connection(0, 7));
        assert!(migrations.allow(connection(1, 100), queue(0, 100)));
    }

    #[test]
    fn migrations_that_balance_are_allowed_up_to_each_queues_share() {
        let mut migrations = Migrations::default();
        let mut moved = 0;
        for n in 0..100 {
            assert!(migrations.allow(connection(0, n), queue(1, n + 1)));
            assert!(migrations.allow(connection(1, n), queue(0, n + 1)));
            moved += u32::from(migrations.allow(connection(n as u16 + 2, 0), queue(1, 0)));
            migrations.allow(connection(1, n + 100), queue(n as u16 + 2, 0));
        }
        assert_eq!(moved, QUEUE_MIGRATIONS_MAX);
    }
}
