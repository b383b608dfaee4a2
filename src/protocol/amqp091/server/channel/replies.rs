//! The frames that each of a session's events stands for.

use crate::base::ids::Name;
use crate::message::Annotations;
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};
use crate::protocol::amqp091::server::output::Output;
use crate::protocol::amqp091::server::shared::{LowWindow, Shared};
use crate::session::{Confirm, Delivered, Event, Reply};

pub(super) struct Replies {
    channel: u16,
    /// The method that is being carried out. It chooses the reply, and a refusal names it.
    method: MethodId,
    no_wait: bool,
    /// The queue that was declared last.
    last_queue: Option<Name>,
    /// The tags of consumers whose `basic.cancel` waits behind a `queue.delete-ok`. Blocking clients
    /// fail if it comes in place of that reply.
    deferred_cancels: Vec<Name>,
}

/// A count as a method's field holds it.
fn wire_count(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

impl Replies {
    pub(super) fn new(channel: u16) -> Self {
        Self {
            channel,
            method: MethodId::default(),
            no_wait: false,
            last_queue: None,
            deferred_cancels: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn begin(&mut self, method: MethodId) {
        (self.method, self.no_wait) = (method, false);
    }

    /// The method has its `no-wait` flag set.
    pub(super) fn leave_unanswered(&mut self) {
        self.no_wait = true;
    }

    pub(super) fn method(&self) -> MethodId {
        self.method
    }

    /// An empty name stands for the queue of the last `queue.declare-ok`.
    pub(super) fn queue_name<'a>(&'a self, name: &'a [u8]) -> Result<&'a [u8], Exception> {
        match (name, &self.last_queue) {
            ([], Some(last)) => Ok(last),
            ([], None) => Err(ReplyCode::NotFound.because("no previously declared queue")),
            _ => Ok(name),
        }
    }

    /// `is_busy` says whether the session has yet to reply to the method.
    #[inline]
    pub(super) fn write(&mut self, event: Event, is_busy: bool, shared: &mut Shared) {
        let (channel, output) = (self.channel, &mut shared.output);
        match event {
            Event::Delivery { consumer_tag, delivered } => {
                output.deliveries(channel, consumer_tag, delivered)
            }
            Event::WindowLow(consumer) => shared.low_windows.push(LowWindow { channel, consumer }),
            Event::ConfirmsReady => shared.confirms_due.push(channel),
            Event::Confirm(Confirm { number: delivery_tag, is_taken, is_cumulative: multiple }) => {
                match is_taken {
                    true => output.method(channel, &BasicAck { delivery_tag, multiple }),
                    false => output
                        .method(channel, &BasicNack { delivery_tag, multiple, requeue: false }),
                }
            }
            Event::Returned { batch, is_unroutable } => {
                let message = batch.messages().next().expect("a batch is never empty");
                let (exchange, routing_key) = (message.exchange(), message.routing_key());
                let (reply_code, reply_text) = if is_unroutable {
                    (ReplyCode::NoRoute as u16, ReplyCode::NoRoute.name())
                } else {
                    (200, "OK")
                };
                let method = BasicReturn {
                    reply_code,
                    reply_text: reply_text.as_bytes(),
                    exchange,
                    routing_key,
                };
                output.content(channel, &method, &batch, &Annotations::None, None);
            }
            Event::ConsumerCancelled { tag } => {
                self.deferred_cancels.extend(
                    shared.negotiated.has_capability("consumer_cancel_notify").then_some(tag),
                );
                if !(is_busy && self.method == QueueDelete::ID) {
                    self.write_cancels(output);
                }
            }
            Event::Reply(reply) => {
                if let Reply::QueueDeclared { name, .. } = &reply {
                    self.last_queue = Some(name.clone());
                }
                if !self.no_wait {
                    self.write_reply(reply, output);
                }
                self.write_cancels(output);
            }
        }
    }

    fn write_cancels(&mut self, output: &mut Output) {
        for tag in std::mem::take(&mut self.deferred_cancels) {
            output.method(self.channel, &BasicCancel { consumer_tag: &tag, no_wait: true });
        }
    }

    #[inline(never)]
    fn write_reply(&self, reply: Reply, output: &mut Output) {
        let channel = self.channel;
        match reply {
            Reply::ExchangeDeclared => output.method(channel, &ExchangeDeclareOk {}),
            Reply::ExchangeDeleted => output.method(channel, &ExchangeDeleteOk {}),
            Reply::Bound if self.method == ExchangeBind::ID => {
                output.method(channel, &ExchangeBindOk {})
            }
            Reply::Bound => output.method(channel, &QueueBindOk {}),
            Reply::Unbound if self.method == ExchangeUnbind::ID => {
                output.method(channel, &ExchangeUnbindOk {})
            }
            Reply::Unbound => output.method(channel, &QueueUnbindOk {}),
            Reply::QueueDeclared { name, counts } => {
                let (message_count, consumer_count) =
                    (wire_count(counts.messages), wire_count(counts.consumers as u64));
                output.method(
                    channel,
                    &QueueDeclareOk { queue: &name, message_count, consumer_count },
                );
            }
            Reply::Purged { messages } => {
                output.method(channel, &QueuePurgeOk { message_count: wire_count(messages) })
            }
            Reply::QueueDeleted { messages } => {
                output.method(channel, &QueueDeleteOk { message_count: wire_count(messages) })
            }
            Reply::PrefetchSet => output.method(channel, &BasicQosOk {}),
            Reply::Subscribed { tag } => {
                output.method(channel, &BasicConsumeOk { consumer_tag: &tag })
            }
            Reply::Cancelled { tag } => {
                output.method(channel, &BasicCancelOk { consumer_tag: &tag })
            }
            Reply::Got { delivered, remaining } => {
                let Delivered { first_tag: delivery_tag, redelivered, batch, annotations, no_ack } =
                    delivered;

                let message = batch.messages().next().expect("a batch is never empty");
                let (exchange, routing_key) = (message.exchange(), message.routing_key());
                let ok = BasicGetOk {
                    delivery_tag,
                    redelivered,
                    exchange,
                    routing_key,
                    message_count: wire_count(remaining),
                };
                output.content(channel, &ok, &batch, &annotations, no_ack);
            }
            Reply::GotNothing => output.method(channel, &BasicGetEmpty {}),
            Reply::Committed => output.method(channel, &TxCommitOk {}),
            Reply::Settled if self.method == BasicRecover::ID => {
                output.method(channel, &BasicRecoverOk {})
            }
            Reply::Closed if self.method == ChannelClose::ID => {
                output.method(channel, &ChannelCloseOk {})
            }
            // Acks have no reply, and nor has a channel that ends with its connection.
            Reply::Settled | Reply::Closed => {}
        }
    }
}
