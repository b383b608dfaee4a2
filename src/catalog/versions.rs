//! The numbered versions of the topology, and the replies that wait for shards to apply them.
//!
//! Say a client on shard 0 of three binds a queue, which makes version 7. Every shard is sent that
//! version. The reply is sent once shards 1 and 2 have reported version 7, so after `bind-ok` a
//! publish on any shard finds the binding. Shard 0 need not report, because the reply's envelope
//! carries the version, and a shard opens no envelope before it has applied that version.

use std::collections::VecDeque;
use std::sync::Arc;

use super::reply::Reply;
use crate::base::ids::{ShardId, Version};
use crate::base::limits::TURN_CHANGE_BYTES;
use crate::command::Envelope;
use crate::topology::Change;

pub(super) struct Versions {
    latest: Version,
    /// By shard, the last version that it has reported. None is ahead of `latest`.
    applied: Vec<Version>,
    /// Each reply with the version that it waits for, in ascending order.
    waiting: VecDeque<(Version, Reply)>,
}

impl Versions {
    pub(super) fn new(shards: u16) -> Self {
        let applied = vec![Version(0); shards.into()];
        Self { latest: Version(0), applied, waiting: VecDeque::new() }
    }

    /// Sends the changes to every shard, as one version or several.
    pub(super) fn broadcast(
        &mut self,
        changes: Vec<Change>,
        send: &mut impl FnMut(ShardId, Envelope),
    ) {
        for changes in split_into_versions(changes) {
            self.latest.0 += 1;
            for shard in 0..self.applied.len() as u16 {
                send(ShardId(shard), Envelope::Changes(changes.clone()));
            }
        }
    }

    pub(super) fn latest(&self) -> Version {
        self.latest
    }

    pub(super) fn is_applied(&self, version: Version) -> bool {
        self.applied.iter().all(|&applied| applied >= version)
    }

    pub(super) fn note_applied(&mut self, shard: ShardId, version: Version) {
        assert!(version <= self.latest, "{shard:?} has applied a version that was never sent");
        self.applied[shard.index()] = version;
    }

    /// Keeps replies until the shards have applied all that has been broadcast so far.
    pub(super) fn hold(&mut self, replies: impl IntoIterator<Item = Reply>) {
        self.waiting.extend(replies.into_iter().map(|reply| (self.latest, reply)));
    }

    pub(super) fn send_due_replies(&mut self, send: &mut impl FnMut(ShardId, Envelope)) {
        while let Some((version, reply)) = self.waiting.pop_front_if(|(version, reply)| {
            let mut shards = self.applied.iter().enumerate();
            shards.all(|(index, &applied)| applied >= *version || index == reply.shard.index())
        }) {
            send(reply.shard, Envelope::Commands { version, commands: vec![reply.command] });
        }
    }
}

/// Cuts changes into versions that a shard can each apply in one turn. Commands between shards wait
/// for whole versions, so a large version would hold them all up.
fn split_into_versions(changes: Vec<Change>) -> impl Iterator<Item = Arc<[Change]>> {
    let mut changes = changes.into_iter();
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = changes.as_slice().iter().take_while(|change| {
            let has_room = bytes < TURN_CHANGE_BYTES;
            bytes += change.weight_bytes();
            has_room
        });
        let count = fitting.count();
        (count > 0).then(|| changes.by_ref().take(count).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Command, ToShard};
    use crate::topology::Entity;

    fn change() -> Change {
        Change::Add(Entity::Vhost(Arc::default()))
    }

    fn due(versions: &mut Versions) -> Vec<ShardId> {
        let mut receivers = Vec::new();
        versions.send_due_replies(&mut |shard, _| receivers.push(shard));
        receivers
    }

    #[test]
    fn a_reply_waits_for_every_shard_but_its_own() {
        let mut versions = Versions::new(3);
        versions.broadcast(vec![change()], &mut |_, _| {});
        versions.hold([Reply { shard: ShardId(0), command: Command::Shard(ToShard::Stop) }]);
        versions.note_applied(ShardId(1), Version(1));
        assert_eq!(due(&mut versions), []);
        versions.note_applied(ShardId(2), Version(1));
        assert_eq!(due(&mut versions), [ShardId(0)]);
        assert_eq!(due(&mut versions), []);
    }

    #[test]
    fn many_changes_are_split_into_versions_that_fit_in_a_turn() {
        let fitting = TURN_CHANGE_BYTES.div_ceil(change().weight_bytes());
        let versions = split_into_versions(vec![change(); 2 * fitting + 1]);
        assert_eq!(versions.map(|it| it.len()).collect::<Vec<_>>(), [fitting, fitting, 1]);
    }
}
