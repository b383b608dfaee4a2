//! Taking a published run.

use super::{Context, Queue, Reason, State};
use crate::letter::{Offer, Stretch};
use crate::message::Run;
use crate::ranges::Ranges;
use crate::stats::Event;
use crate::store::Lease;
use crate::topology::{Overflow, QueueKind};

/// A run as it is offered to one queue, and what the queue has made of it.
pub struct Intake<'a> {
    pub lease: &'a Lease,
    pub offer: Offer,
    /// The shard's key for the run, for [`super::Claim`]s.
    pub admission: usize,
    /// The indexes of the messages that the queue has refused.
    pub refused: Ranges,
    /// For how many it will answer later, in [`Context::rulings`].
    pub claims: u64,
    /// Whether the publisher must wait for the journal.
    pub is_stored: bool,
}

impl Intake<'_> {
    /// For a queue that is gone, or about to be.
    pub fn find_no_queue(&mut self, run: &Run) {
        if self.offer != Offer::Publish {
            self.refused.insert(0..run.count().into());
        }
    }
}

impl Queue {
    pub fn enqueue(&mut self, run: &Run, intake: &mut Intake, cx: &mut Context) {
        self.counts[Event::Publish] += u64::from(run.count());
        match self.state {
            State::Open if self.settings().deduplication.is_some() => {
                self.admit_unseen(run.clone(), intake, cx);
            }
            State::Open => self.admit(run.clone(), 0, intake, cx),
            State::Damaged(_) => intake.refused.insert(0..run.count().into()),
            State::Expiring { .. } | State::Draining | State::Closing => {
                return intake.find_no_queue(run);
            }
        }
        self.advance(cx);
        intake.is_stored = self.lane_for(run.traits).is_durable();
    }

    /// Takes as much of a run as the length limit lets in. `index` is that of its first message.
    pub(super) fn admit(
        &mut self,
        mut run: Run,
        mut index: u64,
        intake: &mut Intake,
        cx: &mut Context,
    ) {
        if self.def.holds_for.is_some() {
            return self.hold(run, index, intake, cx);
        }
        let is_redrive = intake.offer == Offer::Redrive && self.def.kind != QueueKind::Stream;
        let overflow = if is_redrive { Overflow::Reject } else { self.settings().overflow };
        if overflow == Overflow::DropHead {
            return self.accept(run, intake.lease, cx);
        }
        // Acknowledgements that came just before may have made room.
        if !cx.halted {
            self.dispatch(false, cx);
        }
        let dead_letters =
            overflow == Overflow::RejectAndDeadLetter && self.settings().dead_lettering.is_some();
        while run.count() > 0 {
            let (fits, count) = self.room_for(&run);
            let part = run.split_to(count, usize::MAX);
            if fits {
                self.accept(part, intake.lease, cx);
            } else if dead_letters {
                let stretch = self.append(part, intake.lease, cx);
                self.kill(stretch, Reason::MaxLength, cx);
            }
            if !(fits || dead_letters && intake.offer == Offer::Kept) {
                intake.refused.insert(index..index + count);
            }
            index += count;
        }
    }

    pub(super) fn append(&mut self, run: Run, lease: &Lease, cx: &mut Context) -> Stretch {
        let id = self.lane_for(run.traits);
        let stamp = self.stamp_for(id, cx.now_ms, cx.store);
        let lane = self.lanes.open(id, cx.store);
        lane.set_ttl(self.def.settings.message_ttl_ms, cx.store);
        lane.append(run, stamp, lease.clone(), cx.store)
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
