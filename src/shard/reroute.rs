//! Where a message that a queue gives up goes, and in what form.

use super::Shard;
use super::death::{Death, Obituary};
use crate::command::Publisher;
use crate::connection::{routing_keys, send_replies};
use crate::message::{self, BatchMeta, Message, TableBuf, Value};
use crate::queue::{Forward, ForwardCause, OutgoingRange, history};
use crate::topology::{DELAY_HEADER, Ingress, QueueDef, delay_ms};

#[derive(Default)]
pub(super) struct Scratch {
    obituary: Obituary,
    headers: TableBuf,
    pub frames: Vec<u8>,
}

impl Shard {
    /// Leaves its queues in `cx.routes`, and its frames in the forwarder's scratch space.
    pub(super) fn reroute(&mut self, message: Message, forward: &Forward) -> BatchMeta {
        let (source, meta) = (&*forward.source, forward.batch.meta);
        self.forwarder.scratch.frames.clear();
        self.cx.routes.queues.clear();
        let meta = match forward.outgoing.cause {
            ForwardCause::Died(reason) => {
                let Scratch { obituary, frames, .. } = &mut self.forwarder.scratch;
                let death = Death { source, reason, is_first: !meta.has_died };
                obituary.route(message, death, &mut self.cx, frames);

                BatchMeta { ttl_ms: None, has_died: true, ..meta }
            }
            ForwardCause::DelayEnded | ForwardCause::Undelayed => {
                self.route_released(message, source);
                meta
            }
            ForwardCause::Redriven => {
                self.route_redriven(message, source);
                BatchMeta { has_died: true, ..meta }
            }
        };
        if let Some(refusers) = &forward.outgoing.refused_by {
            self.cx.routes.queues.retain(|it| refusers.binary_search(&it.id()).is_ok());
        }
        meta
    }

    /// Sends a dead letter that has just been rerouted to the direct reply addresses among its
    /// keys, if it has any. Returns how much of the forwarder's window that takes.
    pub(super) fn send_direct_replies(
        &mut self,
        forward: &Forward,
        meta: BatchMeta,
    ) -> Option<usize> {
        let OutgoingRange { cause: ForwardCause::Died(_), refused_by: None, .. } = forward.outgoing
        else {
            return None;
        };
        let message = Message::first_of(&self.forwarder.scratch.frames)?;
        let publisher = Publisher::Forwarder(self.cx.outbox.shard());
        Some(send_replies(message, meta, publisher, &mut self.cx)).filter(|&bytes| bytes > 0)
    }

    /// Finds the queues of a message that an exchange has held, and writes it as they are to get it.
    fn route_released(&mut self, message: Message, source: &QueueDef) {
        let Some(exchange) = source.holds_for else { return };
        let Scratch { frames, headers, .. } = &mut self.forwarder.scratch;
        let properties = message.properties();
        let keys = routing_keys(message.routing_key(), &properties).unwrap_or_default();
        self.cx.routing.route(Ingress::Released(exchange), &keys, &properties, &mut self.cx.routes);
        if self.cx.routes.queues.is_empty() {
            self.cx.unroutable.note(exchange, message.routing_key(), 1, self.cx.wall_ms());
        }
        let is_delayed = self.cx.routing.topology.exchange(exchange).is_some_and(|def| def.delayed);
        match delay_ms(properties.headers).filter(|_| is_delayed) {
            // As RabbitMQ's plugin does, so that no other delayed exchange holds it again.
            Some(ms) => {
                message.write_with_header(frames, headers, DELAY_HEADER, Value::I64(-(ms as i64)))
            }
            None => message::write(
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
            self.cx.routing.topology.queue_named(&source.vhost, history::text(death, "queue"));
        self.cx.routes.queues.extend(target.map(|def| def.addr()));
        let key = history::routing_key(death).unwrap_or(message.routing_key());
        let (frames, exchange) =
            (&mut self.forwarder.scratch.frames, history::text(death, "exchange"));
        message::write(frames, exchange, key, &properties, message.body());
    }
}
