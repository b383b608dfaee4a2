//! The direct exchange: the routing key equals the binding key.

use hashbrown::HashMap;

use super::targets::Targets;
use super::{Text, is_sparse};

pub(super) struct Direct<T> {
    /// No set is empty.
    keys: HashMap<Text, Targets<T>>,
}

impl<T: Copy + Ord> Direct<T> {
    pub(super) fn new() -> Self {
        Self { keys: HashMap::new() }
    }

    pub(super) fn bind(&mut self, key: &[u8], target: T) {
        self.keys.entry(Text::from_slice(key)).or_default().add(target);
    }

    pub(super) fn unbind(&mut self, key: &[u8], target: T) {
        let targets = self.keys.get_mut(key).expect("the key is bound");
        targets.remove(target);
        if targets.is_empty() {
            self.keys.remove(key);
            if is_sparse(self.keys.len(), self.keys.capacity()) {
                self.keys.shrink_to_fit();
            }
        }
    }

    #[inline]
    pub(super) fn route(&self, key: &[u8]) -> &[T] {
        self.keys.get(key).map_or(&[], Targets::as_slice)
    }
}
