//! Direct reply-to: replies go straight to the session that asked, by way of no queue.
//!
//! The requester consumes from a pseudo-queue, and names that in `reply-to`. The broker replaces
//! the name with the session's address, to which a replier publishes on the default exchange.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::Context;
use super::publishing::routing_keys;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{Name, SessionAddr};
use crate::command::{Command, DirectReplyAddr, Publisher, ToShard, outbox};
use crate::message::{BatchMeta, Message};

pub(super) const PSEUDO_QUEUE: &[u8] = b"amq.rabbitmq.reply-to";
const ADDRESS_PREFIX: &str = "amq.rabbitmq.reply-to.";

struct Consumer {
    tag: Name,
    addr: DirectReplyAddr,
    /// What repliers see in `reply-to`.
    address: Name,
}

/// A session's consumer of the pseudo-queue, if it has one.
#[derive(Default)]
pub(super) struct Requester(Option<Box<Consumer>>);

impl Requester {
    pub(super) fn subscribe(
        &mut self,
        tag: Name,
        no_ack: bool,
        session: SessionAddr,
        cx: &mut Context,
    ) -> Result<(), Error> {
        if self.0.is_some() {
            return Err(ErrorKind::PreconditionFailed.because("reply consumer already set"));
        }
        if !no_ack {
            return Err(ErrorKind::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        let addr = DirectReplyAddr { session, secret: cx.entropy.secret() };
        let address = encode(DirectReplyAddr { session: session.on(cx.public_shard), ..addr });
        self.0 = Some(Consumer { tag, addr, address }.into());
        Ok(())
    }

    pub(super) fn cancel(&mut self, tag: &[u8]) {
        self.0.take_if(|consumer| *consumer.tag == *tag);
    }

    /// The consumer's tag, if `addr` is its address.
    pub(super) fn tag_at(&self, addr: DirectReplyAddr) -> Option<&Name> {
        self.0.as_ref().filter(|consumer| consumer.addr == addr).map(|consumer| &consumer.tag)
    }

    /// What takes the pseudo-queue's place in a request's `reply-to`.
    pub(super) fn address(&self) -> Result<&[u8], Error> {
        let refusal =
            || ErrorKind::PreconditionFailed.because("fast reply consumer does not exist");
        Ok(&self.0.as_ref().ok_or_else(refusal)?.address)
    }
}

/// As RabbitMQ's, an address has two parts: where the requester is, and its secret.
fn encode(addr: DirectReplyAddr) -> Name {
    let session = postcard::to_stdvec(&addr.session).expect("an address is plain data");
    let [session, secret] = [&session[..], &addr.secret].map(|it| BASE64_STANDARD.encode(it));
    format!("{ADDRESS_PREFIX}{session}.{secret}").as_str().into()
}

/// `None` unless `key` has the form of an address. One with a wrong secret finds no requester.
#[inline]
pub(super) fn decode(key: &[u8], cx: &Context) -> Option<DirectReplyAddr> {
    let parts = str::from_utf8(key.strip_prefix(ADDRESS_PREFIX.as_bytes())?).ok()?;
    let (session, secret) = parts.split_once('.')?;
    let session: SessionAddr = postcard::from_bytes(&BASE64_STANDARD.decode(session).ok()?).ok()?;
    let secret = BASE64_STANDARD.decode(secret).ok().and_then(|it| it.try_into().ok());
    let shard = session.connection.shard;
    let exists =
        if !cx.is_in_cluster() { shard.0 < cx.settings.shards } else { shard.group().is_some() };
    let session = if shard == cx.public_shard { session.on(cx.outbox.shard()) } else { session };
    exists.then(|| DirectReplyAddr { session, secret: secret.unwrap_or_default() })
}

/// Sends a message to the requesters that its routing keys name, if it is for the default exchange.
/// Returns how much of `publisher`'s window that takes.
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
    let requesters: Vec<_> = keys.iter().filter_map(|key| decode(key, cx)).collect();
    if requesters.is_empty() {
        return 0;
    }
    let batch = cx.batcher.keep(message, meta);
    for &to in &requesters {
        let reply = ToShard::DirectReply { to, batch: batch.clone(), publisher };
        cx.outbox.send(to.session.connection.shard, Command::Shard(reply));
    }
    requesters.len() * outbox::window_bytes(&batch, 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::tests::{connection, context};

    #[test]
    fn an_address_finds_its_requester_only_with_the_right_secret() {
        let session = SessionAddr { connection: connection(3), number: 2, generation: 9 };
        let mut requester = Requester::default();
        requester.subscribe("tag".into(), true, session, &mut context()).unwrap();
        let address = requester.address().unwrap();
        assert!(requester.tag_at(decode(address, &context()).unwrap()).is_some());
        let forged = [&address[..address.len() - 5], b"xxxxx"].concat();
        assert!(requester.tag_at(decode(&forged, &context()).unwrap()).is_none());
        assert_eq!(decode(b"amq.rabbitmq.reply-to.nonsense", &context()), None);
    }
}
