//! How a delay is cut into hops.
//!
//! A delay is served in one hop for each hexadecimal digit of its milliseconds that is not zero,
//! the longest first. Each length of hop has a lane, in which messages are therefore due in the
//! order in which they came. So delayed messages spill and recover like any others and need no
//! index in memory, at the price of being written once for each hop. Where that price is too high,
//! a message is [parked](super::parked) instead.
//!
//! For example, 5,000 ms is 0x1388. A message with that delay that comes at time 0 waits:
//!
//! | In the lane for | From | Until |
//! |---|---|---|
//! | 0x1000 = 4,096 ms | 0 | 4,096 |
//! | 0x300 = 768 ms | 4,096 | 4,864 |
//! | 0x80 = 128 ms | 4,864 | 4,992 |
//! | 0x8 = 8 ms | 4,992 | 5,000 |
//!
//! In each lane its stamp has the start of the hop as `at_ms`, and the end of the delay, 5,000, as `order`.

use crate::base::ids::LaneId;
use crate::queue::rank::rank;

/// First hops have lanes of their own. A first hop starts by the clock, while a later one starts
/// when the hop before was due, which is earlier if the buffer lags. In one lane they would be out
/// of order.
#[derive(Clone, Copy)]
pub(super) enum Hop {
    Later = 0,
    First = 1,
}

/// The rank of the lane for the next hop. It encodes the position and the value of the leading
/// digit of `remaining_ms`.
pub(super) fn hop_rank(remaining_ms: u64, hop: Hop) -> u16 {
    let position = remaining_ms.ilog2() / 4;
    let length = (position << 4) as u16 | (remaining_ms >> (4 * position)) as u16;
    LaneId::PRIORITY_RANKS + (length << 1 | hop as u16)
}

/// How long messages wait in a lane of hops.
pub(super) fn hop_ms(lane: LaneId) -> u64 {
    let length = (rank(lane) - LaneId::PRIORITY_RANKS) >> 1;
    u64::from(length & 15) << (4 * (length >> 4))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::DURATION_MAX_MS;
    use crate::queue::rank::{Durability, lane_id};

    #[test]
    fn hops_add_up_to_the_delay() {
        for delay_ms in [1, 15, 16, 17, 255, 4096, 60_000, u32::MAX.into(), DURATION_MAX_MS] {
            let (mut remaining_ms, mut hops) = (delay_ms, 0);
            while remaining_ms > 0 {
                let hop = if hops == 0 { Hop::First } else { Hop::Later };
                remaining_ms -= hop_ms(lane_id(hop_rank(remaining_ms, hop), Durability::Durable));
                hops += 1;
            }
            assert_eq!(hops, format!("{delay_ms:x}").replace('0', "").len());
        }
    }
}
