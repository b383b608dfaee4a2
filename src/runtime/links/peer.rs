//! All that is kept for one incarnation of another node.

use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use super::inbox::Inbox;
use super::outbox::Outbox;
use super::status::{Change, Status};
use super::{Channel, Event, Identity, Message, Shared, lock};
use crate::base::ids::{Incarnation, NodeId};

pub(super) struct Peer<M> {
    pub node: NodeId,
    pub incarnation: Incarnation,
    /// Its process had started by then.
    pub known_since: Instant,
    /// From the first hello that it answered a dialler with.
    identity: OnceLock<Identity>,
    status: Mutex<Status>,
    /// By channel.
    outboxes: [Outbox<M>; 2],
    inboxes: [Mutex<Inbox>; 2],
}

impl<M: Message> Peer<M> {
    pub(super) fn new(node: NodeId, incarnation: Incarnation) -> Self {
        Self {
            node,
            incarnation,
            known_since: Instant::now(),
            identity: OnceLock::new(),
            status: Mutex::default(),
            outboxes: [Outbox::new(), Outbox::new()],
            inboxes: Default::default(),
        }
    }

    pub(super) fn introduce(&self, identity: Identity) {
        self.identity.get_or_init(|| identity);
    }

    pub(super) fn outbox(&self, channel: Channel) -> &Outbox<M> {
        &self.outboxes[channel as usize]
    }

    /// It is held while messages are delivered, so that a new connection cannot overtake the old.
    pub(super) fn inbox(&self, channel: Channel) -> MutexGuard<'_, Inbox> {
        lock(&self.inboxes[channel as usize])
    }

    pub(super) fn is_up(&self) -> bool {
        lock(&self.status).is_up()
    }

    /// Delivers the change under the lock, so that events come in the order of their causes.
    pub(super) fn update(
        &self,
        shared: &Shared<M>,
        update: impl FnOnce(&mut Status) -> Option<Change>,
    ) {
        let mut status = lock(&self.status);
        let Some(change) = update(&mut status) else { return };
        let Self { node, incarnation, .. } = *self;
        (shared.deliver)(match change {
            Change::Up => Event::Up(self.identity.get().expect("it has been dialled").clone()),
            _ => Event::Down { node, incarnation, is_dead: change == Change::Dead },
        });
    }
}
