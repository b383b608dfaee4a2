//! The hidden queue of an exchange that delays or deduplicates.
//!
//! A delay is served in hops, one for each hexadecimal digit of its milliseconds, the longest
//! first. Each length of hop has a lane, in which messages are therefore due in the order in which
//! they came. So delayed messages spill and recover like any others and need no index in memory,
//! at the price of being written once for each hop.

use super::lane::{lane_id, rank};
use super::order::PRIORITY_RANKS;
use super::{Cause, Context, Queue};
use crate::ids::LaneId;
use crate::message::Run;
use crate::store::{Lease, Stamp};
use crate::topology::delay_ms;

/// The rank of the lane for the next hop. First hops have lanes of their own: they start by the
/// clock, while later ones start when the last was due, which is earlier if the queue lags.
fn hop_rank(remaining_ms: u64, is_first: bool) -> u16 {
    let digit = remaining_ms.ilog2() / 4;
    let hop = (digit << 4) as u16 | (remaining_ms >> (4 * digit)) as u16;
    PRIORITY_RANKS + (hop << 1 | u16::from(is_first))
}

fn hop_ms(lane: LaneId) -> u64 {
    let hop = (rank(lane) - PRIORITY_RANKS) >> 1;
    u64::from(hop & 15) << (4 * (hop >> 4))
}

impl Queue {
    pub(super) fn hold(&mut self, mut run: Run, lease: &Lease, cx: &mut Context) {
        let delays = self.def.delays();
        while run.count() > 0 {
            let mut asked =
                run.messages().map(|it| delay_ms(it.properties().headers).filter(|_| delays));
            let delay_ms = asked.next().flatten();
            let count = 1 + asked.take_while(|&next| next == delay_ms).count();
            let part = run.split_to(count as u64, usize::MAX);
            if let Some(delay_ms) = delay_ms {
                let stamp = Stamp { at_ms: cx.now_ms, order: cx.now_ms + delay_ms };
                self.start_hop(part, stamp, true, lease.clone(), cx);
            } else {
                let stretch = self.append(part, lease, cx);
                self.dead_letters.add(stretch, Cause::Released);
            }
        }
    }

    /// The stamp has the start of the hop, and as its order the end of the whole delay.
    fn start_hop(
        &mut self,
        run: Run,
        stamp: Stamp,
        is_first: bool,
        lease: Lease,
        cx: &mut Context,
    ) {
        let id =
            lane_id(hop_rank(stamp.order - stamp.at_ms, is_first), self.lanes.stores(run.traits));
        let lane = self.lanes.open(id, cx.store);
        let stretch = lane.append(run, stamp, lease, cx.store);
        lane.make_ready(stretch);
    }

    /// Ends the hops that are due, the earliest first.
    pub(super) fn release_due(&mut self, cx: &mut Context) {
        while let Some((due_ms, index)) = self.earliest_hop(cx) {
            if due_ms >= cx.now_ms {
                return self.wake_at(due_ms + 1);
            }
            let lane = &mut self.lanes[index];
            let Some(seqs) = lane.ready.first().filter(|_| cx.turn.step()) else { return };
            let Some(chunk) = cx.store.chunk(lane.key, seqs.start) else { return };
            let (end_ms, run) = (chunk.stamp.order, chunk.take(seqs.clone(), usize::MAX));
            let stretch = lane.unready(seqs.start, &run);
            if due_ms == 0 || due_ms >= end_ms {
                self.dead_letters.add(stretch, Cause::Released);
            } else {
                // The journal gets the new copy first, so no crash finds the message in neither lane.
                let run = run.detached();
                cx.turn.spend(run.frames().len());
                let (stamp, lease) = (Stamp { at_ms: due_ms, order: end_ms }, cx.store.lease(&run));
                self.start_hop(run, stamp, false, lease, cx);
                self.lanes.get(stretch.lane).settle(stretch, cx.store);
            }
        }
    }

    /// When and in which lane the next hop ends. Undelayed messages that a restart has made ready
    /// are due at 0. `None` also while a head is being read.
    fn earliest_hop(&mut self, cx: &mut Context) -> Option<(u64, usize)> {
        let mut earliest: Option<(u64, usize)> = None;
        for (index, lane) in self.lanes.iter_mut().enumerate().filter(|it| !it.1.ready.is_empty()) {
            let id = lane.id();
            let rule = |stamp: Stamp, _| {
                Some(if rank(id) < PRIORITY_RANKS { 0 } else { stamp.at_ms + hop_ms(id) })
            };
            let due_ms = lane.head_deadline(cx.store, rule).ok()??;
            earliest =
                earliest.filter(|&(other_ms, _)| other_ms <= due_ms).or(Some((due_ms, index)));
        }
        earliest
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::DURATION_MAX_MS;

    #[test]
    fn hops_add_up_to_the_delay() {
        for delay_ms in [1, 15, 16, 17, 255, 4096, 60_000, u32::MAX.into(), DURATION_MAX_MS] {
            let (mut remaining_ms, mut hops) = (delay_ms, 0);
            while remaining_ms > 0 {
                remaining_ms -= hop_ms(lane_id(hop_rank(remaining_ms, hops == 0), true));
                hops += 1;
            }
            assert_eq!(hops, format!("{delay_ms:x}").replace('0', "").len());
        }
    }
}
