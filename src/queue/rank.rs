//! How lanes are numbered.
//!
//! A lane's id is its rank, followed by one bit that is set if the lane is transient. Lanes are
//! kept in the order of their ids. Ranks below [`LaneId::PRIORITY_RANKS`] stand for priorities, the highest
//! first. The ranks above belong to the hops of a delay buffer. Ids are stored, so none may change.

use crate::base::ids::LaneId;

/// Whether a lane's messages survive a restart.
#[derive(Clone, Copy)]
pub(super) enum Durability {
    Durable = 0,
    Transient = 1,
}

pub(super) fn lane_id(rank: u16, durability: Durability) -> LaneId {
    LaneId(rank << 1 | durability as u16)
}

pub(super) fn rank(lane: LaneId) -> u16 {
    lane.0 >> 1
}

pub(super) fn priority_rank(priority: u8) -> u16 {
    u16::from(u8::MAX - priority)
}

pub(super) fn is_priority_lane(lane: LaneId) -> bool {
    !lane.is_for_hops()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn higher_priorities_sort_first_and_durable_lanes_before_transient_ones() {
        let [durable, transient] =
            [Durability::Durable, Durability::Transient].map(|it| lane_id(priority_rank(9), it));
        assert!(durable.is_durable() && !transient.is_durable());
        assert!(durable < transient && transient < lane_id(priority_rank(8), Durability::Durable));
    }
}
