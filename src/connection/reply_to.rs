//! Direct reply-to: replies go straight to the channel that asked, by way of no queue.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::channel::Channel;
use super::declare::Declaring;
use super::waiting::Then;
use super::writer::Deliver;
use super::{Context, Link};
use crate::amqp::method::{BasicConsume, BasicConsumeOk};
use crate::amqp::{Exception, ReplyCode};
use crate::config::DIRECT_REPLIES_MAX_BYTES;
use crate::ids::{ChannelAddr, Name};
use crate::letter::{Answer, Letter, Publisher, ReplyAddr, ToChannel, ToShard};
use crate::message::Run;
use crate::post;

/// What a requester consumes from, and puts in `reply-to`.
pub(super) const PSEUDO_QUEUE: &[u8] = b"amq.rabbitmq.reply-to";
/// How the addresses begin that repliers see instead.
const ADDRESS_PREFIX: &str = "amq.rabbitmq.reply-to.";

pub(super) struct ReplyConsumer {
    pub tag: Name,
    addr: ReplyAddr,
    address: Name,
}

pub(super) fn is_address(name: &[u8]) -> bool {
    name.starts_with(ADDRESS_PREFIX.as_bytes())
}

fn encode(addr: ReplyAddr) -> Name {
    let bytes = postcard::to_stdvec(&addr).expect("an address is plain data");
    format!("{ADDRESS_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes)).as_str().into()
}

fn decode(address: &[u8], shards: u16) -> Option<ReplyAddr> {
    let bytes =
        BASE64_URL_SAFE_NO_PAD.decode(address.strip_prefix(ADDRESS_PREFIX.as_bytes())?).ok()?;
    postcard::from_bytes(&bytes)
        .ok()
        .filter(|addr: &ReplyAddr| addr.channel.connection.shard.0 < shards)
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
        let addr = ReplyAddr { channel: self.addr, secret: cx.entropy.secret() };
        self.reply_consumer = Some(ReplyConsumer { tag, addr, address: encode(addr) }.into());
        Ok(())
    }

    pub(super) fn reply_address(&self) -> Result<&[u8], Exception> {
        let address = self.reply_consumer.as_ref().map(|consumer| &*consumer.address);
        address.ok_or_else(|| {
            ReplyCode::PreconditionFailed.because("fast reply consumer does not exist")
        })
    }

    pub(super) fn send_reply(&self, address: &[u8], run: Run, link: &mut Link, cx: &mut Context) {
        if let Some(to) = decode(address, cx.settings.shards) {
            link.charge_publishing(post::window_bytes(&run), cx);
            let reply = ToShard::Reply { to, run, publisher: Publisher::Channel(self.addr) };
            cx.post.send(to.channel.connection.shard, Letter::Shard(reply));
        }
    }

    pub(super) fn take_reply(&mut self, to: ReplyAddr, run: Run, link: &mut Link) -> bool {
        let Some(consumer) = self.reply_consumer.as_ref().filter(|it| it.addr == to) else {
            return false;
        };
        if link.output.direct_reply_bytes > DIRECT_REPLIES_MAX_BYTES {
            return false;
        }
        link.output.direct_reply_bytes += run.frames().len();
        let deliver = Deliver {
            consumer_tag: consumer.tag.clone(),
            first_tag: self.unacked.skip(1),
            redelivered: false,
        };
        link.output.deliveries(self.addr.number, deliver, run);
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
        cx.post.to_channel(to.channel, ToChannel::Probe { secret: to.secret, asker: self.addr });
        self.expect_answer();
        self.wait(Then::Declare(declaring.into()));
        Ok(())
    }

    pub(super) fn probed(&self, secret: [u8; 16], asker: ChannelAddr, cx: &mut Context) {
        let is_there = self.reply_consumer.as_ref().is_some_and(|it| it.addr.secret == secret);
        cx.post.answer(
            asker,
            if is_there { Answer::Counts { messages: 0, consumers: 1 } } else { Answer::Done },
        );
    }
}
