//! Taking a published run.

use super::{Context, Queue, Reason, State};
use crate::letter::Stretch;
use crate::message::Run;
use crate::ranges::Ranges;
use crate::stats::Event;
use crate::store::Lease;
use crate::topology::{Overflow, QueueKind};

impl Queue {
    /// Adds the indexes of the messages that it refuses to `refused`. Returns whether the
    /// publisher must wait for the journal.
    pub fn enqueue(
        &mut self,
        run: &Run,
        lease: &Lease,
        refused: &mut Ranges,
        cx: &mut Context,
    ) -> bool {
        self.counts[Event::Publish] += u64::from(run.count());
        match self.state {
            State::Open if self.settings().deduplication.is_some() => {
                self.admit_unseen(run.clone(), lease, refused, cx);
            }
            State::Open => self.admit(run.clone(), 0, lease, refused, cx),
            State::Damaged(_) => refused.insert(0..run.count().into()),
            State::Closing => return false,
        }
        self.advance(cx);
        self.lane_for(run.traits).is_durable()
    }

    /// Takes as much of a run as the length limit lets in. `index` is that of its first message.
    pub(super) fn admit(
        &mut self,
        mut run: Run,
        mut index: u64,
        lease: &Lease,
        refused: &mut Ranges,
        cx: &mut Context,
    ) {
        if self.def.holds_for.is_some() {
            return self.hold(run, lease, cx);
        }
        if self.settings().overflow == Overflow::DropHead {
            return self.accept(run, lease, cx);
        }
        // Acknowledgements that came just before may have made room.
        if !cx.halted {
            self.dispatch(false, cx);
        }
        while run.count() > 0 {
            let (fits, count) = self.room_for(&run);
            let part = run.split_to(count, usize::MAX);
            if fits {
                self.accept(part, lease, cx);
            } else {
                refused.insert(index..index + count);
                if self.settings().overflow == Overflow::RejectAndDeadLetter
                    && self.settings().dead_lettering.is_some()
                    && !self.is_redrive(&part)
                {
                    let stretch = self.append(part, lease, cx);
                    self.kill(stretch, Reason::MaxLength, cx);
                }
            }
            index += count;
        }
    }

    pub(super) fn append(&mut self, run: Run, lease: &Lease, cx: &mut Context) -> Stretch {
        let lane = self.lane_for(run.traits);
        let stamp = self.stamp_for(lane, cx.now_ms, cx.store);
        self.lanes.open(lane, cx.store).append(run, stamp, lease.clone(), cx.store)
    }

    fn accept(&mut self, run: Run, lease: &Lease, cx: &mut Context) {
        let stretch = self.append(run, lease, cx);
        if self.def.kind != QueueKind::Stream {
            self.lanes.get(stretch.lane).make_ready(stretch);
            if !cx.halted {
                self.dispatch(true, cx);
            }
        }
    }
}
