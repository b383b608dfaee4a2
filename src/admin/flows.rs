//! The ways that messages can take through a vhost: forwards from a queue's dead letters, and
//! backwards from a queue or an exchange.
//!
//! Where the key is known and decides, the routing tables say where a message goes. Elsewhere every
//! binding is a way that it may take. So no real message goes where these do not lead.

use std::collections::VecDeque;

use hashbrown::HashMap;
use serde::Serialize;

use super::stats::ManagementDb;
use crate::base::ids::{ExchangeId, IdMap, IdSet, Name, Target};
use crate::routing::Kind;
use crate::topology::{Destination, ExchangeDef, QueueDef};

/// How many of a queue's own keys are tried, if its dead letters keep theirs.
const OWN_KEYS_MAX: usize = 16;
/// The links that one search for feeders follows forwards. Any queue beyond that may be a feeder.
const SEARCH_LINKS_MAX: usize = 1_000_000;
/// What it costs to begin a walk, in links.
const WALK_LINKS: usize = 8;

/// Which messages take a link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Reach {
    Always,
    /// Dead letters that have their queue's name or one of its binding keys for a key.
    Likely,
    /// It depends on the message, or on chance.
    Possible,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Via {
    Binding,
    Alternate,
    DeadLetter,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum End {
    Existing(Destination),
    MissingQueue(Name),
    MissingExchange(Name),
}

#[derive(Clone)]
pub(super) struct Link {
    pub from: Destination,
    pub to: End,
    pub via: Via,
    pub reach: Reach,
    /// The key of the messages that take it, if that is known.
    pub key: Option<Name>,
}

impl Link {
    fn exchange_reached(&self) -> Option<ExchangeId> {
        if let End::Existing(Destination::Exchange(id)) = self.to { Some(id) } else { None }
    }
}

/// Without the database's routing tables, no key decides anything.
#[derive(Clone, Copy)]
pub(super) struct Flows<'a> {
    db: &'a ManagementDb,
    vhost: &'a Name,
}

impl<'a> Flows<'a> {
    pub(super) fn new(db: &'a ManagementDb, vhost: &'a Name) -> Self {
        Self { db, vhost }
    }

    fn exchange(self, id: ExchangeId) -> &'a ExchangeDef {
        self.db.topology.exchange(id).expect("it was found under the same lock")
    }

    fn exchange_named(self, name: &Name) -> End {
        match self.db.topology.exchange_named(self.vhost, name) {
            Ok(def) => End::Existing(Destination::Exchange(def.id)),
            Err(_) => End::MissingExchange(name.clone()),
        }
    }

    fn queues(self) -> impl Iterator<Item = &'a QueueDef> {
        self.db.queues.get(self.vhost).into_iter().flat_map(|it| it.values()).map(|it| &**it)
    }

    /// All that an exchange is bound to, each once.
    fn destinations(self, exchange: &ExchangeDef) -> Vec<Destination> {
        if exchange.name.is_empty() {
            return self.queues().map(|it| Destination::Queue(it.id)).collect();
        }
        let mut all =
            Vec::from_iter(self.db.bindings.from(exchange.id).iter().map(|it| it.destination));
        all.dedup();
        all
    }

    /// The alternate, unless the exchange matches every message.
    fn usable_alternate(self, exchange: &ExchangeDef) -> Option<Name> {
        let can_miss = matches!(exchange.kind, Kind::Direct | Kind::Topic | Kind::Headers);
        exchange.alternate().filter(|_| can_miss || self.db.bindings.from(exchange.id).is_empty())
    }

    /// Where one exchange sends a message.
    fn links_from(self, exchange: &ExchangeDef, key: Option<&Name>) -> Vec<Link> {
        let from = Destination::Exchange(exchange.id);
        let link = |to, via, reach| Link { from, to, via, reach, key: key.cloned() };
        let matched = key.and_then(|key| self.db.routing_if_made()?.matches(exchange.id, key));
        let is_decided = matched.is_some() || exchange.kind == Kind::Fanout;
        let destinations = match matched {
            Some(targets) => targets.into_iter().map(destination_of).collect(),
            None => self.destinations(exchange),
        };
        let is_certain = is_decided || destinations.is_empty();
        let reach = if is_certain { Reach::Always } else { Reach::Possible };
        let mut links = Vec::from_iter(
            destinations.into_iter().map(|it| link(End::Existing(it), Via::Binding, reach)),
        );
        if exchange.name.is_empty() {
            let missing = key.filter(|_| links.is_empty()).cloned().map(End::MissingQueue);
            links.extend(missing.map(|to| link(to, Via::Binding, reach)));
        } else if !is_decided || links.is_empty() {
            let alternate = self.usable_alternate(exchange).map(|it| self.exchange_named(&it));
            links.extend(alternate.map(|to| link(to, Via::Alternate, reach)));
        }
        links
    }

    /// A link, and all that follow it. Each comes after one that leads to it.
    fn walk(self, first: Link) -> Vec<Link> {
        let (mut links, mut visited) = (Vec::new(), IdSet::default());
        let mut pending = VecDeque::from([first]);
        while let Some(link) = pending.pop_front() {
            if let Some(id) = link.exchange_reached().filter(|&id| visited.insert(id)) {
                // An exchange is entered by a certain way if there is one.
                for mut next in self.links_from(self.exchange(id), link.key.as_ref()) {
                    next.reach = next.reach.max(link.reach);
                    match next.reach {
                        Reach::Always => pending.push_front(next),
                        Reach::Likely | Reach::Possible => pending.push_back(next),
                    }
                }
            }
            links.push(link);
        }
        links
    }

    fn dead_letter_link(self, queue: &QueueDef) -> Option<Link> {
        let target = queue.settings.dead_lettering.as_ref()?;
        Some(Link {
            from: Destination::Queue(queue.id),
            to: self.exchange_named(&target.exchange),
            via: Via::DeadLetter,
            reach: Reach::Always,
            key: target.routing_key.clone(),
        })
    }

    /// The links that dead letters with one of the queue's own keys are sure to take.
    fn likely_links(self, queue: &QueueDef, first: &Link) -> Vec<Link> {
        let bindings = self.db.bindings.to(first.from);
        let keys = [&queue.name].into_iter().chain(bindings.iter().map(|it| &it.key));
        let walks =
            keys.take(OWN_KEYS_MAX).map(|key| Link { key: Some(key.clone()), ..first.clone() });
        walks.flat_map(|it| self.walk(it)).filter(|it| it.reach == Reach::Always).collect()
    }

    /// Where a queue's dead letters go, the surest links first.
    pub(super) fn dead_letter_path(self, queue: &QueueDef) -> Vec<Link> {
        let Some(first) = self.dead_letter_link(queue) else { return Vec::new() };
        let mut links = self.walk(first.clone());
        if first.key.is_none() {
            let likely = self.likely_links(queue, &first);
            let likely = IdSet::from_iter(likely.iter().map(|it| (it.from, &it.to, it.via)));
            for link in links.iter_mut().filter(|it| it.reach == Reach::Possible) {
                if likely.contains(&(link.from, &link.to, link.via)) {
                    link.reach = Reach::Likely;
                }
            }
        }
        links.sort_by_key(|it| it.reach);
        links
    }

    /// The bindings and alternates that lead to the goal through any number of exchanges, the
    /// nearest first.
    pub(super) fn links_before(self, goal: Destination) -> Vec<Link> {
        let topology = &self.db.topology;
        let mut ids = topology.vhost(self.vhost).map_or(Vec::new(), |it| it.exchange_ids());
        ids.sort_unstable();
        let mut by_alternate = IdMap::<_, Vec<_>>::default();
        for id in ids {
            if let Some(name) = self.usable_alternate(self.exchange(id)) {
                by_alternate.entry(self.exchange_named(&name)).or_default().push(id);
            }
        }
        let default = topology.exchange_named(self.vhost, b"").ok().map(|it| it.id);
        let (mut links, mut visited) = (Vec::new(), IdSet::from_iter([goal]));
        let mut pending = VecDeque::from([goal]);
        while let Some(next) = pending.pop_front() {
            let to = End::Existing(next);
            let mut bound = Vec::from_iter(self.db.bindings.to(next).iter().map(|it| it.source));
            bound.dedup();
            bound.extend(default.filter(|_| matches!(next, Destination::Queue(_))));
            let alternates = by_alternate.remove(&to).into_iter().flatten();
            let sources = bound.into_iter().map(|id| (id, Via::Binding));
            for (id, via) in sources.chain(alternates.map(|id| (id, Via::Alternate))) {
                let is_certain = self.exchange(id).kind == Kind::Fanout;
                let reach = if is_certain { Reach::Always } else { Reach::Possible };
                let from = Destination::Exchange(id);
                links.push(Link { from, to: to.clone(), via, reach, key: None });
                pending.extend(visited.insert(from).then_some(from));
            }
        }
        links
    }

    /// The exchanges from which a message can come to the goal: itself if it is one, and then the
    /// nearest first.
    pub(super) fn exchanges_before(self, goal: Destination) -> Vec<ExchangeId> {
        let (links, mut seen) = (self.links_before(goal), IdSet::default());
        let ends = [goal].into_iter().chain(links.iter().map(|it| it.from));
        let ids =
            ends.filter_map(|it| if let Destination::Exchange(id) = it { Some(id) } else { None });
        ids.filter(|&id| seen.insert(id)).collect()
    }

    /// The queues whose dead letters can come to the goal, each as its link to its dead-letter
    /// exchange. The reach is that of the whole way, and the surest come first.
    pub(super) fn dead_letter_sources(self, goal: Destination) -> Vec<Link> {
        let (before, goal) = (IdSet::from_iter(self.exchanges_before(goal)), End::Existing(goal));
        let (mut known, mut spent) = (HashMap::new(), 0);
        let reach_in = |links: Vec<Link>, spent: &mut usize| {
            *spent += WALK_LINKS + links.len();
            links.iter().filter(|it| it.to == goal).map(|it| it.reach).min()
        };
        let sources = self.queues().filter_map(|queue| {
            let first = self.dead_letter_link(queue)?;
            let exchange = first.exchange_reached().filter(|id| before.contains(id))?;
            let mut reach = (*known.entry((exchange, first.key.clone())).or_insert_with(|| {
                match spent < SEARCH_LINKS_MAX {
                    true => reach_in(self.walk(first.clone()), &mut spent),
                    false => Some(Reach::Possible),
                }
            }))?;
            if (reach, &first.key) == (Reach::Possible, &None)
                && spent < SEARCH_LINKS_MAX
                && reach_in(self.likely_links(queue, &first), &mut spent).is_some()
            {
                reach = Reach::Likely;
            }
            Some(Link { reach, ..first })
        });
        let mut sources = Vec::from_iter(sources);
        sources.sort_by_key(|it| it.reach);
        sources
    }
}

fn destination_of(target: Target) -> Destination {
    target.as_queue().map_or_else(Destination::Exchange, |addr| Destination::Queue(addr.id()))
}
