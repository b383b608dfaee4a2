//! Which kinds of message the target has accepted so far.
//!
//! A broker refuses a message by closing the channel, and the confirms that it still owes are then
//! lost, so those messages would be moved twice. A message of a new kind is therefore sent alone.

use hashbrown::HashSet;

use super::message::MessageFacts;

/// Each new kind costs two round trips, so a queue in which every key differs would move slowly
/// without a bound. It is above a batch, so that the next try sends the refused message alone.
const KINDS_MAX: usize = 1000;

#[derive(Default)]
pub(super) struct AcceptedKinds {
    kinds: HashSet<Kind>,
    largest_bytes: u64,
    largest_property_bytes: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct Kind {
    exchange: Vec<u8>,
    routing_key: Vec<u8>,
    user_id: Option<Vec<u8>>,
}

impl AcceptedKinds {
    /// Notes a message, and returns whether it differs from those before it.
    pub(super) fn insert(&mut self, facts: &MessageFacts, property_bytes: usize) -> bool {
        let is_largest =
            facts.body_bytes > self.largest_bytes || property_bytes > self.largest_property_bytes;
        self.largest_property_bytes = self.largest_property_bytes.max(property_bytes);
        self.largest_bytes = self.largest_bytes.max(facts.body_bytes);
        let MessageFacts { exchange, routing_key, user_id, .. } = facts.clone();
        let kind = Kind { exchange, routing_key, user_id };
        self.kinds.len() < KINDS_MAX && self.kinds.insert(kind) || is_largest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_is_new_by_its_user_or_by_a_larger_size() {
        let mut accepted = AcceptedKinds::default();
        let sized = |body_bytes| MessageFacts { body_bytes, ..Default::default() };
        assert_eq!(
            [5, 5, 3, 6].map(|it| accepted.insert(&sized(it), 0)),
            [true, false, false, true]
        );
        assert!(accepted.insert(&MessageFacts { user_id: Some(b"ann".into()), ..sized(1) }, 0));
        assert_eq!([9, 9, 2].map(|it| accepted.insert(&sized(1), it)), [true, false, false]);
    }
}
