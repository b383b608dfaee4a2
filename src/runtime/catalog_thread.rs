//! The thread that runs the catalog, and the redb database that it is stored in.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use redb::{BackendError, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition};

use super::clock::ClockKeeper;
use super::disk::or_die;
use super::event_loop::ShardInput;
use super::{DataFolder, Feed, MailboxSender};
use crate::base::limits::MIB;
use crate::catalog::{Catalog, Storage, Write};
use crate::command::{Envelope, Responder, ToCatalog};

const ENTITIES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("entities");
/// Its one entry is the latest reading of the broker's time.
const CLOCK: TableDefinition<(), &[u8]> = TableDefinition::new("clock");
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) enum Order {
    Handle(Vec<ToCatalog>),
    Watch(Responder<Feed>),
    Stop,
}

pub(super) fn run(
    mut catalog: Catalog,
    mut storage: Database,
    mut keeper: ClockKeeper,
    orders: &Receiver<Order>,
    shards: &[MailboxSender<ShardInput>],
    upkeep: impl Fn(),
) {
    let (mut next_upkeep, mut is_stopping) = (Instant::now() + UPKEEP_INTERVAL, false);
    let mut watcher = None;
    while !is_stopping {
        let first = match orders.recv_deadline(next_upkeep) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        // All that came during the last commit shares the next.
        let mut commands = Vec::new();
        for order in first.into_iter().chain(orders.try_iter()) {
            match order {
                Order::Handle(more) => commands.extend(more),
                Order::Watch(responder) => {
                    let (changes, feed) = crossbeam_channel::unbounded();
                    _ = changes.send(catalog.snapshot().into());
                    watcher = Some(changes);
                    responder.send(feed);
                }
                Order::Stop => is_stopping = true,
            }
        }
        catalog.handle(commands, &mut storage, |shard, mail| {
            if let (Some(watcher), Envelope::Changes(changes), 0) = (&watcher, &mail, shard.0) {
                _ = watcher.send(changes.clone());
            }
            shards[shard.index()].send(ShardInput::Envelope(mail))
        });
        if Instant::now() >= next_upkeep {
            next_upkeep = Instant::now() + UPKEEP_INTERVAL;
            keeper.store_if_due(&mut storage);
            upkeep();
        }
    }
    keeper.store(&mut storage);
}

pub struct Database {
    file: Arc<File>,
    folder: Arc<DataFolder>,
    /// After an I/O error redb refuses all until it is opened again.
    open: Option<redb::Database>,
}

impl Database {
    pub(super) fn new(file: File, folder: Arc<DataFolder>) -> Self {
        Self { file: file.into(), folder, open: None }
    }

    pub(super) fn clock_reading(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.with(|database| match database.begin_read()?.open_table(CLOCK) {
            Err(redb::TableError::TableDoesNotExist(_)) => Ok(None),
            table => Ok(table?.get(())?.map(|it| it.value().to_vec())),
        })
    }

    pub(super) fn set_clock_reading(&mut self, reading: &[u8]) -> io::Result<()> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            transaction.open_table(CLOCK)?.insert((), reading)?;
            Ok(transaction.commit()?)
        })
    }

    fn with<T>(
        &mut self,
        mut act: impl FnMut(&redb::Database) -> Result<T, redb::Error>,
    ) -> io::Result<T> {
        loop {
            let opened = match self.open.take() {
                Some(database) => Ok(database),
                None => builder().create_with_backend(CatalogFile(self.file.clone())),
            };
            let outcome =
                opened.map_err(Into::into).and_then(|database| Ok((act(&database)?, database)));
            match outcome {
                Ok((value, database)) => {
                    self.open = Some(database);
                    return Ok(value);
                }
                Err(redb::Error::Io(error)) if self.folder.space().spend_reserve_on(&error) => {}
                Err(redb::Error::Io(error)) => return Err(error),
                Err(error) => return Err(io::Error::other(error)),
            }
        }
    }
}

/// The catalog's file, under the journals' rule for a failed sync. redb would report that as any
/// other error, and then find the commit that the broker has taken back when it opens the file again.
#[derive(Debug)]
struct CatalogFile(Arc<File>);

impl StorageBackend for CatalogFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_exact_at(out, offset)?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(bytes, offset)?)
    }

    fn set_len(&self, bytes: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(bytes)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        or_die(self.0.sync_data(), "the catalog");
        Ok(())
    }
}

/// The catalog is in memory anyway, so redb needs little cache.
fn builder() -> redb::Builder {
    let mut builder = redb::Builder::new();
    builder.set_cache_size(MIB).set_check_integrity_on_open(true);
    builder
}

fn scan(
    database: &redb::Database,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
) -> Result<(), redb::Error> {
    let table = match database.begin_read()?.open_table(ENTITIES) {
        Err(redb::TableError::TableDoesNotExist(_)) => return Ok(()),
        table => table?,
    };
    for entry in table.iter()? {
        let (key, value) = entry?;
        visit(key.value(), value.value())?;
    }
    Ok(())
}

impl Storage for Database {
    fn scan(&mut self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.with(|database| scan(database, &mut visit))
    }

    fn commit(&mut self, writes: &[Write]) -> io::Result<()> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(ENTITIES)?;
            for Write { key, value } in writes {
                match value {
                    Some(value) => table.insert(&key[..], &value[..])?,
                    None => table.remove(&key[..])?,
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        })
    }
}

/// The catalog's file, read into memory. After a crash redb cannot open one without writing to it.
pub struct DatabaseCopy(redb::Database);

impl DatabaseCopy {
    pub(super) fn new(bytes: &[u8]) -> Result<Self, redb::Error> {
        let backend = redb::backends::InMemoryBackend::new();
        backend.set_len(bytes.len() as u64)?;
        backend.write(0, bytes)?;
        Ok(Self(builder().create_with_backend(backend)?))
    }
}

impl Storage for DatabaseCopy {
    fn scan(&mut self, visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        scan(&self.0, visit).map_err(io::Error::other)
    }

    /// Only a catalog that has nothing to load writes when it is opened.
    fn commit(&mut self, _: &[Write]) -> io::Result<()> {
        Err(io::Error::other("it is empty"))
    }
}
