//! The working memory of a route, kept from one to the next so that none allocates.

use super::targets::Targets;
use crate::base::limits::ROUTE_STEPS_MAX;

/// What it costs to sort one target among others.
const MERGE_STEPS: usize = 4;

/// One for each shard, shared by all of its routers. Only the public fields and the generator
/// last from one route to the next.
pub struct Scratch<T> {
    /// The routing steps taken so far. The caller resets it for each message.
    pub steps: usize,
    /// Whether chance has chosen a target. The caller resets it for each message.
    pub has_drawn: bool,
    chance: fastrand::Rng,
    pub(super) marks: Marks,
    pub(super) lists: [Vec<u32>; 2],
    pub(super) merged: Vec<T>,
}

impl<T> Default for Scratch<T> {
    fn default() -> Self {
        Self::with_seed(0)
    }
}

impl<T> Scratch<T> {
    /// The seed decides what the random exchanges choose.
    pub fn with_seed(seed: u64) -> Self {
        let (marks, lists, merged) = Default::default();
        Self {
            steps: 0,
            has_drawn: false,
            chance: fastrand::Rng::with_seed(seed),
            marks,
            lists,
            merged,
        }
    }

    /// Chooses a number below `count`.
    pub(super) fn draw(&mut self, count: usize) -> usize {
        self.has_drawn = true;
        self.chance.usize(..count)
    }

    /// Whether routes have been given up, so that what they found means nothing.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.steps > ROUTE_STEPS_MAX
    }
}

/// A set of small ids that is listed and cleared in time proportional to its members.
#[derive(Default)]
pub(super) struct Marks {
    /// Set for exactly the members.
    bits: Vec<u64>,
    members: Vec<u32>,
}

impl Marks {
    /// Empties the set and makes room for ids below `bound`.
    #[inline]
    pub(super) fn reset(&mut self, bound: usize) {
        for id in self.members.drain(..) {
            self.bits[id as usize / 64] = 0;
        }
        if self.bits.len() * 64 < bound {
            self.bits.resize(bound.div_ceil(64), 0);
        }
    }

    #[inline]
    pub(super) fn contains(&self, id: u32) -> bool {
        self.bits[id as usize / 64] & 1 << (id % 64) != 0
    }

    /// Returns whether the id is new.
    #[inline]
    pub(super) fn insert(&mut self, id: u32) -> bool {
        let is_new = !self.contains(id);
        if is_new {
            self.bits[id as usize / 64] |= 1 << (id % 64);
            self.members.push(id);
        }
        is_new
    }

    /// In the order of insertion.
    #[inline]
    pub(super) fn members(&self) -> &[u32] {
        &self.members
    }
}

/// Merges sets of targets, and copies nothing if only one has members.
pub(super) struct Union<'r, T> {
    first: &'r [T],
    others: &'r mut Vec<T>,
}

impl<'r, T: Copy + Ord> Union<'r, T> {
    #[inline]
    pub(super) fn new(buffer: &'r mut Vec<T>) -> Self {
        buffer.clear();
        Self { first: &[], others: buffer }
    }

    #[inline]
    pub(super) fn add(&mut self, targets: &'r Targets<T>) {
        match targets {
            Targets::None => {}
            _ if self.first.is_empty() => self.first = targets.as_slice(),
            Targets::One(target) => self.others.push(*target),
            Targets::Many(_) => self.others.extend_from_slice(targets.as_slice()),
        }
    }

    #[inline]
    pub(super) fn finish(self, steps: &mut usize) -> &'r [T] {
        if self.others.is_empty() {
            return self.first;
        }
        self.others.extend_from_slice(self.first);
        *steps += MERGE_STEPS * self.others.len();
        self.others.sort_unstable();
        self.others.dedup();
        self.others
    }
}
