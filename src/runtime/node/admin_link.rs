//! The admin thread's end of the links to other nodes.

use bytes::Bytes;
use tokio::sync::{Mutex, mpsc};

use super::NodeLinks;
use crate::base::ids::NodeId;
use crate::base::limits::PEER_PACKETS_MAX;
use crate::command::cluster::{Packet, Route};

pub(super) type Inbox = mpsc::Sender<(NodeId, Bytes)>;

/// A packet is lost if its link is down, or if its receiver has too many waiting.
pub struct AdminLink {
    links: NodeLinks,
    received: Mutex<mpsc::Receiver<(NodeId, Bytes)>>,
}

impl AdminLink {
    /// `start` opens the links, which put what they receive into the inbox.
    pub(super) fn open(
        start: impl FnOnce(Inbox) -> anyhow::Result<NodeLinks>,
    ) -> anyhow::Result<(Self, NodeLinks)> {
        let (inbox, received) = mpsc::channel(PEER_PACKETS_MAX);
        let links = start(inbox)?;
        Ok((Self { links: links.clone(), received: received.into() }, links))
    }

    pub fn send(&self, node: NodeId, packet: Bytes) {
        self.links.send(Route::Bulk(node), Packet::Admin(packet));
    }

    pub async fn receive(&self) -> Option<(NodeId, Bytes)> {
        self.received.lock().await.recv().await
    }
}
