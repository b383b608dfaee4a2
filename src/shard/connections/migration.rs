//! Connections that move between shards, and what that does to the shards' totals.

use crate::protocol::amqp091::server::Connection;
use crate::stats::{ShardReport, SocketBytes};

/// A connection between two shards. Its socket goes with it.
pub struct MigratingConnection(pub(super) Box<(Connection, SocketBytes)>);

/// What the connections that have moved had counted by then. A count stays with the shard that it
/// was made on, so that no scrape sees a counter fall, and a move is not taken for a close.
#[derive(Default)]
pub(super) struct MigrationTotals {
    departed: ShardReport,
    arrived: ShardReport,
}

impl MigrationTotals {
    pub(super) fn note_departure(&mut self, connection: &Connection) {
        connection.add_to(&mut self.departed);
    }

    pub(super) fn note_arrival(&mut self, connection: &Connection) {
        connection.add_to(&mut self.arrived);
    }

    /// Finishes totals to which the shard's present connections have been added.
    pub(super) fn complete(&self, totals: &mut ShardReport) {
        let (Self { departed, arrived }, counters) = (self, &mut totals.counters);
        counters.messages += departed.counters.messages;
        counters.messages -= arrived.counters.messages;
        totals.connections_closed = counters.connections_opened + arrived.connections
            - (departed.connections + totals.connections);
        totals.channels_closed =
            counters.channels_opened + arrived.channels - (departed.channels + totals.channels);
    }
}
