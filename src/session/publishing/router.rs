//! Checking a published message, and finding where it goes.

use std::sync::Arc;

use super::properties::{batch_meta, routing_keys};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ExchangeId, Name, QueueAddr};
use crate::base::limits::ROUTE_STEPS_MAX;
use crate::message::{self, BatchMeta, Message, Properties, Table, TableBuf};
use crate::session::direct_reply::{self, Requester};
use crate::session::{Client, Context};
use crate::topology::{Ingress, Right, TopicPermissionDef, UserDef};

/// What routing has decided for a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::session) enum Disposition {
    Queued,
    /// It goes straight to the sessions that it answers, and to any queues that it is copied to.
    DirectReply,
    /// It has no queue, and is mandatory.
    Returned,
    Dropped,
}

/// A message that has passed its checks. Its queues are in [`Context::routes`].
pub(in crate::session) struct Routed {
    pub disposition: Disposition,
    pub meta: BatchMeta,
    /// The message as queues are to get it, if that is not as it came.
    pub rewritten: Option<Vec<u8>>,
}

/// An exchange that the client was found to be allowed to publish to.
struct CheckedExchange {
    name: Name,
    id: ExchangeId,
    /// What limits the user's routing keys on it.
    topics: Option<Arc<TopicPermissionDef>>,
    /// The check holds while the routing table has had this many changes.
    edits: u64,
}

#[derive(Default)]
pub(super) struct Router {
    /// That of the latest publish.
    exchange: Option<CheckedExchange>,
    /// Whether the batcher has messages for other exchanges too.
    is_mixed: bool,
}

impl Router {
    #[inline(always)]
    pub(super) fn route(
        &mut self,
        message: Message,
        mandatory: bool,
        requester: &Requester,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Routed, Error> {
        let properties = Properties::decode(message.property_bytes())?;
        let exchange = self.check_exchange(message.exchange(), client, cx)?;
        if let Some(claimed) = properties.user_id {
            check_user_id(claimed, client, cx)?;
        }
        let (meta, keys) =
            (batch_meta(&properties)?, routing_keys(message.routing_key(), &properties)?);
        if let Some(topics) = &exchange.topics {
            keys.iter().try_for_each(|key| topics.check(Right::Write, key))?;
        }
        cx.routing.route(Ingress::Published(exchange.id), &keys, &properties, &mut cx.routes);
        client.note_route(cx);
        client.flow.spend_steps(cx.routes.steps());
        let rewritten = rewritten(&message, &properties, requester)?;
        let is_address = |key: &&[u8]| direct_reply::decode(key, cx).is_some();
        let disposition = if exchange.name.is_empty() && keys.iter().any(is_address) {
            Disposition::DirectReply
        } else if !cx.routes.queues.is_empty() {
            Disposition::Queued
        } else if cx.routes.is_abandoned() {
            return Err(ErrorKind::PreconditionFailed.because(format_args!(
                "routing the message takes more than {ROUTE_STEPS_MAX} steps: it meets too many \
                 exchanges and bindings"
            )));
        } else if mandatory {
            Disposition::Returned
        } else {
            Disposition::Dropped
        };
        Ok(Routed { disposition, meta, rewritten })
    }

    /// The same for a message that goes to one queue, whatever its exchange would do with it.
    pub(super) fn route_to(
        &mut self,
        queue: QueueAddr,
        message: Message,
        requester: &Requester,
        client: &Client,
        cx: &mut Context,
    ) -> Result<Routed, Error> {
        let properties = Properties::decode(message.property_bytes())?;
        check_origin(
            message.exchange(),
            &routing_keys(message.routing_key(), &properties)?,
            client,
            cx,
        )?;
        properties.user_id.map_or(Ok(()), |claimed| check_user_id(claimed, client, cx))?;
        let (meta, rewritten) =
            (batch_meta(&properties)?, rewritten(&message, &properties, requester)?);
        cx.routes.queues.clear();
        cx.routes.queues.push(queue);
        self.is_mixed = true;
        Ok(Routed { disposition: Disposition::Queued, meta, rewritten })
    }

    #[inline]
    fn check_exchange(
        &mut self,
        name: &[u8],
        client: &Client,
        cx: &Context,
    ) -> Result<&CheckedExchange, Error> {
        let edits = cx.routing.edits();
        if self.exchange.as_ref().is_none_or(|known| (&*known.name, known.edits) != (name, edits)) {
            client.check_exchange(Right::Write, name, cx)?;
            let def = cx.routing.topology.exchange_named(client.vhost(), name)?;
            def.check_not_internal()?;
            let topics = cx.routing.topology.topic_permission(client.user(), def).cloned();
            self.is_mixed |= !cx.batcher.is_empty();
            self.exchange =
                Some(CheckedExchange { name: def.name.clone(), id: def.id, topics, edits });
        }
        Ok(self.exchange.as_ref().expect("it has just been checked"))
    }

    pub(super) fn latest_exchange(&self) -> Option<&Name> {
        self.exchange.as_ref().map(|exchange| &exchange.name)
    }

    /// The exchange of all that it has routed since the last call, if that was one.
    pub(super) fn take_sole_exchange(&mut self) -> Option<ExchangeId> {
        let is_mixed = std::mem::take(&mut self.is_mixed);
        self.exchange.as_ref().map(|exchange| exchange.id).filter(|_| !is_mixed)
    }
}

/// Checks the rights that it would take to bind a queue to the exchange and to publish there, so
/// that nobody can put into a queue what they could not have routed to it.
fn check_origin(
    exchange: &[u8],
    keys: &[&[u8]],
    client: &Client,
    cx: &Context,
) -> Result<(), Error> {
    let topology = &cx.routing.topology;
    let def = topology.exchange_named(client.vhost(), exchange).ok();
    if def.is_none_or(|it| it.check_not_internal().is_err()) {
        client.check_exchange(Right::Configure, exchange, cx)?;
    }
    let topics = def.and_then(|it| topology.topic_permission(client.user(), it));
    for right in [Right::Write, Right::Read] {
        client.check_exchange(right, exchange, cx)?;
        if let Some(topics) = topics {
            keys.iter().try_for_each(|key| topics.check(right, key))?;
        }
    }
    Ok(())
}

fn check_user_id(claimed: &[u8], client: &Client, cx: &Context) -> Result<(), Error> {
    let user = client.user();
    let may_impersonate =
        || cx.routing.topology.user(user).is_some_and(|it| it.has_tag(UserDef::IMPERSONATOR));
    if *claimed != **user && !may_impersonate() {
        return Err(ErrorKind::PreconditionFailed.because(format_args!(
            "user_id property set to '{}' but authenticated user was '{user}'",
            Name::from(claimed)
        )));
    }
    Ok(())
}

/// A copy with the address for direct replies, or with headers that every client can read, if the
/// message needs either.
#[inline]
pub(in crate::session) fn rewritten(
    message: &Message,
    properties: &Properties,
    requester: &Requester,
) -> Result<Option<Vec<u8>>, Error> {
    let wants_replies = properties.reply_to == Some(direct_reply::PSEUDO_QUEUE);
    let respelt = properties.headers.and_then(Table::respelt);
    if !wants_replies && respelt.is_none() {
        return Ok(None);
    }
    let reply_to = if wants_replies { Some(requester.address()?) } else { properties.reply_to };
    let headers = respelt.as_ref().map(TableBuf::as_table).or(properties.headers);
    let properties = Properties { reply_to, headers, ..*properties };
    let mut frames = Vec::with_capacity(message.frame_bytes + 128);
    message::write(
        &mut frames,
        message.exchange(),
        message.routing_key(),
        &properties,
        message.body(),
    );
    Ok(Some(frames))
}
