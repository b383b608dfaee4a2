//! The methods that look at or change exchanges, queues and bindings.

use std::sync::Arc;

use super::access::check_any_right;
use super::channel::Channel;
use super::waiting::{Then, wire_count};
use super::{Context, Link, reply_to};
use crate::amqp::method::*;
use crate::amqp::{Exception, Method, ReplyCode, Value};
use crate::ids::Name;
use crate::letter::{Answer, BindingRequest, Question, Request};
use crate::topology::{ExchangeDef, QueueDef, QueueKind, Resource, Right};

/// A `queue.declare` on its way: to the catalog unless it is passive, then to the queue's owner
/// unless the queue is new.
pub(super) struct Declaring {
    pub name: Name,
    /// What to ask the catalog again if the owner turns out to be closing.
    pub def: Option<QueueDef>,
    pub no_wait: bool,
}

/// RabbitMQ drops line ends from the names that it is given.
fn cleaned(name: &[u8]) -> Name {
    name.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect::<Vec<_>>()[..].into()
}

/// What is stored must be text, or no URL or JSON could name it.
fn check_text(name: &[u8]) -> Result<(), Exception> {
    str::from_utf8(name)
        .map(drop)
        .map_err(|_| ReplyCode::FrameError.because("Malformed UTF-8 in shortstr"))
}

impl Link {
    pub(super) fn no_queue(&self, name: &[u8]) -> Exception {
        Resource::queue(&self.session.vhost, name).not_found()
    }
}

/// A queue that is not another connection's own.
pub(super) fn find_queue(
    name: &[u8],
    link: &Link,
    cx: &Context,
) -> Result<Arc<QueueDef>, Exception> {
    let def = cx.replica.topology.queue_named(&link.session.vhost, name)?;
    def.check_access(link.addr).map(|()| def.clone())
}

impl Channel {
    fn queue_name(&self, name: &[u8]) -> Result<Name, Exception> {
        match name {
            [] => self
                .last_queue
                .clone()
                .ok_or_else(|| ReplyCode::NotFound.because("no previously declared queue")),
            name => Ok(cleaned(name)),
        }
    }

    /// A queue that this connection may take messages from.
    pub(super) fn readable_queue(
        &self,
        name: &[u8],
        link: &Link,
        cx: &Context,
    ) -> Result<Arc<QueueDef>, Exception> {
        let name = self.queue_name(name)?;
        link.check_queue(Right::Read, &name, cx)?;
        find_queue(&name, link, cx)
    }

    pub(super) fn declare_exchange(
        &mut self,
        declare: ExchangeDeclare,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        check_text(declare.exchange)?;
        let (vhost, name) = (&link.session.vhost, cleaned(declare.exchange));
        if declare.passive {
            ExchangeDef::check_not_default(&name)?;
            check_any_right(|right| link.check_exchange(right, &name, cx))?;
            cx.replica.topology.exchange_named(vhost, &name)?;
        } else {
            let def = ExchangeDef::declared(
                vhost.clone(),
                &ExchangeDeclare { exchange: &name, ..declare },
            )?;
            link.check_exchange(Right::Configure, &name, cx)?;
            let may_make = def.alternate().map_or(Ok(()), |alternate| {
                link.check_exchange(Right::Read, &name, cx)?;
                link.check_exchange(Right::Write, &alternate, cx)
            });
            self.request(Request::DeclareExchange { def: def.into(), may_make }, cx);
        }
        self.wait(Then::reply(self.addr, &ExchangeDeclareOk {}, declare.no_wait));
        self.finish_waiting(link, cx)
    }

    pub(super) fn delete_exchange(
        &mut self,
        delete: ExchangeDelete,
        link: &Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let (vhost, name) = (link.session.vhost.clone(), cleaned(delete.exchange));
        link.check_exchange(Right::Configure, &name, cx)?;
        self.request(Request::DeleteExchange { vhost, name, if_unused: delete.if_unused }, cx);
        self.wait(Then::reply(self.addr, &ExchangeDeleteOk {}, delete.no_wait));
        Ok(())
    }

    /// Any of the four methods that bind and unbind.
    pub(super) fn rebind(
        &mut self,
        method: Method,
        link: &Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let addr = self.addr;
        let (source, destination, key, arguments, then) = match method {
            Method::QueueBind(it) => (
                it.exchange,
                it.queue,
                it.routing_key,
                it.arguments,
                Then::reply(addr, &QueueBindOk {}, it.no_wait),
            ),
            Method::QueueUnbind(it) => (
                it.exchange,
                it.queue,
                it.routing_key,
                it.arguments,
                Then::reply(addr, &QueueUnbindOk {}, false),
            ),
            Method::ExchangeBind(it) => (
                it.source,
                it.destination,
                it.routing_key,
                it.arguments,
                Then::reply(addr, &ExchangeBindOk {}, it.no_wait),
            ),
            Method::ExchangeUnbind(it) => (
                it.source,
                it.destination,
                it.routing_key,
                it.arguments,
                Then::reply(addr, &ExchangeUnbindOk {}, it.no_wait),
            ),
            _ => unreachable!("{} binds nothing", method.name()),
        };
        check_text(key)?;
        let to_exchange = matches!(method, Method::ExchangeBind(_) | Method::ExchangeUnbind(_));
        let key_is_name = !to_exchange && destination.is_empty() && key.is_empty();
        let destination =
            if to_exchange { cleaned(destination) } else { self.queue_name(destination)? };
        let binding = Box::new(BindingRequest {
            connection: link.addr,
            vhost: link.session.vhost.clone(),
            source: cleaned(source),
            key: if key_is_name { destination.clone() } else { key.into() },
            destination,
            to_exchange,
            arguments: arguments.into(),
        });
        link.check_binding(&binding, cx)?;
        let binds = matches!(method, Method::QueueBind(_) | Method::ExchangeBind(_));
        self.request(if binds { Request::Bind(binding) } else { Request::Unbind(binding) }, cx);
        self.wait(then);
        Ok(())
    }

    pub(super) fn declare_queue(
        &mut self,
        declare: QueueDeclare,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        check_text(declare.queue)?;
        let (name, no_wait) = (cleaned(declare.queue), declare.no_wait);
        if name.starts_with(reply_to::PSEUDO_QUEUE) {
            return self.declare_reply_address(Declaring { name, def: None, no_wait }, link, cx);
        }
        if declare.passive {
            let name = self.queue_name(&name)?;
            check_any_right(|right| link.check_queue(right, &name, cx))?;
            let def = find_queue(&name, link, cx)?;
            self.ask(def.addr(), Question::Inspect, cx);
            self.wait(Then::Declare(
                Declaring { name: def.name.clone(), def: None, no_wait }.into(),
            ));
            return Ok(());
        }
        let def = QueueDef::declared(
            link.session.vhost.clone(),
            &QueueDeclare { queue: &name, ..declare },
            link.addr,
        )?;
        link.may_own_queues |= declare.exclusive;
        cx.counters.queues_declared += 1;
        self.request_queue(Declaring { name, def: Some(def), no_wait }.into(), link, cx)
    }

    fn request_queue(
        &mut self,
        declaring: Box<Declaring>,
        link: &Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let mut def = Box::new(declaring.def.clone().expect("the declare is not passive"));
        let server_named = def.name.is_empty();
        if server_named {
            def.name = cx.entropy.name("amq.gen-");
        }
        link.check_queue(Right::Configure, &def.name, cx)?;
        let dead_letter_exchange = def.arguments.as_table().get("x-dead-letter-exchange");
        let may_make = dead_letter_exchange.and_then(Value::as_string).map_or(Ok(()), |exchange| {
            link.check_queue(Right::Read, &def.name, cx)?;
            link.check_exchange(Right::Write, exchange, cx)
        });
        def.shard = self.addr.connection.shard;
        self.request(Request::DeclareQueue { def, server_named, may_make }, cx);
        self.wait(Then::Declare(declaring));
        Ok(())
    }

    pub(super) fn queue_declared(
        &mut self,
        mut declaring: Box<Declaring>,
        answer: Answer,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let (messages, consumers) = match answer {
            Answer::Counts { messages, consumers } => (messages, consumers),
            Answer::Declared { name, is_new: true, .. } => {
                declaring.name = name;
                (0, 0)
            }
            Answer::Declared { queue, .. } => {
                self.ask(queue, Question::Inspect, cx);
                self.wait(Then::Declare(declaring));
                return Ok(());
            }
            _ if declaring.def.is_some() => return self.request_queue(declaring, link, cx),
            _ => return Err(link.no_queue(&declaring.name)),
        };
        if !declaring.no_wait {
            let (message_count, consumer_count) =
                (wire_count(messages), wire_count(consumers as u64));
            link.output.method(
                self.addr.number,
                &QueueDeclareOk { queue: &declaring.name, message_count, consumer_count },
            );
        }
        self.last_queue = Some(declaring.name);
        Ok(())
    }

    pub(super) fn purge(
        &mut self,
        purge: QueuePurge,
        link: &Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let def = self.readable_queue(purge.queue, link, cx)?;
        refuse_stream(&def, "queue.purge")?;
        self.ask(def.addr(), Question::Purge, cx);
        self.wait(Then::Purge { name: def.name.clone(), no_wait: purge.no_wait });
        Ok(())
    }

    pub(super) fn delete_queue(
        &mut self,
        delete: QueueDelete,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let QueueDelete { queue, if_unused, if_empty, no_wait } = delete;
        let name = self.queue_name(queue)?;
        link.check_queue(Right::Configure, &name, cx)?;
        match find_queue(&name, link, cx) {
            Ok(def) => self.ask(def.addr(), Question::Delete { if_unused, if_empty }, cx),
            Err(refusal) if refusal.code == ReplyCode::NotFound => {}
            Err(refusal) => return Err(refusal),
        }
        self.wait(Then::Delete { no_wait, cancelled: Vec::new() });
        self.finish_waiting(link, cx)
    }
}

pub(super) fn refuse_stream(def: &QueueDef, what: &str) -> Result<(), Exception> {
    if def.kind == QueueKind::Stream {
        let reason = format!("{what} not supported by stream queues {}", def.resource());
        return Err(ReplyCode::NotImplemented.because(reason));
    }
    Ok(())
}
