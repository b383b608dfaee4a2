//! Messages that no target has taken, in groups by what they wait for.
//!
//! Each group is offered again at its own pace, so a full queue holds up no message for another.

mod group;

use std::collections::BTreeMap;

use self::group::Group;
use super::forward::{ForwardOutcome, OutgoingRange};
use super::row::Row;
use crate::base::ids::{LaneId, Version};
use crate::command::Obstacle;

/// Messages for different queues may alternate, and would then share few rows. So beyond this many
/// groups, or rows in a group, they join a mixed group, where neighbours share a row.
const GROUPS_MAX: usize = 256;
const GROUP_ROWS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum GroupKey {
    /// They wait for the same queues, or for a route.
    Alike(Obstacle),
    /// They wait for different things, so that the first says nothing of the others.
    Mixed,
    /// The same, but a hidden queue has refused them. It journals each offer, so they are only
    /// sampled until one of them is taken or the topology changes.
    Hidden,
}

impl GroupKey {
    /// The group for messages whose own has no room.
    pub(super) fn mixed(outcome: &ForwardOutcome) -> Self {
        if outcome.has_hidden_refuser { Self::Hidden } else { Self::Mixed }
    }
}

/// The end of the range that was added last, and its group.
struct Latest {
    key: GroupKey,
    lane: LaneId,
    end_seq: u64,
}

#[derive(Default)]
pub(super) struct Reoffers {
    /// An empty group stays until the next rounds begin, so that a refused round keeps its pause.
    groups: BTreeMap<GroupKey, Group>,
    latest: Option<Latest>,
    /// The newest topology by which any of the messages has been routed.
    version: Version,
}

impl Reoffers {
    pub(super) fn count(&self) -> u64 {
        self.groups.values().map(Group::count).sum()
    }

    /// In another topology, any message may have another route than the first of its group.
    pub(super) fn note_version(&mut self, version: Version) {
        if version > self.version {
            self.version = version;
            self.groups.values_mut().for_each(Group::widen_sweeps);
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.groups.values().map(Group::bytes).sum()
    }

    pub(super) fn add(
        &mut self,
        mut outgoing: OutgoingRange,
        obstacle: Obstacle,
        mixed: GroupKey,
        now_ms: u64,
    ) {
        let own = GroupKey::Alike(obstacle);
        let key = if self.has_room(&outgoing, own) { own } else { mixed };
        outgoing.group = Some(key);
        let (lane, end_seq) = (outgoing.range.lane, outgoing.range.seqs.end);
        self.latest = Some(Latest { key, lane, end_seq });
        self.groups.entry(key).or_insert_with(|| Group::new(now_ms)).add(outgoing);
    }

    /// A full group still takes a range that would share no row in the mixed group either.
    fn has_room(&self, outgoing: &OutgoingRange, key: GroupKey) -> bool {
        let Some(group) = self.groups.get(&key) else { return self.groups.len() < GROUPS_MAX };
        let follows_other_group = self.latest.as_ref().is_some_and(|it| {
            it.key != key
                && it.lane == outgoing.range.lane
                && it.end_seq <= outgoing.range.seqs.start
        });
        group.row_count() < GROUP_ROWS_MAX
            || outgoing
                .group
                .map_or(!follows_other_group, |former| matches!(former, GroupKey::Alike(_)))
    }

    /// When the next round begins, unless each group has one under way.
    pub(super) fn due_ms(&self) -> Option<u64> {
        self.groups.values().filter_map(Group::due_ms).min()
    }

    /// Returns what is to be offered. Each message must be reported to [`Reoffers::note_answered`].
    pub(super) fn begin_due_rounds(&mut self, now_ms: u64) -> Vec<OutgoingRange> {
        self.groups.retain(|_, group| group.count() > 0);
        self.groups.get_mut(&GroupKey::Mixed).into_iter().for_each(Group::widen_sweeps);
        self.groups.get_mut(&GroupKey::Hidden).into_iter().for_each(Group::scatter_sweeps);
        let due = self.groups.values_mut().filter(|it| it.due_ms().is_some_and(|ms| ms <= now_ms));
        due.flat_map(|group| group.begin_round(now_ms)).collect()
    }

    /// Notes the answer for messages, if a round offered them. The caller adds those that it keeps.
    pub(super) fn note_answered(&mut self, offered: &OutgoingRange, is_kept: bool, now_ms: u64) {
        if let Some(key) = offered.group {
            let (group, count) = (self.groups.get_mut(&key), offered.range.count());
            let taken = if is_kept { 0 } else { count };
            group.expect("a group counts its round").note_answered(count, taken, now_ms);
        }
    }

    /// Takes out all messages that are in no present round, oldest first.
    pub(super) fn take_waiting(&mut self) -> Vec<Row> {
        let mut waiting: Vec<_> = self.groups.values_mut().flat_map(Group::take_waiting).collect();
        waiting.sort_unstable_by_key(|it| it.head().position);
        waiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::ForwardCause;
    use crate::queue::rig::range;

    /// Messages that each wait for the queue that `refuser` names.
    fn refused(count: u64, refuser: impl Fn(u64) -> u64) -> Reoffers {
        let mut reoffers = Reoffers::default();
        for seq in 0..count {
            let one = OutgoingRange::new(range(seq..seq + 1), ForwardCause::DelayEnded, seq);
            reoffers.add(one, Obstacle(refuser(seq)), GroupKey::Mixed, 0);
        }
        reoffers
    }

    /// Refuses all rounds that are due by `until_ms`, and returns what they offered.
    fn refuse(reoffers: &mut Reoffers, until_ms: u64, refuser: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut offered = Vec::new();
        while let Some(now_ms) = reoffers.due_ms().filter(|&ms| ms <= until_ms) {
            for mut outgoing in reoffers.begin_due_rounds(now_ms) {
                while outgoing.range.count() > 0 {
                    let one = outgoing.split_to(1);
                    let obstacle = Obstacle(refuser(one.position));
                    offered.push(one.position);
                    reoffers.note_answered(&one, true, now_ms);
                    reoffers.add(one, obstacle, GroupKey::Mixed, now_ms);
                }
            }
        }
        offered
    }

    #[test]
    fn a_message_for_another_queue_is_offered_in_the_first_round() {
        let refuser = |seq| if seq == 20_000 { 2 } else { seq % 2 };
        assert!(refuse(&mut refused(20_001, refuser), 10, refuser).contains(&20_000));
    }

    #[test]
    fn messages_for_alternating_queues_share_rows() {
        for queues in [2, 1000] {
            let reoffers = &mut refused(20_000, |seq| seq % queues);
            refuse(reoffers, 30_000, |seq| seq % queues);
            let rows: usize = reoffers.groups.values().map(Group::row_count).sum();
            assert!(rows <= 4 * reoffers.groups.len(), "{rows}");
            assert_eq!(reoffers.count(), 20_000);
        }
    }

    #[test]
    fn a_change_of_the_topology_has_each_message_tried_once_more() {
        let reoffers = &mut refused(3000, |_| 0);
        reoffers.note_version(Version(1));
        let offered = refuse(reoffers, 1000, |_| 0);
        assert!((0..3000).all(|seq| offered.contains(&seq)));
        assert!(refuse(reoffers, 11_000, |_| 0).len() < 200);
    }

    #[test]
    fn few_of_the_mixed_messages_that_a_hidden_queue_refuses_are_offered_but_from_all_over() {
        let (mut reoffers, mut offered) = (Reoffers::default(), Vec::new());
        let (obstacle, all) =
            (Obstacle(0), OutgoingRange::new(range(0..20_000), ForwardCause::DelayEnded, 0));
        reoffers.groups.extend(
            (1..=GROUPS_MAX as u64).map(|it| (GroupKey::Alike(Obstacle(it)), Group::new(0))),
        );
        reoffers.add(all, obstacle, GroupKey::Hidden, 0);
        while let Some(now_ms) = reoffers.due_ms().filter(|&ms| ms <= 10_000) {
            for outgoing in reoffers.begin_due_rounds(now_ms) {
                offered.extend(outgoing.range.seqs.clone());
                reoffers.note_answered(&outgoing, true, now_ms);
                reoffers.groups.get_mut(&GroupKey::Hidden).unwrap().add(outgoing);
            }
        }
        assert!(offered.len() < 200, "{}", offered.len());
        assert!((0..5).all(|fifth| offered.iter().any(|seq| seq / 4000 == fifth)));
    }
}
