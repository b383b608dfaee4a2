//! The admin thread's end of the links to other nodes.

use bytes::Bytes;
use tokio::sync::{Mutex, mpsc};

use super::NodeLinks;
use crate::base::ids::NodeId;
use crate::command::cluster::{Packet, Route};

/// A packet is lost if its link is down, or if its receiver has too many waiting.
pub struct AdminLink {
    links: NodeLinks,
    received: Mutex<mpsc::Receiver<(NodeId, Bytes)>>,
}

impl AdminLink {
    pub(super) fn new(links: NodeLinks, received: mpsc::Receiver<(NodeId, Bytes)>) -> Self {
        Self { links, received: received.into() }
    }

    pub fn send(&self, node: NodeId, packet: Bytes) {
        self.links.send(Route::Bulk(node), Packet::Admin(packet));
    }

    pub async fn receive(&self) -> Option<(NodeId, Bytes)> {
        self.received.lock().await.recv().await
    }
}
