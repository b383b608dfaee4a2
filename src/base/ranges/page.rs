//! A bitmap of consecutive numbers that lie too scattered for ranges.
//!
//! Each number has a *code*: 0 if it is absent, or else its value's place in the palette, counted
//! from 1. A *plane* has one bit of every code. So a page with one value takes a bit for each
//! number, and one with three values two bits.

use std::ops::Range;

pub(super) const PAGE_NUMBERS: u64 = 4096;
const PLANE_WORDS: usize = PAGE_NUMBERS as usize / 64;

type Plane = [u64; PLANE_WORDS];

#[derive(Clone, Debug)]
pub(super) struct Page<V> {
    /// A multiple of [`PAGE_NUMBERS`].
    start: u64,
    planes: Vec<Plane>,
    /// Each value, and how many numbers have it. One that none has is replaced by the next new one.
    palette: Vec<(V, u16)>,
}

/// The words of a plane that hold some of `seqs`, each with the bits of those.
fn masks(seqs: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    (seqs.start / 64..seqs.end.div_ceil(64)).map(move |word| {
        let from = u64::MAX << seqs.start.saturating_sub(word * 64);
        let to = u64::MAX >> (word * 64 + 64).saturating_sub(seqs.end);
        (word as usize % PLANE_WORDS, from & to)
    })
}

impl<V: Copy + PartialEq> Page<V> {
    /// An empty page that spans `seq`.
    pub(super) fn around(seq: u64) -> Self {
        Self { start: seq - seq % PAGE_NUMBERS, planes: Vec::new(), palette: Vec::new() }
    }

    /// Fails unless `bits` are whole planes, and all their codes are in the palette.
    pub(super) fn decode(start: u64, values: Vec<V>, bits: &[u8]) -> Option<Self> {
        let (planes, []) = bits.as_chunks::<{ size_of::<Plane>() }>() else { return None };
        let is_aligned = start.checked_add(PAGE_NUMBERS)?.is_multiple_of(PAGE_NUMBERS);
        if !is_aligned || planes.len() > PAGE_NUMBERS.ilog2() as usize + 1 {
            return None;
        }
        let plane =
            |bytes: &[u8]| std::array::from_fn(|n| u64::from_le_bytes(bytes.as_chunks().0[n]));
        let planes = planes.iter().map(|bytes| plane(bytes)).collect();
        let mut page = Self { start, planes, palette: Vec::new() };
        if values.len() >> page.planes.len() > 0 {
            return None;
        }
        let counted = (1..).zip(values).map(|(code, value)| {
            (value, (PAGE_NUMBERS - page.count_unlike(code, page.span())) as u16)
        });
        page.palette = counted.collect();
        (page.count() == page.count_unlike(0, page.span())).then_some(page)
    }

    /// What [`Page::decode`] takes.
    pub(super) fn encode(&self) -> (u64, Vec<V>, Vec<u8>) {
        let bits: Vec<_> = self.planes.as_flattened().iter().map(|it| it.to_le_bytes()).collect();
        (self.start, self.palette.iter().map(|it| it.0).collect(), bits.into_flattened())
    }

    pub(super) fn span(&self) -> Range<u64> {
        self.start..self.start + PAGE_NUMBERS
    }

    fn clip(&self, seqs: Range<u64>) -> Range<u64> {
        seqs.start.max(self.start)..seqs.end.min(self.span().end)
    }

    pub(super) fn count(&self) -> u64 {
        self.palette.iter().map(|it| u64::from(it.1)).sum()
    }

    /// Whether it has every number, all with one value.
    pub(super) fn is_uniform(&self) -> bool {
        self.palette.iter().any(|it| u64::from(it.1) == PAGE_NUMBERS)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.planes.len() * size_of::<Plane>() + self.palette.len() * size_of::<(V, u16)>()
    }

    /// The bits of a word's numbers whose code is not `code`.
    #[inline]
    fn unlike(&self, code: usize, word: usize) -> u64 {
        let spread = |bit: usize| ((code >> bit) as u64 & 1).wrapping_neg();
        self.planes
            .iter()
            .enumerate()
            .fold(0, |bits, (bit, plane)| bits | plane[word] ^ spread(bit))
    }

    fn count_unlike(&self, code: usize, seqs: Range<u64>) -> u64 {
        masks(seqs)
            .map(|(word, mask)| u64::from((self.unlike(code, word) & mask).count_ones()))
            .sum()
    }

    fn first_unlike(&self, code: usize, seqs: Range<u64>) -> Option<u64> {
        masks(seqs).find_map(|(word, mask)| {
            let bits = self.unlike(code, word) & mask;
            (bits != 0).then(|| self.start + word as u64 * 64 + u64::from(bits.trailing_zeros()))
        })
    }

    /// The first numbers within `bounds` that are alike, and their code.
    fn first_run(&self, bounds: Range<u64>) -> Option<(Range<u64>, usize)> {
        let bounds = self.clip(bounds);
        let start = self.first_unlike(0, bounds.clone())?;
        let (word, bit) = (start as usize / 64 % PLANE_WORDS, start % 64);
        let planes = self.planes.iter().rev();
        let code = planes.fold(0, |code, plane| code << 1 | (plane[word] >> bit & 1) as usize);
        Some((start..self.first_unlike(code, start..bounds.end).unwrap_or(bounds.end), code))
    }

    pub(super) fn first_within(&self, bounds: Range<u64>) -> Option<(Range<u64>, V)> {
        self.first_run(bounds).map(|(seqs, code)| (seqs, self.palette[code - 1].0))
    }

    pub(super) fn count_within(&self, bounds: Range<u64>) -> u64 {
        self.count_unlike(0, self.clip(bounds))
    }

    /// Flips the bits of `code`, which adds numbers that are absent, or removes those that have it.
    fn toggle(&mut self, seqs: Range<u64>, code: usize) {
        for (bit, plane) in self.planes.iter_mut().enumerate() {
            if code >> bit & 1 == 1 {
                masks(seqs.clone()).for_each(|(word, mask)| plane[word] ^= mask);
            }
        }
    }

    /// Gives those of `seqs` that the page spans a value, or removes them.
    pub(super) fn set(&mut self, seqs: Range<u64>, value: Option<V>) {
        let seqs = self.clip(seqs);
        if value.is_none() && seqs == self.span() {
            self.planes.fill([0; PLANE_WORDS]);
            return self.palette.iter_mut().for_each(|it| it.1 = 0);
        }
        let mut from = seqs.start;
        while let Some((run, code)) = self.first_run(from..seqs.end) {
            self.palette[code - 1].1 -= (run.end - run.start) as u16;
            from = run.end;
            self.toggle(run, code);
        }
        let Some(value) = value else { return };
        let known = self.palette.iter().position(|it| it.0 == value);
        let index = known.or_else(|| self.palette.iter().position(|it| it.1 == 0));
        let index = index.unwrap_or_else(|| {
            self.palette.push((value, 0));
            self.palette.len() - 1
        });
        if self.palette.len() >> self.planes.len() > 0 {
            self.planes.reserve_exact(1);
            self.planes.push([0; PLANE_WORDS]);
        }
        self.palette[index] = (value, self.palette[index].1 + (seqs.end - seqs.start) as u16);
        self.toggle(seqs, index + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_the_palette_lacks_is_refused() {
        let mut page = Page::around(PAGE_NUMBERS);
        (0..3).for_each(|n| page.set(PAGE_NUMBERS + n..PAGE_NUMBERS + n + 1, Some(n)));
        let (start, values, bits) = page.encode();
        assert_eq!(Page::decode(start, values.clone(), &bits).map(|it| it.count()), Some(3));
        assert!(Page::decode(start, values[..2].to_vec(), &bits).is_none());
        assert!(Page::decode(start + 1, values, &bits).is_none());
    }
}
