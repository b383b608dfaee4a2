//! A vhost: its settings, the names of its exchanges and queues, and its permissions and policies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{
    Entity, ExchangeDef, PermissionDef, Policies, PolicyDef, QueueDef, QueueKind,
    TopicPermissionDef, VhostDef,
};
use crate::base::ids::{ExchangeId, Name, QueueAddr, QueueId};
use crate::base::incremental::IncrementalMap;

#[derive(Default)]
pub struct Vhost {
    pub def: Arc<VhostDef>,
    exchanges: IncrementalMap<Name, ExchangeId>,
    queues: IncrementalMap<Name, QueueAddr>,
    retired_queues: BTreeSet<QueueId>,
    /// By user.
    pub permissions: BTreeMap<Name, Arc<PermissionDef>>,
    /// By user and exchange.
    pub topic_permissions: BTreeMap<(Name, Name), Arc<TopicPermissionDef>>,
    /// By whether it is an operator policy, and by name.
    pub policies: BTreeMap<(bool, Name), Arc<PolicyDef>>,
}

impl Vhost {
    pub fn exchange_count(&self) -> usize {
        self.exchanges.count()
    }

    pub fn queue_count(&self) -> usize {
        self.queues.count()
    }

    /// In the order in which they were declared.
    pub fn queue_ids(&self) -> Vec<QueueId> {
        sorted(self.queues.values().map(|addr| addr.id()))
    }

    pub fn retired_queue_ids(&self) -> impl Iterator<Item = QueueId> {
        self.retired_queues.iter().copied()
    }

    /// In the order in which they were declared.
    pub fn exchange_ids(&self) -> Vec<ExchangeId> {
        sorted(self.exchanges.values().copied())
    }

    pub fn permissions_and_policies(&self) -> impl Iterator<Item = Entity> {
        let permissions = self.permissions.values().cloned().map(Entity::Permission);
        let topics = self.topic_permissions.values().cloned().map(Entity::TopicPermission);
        permissions.chain(topics).chain(self.policies.values().cloned().map(Entity::Policy))
    }

    #[inline]
    pub(super) fn exchange_id(&self, name: &[u8]) -> Option<ExchangeId> {
        self.exchanges.get(name).copied()
    }

    #[inline]
    pub(super) fn queue_addr(&self, name: &[u8]) -> Option<QueueAddr> {
        self.queues.get(name).copied()
    }

    pub(super) fn put_exchange(&mut self, def: &ExchangeDef) {
        self.exchanges.insert(def.name.clone(), def.id);
    }

    pub(super) fn remove_exchange(&mut self, def: &ExchangeDef) {
        self.exchanges.remove(&def.name);
    }

    /// A hidden or retired queue is not listed, and a listed queue may have the same name.
    pub(super) fn put_queue(&mut self, def: &QueueDef) {
        if def.is_listed() {
            self.queues.insert(def.name.clone(), def.addr());
        } else if def.is_retired() {
            self.retired_queues.insert(def.id);
        }
    }

    pub(super) fn remove_queue(&mut self, def: &QueueDef) {
        if def.is_listed() {
            self.queues.remove(&def.name);
        } else {
            self.retired_queues.remove(&def.id);
        }
    }

    pub fn policies_for_queue(&self, def: &QueueDef) -> Policies {
        self.policies_by(def, |it| it.pattern.matches(&def.name))
    }

    /// The same, where `matches` says whether a policy's pattern matches the queue's name.
    pub(super) fn policies_by(
        &self,
        def: &QueueDef,
        matches: impl Fn(&PolicyDef) -> bool,
    ) -> Policies {
        if !def.is_listed() {
            return Policies::default();
        }
        let matching = self.policies_covering(Some(def.kind)).filter(|it| matches(it));
        let (operators, users): (Vec<_>, Vec<_>) = matching.partition(|it| it.is_operator);
        Policies { policy: best_policy(users), operator: best_policy(operators) }
    }

    /// No policy applies to the default exchange, and no operator policy to any exchange.
    pub fn policies_for_exchange(&self, def: &ExchangeDef) -> Policies {
        let matching = self
            .policies_covering(None)
            .filter(|it| !it.is_operator && it.pattern.matches(&def.name));
        Policies { policy: best_policy(matching).filter(|_| !def.name.is_empty()), operator: None }
    }

    /// In descending order of their names. `kind` is `None` for an exchange.
    fn policies_covering(&self, kind: Option<QueueKind>) -> impl Iterator<Item = &Arc<PolicyDef>> {
        self.policies.values().rev().filter(move |it| it.apply_to.covers(kind))
    }
}

/// The policy of the highest priority. Of several such, the last one given wins.
fn best_policy<'a>(all: impl IntoIterator<Item = &'a Arc<PolicyDef>>) -> Option<Arc<PolicyDef>> {
    all.into_iter().max_by_key(|it| it.priority).cloned()
}

pub(super) fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::{ApplyTo, Pattern};

    #[test]
    fn the_policy_of_the_highest_priority_applies_and_of_equals_the_first_by_name() {
        let mut vhost = Vhost::default();
        for (name, pattern, priority) in
            [("a", "q", 0), ("b", "q", 1), ("c", "q", 1), ("d", "x", 2)]
        {
            let def = PolicyDef {
                vhost: Name::default(),
                name: name.into(),
                is_operator: false,
                pattern: Pattern::new(pattern).unwrap(),
                apply_to: ApplyTo::Queues,
                priority,
                definition: Default::default(),
            };
            vhost.policies.insert((false, name.into()), def.into());
        }
        let policies =
            vhost.policies_for_queue(&QueueDef { name: "q".into(), ..Default::default() });
        assert_eq!(policies.policy.unwrap().name, "b".into());
        assert!(policies.operator.is_none());
    }

    #[test]
    fn a_hidden_queue_does_not_displace_a_queue_of_its_name() {
        let (mut vhost, queue) = (Vhost::default(), QueueDef::default());
        let hidden =
            QueueDef { id: QueueId(2), hidden_queue_of: Some(ExchangeId(1)), ..queue.clone() };
        vhost.put_queue(&queue);
        vhost.put_queue(&hidden);
        vhost.remove_queue(&hidden);
        assert_eq!(vhost.queue_addr(&queue.name), Some(queue.addr()));
    }
}
