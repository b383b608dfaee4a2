//! The past values of some figures, kept ever more coarsely as they age.

use std::collections::VecDeque;

/// Points that are older than the first number of seconds are kept one for each span of the second.
const THINNING_S: [(u64, u64); 2] = [(600, 60), (3600, 600)];
/// No request is answered with older values.
pub(in crate::admin) const KEPT_S: u64 = 86_400;
/// How far back each fineness reaches.
pub(in crate::admin) const RETENTION_S: [u64; 3] = [THINNING_S[0].0, THINNING_S[1].0, KEPT_S];

#[derive(Clone, Copy)]
struct Point<const N: usize> {
    at_s: u64,
    values: [u64; N],
}

/// A point's values hold until the next point, so figures that stand still take no room.
pub(in crate::admin) struct Series<const N: usize> {
    /// In the order of their times, which all differ.
    points: VecDeque<Point<N>>,
    next_thinning_s: u64,
}

impl<const N: usize> Default for Series<N> {
    fn default() -> Self {
        Self { points: VecDeque::new(), next_thinning_s: 0 }
    }
}

impl<const N: usize> Series<N> {
    /// No time may be before an earlier one.
    pub(super) fn record(&mut self, at_s: u64, values: [u64; N]) {
        assert!(self.points.back().is_none_or(|last| last.at_s <= at_s), "time never goes back");
        self.points.pop_back_if(|last| last.at_s == at_s);
        if self.points.back().is_some_and(|last| last.values == values) {
            return;
        }
        if at_s >= self.next_thinning_s {
            self.next_thinning_s = at_s + THINNING_S[0].1;
            self.thin(at_s);
        }
        // Most series stay very short, and doubling would waste much on the long ones.
        if self.points.len() == self.points.capacity() {
            self.points.reserve_exact(1 + self.points.len() / 4);
        }
        self.points.push_back(Point { at_s, values });
    }

    /// Drops each point that the next one replaces before a time that can still be asked for. Past
    /// ten minutes those times are whole minutes, so of the points at 65, 70 and 120 s only the last stays.
    fn thin(&mut self, now_s: u64) {
        let ends: Vec<_> = self.points.iter().skip(1).map(|next| next.at_s).collect();
        let mut ends = ends.into_iter();
        self.points.retain(|point| {
            let Some(end_s) = ends.next() else { return true };
            let age_s = now_s - end_s;
            let span_s = THINNING_S.iter().rfind(|it| age_s > it.0).map_or(1, |it| it.1);
            age_s < KEPT_S && point.at_s.next_multiple_of(span_s) < end_s
        });
    }

    /// `None` before its first point.
    pub(super) fn at(&self, at_s: u64) -> Option<&[u64; N]> {
        let count = self.points.partition_point(|point| point.at_s <= at_s);
        Some(&self.points[count.checked_sub(1)?].values)
    }

    pub(super) fn first_s(&self) -> Option<u64> {
        self.points.front().map(|point| point.at_s)
    }

    pub(super) fn bytes(&self) -> usize {
        self.points.capacity() * size_of::<Point<N>>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_hold_until_they_change_and_take_no_room_meanwhile() {
        let mut series = Series::default();
        [(5, 1), (10, 1), (15, 1), (20, 2)]
            .into_iter()
            .for_each(|(at_s, it)| series.record(at_s, [it]));
        assert_eq!(
            [0, 5, 19, 99].map(|at_s| series.at(at_s)),
            [None, Some(&[1]), Some(&[1]), Some(&[2])]
        );
        assert_eq!(series.points.len(), 2);
    }

    #[test]
    fn days_of_changes_are_few_points_that_are_exact_at_each_fineness() {
        let (mut series, now_s) = (Series::default(), 2 * KEPT_S);
        (0..=now_s).step_by(5).for_each(|at_s| series.record(at_s, [at_s]));
        assert!(series.points.len() < 330, "{}", series.points.len());
        for (reach_s, step_s) in RETENTION_S.into_iter().zip([5, 60, 600]) {
            for at_s in (now_s - reach_s..=now_s).step_by(step_s) {
                assert_eq!(series.at(at_s), Some(&[at_s]));
            }
        }
    }
}
