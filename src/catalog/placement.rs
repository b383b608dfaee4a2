//! Which shard runs each queue that could go anywhere.
//!
//! Queues are dealt out in rounds that give each shard one. If every round began at the same shard,
//! an application that declares a work queue and its dead-letter queue in turn would have all its
//! work on one of two shards. So the dealer supposes that queues come in groups, of each size at
//! once, and picks the shard that has had the fewest queues from the same place in their group.
//!
//! On two shards, `work1` goes to shard 1 and `dead1` to shard 0. `work2` is the first of a pair
//! as `work1` was, so it goes to shard 0, which leaves shard 1 for `dead2`.

use std::collections::BTreeMap;

use crate::base::ids::ShardId;
use crate::topology::{Policies, QueueDef};

/// Each size of group costs a sum for each queue and shard. Larger groups spread about as they
/// would by chance.
const GROUP_QUEUES_MAX: usize = 16;

pub(super) struct Dealer {
    shards: u16,
    dealt: usize,
    /// The shards that have had no queue in this round.
    waiting: Vec<ShardId>,
    /// How many queues were dealt, by the size of group, the place in the group, and the shard.
    counts: Vec<Vec<Vec<u64>>>,
}

impl Dealer {
    pub(super) fn new(shards: u16) -> Self {
        let counts = (2..=GROUP_QUEUES_MAX).map(|size| vec![vec![0; shards.into()]; size]);
        Self { shards, dealt: 0, waiting: Vec::new(), counts: counts.collect() }
    }

    pub(super) fn next_shard(&mut self) -> ShardId {
        if self.waiting.is_empty() {
            self.waiting.extend((1..self.shards).chain([0]).map(ShardId));
        }
        let alike = |shard: ShardId| -> u64 {
            self.counts.iter().map(|places| places[self.dealt % places.len()][shard.index()]).sum()
        };
        let best = (0..self.waiting.len()).min_by_key(|&at| alike(self.waiting[at]));
        let shard = self.waiting.remove(best.expect("a broker has a shard"));
        for places in &mut self.counts {
            let place = self.dealt % places.len();
            places[place][shard.index()] += 1;
        }
        self.dealt += 1;
        shard
    }
}

/// In a cluster: the groups that can take the new queues of one node's request.
#[derive(Default)]
pub(super) struct Homes {
    replicated: Vec<ShardId>,
    /// Those of the node's cores. Without any, the request is only being tried, and no place counts.
    cores: Vec<ShardId>,
    /// By the first of the groups among which each deals.
    dealers: BTreeMap<ShardId, Dealer>,
}

impl Homes {
    pub(super) fn offer(&mut self, replicated: Vec<ShardId>, cores: Vec<ShardId>) {
        (self.replicated, self.cores) = (replicated, cores);
    }

    /// A queue with one copy `stays` on the core that its definition gives, if that is one.
    pub(super) fn place(&mut self, def: &QueueDef, policies: &Policies, stays: bool) -> ShardId {
        let has_copies =
            def.hidden_queue_of.is_some() || def.is_stored() && !def.asks_for_one_copy(policies);
        if self.cores.is_empty() || !has_copies && stays && self.cores.contains(&def.shard) {
            return def.shard;
        }
        let groups = if has_copies { &self.replicated } else { &self.cores };
        let count = groups.len() as u16;
        let dealer = self.dealers.entry(groups[0]).or_insert_with(|| Dealer::new(count));
        if dealer.shards != count {
            *dealer = Dealer::new(count);
        }
        groups[dealer.next_shard().index()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deal(shards: u16, queues: usize) -> Vec<ShardId> {
        let mut dealer = Dealer::new(shards);
        (0..queues).map(|_| dealer.next_shard()).collect()
    }

    #[test]
    fn each_round_gives_every_shard_one_queue() {
        for shards in 1..=16 {
            for round in deal(shards, 20 * usize::from(shards)).chunks(shards.into()) {
                assert!((0..shards).all(|shard| round.contains(&ShardId(shard))));
            }
        }
    }

    #[test]
    fn two_work_queues_declared_with_their_dead_letter_queues_get_a_shard_each() {
        assert_eq!(deal(2, 4), [1, 0, 0, 1].map(ShardId));
    }

    #[test]
    fn each_kind_of_queue_in_a_repeating_order_gets_about_its_share_of_every_shard() {
        for shards in [2, 3, 4, 6, 8, 12, 16] {
            let groups = 32 * usize::from(shards);
            let dealt = deal(shards, groups * GROUP_QUEUES_MAX);
            for (size, place) in
                (2..=GROUP_QUEUES_MAX).flat_map(|it| (0..it).map(move |at| (it, at)))
            {
                let mut counts = vec![0; shards.into()];
                dealt[place..]
                    .iter()
                    .step_by(size)
                    .take(groups)
                    .for_each(|it| counts[it.index()] += 1);
                let is_even = counts.iter().all(|count| (24..=40).contains(count));
                assert!(is_even, "{counts:?} for place {place} of {size}");
            }
        }
    }
}
