//! Sending on what queues give up: dead letters, and what an exchange's hidden queue releases.

use slab::Slab;

use super::Shard;
use super::reroute::Scratch;
use crate::config::{Budget, SOCKET_BATCH_BYTES};
use crate::ids::QueueId;
use crate::letter::{Publisher, Receipt, ReceiptId};
use crate::message::Run;
use crate::queue::{Departure, Forward, Reception};
use crate::sorter::{Frames, Input, Numbers, numbers_at};

/// One [`Forward`], until every queue that it went to has answered.
struct Transfer {
    source: QueueId,
    departure: Departure,
    reception: Reception,
    receipts: usize,
}

/// A run of a transfer. Its numbers are sequence numbers in the source.
struct Flight {
    transfer: usize,
    numbers: Numbers,
    shards: usize,
}

#[derive(Default)]
pub(super) struct Forwarder {
    /// Left by the queue that has just acted.
    pub fresh: Vec<Forward>,
    /// Its window: sent, and not yet taken by queues.
    sent_bytes: usize,
    transfers: Slab<Transfer>,
    flights: Slab<Flight>,
    pub scratch: Scratch,
    /// Dead letters that had nowhere to go, were refused, or went round in a cycle.
    pub dropped: u64,
}

impl Forwarder {
    pub(super) fn room_bytes(&self, budget: &Budget) -> usize {
        budget.forwarding_bytes.saturating_sub(self.sent_bytes)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes of the forwarder's window", self.sent_bytes as i64);
        note("transfers", (self.transfers.len() + self.flights.len()) as i64);
    }
}

impl Shard {
    pub(super) fn forward(&mut self) {
        for forward in std::mem::take(&mut self.forwarder.fresh) {
            let seqs = forward.departure.stretch.seqs.clone();
            for (seq, message) in seqs.zip(forward.run.messages()) {
                let traits = self.reroute(message, &forward);
                let (queues, frames) = (&self.cx.routes.queues, &self.forwarder.scratch.frames);
                if !queues.is_empty() {
                    let group = self.cx.sorter.group(queues, traits, frames.len());
                    self.cx.sorter.add(group, Frames::Borrowed(frames), message.body_bytes, seq);
                }
            }
            self.forwarder.scratch.frames.shrink_to(SOCKET_BATCH_BYTES);
            self.begin_transfer(forward);
        }
    }

    /// Sends what the sorter has gathered.
    fn begin_transfer(&mut self, Forward { source, departure, .. }: Forward) {
        let Forwarder { transfers, flights, sent_bytes, .. } = &mut self.forwarder;
        let reception = Reception::default();
        let index =
            transfers.insert(Transfer { source: source.id, departure, reception, receipts: 0 });
        let (transfer, publisher) =
            (&mut transfers[index], Publisher::Forwarder(self.cx.post.shard()));
        let launch = |numbers: Numbers, shards, (_, queues): (&Run, usize)| {
            numbers.iter().for_each(|seqs| transfer.reception.targets.set(seqs.clone(), queues));
            transfer.receipts += shards;
            Some(ReceiptId(flights.insert(Flight { transfer: index, numbers, shards })))
        };
        *sent_bytes += self.cx.sorter.send(&Input::default(), publisher, &mut self.cx.post, launch);
        self.end_transfer_if_answered(index);
    }

    pub(super) fn forwarded(&mut self, receipt: Receipt) {
        let flight = &mut self.forwarder.flights[receipt.id.0];
        let (index, transfer) = (flight.transfer, &mut self.forwarder.transfers[flight.transfer]);
        for (queue, indexes) in &receipt.refusals {
            let refused = transfer.reception.refusals.entry(*queue).or_default();
            numbers_at(&flight.numbers, indexes).for_each(|seqs| refused.insert(seqs));
        }
        transfer.receipts -= 1;
        flight.shards -= 1;
        if flight.shards == 0 {
            self.forwarder.flights.remove(receipt.id.0);
        }
        self.end_transfer_if_answered(index);
    }

    fn end_transfer_if_answered(&mut self, index: usize) {
        if self.forwarder.transfers[index].receipts == 0 {
            let Transfer { source, departure, reception, .. } =
                self.forwarder.transfers.remove(index);
            self.forwarder.dropped += self
                .with_queue(source, |queue, cx| queue.forwarded(departure, &reception, cx))
                .unwrap_or(0);
        }
    }

    pub(super) fn credit_forwarder(&mut self, bytes: usize) {
        self.forwarder.sent_bytes -= bytes;
    }
}
