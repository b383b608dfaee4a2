//! The management database, as RabbitMQ calls it: a copy of the topology, and the latest
//! statistics of its parts. It is in memory, and the API and the metrics are read from it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::connection_index::ConnectionIndex;
use super::node_totals::{CHURN, NodeTotals};
use super::queue_stats::{QueueStats, depths};
use super::rates::{RateCounters, steady_span};
use crate::base::ids::{ExchangeId, IdMap, Name, QueueId};
use crate::catalog::Bindings;
use crate::runtime::Feed;
use crate::stats::{Activity, EVENTS, ExchangeCount, QueueReport, QueueTimes, Unroutable};
use crate::topology::{Change, Destination, Entity, QueueDef, RoutingTable, Topology};

/// The counters and rates of several queues together.
pub(in crate::admin) struct QueueSums {
    pub events: RateCounters<EVENTS>,
    pub depths: RateCounters<3>,
}

/// The API's name for each [`super::Depth`].
pub(in crate::admin) const DEPTH_FIELDS: [&str; 3] =
    ["messages", "messages_ready", "messages_unacknowledged"];

/// What all queues hold together.
#[derive(Clone, Copy, Default)]
pub(in crate::admin) struct Backlog {
    pub ready: u64,
    pub unacked: u64,
    pub bytes: u64,
    /// How many queues are stopped by damaged files.
    pub damaged: u64,
}

impl Backlog {
    /// Adds or subtracts a queue's share, as `change` does. The messages that a delayed exchange
    /// holds are in no queue yet, so they do not count.
    fn adjust(&mut self, def: &QueueDef, queue: &QueueStats, change: fn(u64, u64) -> u64) {
        self.damaged = change(self.damaged, queue.report.is_damaged.into());
        if def.hidden_queue_of.is_none() {
            let QueueReport { ready, unacked, ready_bytes, unacked_bytes, .. } = queue.report;
            self.ready = change(self.ready, ready);
            self.unacked = change(self.unacked, unacked);
            self.bytes = change(self.bytes, ready_bytes + unacked_bytes);
        }
    }
}

pub(in crate::admin) struct ManagementDb {
    /// The catalog's changes to the topology.
    feed: Feed,
    pub topology: Topology,
    pub bindings: Bindings,
    /// The queues that clients can name, by vhost and name.
    pub queues: BTreeMap<Name, BTreeMap<Name, Arc<QueueDef>>>,
    pub queue_stats: IdMap<QueueId, Box<QueueStats>>,
    pub backlog: Backlog,
    /// The backlog's counts, indexed by [`super::Depth`].
    pub depths: RateCounters<3>,
    /// The messages published to each exchange, and those that it sent on to queues.
    pub exchange_counters: IdMap<ExchangeId, RateCounters<2>>,
    pub connections: ConnectionIndex,
    /// The events of all channels, closed ones too.
    pub messages: RateCounters<EVENTS>,
    pub churn: RateCounters<{ CHURN.len() }>,
    /// Each shard's CPU time, in milliseconds.
    pub busy: Vec<RateCounters<1>>,
    /// The histogram of all queues, deleted ones too.
    pub time_in_queue: QueueTimes,
    pub unroutable: Unroutable,
    /// Made for the first route that is explained.
    routing: Option<RoutingTable>,
    /// What that takes, or would.
    routing_bytes: usize,
    /// The shards' clock at their latest report.
    now_ms: u64,
    /// When the current rate interval began. Counters that are made later were zero then.
    interval_began: Instant,
}

impl ManagementDb {
    pub(in crate::admin) fn new(feed: Feed, started: Instant) -> Self {
        Self {
            feed,
            topology: Topology::default(),
            bindings: Bindings::default(),
            queues: BTreeMap::new(),
            queue_stats: IdMap::default(),
            backlog: Backlog::default(),
            depths: RateCounters::new(started),
            exchange_counters: IdMap::default(),
            connections: ConnectionIndex::default(),
            messages: RateCounters::new(started),
            churn: RateCounters::new(started),
            busy: Vec::new(),
            time_in_queue: QueueTimes::default(),
            unroutable: Unroutable::default(),
            routing: None,
            routing_bytes: 0,
            now_ms: 0,
            interval_began: started,
        }
    }

    /// Applies the waiting changes. Those include every change that any client has been told of.
    pub(in crate::admin) fn catch_up(&mut self) {
        while let Ok(changes) = self.feed.try_recv() {
            changes.iter().for_each(|change| self.apply(change));
        }
    }

    fn apply(&mut self, change: &Change) {
        self.topology.apply(change);
        self.bindings.apply(change);
        self.routing.iter_mut().for_each(|routing| routing.apply(change));
        let table_bytes = |entity: &Entity| entity.weight_bytes(1) - entity.weight_bytes(0);
        match change {
            Change::Add(entity) => self.routing_bytes += table_bytes(entity),
            Change::Remove(entity) => self.routing_bytes -= table_bytes(entity),
            Change::Replace { .. } => {}
        }
        match change {
            Change::Add(Entity::Queue(def)) | Change::Replace { new: Entity::Queue(def), .. }
                if def.is_listed() =>
            {
                self.queues
                    .entry(def.vhost.clone())
                    .or_default()
                    .insert(def.name.clone(), def.clone());
            }
            // A queue that is replaced by one that is not listed has been retired.
            Change::Remove(Entity::Queue(def))
            | Change::Replace { old: Entity::Queue(def), .. } => {
                if let Some(queues) = self.queues.get_mut(&def.vhost).filter(|_| def.is_listed()) {
                    queues.remove(&def.name);
                }
                if let Some(stats) = self.queue_stats.remove(&def.id) {
                    self.backlog.adjust(def, &stats, u64::strict_sub);
                }
            }
            Change::Remove(Entity::Exchange(def)) => {
                self.exchange_counters.remove(&def.id);
                self.unroutable.forget(def.id);
            }
            Change::Remove(Entity::Vhost(def)) => _ = self.queues.remove(&def.name),
            _ => {}
        }
    }

    /// Takes a shard's report. The topology here is never behind a shard's, so a queue or exchange
    /// that it lacks has been deleted.
    pub(in crate::admin) fn record(&mut self, activity: Activity) {
        for (id, report) in activity.queues {
            let Some(def) = self.topology.queue(id).filter(|it| !it.is_retired()) else { continue };
            let stats = self.queue_stats.entry(id).or_default();
            self.backlog.adjust(def, stats, u64::strict_sub);
            stats.record(report);
            self.backlog.adjust(def, stats, u64::strict_add);
        }
        for (id, histogram) in activity.waits {
            let Some(stats) = self.queue_stats.get_mut(&id) else { continue };
            let known = stats.time_in_queue.get_or_insert_default();
            self.time_in_queue.add_growth(known, &histogram);
            **known = histogram;
        }
        self.unroutable.absorb(activity.unroutable, |id| self.topology.exchange(id).is_some());
        self.now_ms = activity.now_ms;
        self.depths.set_totals(depths(self.backlog.ready, self.backlog.unacked));
        for (id, ExchangeCount { published, routed }) in activity.exchanges {
            if self.topology.exchange(id).is_some() {
                let counters = self
                    .exchange_counters
                    .entry(id)
                    .or_insert(RateCounters::new(self.interval_began));
                let [published_before, routed_before] = counters.totals();
                counters.set_totals([published_before + published, routed_before + routed]);
            }
        }
    }

    pub(in crate::admin) fn record_totals(&mut self, totals: &NodeTotals, started: Instant) {
        self.messages.set_totals(totals.messages().0);
        self.churn.set_totals(totals.churn());
        self.busy.resize(totals.shards().len(), RateCounters::new(started));
        for (busy, shard) in self.busy.iter_mut().zip(totals.shards()) {
            busy.set_totals([shard.busy.as_millis() as u64]);
        }
    }

    /// Sums the queues of some vhosts.
    pub(in crate::admin) fn sum_of_queues<'a>(
        &self,
        vhosts: impl IntoIterator<Item = &'a Name>,
    ) -> QueueSums {
        let mut sums = QueueSums {
            events: RateCounters::new(self.interval_began),
            depths: RateCounters::new(self.interval_began),
        };
        let queues =
            vhosts.into_iter().filter_map(|it| self.queues.get(it)).flat_map(|it| it.values());
        for queue in queues.filter_map(|def| self.queue_stats.get(&def.id)) {
            sums.depths.add(&queue.depths(self.interval_began));
            sums.events.add(&queue.events(self.interval_began));
        }
        sums
    }

    /// Ends the rate interval of all counters but the connections'.
    pub(in crate::admin) fn end_rate_interval(&mut self, now: Instant) {
        let Some(span) = steady_span(self.interval_began, now) else { return };
        self.queue_stats.values_mut().for_each(|it| it.end_interval(span));
        self.depths.end_interval(now);
        self.exchange_counters.values_mut().for_each(|it| it.end_interval(now));
        self.messages.end_interval(now);
        self.churn.end_interval(now);
        self.busy.iter_mut().for_each(|it| it.end_interval(now));
        self.interval_began = now;
    }

    /// The age of a queue's oldest message, or 0 if it has none.
    pub(in crate::admin) fn age_ms(&self, report: &QueueReport) -> u64 {
        report.oldest_ms.map_or(0, |at_ms| self.now_ms.saturating_sub(at_ms))
    }

    /// The same routing tables as a shard has.
    pub(in crate::admin) fn routing(&mut self) -> &RoutingTable {
        self.routing.get_or_insert_with(|| {
            // Bindings are added in the order of their targets, so that a router only ever appends.
            let mut bindings: Vec<_> = self.bindings.iter().cloned().collect();
            bindings.sort_by_cached_key(|def| match def.destination {
                Destination::Queue(id) => Ok(self.topology.queue(id).map(|it| it.addr())),
                Destination::Exchange(id) => Err(id),
            });
            let all = self.topology.entities().chain(bindings.into_iter().map(Entity::Binding));
            let mut routing = RoutingTable::default();
            all.for_each(|entity| routing.apply(&Change::Add(entity)));
            routing
        })
    }

    /// The memory that it takes beyond its copy of the topology, which the definitions' weights cover.
    pub(in crate::admin) fn bytes(&self) -> usize {
        let histograms = self.queue_stats.values().filter(|it| it.time_in_queue.is_some()).count();
        self.queue_stats.allocation_size()
            + self.queue_stats.len() * size_of::<QueueStats>()
            + histograms * size_of::<QueueTimes>()
            + self.exchange_counters.allocation_size()
            + self.connections.bytes()
            + self.routing.as_ref().map_or(0, |_| self.routing_bytes)
    }

    pub(in crate::admin) fn queue_count(&self) -> usize {
        self.queues.values().map(BTreeMap::len).sum()
    }
}
