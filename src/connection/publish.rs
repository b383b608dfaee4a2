//! `basic.publish`: checking a message, routing it, and handing it to the batcher.

use std::borrow::Cow;
use std::sync::Arc;

use super::arrival::{Arrival, are_alike, arrival};
use super::channel::Channel;
use super::properties::{meta, routing_keys};
use super::report::count_by_exchange;
use super::staging::Assembly;
use super::{Context, Link, reply_to};
use crate::base::ids::{ExchangeId, Name};
use crate::base::limits::{ENQUEUE_STEPS, ROUTE_STEPS_MAX};
use crate::command::batcher::{BatchId, Frames, Input};
use crate::command::{Offer, Publisher, ReceiptId};
use crate::message::frame::{self, Frame};
use crate::message::{self, Batch, BatchMeta, Message, Properties, Table, TableBuf};
use crate::protocol::amqp091::codec::method::{BasicPublish, BasicReturn};
use crate::protocol::amqp091::codec::{Exception, MethodId, ReplyCode};
use crate::stats::{Event, SIZE_BOUNDS_BYTES};
use crate::topology::{Ingress, Right, TopicPermissionDef, UserDef};

#[derive(Default)]
pub(super) struct Publishing {
    /// The exchange of the last publish, and the count of edits at which it was looked up.
    exchange: Option<(Name, u64, ExchangeId)>,
    /// What limits the user's keys on that exchange.
    topics: Option<Arc<TopicPermissionDef>>,
    /// Whether the batcher has messages for other exchanges too.
    pub is_mixed: bool,
    /// Where `immediate` publishes go, once the channel has chosen.
    pub queue: Option<Name>,
    pub assembly: Option<Box<Assembly>>,
}

impl Publishing {
    pub(super) fn is_assembling(&self) -> bool {
        self.assembly.is_some()
    }
}

impl Link {
    /// The batch for a message to the queues in `cx.routes`. A new one is work for each of them.
    #[inline]
    fn batch_for(&mut self, meta: BatchMeta, frame_bytes: usize, cx: &mut Context) -> BatchId {
        let batches = cx.batcher.len();
        let group = cx.batcher.group(&cx.routes.queues, meta, frame_bytes);
        if cx.batcher.len() > batches {
            self.flow.steps += ENQUEUE_STEPS * cx.routes.queues.len();
        }
        group
    }

    #[inline]
    pub(super) fn check_user_id(
        &self,
        properties: &Properties,
        cx: &Context,
    ) -> Result<(), Exception> {
        if let Some(claimed) = properties.user_id.filter(|&claimed| *claimed != *self.session.user)
            && !cx
                .routing
                .topology
                .user(&self.session.user)
                .is_some_and(|it| it.has_tag(UserDef::IMPERSONATOR))
        {
            return Err(ReplyCode::PreconditionFailed.because(format_args!(
                "user_id property set to '{}' but authenticated user was '{}'",
                Name::from(claimed),
                self.session.user
            )));
        }
        Ok(())
    }
}

impl Channel {
    /// Takes the publishes that lie in a row from `at`.
    pub(super) fn publishes(
        &mut self,
        input: &Input,
        at: &mut usize,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        if !link.may_publish(cx) || self.transaction.is_some() && !link.may_stage(cx) {
            return Ok(());
        }
        let (frame_max, message_max_bytes) =
            (link.session.frame_max, cx.settings.message_max_bytes);
        // Settlements that came first go first. `send_batches` places those between publishes.
        if cx.batcher.is_empty() {
            self.send_settlements(cx);
        }
        // A message that is like the last one passes the same checks and goes the same way.
        let mut last: Option<(&[u8], BatchId)> = None;
        loop {
            let rest = &input.bytes[*at..];
            let Ok(Some(method)) = Frame::parse(rest, frame_max) else { return Ok(()) };
            let Ok((BasicPublish::ID, fields)) = MethodId::split(method.payload) else {
                return Ok(());
            };
            if (method.kind, method.channel) != (frame::METHOD, self.addr.number) {
                return Ok(());
            }
            let (frame_bytes, head_bytes, body_bytes) =
                match arrival(rest, method, frame_max, message_max_bytes) {
                    Arrival::Whole { frame_bytes, head_bytes, body_bytes } => {
                        (frame_bytes, head_bytes, body_bytes)
                    }
                    Arrival::Partly => return Ok(()),
                    Arrival::Scattered => {
                        *at += method.wire_bytes();
                        return self.begin_assembly(&rest[..method.wire_bytes()], link, cx);
                    }
                };
            let (head, place) = (&rest[..head_bytes], *at..*at + frame_bytes);
            *at = place.end;
            let group = match last {
                Some((other, group)) if are_alike(head, other, method.wire_bytes()) => group,
                _ if !link.may_route() => {
                    *at = place.start;
                    return Ok(());
                }
                _ => {
                    let (publish, frames) = (BasicPublish::decode(fields)?, &rest[..frame_bytes]);
                    last = self.route(publish, frames, link, cx)?.map(|group| (head, group));
                    match last {
                        Some((_, group)) => group,
                        None => return Ok(()),
                    }
                }
            };
            cx.batcher.add(group, Frames::Read(place), body_bytes, self.next_number());
        }
    }

    #[inline]
    pub(super) fn next_number(&mut self) -> u64 {
        self.confirms.as_mut().map_or(0, |confirms| confirms.next_number())
    }

    /// Checks and routes a whole message. Returns the batch to add it to as it is, or `None` if it
    /// has been dealt with in another way.
    pub(super) fn route(
        &mut self,
        publish: BasicPublish,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<Option<BatchId>, Exception> {
        if publish.immediate {
            return self.publish_immediate(publish, frames, link, cx).map(|()| None);
        }
        let message = Message::first_of(frames).expect("the frames are a whole message");
        let properties = Properties::decode(message.property_bytes())?;
        let exchange = self.exchange(publish.exchange, link, cx)?;
        link.check_user_id(&properties, cx)?;
        let (meta, keys) = (meta(&properties)?, routing_keys(publish.routing_key, &properties)?);
        if let Some(topics) = &self.publishing.topics {
            keys.iter().try_for_each(|key| topics.check(Right::Write, key))?;
        }
        cx.routing.route(Ingress::Published(exchange), &keys, &properties, &mut cx.routes);
        link.note_route(cx);
        link.flow.steps += cx.routes.steps();
        let frames = self.rewritten(message, properties)?.map_or(Cow::Borrowed(frames), Cow::Owned);
        let is_reply = publish.exchange.is_empty()
            && keys.iter().any(|key| reply_to::is_address(key, cx.settings.shards));
        let fate = match () {
            () if is_reply => Fate::Reply,
            () if !cx.routes.queues.is_empty() => Fate::Queued,
            () if cx.routes.is_abandoned() => {
                return Err(ReplyCode::PreconditionFailed.because(format_args!(
                    "routing the message takes more than {ROUTE_STEPS_MAX} steps: it meets too \
                     many exchanges and bindings"
                )));
            }
            () if publish.mandatory => Fate::Returned,
            () => Fate::Dropped,
        };
        if self.transaction.is_some() {
            self.defer(fate, meta, &frames, link, cx)?;
        } else if let (Fate::Queued, Cow::Borrowed(frames)) = (fate, &frames) {
            return Ok(Some(link.batch_for(meta, frames.len(), cx)));
        } else {
            self.dispose(fate, meta, &frames, link, cx);
        }
        Ok(None)
    }

    /// Carries out the fate of a message that is not in the input as it is to be kept. The queues
    /// are those in `cx.routes`.
    pub(super) fn dispose(
        &mut self,
        fate: Fate,
        meta: BatchMeta,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) {
        let message = Message::first_of(frames).expect("the frames are a whole message");
        if let Fate::Reply = fate {
            let bytes = reply_to::send_replies(message, meta, Publisher::Session(self.addr), cx);
            link.charge_publishing(bytes, cx);
        }
        match fate {
            Fate::Queued | Fate::Reply if !cx.routes.queues.is_empty() => {
                let group = link.batch_for(meta, frames.len(), cx);
                return cx.batcher.add(
                    group,
                    Frames::Borrowed(frames),
                    message.body_bytes,
                    self.next_number(),
                );
            }
            Fate::Returned => {
                let (exchange, routing_key, code) =
                    (message.exchange(), message.routing_key(), ReplyCode::NoRoute);
                let method = BasicReturn {
                    reply_code: code as u16,
                    reply_text: code.name().as_bytes(),
                    exchange,
                    routing_key,
                };
                // Clients take the next confirm after a return for that message's own.
                self.send_confirms(link);
                let batch = Batch::copy_of(message, meta).without_bcc();
                link.output.content(self.addr.number, &method, &batch, None);
            }
            _ => {}
        }
        let event = match fate {
            Fate::Returned => Some(Event::ReturnUnroutable),
            Fate::Dropped => Some(Event::DropUnroutable),
            Fate::Queued | Fate::Reply => None,
        };
        self.count_unqueued(event, message, link, cx);
        self.confirm_at_once(link);
    }

    fn exchange(
        &mut self,
        name: &[u8],
        link: &Link,
        cx: &Context,
    ) -> Result<ExchangeId, Exception> {
        if let Some((known, edits, id)) = &self.publishing.exchange
            && (&**known, *edits) == (name, cx.routing.edits())
        {
            return Ok(*id);
        }
        link.check_exchange(Right::Write, name, cx)?;
        let def = cx.routing.topology.exchange_named(&link.session.vhost, name)?;
        def.check_not_internal()?;
        self.publishing.topics =
            cx.routing.topology.topic_permission(&link.session.user, def).cloned();
        self.publishing.is_mixed |= !cx.batcher.is_empty();
        self.publishing.exchange = Some((def.name.clone(), cx.routing.edits(), def.id));
        Ok(def.id)
    }

    /// The message as queues are to get it, if that is not as it came: with the address for direct
    /// replies, or with headers that every client can read.
    pub(super) fn rewritten(
        &self,
        message: Message,
        properties: Properties,
    ) -> Result<Option<Vec<u8>>, Exception> {
        let wants_replies = properties.reply_to == Some(reply_to::PSEUDO_QUEUE);
        let respelt = properties.headers.and_then(Table::respelt);
        if !wants_replies && respelt.is_none() {
            return Ok(None);
        }
        let reply_to =
            if wants_replies { Some(self.reply_address()?) } else { properties.reply_to };
        let headers = respelt.as_ref().map(TableBuf::as_table).or(properties.headers);
        let properties = Properties { reply_to, headers, ..properties };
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

    /// Sends the batches that the batcher has gathered.
    pub(super) fn send_batches(&mut self, input: &Input, link: &mut Link, cx: &mut Context) {
        // A settlement is made only once its queue has been sent all batches, so these came after it.
        if self.settling.as_ref().is_some_and(|(queue, _)| cx.batcher.has_batch_for(*queue)) {
            self.send_settlements(cx);
        }
        let mut commit_receipts = 0;
        let is_mixed = std::mem::take(&mut self.publishing.is_mixed) || self.transaction.is_some();
        let exchange = self.publishing.exchange.as_ref().map(|it| it.2).filter(|_| !is_mixed);
        let bytes = cx.batcher.send(
            input,
            Publisher::Session(self.addr),
            Offer::Publish,
            &mut cx.outbox,
            |numbers, shards, (batch, queues)| {
                let count = u64::from(batch.count());
                self.counts[Event::Publish] += count;
                self.counts[Event::Route] += count * queues as u64;
                cx.counters.sizes.add(&SIZE_BOUNDS_BYTES, count, batch.body_bytes());
                count_by_exchange(
                    &mut cx.exchange_counts,
                    exchange,
                    (batch, queues),
                    link,
                    &cx.routing.topology,
                );
                if self.transaction.is_some() {
                    commit_receipts += shards;
                    return Some(ReceiptId(0));
                }
                self.confirms.as_mut().map(|confirms| confirms.launch(numbers, shards))
            },
        );
        self.await_receipts(commit_receipts);
        link.charge_publishing(bytes, cx);
    }
}

/// What routing has decided for a message.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    Queued,
    /// It goes straight to the channel that asked for it, and to any queues that it is copied to.
    Reply,
    Returned,
    Dropped,
}
