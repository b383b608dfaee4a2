//! Whether two streams begin with the same messages, so that a copy can go on where it stopped.

use anyhow::Result;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use super::message::{Deliveries, SourceDelivery};
use super::pipeline::BATCH_MAX;
use crate::message::{Properties, Value};
use crate::protocol::amqp091::codec::method::BasicAck;

#[derive(PartialEq, Eq)]
pub(super) struct StreamPrefix {
    pub count: u64,
    /// Of the bodies and of each [`identity`].
    checksum: u128,
}

/// A hash of what tells messages with one body apart, and that no broker converts: the key, the ids,
/// the timestamp, and the texts and integers in headers. It does not depend on the order of the
/// headers, nor on those that a broker may add.
fn identity(delivery: &SourceDelivery) -> u64 {
    let Properties { message_id, correlation_id, timestamp, headers, .. } =
        Properties::decode(&delivery.properties).unwrap_or_default();
    let timestamp = timestamp.unwrap_or_default().to_le_bytes();
    let parts =
        [Some(&delivery.facts.routing_key[..]), message_id, correlation_id, Some(&timestamp)];
    let hash = parts.iter().fold(0, |hash, it| xxh3_64_with_seed(it.unwrap_or_default(), hash));
    let own = headers.unwrap_or_default().iter().filter(|(name, _)| !name.starts_with(b"x-"));
    let hashes = own.filter_map(|(name, value)| match value {
        Value::String(text) => Some(xxh3_64_with_seed(text, xxh3_64(name))),
        _ => Some(xxh3_64_with_seed(&value.as_integer()?.to_le_bytes(), xxh3_64(name))),
    });
    hashes.fold(hash, u64::wrapping_add)
}

impl StreamPrefix {
    /// Reads `count_max` messages, or all that come.
    pub(super) fn read(stream: &mut impl Deliveries, count_max: u64) -> Result<Self> {
        let (mut count, mut checksum) = (0, Xxh3::new());
        while count < count_max
            && let Some(delivery) = stream.next_delivery()?
        {
            checksum.update(&delivery.facts.body_bytes.to_le_bytes());
            checksum.update(&identity(&delivery).to_le_bytes());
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::transfer::message::MessageFacts;
    use crate::message::TableBuf;

    fn of(key: &str, published: Properties) -> u64 {
        let facts = MessageFacts { routing_key: key.into(), ..Default::default() };
        let mut properties = Vec::new();
        published.encode(&mut properties);
        identity(&SourceDelivery { tag: 1, is_redelivered: false, facts, properties })
    }

    fn of_headers(entries: &[(&str, Value)]) -> u64 {
        let headers = entries.iter().fold(TableBuf::default(), |all, it| all.with(it.0, it.1));
        of("", Properties { headers: Some(headers.as_table()), ..Default::default() })
    }

    #[test]
    fn messages_differ_by_their_key_ids_timestamp_and_headers() {
        let plain = Properties::default();
        let all = [
            of("", plain),
            of("a", plain),
            of("", Properties { message_id: Some(b"a"), ..plain }),
            of("", Properties { correlation_id: Some(b"a"), ..plain }),
            of("", Properties { timestamp: Some(1), ..plain }),
            of_headers(&[("a", "bc".into())]),
            of_headers(&[("ab", "c".into())]),
            of_headers(&[("a", Value::I32(1))]),
            of_headers(&[("a", Value::I32(2))]),
        ];
        assert_eq!(std::collections::BTreeSet::from(all).len(), all.len());
    }

    #[test]
    fn what_a_broker_converts_makes_no_difference() {
        let (text, list) = (("a", "b".into()), ("list", Value::Array(Default::default())));
        assert_eq!(
            of_headers(&[text, ("n", Value::U8(1)), list]),
            of_headers(&[("n", Value::I64(1)), ("x-added", "c".into()), text])
        );
    }
}
