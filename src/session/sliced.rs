//! Requests that may be too long for one turn: a commit, and settling very many deliveries.
//!
//! The session does a slice in each turn. A commit first sends its publishes, and waits until every
//! queue has taken them. Only then does it settle, so a crash can repeat a relayed message but
//! cannot lose it.

use super::consuming::{Action, Consuming, Tags};
use super::publishing::Publishing;
use super::transaction::Contents;
use super::{Client, Context};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{IdSet, QueueAddr};
use crate::base::limits::TURN_SPANS;
use crate::command::{Outcome, Receipt};

pub(super) enum Progress {
    NextTurn,
    /// [`SlicedWork::take_receipt`] says when it can go on.
    AwaitsReceipts,
    Settled,
    /// These queues have yet to store the commit's settlements.
    Committed(IdSet<QueueAddr>),
}

pub(super) struct SlicedWork {
    rest: Contents,
    /// How many receipts are to come for the publishes, and whether one has named a refusal.
    receipts: usize,
    is_refused: bool,
    is_awaiting_receipts: bool,
    /// Only a commit has this: the queues that it has sent settlements to.
    settled_queues: Option<IdSet<QueueAddr>>,
}

impl SlicedWork {
    pub(super) fn commit(contents: Contents) -> Self {
        let settled_queues = Some(IdSet::default());
        Self {
            rest: contents,
            receipts: 0,
            is_refused: false,
            is_awaiting_receipts: false,
            settled_queues,
        }
    }

    /// The last tag must be known, and not zero.
    pub(super) fn settlement(tags: Tags, outcome: Outcome) -> Self {
        let contents = Contents { settlements: [(tags, outcome)].into(), ..Contents::default() };
        Self { settled_queues: None, ..Self::commit(contents) }
    }

    pub(super) fn has_publishes(&self) -> bool {
        !self.rest.slices.is_empty()
    }

    /// Does one slice.
    pub(super) fn advance(
        &mut self,
        publishing: &mut Publishing,
        consuming: &mut Consuming,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Progress, Error> {
        if let Some(slice) = self.rest.slices.pop_front() {
            self.receipts += slice.send(publishing, client, cx);
        }
        if !self.rest.slices.is_empty() {
            return Ok(Progress::NextTurn);
        }
        self.is_awaiting_receipts = self.receipts > 0;
        if self.is_awaiting_receipts {
            return Ok(Progress::AwaitsReceipts);
        }
        if self.is_refused {
            return Err(ErrorKind::PreconditionFailed.because("partial tx completion"));
        }
        self.settle_slice(consuming, cx);
        if !self.rest.settlements.is_empty() {
            return Ok(Progress::NextTurn);
        }
        Ok(self.settled_queues.take().map_or(Progress::Settled, Progress::Committed))
    }

    /// Returns whether it was the last that the work was waiting for.
    pub(super) fn take_receipt(&mut self, receipt: &Receipt) -> bool {
        self.receipts -= 1;
        self.is_refused |= !receipt.refusals.is_empty();
        self.receipts == 0 && self.is_awaiting_receipts
    }

    /// The session is ending. What the client has asked for is done in full, except that a commit
    /// settles nothing unless all its publishes are known to have been taken.
    pub(super) fn finish(
        mut self,
        publishing: &mut Publishing,
        consuming: &mut Consuming,
        client: &mut Client,
        cx: &mut Context,
    ) {
        while let Ok(Progress::NextTurn) = self.advance(publishing, consuming, client, cx) {}
    }

    fn settle_slice(&mut self, consuming: &mut Consuming, cx: &mut Context) {
        let action =
            if self.settled_queues.is_some() { Action::SettleReserved } else { Action::Settle };
        let mut ranges = 0;
        while ranges < TURN_SPANS
            && let Some(&(mut tags, outcome)) = self.rest.settlements.front()
        {
            match consuming.unacked().slice_end(tags, action) {
                Some(last) => tags.last = last,
                None => _ = self.rest.settlements.pop_front(),
            }
            consuming.settle(tags, action, outcome, cx, |queue| {
                ranges += 1;
                self.settled_queues.iter_mut().for_each(|queues| _ = queues.insert(queue));
            });
        }
        consuming.send_settlement(cx);
    }
}
