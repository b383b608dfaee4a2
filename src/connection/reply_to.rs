//! Direct reply-to: replies go straight to the channel that asked, by way of no queue.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::channel::Channel;
use super::declare::Declaring;
use super::properties::routing_keys;
use super::waiting::Then;
use super::writer::Deliver;
use super::{Context, Link};
use crate::base::ids::{Name, SessionAddr};
use crate::base::limits::DIRECT_REPLIES_MAX_BYTES;
use crate::command::{Answer, Command, DirectReplyAddr, Publisher, ToSession, ToShard, outbox};
use crate::message::{Batch, BatchMeta, Message};
use crate::protocol::amqp091::codec::method::{BasicConsume, BasicConsumeOk};
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

/// What a requester consumes from, and puts in `reply-to`.
pub(super) const PSEUDO_QUEUE: &[u8] = b"amq.rabbitmq.reply-to";
/// How the addresses begin that repliers see instead.
const ADDRESS_PREFIX: &str = "amq.rabbitmq.reply-to.";

pub(super) struct ReplyConsumer {
    pub tag: Name,
    addr: DirectReplyAddr,
    address: Name,
}

/// As RabbitMQ's, it has two parts: where the requester is, and its secret.
fn encode(addr: DirectReplyAddr) -> Name {
    let channel = postcard::to_stdvec(&addr.channel).expect("an address is plain data");
    let [channel, secret] = [&channel[..], &addr.secret].map(|it| BASE64_STANDARD.encode(it));
    format!("{ADDRESS_PREFIX}{channel}.{secret}").as_str().into()
}

fn decode(address: &[u8], shards: u16) -> Option<DirectReplyAddr> {
    let parts = str::from_utf8(address.strip_prefix(ADDRESS_PREFIX.as_bytes())?).ok()?;
    let (channel, secret) = parts.split_once('.')?;
    let channel: SessionAddr = postcard::from_bytes(&BASE64_STANDARD.decode(channel).ok()?).ok()?;
    // A wrong secret is no malformed address: it finds no requester.
    let secret = BASE64_STANDARD.decode(secret).ok().and_then(|it| it.try_into().ok());
    (channel.connection.shard.0 < shards)
        .then(|| DirectReplyAddr { channel, secret: secret.unwrap_or_default() })
}

/// The requesters that a message's routing keys name, on the default exchange.
#[inline]
pub(super) fn is_address(key: &[u8], shards: u16) -> bool {
    decode(key, shards).is_some()
}

/// Sends a message to the requesters that it names. Returns how much of `publisher`'s window that
/// takes.
pub fn send_replies(
    message: Message,
    meta: BatchMeta,
    publisher: Publisher,
    cx: &mut Context,
) -> usize {
    if !message.exchange().is_empty() {
        return 0;
    }
    let mut keys = routing_keys(message.routing_key(), &message.properties()).unwrap_or_default();
    keys.sort_unstable();
    keys.dedup();
    let requesters: Vec<_> =
        keys.iter().filter_map(|key| decode(key, cx.settings.shards)).collect();
    if requesters.is_empty() {
        return 0;
    }
    let batch = Batch::copy_of(message, meta).without_bcc();
    for &to in &requesters {
        let reply = ToShard::DirectReply { to, batch: batch.clone(), publisher };
        cx.outbox.send(to.channel.connection.shard, Command::Shard(reply));
    }
    requesters.len() * outbox::window_bytes(&batch, 1)
}

impl Channel {
    pub(super) fn consume_replies(
        &mut self,
        tag: Name,
        consume: BasicConsume,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        if self.reply_consumer.is_some() {
            return Err(ReplyCode::PreconditionFailed.because("reply consumer already set"));
        }
        if !consume.no_ack {
            return Err(ReplyCode::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        if !consume.no_wait {
            link.output.method(self.addr.number, &BasicConsumeOk { consumer_tag: &tag });
        }
        let addr = DirectReplyAddr { channel: self.addr, secret: cx.entropy.secret() };
        self.reply_consumer = Some(ReplyConsumer { tag, addr, address: encode(addr) }.into());
        Ok(())
    }

    pub(super) fn reply_address(&self) -> Result<&[u8], Exception> {
        let address = self.reply_consumer.as_ref().map(|consumer| &*consumer.address);
        address.ok_or_else(|| {
            ReplyCode::PreconditionFailed.because("fast reply consumer does not exist")
        })
    }

    /// Returns whether it is the requester, and keeps up.
    pub(super) fn take_reply(
        &mut self,
        to: DirectReplyAddr,
        batch: Batch,
        link: &mut Link,
        cx: &mut Context,
    ) -> bool {
        let Some(consumer) = self.reply_consumer.as_ref().filter(|it| it.addr == to) else {
            return false;
        };
        if link.output.direct_reply_bytes > DIRECT_REPLIES_MAX_BYTES {
            let refusal = ReplyCode::PreconditionFailed.because(format_args!(
                "more than {DIRECT_REPLIES_MAX_BYTES} bytes of direct replies are unread"
            ));
            self.refuse(&refusal, BasicConsume::ID, link, cx);
            return false;
        }
        link.output.direct_reply_bytes += batch.frames().len();
        let deliver = Deliver {
            consumer_tag: consumer.tag.clone(),
            first_tag: self.unacked.skip(1),
            redelivered: false,
        };
        link.output.deliveries(self.addr.number, deliver, batch, None);
        true
    }

    /// A declare of an address tells a replier whether the requester is still there.
    pub(super) fn declare_reply_address(
        &mut self,
        declaring: Declaring,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        if *declaring.name == *PSEUDO_QUEUE {
            return self.queue_declared(
                declaring.into(),
                Answer::Counts { messages: 0, consumers: 1 },
                link,
                cx,
            );
        }
        let to = decode(&declaring.name, cx.settings.shards)
            .ok_or_else(|| link.no_queue(&declaring.name))?;
        cx.outbox.to_session(to.channel, ToSession::Probe { secret: to.secret, asker: self.addr });
        self.expect_answer();
        self.wait(Then::Declare(declaring.into()));
        Ok(())
    }

    pub(super) fn probed(&self, secret: [u8; 16], asker: SessionAddr, cx: &mut Context) {
        let is_there = self.reply_consumer.as_ref().is_some_and(|it| it.addr.secret == secret);
        cx.outbox.answer(
            asker,
            if is_there { Answer::Counts { messages: 0, consumers: 1 } } else { Answer::Done },
        );
    }
}
