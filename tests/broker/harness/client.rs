//! lapin, with blocking shorthands. For the rest: `wait(client.channel.anything(..))`.

use futures_lite::StreamExt;
use lapin::message::Delivery;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, Consumer, ExchangeKind};

use super::{until, wait};

pub fn persistent() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

pub fn transient() -> BasicProperties {
    BasicProperties::default()
}

pub fn arguments<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    entries.into_iter().for_each(|(name, value)| _ = table.insert(name.into(), value));
    table
}

pub fn text(delivery: &Delivery) -> String {
    String::from_utf8(delivery.data.clone()).unwrap()
}

/// One connection with one channel, in confirm mode.
pub struct Client {
    pub channel: Channel,
    pub connection: Connection,
}

impl Client {
    pub fn connect(url: &str) -> lapin::Result<Self> {
        let connection = wait(Connection::connect(url, Default::default()))?;
        let channel = wait(connection.create_channel())?;
        wait(channel.confirm_select(Default::default()))?;
        Ok(Self { channel, connection })
    }

    /// Declares a durable queue.
    pub fn queue(&self, name: &str) {
        self.queue_with(name, QueueDeclareOptions::durable(), FieldTable::default());
    }

    pub fn queue_with(&self, name: &str, options: QueueDeclareOptions, arguments: FieldTable) {
        wait(self.channel.queue_declare(name.into(), options, arguments)).unwrap();
    }

    /// Declares a durable exchange.
    pub fn exchange(&self, name: &str, kind: &str) {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let kind = ExchangeKind::Custom(kind.into());
        wait(self.channel.exchange_declare(name.into(), kind, options, arguments([]))).unwrap();
    }

    pub fn bind(&self, queue: &str, exchange: &str, key: &str) {
        let (queue, exchange, key) = (queue.into(), exchange.into(), key.into());
        wait(self.channel.queue_bind(queue, exchange, key, Default::default(), arguments([])))
            .unwrap();
    }

    /// Publishes one persistent message to a queue, and waits for its confirm.
    pub fn send(&self, queue: &str, body: impl AsRef<[u8]>) {
        self.publish("", queue, persistent(), [body]);
    }

    /// Publishes every body, and waits until all are confirmed.
    pub fn publish(
        &self,
        exchange: &str,
        key: &str,
        properties: BasicProperties,
        bodies: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) {
        let publish = |body: &[u8]| {
            let (exchange, key, options) = (exchange.into(), key.into(), Default::default());
            wait(self.channel.basic_publish(exchange, key, options, body, properties.clone()))
        };
        let confirms: Vec<_> = bodies.into_iter().map(|body| publish(body.as_ref())).collect();
        for confirm in confirms {
            assert!(wait(confirm.unwrap()).unwrap().is_ack());
        }
    }

    /// Takes one message, which stays unacked.
    pub fn get(&self, queue: &str) -> Option<Delivery> {
        let got = wait(self.channel.basic_get(queue.into(), Default::default())).unwrap();
        got.map(|message| message.delivery)
    }

    /// Starts a consumer that must ack. A prefetch of 0 is no limit.
    pub fn consume(&self, queue: &str, prefetch: u16) -> Consumer {
        wait(self.channel.basic_qos(prefetch, Default::default())).unwrap();
        wait(self.channel.basic_consume(queue.into(), "".into(), Default::default(), arguments([])))
            .unwrap()
    }

    /// Waits for the consumer's next deliveries.
    pub fn take(&self, consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
        (0..count).map(|_| wait(consumer.next()).expect("cancelled").unwrap()).collect()
    }

    pub fn ack(&self, delivery: &Delivery) {
        wait(self.channel.basic_ack(delivery.delivery_tag, Default::default())).unwrap();
    }

    /// Gets and acks until the queue is empty.
    pub fn drain(&self, queue: &str) -> Vec<Delivery> {
        std::iter::from_fn(|| self.get(queue)).inspect(|delivery| self.ack(delivery)).collect()
    }

    /// How many messages are ready, or `None` if there is no such queue.
    pub fn count(&self, queue: &str) -> Option<u32> {
        let channel = wait(self.connection.create_channel()).unwrap();
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        match wait(channel.queue_declare(queue.into(), options, arguments([]))) {
            Ok(queue) => {
                wait(channel.close(200, "".into())).unwrap();
                Some(queue.message_count())
            }
            Err(error) if error.to_string().contains("NOT_FOUND") => None,
            Err(error) => panic!("{error}"),
        }
    }

    #[track_caller]
    pub fn await_count(&self, queue: &str, count: u32) {
        until(&format!("{count} messages in {queue}"), || self.count(queue) == Some(count));
    }

    pub fn purge(&self, queue: &str) -> u32 {
        wait(self.channel.queue_purge(queue.into(), Default::default())).unwrap()
    }

    pub fn delete(&self, queue: &str) -> u32 {
        wait(self.channel.queue_delete(queue.into(), Default::default())).unwrap()
    }

    pub fn close(self) {
        wait(self.connection.close(200, "".into())).unwrap();
    }
}
