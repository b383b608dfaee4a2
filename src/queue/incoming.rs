//! A published batch as one queue sees it, and the queue's answers for its messages.

use crate::base::ranges::Ranges;
use crate::command::{LateRefusal, Offer};
use crate::message::{Batch, Message};
use crate::store::{MemoryCharge, Sender};

/// The terms on which a batch is offered to one queue, and what the queue has made of it.
pub struct IncomingBatch<'a> {
    pub charge: &'a MemoryCharge,
    pub offer: Offer,
    /// Set if its appends are to be withheld from the journal.
    pub sender: Option<Sender>,
    /// The shard's key for the batch, by which a [`LateConfirm`] names it.
    pub batch_key: usize,
    /// The indexes of the messages that the queue has refused.
    pub refused: Ranges,
    /// The indexes of those that it has dropped as duplicates.
    pub(super) duplicates: Ranges,
    /// For how many messages the queue will answer later, each with a [`LateConfirm`].
    pub unconfirmed: u64,
    /// Whether the publisher must wait for the journal.
    pub is_stored: bool,
}

impl<'a> IncomingBatch<'a> {
    pub fn new(charge: &'a MemoryCharge, offer: Offer, batch_key: usize) -> Self {
        Self {
            charge,
            offer,
            sender: None,
            batch_key,
            refused: Ranges::default(),
            duplicates: Ranges::default(),
            unconfirmed: 0,
            is_stored: false,
        }
    }

    /// The messages that the queue has neither refused nor dropped as duplicates.
    pub fn taken<'b>(&self, batch: &'b Batch) -> impl Iterator<Item = Message<'b>> {
        let is_taken =
            |at| [&self.refused, &self.duplicates].iter().all(|it| !it.overlaps(at..at + 1));
        (0..).zip(batch.messages()).filter(move |it| is_taken(it.0)).map(|it| it.1)
    }

    /// Answers for a queue that is gone, or about to be.
    pub fn note_queue_gone(&mut self, batch: &Batch) {
        if self.offer != Offer::Publish {
            self.refuse_all(batch);
        }
    }

    pub(super) fn refuse_all(&mut self, batch: &Batch) {
        self.refused.insert(0..batch.count().into());
    }

    /// Promises a [`LateConfirm`] for the message at `index`.
    pub(super) fn confirm_later(&mut self, index: u64) -> PendingConfirm {
        self.unconfirmed += 1;
        PendingConfirm { batch_key: self.batch_key, index }
    }
}

/// A published message whose confirm the shard is holding back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingConfirm {
    pub batch_key: usize,
    /// The message's index in its batch.
    pub index: u64,
}

/// The answer for a [`PendingConfirm`].
pub struct LateConfirm {
    pub message: PendingConfirm,
    /// Set if the message is refused.
    pub refusal: Option<LateRefusal>,
}
