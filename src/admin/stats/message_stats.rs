//! RabbitMQ's `message_stats`: how many messages were published, delivered and so on, with rates.

use serde::{Serialize, Serializer};

use super::rates::{RateCounters, Reading, write_readings};
use crate::stats::{Counts, EVENTS, Event};

pub(in crate::admin) const DELIVERIES: &[Event] =
    &[Event::Deliver, Event::DeliverNoAck, Event::Get, Event::GetNoAck];

/// Each field's name, and the events that it sums.
pub(super) const FIELDS: &[(&str, &[Event])] = &[
    ("confirm", &[Event::Confirm]),
    ("return_unroutable", &[Event::ReturnUnroutable]),
    ("drop_unroutable", &[Event::DropUnroutable]),
    ("publish", &[Event::Publish]),
    ("deliver_get", DELIVERIES),
    ("deliver", &[Event::Deliver]),
    ("deliver_no_ack", &[Event::DeliverNoAck]),
    ("get", &[Event::Get]),
    ("get_no_ack", &[Event::GetNoAck]),
    ("get_empty", &[Event::GetEmpty]),
    ("redeliver", &[Event::Redeliver]),
    ("ack", &[Event::Ack]),
];
/// So many of the first fields are known only to a channel, not to a queue.
const CHANNEL_ONLY_FIELDS: usize = 3;

pub(in crate::admin) fn sum(counts: Counts, events: &[Event]) -> u64 {
    events.iter().map(|&event| counts[event]).sum()
}

pub(in crate::admin) struct MessageStats {
    counters: RateCounters<EVENTS>,
    first_field: usize,
}

impl MessageStats {
    pub(in crate::admin) fn of_channel(counters: RateCounters<EVENTS>) -> Self {
        Self { counters, first_field: 0 }
    }

    pub(in crate::admin) fn of_queue(counters: RateCounters<EVENTS>) -> Self {
        Self { counters, first_field: CHANNEL_ONLY_FIELDS }
    }

    /// One field, without the cost of writing the others.
    pub(in crate::admin) fn reading(&self, name: &str) -> Option<Reading> {
        self.readings().find(|it| it.name == name)
    }

    fn readings(&self) -> impl Iterator<Item = Reading> {
        FIELDS.iter().map(|&(name, events)| Reading {
            name,
            total: sum(Counts(self.counters.totals()), events),
            per_second: events.iter().map(|&event| self.counters.per_second(event as usize)).sum(),
        })
    }
}

impl Serialize for MessageStats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write_readings(self.readings().skip(self.first_field), serializer)
    }
}
