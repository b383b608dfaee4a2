//! How long a delivery may stay unacknowledged. Zero is for ever.

use super::{Connection, Context};
use crate::base::ids::QueueAddr;
use crate::topology::QueueDef;

/// For a `basic.get`, and for a consumer that has no limit of its own.
pub(super) fn timeout_ms(queue: &QueueDef, cx: &Context) -> u64 {
    queue.settings.consumer_timeout_ms.unwrap_or(cx.settings.consumer_timeout_ms)
}

impl Connection {
    /// Follows a change of policy, for the deliveries that are already held too. Nothing is
    /// written before the next tick, so this returns false.
    pub fn retime(&mut self, cx: &mut Context) -> bool {
        let of = |queue: QueueAddr| Some(timeout_ms(cx.routing.topology.queue(queue.id())?, cx));
        for channel in self.channels.values_mut() {
            let consumers = &mut channel.consumers.by_id;
            for consumer in consumers.values_mut().filter(|it| !it.has_own_timeout) {
                consumer.timeout_ms = of(consumer.queue).unwrap_or(consumer.timeout_ms);
            }
            channel.unacked.retime(|origin| match origin.consumer {
                Some(id) => consumers.get(&id).map(|it| it.timeout_ms),
                None => of(origin.queue),
            });
        }
        false
    }
}
