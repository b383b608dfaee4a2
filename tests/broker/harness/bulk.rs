//! Making and filling a topology quickly, through the raw client.

use std::ops::RangeInclusive;

use leveret::message::{Properties, TableBuf};
use leveret::protocol::amqp091::codec::method::*;

use super::Raw;

/// The broker takes one request of a channel at a time, so requests in bulk are spread over these.
const BULK_CHANNELS: RangeInclusive<u16> = 2..=129;

/// A close's code and text.
pub type Refusal = (u16, String);

pub fn encoded(channel: u16, method: impl Encode) -> Vec<u8> {
    let mut frame = Vec::new();
    method.encode(channel, &mut frame);
    frame
}

impl Raw {
    /// Reads a method, and fails if it is a close.
    pub fn outcome(&mut self) -> Result<(), Refusal> {
        match self.method() {
            Method::ConnectionClose(ConnectionClose { reply_code, reply_text, .. })
            | Method::ChannelClose(ChannelClose { reply_code, reply_text, .. }) => {
                Err((reply_code, String::from_utf8_lossy(reply_text).into_owned()))
            }
            _ => Ok(()),
        }
    }

    /// Sends a method on channel 1, and reads the answer.
    pub fn attempt(&mut self, method: impl Encode) -> Result<(), Refusal> {
        self.send(1, method);
        self.outcome()
    }

    #[track_caller]
    pub fn must(&mut self, method: impl Encode) {
        self.attempt(method).unwrap();
    }

    /// Declares a durable queue.
    #[track_caller]
    pub fn queue(&mut self, name: &str, arguments: &TableBuf) {
        let (queue, arguments) = (name.as_bytes(), arguments.as_table());
        self.must(QueueDeclare { queue, durable: true, arguments, ..Default::default() });
    }

    #[track_caller]
    pub fn exchange(&mut self, name: &str, kind: &str) {
        let (exchange, kind) = (name.as_bytes(), kind.as_bytes());
        self.must(ExchangeDeclare { exchange, kind, durable: true, ..Default::default() });
    }

    #[track_caller]
    pub fn bind(&mut self, queue: &str, exchange: &str, key: &str) {
        let [queue, exchange, routing_key] = [queue, exchange, key].map(str::as_bytes);
        self.must(QueueBind { queue, exchange, routing_key, ..Default::default() });
    }

    /// How many messages are ready. No delivery may be on its way to this client.
    pub fn ready(&mut self, queue: &str) -> usize {
        let declare = QueueDeclare { queue: queue.as_bytes(), passive: true, ..Default::default() };
        match self.call(1, declare) {
            Method::QueueDeclareOk(it) => it.message_count as usize,
            other => panic!("{other:?}"),
        }
    }

    /// Publishes so many small transient messages.
    pub fn flood(&mut self, exchange: &str, key: &str, count: usize) {
        let one = Self::publish_frames(exchange, key, Properties::default(), b"sixteen bytes...");
        let many = one.repeat(count.min(4096));
        (0..count / 4096).for_each(|_| self.write(&many));
        self.write(&one.repeat(count % 4096));
    }

    pub fn open_channels(&mut self, numbers: RangeInclusive<u16>) -> Result<(), Refusal> {
        let frames: Vec<_> = numbers.map(|number| encoded(number, ChannelOpen {})).collect();
        self.write(&frames.concat());
        frames.iter().try_for_each(|_| self.outcome())
    }

    /// Readies it for [`Raw::bulk`].
    pub fn for_bulk(mut self) -> Self {
        self.open_channels(BULK_CHANNELS).unwrap();
        self
    }

    /// Makes `count` requests, each from its index and its channel. A refusal ends them, and comes
    /// with the number of those granted.
    pub fn bulk(
        &mut self,
        count: usize,
        request: impl Fn(usize, u16) -> Vec<u8>,
    ) -> Result<(), (usize, Refusal)> {
        for first in (0..count).step_by(BULK_CHANNELS.len()) {
            let frames: Vec<_> =
                (first..count).zip(BULK_CHANNELS).map(|(index, on)| request(index, on)).collect();
            self.write(&frames.concat());
            (first..first + frames.len())
                .try_for_each(|index| self.outcome().map_err(|refusal| (index, refusal)))?;
        }
        Ok(())
    }

    /// Declares `q0`, `q1` and so on, like `model`.
    pub fn queues(&mut self, count: usize, model: QueueDeclare) -> Result<(), (usize, Refusal)> {
        self.bulk(count, |index, channel| {
            encoded(channel, QueueDeclare { queue: format!("q{index}").as_bytes(), ..model })
        })
    }

    /// Binds an exchange to the queue and key that `ends` gives for each index.
    pub fn bindings(
        &mut self,
        count: usize,
        exchange: &str,
        ends: impl Fn(usize) -> (String, String),
    ) -> Result<(), (usize, Refusal)> {
        self.bulk(count, |index, channel| {
            let (queue, key) = ends(index);
            let [queue, exchange, routing_key] = [&queue, exchange, &key].map(str::as_bytes);
            encoded(channel, QueueBind { queue, exchange, routing_key, ..Default::default() })
        })
    }
}
