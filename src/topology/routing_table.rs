//! A shard's copy of the topology, and the way of a message through its exchanges.

use std::sync::Arc;

use super::{BindingDef, Change, Destination, Entity, ExchangeDef, Topology, delay_ms};
use crate::base::ids::{ExchangeId, IdSet, Name, QueueAddr, Target};
use crate::base::incremental::IncrementalIdMap;
use crate::message::Properties;
use crate::routing::{Binding, Router, Scratch};

/// The work of going on to another exchange, of trying one key on an exchange, and of noting one
/// target that it matches.
const HOP_STEPS: usize = 48;
const KEY_STEPS: usize = 16;
const TARGET_STEPS: usize = 2;

struct Node {
    def: Arc<ExchangeDef>,
    router: Router<Target>,
    alternate: Option<Name>,
    deduplicates: bool,
}

#[derive(Default)]
pub struct RoutingTable {
    pub topology: Topology,
    nodes: IncrementalIdMap<ExchangeId, Node>,
    edits: u64,
}

/// How a message comes to its first exchange.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ingress {
    Published(ExchangeId),
    /// From the exchange's own hidden queue, which must not take it again.
    Released(ExchangeId),
}

/// Which messages an exchange may divert to its hidden queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    All,
    Delayed,
}

/// Which exchanges a message has passed: its first alone, others too, or its first again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    First,
    Further,
    Back,
}

/// What a route does, for those who would follow it.
#[derive(Clone, Copy)]
pub(super) enum Step {
    /// All earlier steps are void.
    Began,
    Entered(ExchangeId),
    Matched(Target),
    /// The exchange gives the message to its hidden queue instead of what it has matched.
    Held,
    /// It sends the message on: to what it has matched, or else to its alternate.
    Passed {
        alternate: Option<ExchangeId>,
    },
}

/// The queues that a message reaches, and the scratch space for finding them.
#[derive(Default)]
pub struct Routes {
    /// In the order of their shards, each once.
    pub queues: Vec<QueueAddr>,
    matching: Scratch<Target>,
    unvisited: Vec<ExchangeId>,
    visited: IdSet<ExchangeId>,
}

impl Routes {
    /// How much work the latest route took.
    #[inline]
    pub fn steps(&self) -> usize {
        self.matching.steps
    }

    /// Whether it took too much, and was given up. It then has no queues.
    pub fn is_abandoned(&self) -> bool {
        self.matching.is_exhausted()
    }
}

impl RoutingTable {
    /// How many changes it has had. What was looked up holds for as long as this stays the same.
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
                self.nodes
                    .insert(def.id, Node { def: def.clone(), router, alternate, deduplicates });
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
        entry: Ingress,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        self.trace(entry, keys, properties, routes, &mut |_| {});
    }

    /// The same, telling `note` of each step.
    #[inline(always)]
    pub(super) fn trace(
        &self,
        entry: Ingress,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        note: &mut impl FnMut(Step),
    ) {
        // A held message forgets where it has been, so exchanges that deduplicate would hand it
        // round a cycle for ever. On a way that leads back, only the first of them does.
        let is_released = matches!(entry, Ingress::Released(_));
        if self.walk(entry, !is_released, keys, properties, routes, note) == Reach::Further
            && is_released
        {
            self.walk(entry, true, keys, properties, routes, note);
        }
    }

    #[inline]
    fn walk(
        &self,
        entry: Ingress,
        deduplicates: bool,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        note: &mut impl FnMut(Step),
    ) -> Reach {
        note(Step::Began);
        let (Ingress::Published(first) | Ingress::Released(first)) = entry;
        routes.queues.clear();
        routes.matching.steps = 0;
        let holds = (entry == Ingress::Published(first)).then_some(Holds::All);
        self.visit(first, holds, keys, properties, routes, note);
        let mut reach = Reach::First;
        if !routes.unvisited.is_empty() {
            reach = Reach::Further;
            let holds = Some(if deduplicates { Holds::All } else { Holds::Delayed });
            routes.visited.clear();
            routes.visited.insert(first);
            while !routes.is_abandoned()
                && let Some(id) = routes.unvisited.pop()
            {
                if routes.visited.insert(id) {
                    routes.matching.steps += HOP_STEPS;
                    self.visit(id, holds, keys, properties, routes, note);
                } else if id == first {
                    reach = Reach::Back;
                }
            }
        }
        if routes.is_abandoned() {
            routes.queues.clear();
            routes.unvisited.clear();
        } else if reach != Reach::First || keys.len() > 1 {
            routes.queues.sort_unstable();
            routes.queues.dedup();
        }
        reach
    }

    #[inline]
    fn visit(
        &self,
        id: ExchangeId,
        holds: Option<Holds>,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        note: &mut impl FnMut(Step),
    ) {
        let Some(node) = self.nodes.get(&id) else { return };
        note(Step::Entered(id));
        let vhost = || self.topology.vhost(&node.def.vhost);
        if node.def.name.is_empty() {
            let queues = keys.iter().filter_map(|&key| vhost()?.queues.get(key));
            routes.queues.extend(queues.inspect(|&&it| note(Step::Matched(Target::queue(it)))));
            return note(Step::Passed { alternate: None });
        }
        let before = (routes.queues.len(), routes.unvisited.len());
        let keys = if keys.len() > 1 && !node.router.reads_key() { &keys[..1] } else { keys };
        for key in keys {
            let targets = node.router.route(key, properties, &mut routes.matching);
            let steps = KEY_STEPS + TARGET_STEPS * targets.len();
            for target in targets {
                note(Step::Matched(*target));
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
            alternate = vhost().and_then(|vhost| vhost.exchanges.get(name)).copied();
            routes.unvisited.extend(alternate);
        }
        if let (Some(holding), Some(holds)) = (node.def.holding, holds) {
            let is_routable = before != (routes.queues.len(), routes.unvisited.len());
            let is_delayed = node.def.delayed && delay_ms(properties.headers).is_some();
            if is_delayed || node.deduplicates && holds == Holds::All && is_routable {
                routes.queues.truncate(before.0);
                routes.unvisited.truncate(before.1);
                routes.queues.extend(self.topology.queue(holding).map(|queue| queue.addr()));
                return note(Step::Held);
            }
        }
        note(Step::Passed { alternate });
    }
}
