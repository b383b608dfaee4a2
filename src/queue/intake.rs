//! Taking a published batch.

use super::{Context, DeathReason, Queue, State};
use crate::base::ranges::Ranges;
use crate::command::{Offer, SeqRange};
use crate::message::Batch;
use crate::stats::Event;
use crate::store::MemoryCharge;
use crate::topology::{Overflow, QueueKind};

/// A batch as it is offered to one queue, and what the queue has made of it.
pub struct Intake<'a> {
    pub charge: &'a MemoryCharge,
    pub offer: Offer,
    /// The shard's key for the batch, for [`super::Claim`]s.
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
    pub fn find_no_queue(&mut self, batch: &Batch) {
        if self.offer != Offer::Publish {
            self.refused.insert(0..batch.count().into());
        }
    }
}

impl Queue {
    pub fn enqueue(&mut self, batch: &Batch, intake: &mut Intake, cx: &mut Context) {
        self.counts[Event::Publish] += u64::from(batch.count());
        match self.state {
            State::Open if self.settings().deduplication.is_some() => {
                self.admit_unseen(batch.clone(), intake, cx);
            }
            State::Open => self.admit(batch.clone(), 0, intake, cx),
            State::Damaged(_) => intake.refused.insert(0..batch.count().into()),
            State::Expiring { .. } | State::Draining | State::Closing => {
                return intake.find_no_queue(batch);
            }
        }
        self.advance(cx);
        intake.is_stored = self.lane_for(batch.meta).is_durable();
    }

    /// Takes as much of a batch as the length limit lets in. `index` is that of its first message.
    pub(super) fn admit(
        &mut self,
        mut batch: Batch,
        mut index: u64,
        intake: &mut Intake,
        cx: &mut Context,
    ) {
        if self.def.holds_for.is_some() {
            return self.hold(batch, index, intake, cx);
        }
        let is_redrive = intake.offer == Offer::Redrive && self.def.kind != QueueKind::Stream;
        let overflow = if is_redrive { Overflow::Reject } else { self.settings().overflow };
        if overflow == Overflow::DropHead {
            return self.accept(batch, intake.charge, cx);
        }
        // Acknowledgements that came just before may have made room.
        if !cx.halted {
            self.dispatch(false, cx);
        }
        let dead_letters =
            overflow == Overflow::RejectAndDeadLetter && self.settings().dead_lettering.is_some();
        while batch.count() > 0 {
            let (fits, count) = self.room_for(&batch);
            let part = batch.split_to(count, usize::MAX);
            if fits {
                self.accept(part, intake.charge, cx);
            } else if dead_letters {
                let range = self.append(part, intake.charge, cx);
                self.kill(range, DeathReason::MaxLength, cx);
            }
            if !(fits || dead_letters && intake.offer == Offer::Kept) {
                intake.refused.insert(index..index + count);
            }
            index += count;
        }
    }

    pub(super) fn append(
        &mut self,
        batch: Batch,
        charge: &MemoryCharge,
        cx: &mut Context,
    ) -> SeqRange {
        let id = self.lane_for(batch.meta);
        let stamp = self.stamp_for(id, cx.now_ms, cx.store);
        let lane = self.lanes.open(id, cx.store);
        lane.set_ttl(self.def.settings.message_ttl_ms, cx.store);
        lane.append(batch, stamp, charge.clone(), cx.store)
    }

    fn accept(&mut self, batch: Batch, charge: &MemoryCharge, cx: &mut Context) {
        let range = self.append(batch, charge, cx);
        if self.def.kind != QueueKind::Stream {
            self.lanes.get(range.lane).make_ready(range);
            if !cx.halted {
                self.dispatch(true, cx);
            }
        }
    }
}
