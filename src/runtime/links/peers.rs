//! The incarnations that a node has heard of, and which is each node's latest.

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use super::backlog::Entry;
use super::peer::Peer;
use super::{Channel, Message};
use crate::base::ids::{IdMap, IdSet, Incarnation, NodeId};

pub(super) struct Peers<M>(RwLock<Table<M>>);

struct Table<M> {
    /// None is ever removed, as its numbering must last for as long as it could call again.
    all: IdMap<Incarnation, Arc<Peer<M>>>,
    latest: IdMap<NodeId, Arc<Peer<M>>>,
    forgotten: IdSet<Incarnation>,
}

impl<M: Message> Peers<M> {
    pub(super) fn new(own: Incarnation) -> Self {
        let forgotten = IdSet::from_iter([own]);
        Self(Table { all: IdMap::default(), latest: IdMap::default(), forgotten }.into())
    }

    fn read(&self) -> RwLockReadGuard<'_, Table<M>> {
        self.0.read().expect("a panic ends the process")
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table<M>> {
        self.0.write().expect("a panic ends the process")
    }

    pub(super) fn get(&self, node: NodeId, incarnation: Incarnation) -> Arc<Peer<M>> {
        let new = || Peer::new(node, incarnation).into();
        self.write().all.entry(incarnation).or_insert_with(new).clone()
    }

    pub(super) fn send(&self, node: NodeId, channel: Channel, message: M) {
        if let Some(peer) = self.read().latest.get(&node) {
            peer.outbox(channel).push(Entry::BestEffort(message));
        }
    }

    pub(super) fn send_reliably(&self, node: NodeId, incarnation: Incarnation, message: M) {
        let table = self.read();
        match table.all.get(&incarnation) {
            _ if table.forgotten.contains(&incarnation) => {}
            Some(peer) => peer.outbox(Channel::Bulk).push(Entry::Reliable(message)),
            None => {
                drop(table);
                self.get(node, incarnation);
                self.send_reliably(node, incarnation, message);
            }
        }
    }

    pub(super) fn forget(&self, incarnation: Incarnation) {
        self.write().forgotten.insert(incarnation);
        let peer = self.read().all.get(&incarnation).cloned();
        if let Some(peer) = peer {
            peer.outbox(Channel::Bulk).drop_reliable();
        }
    }

    /// Makes `peer` its node's latest incarnation, unless another is still up.
    ///
    /// Incarnations are random, so only time orders them: one that answers a call made at
    /// `dialled_at` has outlived all of its node's that were known before.
    pub(super) fn promote(&self, peer: &Arc<Peer<M>>, dialled_at: Instant) -> bool {
        let is_rival = |it: &&Arc<Peer<M>>| it.node == peer.node && !Arc::ptr_eq(it, peer);
        let rivals: Vec<_> = self.read().all.values().filter(is_rival).cloned().collect();
        if rivals.iter().any(|rival| rival.is_up()) {
            return false;
        }
        self.write().latest.insert(peer.node, peer.clone());
        for rival in rivals.iter().filter(|rival| rival.known_since < dialled_at) {
            self.forget(rival.incarnation);
        }
        true
    }
}
