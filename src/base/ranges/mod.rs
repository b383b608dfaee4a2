//! Sets of sequence numbers, kept as ranges, and as bitmaps where they are scattered.

mod page;
mod stored;

use std::collections::BTreeMap;
use std::ops::Range;

use self::page::Page;
use super::seq_map::SeqMap;

/// More ranges than this within a page's span take more room than the page.
const PAGE_RANGES_MIN: usize = 16;
/// A page with no more numbers than this becomes ranges again.
const PAGE_LEFTOVERS_MAX: u64 = 4;

#[derive(Clone, Debug)]
struct Pages<V> {
    /// By the end of their spans. None is empty.
    by_end: BTreeMap<u64, Page<V>>,
    heap_bytes: usize,
}

/// Numbers with a value each. Neighbours of equal value share a range, so its size follows how
/// scattered the numbers are, not how many. At worst it takes a few bits for each number between
/// the first and the last.
///
/// Where numbers are scattered, a range that it returns may stop short of an equal neighbour.
#[derive(Clone, Debug)]
pub struct Ranges<V = ()> {
    /// Each range's start and value by its end, so that taking from the front moves no entry. None
    /// reaches into the span of a page.
    plain: SeqMap<(u64, V)>,
    pages: Option<Box<Pages<V>>>,
    count: u64,
}

impl<V> Default for Ranges<V> {
    fn default() -> Self {
        Self { plain: SeqMap::default(), pages: None, count: 0 }
    }
}

impl<V: Copy + PartialEq> Ranges<V> {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// About what it has allocated.
    pub fn heap_bytes(&self) -> usize {
        self.plain.heap_bytes() + self.pages.as_ref().map_or(0, |pages| pages.heap_bytes)
    }

    #[inline]
    pub fn first(&self) -> Option<Range<u64>> {
        self.first_within(0..u64::MAX).map(|(range, _)| range)
    }

    pub fn pop_first(&mut self) -> Option<Range<u64>> {
        self.first().inspect(|first| self.remove(first.clone()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, V)> {
        self.within(0..u64::MAX)
    }

    pub fn into_ranges(mut self) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || self.pop_first())
    }

    /// The parts that lie within `bounds`.
    #[inline]
    pub fn within(&self, mut bounds: Range<u64>) -> impl Iterator<Item = (Range<u64>, V)> {
        std::iter::from_fn(move || {
            self.first_within(bounds.clone()).inspect(|(part, _)| bounds.start = part.end)
        })
    }

    #[inline]
    fn first_within(&self, bounds: Range<u64>) -> Option<(Range<u64>, V)> {
        let plain = self.plain_within(bounds.clone()).next();
        if self.pages.is_none() {
            return plain;
        }
        let before = bounds.start..plain.as_ref().map_or(bounds.end, |(part, _)| part.start);
        self.first_paged_within(before).or(plain)
    }

    fn first_paged_within(&self, bounds: Range<u64>) -> Option<(Range<u64>, V)> {
        self.pages_within(bounds.clone()).find_map(|page| page.first_within(bounds.clone()))
    }

    #[inline]
    fn plain_within(&self, bounds: Range<u64>) -> impl Iterator<Item = (Range<u64>, V)> {
        self.plain.after(bounds.start).map_while(move |(end, &(start, value))| {
            let part = start.max(bounds.start)..end.min(bounds.end);
            (!part.is_empty()).then_some((part, value))
        })
    }

    fn pages_within(&self, bounds: Range<u64>) -> impl Iterator<Item = &Page<V>> {
        let pages = self.pages.as_ref().filter(|_| !bounds.is_empty());
        let later = pages.map(|it| it.by_end.range(bounds.start + 1..)).unwrap_or_default();
        later.map(|(_, page)| page).take_while(move |page| page.span().start < bounds.end)
    }

    /// The parts whose numbers `others` has too.
    pub fn among(&self, others: &Ranges) -> Self {
        let mut common = Self::default();
        for (range, value) in self.iter() {
            others.within(range).for_each(|(part, ())| common.set(part, value));
        }
        common
    }

    pub fn count_within(&self, bounds: Range<u64>) -> u64 {
        let paged = self.pages_within(bounds.clone()).map(|page| page.count_within(bounds.clone()));
        self.plain_within(bounds.clone()).map(|(part, _)| part.end - part.start).chain(paged).sum()
    }

    #[inline]
    pub fn overlaps(&self, bounds: Range<u64>) -> bool {
        !self.is_empty() && self.first_within(bounds).is_some()
    }

    /// The value of the first number of `bounds`, and how far within them that is surely so.
    #[inline]
    pub fn leading(&self, bounds: Range<u64>) -> (Option<V>, u64) {
        match self.first_within(bounds.clone()) {
            Some((part, value)) if part.start == bounds.start => (Some(value), part.end),
            Some((part, _)) => (None, part.start),
            None => (None, bounds.end),
        }
    }

    /// Whether ranges that were deserialised agree with themselves, and end at or before `end`.
    pub fn is_sound_below(&self, end: u64) -> bool {
        let ranges = self.plain.after(0).map(|(end, &(start, _))| start..end);
        let last = ranges.into_iter().try_fold(0, |from, range| {
            let is_alone = self.pages_within(range.clone()).next().is_none();
            (from <= range.start && !range.is_empty() && is_alone).then_some(range.end)
        });
        last.is_some()
            && self.plain.up_to(0).is_none()
            && self.pages_within(0..u64::MAX).all(|page| page.count() > 0)
            && !self.overlaps(end..u64::MAX)
            && self.count_within(0..end) == self.count
    }

    #[inline]
    pub fn set(&mut self, range: Range<u64>, value: V) {
        self.change(range, Some(value));
    }

    #[inline]
    pub fn remove(&mut self, range: Range<u64>) {
        if !self.is_empty() {
            self.change(range, None);
        }
    }

    #[inline]
    fn change(&mut self, range: Range<u64>, value: Option<V>) {
        match self.pages {
            None => self.change_plain(range.clone(), value),
            Some(_) => self.change_paged(range.clone(), value),
        }
        if self.plain.len() > PAGE_RANGES_MIN {
            self.pack_if_crowded(range.start);
        }
    }

    fn change_paged(&mut self, mut range: Range<u64>, value: Option<V>) {
        loop {
            let Some(span) = self.pages_within(range.clone()).next().map(Page::span) else {
                return self.change_plain(range, value);
            };
            self.change_plain(range.start..span.start, value);
            let pages = self.pages.as_mut().expect("a page has been found");
            let page = pages.by_end.get_mut(&span.end).expect("a page has been found");
            let (count, heap_bytes) = (page.count(), page.heap_bytes());
            page.set(range.clone(), value);
            self.count = self.count - count + page.count();
            pages.heap_bytes += page.heap_bytes() - heap_bytes;
            if page.count() <= PAGE_LEFTOVERS_MAX || page.is_uniform() {
                self.unpack(span.end);
            }
            range.start = span.end;
        }
    }

    #[inline]
    fn change_plain(&mut self, range: Range<u64>, value: Option<V>) {
        if range.is_empty() {
            return;
        }
        self.remove_plain(range.clone());
        let Some(value) = value else { return };
        self.count += range.end - range.start;
        let mut start = range.start;
        if let Some((end, &(before, other))) = self.plain.up_to(start)
            && (end, other) == (start, value)
        {
            self.plain.remove(end);
            start = before;
        }
        let after = self.plain.after_mut(range.end).next();
        match after.filter(|(_, after)| **after == (range.end, value)) {
            Some((_, after)) => after.0 = start,
            None => _ = self.plain.insert(range.end, (start, value)),
        }
    }

    #[inline]
    fn remove_plain(&mut self, range: Range<u64>) {
        loop {
            let next = self.plain.after_mut(range.start).next();
            let Some((end, entry)) = next.filter(|(_, entry)| entry.0 < range.end) else { return };
            let (start, value) = *entry;
            self.count -= end.min(range.end) - start.max(range.start);
            if end > range.end {
                entry.0 = range.end;
            } else {
                self.plain.remove(end);
            }
            if start < range.start {
                self.plain.insert(range.start, (start, value));
            }
            if end >= range.end {
                return;
            }
        }
    }

    /// Turns the ranges around `seq` into a page, if that is smaller.
    fn pack_if_crowded(&mut self, seq: u64) {
        let mut page = Page::around(seq);
        if self.plain_within(page.span()).nth(PAGE_RANGES_MIN).is_some() {
            self.plain_within(page.span()).for_each(|(part, value)| page.set(part, Some(value)));
            self.remove_plain(page.span());
            self.count += page.count();
            self.insert_page(page);
        }
    }

    /// A B-tree that grows at its end leaves its nodes half full.
    fn bytes_of(page: &Page<V>) -> usize {
        2 * size_of::<(u64, Page<V>)>() + page.heap_bytes()
    }

    fn insert_page(&mut self, page: Page<V>) {
        let none = || Box::new(Pages { by_end: BTreeMap::new(), heap_bytes: 0 });
        let pages = self.pages.get_or_insert_with(none);
        pages.heap_bytes += Self::bytes_of(&page);
        pages.by_end.insert(page.span().end, page);
    }

    fn unpack(&mut self, end: u64) {
        let pages = self.pages.as_mut().expect("a page has been found");
        let page = pages.by_end.remove(&end).expect("a page has been found");
        pages.heap_bytes -= Self::bytes_of(&page);
        self.pages.take_if(|pages| pages.by_end.is_empty());
        self.count -= page.count();
        let mut rest = page.span();
        while let Some((part, value)) = page.first_within(rest.clone()) {
            rest.start = part.end;
            self.change_plain(part, Some(value));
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
    use super::page::PAGE_NUMBERS;
    use super::*;

    #[test]
    fn ranges_agree_with_a_plain_array_also_when_stored() {
        const END: usize = 3 * PAGE_NUMBERS as usize;
        for seed in 0..12 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut ranges, mut plain) = (Ranges::<u8>::default(), vec![None; END]);
            for step in 1..=1500 {
                let start = rng.usize(..END) / [1, 40][seed as usize % 2] + 4000;
                let start = start % END * usize::from(step % 333 > 0);
                let end = END.min(start + rng.usize(..if step % 111 == 0 { END } else { 8 }));
                let value = rng.bool().then(|| rng.u8(..=seed as u8));
                plain[start..end].fill(value);
                ranges.change(start as u64..end as u64, value);
                if step % 50 > 0 {
                    continue;
                }
                let stored = postcard::to_io(&ranges, Vec::new()).unwrap();
                let read: Ranges<u8> = postcard::from_bytes(&stored).unwrap();
                assert!(read.is_sound_below(END as u64), "seed {seed}");
                let mut seen = vec![None; END];
                for (part, value) in read.iter() {
                    seen[part.start as usize..part.end as usize].fill(Some(value));
                }
                assert!(seen == plain, "seed {seed}");
                let later = plain[start..].iter().flatten().count() as u64;
                assert_eq!(ranges.count_within(start as u64..u64::MAX), later, "seed {seed}");
            }
        }
    }

    #[test]
    fn neighbours_of_equal_value_share_a_range() {
        let mut ranges = Ranges::default();
        [(0..2, 1), (4..6, 1), (2..4, 1), (6..7, 2)]
            .into_iter()
            .for_each(|it| ranges.set(it.0, it.1));
        assert_eq!(Vec::from_iter(ranges.iter()), [(0..6, 1), (6..7, 2)]);
    }

    #[test]
    fn every_other_number_takes_under_two_bits_and_nothing_once_the_gaps_are_filled() {
        const END: u64 = 20 * PAGE_NUMBERS;
        let mut ranges = Ranges::default();
        (0..END).step_by(2).for_each(|seq| ranges.insert(seq..seq + 1));
        assert!(ranges.heap_bytes() < END as usize / 4, "{}", ranges.heap_bytes());
        (1..END).step_by(2).for_each(|seq| ranges.insert(seq..seq + 1));
        assert!(ranges.first() == Some(0..END) && ranges.heap_bytes() < 200);
    }
}
