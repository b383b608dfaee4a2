//! A connection's part in [`crate::shard::Shard::balances`].

use super::Connection;

impl Connection {
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes of publishers' windows", self.link.flow.publishing_bytes as i64);
        note("bytes staged", self.link.flow.staged_bytes as i64);
        for channel in self.channels.values() {
            let shared = &channel.shared_prefetch;
            note("shared prefetch in use", (shared.unacked + shared.granted) as i64);
            for consumer in channel.consumers.by_id.values() {
                note("consumers", 1);
                let left_bytes = consumer.window_bytes as i64 - consumer.used_bytes as i64;
                note("bytes of consumers' windows", left_bytes);
            }
        }
    }
}
