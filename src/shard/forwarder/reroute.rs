//! Where a message that a queue gives up goes, and in what form.

use bytes::Bytes;

use super::death::{Death, DeathRecord, drop_cyclic_routes};
use crate::base::ids::QueueId;
use crate::base::lease::{Lease, leased};
use crate::base::limits::KIB;
use crate::command::Publisher;
use crate::message::{self, BatchMeta, Message, TableBuf, Value};
use crate::queue::{Forward, ForwardCause, OutgoingRange, history};
use crate::session::{Context, routing_keys, send_replies, tap_route};
use crate::topology::{DELAY_HEADER, Ingress, QueueDef, delay_ms};

/// It keeps its buffers from one message to the next.
#[derive(Default)]
pub(super) struct Rerouter {
    death_record: DeathRecord,
    headers: TableBuf,
    frames: Vec<u8>,
    /// These take the place of `frames` for a large message.
    leased_frames: Option<Bytes>,
}

/// A message that some queues have taken goes straight to those that refused it, for as long as they
/// exist. It needs no route, as a restart takes away the exchanges that are not durable.
fn route_owed(owed: &[QueueId], source: &QueueDef, cx: &mut Context) {
    let queues = owed.iter().filter_map(|&id| cx.routing.topology.queue(id));
    let queues = queues.filter(|it| it.vhost == source.vhost && !it.is_retired());
    cx.routes.queues.clear();
    cx.routes.queues.extend(queues.map(|it| it.addr()));
    cx.routes.queues.sort_unstable();
}

impl Rerouter {
    /// Leaves the message's queues in `cx.routes`, and its new form in [`Rerouter::frames`].
    pub(super) fn route(
        &mut self,
        message: Message,
        forward: &Forward,
        cx: &mut Context,
    ) -> BatchMeta {
        let (source, meta) = (&*forward.source, forward.batch.meta);
        self.frames.clear();
        cx.routes.clear();
        cx.routes.is_kept_by_sender = !forward.outgoing.cause.offer().is_final();
        cx.routes.owed.clone_from(&forward.outgoing.refused_by);
        let meta = match forward.outgoing.cause {
            ForwardCause::Died(death) => {
                let death = Death { source, reason: death.reason, is_first: !meta.has_died };
                self.death_record.route(message, death, cx, &mut self.frames);
                if !cx.observer.taps.is_empty()
                    && let Some(dead_letter) = Message::first_of(&self.frames)
                {
                    tap_route(dead_letter, &source.vhost, cx);
                }
                BatchMeta { ttl_ms: None, has_died: true, ..meta }
            }
            ForwardCause::DelayEnded | ForwardCause::Undelayed(_) => {
                self.route_released(message, meta, source, cx);
                meta
            }
            ForwardCause::Redriven => {
                self.route_redriven(message, source, cx);
                BatchMeta { has_died: true, ..meta }
            }
        };
        cx.routes.is_kept_by_sender = false;
        if let Some(owed) = cx.routes.owed.take() {
            match forward.outgoing.cause {
                ForwardCause::Died(_) | ForwardCause::DelayEnded => route_owed(&owed, source, cx),
                _ => cx.routes.queues.retain(|it| owed.binary_search(&it.id()).is_ok()),
            }
        }
        meta
    }

    /// The same for a large message, whose new form gets a buffer of its own with this lease.
    pub(super) fn route_large(
        &mut self,
        message: Message,
        forward: &Forward,
        lease: Lease,
        cx: &mut Context,
    ) -> BatchMeta {
        // Growing would copy the body once more. Pages that the new headers leave unused cost nothing.
        self.frames = Vec::with_capacity(message.frame_bytes + 2 * message.header_bytes + 8 * KIB);
        let meta = self.route(message, forward, cx);
        self.leased_frames = Some(leased(std::mem::take(&mut self.frames), lease));
        cx.batcher.set_leased(self.leased_frames.clone());
        meta
    }

    /// The queues that a dead letter is still owed to, if it has just been routed and must wait, as
    /// its queue names no exchange for its new form.
    pub(super) fn awaited_queues<'a>(&self, forward: &'a Forward) -> Option<&'a [QueueId]> {
        forward.outgoing.refused_by.as_deref().filter(|_| self.frames().is_empty())
    }

    pub(super) fn frames(&self) -> &[u8] {
        self.leased_frames.as_deref().unwrap_or(&self.frames)
    }

    /// Lets go of the last message, and of what it has made the buffer grow by.
    pub(super) fn shrink(&mut self, cx: &mut Context) {
        self.leased_frames = None;
        cx.batcher.set_leased(None);
        self.frames.clear();
        self.frames.shrink_to(cx.budget.read_bytes);
    }

    /// Sends a dead letter that has just been routed to the direct reply addresses among its keys.
    /// Returns how much of the forwarder's window that takes.
    pub(super) fn send_direct_replies(
        &self,
        forward: &Forward,
        meta: BatchMeta,
        cx: &mut Context,
    ) -> usize {
        let is_first_offer = matches!(
            forward.outgoing,
            OutgoingRange { cause: ForwardCause::Died(_), refused_by: None, .. }
        );
        let message = Message::first_of(self.frames()).filter(|_| is_first_offer);
        message.map_or(0, |message| {
            send_replies(
                message,
                meta,
                Publisher::Forwarder(cx.outbox.shard(), forward.source.id),
                cx,
            )
        })
    }

    /// For a message that a delaying or deduplicating exchange has held.
    fn route_released(
        &mut self,
        message: Message,
        meta: BatchMeta,
        source: &QueueDef,
        cx: &mut Context,
    ) {
        let Some(exchange) = source.hidden_queue_of else { return };
        let properties = message.properties();
        let keys = routing_keys(message.routing_key(), &properties).unwrap_or_default();
        cx.routing.route(Ingress::Released(exchange), &keys, &properties, &mut cx.routes);
        if cx.routes.queues.is_empty() {
            cx.unroutable.note(exchange, message.routing_key(), properties.headers, cx.wall_ms());
        }
        let is_delayed = cx.routing.topology.exchange(exchange).is_some_and(|def| def.delayed);
        let served_ms = delay_ms(properties.headers).filter(|_| is_delayed);
        if meta.has_died && served_ms.is_none() {
            let headers = properties.headers.unwrap_or_default();
            drop_cyclic_routes(headers, &cx.routing.topology, &mut cx.routes);
        }
        match served_ms {
            // The delay turns negative, as in RabbitMQ's plugin, so that no other exchange delays it again.
            Some(ms) => message.write_with_header(
                &mut self.frames,
                &mut self.headers,
                DELAY_HEADER,
                Value::I64(-(ms as i64)),
            ),
            None => message::write(
                &mut self.frames,
                message.exchange(),
                message.routing_key(),
                &properties,
                message.body(),
            ),
        }
    }

    /// Finds the queue in which a message died, and writes it with the address that it had there.
    fn route_redriven(&mut self, message: Message, source: &QueueDef, cx: &mut Context) {
        let properties = message.properties();
        let Some(death) = history::deaths(properties.headers.unwrap_or_default()).next() else {
            return;
        };
        let target = cx.routing.topology.queue_named(&source.vhost, history::text(death, "queue"));
        cx.routes.queues.extend(target.map(|def| def.addr()));
        let key = history::routing_key(death).unwrap_or(message.routing_key());
        message::write(
            &mut self.frames,
            history::text(death, "exchange"),
            key,
            &properties,
            message.body(),
        );
    }
}
