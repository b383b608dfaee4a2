//! The direct exchange: the routing key equals the binding key.

use super::Text;
use super::targets::Targets;
use crate::base::incremental::IncrementalMap;

pub(super) struct Direct<T> {
    /// No set is empty.
    keys: IncrementalMap<Text, Targets<T>>,
}

impl<T: Copy + Ord> Direct<T> {
    pub(super) fn new() -> Self {
        Self { keys: IncrementalMap::default() }
    }

    pub(super) fn bind(&mut self, key: &[u8], target: T) {
        match self.keys.get_mut(key) {
            Some(targets) => targets.add(target),
            None => self.keys.insert(Text::from_slice(key), Targets::One(target)),
        }
    }

    pub(super) fn unbind(&mut self, key: &[u8], target: T) {
        let targets = self.keys.get_mut(key).expect("the key is bound");
        targets.remove(target);
        if targets.is_empty() {
            self.keys.remove(key);
        }
    }

    #[inline]
    pub(super) fn route(&self, key: &[u8]) -> &[T] {
        self.keys.get(key).map_or(&[], Targets::as_slice)
    }
}
