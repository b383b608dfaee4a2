//! The one authority on the topology. The catalog checks each request, stores what is durable,
//! sends the changes to every shard in one order, and replies once all shards have applied them.
//!
//! This file turns commands into calls, and results into replies. The rules for requests are in
//! `declare`, `delete` and `edit`, which all work on [`Definitions`].

mod bindings;
pub mod cluster;
mod connections;
mod declare;
mod definitions;
mod delete;
mod edit;
mod migrations;
mod placement;
mod quotas;
mod reply;
mod request;
mod stored;
#[cfg(test)]
mod tests;
mod versions;

use std::io;

pub use self::bindings::Bindings;
use self::connections::Connections;
use self::definitions::{Definitions, Found};
pub use self::edit::Defaults;
use self::reply::Reply;
pub use self::stored::{Storage, Write};
use self::versions::Versions;
use crate::base::error::ErrorKind;
use crate::base::ids::{Name, QueueId, ShardId};
use crate::command::{CatalogRequest, EditRefusal, Envelope, ToCatalog};
use crate::store::Placement;
use crate::topology::{Change, Password};

pub struct Catalog {
    definitions: Definitions,
    versions: Versions,
    connections: Connections,
    /// Whether the folder is that of a node of a cluster, and so only to be read.
    is_member: bool,
    /// Removals that could not be stored. Their queues have already stopped, so they are retried.
    postponed: Vec<ToCatalog>,
}

impl Catalog {
    /// Builds the catalog from what `storage` holds, or gives a new one its vhost and its user.
    /// Returns the changes that bring a shard to the same state.
    pub fn open(
        storage: &mut impl Storage,
        shards: u16,
        defaults: &Defaults,
    ) -> io::Result<(Self, Vec<Change>)> {
        let mut definitions = Definitions::new(shards, defaults.queue_type);
        definitions.set_vhost_defaults(defaults.of_vhosts.clone());
        let found = definitions.load(storage)?;
        if let Found::Nothing = found {
            edit::seed(&mut definitions, defaults);
            definitions.commit(storage)?;
        }
        let changes = definitions.take_changes();
        let catalog = Self {
            definitions,
            versions: Versions::new(shards),
            connections: Connections::default(),
            is_member: matches!(found, Found::Member(_)),
            postponed: Vec::new(),
        };
        Ok((catalog, changes))
    }

    /// Limits the memory that definitions may take. New ones are refused past
    /// the limit, but stored ones are always loaded.
    pub fn set_memory_limit(&mut self, bytes: usize) {
        self.definitions.set_memory_limit(bytes);
    }

    pub fn set_connection_limit(&mut self, limit: Option<u64>) {
        self.connections.set_limit(limit);
    }

    /// The memory that all definitions take, on all threads together.
    pub fn weight_bytes(&self) -> usize {
        self.definitions.weight_bytes()
    }

    pub fn is_member(&self) -> bool {
        self.is_member
    }

    /// Tells recovery what to do with the stored messages of a queue.
    pub fn placement(&self, queue: QueueId) -> Placement {
        self.definitions.placement(queue)
    }

    /// The changes that lead from nothing to the present topology.
    pub fn snapshot(&self) -> Vec<Change> {
        self.definitions.snapshot()
    }

    /// Gives an operator who is locked out a user that may do everything. No shard may be running.
    pub fn restore_administrator(
        &mut self,
        name: Name,
        password: Password,
        storage: &mut impl Storage,
    ) -> io::Result<()> {
        edit::restore_administrator(&mut self.definitions, name, password);
        self.definitions.commit(storage)
    }

    /// Handles commands with at most one commit, and passes what follows from them to `send`.
    /// Call it about once a second even with no commands, to retry the postponed removals.
    ///
    /// If the commit fails, all its changes are rolled back and the commands are executed again,
    /// one by one. Those that need no write, such as declaring a transient queue, then succeed.
    pub fn handle(
        &mut self,
        commands: Vec<ToCatalog>,
        storage: &mut impl Storage,
        mut send: impl FnMut(ShardId, Envelope),
    ) {
        let mut all = std::mem::take(&mut self.postponed);
        all.extend(commands);
        // Quotas and migrations are not stored, so a failed commit does not repeat this step.
        let connection_replies: Vec<_> = all
            .iter()
            .filter_map(|command| self.connections.track(command, self.definitions.topology()))
            .collect();
        let start = self.definitions.savepoint();
        let mut replies: Vec<_> = all.iter().filter_map(|command| self.execute(command)).collect();
        if let Err(error) = self.definitions.commit(storage) {
            tracing::error!("cannot write the catalog: {error}");
            self.definitions.roll_back(start);
            let retried = all.into_iter().filter_map(|it| self.execute_without_disk(it, &error));
            replies = retried.collect();
        }
        self.versions.broadcast(self.definitions.take_changes(), &mut send);
        self.versions.hold(connection_replies.into_iter().chain(replies));
        self.versions.send_due_replies(&mut send);
    }

    /// Handles the commands about definitions, and ignores the others.
    fn execute(&mut self, command: &ToCatalog) -> Option<Reply> {
        let start = self.definitions.savepoint();
        let reply = match command {
            ToCatalog::ReserveQuota(..)
            | ToCatalog::ReportQuota(..)
            | ToCatalog::RequestMigration(..)
            | ToCatalog::Migrated { .. }
            | ToCatalog::MigrationCancelled(_)
            | ToCatalog::Alarms(..)
            | ToCatalog::Groups(..)
            | ToCatalog::ConnectionClosed(_) => None,
            ToCatalog::Edit(edits, responder) => Some(Reply::to_operator(
                responder.clone(),
                edit::apply(&mut self.definitions, edits),
            )),
            ToCatalog::EditNodes(_, responder) => {
                let cause =
                    ErrorKind::PreconditionFailed.because("this broker is not in a cluster");
                Some(Reply::to_operator(
                    responder.clone(),
                    Err(EditRefusal { index: Some(0), cause }),
                ))
            }
            &ToCatalog::Applied(shard, version) => {
                self.versions.note_applied(shard, version);
                None
            }
            &ToCatalog::RetireQueue { id, at_ms, .. } => {
                delete::retire_queue(&mut self.definitions, id, at_ms);
                None
            }
            &ToCatalog::QueueDrained(id, _) => {
                delete::queue(&mut self.definitions, id);
                None
            }
            &ToCatalog::DeleteExclusive(connection) => {
                let left = delete::exclusive_queues(&mut self.definitions, connection);
                Some(Reply::exclusive_deleted(connection, left))
            }
            ToCatalog::Request(session, request) => {
                let reply = request::execute(&mut self.definitions, request);
                session.map(|session| Reply::to_session(session, reply))
            }
        };
        self.definitions.attribute(start, command.author());
        reply
    }

    /// Executes a command unless it needs the disk, which has just failed with `error`. A removal
    /// that needs the disk is postponed, and anything else that does is refused.
    fn execute_without_disk(&mut self, command: ToCatalog, error: &io::Error) -> Option<Reply> {
        let before = self.definitions.savepoint();
        let reply = self.execute(&command);
        if !self.definitions.needs_commit() {
            return reply;
        }
        self.definitions.roll_back(before);
        let cause =
            ErrorKind::ResourceExhausted.because(format_args!("cannot store the change: {error}"));
        match command {
            ToCatalog::Edit(_, responder) => {
                Some(Reply::to_operator(responder, Err(EditRefusal { index: None, cause })))
            }
            ToCatalog::Request(session, request)
                if !matches!(request, CatalogRequest::RemoveQueue(..)) =>
            {
                session
                    .zip(request.refusal(cause))
                    .map(|(session, reply)| Reply::to_session(session, reply))
            }
            removal => {
                self.postponed.push(removal);
                None
            }
        }
    }
}
