//! The catalog's replies, each with the shard that it goes to.

use crate::base::ids::{ConnectionAddr, QueueId, SessionAddr, ShardId};
use crate::command::{CatalogReply, Command, EditRefusal, Responder, ToSession, ToShard};

pub(super) struct Reply {
    pub(super) shard: ShardId,
    pub(super) command: Command,
}

impl Reply {
    pub(super) fn to_session(session: SessionAddr, reply: CatalogReply) -> Self {
        let command = Command::Session(session, ToSession::CatalogReply(reply));
        Self { shard: session.connection.shard, command }
    }

    pub(super) fn to_shard_of(connection: ConnectionAddr, command: ToShard) -> Self {
        Self { shard: connection.shard, command: Command::Shard(command) }
    }

    /// The reply passes through a shard, which forwards it once it has applied the edits itself.
    pub(super) fn to_operator(
        responder: Responder<Result<(), EditRefusal>>,
        outcome: Result<(), EditRefusal>,
    ) -> Self {
        Self { shard: ShardId(0), command: Command::Shard(ToShard::Edited(responder, outcome)) }
    }

    /// `left` are the connection's exclusive queues that must first forward their dead letters.
    pub(super) fn exclusive_deleted(connection: ConnectionAddr, left: Vec<QueueId>) -> Self {
        let command = match left.is_empty() {
            true => ToShard::ExclusiveDeleted(connection),
            false => ToShard::CloseExclusive(connection, left),
        };
        Self::to_shard_of(connection, command)
    }
}
