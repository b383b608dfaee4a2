//! Publishing into one queue under any exchange's name and key, as `leveret move` does.
//!
//! Such a publish has the `immediate` flag, which is refused otherwise. So no other publish pays
//! for this, and a broker that lacks it refuses the message rather than routing it.

use super::channel::Channel;
use super::declare::find_queue;
use super::properties::{routing_keys, traits};
use super::publish::Fate;
use super::{Context, Link};
use crate::amqp::method::{BasicPublish, BasicReturn};
use crate::amqp::{Exception, MOVE_EXCHANGE, Properties, ReplyCode, TableBuf, Value};
use crate::message::{self, Message, Run, Traits};
use crate::topology::{Overflow, QueueSettings, Right};

impl Link {
    /// The rights that it would take to bind a queue to the exchange and to publish there, so
    /// that nobody can put into a queue what they could not have routed to it.
    fn check_origin(&self, exchange: &[u8], keys: &[&[u8]], cx: &Context) -> Result<(), Exception> {
        let topology = &cx.replica.topology;
        let def = topology.exchange_named(&self.session.vhost, exchange).ok();
        if def.is_none_or(|it| it.check_not_internal().is_err()) {
            self.check_exchange(Right::Configure, exchange, cx)?;
        }
        let topics = def.and_then(|it| topology.topic_permission(&self.session.user, it));
        for right in [Right::Write, Right::Read] {
            self.check_exchange(right, exchange, cx)?;
            if let Some(topics) = topics {
                keys.iter().try_for_each(|key| topics.check(right, key))?;
            }
        }
        Ok(())
    }
}

impl Channel {
    #[cold]
    pub(super) fn publish_immediate(
        &mut self,
        publish: BasicPublish,
        frames: &[u8],
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        if self.transaction.is_none() && publish.exchange == MOVE_EXCHANGE {
            return self.choose_queue(publish.routing_key, link, cx);
        }
        let Some(name) = self.publishing.queue.as_ref().filter(|_| self.transaction.is_none())
        else {
            return Err(ReplyCode::NotImplemented.because("immediate=true"));
        };
        link.check_queue(Right::Write, name, cx)?;
        let queue = find_queue(name, link, cx)?.addr();
        let message = Message::first_of(frames).expect("the frames are a whole message");
        let properties = Properties::decode(message.property_bytes())?;
        link.check_origin(publish.exchange, &routing_keys(publish.routing_key, &properties)?, cx)?;
        link.check_user_id(&properties, cx)?;
        let (traits, rewritten) = (traits(&properties)?, self.rewritten(message, properties)?);
        cx.routes.queues.clear();
        cx.routes.queues.push(queue);
        self.publishing.is_mixed = true;
        self.dispose(Fate::Queued, traits, rewritten.as_deref().unwrap_or(frames), link, cx);
        Ok(())
    }

    /// Answers with a return whose headers are the queue's limits, its policies included.
    fn choose_queue(
        &mut self,
        name: &[u8],
        link: &mut Link,
        cx: &Context,
    ) -> Result<(), Exception> {
        link.check_queue(Right::Write, name, cx)?;
        let def = find_queue(name, link, cx)?;
        let limits = limits(&def.settings, cx.settings.message_max_bytes);
        self.publishing.queue = Some(def.name.clone());

        let properties = Properties { headers: Some(limits.as_table()), ..Default::default() };
        let mut frames = Vec::new();
        message::write(&mut frames, MOVE_EXCHANGE, name, &properties, b"");
        let answer = Run::parse(frames.into(), Traits::default()).expect("it is a whole message");
        let method = BasicReturn {
            reply_code: 200,
            reply_text: b"OK",
            exchange: MOVE_EXCHANGE,
            routing_key: name,
        };
        link.output.content(self.addr.number, &method, &answer);
        self.confirm_at_once(link);
        Ok(())
    }
}

fn limits(settings: &QueueSettings, message_max_bytes: usize) -> TableBuf {
    let mut limits = TableBuf::default();
    for (name, limit) in [
        ("x-max-length", settings.max_length),
        ("x-max-length-bytes", settings.max_length_bytes),
        ("x-max-message-size", Some(message_max_bytes as u64)),
    ] {
        limits.extend(limit.map(|it| (name.as_bytes(), Value::I64(it as i64))));
    }
    limits.with("x-reject-publish", Value::Bool(settings.overflow == Overflow::Reject))
}
