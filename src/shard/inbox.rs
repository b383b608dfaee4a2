//! Envelopes from other threads, and the topology changes that they may have to wait for.
//!
//! Say shard 0 has applied version 8, which adds a queue of shard 1, and routes a publish to it. If
//! the envelope arrives while shard 1 is at version 7, it waits here until 8 has been applied.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::ids::Version;
use crate::base::limits::TURN_CHANGE_BYTES;
use crate::command::outbox::Outbox;
use crate::command::{Command, Envelope, ToCatalog};
use crate::session::Context;
use crate::topology::Change;

#[derive(Default)]
pub(super) struct Inbox {
    applied: Version,
    /// In a cluster, other nodes wait for it.
    pub must_report: bool,
    /// The changes of the versions after that.
    changes: VecDeque<Arc<[Change]>>,
    /// In the order of arrival. One that waits holds up those behind it, which keeps their order.
    envelopes: VecDeque<(Version, Vec<Command>)>,
}

impl Inbox {
    pub(super) fn receive(&mut self, envelope: Envelope) {
        match envelope {
            Envelope::Commands { version, commands } => {
                self.envelopes.push_back((version, commands))
            }
            Envelope::Changes(changes) => self.changes.push_back(changes),
            Envelope::Cluster(_) => unreachable!("only a shard in a cluster gets news of one"),
        }
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub(super) fn has_due_commands(&self) -> bool {
        self.envelopes.front().is_some_and(|(version, _)| *version <= self.applied)
    }

    pub(super) fn applied_version(&self) -> Version {
        self.applied
    }

    /// Takes as many versions as one turn has time for. The shard must apply them at once.
    pub(super) fn take_changes(&mut self, cx: &mut Context) -> Vec<Arc<[Change]>> {
        let (mut versions, mut spent_bytes) = (Vec::new(), 0);
        while let Some(changes) = self.changes.pop_front_if(|_| spent_bytes < TURN_CHANGE_BYTES) {
            spent_bytes += changes.iter().map(Change::weight_bytes).sum::<usize>();
            self.applied.0 += 1;
            versions.push(changes);
        }
        // With one shard the catalog waits for no report, as its reply travels behind the changes.
        if cx.settings.shards > 1 || self.must_report {
            cx.outbox.to_catalog(ToCatalog::Applied(cx.outbox.shard(), self.applied));
        }
        versions
    }

    pub(super) fn release_commands(&mut self, outbox: &mut Outbox) {
        while let Some((_, commands)) =
            self.envelopes.pop_front_if(|(version, _)| *version <= self.applied)
        {
            outbox.receive(commands);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::ToShard;
    use crate::session::tests::context;

    #[test]
    fn commands_wait_for_their_senders_version_and_keep_their_order() {
        let (mut inbox, cx) = (Inbox::default(), &mut context());
        for (version, command) in [(1, ToShard::Stop), (0, ToShard::Quiesced)] {
            inbox.receive(Envelope::Commands {
                version: Version(version),
                commands: vec![Command::Shard(command)],
            });
        }
        inbox.release_commands(&mut cx.outbox);
        assert!(!inbox.has_due_commands() && !cx.outbox.has_local());
        inbox.receive(Envelope::Changes([].into()));
        inbox.take_changes(cx);
        inbox.release_commands(&mut cx.outbox);
        let released = Vec::from_iter(std::iter::from_fn(|| cx.outbox.next_local()));
        assert!(matches!(
            released[..],
            [Command::Shard(ToShard::Stop), Command::Shard(ToShard::Quiesced)]
        ));
    }
}
