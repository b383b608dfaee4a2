//! An ordered map by sequence number that is small while it has few entries.
//!
//! A B-tree's first node has room for eleven, which is kilobytes for each of thousands of queues.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

/// A vector of up to this many entries is searched and shifted as quickly as a B-tree's node.
const FEW_MAX: usize = 8;
/// A B-tree is given up at this size, which is far enough below that to make it rare.
const MANY_MIN: usize = 2;

#[derive(Clone, Debug)]
enum Entries<V> {
    /// Sorted by key.
    Few(Vec<(u64, V)>),
    #[expect(clippy::box_collection, reason = "it keeps the map at the size of a vector")]
    Many(Box<BTreeMap<u64, V>>),
}

#[derive(Clone, Debug)]
pub struct SeqMap<V>(Entries<V>);

impl<V> Default for SeqMap<V> {
    fn default() -> Self {
        Self(Entries::Few(Vec::new()))
    }
}

#[inline]
fn count_up_to<V>(few: &[(u64, V)], key: u64) -> usize {
    few.iter().take_while(|entry| entry.0 <= key).count()
}

impl<V> SeqMap<V> {
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Entries::Few(few) => few.len(),
            Entries::Many(many) => many.len(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// About what it has allocated. A B-tree that grows at its end leaves its nodes half full.
    pub fn heap_bytes(&self) -> usize {
        match &self.0 {
            Entries::Few(few) => few.capacity() * size_of::<(u64, V)>(),
            Entries::Many(many) => 2 * many.len() * size_of::<(u64, V)>(),
        }
    }

    /// The entries whose keys are greater than `key`, in order.
    #[inline]
    pub fn after(&self, key: u64) -> impl DoubleEndedIterator<Item = (u64, &V)> {
        match &self.0 {
            Entries::Few(few) => {
                Iter::Few(few[count_up_to(few, key)..].iter().map(|(key, it)| (*key, it)))
            }
            Entries::Many(many) => {
                Iter::Many(many.range((Excluded(key), Unbounded)).map(|(key, it)| (*key, it)))
            }
        }
    }

    #[inline]
    pub fn after_mut(&mut self, key: u64) -> impl Iterator<Item = (u64, &mut V)> {
        match &mut self.0 {
            Entries::Few(few) => {
                let start = count_up_to(few, key);
                Iter::Few(few[start..].iter_mut().map(|(key, it)| (*key, it)))
            }
            Entries::Many(many) => {
                Iter::Many(many.range_mut((Excluded(key), Unbounded)).map(|(key, it)| (*key, it)))
            }
        }
    }

    /// The last entry whose key is at most `key`.
    #[inline]
    pub fn up_to(&self, key: u64) -> Option<(u64, &V)> {
        match &self.0 {
            Entries::Few(few) => few[..count_up_to(few, key)].last().map(|(key, it)| (*key, it)),
            Entries::Many(many) => many.range(..=key).next_back().map(|(key, it)| (*key, it)),
        }
    }

    /// Returns the value that the key had.
    #[inline]
    pub fn insert(&mut self, key: u64, value: V) -> Option<V> {
        let few = match &mut self.0 {
            Entries::Few(few) => few,
            Entries::Many(many) => return many.insert(key, value),
        };
        let index = count_up_to(few, key);
        if let Some(same) = few[..index].last_mut().filter(|entry| entry.0 == key) {
            return Some(std::mem::replace(&mut same.1, value));
        }
        if few.len() < FEW_MAX {
            few.reserve_exact(1);
            few.insert(index, (key, value));
        } else {
            self.0 = Entries::Many(Box::new(few.drain(..).chain([(key, value)]).collect()));
        }
        None
    }

    #[inline]
    pub fn remove(&mut self, key: u64) -> Option<V> {
        match &mut self.0 {
            Entries::Few(few) => Some(few.remove(few.iter().position(|it| it.0 == key)?).1),
            Entries::Many(many) => {
                let removed = many.remove(&key);
                if many.len() <= MANY_MIN {
                    self.0 = Entries::Few(std::mem::take(&mut **many).into_iter().collect());
                }
                removed
            }
        }
    }

    /// Like [`Self::shrink`], and also gives up a B-tree that a vector can replace.
    pub fn compact(&mut self) {
        match &mut self.0 {
            Entries::Many(many) if many.len() <= FEW_MAX => {
                self.0 = Entries::Few(std::mem::take(&mut **many).into_iter().collect());
            }
            _ => self.shrink(),
        }
    }

    /// Frees the room of entries that have been removed.
    pub fn shrink(&mut self) {
        if let Entries::Few(few) = &mut self.0 {
            few.shrink_to_fit();
        }
    }
}

enum Iter<F, M> {
    Few(F),
    Many(M),
}

impl<F: Iterator, M: Iterator<Item = F::Item>> Iterator for Iter<F, M> {
    type Item = F::Item;

    #[inline]
    fn next(&mut self) -> Option<F::Item> {
        match self {
            Self::Few(few) => few.next(),
            Self::Many(many) => many.next(),
        }
    }
}

impl<F: DoubleEndedIterator, M: DoubleEndedIterator<Item = F::Item>> DoubleEndedIterator
    for Iter<F, M>
{
    #[inline]
    fn next_back(&mut self) -> Option<F::Item> {
        match self {
            Self::Few(few) => few.next_back(),
            Self::Many(many) => many.next_back(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_b_tree_as_it_grows_and_shrinks() {
        let mut rng = fastrand::Rng::with_seed(0);
        let (mut map, mut tree) = (SeqMap::default(), BTreeMap::new());
        for step in 0..4000 {
            let key = rng.u64(..20);
            match step / 100 % 2 {
                0 => assert_eq!(map.insert(key, step), tree.insert(key, step)),
                _ => assert_eq!(map.remove(key), tree.remove(&key)),
            }
            let key = rng.u64(..20);
            assert!(map.after(key).eq(tree.range(key + 1..).map(|(key, it)| (*key, it))));
            assert_eq!(map.up_to(key), tree.range(..=key).next_back().map(|(key, it)| (*key, it)));
        }
    }

    #[test]
    fn one_entry_takes_the_room_of_one() {
        let mut map = SeqMap::default();
        map.insert(1, [0_u8; 192]);
        assert_eq!(map.heap_bytes(), 200);
    }
}
