//! Ids in the order in which they came, with a hash table threaded through them.
//!
//! Each id links to the one before it in its bucket, as in zlib's window. So the oldest leaves
//! without a search, and an id takes at most 24 bytes, where a map and a queue take twice that.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use super::SeenId;

/// Memory is taken and given back in blocks of this many ids.
const BLOCK_IDS: usize = 1024;
/// The buckets are doubled when they have more than this many ids each.
const BUCKET_IDS: usize = 2;
/// How much of an id's hash is kept. A new id is taken for one of a million once in 10^18 times.
const KEY_BYTES: usize = 10;
/// Times from here on, which is in the year 6429, are kept as "for ever".
const FOR_EVER_MS: u64 = (1 << 47) - 1;

/// What an id takes with its part of the buckets.
pub(super) const ID_BYTES: usize = size_of::<Slot>() + size_of::<u32>();

#[derive(Clone, Copy)]
struct Slot {
    key: [u8; KEY_BYTES],
    /// `until_ms`, and below it a bit for whether the id is durable. All zero if the slot is vacant.
    terms: [u8; 6],
    /// The number of the slot before it in its bucket.
    previous: u32,
}

impl Slot {
    fn terms(&self) -> u64 {
        let [a, b, c, d, e, f] = self.terms;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
    }

    fn is_vacant(&self) -> bool {
        self.terms() == 0
    }

    fn entry(&self) -> Entry {
        let (mut id, until_ms) = ([0; 16], self.terms() >> 1);
        id[..KEY_BYTES].copy_from_slice(&self.key);
        let until_ms = (until_ms < FOR_EVER_MS).then_some(until_ms);
        Entry { seen: SeenId { id, until_ms }, is_durable: self.terms() & 1 == 1 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub seen: SeenId,
    /// Whether its message survives a restart. An id must not outlast a lost message, or the
    /// publisher's second try would be dropped as a duplicate.
    pub is_durable: bool,
}

/// Slots are numbered as they come, and the numbers wrap. A link is followed only to a slot that is
/// still there and older, so one to a slot that has left needs no clearing.
#[derive(Default)]
pub(super) struct Ring {
    /// All but the last are full.
    blocks: VecDeque<Vec<Slot>>,
    /// The number of the first block's first slot.
    first_number: u32,
    /// How many of the first block's slots have left.
    departed: usize,
    /// How many slots are neither departed nor vacant.
    len: usize,
    /// The number of each bucket's newest slot. There are none, or a power of two.
    buckets: Vec<u32>,
    hasher: DefaultHashBuilder,
}

fn key_of(id: &[u8; 16]) -> &[u8; KEY_BYTES] {
    id.first_chunk().expect("a key is shorter than an id")
}

impl Ring {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let last = self.blocks.back().map_or(0, |block| block.capacity() - block.len());
        (self.end() + last) * size_of::<Slot>()
            + self.buckets.len() * size_of::<u32>()
            + self.blocks.capacity() * size_of::<Vec<Slot>>()
    }

    /// The index after the newest slot.
    fn end(&self) -> usize {
        self.blocks.back().map_or(0, |last| (self.blocks.len() - 1) * BLOCK_IDS + last.len())
    }

    fn slot(&self, index: usize) -> &Slot {
        &self.blocks[index / BLOCK_IDS][index % BLOCK_IDS]
    }

    fn slot_mut(&mut self, index: usize) -> &mut Slot {
        &mut self.blocks[index / BLOCK_IDS][index % BLOCK_IDS]
    }

    fn bucket(&self, key: &[u8; KEY_BYTES]) -> usize {
        self.hasher.hash_one(key) as usize & self.buckets.len().wrapping_sub(1)
    }

    fn find(&self, id: &[u8; 16]) -> Option<usize> {
        let (mut number, mut end) = (*self.buckets.get(self.bucket(key_of(id)))?, self.end());
        loop {
            let index = number.wrapping_sub(self.first_number) as usize;
            let slot = (self.departed..end).contains(&index).then(|| self.slot(index))?;
            if slot.key == *key_of(id) && !slot.is_vacant() {
                return Some(index);
            }
            (number, end) = (slot.previous, index);
        }
    }

    pub(super) fn get(&self, id: &[u8; 16]) -> Option<Entry> {
        self.find(id).map(|index| self.slot(index).entry())
    }

    /// Returns whether the id is there.
    pub(super) fn make_durable(&mut self, id: &[u8; 16]) -> bool {
        self.find(id).map(|index| self.slot_mut(index).terms[0] |= 1).is_some()
    }

    /// The oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = Entry> {
        let slots = (self.departed..self.end()).map(|index| self.slot(index));
        slots.filter(|slot| !slot.is_vacant()).map(Slot::entry)
    }

    /// Adds an id that is not there.
    pub(super) fn push(&mut self, Entry { seen, is_durable }: Entry) {
        let until_ms = seen.until_ms.map_or(FOR_EVER_MS, |ms| ms.clamp(1, FOR_EVER_MS));
        let [terms @ .., _, _] = (until_ms << 1 | u64::from(is_durable)).to_le_bytes();
        self.push_slot(Slot { key: *key_of(&seen.id), terms, previous: 0 });
        match self.len > BUCKET_IDS * self.buckets.len() {
            true => self.link_all(),
            false => self.link(self.end() - 1),
        }
    }

    fn push_slot(&mut self, slot: Slot) {
        match self.blocks.back_mut().filter(|last| last.len() < BLOCK_IDS) {
            Some(last) => last.push(slot),
            None => self.blocks.push_back(vec![slot]),
        }
        self.len += 1;
    }

    fn link(&mut self, index: usize) {
        let (bucket, number) =
            (self.bucket(&self.slot(index).key), self.first_number.wrapping_add(index as u32));
        self.slot_mut(index).previous = std::mem::replace(&mut self.buckets[bucket], number);
    }

    fn link_all(&mut self) {
        let count = self.len.div_ceil(BUCKET_IDS).next_power_of_two();
        self.buckets = vec![self.first_number.wrapping_sub(1); count];
        (self.departed..self.end()).for_each(|index| self.link(index));
    }

    pub(super) fn remove(&mut self, id: &[u8; 16]) {
        if let Some(index) = self.find(id) {
            self.slot_mut(index).terms = Default::default();
            self.len -= 1;
            self.pack_if_sparse();
        }
    }

    /// Removes the oldest ids, for as long as `is_unwanted` says so of the count and the oldest.
    pub(super) fn pop_while(&mut self, is_unwanted: impl Fn(usize, Entry) -> bool) {
        while self.len > 0 {
            let oldest = self.slot(self.departed);
            if !oldest.is_vacant() {
                if !is_unwanted(self.len, oldest.entry()) {
                    break;
                }
                self.len -= 1;
            }
            self.departed += 1;
            if self.departed == BLOCK_IDS {
                self.blocks.pop_front();
                self.first_number = self.first_number.wrapping_add(BLOCK_IDS as u32);
                self.departed = 0;
            }
        }
        self.pack_if_sparse();
    }

    /// Waiting until so much is unused keeps the cost of a removal constant on average.
    fn pack_if_sparse(&mut self) {
        if self.end() > self.len + self.len / 2 || self.buckets.len() > 4 * self.len {
            self.retain(|_| true);
        }
    }

    /// Frees each block as it goes, so it takes no more memory than the ring had.
    pub(super) fn retain(&mut self, is_kept: impl Fn(Entry) -> bool) {
        let Self { blocks, departed, .. } = std::mem::take(self);
        let slots = blocks.into_iter().flatten().skip(departed);
        slots.filter(|it| !it.is_vacant() && is_kept(it.entry())).for_each(|it| self.push_slot(it));
        if self.len > 0 {
            self.link_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u128) -> [u8; 16] {
        number.to_le_bytes()
    }

    #[test]
    fn it_agrees_with_a_plain_queue_while_its_numbers_wrap() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut ring = Ring { first_number: u32::MAX - 100, ..Ring::default() };
        let mut plain = VecDeque::new();
        for step in 0..12_000 {
            let (id, capacity) = (id(rng.u128(..9000)), if step < 11_000 { 2500 } else { 3 });
            let known = plain.iter().position(|&it| it == id);
            assert_eq!(ring.get(&id).is_some(), known.is_some());
            known.and_then(|index| plain.remove(index));
            ring.remove(&id);
            plain.push_back(id);
            ring.push(Entry { seen: SeenId { id, until_ms: None }, is_durable: false });
            plain.drain(..plain.len().saturating_sub(capacity));
            ring.pop_while(|len, _| len > capacity);
        }
        assert!(ring.iter().map(|it| it.seen.id).eq(plain) && ring.heap_bytes() < 400);
    }
}
