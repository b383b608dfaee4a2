//! Which shard runs each queue that could go anywhere.
//!
//! Queues are dealt out in rounds that give each shard one. If every round began at the same shard,
//! an application that declares a work queue and its dead-letter queue in turn would have all its
//! work on one of two shards. So each round begins further on, by the golden ratio of a full turn,
//! which no repeating order of declarations keeps step with.

use crate::base::ids::ShardId;

/// The fractional part of the golden ratio, in units of 2^-32.
const GOLDEN_RATIO: u32 = 0x9E37_79B9;

pub(super) struct Dealer {
    shards: u64,
    dealt: u64,
}

impl Dealer {
    pub(super) fn new(shards: u16) -> Self {
        Self { shards: shards.into(), dealt: 0 }
    }

    pub(super) fn next_shard(&mut self) -> ShardId {
        let round = (self.dealt / self.shards) as u32;
        let offset = (u64::from(round.wrapping_mul(GOLDEN_RATIO)) * self.shards) >> 32;
        self.dealt += 1;
        ShardId(((self.dealt + offset) % self.shards) as u16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many queues each shard gets, of those that are at `place` in each group of `group`.
    fn counts(shards: u16, group: usize, place: usize, groups: usize) -> Vec<usize> {
        let (mut dealer, mut counts) = (Dealer::new(shards), vec![0; shards.into()]);
        let dealt = std::iter::repeat_with(|| dealer.next_shard()).skip(place).step_by(group);
        dealt.take(groups).for_each(|shard| counts[shard.index()] += 1);
        counts
    }

    #[test]
    fn no_shard_gets_two_queues_more_than_another() {
        for (shards, queues) in (1..=16).flat_map(|it| (0..70).map(move |queues| (it, queues))) {
            let counts = counts(shards, 1, 0, queues);
            assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1);
        }
    }

    #[test]
    fn two_work_queues_declared_with_their_dead_letter_queues_get_a_shard_each() {
        assert_eq!(counts(2, 2, 0, 2), [1, 1]);
    }

    #[test]
    fn each_kind_of_queue_in_a_repeating_order_gets_about_its_share_of_every_shard() {
        for (shards, group) in (2..=16).flat_map(|it| (2..=16).map(move |group| (it, group))) {
            for place in 0..group {
                let counts = counts(shards, group, place, 32 * usize::from(shards));
                let is_even = counts.iter().all(|count| (16..=48).contains(count));
                assert!(is_even, "{counts:?} for place {place} of {group}");
            }
        }
    }
}
