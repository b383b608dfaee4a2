//! A shard's copy of the topology, and the routing of a message through its exchanges.

use std::sync::Arc;

use super::{BindingDef, Change, Destination, Entity, ExchangeDef, QueueDef, Topology, delay_ms};
use crate::base::ids::{ExchangeId, IdSet, Name, QueueAddr, QueueId, Target};
use crate::base::incremental::IncrementalIdMap;
use crate::message::Properties;
use crate::routing::{Binding, Router, Scratch};

/// The cost, in routing steps, of going on to another exchange, of trying one key on an exchange,
/// and of noting one target that matches.
const HOP_STEPS: usize = 48;
const KEY_STEPS: usize = 16;
const TARGET_STEPS: usize = 2;

struct ExchangeNode {
    def: Arc<ExchangeDef>,
    router: Router<Target>,
    alternate: Option<Name>,
    deduplicates: bool,
}

#[derive(Default)]
pub struct RoutingTable {
    pub topology: Topology,
    nodes: IncrementalIdMap<ExchangeId, ExchangeNode>,
    edits: u64,
}

/// How a message comes to its first exchange.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ingress {
    Published(ExchangeId),
    /// Released by the exchange's own hidden queue, which must not take the message again.
    Released(ExchangeId),
}

/// Which messages an exchange may divert to its hidden queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Divert {
    /// Those to be delayed, and those to be checked for duplicates.
    All,
    DelayedOnly,
}

/// The shape of the path that a message has taken through the exchanges.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    SingleExchange,
    SeveralExchanges,
    /// Several exchanges, of which one leads back to the first.
    Cycle,
}

/// What routing reports as it goes, so that a route can be explained.
#[derive(Clone, Copy)]
pub(super) enum RouteEvent {
    /// Routing starts, or starts again. All earlier events are void.
    Started,
    Entered(ExchangeId),
    Matched(Target),
    /// The exchange gives the message to its hidden queue instead of to what it has matched.
    Diverted,
    /// The exchange sends the message on: to what it has matched, or else to its alternate.
    Passed {
        alternate: Option<ExchangeId>,
    },
}

/// Whether the sender must deal with the queues behind a hidden queue itself, which cannot store a
/// message that only some of them take. That is so if the message has no id to check, or has passed
/// the hidden queue and is `owed` to others.
fn cannot_resume(
    hidden_queue: &QueueDef,
    properties: &Properties,
    owed: Option<&[QueueId]>,
) -> bool {
    let rule = hidden_queue.settings.deduplication.as_ref();
    let has_id = rule.and_then(|it| properties.headers?.get(&*it.header)).is_some();
    !hidden_queue.is_stored() && (!has_id || owed.is_some_and(|it| !it.contains(&hidden_queue.id)))
}

/// The queues that a message reaches, and the scratch space for finding them.
#[derive(Default)]
pub struct Routes {
    /// Each queue once, in the order of their shards.
    pub queues: Vec<QueueAddr>,
    /// Set while routing a message that a queue keeps until every target has taken it.
    pub is_kept_by_sender: bool,
    /// Set as well if some queues have taken it: those that have not.
    pub owed: Option<Arc<[QueueId]>>,
    matching: Scratch<Target>,
    unvisited: Vec<ExchangeId>,
    /// It is that of the latest route only if that `has_hops`.
    visited: IdSet<ExchangeId>,
    has_hops: bool,
}

impl Routes {
    /// The seed decides what the random exchanges choose.
    pub fn with_seed(seed: u64) -> Self {
        Self { matching: Scratch::with_seed(seed), ..Self::default() }
    }

    /// Whether the same message could take another route the next time.
    #[inline]
    pub fn is_by_chance(&self) -> bool {
        self.matching.has_drawn
    }

    /// Whether the latest route, which began at another exchange, went on through this one.
    pub fn has_reached(&self, exchange: ExchangeId) -> bool {
        self.has_hops && self.visited.contains(&exchange)
    }

    /// Forgets the latest route.
    #[inline]
    pub fn clear(&mut self) {
        self.queues.clear();
        self.matching.steps = 0;
        self.matching.has_drawn = false;
    }

    /// How many routing steps the latest route took.
    #[inline]
    pub fn steps(&self) -> usize {
        self.matching.steps
    }

    /// Whether the latest route was given up for taking too many steps. It then has no queues.
    pub fn is_abandoned(&self) -> bool {
        self.matching.is_exhausted()
    }
}

impl RoutingTable {
    /// How many changes have been applied. A cached lookup is valid while this stays the same.
    pub fn edits(&self) -> u64 {
        self.edits
    }

    pub fn apply(&mut self, change: &Change) {
        self.edits += 1;
        self.topology.apply(change);
        match change {
            Change::Add(Entity::Exchange(def)) => {
                let router = Router::new(def.kind, def.arguments.as_table());
                let (alternate, deduplicates) = (def.alternate(), def.deduplicates());
                self.nodes.insert(
                    def.id,
                    ExchangeNode { def: def.clone(), router, alternate, deduplicates },
                );
            }
            Change::Replace { new: Entity::Exchange(def), .. } => {
                let node = self.nodes.get_mut(&def.id).expect("what is replaced exists");
                (node.def, node.alternate) = (def.clone(), def.alternate());
            }
            Change::Remove(Entity::Exchange(def)) => drop(self.nodes.remove(&def.id)),
            Change::Add(Entity::Binding(def)) => self.rebind(def, Router::bind),
            Change::Remove(Entity::Binding(def)) => self.rebind(def, Router::unbind),
            _ => {}
        }
    }

    fn rebind(&mut self, def: &BindingDef, change: fn(&mut Router<Target>, Binding<Target>)) {
        const BOUND: &str = "both ends outlive a binding";
        // A queue and an exchange may share a name, and must not share a place in a hash ring.
        let (target, target_name) = match def.destination {
            Destination::Queue(id) => {
                let queue = self.topology.queue(id).expect(BOUND);
                (Target::queue(queue.addr()), [b"q", &queue.name[..]].concat())
            }
            Destination::Exchange(id) => {
                let exchange = self.topology.exchange(id).expect(BOUND);
                (Target::exchange(id), [b"e", &exchange.name[..]].concat())
            }
        };
        let (key, arguments) = (&def.key, def.arguments.as_table());
        let binding = Binding { key, arguments, target, target_name: &target_name };
        change(&mut self.nodes.get_mut(&def.source).expect(BOUND).router, binding);
    }

    /// Fills `routes.queues` for a message with these routing keys.
    pub fn route(
        &self,
        ingress: Ingress,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        self.route_observed(ingress, keys, properties, routes, &mut |_| {});
    }

    /// What one exchange matches for every message with this key, or `None` if more than the key
    /// decides that.
    pub fn matches(&self, id: ExchangeId, key: &[u8]) -> Option<Vec<Target>> {
        self.nodes.get(&id).filter(|node| node.router.is_decided_by_key())?;
        let mut targets = Vec::new();
        self.visit(
            id,
            None,
            &[key],
            &Properties::default(),
            &mut Routes::default(),
            &mut |event| {
                if let RouteEvent::Matched(target) = event {
                    targets.push(target);
                }
            },
        );
        Some(targets)
    }

    /// As [`Self::route`], and tells `observe` what happens on the way.
    #[inline(always)]
    pub(super) fn route_observed(
        &self,
        ingress: Ingress,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        observe: &mut impl FnMut(RouteEvent),
    ) {
        // Say A and B both deduplicate, and are bound to each other. A message that waits in a
        // hidden queue forgets where it has been, so the two would divert it in turn for ever. A
        // released message is therefore first routed with no deduplication. Only if that shows no
        // way back to its exchange is it routed again with deduplication.
        let is_released = matches!(ingress, Ingress::Released(_));
        let downstream = if is_released { Divert::DelayedOnly } else { Divert::All };
        let path = self.walk(ingress, downstream, keys, properties, routes, observe);
        if path == Path::SeveralExchanges && is_released {
            self.walk(ingress, Divert::All, keys, properties, routes, observe);
        }
    }

    /// Visits every exchange that the message reaches. `downstream` applies to all but the first.
    #[inline]
    fn walk(
        &self,
        ingress: Ingress,
        downstream: Divert,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        observe: &mut impl FnMut(RouteEvent),
    ) -> Path {
        observe(RouteEvent::Started);
        let (Ingress::Published(first) | Ingress::Released(first)) = ingress;
        routes.clear();
        let divert = (ingress == Ingress::Published(first)).then_some(Divert::All);
        self.visit(first, divert, keys, properties, routes, observe);
        let mut path = Path::SingleExchange;
        routes.has_hops = !routes.unvisited.is_empty();
        if routes.has_hops {
            path = Path::SeveralExchanges;
            let divert = Some(downstream);
            routes.visited.clear();
            routes.visited.insert(first);
            while !routes.is_abandoned()
                && let Some(id) = routes.unvisited.pop()
            {
                if routes.visited.insert(id) {
                    routes.matching.steps += HOP_STEPS;
                    self.visit(id, divert, keys, properties, routes, observe);
                } else if id == first {
                    path = Path::Cycle;
                }
            }
        }
        if routes.is_abandoned() {
            routes.queues.clear();
            routes.unvisited.clear();
        } else if path != Path::SingleExchange || keys.len() > 1 {
            routes.queues.sort_unstable();
            routes.queues.dedup();
        }
        path
    }

    /// Routes through one exchange. With no `divert`, its hidden queue takes nothing.
    #[inline]
    fn visit(
        &self,
        id: ExchangeId,
        divert: Option<Divert>,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        observe: &mut impl FnMut(RouteEvent),
    ) {
        let Some(node) = self.nodes.get(&id) else { return };
        observe(RouteEvent::Entered(id));
        let vhost = || self.topology.vhost(&node.def.vhost);
        if node.def.name.is_empty() {
            let queues = keys.iter().filter_map(|&key| vhost()?.queue_addr(key));
            routes
                .queues
                .extend(queues.inspect(|&it| observe(RouteEvent::Matched(Target::queue(it)))));
            return observe(RouteEvent::Passed { alternate: None });
        }
        let before = (routes.queues.len(), routes.unvisited.len());
        let keys = if keys.len() > 1 && !node.router.reads_every_key() { &keys[..1] } else { keys };
        for key in keys {
            let targets = node.router.route(key, properties, &mut routes.matching);
            let steps = KEY_STEPS + TARGET_STEPS * targets.len();
            for target in targets {
                observe(RouteEvent::Matched(*target));
                match target.as_queue() {
                    Ok(queue) => routes.queues.push(queue),
                    Err(exchange) => routes.unvisited.push(exchange),
                }
            }
            routes.matching.steps += steps;
            if routes.is_abandoned() {
                return;
            }
        }
        let mut alternate = None;
        if let Some(name) = &node.alternate
            && before == (routes.queues.len(), routes.unvisited.len())
        {
            alternate = vhost().and_then(|vhost| vhost.exchange_id(name));
            routes.unvisited.extend(alternate);
        }
        if let (Some(hidden_queue), Some(divert)) = (node.def.hidden_queue, divert) {
            let is_routable = before != (routes.queues.len(), routes.unvisited.len());
            let is_delayed = node.def.delayed && delay_ms(properties.headers).is_some();
            let is_checked = node.deduplicates && divert == Divert::All && is_routable;
            let hidden_queue = self.topology.queue(hidden_queue);
            let bypasses = routes.is_kept_by_sender
                && hidden_queue
                    .is_some_and(|def| cannot_resume(def, properties, routes.owed.as_deref()));
            if is_delayed || is_checked && !bypasses {
                routes.queues.truncate(before.0);
                routes.unvisited.truncate(before.1);
                routes.queues.extend(hidden_queue.map(|queue| queue.addr()));
                return observe(RouteEvent::Diverted);
            }
        }
        observe(RouteEvent::Passed { alternate });
    }
}
