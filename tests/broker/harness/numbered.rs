//! Messages in bulk, each of which tells its number, through the raw client.

use std::io::Write;
use std::ops::Range;

use leveret::message::Properties;
use leveret::protocol::amqp091::codec::method::*;

use super::{Broker, Raw};

/// The number of a body that a [`Feed`] made. It must be intact.
pub fn number_of(body: &[u8]) -> u64 {
    let number = u64::from_be_bytes(*body.first_chunk().unwrap());
    assert!(body == numbered(number, body.len()), "message {number} is corrupt");
    number
}

fn numbered(number: u64, bytes: usize) -> Vec<u8> {
    let mut body = number.to_be_bytes().repeat(bytes.div_ceil(8));
    body.truncate(bytes);
    body
}

/// A publisher of numbered messages, in confirm mode.
pub struct Feed {
    pub raw: Raw,
    pub exchange: String,
    pub key: String,
    pub is_persistent: bool,
    pub body_bytes: usize,
    sent: u64,
    confirmed: u64,
}

impl Feed {
    /// Of persistent messages, straight to a queue.
    pub fn to(broker: &Broker, queue: &str, body_bytes: usize) -> Self {
        let mut raw = broker.raw();
        raw.call(1, ConfirmSelect::default());
        let (exchange, key) = (String::new(), queue.into());
        Self { raw, exchange, key, is_persistent: true, body_bytes, sent: 0, confirmed: 0 }
    }

    pub fn through(broker: &Broker, exchange: &str, body_bytes: usize) -> Self {
        Self { exchange: exchange.into(), ..Self::to(broker, "", body_bytes) }
    }

    pub fn persistent(self, is_persistent: bool) -> Self {
        Self { is_persistent, ..self }
    }

    /// Publishes a megabyte at a time, and waits for the confirms.
    pub fn publish(&mut self, numbers: Range<u64>) {
        let step = ((1 << 20) / (self.body_bytes + 64)).max(1);
        for start in numbers.clone().step_by(step) {
            self.send(start..numbers.end.min(start + step as u64)).expect("the broker hung up");
            while self.unconfirmed() > 0 {
                self.read_confirm().expect("the broker hung up");
            }
        }
    }

    /// `None` once the broker has hung up.
    pub fn send(&mut self, numbers: Range<u64>) -> Option<()> {
        let delivery_mode = self.is_persistent.then_some(Properties::PERSISTENT);
        let properties = Properties { delivery_mode, ..Default::default() };
        let mut frames = Vec::new();
        for number in numbers {
            let body = numbered(number, self.body_bytes);
            frames.append(&mut Raw::publish_frames(&self.exchange, &self.key, properties, &body));
            self.sent += 1;
        }
        self.raw.socket().write_all(&frames).ok()
    }

    /// Reads a confirm, or a notice. Returns whether that says that the connection is blocked.
    pub fn read_confirm(&mut self) -> Option<bool> {
        match self.raw.try_method()? {
            Method::BasicAck(BasicAck { delivery_tag, multiple }) => {
                assert!(multiple || delivery_tag == self.confirmed + 1, "a confirm out of turn");
                self.confirmed = delivery_tag;
            }
            Method::ConnectionBlocked(_) => return Some(true),
            Method::ConnectionUnblocked(_) => {}
            other => panic!("expected a confirm, got {other:?}"),
        }
        Some(false)
    }

    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    pub fn unconfirmed(&self) -> u64 {
        self.sent - self.confirmed
    }
}

impl Broker {
    /// Takes and acks all that a queue holds. Returns each message's number and redelivered flag.
    pub fn drain_numbered(&self, queue: &str) -> Vec<(u64, bool)> {
        let mut raw = self.raw();
        let declare = QueueDeclare { queue: queue.as_bytes(), passive: true, ..Default::default() };
        let count = match raw.call(1, declare) {
            Method::QueueDeclareOk(it) => u64::from(it.message_count),
            other => panic!("{other:?}"),
        };
        raw.consume(queue, false);
        let take = |tag: u64| {
            let delivered = raw.delivery();
            if tag.is_multiple_of(64) || tag == count {
                raw.send(1, BasicAck { delivery_tag: tag, multiple: true });
            }
            (number_of(&delivered.body), delivered.redelivered)
        };
        let taken = (1..=count).map(take).collect();
        assert!(matches!(raw.call(1, ChannelClose::default()), Method::ChannelCloseOk(_)));
        taken
    }

    /// Drains a queue, which must hold exactly these messages, in order.
    #[track_caller]
    pub fn expect_numbered(&self, queue: &str, numbers: impl IntoIterator<Item = u64>) {
        let taken: Vec<_> = self.drain_numbered(queue).into_iter().map(|it| it.0).collect();
        let expected: Vec<_> = numbers.into_iter().collect();
        let same = taken.iter().zip(&expected).take_while(|(a, b)| a == b).count();
        let (got, wanted) = (taken.get(same), expected.get(same));
        assert_eq!(got, wanted, "at place {same} of {} in {queue}", taken.len());
    }
}
