//! What is known of a message before its body has been read.

use serde::{Deserialize, Serialize};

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
    /// Encoded, as they came.
    pub properties: Vec<u8>,
}
