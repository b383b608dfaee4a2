//! The management database, as RabbitMQ calls it: a copy of the topology, and the latest
//! statistics of its parts. It is in memory, and the API and the metrics are read from it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashSet;

use super::change_log::{ChangeLog, Changed};
use super::connection_index::ConnectionIndex;
use super::exchange_stats::ExchangeStats;
use super::history::{Figures, History, Subject, figures};
use super::node_totals::{CHURN, NodeTotals};
use super::peer_figures::{Changes, Counters, Fetch, Figure, Senders, Source, Summary};
use super::queue_stats::{QueueStats, depths};
use super::rates::{Growth, RateCounters, steady_span};
use crate::admin::broker::Listener;
use crate::admin::cluster::{Health, View};
use crate::base::ids::{ExchangeId, IdMap, Name, NodeId, QueueId};
use crate::base::limits::{RATE_INTERVAL_MS, REPORT_ROWS};
use crate::catalog::Bindings;
use crate::raft::Reign;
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

/// What all queues hold together, indexed by depth.
#[derive(Clone, Copy, Default)]
struct Backlog([u64; 3]);

impl Backlog {
    /// Adds or subtracts a queue's share, as `change` does. The messages that a delayed exchange
    /// holds are in no queue yet, so they do not count.
    fn adjust(&mut self, def: &QueueDef, queue: &QueueStats, change: fn(u64, u64) -> u64) {
        if def.hidden_queue_of.is_none() {
            let share = depths(&queue.report);
            self.0 = std::array::from_fn(|at| change(self.0[at], share[at]));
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
    view: Arc<View>,
    senders: Senders,
    /// Only a node of a cluster keeps one.
    change_log: Option<ChangeLog>,
    /// Those of all nodes that answer.
    pub queue_stats: IdMap<QueueId, Box<QueueStats>>,
    backlog: Backlog,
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
    /// This node's part of those two.
    own_counters: Counters,
    pub own_churn: RateCounters<{ CHURN.len() }>,
    /// For the [`super::RESOURCE_FIELDS`].
    pub resources: RateCounters<3>,
    /// Each shard's CPU time, in milliseconds.
    pub busy: Vec<RateCounters<1>>,
    /// The histogram of all this node's queues, deleted ones too.
    pub time_in_queue: QueueTimes,
    pub unroutable: Unroutable,
    /// Made for the first route that is worked out.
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
    pub(in crate::admin) fn new(
        feed: Feed,
        view: Arc<View>,
        started: Instant,
        history_bytes: usize,
    ) -> Self {
        Self {
            feed,
            topology: Topology::default(),
            bindings: Bindings::default(),
            queues: BTreeMap::new(),
            senders: Senders::default(),
            change_log: view.roster().map(|_| ChangeLog::default()),
            view,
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
            own_counters: Counters::default(),
            own_churn: RateCounters::new(started),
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
            Change::Replace { .. } | Change::Author(_) | Change::DecidedHere(_) => {}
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
                self.drop_stats(def);
                self.last_active_s.remove(&def.id);
                self.forget(&Subject::Queue(def.id));
            }
            Change::Remove(Entity::Exchange(def)) => {
                self.exchange_stats.remove(&def.id);
                self.senders.forget_exchange(def.id);
                self.change_log.iter_mut().for_each(|it| it.forget(Changed::Exchange(def.id)));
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

    fn drop_stats(&mut self, def: &QueueDef) {
        if let Some(stats) = self.queue_stats.remove(&def.id) {
            self.backlog.adjust(def, &stats, u64::strict_sub);
            self.changed.insert(Subject::Vhost(def.vhost.clone()));
            self.change_log.iter_mut().for_each(|it| it.forget(Changed::Queue(def.id)));
        }
    }

    /// Takes a shard's report. The topology here is never behind a shard's, so a queue or exchange
    /// that it lacks has been deleted.
    pub(in crate::admin) fn record(&mut self, activity: Activity) {
        let (node, mut waits) = (self.view.own(), IdMap::from_iter(activity.waits));
        let sources = activity
            .reigns
            .iter()
            .map(|&(group, reign)| (group, Source { node, reign: Reign(reign) }));
        let sources = IdMap::from_iter(sources);
        for (id, report) in activity.queues {
            let group = self.topology.queue(id).and_then(|def| def.shard.group());
            let source = group.and_then(|it| sources.get(&it).copied());
            let source = source.unwrap_or(Source { node, ..Source::default() });
            self.record_queue(id, source, report, waits.remove(&id), Growth::Recent);
        }
        sources.into_iter().for_each(|(group, source)| self.senders.note_reported(group, source));
        self.unroutable.absorb(activity.unroutable, |id| self.topology.exchange(id).is_some());
        self.now_ms = activity.now_ms;
        self.depths.set_totals(self.backlog.0);
        for (id, count) in activity.exchanges {
            if let Some(stats) = self.changing_exchange(id) {
                stats.record(count);
                self.change_log.iter_mut().for_each(|it| it.note(Changed::Exchange(id)));
            }
        }
    }

    /// What a deposed leader says is left out.
    fn record_queue(
        &mut self,
        id: QueueId,
        source: Source,
        report: QueueReport,
        waits: Option<QueueTimes>,
        growth: Growth,
    ) {
        let Some(def) = self.topology.queue(id).filter(|it| !it.is_retired()) else { return };
        let known = self.queue_stats.get(&id).map(|it| it.source().reign);
        if Some(source.reign) < known.max(self.view.placement(def.shard).reign) {
            return;
        }
        let stats = self.queue_stats.entry(id).or_insert_with(|| {
            if growth == Growth::Recent {
                self.history.note_first_use(Subject::Queue(id));
            }
            Box::default()
        });
        self.backlog.adjust(def, stats, u64::strict_sub);
        stats.follow(source);
        if stats.record(report) && def.is_listed() {
            self.last_active_s.insert(id, self.started.elapsed().as_secs() as u32);
            self.changed.extend([Subject::Queue(id), Subject::Vhost(def.vhost.clone())]);
        }
        if growth == Growth::Past {
            stats.forget_growth();
        }
        self.backlog.adjust(def, stats, u64::strict_add);
        let is_own = source.node == self.view.own();
        if let Some(histogram) = waits {
            let known = stats.time_in_queue.get_or_insert_default();
            if is_own {
                self.time_in_queue.add_growth(known, &histogram);
            }
            **known = histogram;
        }
        match &mut self.change_log {
            Some(log) if is_own => log.note(Changed::Queue(id)),
            Some(log) => log.forget(Changed::Queue(id)),
            None => {}
        }
    }

    fn changing_exchange(&mut self, id: ExchangeId) -> Option<&mut ExchangeStats> {
        self.topology.exchange(id)?;
        self.changed.insert(Subject::Exchange(id));
        Some(self.exchange_stats.entry(id).or_insert_with(|| {
            self.history.note_first_use(Subject::Exchange(id));
            ExchangeStats::new(self.interval_began)
        }))
    }

    fn count(&mut self, old: Counters, new: Counters, growth: Growth) {
        self.messages.grow(old.messages.0, new.messages.0, growth);
        self.churn.grow(old.churn, new.churn, growth);
    }

    pub(in crate::admin) fn record_totals(&mut self, totals: &NodeTotals, started: Instant) {
        let old = std::mem::replace(&mut self.own_counters, Counters::of(totals));
        self.count(old, self.own_counters, Growth::Recent);
        self.own_churn.set_totals(totals.churn());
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
        self.own_churn.end_interval(now);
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
                figures(report.counts, depths(&report))
            }
            Subject::Exchange(id) => figures(
                self.exchange_stats.get(id).map(|it| it.events_of_cluster()).unwrap_or_default(),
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

    /// Those of [`Self::routing`], if that has been called.
    pub(in crate::admin) fn routing_if_made(&self) -> Option<&RoutingTable> {
        self.routing.as_ref()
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
            + self.senders.bytes()
            + self.change_log.as_ref().map_or(0, ChangeLog::bytes)
            + self.connections.bytes()
            + self.routing.as_ref().map_or(0, |_| self.routing_bytes)
    }

    pub(in crate::admin) fn queue_count(&self) -> usize {
        self.queues.values().map(BTreeMap::len).sum()
    }

    /// In the order of their vhosts and names.
    pub(in crate::admin) fn listed_queues(&self) -> impl Iterator<Item = &QueueDef> {
        self.queues.values().flat_map(BTreeMap::values).map(|it| &**it)
    }

    /// The queues of all nodes that are stopped by damaged files.
    pub(in crate::admin) fn damaged_queues(&self) -> impl Iterator<Item = &QueueDef> {
        let damaged = self.queue_stats.iter().filter(|(_, it)| it.report.is_damaged);
        damaged.filter_map(|(&id, _)| self.topology.queue(id)).map(|it| &**it)
    }

    /// The value of a global parameter, if that is a string.
    pub(in crate::admin) fn text_parameter(&self, name: &str) -> Option<String> {
        serde_json::from_str(&self.topology.parameters.get(name.as_bytes())?.json).ok()
    }
}

/// The other nodes.
impl ManagementDb {
    pub(in crate::admin) fn view(&self) -> &Arc<View> {
        &self.view
    }

    /// Drops the figures of the nodes that have gone, and of the reigns that have ended.
    pub(in crate::admin) fn set_view(&mut self, view: Arc<View>) {
        let reigns = |view: &View| Vec::from_iter(view.replicated_groups().map(|it| it.1.reign));
        let old = std::mem::replace(&mut self.view, view.clone());
        self.senders.follow(&view).into_iter().for_each(|node| self.note_silent(node));
        if reigns(&old) != reigns(&view) {
            self.drop_stats_if(|def, source| Some(source.reign) < view.placement(def.shard).reign);
        }
    }

    pub(in crate::admin) fn note_silent(&mut self, node: NodeId) {
        self.senders.note_silent(node);
        self.drop_stats_if(|_, source| source.node == node);
    }

    fn drop_stats_if(&mut self, is_stale: impl Fn(&QueueDef, Source) -> bool) {
        let stale = self.queue_stats.iter().filter_map(|(&id, stats)| {
            self.topology.queue(id).filter(|def| is_stale(def, stats.source())).cloned()
        });
        Vec::from_iter(stale).iter().for_each(|def| self.drop_stats(def));
        self.depths.set_totals(self.backlog.0);
    }

    /// Whether the queue's leader has reported. If so, a queue without statistics is unused.
    pub(in crate::admin) fn has_figures(&self, def: &QueueDef) -> bool {
        self.senders.have_reported(def.shard, &self.view)
    }

    pub(in crate::admin) fn queues_in(&self, health: Health) -> impl Iterator<Item = &QueueDef> {
        self.listed_queues().filter(move |def| self.view.placement(def.shard).health() == health)
    }

    /// The names and summaries of those that have answered.
    pub(in crate::admin) fn peer_summaries(&self) -> impl Iterator<Item = (&str, &Summary)> {
        self.view.running_peers().filter_map(|it| Some((&*it.name, self.senders.summary(it.id)?)))
    }

    pub(in crate::admin) fn summary(&self, totals: &NodeTotals, listeners: &[Listener]) -> Summary {
        Summary {
            serial: self.change_log.as_ref().map_or(0, ChangeLog::latest),
            reigns: self.senders.reigns_of(self.view.own()),
            counters: Counters::of(totals),
            clients: totals.clients(),
            alarm: totals.alarm(),
            listeners: listeners.into(),
        }
    }

    pub(in crate::admin) fn changes_after(&self, serial: u64) -> Changes {
        let figure = |changed| match changed {
            Changed::Queue(id) => {
                let stats = &self.queue_stats[&id];
                let waits = stats.time_in_queue.clone();
                Figure::Queue(id, stats.source().reign, stats.report.into(), waits)
            }
            Changed::Exchange(id) => Figure::Exchange(id, self.exchange_stats[&id].own_part()),
        };
        let page = self.change_log.iter().flat_map(|log| log.after(serial)).take(REPORT_ROWS);
        Changes(page.map(|(serial, changed)| (serial, figure(changed))).collect())
    }

    pub(in crate::admin) fn begin_fetch(&self, node: NodeId) -> Option<Fetch> {
        self.senders.begin_fetch(node)
    }

    /// Returns whether the fetch may go on.
    pub(in crate::admin) fn record_changes(&mut self, fetch: &mut Fetch, changes: Changes) -> bool {
        if !self.senders.is_current(fetch, &self.view) {
            return false;
        }
        for (serial, figure) in changes.0 {
            match figure {
                Figure::Queue(id, reign, report, waits) => {
                    fetch.advance(serial, self.topology.queue(id).is_some());
                    let source = Source { node: fetch.node, reign };
                    self.record_queue(id, source, *report, waits.map(|it| *it), fetch.growth);
                }
                Figure::Exchange(id, part) => {
                    let is_known = self.topology.exchange(id).is_some();
                    fetch.advance(serial, is_known);
                    let old = is_known.then(|| self.senders.count_exchange(fetch, id, part));
                    if let Some((old, stats)) = old.zip(self.changing_exchange(id)) {
                        stats.record_other_part(old, part, fetch.growth);
                    }
                }
            }
        }
        self.depths.set_totals(self.backlog.0);
        true
    }

    /// Follows the last changes at once.
    pub(in crate::admin) fn finish_fetch(&mut self, fetch: Fetch, summary: Summary) {
        let new = summary.counters;
        let old = self.senders.finish_fetch(&fetch, summary);
        self.count(old, new, fetch.growth);
    }
}
