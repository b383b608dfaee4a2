//! Handing a connection to another shard, and taking one in.

use super::Shard;
use super::clients::Client;
use crate::base::ids::ConnectionAddr;
use crate::connection::Context;
use crate::stats::ShardReport;

/// A connection between two shards. Its socket goes with it.
pub struct MigratingConnection(Box<Client>);

/// What the connections that have moved had counted by then. A count stays with the shard that it
/// was made on, so that no scrape sees a counter fall, and a move is not taken for a close.
#[derive(Default)]
pub(super) struct Moves {
    departed: ShardReport,
    arrived: ShardReport,
}

impl Moves {
    pub(super) fn see_off(
        &mut self,
        mut client: Box<Client>,
        cx: &mut Context,
    ) -> MigratingConnection {
        client.connection.depart(cx);
        client.connection.add_to(&mut self.departed);
        MigratingConnection(client)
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

impl Shard {
    /// As [`Shard::accept`], for what another shard has given to [`super::Driver::hand_over`].
    pub fn adopt(&mut self, MigratingConnection(client): MigratingConnection) -> ConnectionAddr {
        let Client { mut connection, bytes, .. } = *client;
        connection.add_to(&mut self.clients.moves.arrived);
        self.admit(|addr, cx| {
            connection.arrive(addr, cx);
            (connection, bytes)
        })
    }
}
