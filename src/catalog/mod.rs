//! The one authority on the topology. The catalog checks each request, stores what is durable,
//! sends the changes to every shard in one order, and replies once all shards have applied them.
//!
//! This file turns commands into calls, and results into replies. The rules for requests are in
//! `declare`, `delete` and `edit`, which all work on [`Definitions`].

mod bindings;
mod declare;
mod definitions;
mod delete;
mod edit;
mod migrations;
mod placement;
mod quotas;
mod stored;
#[cfg(test)]
mod tests;
mod versions;

use std::io;

pub use self::bindings::Bindings;
use self::definitions::Definitions;
pub use self::edit::Defaults;
use self::migrations::Migrations;
use self::quotas::Quotas;
pub use self::stored::{Storage, Write};
use self::versions::{Reply, Versions};
use crate::base::error::ErrorKind;
use crate::base::ids::{ConnectionAddr, Name, QueueId, SessionAddr, ShardId};
use crate::command::{
    CatalogReply, CatalogRequest, Command, EditRefusal, Envelope, Responder, ToCatalog, ToSession,
    ToShard,
};
use crate::store::Placement;
use crate::topology::{Change, NamedBy, Password};

pub struct Catalog {
    definitions: Definitions,
    versions: Versions,
    quotas: Quotas,
    migrations: Migrations,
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
        if !definitions.load(storage)? {
            edit::seed(&mut definitions, defaults);
            definitions.commit(storage)?;
        }
        let changes = definitions.take_changes();
        let catalog = Self {
            definitions,
            versions: Versions::new(shards),
            quotas: Quotas::default(),
            migrations: Migrations::default(),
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
        self.quotas.set_connection_limit(limit);
    }

    /// The memory that all definitions take, on all threads together.
    pub fn weight_bytes(&self) -> usize {
        self.definitions.weight_bytes()
    }

    pub fn has_user(&self, name: &[u8]) -> bool {
        self.definitions.topology().user(name).is_some()
    }

    /// Tells recovery what to do with the stored messages of a queue.
    pub fn placement(&self, queue: QueueId) -> Placement {
        match self.definitions.topology().queue(queue) {
            Some(def) => Placement::On(def.shard),
            None if self.definitions.has_given_id(queue.0) => Placement::Deleted,
            None => Placement::NeverDeclared,
        }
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
        let connection_replies: Vec<_> =
            all.iter().filter_map(|command| self.track_connection(command)).collect();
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

    /// Handles the commands about quotas and migrations, and ignores the others.
    fn track_connection(&mut self, command: &ToCatalog) -> Option<Reply> {
        match *command {
            ToCatalog::ReserveQuota(connection, ref quota) => {
                let outcome = self.quotas.reserve(connection, quota, self.definitions.topology());
                return Some(to_shard_of(connection, ToShard::QuotaReserved(connection, outcome)));
            }
            ToCatalog::ReportQuota(connection, ref quota) => self.quotas.record(connection, quota),
            ToCatalog::RequestMigration(connection, queue) => {
                let is_allowed = self.migrations.allow(connection, queue);
                let command = ToShard::MigrationAllowed(connection, is_allowed);
                return Some(to_shard_of(connection, command));
            }
            ToCatalog::Migrated { from, to } => {
                self.quotas.readdress(from, to);
                self.migrations.readdress(from, to);
            }
            ToCatalog::MigrationCancelled(connection) => self.migrations.forget(connection),
            ToCatalog::ConnectionClosed(connection) => {
                self.quotas.release(connection);
                self.migrations.forget(connection);
            }
            _ => {}
        }
        None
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
            | ToCatalog::ConnectionClosed(_) => None,
            ToCatalog::Edit(edits, responder) => {
                Some(to_operator(responder.clone(), edit::apply(&mut self.definitions, edits)))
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
                let command = match left.is_empty() {
                    true => ToShard::ExclusiveDeleted(connection),
                    false => ToShard::CloseExclusive(connection, left),
                };
                Some(to_shard_of(connection, command))
            }
            ToCatalog::Request(session, request) => {
                let reply = self.execute_request(request);
                session.map(|session| to_session(session, reply))
            }
        };
        self.definitions.attribute(start, command.author());
        reply
    }

    /// A request that is refused has changed nothing.
    fn execute_request(&mut self, request: &CatalogRequest) -> CatalogReply {
        let definitions = &mut self.definitions;
        match request {
            CatalogRequest::DeclareQueue { def, server_named, creation_rights, .. } => {
                let allowed = definitions
                    .topology()
                    .queue_named(&def.vhost, &def.name)
                    .map(drop)
                    .or(creation_rights.clone());
                let named_by = if *server_named { NamedBy::Server } else { NamedBy::Client };
                CatalogReply::QueueDeclared(
                    allowed.and_then(|()| declare::queue(definitions, def, named_by)),
                )
            }
            CatalogRequest::RemoveQueue(id, _) => {
                delete::listed_queue(definitions, *id);
                CatalogReply::QueueRemoved
            }
            CatalogRequest::DeclareExchange { def, creation_rights, .. } => {
                let allowed = definitions
                    .topology()
                    .exchange_named(&def.vhost, &def.name)
                    .map(drop)
                    .or(creation_rights.clone());
                CatalogReply::ExchangeDeclared(
                    allowed.and_then(|()| declare::exchange(definitions, def)),
                )
            }
            CatalogRequest::DeleteExchange { vhost, name, if_unused, .. } => {
                let condition = if *if_unused {
                    delete::Condition::IfUnused
                } else {
                    delete::Condition::Always
                };
                CatalogReply::ExchangeDeleted(delete::exchange(definitions, vhost, name, condition))
            }
            CatalogRequest::Bind(request) => {
                CatalogReply::Bound(declare::binding(definitions, request))
            }
            CatalogRequest::Unbind(request) => {
                CatalogReply::Unbound(delete::binding(definitions, request))
            }
        }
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
                Some(to_operator(responder, Err(EditRefusal { index: None, cause })))
            }
            ToCatalog::Request(session, request)
                if !matches!(request, CatalogRequest::RemoveQueue(..)) =>
            {
                session
                    .zip(request.refusal(cause))
                    .map(|(session, reply)| to_session(session, reply))
            }
            removal => {
                self.postponed.push(removal);
                None
            }
        }
    }
}

fn to_session(session: SessionAddr, reply: CatalogReply) -> Reply {
    let command = Command::Session(session, ToSession::CatalogReply(reply));
    Reply { shard: session.connection.shard, command }
}

fn to_shard_of(connection: ConnectionAddr, command: ToShard) -> Reply {
    Reply { shard: connection.shard, command: Command::Shard(command) }
}

/// The reply passes through a shard, which forwards it once it has applied the edits itself.
fn to_operator(
    responder: Responder<Result<(), EditRefusal>>,
    outcome: Result<(), EditRefusal>,
) -> Reply {
    Reply { shard: ShardId(0), command: Command::Shard(ToShard::Edited(responder, outcome)) }
}
