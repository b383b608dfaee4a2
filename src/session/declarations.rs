//! Checking a request about exchanges, queues or bindings before the catalog or the queue is asked.

use std::sync::Arc;

use super::{Client, Context};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::command::{BindingRequest, CatalogRequest};
use crate::message::{Table, Value};
use crate::topology::{ExchangeDef, ExchangeSpec, QueueDef, QueueKind, QueueSpec, Right};

#[derive(Clone, Copy)]
pub enum Destination<'a> {
    Queue(&'a [u8]),
    Exchange(&'a [u8]),
}

/// A binding as a client names it.
#[derive(Clone, Copy)]
pub struct BindingSpec<'a> {
    pub source: &'a [u8],
    pub destination: Destination<'a>,
    pub key: &'a [u8],
    pub arguments: Table<'a>,
}

/// RabbitMQ drops line ends from the names that it is given.
pub fn cleaned(name: &[u8]) -> Name {
    name.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect::<Vec<_>>()[..].into()
}

/// What is stored must be text, or no URL or JSON could name it.
pub(super) fn check_text(name: &[u8]) -> Result<(), Error> {
    let refuse = |_| ErrorKind::Malformed.because("Malformed UTF-8 in shortstr");
    str::from_utf8(name).map(drop).map_err(refuse)
}

/// What a passive declare needs. The refusal is that of an ordinary declare, as in RabbitMQ.
fn check_any_right(check: impl Fn(Right) -> Result<(), Error>) -> Result<(), Error> {
    check(Right::Read).or_else(|_| check(Right::Write)).or_else(|_| check(Right::Configure))
}

/// The queue, unless it is exclusive to another connection.
fn find_queue(name: &[u8], client: &Client, cx: &Context) -> Result<Arc<QueueDef>, Error> {
    let def = cx.routing.topology.queue_named(client.vhost(), name)?;
    def.check_access(client.addr()).map(|()| def.clone())
}

/// A queue that the client may take messages from.
pub(super) fn readable_queue(
    name: &[u8],
    client: &Client,
    cx: &Context,
) -> Result<Arc<QueueDef>, Error> {
    let name = cleaned(name);
    client.check_queue(Right::Read, &name, cx)?;
    find_queue(&name, client, cx)
}

/// A queue that the client may get single messages from.
pub(super) fn pollable_queue(
    name: &[u8],
    client: &Client,
    cx: &Context,
) -> Result<Arc<QueueDef>, Error> {
    let def = readable_queue(name, client, cx)?;
    refuse_stream(&def, "basic.get")?;
    if def.kind == QueueKind::Quorum && def.settings.single_active_consumer {
        return Err(ErrorKind::ResourceLocked.because(format_args!(
            "cannot obtain access to locked {}. basic.get operations are not supported by \
             quorum queues with single active consumer",
            def.resource()
        )));
    }
    Ok(def)
}

/// A queue that the client may know of.
pub(super) fn visible_queue(
    name: &[u8],
    client: &Client,
    cx: &Context,
) -> Result<Arc<QueueDef>, Error> {
    check_any_right(|right| client.check_queue(right, name, cx))?;
    find_queue(name, client, cx)
}

/// A queue that the client may delete, or `None` if there is none of that name.
pub(super) fn deletable_queue(
    name: &[u8],
    client: &Client,
    cx: &Context,
) -> Result<Option<Arc<QueueDef>>, Error> {
    let name = cleaned(name);
    client.check_queue(Right::Configure, &name, cx)?;
    match find_queue(&name, client, cx) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

pub(super) fn writable_queue(
    name: &[u8],
    client: &Client,
    cx: &Context,
) -> Result<Arc<QueueDef>, Error> {
    client.check_queue(Right::Write, name, cx)?;
    find_queue(name, client, cx)
}

pub(super) fn refuse_stream(def: &QueueDef, what: &str) -> Result<(), Error> {
    if def.kind == QueueKind::Stream {
        let reason = format!("{what} not supported by stream queues {}", def.resource());
        return Err(ErrorKind::NotImplemented.because(reason));
    }
    Ok(())
}

pub(super) fn define_queue(spec: QueueSpec, client: &mut Client) -> Result<QueueDef, Error> {
    let def = QueueDef::declared(client.vhost().clone(), &spec, client.addr())?;
    if spec.exclusive {
        client.note_exclusive_queue();
    }
    Ok(def)
}

/// Gives the queue a name if it has none. Creating one with a dead-letter exchange takes the rights
/// to move its messages there.
pub(super) fn declare_queue(
    def: &QueueDef,
    client: &Client,
    cx: &mut Context,
) -> Result<CatalogRequest, Error> {
    let mut def = Box::new(def.clone());
    let server_named = def.name.is_empty();
    if server_named {
        def.name = cx.entropy.name("amq.gen-");
    }
    client.check_queue(Right::Configure, &def.name, cx)?;
    let dead_letter_exchange = def.arguments.as_table().get("x-dead-letter-exchange");
    let creation_rights =
        dead_letter_exchange.and_then(Value::as_string).map_or(Ok(()), |exchange| {
            client.check_queue(Right::Read, &def.name, cx)?;
            client.check_exchange(Right::Write, exchange, cx)
        });
    def.shard = client.addr().shard;
    Ok(CatalogRequest::DeclareQueue {
        def,
        server_named,
        creation_rights,
        author: client.as_author(cx),
    })
}

pub(super) fn check_exchange_exists(
    name: &[u8],
    client: &Client,
    cx: &Context,
) -> Result<(), Error> {
    check_text(name)?;
    let name = cleaned(name);
    ExchangeDef::check_not_default(&name)?;
    check_any_right(|right| client.check_exchange(right, &name, cx))?;
    cx.routing.topology.exchange_named(client.vhost(), &name).map(drop)
}

/// Creating one with an alternate exchange takes the rights to move its messages there.
pub(super) fn declare_exchange(
    spec: ExchangeSpec,
    client: &Client,
    cx: &Context,
) -> Result<CatalogRequest, Error> {
    check_text(spec.name)?;
    let name = cleaned(spec.name);
    let def = ExchangeDef::declared(client.vhost().clone(), &ExchangeSpec { name: &name, ..spec })?;
    client.check_exchange(Right::Configure, &name, cx)?;
    let creation_rights = def.alternate().map_or(Ok(()), |alternate| {
        client.check_exchange(Right::Read, &name, cx)?;
        client.check_exchange(Right::Write, &alternate, cx)
    });
    Ok(CatalogRequest::DeclareExchange {
        def: def.into(),
        creation_rights,
        author: client.as_author(cx),
    })
}

pub(super) fn delete_exchange(
    name: &[u8],
    if_unused: bool,
    client: &Client,
    cx: &Context,
) -> Result<CatalogRequest, Error> {
    let name = cleaned(name);
    client.check_exchange(Right::Configure, &name, cx)?;
    Ok(CatalogRequest::DeleteExchange {
        vhost: client.vhost().clone(),
        name,
        if_unused,
        author: client.as_author(cx),
    })
}

/// Binding and unbinding both take the rights to write to the destination and to read the source.
pub(super) fn binding(
    spec: BindingSpec,
    client: &Client,
    cx: &Context,
) -> Result<Box<BindingRequest>, Error> {
    check_text(spec.key)?;
    let (Destination::Queue(destination) | Destination::Exchange(destination)) = spec.destination;
    let (source, destination) = (cleaned(spec.source), cleaned(destination));
    let to_exchange = matches!(spec.destination, Destination::Exchange(_));
    let check = if to_exchange { Client::check_exchange } else { Client::check_queue };
    check(client, Right::Write, &destination, cx)?;
    client.check_exchange(Right::Read, &source, cx)?;
    let topology = &cx.routing.topology;
    if let Ok(exchange) = topology.exchange_named(client.vhost(), &source)
        && let Some(topics) = topology.topic_permission(client.user(), exchange)
    {
        topics.check(Right::Read, spec.key)?;
    }
    Ok(Box::new(BindingRequest {
        connection: client.addr(),
        vhost: client.vhost().clone(),
        source,
        destination,
        to_exchange,
        key: spec.key.into(),
        arguments: spec.arguments.into(),
        author: client.as_author(cx),
    }))
}
