//! Whether two streams begin with the same messages, so that a copy can go on where it stopped.

use anyhow::Result;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::message::Deliveries;
use super::pipeline::BATCH_MAX;
use crate::message::{Properties, Value};
use crate::protocol::amqp091::codec::method::BasicAck;

#[derive(PartialEq, Eq)]
pub(super) struct StreamPrefix {
    pub count: u64,
    /// Of the bodies, the ids and the texts in headers. Brokers convert the other properties.
    checksum: u128,
}

/// It does not depend on the order of the headers, nor on those that a broker adds.
fn identity(properties: &[u8]) -> u64 {
    let Properties { message_id, headers, .. } = Properties::decode(properties).unwrap_or_default();
    let texts = headers.unwrap_or_default().iter().filter_map(|(name, value)| match value {
        Value::String(text) if !name.starts_with(b"x-") => Some(xxh3_64(&[name, text].concat())),
        _ => None,
    });
    texts.fold(xxh3_64(message_id.unwrap_or_default()), u64::wrapping_add)
}

impl StreamPrefix {
    /// Reads `count_max` messages, or all that come.
    pub(super) fn read(stream: &mut impl Deliveries, count_max: u64) -> Result<Self> {
        let (mut count, mut checksum) = (0, Xxh3::new());
        while count < count_max
            && let Some(delivery) = stream.next_delivery()?
        {
            checksum.update(&delivery.facts.body_bytes.to_le_bytes());
            checksum.update(&identity(&delivery.properties).to_le_bytes());
            while let Some(part) = stream.next_body_part()? {
                checksum.update(part);
            }
            count += 1;
            if count % u64::from(BATCH_MAX) == 0 || count == count_max {
                stream.ack(vec![BasicAck { delivery_tag: delivery.tag, multiple: true }])?;
            }
        }
        Ok(Self { count, checksum: checksum.digest128() })
    }
}
