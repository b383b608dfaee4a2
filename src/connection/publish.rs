//! `basic.publish`: checking a message, routing it, and handing it to the sorter.

use std::borrow::Cow;
use std::sync::Arc;

use super::arrival::{Arrival, are_alike, arrival};
use super::channel::Channel;
use super::properties::{routing_keys, traits};
use super::report::count_by_exchange;
use super::staging::Assembly;
use super::{Context, Link, reply_to};
use crate::amqp::frame::{self, Frame};
use crate::amqp::method::{BasicPublish, BasicReturn};
use crate::amqp::{Exception, MethodId, Properties, ReplyCode, Table, TableBuf};
use crate::config::{ENQUEUE_STEPS, ROUTE_STEPS_MAX};
use crate::ids::{ExchangeId, Name};
use crate::letter::{Offer, Publisher, ReceiptId};
use crate::message::{self, Message, Run, Traits};
use crate::sorter::{Frames, GroupId, Input};
use crate::stats::{Event, SIZE_BOUNDS_BYTES};
use crate::topology::{Entry, Right, TopicPermissionDef, UserDef};

#[derive(Default)]
pub(super) struct Publishing {
    /// The exchange of the last publish, and the count of edits at which it was looked up.
    exchange: Option<(Name, u64, ExchangeId)>,
    /// What limits the user's keys on that exchange.
    topics: Option<Arc<TopicPermissionDef>>,
    /// Whether the sorter has messages for other exchanges too.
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
    /// The run for a message to the queues in `cx.routes`. A new one is work for each of them.
    #[inline]
    fn run_for(&mut self, traits: Traits, frame_bytes: usize, cx: &mut Context) -> GroupId {
        let runs = cx.sorter.len();
        let group = cx.sorter.group(&cx.routes.queues, traits, frame_bytes);
        if cx.sorter.len() > runs {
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
                .replica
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
        // Settlements that came first go first. `send_runs` places those between publishes.
        if cx.sorter.is_empty() {
            self.send_settlements(cx);
        }
        // A message that is like the last one passes the same checks and goes the same way.
        let mut last: Option<(&[u8], GroupId)> = None;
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
            cx.sorter.add(group, Frames::Read(place), body_bytes, self.next_number());
        }
    }

    #[inline]
    pub(super) fn next_number(&mut self) -> u64 {
        self.confirms.as_mut().map_or(0, |confirms| confirms.next_number())
    }

    /// Checks and routes a whole message. Returns the run to add it to as it is, or `None` if it
    /// has been dealt with in another way.
    pub(super) fn route(
        &mut self,
        publish: BasicPublish,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<Option<GroupId>, Exception> {
        if publish.immediate {
            return self.publish_immediate(publish, frames, link, cx).map(|()| None);
        }
        let message = Message::first_of(frames).expect("the frames are a whole message");
        let properties = Properties::decode(message.property_bytes())?;
        let exchange = self.exchange(publish.exchange, link, cx)?;
        link.check_user_id(&properties, cx)?;
        let (traits, keys) =
            (traits(&properties)?, routing_keys(publish.routing_key, &properties)?);
        if let Some(topics) = &self.publishing.topics {
            keys.iter().try_for_each(|key| topics.check(Right::Write, key))?;
        }
        cx.replica.route(Entry::Published(exchange), &keys, &properties, &mut cx.routes);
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
            self.defer(fate, traits, &frames, link, cx)?;
        } else if let (Fate::Queued, Cow::Borrowed(frames)) = (fate, &frames) {
            return Ok(Some(link.run_for(traits, frames.len(), cx)));
        } else {
            self.dispose(fate, traits, &frames, link, cx);
        }
        Ok(None)
    }

    /// Carries out the fate of a message that is not in the input as it is to be kept. The queues
    /// are those in `cx.routes`.
    pub(super) fn dispose(
        &mut self,
        fate: Fate,
        traits: Traits,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) {
        let message = Message::first_of(frames).expect("the frames are a whole message");
        if let Fate::Reply = fate {
            let bytes = reply_to::send_replies(message, traits, Publisher::Channel(self.addr), cx);
            link.charge_publishing(bytes, cx);
        }
        match fate {
            Fate::Queued | Fate::Reply if !cx.routes.queues.is_empty() => {
                let group = link.run_for(traits, frames.len(), cx);
                return cx.sorter.add(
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
                let run = Run::copy_of(message, traits).without_bcc();
                link.output.content(self.addr.number, &method, &run, None);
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
            && (&**known, *edits) == (name, cx.replica.edits())
        {
            return Ok(*id);
        }
        link.check_exchange(Right::Write, name, cx)?;
        let def = cx.replica.topology.exchange_named(&link.session.vhost, name)?;
        def.check_not_internal()?;
        self.publishing.topics =
            cx.replica.topology.topic_permission(&link.session.user, def).cloned();
        self.publishing.is_mixed |= !cx.sorter.is_empty();
        self.publishing.exchange = Some((def.name.clone(), cx.replica.edits(), def.id));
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

    /// Sends the runs that the sorter has gathered.
    pub(super) fn send_runs(&mut self, input: &Input, link: &mut Link, cx: &mut Context) {
        // A settlement is made only once its queue has been sent all runs, so these came after it.
        if self.settling.as_ref().is_some_and(|(queue, _)| cx.sorter.has_run_for(*queue)) {
            self.send_settlements(cx);
        }
        let mut commit_receipts = 0;
        let is_mixed = std::mem::take(&mut self.publishing.is_mixed) || self.transaction.is_some();
        let exchange = self.publishing.exchange.as_ref().map(|it| it.2).filter(|_| !is_mixed);
        let bytes = cx.sorter.send(
            input,
            Publisher::Channel(self.addr),
            Offer::Publish,
            &mut cx.post,
            |numbers, shards, (run, queues)| {
                let count = u64::from(run.count());
                self.counts[Event::Publish] += count;
                self.counts[Event::Route] += count * queues as u64;
                cx.counters.sizes.add(&SIZE_BOUNDS_BYTES, count, run.body_bytes());
                count_by_exchange(
                    &mut cx.exchange_counts,
                    exchange,
                    (run, queues),
                    link,
                    &cx.replica.topology,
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
