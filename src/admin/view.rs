//! The admin thread's picture of the broker: the topology, and the latest figures of its parts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::census::Census;
use super::meter::Meter;
use super::totals::CHURN;
use crate::base::ids::{ExchangeId, IdMap, Name, QueueId};
use crate::catalog::Bindings;
use crate::runtime::Feed;
use crate::stats::{Activity, EVENTS, QueueReport, Unroutable, Waits};
use crate::topology::{Change, Destination, Entity, QueueDef, RoutingTable, Topology};

/// Of a queue that has been used.
pub(super) struct QueueFigures {
    pub def: Arc<QueueDef>,
    pub report: QueueReport,
    pub meter: Meter<EVENTS>,
    /// All its messages, the ready ones and the unacknowledged ones.
    pub depths: Meter<3>,
    pub waits: Option<Box<Waits>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub ready: u64,
    pub unacked: u64,
    pub bytes: u64,
    pub damaged: u64,
}

impl Backlog {
    /// `change` adds or subtracts. What an exchange holds back is in no queue yet.
    fn adjust(&mut self, queue: &QueueFigures, change: fn(u64, u64) -> u64) {
        self.damaged = change(self.damaged, queue.report.is_damaged.into());
        if queue.def.holds_for.is_none() {
            let QueueReport { ready, unacked, ready_bytes, unacked_bytes, .. } = queue.report;
            self.ready = change(self.ready, ready);
            self.unacked = change(self.unacked, unacked);
            self.bytes = change(self.bytes, ready_bytes + unacked_bytes);
        }
    }
}

fn depths(ready: u64, unacked: u64) -> [u64; 3] {
    [ready + unacked, ready, unacked]
}

pub(super) struct View {
    feed: Feed,
    pub topology: Topology,
    pub bindings: Bindings,
    /// Those that clients can name, by vhost and name.
    pub queues: BTreeMap<Name, BTreeMap<Name, Arc<QueueDef>>>,
    pub queue_figures: IdMap<QueueId, QueueFigures>,
    /// Of all queues.
    pub backlog: Backlog,
    pub depths: Meter<3>,
    /// Published, and sent on to queues.
    pub exchange_meters: IdMap<ExchangeId, Meter<2>>,
    pub census: Census,
    pub messages: Meter<EVENTS>,
    pub churn: Meter<{ CHURN.len() }>,
    /// Each shard's milliseconds on its core.
    pub busy: Vec<Meter<1>>,
    /// Of all queues, deleted ones too.
    pub waits: Waits,
    pub unroutable: Unroutable,
    /// Made for the first route that is explained.
    routing: Option<RoutingTable>,
    /// The shards' clock at their latest report.
    now_ms: u64,
    /// Whatever has no meter yet had done nothing by then.
    rolled: Instant,
}

impl View {
    pub(super) fn new(feed: Feed, started: Instant) -> Self {
        Self {
            feed,
            topology: Topology::default(),
            bindings: Bindings::default(),
            queues: BTreeMap::new(),
            queue_figures: IdMap::default(),
            backlog: Backlog::default(),
            depths: Meter::new(started),
            exchange_meters: IdMap::default(),
            census: Census::default(),
            messages: Meter::new(started),
            churn: Meter::new(started),
            busy: Vec::new(),
            waits: Waits::default(),
            unroutable: Unroutable::default(),
            routing: None,
            now_ms: 0,
            rolled: started,
        }
    }

    /// After this it has every change that any client has been told of.
    pub(super) fn catch_up(&mut self) {
        while let Ok(changes) = self.feed.try_recv() {
            changes.iter().for_each(|change| self.apply(change));
        }
    }

    fn apply(&mut self, change: &Change) {
        self.topology.apply(change);
        self.bindings.apply(change);
        self.routing.iter_mut().for_each(|routing| routing.apply(change));
        match change {
            Change::Add(Entity::Queue(def)) | Change::Replace { new: Entity::Queue(def), .. }
                if def.holds_for.is_none() =>
            {
                self.queues
                    .entry(def.vhost.clone())
                    .or_default()
                    .insert(def.name.clone(), def.clone());
            }
            Change::Remove(Entity::Queue(def)) => {
                if let (Some(queues), None) = (self.queues.get_mut(&def.vhost), def.holds_for) {
                    queues.remove(&def.name);
                }
                if let Some(figures) = self.queue_figures.remove(&def.id) {
                    self.backlog.adjust(&figures, u64::strict_sub);
                }
            }
            Change::Remove(Entity::Exchange(def)) => {
                self.exchange_meters.remove(&def.id);
                self.unroutable.forget(def.id);
            }
            Change::Remove(Entity::Vhost(def)) => _ = self.queues.remove(&def.name),
            _ => {}
        }
    }

    /// The view is never behind a shard, so what it does not know has been deleted.
    pub(super) fn record(&mut self, activity: Activity) {
        for (id, report) in activity.queues {
            let Some(def) = self.topology.queue(id) else { continue };
            let figures = self.queue_figures.entry(id).or_insert_with(|| QueueFigures {
                def: def.clone(),
                report: QueueReport::default(),
                meter: Meter::new(self.rolled),
                depths: Meter::new(self.rolled),
                waits: None,
            });
            self.backlog.adjust(figures, u64::strict_sub);
            (figures.report, figures.meter.totals) = (report, report.counts.0);
            figures.depths.totals = depths(report.ready, report.unacked);
            self.backlog.adjust(figures, u64::strict_add);
        }
        for (id, waits) in activity.waits {
            let Some(figures) = self.queue_figures.get_mut(&id) else { continue };
            let known = figures.waits.get_or_insert_default();
            self.waits.add_growth(known, &waits);
            **known = waits;
        }
        self.unroutable.absorb(activity.unroutable, |id| self.topology.exchange(id).is_some());
        self.now_ms = activity.now_ms;
        self.depths.totals = depths(self.backlog.ready, self.backlog.unacked);
        for (id, crate::stats::ExchangeCount { published, routed }) in activity.exchanges {
            if self.topology.exchange(id).is_some() {
                let meter = self.exchange_meters.entry(id).or_insert(Meter::new(self.rolled));
                meter.totals = [meter.totals[0] + published, meter.totals[1] + routed];
            }
        }
    }

    pub(super) fn roll_meters(&mut self, now: Instant) {
        for queue in self.queue_figures.values_mut() {
            queue.meter.roll(now);
            queue.depths.roll(now);
        }
        self.depths.roll(now);
        self.exchange_meters.values_mut().for_each(|it| it.roll(now));
        self.messages.roll(now);
        self.churn.roll(now);
        self.busy.iter_mut().for_each(|it| it.roll(now));
        self.rolled = now;
    }

    /// Of a queue's oldest message, or 0 if it has none.
    pub(super) fn age_ms(&self, report: &QueueReport) -> u64 {
        report.oldest_ms.map_or(0, |at_ms| self.now_ms.saturating_sub(at_ms))
    }

    /// The routing tables that a shard has.
    pub(super) fn routing(&mut self) -> &RoutingTable {
        self.routing.get_or_insert_with(|| {
            // In the order of their targets, so that a router only ever appends.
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

    pub(super) fn queue_count(&self) -> usize {
        self.queues.values().map(BTreeMap::len).sum()
    }
}
