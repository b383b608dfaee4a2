//! Sets of sequence numbers, kept as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Numbers with a value each. Neighbours of equal value share an entry, so its size follows how
/// scattered the numbers are, not how many.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ranges<V = ()> {
    /// Each range's start and value by its end, so that taking from the front moves no entry.
    by_end: BTreeMap<u64, (u64, V)>,
    count: u64,
}

impl<V: Copy + PartialEq> Ranges<V> {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// How many separate ranges there are.
    pub fn fragments(&self) -> usize {
        self.by_end.len()
    }

    #[inline]
    pub fn first(&self) -> Option<Range<u64>> {
        self.by_end.first_key_value().map(|(&end, &(start, _))| start..end)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, V)> {
        self.by_end.iter().map(|(&end, &(start, value))| (start..end, value))
    }

    pub fn into_ranges(self) -> impl Iterator<Item = Range<u64>> {
        self.by_end.into_iter().map(|(end, (start, _))| start..end)
    }

    /// The parts that lie within `bounds`.
    #[inline]
    pub fn within(&self, bounds: Range<u64>) -> impl Iterator<Item = (Range<u64>, V)> {
        self.by_end.range(bounds.start + 1..).map_while(move |(&end, &(start, value))| {
            let part = start.max(bounds.start)..end.min(bounds.end);
            (!part.is_empty()).then_some((part, value))
        })
    }

    /// The parts whose numbers `others` has too.
    pub fn among(&self, others: &Ranges) -> Self {
        let mut common = Self { by_end: BTreeMap::new(), count: 0 };
        for (range, value) in self.iter() {
            others.within(range).for_each(|(part, ())| common.set(part, value));
        }
        common
    }

    pub fn count_within(&self, bounds: Range<u64>) -> u64 {
        self.within(bounds).map(|(part, _)| part.end - part.start).sum()
    }

    #[inline]
    pub fn overlaps(&self, bounds: Range<u64>) -> bool {
        !self.is_empty() && self.within(bounds).next().is_some()
    }

    /// The value of the first number of `bounds`, and where within them that stops being so.
    #[inline]
    pub fn leading(&self, bounds: Range<u64>) -> (Option<V>, u64) {
        match self.within(bounds.clone()).next() {
            Some((part, value)) if part.start == bounds.start => (Some(value), part.end),
            Some((part, _)) => (None, part.start),
            None => (None, bounds.end),
        }
    }

    /// Whether ranges that were deserialised agree with themselves, and end at or before `end`.
    pub fn is_sound_below(&self, end: u64) -> bool {
        let walked = self.iter().try_fold((0, 0), |(from, count), (range, _)| {
            (from <= range.start && !range.is_empty())
                .then(|| (range.end, count + (range.end - range.start)))
        });
        walked.is_some_and(|(last, count)| last <= end && count == self.count)
    }

    pub fn set(&mut self, range: Range<u64>, value: V) {
        if range.is_empty() {
            return;
        }
        if self.is_empty() {
            self.count = range.end - range.start;
            self.by_end.insert(range.end, (range.start, value));
            return;
        }
        let is_last = self.by_end.last_key_value().is_none_or(|(&end, _)| end <= range.start);
        if !is_last {
            self.remove(range.clone());
        }
        self.count += range.end - range.start;
        let mut start = range.start;
        if let Some(&(before, _)) = self.by_end.get(&start).filter(|(_, other)| *other == value) {
            self.by_end.remove(&start);
            start = before;
        }
        if !is_last
            && let Some((_, after)) = self.by_end.range_mut(range.end + 1..).next()
            && *after == (range.end, value)
        {
            after.0 = start;
        } else {
            self.by_end.insert(range.end, (start, value));
        }
    }

    pub fn remove(&mut self, range: Range<u64>) {
        // Most take from the front, which needs no search.
        if let Some(mut first) = self.by_end.first_entry()
            && first.get().0 == range.start
            && (range.start..=*first.key()).contains(&range.end)
        {
            self.count -= range.end - range.start;
            if range.end == *first.key() {
                _ = first.remove()
            } else {
                first.get_mut().0 = range.end
            }
            return;
        }
        while !self.is_empty()
            && let Some((&end, entry)) = self.by_end.range_mut(range.start + 1..).next()
            && entry.0.max(range.start) < range.end
        {
            let (start, value) = *entry;
            self.count -= end.min(range.end) - start.max(range.start);
            if end > range.end {
                entry.0 = range.end;
            } else {
                self.by_end.remove(&end);
            }
            if start < range.start {
                self.by_end.insert(range.start, (start, value));
            }
            if end >= range.end {
                break;
            }
        }
    }
}

impl Ranges {
    #[inline]
    pub fn insert(&mut self, range: Range<u64>) {
        self.set(range, ());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_plain_array() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut ranges, mut plain) = (Ranges::<u8>::default(), [None; 48]);
            for _ in 0..100 {
                let start = rng.usize(..40);
                let (end, value) = (start + rng.usize(..8), rng.bool().then(|| rng.u8(..2)));
                plain[start..end].fill(value);
                match value {
                    Some(value) => ranges.set(start as u64..end as u64, value),
                    None => ranges.remove(start as u64..end as u64),
                }
                let seen: Vec<_> = (0..48).map(|n| ranges.leading(n..n + 1).0).collect();
                let pieces = plain.chunk_by(|a, b| a == b).filter(|same| same[0].is_some());
                assert_eq!(seen, plain, "seed {seed}");
                assert_eq!(ranges.count(), plain.iter().flatten().count() as u64, "seed {seed}");
                assert_eq!(ranges.fragments(), pieces.count(), "seed {seed}");
            }
        }
    }
}
