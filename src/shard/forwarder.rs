//! Routing what queues give up: dead letters, and what an exchange's hidden queue releases.

use slab::Slab;

use super::Shard;
use super::death::{Death, Obituary};
use crate::amqp::{TableBuf, Value};
use crate::config::Budget;
use crate::connection::routing_keys;
use crate::ids::QueueId;
use crate::letter::{Publisher, Receipt, ReceiptId, Stretch};
use crate::message::{Message, Run, Traits};
use crate::queue::{Cause, Forward, history};
use crate::ranges::Ranges;
use crate::sorter::{Frames, Input, Numbers, numbers_at};
use crate::topology::{DELAY_HEADER, Entry, QueueDef, delay_ms};

/// One [`Forward`], until every queue that it went to has answered.
struct Transfer {
    source: QueueId,
    stretch: Stretch,
    cause: Cause,
    untaken: Ranges,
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
    obituary: Obituary,
    headers: TableBuf,
    frames: Vec<u8>,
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
}

impl Shard {
    pub(super) fn forward(&mut self) {
        for Forward { source, stretch, cause, run } in std::mem::take(&mut self.forwarder.fresh) {
            let mut untaken = Ranges::default();
            for (seq, message) in stretch.seqs.clone().zip(run.messages()) {
                self.forwarder.frames.clear();
                self.cx.routes.queues.clear();
                let traits = match cause {
                    Cause::Died(reason) => {
                        let (cx, forwarder) = (&mut self.cx, &mut self.forwarder);
                        forwarder.obituary.route(
                            message,
                            Death { source: &source, reason, is_first: !run.traits.has_died },
                            cx,
                            &mut forwarder.frames,
                        );
                        Traits { ttl_ms: None, has_died: true, ..run.traits }
                    }
                    Cause::Released => {
                        self.route_released(message, &source);
                        run.traits
                    }
                    Cause::Redriven => {
                        self.route_redriven(message, &source);
                        Traits { has_died: true, ..run.traits }
                    }
                };
                let (queues, frames) = (&self.cx.routes.queues, &self.forwarder.frames);
                if queues.is_empty() {
                    untaken.insert(seq..seq + 1);
                } else {
                    let group = self.cx.sorter.group(queues, traits, frames.len());
                    self.cx.sorter.add(group, Frames::Borrowed(frames), message.body_bytes, seq);
                }
            }

            let Forwarder { transfers, flights, sent_bytes, frames, .. } = &mut self.forwarder;
            frames.shrink_to(crate::config::SOCKET_BATCH_BYTES);
            let transfer = transfers.insert(Transfer {
                source: source.id,
                stretch,
                cause,
                untaken,
                receipts: 0,
            });
            let publisher = Publisher::Forwarder(self.cx.post.shard());
            let mut launch = |numbers, shards, _: (&Run, usize)| {
                transfers[transfer].receipts += shards;
                Some(ReceiptId(flights.insert(Flight { transfer, numbers, shards })))
            };
            *sent_bytes +=
                self.cx.sorter.send(&Input::default(), publisher, &mut self.cx.post, &mut launch);
            self.end_transfer_if_answered(transfer);
        }
    }

    /// Finds the queues of a message that an exchange has held, and writes it as they are to get it.
    fn route_released(&mut self, message: Message, source: &QueueDef) {
        let Some(exchange) = source.holds_for else { return };
        let Forwarder { frames, headers, .. } = &mut self.forwarder;
        let properties = message.properties();
        let keys = routing_keys(message.routing_key(), &properties).unwrap_or_default();
        self.cx.replica.route(Entry::Released(exchange), &keys, &properties, &mut self.cx.routes);
        if self.cx.routes.queues.is_empty() {
            self.cx.unroutable.note(exchange, message.routing_key(), 1, self.cx.now_ms);
        }
        let is_delayed = self.cx.replica.topology.exchange(exchange).is_some_and(|def| def.delayed);
        match delay_ms(properties.headers).filter(|_| is_delayed) {
            // As RabbitMQ's plugin does, so that no other delayed exchange holds it again.
            Some(ms) => {
                message.write_with_header(frames, headers, DELAY_HEADER, Value::I64(-(ms as i64)))
            }
            None => crate::message::write(
                frames,
                message.exchange(),
                message.routing_key(),
                &properties,
                message.body(),
            ),
        }
    }

    /// Finds the queue in which a message died, and writes it with the address that it had there.
    fn route_redriven(&mut self, message: Message, source: &QueueDef) {
        let properties = message.properties();
        let Some(death) = history::deaths(properties.headers.unwrap_or_default()).next() else {
            return;
        };
        let target =
            self.cx.replica.topology.queue_named(&source.vhost, history::text(death, "queue"));
        self.cx.routes.queues.extend(target.map(|def| def.addr()));
        let key = history::routing_key(death).unwrap_or(message.routing_key());
        let (frames, exchange) = (&mut self.forwarder.frames, history::text(death, "exchange"));
        crate::message::write(frames, exchange, key, &properties, message.body());
    }

    pub(super) fn forwarded(&mut self, receipt: Receipt) {
        let flight = &mut self.forwarder.flights[receipt.id.0];
        let (index, transfer) = (flight.transfer, &mut self.forwarder.transfers[flight.transfer]);
        numbers_at(&flight.numbers, &receipt.refused)
            .for_each(|seqs| transfer.untaken.insert(seqs));
        transfer.receipts -= 1;
        flight.shards -= 1;
        if flight.shards == 0 {
            self.forwarder.flights.remove(receipt.id.0);
        }
        self.end_transfer_if_answered(index);
    }

    fn end_transfer_if_answered(&mut self, index: usize) {
        if self.forwarder.transfers[index].receipts == 0 {
            let Transfer { source, stretch, cause, untaken, .. } =
                self.forwarder.transfers.remove(index);
            self.forwarder.dropped += self
                .with_queue(source, |queue, cx| queue.forwarded(stretch, cause, &untaken, cx))
                .unwrap_or(0);
        }
    }

    pub(super) fn credit_forwarder(&mut self, bytes: usize) {
        self.forwarder.sent_bytes -= bytes;
    }
}
