//! Envelope from other threads, and the topology changes that it may have to wait for.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Shard;
use crate::base::ids::Version;
use crate::base::limits::TURN_CHANGE_BYTES;
use crate::command::{Command, Envelope, ToCatalog};
use crate::connection::Connection;
use crate::topology::{Change, Entity};

#[derive(Default)]
pub(super) struct Inbox {
    applied: Version,
    /// The changes of the versions after that.
    changes: VecDeque<Arc<[Change]>>,
    /// Whether those that it has applied have changed a permission or a limit.
    has_changed_rights: bool,
    /// The same for a queue's consumer timeout.
    has_changed_timeouts: bool,
    /// In the order of arrival. One that waits holds up those behind it, which keeps their order.
    envelopes: VecDeque<(Version, Vec<Command>)>,
}

impl Inbox {
    pub(super) fn has_work(&self) -> bool {
        !self.changes.is_empty()
            || self.envelopes.front().is_some_and(|(version, _)| *version <= self.applied)
    }

    pub(super) fn version_in_use(&self) -> Version {
        self.applied
    }
}

impl Shard {
    pub fn receive(&mut self, mail: Envelope) {
        match mail {
            Envelope::Commands { version, commands } => {
                self.inbox.envelopes.push_back((version, commands))
            }
            Envelope::Changes(changes) => self.inbox.changes.push_back(changes),
        }
    }

    pub(super) fn open_mail(&mut self) {
        let (before, mut spent_bytes) = (self.inbox.applied, 0);
        while let Some(changes) =
            self.inbox.changes.pop_front_if(|_| spent_bytes < TURN_CHANGE_BYTES)
        {
            for change in changes.iter() {
                self.apply(change);
                spent_bytes += change.weight_bytes();
            }
            self.inbox.applied.0 += 1;
        }
        if std::mem::take(&mut self.inbox.has_changed_rights) {
            self.visit_clients(Connection::review);
        }
        // A policy over many queues comes in many versions, and one visit does for all.
        if self.inbox.changes.is_empty() && std::mem::take(&mut self.inbox.has_changed_timeouts) {
            self.visit_clients(Connection::retime);
        }
        let applied = self.inbox.applied;
        // The catalog waits only for shards other than the asker's.
        if applied > before && self.cx.settings.shards > 1 {
            self.cx.outbox.catalog.push(ToCatalog::Applied(self.cx.outbox.shard(), applied));
        }
        while let Some((_, commands)) =
            self.inbox.envelopes.pop_front_if(|(version, _)| *version <= applied)
        {
            self.cx.outbox.local.extend(commands);
        }
    }

    pub(super) fn apply(&mut self, change: &Change) {
        self.cx.routing.apply(change);
        self.apply_to_queues(change);
        match change {
            Change::Remove(Entity::Exchange(def)) => {
                self.cx.exchange_counts.remove(&def.id);
                self.cx.unroutable.forget(def.id);
            }
            Change::Remove(Entity::User(_) | Entity::Vhost(_)) => {
                self.visit_clients(Connection::close_if_orphaned)
            }
            Change::Remove(Entity::Permission(_))
            | Change::Replace {
                new: Entity::User(_) | Entity::Vhost(_) | Entity::Permission(_),
                ..
            } => self.inbox.has_changed_rights = true,
            Change::Replace { old: Entity::Queue(old), new: Entity::Queue(new) } => {
                self.inbox.has_changed_timeouts |=
                    old.settings.consumer_timeout_ms != new.settings.consumer_timeout_ms;
            }
            _ => {}
        }
    }
}
