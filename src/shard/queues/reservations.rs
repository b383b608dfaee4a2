//! What the messages in a hidden queue will count for in their vhost's quota, once their queues have them.
//!
//! A delayed message must not be late, so it cannot wait for room when it is due. Its publisher pays
//! for all its copies instead, by the bindings that it finds as it comes.

use std::collections::BTreeMap;

use crate::base::limits::TURN_ROUTE_STEPS;
use crate::message::Message;
use crate::session::{Context, routing_keys};
use crate::topology::{Ingress, QueueDef, delay_ms};

/// Due times are rounded up to an eighth of the delay, and to this at least, so that there are few.
const ROUNDING_MIN_MS: u64 = 1000;

/// What a message counts for on its way to so many queues.
pub(super) fn copies_bytes(message: Message, queues: usize) -> u64 {
    message.frame_bytes as u64 * queues.max(1) as u64
}

#[derive(Default)]
pub(super) struct Reservations {
    /// By when they lapse. Some are left until then if their messages have found fewer queues.
    by_lapse_ms: BTreeMap<u64, u64>,
    bytes: u64,
}

impl Reservations {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// For messages that the hidden queue `def` has taken. Those for which the turn has no time count as
    /// the one before them does.
    pub(super) fn reserve<'a>(
        &mut self,
        messages: impl Iterator<Item = Message<'a>>,
        def: &QueueDef,
        cx: &mut Context,
    ) {
        let ingress = Ingress::Released(def.hidden_queue_of.expect("it is a hidden queue"));
        let (is_delaying, mut steps) = (def.delays(), 0);
        for message in messages {
            let properties = message.properties();
            if steps < TURN_ROUTE_STEPS {
                let keys = routing_keys(message.routing_key(), &properties).unwrap_or_default();
                cx.routing.route(ingress, &keys, &properties, &mut cx.routes);
                steps += cx.routes.steps();
            }
            let delay_ms = delay_ms(properties.headers).filter(|_| is_delaying).unwrap_or(0);
            self.add(copies_bytes(message, cx.routes.queues.len()), delay_ms, cx.now_ms);
        }
    }

    fn add(&mut self, bytes: u64, delay_ms: u64, now_ms: u64) {
        let step_ms = (delay_ms / 16).max(ROUNDING_MIN_MS).next_power_of_two();
        let lapse_ms = (now_ms + delay_ms).next_multiple_of(step_ms) + ROUNDING_MIN_MS;
        *self.by_lapse_ms.entry(lapse_ms).or_default() += bytes;
        self.bytes += bytes;
    }

    /// Uses up the earliest, for messages that have been routed. Returns whether that was enough.
    pub(super) fn spend(&mut self, mut bytes: u64) -> bool {
        while bytes > 0
            && let Some(mut first) = self.by_lapse_ms.first_entry()
        {
            let spent_bytes = bytes.min(*first.get());
            (bytes, self.bytes) = (bytes - spent_bytes, self.bytes - spent_bytes);
            *first.get_mut() -= spent_bytes;
            if *first.get() == 0 {
                first.remove();
            }
        }
        bytes == 0
    }

    pub(super) fn lapse(&mut self, now_ms: u64) {
        self.bytes -=
            self.by_lapse_ms.extract_if(..=now_ms, |_, _| true).map(|it| it.1).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_are_spent_first_and_what_is_left_lapses_soon_after_its_delay() {
        let mut reservations = Reservations::default();
        reservations.add(500, 80_000, 0);
        reservations.add(100, 5000, 0);
        assert!(reservations.spend(60));
        for (now_ms, bytes) in [(5000, 540), (8000, 500), (80_000, 500), (91_000, 0)] {
            reservations.lapse(now_ms);
            assert_eq!(reservations.bytes(), bytes);
        }
        assert!(!reservations.spend(1));
    }
}
