//! The call on a session that each of a channel's methods stands for.

use super::replies::Replies;
use crate::command::batcher::Input;
use crate::command::{DeleteConditions, Outcome};
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, Method, ReplyCode};
use crate::protocol::amqp091::server::shared::Shared;
use crate::session::{
    BindingSpec, Client, ConsumerSpec, Context, Destination, PrefetchScope, Session, Tags,
};
use crate::topology::{ExchangeSpec, QueueSpec};

/// A connection's first consume or get may move it to the queue's shard. The method then waits.
#[inline]
pub(super) fn must_migrate_first(
    method: &Method,
    replies: &Replies,
    client: &mut Client,
    cx: &mut Context,
) -> bool {
    if let (
        true,
        Method::BasicConsume(BasicConsume { queue, .. }) | Method::BasicGet(BasicGet { queue, .. }),
    ) = (client.may_migrate(), method)
    {
        Session::seek_shard_of(replies.queue_name(queue).unwrap_or_default(), client, cx);
    }
    client.is_migrating()
}

pub(super) fn call(
    method: Method,
    input: &Input,
    session: &mut Session,
    replies: &mut Replies,
    shared: &mut Shared,
    cx: &mut Context,
) -> Result<(), Exception> {
    let (number, Shared { client, output, .. }) = (session.addr().number, shared);
    let rejected =
        |requeue, failed| if requeue { Outcome::Release { failed } } else { Outcome::Reject };
    match method {
        Method::BasicNack(BasicNack { delivery_tag: last, multiple, requeue }) => {
            return Ok(session.settle(
                Tags { last, multiple },
                rejected(requeue, false),
                input,
                client,
                cx,
            )?);
        }
        Method::BasicReject(BasicReject { delivery_tag: last, requeue }) => {
            return Ok(session.settle(
                Tags { last, multiple: false },
                rejected(requeue, true),
                input,
                client,
                cx,
            )?);
        }
        // A request must travel behind the publishes and settlements before it.
        _ => session.send_gathered(input, client, cx),
    }
    if has_no_wait(&method) {
        replies.leave_unanswered();
    }
    match method {
        Method::ExchangeDeclare(it) if it.passive => {
            session.inspect_exchange(it.exchange, client, cx)?
        }
        Method::ExchangeDeclare(ExchangeDeclare {
            exchange: name,
            kind,
            durable,
            auto_delete,
            internal,
            arguments,
            ..
        }) => {
            session.declare_exchange(
                ExchangeSpec { name, kind, durable, auto_delete, internal, arguments },
                client,
                cx,
            )?;
        }
        Method::ExchangeDelete(it) => {
            session.delete_exchange(it.exchange, it.if_unused, client, cx)?
        }
        Method::ExchangeBind(_) | Method::QueueBind(_) => {
            session.bind(binding(method, replies)?, client, cx)?
        }
        Method::ExchangeUnbind(_) | Method::QueueUnbind(_) => {
            session.unbind(binding(method, replies)?, client, cx)?
        }
        Method::QueueDeclare(it) if it.passive => {
            session.inspect_queue(replies.queue_name(it.queue)?, client, cx)?
        }
        Method::QueueDeclare(QueueDeclare {
            queue: name,
            durable,
            exclusive,
            auto_delete,
            arguments,
            ..
        }) => {
            session.declare_queue(
                QueueSpec { name, durable, exclusive, auto_delete, arguments },
                client,
                cx,
            )?;
        }
        Method::QueuePurge(it) => session.purge(replies.queue_name(it.queue)?, client, cx)?,
        Method::QueueDelete(QueueDelete { queue, if_unused, if_empty, .. }) => {
            session.delete_queue(
                replies.queue_name(queue)?,
                DeleteConditions { if_unused, if_empty },
                client,
                cx,
            )?;
        }
        Method::BasicQos(BasicQos { prefetch_size: 0, prefetch_count, global }) => {
            let scope = if global { PrefetchScope::Session } else { PrefetchScope::EachConsumer };
            session.set_prefetch(scope, prefetch_count, cx);
        }
        Method::BasicQos(it) => {
            return Err(ReplyCode::NotImplemented
                .because(format_args!("prefetch_size!=0 ({})", it.prefetch_size)));
        }
        Method::BasicConsume(BasicConsume {
            queue,
            consumer_tag: tag,
            no_ack,
            exclusive,
            arguments,
            ..
        }) => {
            session.subscribe(
                ConsumerSpec {
                    queue: replies.queue_name(queue)?,
                    tag,
                    no_ack,
                    exclusive,
                    arguments,
                },
                client,
                cx,
            )?;
        }
        Method::BasicCancel(it) => session.cancel(it.consumer_tag, cx),
        Method::BasicGet(it) => {
            session.get(replies.queue_name(it.queue)?, it.no_ack, client, cx)?
        }
        Method::BasicRecover(BasicRecover { requeue })
        | Method::BasicRecoverAsync(BasicRecoverAsync { requeue }) => match requeue {
            true => session.settle_all(Outcome::Release { failed: false }, cx),
            false => return Err(ReplyCode::NotImplemented.because("requeue=false")),
        },
        Method::ConfirmSelect(it) => {
            session.enable_confirms()?;
            if !it.no_wait {
                output.method(number, &ConfirmSelectOk {});
            }
        }
        Method::TxSelect(_) => {
            session.enable_transactions(client)?;
            output.method(number, &TxSelectOk {});
        }
        Method::TxCommit(_) => session.commit(client, cx)?,
        Method::TxRollback(_) => {
            session.roll_back(client, cx)?;
            output.method(number, &TxRollbackOk {});
        }
        Method::ChannelFlow(ChannelFlow { active: true }) => {
            output.method(number, &ChannelFlowOk { active: true })
        }
        Method::ChannelFlow(_) => return Err(ReplyCode::NotImplemented.because("active=false")),
        Method::AccessRequest(_) => output.method(number, &AccessRequestOk { ticket: 1 }),
        // Some clients answer the broker's own cancel, though it asks for no answer.
        Method::BasicCancelOk(_) => {}
        Method::ChannelOpen(_) => {
            return Err(ReplyCode::ChannelError.because("second 'channel.open' seen"));
        }
        _ => {
            let reason = format!("unexpected method {} on channel {number}", method.name());
            return Err(ReplyCode::CommandInvalid.because(reason));
        }
    }
    Ok(())
}

fn has_no_wait(method: &Method) -> bool {
    match *method {
        Method::ExchangeDeclare(ExchangeDeclare { no_wait, .. })
        | Method::ExchangeDelete(ExchangeDelete { no_wait, .. })
        | Method::ExchangeBind(ExchangeBind { no_wait, .. })
        | Method::ExchangeUnbind(ExchangeUnbind { no_wait, .. })
        | Method::QueueDeclare(QueueDeclare { no_wait, .. })
        | Method::QueueBind(QueueBind { no_wait, .. })
        | Method::QueuePurge(QueuePurge { no_wait, .. })
        | Method::QueueDelete(QueueDelete { no_wait, .. })
        | Method::BasicConsume(BasicConsume { no_wait, .. })
        | Method::BasicCancel(BasicCancel { no_wait, .. }) => no_wait,
        _ => false,
    }
}

/// The binding in any of the four methods that bind and unbind.
fn binding<'a>(method: Method<'a>, replies: &'a Replies) -> Result<BindingSpec<'a>, Exception> {
    match method {
        Method::ExchangeBind(ExchangeBind {
            source,
            destination,
            routing_key: key,
            arguments,
            ..
        })
        | Method::ExchangeUnbind(ExchangeUnbind {
            source,
            destination,
            routing_key: key,
            arguments,
            ..
        }) => Ok(BindingSpec {
            source,
            destination: Destination::Exchange(destination),
            key,
            arguments,
        }),
        Method::QueueBind(QueueBind {
            exchange: source, queue, routing_key, arguments, ..
        })
        | Method::QueueUnbind(QueueUnbind { exchange: source, queue, routing_key, arguments }) => {
            let name = replies.queue_name(queue)?;
            // With neither a queue nor a key, the last queue's name stands for both.
            let key = if queue.is_empty() && routing_key.is_empty() { name } else { routing_key };
            Ok(BindingSpec { source, destination: Destination::Queue(name), key, arguments })
        }
        _ => unreachable!("{} binds nothing", method.name()),
    }
}
