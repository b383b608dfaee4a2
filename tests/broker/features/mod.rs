//! Queue and exchange features where the conformance suite cannot follow: through `kill -9`, on
//! backlogs larger than memory, and those that RabbitMQ 4.2 does not have.
//!
//! A test may require that something takes at least so long, never at most.

mod consumer_timeout;
mod dead_letters;
mod deduplication;
mod delay;
mod overflow;
mod priority;
mod queue_removal;
mod retry;
mod streams;
mod ttl;

use std::ops::Range;
use std::time::{Duration, Instant};

use lapin::message::Delivery;
use lapin::options::{BasicRejectOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Consumer, ExchangeKind};
use serde_json::json;

use crate::harness::{Broker, Client, arguments, persistent, text, wait};

/// Longer than any test.
const HOUR_MS: i64 = 3_600_000;
const MEMORY_LIMIT_BYTES: u64 = 32 << 20;
const LARGE_BYTES: usize = 64 << 10;
/// This many large messages are twice the memory limit.
const BACKLOG: u32 = 1024;

fn word(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn words(texts: &[&str]) -> AMQPValue {
    AMQPValue::FieldArray(texts.iter().map(|text| word(text)).collect::<Vec<_>>().into())
}

fn number(value: i64) -> AMQPValue {
    AMQPValue::LongLongInt(value)
}

fn with_headers<const N: usize>(headers: [(&str, AMQPValue); N]) -> BasicProperties {
    persistent().with_headers(arguments(headers))
}

fn header(delivery: &Delivery, name: &str) -> Option<AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name).cloned()
}

fn texts(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(text).collect()
}

/// Large bodies, each filled with its number.
fn large(numbers: Range<u32>) -> impl Iterator<Item = Vec<u8>> {
    numbers.map(|number| number.to_be_bytes().repeat(LARGE_BYTES / 4))
}

/// The number that a large body is filled with.
fn filling(delivery: &Delivery) -> u32 {
    let number = u32::from_be_bytes(*delivery.data.first_chunk().unwrap());
    assert!(large(number..number + 1).eq([&delivery.data[..]]), "body {number} is damaged");
    number
}

fn has_passed(since: Instant, ms: i64) -> bool {
    since.elapsed() >= Duration::from_millis(ms as u64)
}

/// Runs `scenario` on a broker with little memory, which it must stay within.
fn with_little_memory(scenario: impl FnOnce(&Client)) {
    let limit = MEMORY_LIMIT_BYTES.to_string();
    let broker = Broker::stopped().cores(2).flags(&["--memory-limit", &limit]).started();
    // A debug build's own code takes most of so low a limit.
    let idle_bytes = broker.peak_bytes();
    scenario(&broker.client());
    let growth_bytes = broker.peak_bytes() - idle_bytes;
    assert!(growth_bytes < MEMORY_LIMIT_BYTES, "it grew by {growth_bytes} bytes");
}

impl Broker {
    /// `kill -9`, and a start with another number of shards.
    fn crash(&mut self) -> Client {
        self.kill();
        self.restart(self.cores % 3 + 1);
        self.client()
    }
}

impl Client {
    fn declare<const N: usize>(&self, queue: &str, entries: [(&str, AMQPValue); N]) {
        self.queue_with(queue, QueueDeclareOptions::durable(), arguments(entries));
    }

    /// Declares `queue`, and the queue "dead" for its dead letters.
    fn declare_with_dead_letters<const N: usize>(
        &self,
        queue: &str,
        entries: [(&str, AMQPValue); N],
    ) {
        let mut entries = arguments(entries);
        entries.insert("x-dead-letter-exchange".into(), word(""));
        entries.insert("x-dead-letter-routing-key".into(), word("dead"));
        self.queue("dead");
        self.queue_with(queue, QueueDeclareOptions::durable(), entries);
    }

    fn try_exchange(&self, name: &str, kind: &str, entries: FieldTable) -> lapin::Result<()> {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let (channel, kind) = (wait(self.connection.create_channel())?, kind.into());
        wait(channel.exchange_declare(name.into(), ExchangeKind::Custom(kind), options, entries))
    }

    /// Declares an exchange, and a queue of the same name that is bound to it by that name.
    fn exchange_into_queue(&self, name: &str, kind: &str, entries: FieldTable) {
        self.try_exchange(name, kind, entries).unwrap();
        self.queue(name);
        self.bind(name, name, name);
    }

    fn consume_with(&self, queue: &str, prefetch: u16, entries: FieldTable) -> Consumer {
        wait(self.channel.basic_qos(prefetch, Default::default())).unwrap();
        wait(self.channel.basic_consume(queue.into(), "".into(), Default::default(), entries))
            .unwrap()
    }

    /// Waits for the consumer's next delivery, which stays unacked.
    fn next(&self, consumer: &mut Consumer) -> Delivery {
        self.take(consumer, 1).remove(0)
    }

    /// Takes and acks `count` deliveries, and keeps what `read` makes of each.
    fn read<T>(&self, mut from: Consumer, count: u32, read: impl Fn(&Delivery) -> T) -> Vec<T> {
        let deliveries = (0..count).map(|_| self.next(&mut from));
        deliveries.inspect(|delivery| self.ack(delivery)).map(|it| read(&it)).collect()
    }

    /// The numbers of the queue's next large messages.
    fn read_large(&self, queue: &str, count: u32) -> Vec<u32> {
        self.read(self.consume(queue, 64), count, filling)
    }

    fn reject(&self, delivery: &Delivery, requeue: bool) {
        wait(self.channel.basic_reject(delivery.delivery_tag, BasicRejectOptions { requeue }))
            .unwrap();
    }

    /// Waits until all that this client has done to the durable `queue` is on disk.
    fn sync(&self, queue: &str) {
        self.send(queue, "sync");
    }
}
