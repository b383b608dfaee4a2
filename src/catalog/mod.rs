//! The one authority on the topology. It checks each request, stores what is durable, sends the
//! changes to every shard in one order, and answers once all have applied them.

mod bindings;
mod edit;
mod guests;
mod plan;
mod seats;
mod stored;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;

pub use self::bindings::Bindings;
pub use self::edit::Defaults;
use self::guests::Guests;
use self::seats::Seats;
pub use self::stored::{Storage, Write};
use crate::base::error::ErrorKind;
use crate::base::ids::{ConnectionAddr, IdMap, QueueId, SessionAddr, ShardId, Version};
use crate::base::limits::TURN_CHANGE_BYTES;
use crate::command::{
    Answer, Command, EditRefusal, Envelope, Request, ToCatalog, ToSession, ToShard,
};
use crate::store::Placement;
use crate::topology::{Change, QueueKind, Topology};

/// An answer that waits for the shards to reach a version.
struct Reply {
    version: Version,
    shard: ShardId,
    command: Command,
}

pub struct Catalog {
    topology: Topology,
    bindings: Bindings,
    seats: Seats,
    guests: Guests,
    default_queue_type: QueueKind,
    exclusive: IdMap<ConnectionAddr, BTreeSet<QueueId>>,
    /// What queues, exchanges and bindings take on all shards, and how much they may.
    weight_bytes: usize,
    weight_max_bytes: usize,
    /// Queues and exchanges draw their ids from this.
    next_id: u64,
    /// Where the next shared queue goes.
    next_shard: u16,
    version: Version,
    /// The version that each shard has applied.
    applied: Vec<Version>,
    replies: VecDeque<Reply>,
    /// Made since the last version, and what they write.
    changes: Vec<Change>,
    writes: Vec<Write>,
    /// Removals that the disk refused. Their queues are stopped, so they are not given up.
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
        let mut catalog = Self {
            topology: Topology::default(),
            bindings: Bindings::default(),
            seats: Seats::default(),
            guests: Guests::default(),
            default_queue_type: defaults.queue_type,
            exclusive: IdMap::default(),
            weight_bytes: 0,
            weight_max_bytes: usize::MAX,
            next_id: 1,
            next_shard: 0,
            version: Version(0),
            applied: vec![Version(0); shards.into()],
            replies: VecDeque::new(),
            changes: Vec::new(),
            writes: Vec::new(),
            postponed: Vec::new(),
        };
        if !catalog.load(storage)? {
            catalog.seed(defaults);
            catalog.commit(storage)?;
        }
        let changes = std::mem::take(&mut catalog.changes);
        Ok((catalog, changes))
    }

    /// Refuses new definitions past this weight. Those that were stored are there whatever it is.
    pub fn set_weight_max(&mut self, bytes: usize) {
        self.weight_max_bytes = bytes;
    }

    pub fn has_user(&self, name: &[u8]) -> bool {
        self.topology.user(name).is_some()
    }

    pub fn placement(&self, queue: QueueId) -> Placement {
        match self.topology.queue(queue) {
            Some(def) => Placement::On(def.shard),
            None if queue.0 < self.next_id => Placement::Deleted,
            None => Placement::NeverDeclared,
        }
    }

    /// Handles commands with at most one commit, and hands `send` the mail that follows from them.
    /// It is to be called every second or so even with none, to retry what the disk has refused.
    pub fn handle(
        &mut self,
        commands: Vec<ToCatalog>,
        storage: &mut impl Storage,
        mut send: impl FnMut(ShardId, Envelope),
    ) {
        let mut all = std::mem::take(&mut self.postponed);
        all.extend(commands);
        // Seats do not depend on the disk, so they are never carried out twice.
        let seated: Vec<_> = all.iter().filter_map(|command| self.seat(command)).collect();
        let mut replies: Vec<_> =
            all.iter().filter_map(|command| self.carry_out(command)).collect();
        if let Err(error) = self.commit(storage) {
            tracing::error!("cannot write the catalog: {error}");
            self.undo(0, 0);
            let transient = all.into_iter().filter_map(|it| self.carry_out_transient(it, &error));
            replies = transient.collect();
        }

        for changes in in_versions(std::mem::take(&mut self.changes)) {
            self.version.0 += 1;
            for shard in 0..self.applied.len() as u16 {
                send(ShardId(shard), Envelope::Changes(changes.clone()));
            }
        }
        let version = self.version;
        self.replies.extend(seated.into_iter().chain(replies).map(|(shard, command)| Reply {
            version,
            shard,
            command,
        }));
        // The asker's own shard need not have said so: mail waits there for its version.
        while let Some(reply) = self.replies.pop_front_if(|reply| {
            let mut shards = self.applied.iter().enumerate();
            shards.all(|(index, &applied)| applied >= reply.version || index == reply.shard.index())
        }) {
            send(
                reply.shard,
                Envelope::Commands { version: reply.version, commands: vec![reply.command] },
            );
        }
    }

    fn seat(&mut self, command: &ToCatalog) -> Option<(ShardId, Command)> {
        match command {
            ToCatalog::ReserveQuota(connection, seat) => {
                let outcome = self.seats.ask(*connection, seat, &self.topology);
                return Some((
                    connection.shard,
                    Command::Shard(ToShard::QuotaReserved(*connection, outcome)),
                ));
            }
            ToCatalog::ReportQuota(connection, seat) => self.seats.set(*connection, Some(seat)),
            &ToCatalog::RequestMigration(connection, queue) => {
                let answer =
                    ToShard::MigrationAllowed(connection, self.guests.admit(connection, queue));
                return Some((connection.shard, Command::Shard(answer)));
            }
            &ToCatalog::Migrated { from, to } => {
                self.seats.readdress(from, to);
                self.guests.readdress(from, to);
            }
            &ToCatalog::MigrationCancelled(connection) => self.guests.forget(connection),
            &ToCatalog::ConnectionClosed(connection) => {
                self.seats.set(connection, None);
                self.guests.forget(connection);
            }
            _ => {}
        }
        None
    }

    fn carry_out(&mut self, command: &ToCatalog) -> Option<(ShardId, Command)> {
        match command {
            ToCatalog::ReserveQuota(..)
            | ToCatalog::ReportQuota(..)
            | ToCatalog::RequestMigration(..)
            | ToCatalog::Migrated { .. }
            | ToCatalog::MigrationCancelled(_)
            | ToCatalog::ConnectionClosed(_) => None,
            ToCatalog::Edit(edits, responder) => Some((
                ShardId(0),
                Command::Shard(ToShard::Edited(responder.clone(), self.edit(edits))),
            )),
            ToCatalog::Applied(shard, version) => {
                self.applied[shard.index()] = *version;
                None
            }
            ToCatalog::DeleteExclusive(connection) => {
                let queues = self.exclusive.get(connection).into_iter().flatten().copied();
                let (dead_lettering, others): (Vec<_>, _) = queues.partition(|&id| {
                    self.topology.queue(id).is_some_and(|it| it.settings.dead_lettering.is_some())
                });
                self.remove_queues(others);
                let answer = match dead_lettering.is_empty() {
                    true => ToShard::ExclusiveDeleted(*connection),
                    false => ToShard::CloseExclusive(*connection, dead_lettering),
                };
                Some((connection.shard, Command::Shard(answer)))
            }
            ToCatalog::Request(asker, request) => {
                let answer = self.plan(request).unwrap_or_else(Answer::Refused);
                asker.map(|asker| reply(asker, answer))
            }
        }
    }

    /// Carries out a command unless it needs the disk, which has just failed with `error`.
    fn carry_out_transient(
        &mut self,
        command: ToCatalog,
        error: &io::Error,
    ) -> Option<(ShardId, Command)> {
        let before = self.changes.len();
        let outcome = self.carry_out(&command);
        if self.writes.is_empty() {
            return outcome;
        }
        self.undo(before, 0);
        let cause =
            ErrorKind::ResourceExhausted.because(format_args!("cannot store the change: {error}"));
        match command {
            ToCatalog::Edit(_, responder) => Some((
                ShardId(0),
                Command::Shard(ToShard::Edited(responder, Err(EditRefusal { index: None, cause }))),
            )),
            ToCatalog::Request(asker, request) if !matches!(request, Request::RemoveQueue(_)) => {
                asker.map(|it| reply(it, Answer::Refused(cause)))
            }
            removal => {
                self.postponed.push(removal);
                None
            }
        }
    }

    /// Takes back all changes and writes but the first ones. None has been committed.
    fn undo(&mut self, kept_changes: usize, kept_writes: usize) {
        for change in self.changes.split_off(kept_changes).iter().rev() {
            self.apply(&change.inverse());
        }
        self.writes.truncate(kept_writes);
    }
}

/// Cuts changes into versions that each fit in a turn. Commands between shards wait for whole
/// versions, so a large one would hold them all up.
fn in_versions(changes: Vec<Change>) -> impl Iterator<Item = Arc<[Change]>> {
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

fn reply(asker: SessionAddr, answer: Answer) -> (ShardId, Command) {
    (asker.connection.shard, Command::Session(asker, ToSession::Answer(answer)))
}
