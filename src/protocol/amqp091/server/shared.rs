//! What a connection shares with its channels.

use super::handshake::Negotiated;
use super::output::Output;
use crate::base::ids::{ConnectionAddr, ConsumerId};
use crate::base::peer::Peer;
use crate::session::Client;

pub(super) struct Shared {
    pub peer: Peer,
    pub negotiated: Negotiated,
    pub client: Client,
    pub output: Output,
    /// The channels that have confirms to send at the next flush.
    pub confirms_due: Vec<u16>,
    /// Each is refilled once the socket has taken all output.
    pub low_windows: Vec<LowWindow>,
}

/// A consumer that has used a good part of its window.
#[derive(Clone, Copy)]
pub(super) struct LowWindow {
    pub channel: u16,
    pub consumer: ConsumerId,
}

impl Shared {
    pub(super) fn new(addr: ConnectionAddr, peer: Peer) -> Self {
        let (negotiated, output, confirms_due, low_windows) = Default::default();
        let client = Client::connected(addr, &peer);
        Self { peer, negotiated, client, output, confirms_due, low_windows }
    }

    /// Whether the client has so many replies unread that its next request must wait.
    #[inline]
    pub(super) fn is_behind_in_reading(&self) -> bool {
        self.output.unsent_reply_bytes() > self.client.footprint.unsent_max_bytes()
    }
}
