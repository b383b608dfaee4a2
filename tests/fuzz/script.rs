//! Writing inputs for the `connection` target.

use leveret::message::frame::HEAD_BYTES;
use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::Encode;
use leveret::protocol::amqp091::codec::method::*;

use crate::connection::{Action, Exit, NO_WAIT};
use crate::steps;

#[derive(Clone, Default)]
pub struct Script {
    pub bytes: Vec<u8>,
    /// The upper half of each step's first byte.
    client_bits: u8,
}

pub fn payload(method: impl Encode) -> Vec<u8> {
    let mut frame = Vec::new();
    method.encode(0, &mut frame);
    frame[HEAD_BYTES..frame.len() - 1].into()
}

impl Script {
    pub fn action(mut self, action: Action, n: u8, rest: &[u8]) -> Self {
        steps::push(&mut self.bytes, [self.client_bits | action as u8, n], rest);
        self
    }

    /// The next steps are this client's.
    pub fn by(self, client: u8) -> Self {
        Self { client_bits: client << 4, ..self }
    }

    pub fn without_waiting(self) -> Self {
        Self { client_bits: self.client_bits | NO_WAIT, ..self }
    }

    pub fn on(self, channel: u8, method: impl Encode) -> Self {
        self.action(Action::Method, channel, &payload(method))
    }

    pub fn call(self, method: impl Encode) -> Self {
        self.on(1, method)
    }

    /// An argument of the next method, or a header of the next messages.
    pub fn with<'v>(self, name: &str, value: impl Into<Value<'v>>) -> Self {
        let entry = TableBuf::default().with("", value);
        let (kind, value) = match entry.as_table().as_bytes() {
            [_, kind @ (b'S' | b'x' | b'A' | b'F'), _, _, _, _, value @ ..]
            | [_, kind, value @ ..] => (*kind, value),
            _ => unreachable!("an entry has a name and a type"),
        };
        self.action(Action::Field, kind, &[name.as_bytes(), b"=", value].concat())
    }

    pub fn number(self, name: &str, number: i64) -> Self {
        self.with(name, Value::I64(number))
    }

    pub fn properties(self, properties: Properties) -> Self {
        let mut bytes = Vec::new();
        properties.encode(&mut bytes);
        self.action(Action::Properties, 0, &bytes)
    }

    /// The next messages have these properties, and are persistent.
    pub fn persistent(self, properties: Properties) -> Self {
        self.properties(Properties { delivery_mode: Some(Properties::PERSISTENT), ..properties })
    }

    pub fn queue(self, name: &str) -> Self {
        self.call(QueueDeclare { queue: name.as_bytes(), durable: true, ..Default::default() })
    }

    pub fn exchange(self, name: &str, kind: &str) -> Self {
        let (exchange, kind) = (name.as_bytes(), kind.as_bytes());
        self.call(ExchangeDeclare { exchange, kind, durable: true, ..Default::default() })
    }

    pub fn bind(self, queue: &str, exchange: &str, key: &str) -> Self {
        let [queue, exchange, routing_key] = [queue, exchange, key].map(str::as_bytes);
        self.call(QueueBind { queue, exchange, routing_key, ..Default::default() })
    }

    /// The consumer's tag is its queue's name.
    pub fn consume(self, queue: &str, no_ack: bool) -> Self {
        let queue = queue.as_bytes();
        self.call(BasicConsume { queue, consumer_tag: queue, no_ack, ..Default::default() })
    }

    pub fn get(self, queue: &str) -> Self {
        self.call(BasicGet { queue: queue.as_bytes(), no_ack: false })
    }

    pub fn prefetch(self, prefetch_count: u16, global: bool) -> Self {
        self.call(BasicQos { prefetch_count, global, ..Default::default() })
    }

    pub fn ack(self, delivery_tag: u64, multiple: bool) -> Self {
        self.call(BasicAck { delivery_tag, multiple })
    }

    pub fn reject(self, delivery_tag: u64, requeue: bool) -> Self {
        self.call(BasicReject { delivery_tag, requeue })
    }

    /// Publishes `count` mandatory messages, each of `root²` bytes.
    pub fn publish(self, exchange: &str, key: &str, count: u8, root: u8) -> Self {
        let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
        let method = BasicPublish { exchange, routing_key, mandatory: true, immediate: false };
        self.action(Action::Publish, 1, &[&[count, root], &payload(method)[..]].concat())
    }

    pub fn wait(self, log_ms: u8) -> Self {
        self.action(Action::Wait, log_ms, &[])
    }

    pub fn restart(self, exit: Exit, shards: u8) -> Self {
        self.action(Action::Restart, (shards - 1) * 2 + u8::from(exit == Exit::Stop), &[])
    }
}
