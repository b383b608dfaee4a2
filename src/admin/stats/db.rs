//! The management database, as RabbitMQ calls it: a copy of the topology, and the latest
//! statistics of its parts. It is in memory, and the API and the metrics are read from it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashSet;

use super::connection_index::ConnectionIndex;
use super::exchange_stats::ExchangeStats;
use super::history::{Figures, History, Subject, figures};
use super::node_totals::{CHURN, NodeTotals};
use super::queue_stats::{QueueStats, depths};
use super::rates::{RateCounters, steady_span};
use crate::base::ids::{ExchangeId, IdMap, Name, QueueId};
use crate::base::limits::RATE_INTERVAL_MS;
use crate::catalog::Bindings;
use crate::runtime::Feed;
use crate::stats::{Activity, Counts, EVENTS, QueueReport, QueueTimes, Unroutable};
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
    /// How many queues are stopped by damaged files.
    pub damaged: u64,
}

impl Backlog {
    /// Adds or subtracts a queue's share, as `change` does. The messages that a delayed exchange
    /// holds are in no queue yet, so they do not count.
    fn adjust(&mut self, def: &QueueDef, queue: &QueueStats, change: fn(u64, u64) -> u64) {
        self.damaged = change(self.damaged, queue.report.is_damaged.into());
        if def.hidden_queue_of.is_none() {
            let QueueReport { ready, unacked, .. } = queue.report;
            self.ready = change(self.ready, ready);
            self.unacked = change(self.unacked, unacked);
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
    pub exchange_stats: IdMap<ExchangeId, ExchangeStats>,
    /// When each listed queue was made or last seen to change, in seconds since the start.
    last_active_s: IdMap<QueueId, u32>,
    pub history: History,
    /// What has changed since the history's last round.
    changed: HashSet<Subject>,
    pub connections: ConnectionIndex,
    /// The events of all channels, closed ones too.
    pub messages: RateCounters<EVENTS>,
    pub churn: RateCounters<{ CHURN.len() }>,
    /// For the [`super::RESOURCE_FIELDS`].
    pub resources: RateCounters<3>,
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
    started: Instant,
}

impl ManagementDb {
    pub(in crate::admin) fn new(feed: Feed, started: Instant, history_bytes: usize) -> Self {
        Self {
            feed,
            topology: Topology::default(),
            bindings: Bindings::default(),
            queues: BTreeMap::new(),
            queue_stats: IdMap::default(),
            backlog: Backlog::default(),
            depths: RateCounters::new(started),
            exchange_stats: IdMap::default(),
            last_active_s: IdMap::default(),
            history: History::new(history_bytes),
            changed: HashSet::new(),
            connections: ConnectionIndex::default(),
            messages: RateCounters::new(started),
            churn: RateCounters::new(started),
            resources: RateCounters::new(started),
            busy: Vec::new(),
            time_in_queue: QueueTimes::default(),
            unroutable: Unroutable::default(),
            routing: None,
            routing_bytes: 0,
            now_ms: 0,
            interval_began: started,
            started,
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
            Change::Replace { .. } | Change::Author(_) => {}
        }
        match change {
            Change::Add(Entity::Queue(def)) | Change::Replace { new: Entity::Queue(def), .. }
                if def.is_listed() =>
            {
                self.queues
                    .entry(def.vhost.clone())
                    .or_default()
                    .insert(def.name.clone(), def.clone());
                self.last_active_s.entry(def.id).or_insert(self.started.elapsed().as_secs() as u32);
            }
            // A queue that is replaced by one that is not listed has been retired.
            Change::Remove(Entity::Queue(def))
            | Change::Replace { old: Entity::Queue(def), .. } => {
                if let Some(queues) = self.queues.get_mut(&def.vhost).filter(|_| def.is_listed()) {
                    queues.remove(&def.name);
                }
                if let Some(stats) = self.queue_stats.remove(&def.id) {
                    self.backlog.adjust(def, &stats, u64::strict_sub);
                    self.changed.insert(Subject::Vhost(def.vhost.clone()));
                }
                self.last_active_s.remove(&def.id);
                self.forget(&Subject::Queue(def.id));
            }
            Change::Remove(Entity::Exchange(def)) => {
                self.exchange_stats.remove(&def.id);
                self.forget(&Subject::Exchange(def.id));
                self.unroutable.forget(def.id);
            }
            Change::Remove(Entity::Vhost(def)) => {
                self.queues.remove(&def.name);
                self.forget(&Subject::Vhost(def.name.clone()));
            }
            _ => {}
        }
    }

    fn forget(&mut self, subject: &Subject) {
        self.changed.remove(subject);
        self.history.forget(subject);
    }

    /// Takes a shard's report. The topology here is never behind a shard's, so a queue or exchange
    /// that it lacks has been deleted.
    pub(in crate::admin) fn record(&mut self, activity: Activity) {
        let now_s = self.started.elapsed().as_secs() as u32;
        for (id, report) in activity.queues {
            let Some(def) = self.topology.queue(id).filter(|it| !it.is_retired()) else { continue };
            let stats = self.queue_stats.entry(id).or_insert_with(|| {
                self.history.note_first_use(Subject::Queue(id));
                Box::default()
            });
            self.backlog.adjust(def, stats, u64::strict_sub);
            if stats.record(report) && def.is_listed() {
                self.last_active_s.insert(id, now_s);
                self.changed.extend([Subject::Queue(id), Subject::Vhost(def.vhost.clone())]);
            }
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
        for (id, count) in activity.exchanges {
            if self.topology.exchange(id).is_some() {
                let stats = self.exchange_stats.entry(id).or_insert_with(|| {
                    self.history.note_first_use(Subject::Exchange(id));
                    ExchangeStats::new(self.interval_began)
                });
                stats.record(count);
                self.changed.insert(Subject::Exchange(id));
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
        self.queue_stats.values_mut().for_each(|it| it.end_interval(span, self.now_ms));
        self.depths.end_interval(now);
        self.exchange_stats.values_mut().for_each(|it| it.end_interval(now));
        self.messages.end_interval(now);
        self.churn.end_interval(now);
        self.busy.iter_mut().for_each(|it| it.end_interval(now));
        self.interval_began = now;
    }

    /// Adds the present figures to the history, with those for the [`super::RESOURCE_FIELDS`].
    pub(in crate::admin) fn extend_history(&mut self, now_s: u64, resources: [u64; 3]) {
        if self.resources.totals() == [0; 3] {
            self.resources = RateCounters::of(resources, [0.0; 3], Instant::now());
        }
        self.resources.set_totals(resources);
        self.resources.end_interval(Instant::now());
        let whole = figures(Counts(self.messages.totals()), self.depths.totals());
        self.history.advance(now_s, whole, resources);
        for subject in std::mem::take(&mut self.changed) {
            let figures = self.figures(&subject);
            self.history.record(subject, figures);
        }
    }

    /// For a subject whose own history somebody has asked for. It may have just been deleted.
    pub(in crate::admin) fn note_interest(&mut self, subject: &Subject) {
        let exists = match subject {
            Subject::Vhost(name) => self.topology.vhost(name).is_some(),
            Subject::Queue(id) => self.topology.queue(*id).is_some_and(|it| it.is_listed()),
            Subject::Exchange(id) => self.topology.exchange(*id).is_some(),
        };
        if exists {
            self.history.note_interest(subject.clone(), self.figures(subject));
        }
    }

    fn figures(&self, subject: &Subject) -> Figures {
        match subject {
            Subject::Vhost(name) => {
                let sums = self.sum_of_queues([name]);
                figures(Counts(sums.events.totals()), sums.depths.totals())
            }
            Subject::Queue(id) => {
                let report = self.queue_stats.get(id).map(|it| it.report).unwrap_or_default();
                figures(report.counts, depths(report.ready, report.unacked))
            }
            Subject::Exchange(id) => figures(
                self.exchange_stats.get(id).map(|it| it.events()).unwrap_or_default(),
                [0; 3],
            ),
        }
    }

    /// The time of day since which a queue has not changed, if that is a whole interval ago.
    pub(in crate::admin) fn idle_since(&self, queue: QueueId) -> Option<SystemTime> {
        let last_active = Duration::from_secs(u64::from(*self.last_active_s.get(&queue)?) + 1);
        let idle = self.started.elapsed().checked_sub(last_active)?;
        (idle >= Duration::from_millis(RATE_INTERVAL_MS)).then(|| SystemTime::now() - idle)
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
            + self.exchange_stats.allocation_size()
            + self.last_active_s.allocation_size()
            + self.history.bytes()
            + self.connections.bytes()
            + self.routing.as_ref().map_or(0, |_| self.routing_bytes)
    }

    pub(in crate::admin) fn queue_count(&self) -> usize {
        self.queues.values().map(BTreeMap::len).sum()
    }
}
