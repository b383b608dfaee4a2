//! Encrypted links between the nodes of a cluster, for messages of any one type.
//!
//! A node dials every other once for each [`Channel`], and sends only on those connections. The
//! other end answers with nothing but acknowledgements. Each end of a connection has a thread.

mod acceptor;
mod backlog;
mod dialler;
mod faults;
pub mod frame;
mod hello;
mod inbox;
mod lobby;
mod outbox;
mod peer;
mod peers;
mod pen;
mod reader;
mod status;
#[cfg(test)]
mod tests;
mod wire;
mod writer;

use std::collections::HashSet;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::dialler::Dialler;
pub use self::faults::Fault;
use self::faults::FaultLog;
use self::peers::Peers;
use crate::base::ids::{Incarnation, NodeId};
use crate::tls::SharedKey;

/// A connection is broken once it has been silent for this long. A handshake has as long in all.
const SILENCE_MAX: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// The `HOST:PORT` on which others reach the node.
    pub address: String,
    pub node: NodeId,
    pub incarnation: Incarnation,
}

/// Each has a connection of its own, so that votes and heartbeats never wait behind messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    Control,
    Bulk,
}

#[derive(Debug, PartialEq)]
pub enum Event<M> {
    /// Both channels to the peer are open, and every connection with it that broke is back.
    Up(Identity),
    /// A connection with the peer has broken. With `is_dead`, which may follow a `Down` without,
    /// its address refuses connections or has another process behind it.
    Down { node: NodeId, incarnation: Incarnation, is_dead: bool },
    /// May come before `Up` and after `Down`, as the peer's connections are not ours.
    Received { node: NodeId, incarnation: Incarnation, message: M },
}

/// A node's links, which close when this is dropped. What a node sends to itself is dropped.
pub struct Links<M>(Arc<Shared<M>>);

/// What the threads of a node's links have in common.
struct Shared<M> {
    own: Identity,
    listener: TcpListener,
    key: SharedKey,
    message_max_bytes: usize,
    deliver: Box<dyn Fn(Event<M>) + Send + Sync>,
    peers: Peers<M>,
    dialled: Mutex<HashSet<String>>,
    faults: FaultLog,
    is_closed: AtomicBool,
}

trait Message: Serialize + DeserializeOwned + Send + 'static {}

impl<M: Serialize + DeserializeOwned + Send + 'static> Message for M {}

impl<M: Serialize + DeserializeOwned + Send + 'static> Links<M> {
    /// `deliver` is called on the links' threads and may use the links. While it blocks, its
    /// connection is silent.
    pub fn start(
        own: Identity,
        listener: TcpListener,
        key: &[u8],
        message_max_bytes: usize,
        deliver: impl Fn(Event<M>) + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        listener.set_nonblocking(false)?;
        let shared = Arc::new(Shared {
            peers: Peers::new(own.incarnation),
            own,
            listener,
            key: SharedKey::derive(key)?,
            message_max_bytes: message_max_bytes.min(u32::MAX as usize),
            deliver: Box::new(deliver),
            dialled: Mutex::default(),
            faults: FaultLog::default(),
            is_closed: AtomicBool::new(false),
        });
        let links = Arc::new(Self(shared.clone()));
        thread::Builder::new().name("link-accept".into()).spawn(move || acceptor::run(&shared))?;
        Ok(links)
    }

    /// Keeps dialling `address` for ever. A peer that dials in is dialled back without this.
    pub fn dial(&self, address: &str) {
        Dialler::start(&self.0, address);
    }

    /// In order, but dropped while the link is down or when it breaks. Never blocks.
    pub fn send(&self, node: NodeId, channel: Channel, message: M) {
        self.0.peers.send(node, channel, message);
    }

    /// On [`Channel::Bulk`], once and in order however often the link breaks. It is kept until the
    /// node is seen with a later incarnation, or this one is forgotten. Never blocks.
    pub fn send_reliably(&self, node: NodeId, incarnation: Incarnation, message: M) {
        self.0.peers.send_reliably(node, incarnation, message);
    }

    /// Drops what is kept for `incarnation`, and what is sent reliably to it later.
    pub fn forget(&self, incarnation: Incarnation) {
        self.0.peers.forget(incarnation);
    }
}

impl<M> Drop for Links<M> {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::Relaxed);
        // This ends the wait in `accept`. The other threads wake by themselves.
        _ = shutdown(&self.0.listener, Shutdown::Both);
    }
}

impl<M> Shared<M> {
    fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
