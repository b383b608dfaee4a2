//! Hash tables that are never rebuilt in one step. With a million entries that would keep a shard
//! from its sockets for a tenth of a second.

use std::hash::{BuildHasher, Hash};

use hashbrown::{DefaultHashBuilder, Equivalent, HashTable};

/// A table this small is rebuilt at once, in well under a millisecond.
const SMALL_LEN: usize = 4096;
/// How many buckets of the former table each change empties.
const MOVED_BUCKETS: usize = 64;

/// As a [`HashTable`], but it also shrinks by itself.
pub struct IncrementalTable<T> {
    table: HashTable<T>,
    /// The table that entries are being moved out of, and how many of its buckets are empty.
    former: Option<Box<(HashTable<T>, usize)>>,
}

impl<T> Default for IncrementalTable<T> {
    fn default() -> Self {
        Self { table: HashTable::new(), former: None }
    }
}

impl<T> IncrementalTable<T> {
    pub fn count(&self) -> usize {
        self.table.len() + self.former.as_ref().map_or(0, |former| former.0.len())
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.table.iter().chain(self.former.iter().flat_map(|former| &former.0))
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, is_it: impl Fn(&T) -> bool) -> Option<&T> {
        self.table.find(hash, &is_it).or_else(|| self.former.as_ref()?.0.find(hash, is_it))
    }

    #[inline]
    pub fn find_mut(&mut self, hash: u64, is_it: impl Fn(&T) -> bool) -> Option<&mut T> {
        let former = &mut self.former;
        self.table.find_mut(hash, &is_it).or_else(|| former.as_mut()?.0.find_mut(hash, is_it))
    }

    /// Adds a value that is not there yet.
    pub fn insert(&mut self, value: T, hash_of: impl Fn(&T) -> u64) {
        self.move_some(self.table.len() == self.table.capacity(), &hash_of);
        self.table.insert_unique(hash_of(&value), value, hash_of);
    }

    pub fn remove(
        &mut self,
        hash: u64,
        is_it: impl Fn(&T) -> bool,
        hash_of: impl Fn(&T) -> u64,
    ) -> Option<T> {
        let (value, _) = match self.table.find_entry(hash, &is_it) {
            Ok(entry) => entry.remove(),
            Err(_) => self.former.as_mut()?.0.find_entry(hash, is_it).ok()?.remove(),
        };
        // Waiting until the table is this empty keeps the cost of a removal constant on average.
        self.move_some(self.table.len() * 8 < self.table.num_buckets(), hash_of);
        Some(value)
    }

    /// Goes on with a move, or begins one to a table that is half full.
    fn move_some(&mut self, has_wrong_size: bool, hash_of: impl Fn(&T) -> u64) {
        if has_wrong_size && self.former.is_none() {
            let capacity = 2 * self.table.len();
            if self.table.len() <= SMALL_LEN {
                return self.table.shrink_to(capacity, hash_of);
            }
            let former = std::mem::replace(&mut self.table, HashTable::with_capacity(capacity));
            self.former = Some((former, 0).into());
        }
        let Some((former, emptied)) = self.former.as_deref_mut() else { return };
        for bucket in *emptied..*emptied + MOVED_BUCKETS {
            if let Ok(entry) = former.get_bucket_entry(bucket) {
                let (value, _) = entry.remove();
                self.table.insert_unique(hash_of(&value), value, &hash_of);
            }
        }
        *emptied += MOVED_BUCKETS;
        self.former.take_if(|former| former.0.is_empty());
    }
}

pub struct IncrementalMap<K, V, S = DefaultHashBuilder> {
    entries: IncrementalTable<(K, V)>,
    hasher: S,
}

/// As [`crate::base::ids::IdMap`].
pub type IncrementalIdMap<K, V> = IncrementalMap<K, V, foldhash::fast::FixedState>;

impl<K, V, S: Default> Default for IncrementalMap<K, V, S> {
    fn default() -> Self {
        Self { entries: IncrementalTable::default(), hasher: S::default() }
    }
}

impl<K: Hash + Eq, V, S: BuildHasher> IncrementalMap<K, V, S> {
    pub fn count(&self) -> usize {
        self.entries.count()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().map(|(_, value)| value)
    }

    #[inline]
    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<&V> {
        self.entries.find(self.hasher.hash_one(key), |it| key.equivalent(&it.0)).map(|it| &it.1)
    }

    #[inline]
    pub fn get_mut<Q: Hash + Equivalent<K> + ?Sized>(&mut self, key: &Q) -> Option<&mut V> {
        let entry = self.entries.find_mut(self.hasher.hash_one(key), |it| key.equivalent(&it.0));
        entry.map(|it| &mut it.1)
    }

    pub fn insert(&mut self, key: K, value: V) {
        match self.get_mut(&key) {
            Some(old) => *old = value,
            None => self.entries.insert((key, value), |it| self.hasher.hash_one(&it.0)),
        }
    }

    pub fn remove<Q: Hash + Equivalent<K> + ?Sized>(&mut self, key: &Q) -> Option<V> {
        let (hash, hasher) = (self.hasher.hash_one(key), &self.hasher);
        let entry =
            self.entries.remove(hash, |it| key.equivalent(&it.0), |it| hasher.hash_one(&it.0));
        entry.map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn no_change_hashes_more_than_a_small_table_and_every_value_stays_found() {
        let (mut table, hashed) = (IncrementalTable::default(), Cell::new(0));
        let hash = |value: u64| foldhash::fast::FixedState::default().hash_one(value);
        let counting = |&value: &u64| {
            hashed.set(hashed.get() + 1);
            hash(value)
        };
        let count = 16 * SMALL_LEN as u64;
        for value in 0..count {
            table.insert(value, counting);
            assert!(hashed.take() <= SMALL_LEN + 1);
            assert!(table.find(hash(value / 2), |&it| it == value / 2).is_some());
            assert_eq!(table.count() as u64, value + 1);
        }
        for value in 0..count {
            assert_eq!(table.remove(hash(value), |&it| it == value, counting), Some(value));
            assert!(hashed.take() <= SMALL_LEN);
        }
        assert_eq!((table.iter().count(), table.table.capacity()), (0, 0));
    }
}
