//! What a simulation checks from within, as no client can see it until it is too late.

use super::Shard;
use crate::connection::Pause;
use crate::topology::RoutingTable;

impl Shard {
    /// Names each credit and counter, with this shard's part of it. The parts of all shards add up
    /// to zero whenever every message has been settled, with clients still there or not.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        let gauges = &self.cx.gauges;
        note("bytes being published", gauges.publishing_bytes as i64);
        note("bytes staged", gauges.staged_bytes as i64);
        note("bytes of delivery records", gauges.tracking_bytes as i64);
        note("consumers", -(gauges.consumers as i64));
        note("full disks", gauges.full_disks as i64);
        note("commands that wait for the disk", self.admission.waiting() as i64);
        self.forwarder.balances(note);
        self.queues.iter().for_each(|queue| queue.balances(note));
        self.clients.connections().for_each(|connection| connection.balances(note));
    }

    /// Whether a connection waits for the shard to take publishes, although it does.
    pub fn holds_up_needlessly(&self) -> bool {
        self.cx.gauges.is_gate_open(&self.cx.budget)
            && self.clients.connections().any(|it| it.pause() == Some(Pause::Gate))
    }

    /// The bytes that its queues' messages pin in memory.
    pub fn cached_bytes(&self) -> usize {
        self.store.held_bytes()
    }

    pub fn routing(&self) -> &RoutingTable {
        &self.cx.routing
    }
}
