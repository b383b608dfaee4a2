//! A queue's part in [`crate::shard::Shard::balances`].

use super::Queue;
use crate::topology::QueueKind;

impl Queue {
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        for consumer in self.consumers.iter() {
            note("bytes of consumers' windows", -consumer.window_bytes);
            note("prefetch in use", consumer.unacked as i64);
        }
        note("requests for leave", self.consumers.asking.len() as i64);
        note("waiting gets", self.gets.len() as i64);
        note("waiting purges and deletes", (self.deferred.len() + self.purges.len()) as i64);
        note("dead letters", self.dead_letters.total().count as i64);
        note("bytes of dead letters", self.dead_letters.total().body_bytes as i64);
        note("holders", self.lanes.iter().map(|lane| lane.held.len() as i64).sum());
        // Reading does not empty a stream.
        if self.def.kind != QueueKind::Stream {
            note("ready messages", self.lanes.ready_count() as i64);
            note("bytes of ready messages", self.lanes.ready_bytes() as i64);
        }
    }
}
