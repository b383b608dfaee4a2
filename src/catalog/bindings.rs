//! Bindings by source and by destination, so that deleting an exchange or a queue takes time in
//! proportion to its own bindings.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use crate::base::ids::{ExchangeId, IdMap};
use crate::topology::{BindingDef, Change, Destination, Entity};

/// No set is empty.
type Index<K> = IdMap<K, BTreeSet<Arc<BindingDef>>>;

#[derive(Default)]
pub struct Bindings {
    by_source: Index<ExchangeId>,
    by_destination: Index<Destination>,
}

impl Bindings {
    pub(super) fn contains(&self, binding: &BindingDef) -> bool {
        self.by_source.get(&binding.source).is_some_and(|set| set.contains(binding))
    }

    pub(super) fn is_source(&self, exchange: ExchangeId) -> bool {
        self.by_source.contains_key(&exchange)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<BindingDef>> {
        self.by_source.values().flatten()
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Add(Entity::Binding(def)) => self.insert(def),
            Change::Remove(Entity::Binding(def)) => self.remove(def),
            _ => {}
        }
    }

    pub fn from(&self, source: ExchangeId) -> Vec<Arc<BindingDef>> {
        self.by_source.get(&source).into_iter().flatten().cloned().collect()
    }

    pub fn to(&self, destination: Destination) -> Vec<Arc<BindingDef>> {
        self.by_destination.get(&destination).into_iter().flatten().cloned().collect()
    }

    /// It looks through those of the end that has fewer.
    pub fn between(&self, source: ExchangeId, destination: Destination) -> Vec<Arc<BindingDef>> {
        let ends = self.by_source.get(&source).zip(self.by_destination.get(&destination));
        ends.into_iter().flat_map(|(from, to)| from.intersection(to)).cloned().collect()
    }

    fn insert(&mut self, binding: &Arc<BindingDef>) {
        self.by_source.entry(binding.source).or_default().insert(binding.clone());
        self.by_destination.entry(binding.destination).or_default().insert(binding.clone());
    }

    fn remove(&mut self, binding: &BindingDef) {
        remove_from(&mut self.by_source, binding.source, binding);
        remove_from(&mut self.by_destination, binding.destination, binding);
    }
}

fn remove_from<K: Eq + Hash>(index: &mut Index<K>, key: K, binding: &BindingDef) {
    if index.get_mut(&key).is_some_and(|set| set.remove(binding) && set.is_empty()) {
        index.remove(&key);
    }
}
