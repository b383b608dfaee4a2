//! A connection's figures, for the admin thread.

use super::channel::Channel;
use super::{Connection, Context, Link, Pause, State};
use crate::base::ids::{ConsumerAddr, ExchangeId};
use crate::message::{Batch, Message};
use crate::stats::{
    ChannelReport, ConnectionReport, ConsumerReport, Counts, Event, ExchangeCounts,
    SIZE_BOUNDS_BYTES, ShardReport,
};
use crate::topology::Topology;

/// Counts a batch that goes to so many queues. `exchange` is that of all its messages, if known.
pub(super) fn count_by_exchange(
    counts: &mut ExchangeCounts,
    exchange: Option<ExchangeId>,
    (batch, queues): (&Batch, usize),
    link: &Link,
    topology: &Topology,
) {
    let mut add = |id, count: u64| {
        let [published, routed] = counts.entry(id).or_default();
        *published += count;
        *routed += count * queues as u64;
    };
    match exchange {
        Some(id) => add(id, batch.count().into()),
        None => batch
            .messages()
            .filter_map(|it| topology.exchange_named(&link.session.vhost, it.exchange()).ok())
            .for_each(|def| add(def.id, 1)),
    }
}

impl Channel {
    /// Counts a message that goes to no queue.
    pub(super) fn count_unqueued(
        &mut self,
        event: Option<Event>,
        message: Message,
        link: &Link,
        cx: &mut Context,
    ) {
        self.counts[Event::Publish] += 1;
        event.into_iter().for_each(|event| self.counts[event] += 1);
        cx.counters.sizes.add(&SIZE_BOUNDS_BYTES, 1, message.body_bytes as u64);
        if let Ok(def) = cx.routing.topology.exchange_named(&link.session.vhost, message.exchange())
        {
            cx.exchange_counts.entry(def.id).or_default()[0] += 1;
            if event.is_some() {
                cx.unroutable.note(def.id, message.routing_key(), 1, cx.wall_ms());
            }
        }
    }

    /// All that it has done, until it hands that to its shard as it ends.
    pub(super) fn all_counts(&self) -> Counts {
        if !self.is_open() {
            return Counts::default();
        }
        let mut counts = self.counts;
        if let Some(confirms) = &self.confirms {
            (counts[Event::PublishToConfirm], counts[Event::Confirm]) = confirms.counts();
        }
        counts
    }

    fn report(&self) -> ChannelReport {
        let consumers = self.consumers.by_id.iter().map(|(&id, it)| ConsumerReport {
            addr: ConsumerAddr { channel: self.addr, id },
            tag: it.tag.clone(),
            queue: it.queue.id(),
            queue_name: it.queue_name.clone(),
            no_ack: it.no_ack,
            exclusive: it.exclusive,
            prefetch: it.prefetch,
            timeout_ms: it.timeout_ms,
            arguments: it.arguments.clone(),
        });
        ChannelReport {
            addr: self.addr,
            confirms: self.confirms.is_some(),
            is_transactional: self.transaction.is_some(),
            uncommitted: self.transaction.as_ref().map_or([0; 2], |it| it.uncommitted()),
            prefetch: self.consumers.prefetch,
            shared_prefetch: self.shared_prefetch.limit,
            counts: self.all_counts(),
            consumers: consumers.collect(),
        }
    }
}

impl Connection {
    fn is_listed(&self) -> bool {
        self.state == State::Open && !self.link.session.is_inside
    }

    pub fn add_to(&self, totals: &mut ShardReport) {
        totals.connections += u64::from(self.is_listed());
        for channel in self.channels.values().filter(|it| it.is_open()) {
            totals.counters.messages += channel.all_counts();
            totals.channels += u64::from(self.is_listed());
            totals.publishers += u64::from(self.is_listed() && channel.counts[Event::Publish] > 0);
        }
    }

    /// `None` unless it is a client's, and open.
    pub fn report(&self, bytes: [u64; 2], cx: &Context) -> Option<ConnectionReport> {
        let session = &self.link.session;
        let is_held_up = matches!(self.pause(), Some(Pause::Window | Pause::Gate | Pause::Staging));
        self.is_listed().then(|| ConnectionReport {
            addr: self.addr(),
            peer: self.link.peer.to_owned(),
            user: session.user.clone(),
            vhost: session.vhost.clone(),
            mechanism: session.mechanism.clone(),
            client_properties: session.client_properties.clone(),
            since_ms: session.since_ms,
            frame_max: session.frame_max,
            channel_max: session.channel_max,
            heartbeat_seconds: self.heartbeat.period_ms / 1000,
            state: match (cx.gauges.full_disks > 0, is_held_up) {
                (true, true) => "blocked",
                (true, false) => "blocking",
                (false, true) => "flow",
                (false, false) => "running",
            },
            bytes,
            channels: self
                .channels
                .values()
                .filter(|it| it.is_open())
                .map(|it| it.report())
                .collect(),
        })
    }
}
