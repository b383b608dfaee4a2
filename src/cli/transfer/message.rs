//! What is known of a message before its body has been read, and where messages come from.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::protocol::amqp091::codec::method::BasicAck;

/// The facts for which a broker may refuse one message and accept another.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct MessageFacts {
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub user_id: Option<Vec<u8>>,
    pub body_bytes: u64,
}

pub(super) struct SourceDelivery {
    pub tag: u64,
    pub is_redelivered: bool,
    pub facts: MessageFacts,
    /// Encoded, as they were published.
    pub properties: Vec<u8>,
}

/// Messages on their way to the target: from the source queue, or from a spool.
pub(super) trait Deliveries {
    /// The tags ascend. Returns `None` when there are no more, which is soon after a cancel.
    fn next_delivery(&mut self) -> Result<Option<SourceDelivery>>;
    /// The next part of the last delivery's body, or `None` after its end.
    fn next_body_part(&mut self) -> Result<Option<&[u8]>>;
    fn cancel(&mut self);
    fn ack(&mut self, acks: Vec<BasicAck>) -> Result<()>;
}
