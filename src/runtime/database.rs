//! The redb database in which the catalog is stored.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use redb::{BackendError, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition};

use super::disk_space::DiskSpace;
use super::files::exit_if_sync_failed;
use super::folder_lock::FolderLock;
use crate::base::limits::MIB;
use crate::catalog::{Storage, Write};

const ENTITIES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("entities");
/// This table's one entry is the latest reading of the broker's time.
const CLOCK: TableDefinition<(), &[u8]> = TableDefinition::new("clock");

pub struct Database {
    file: Arc<File>,
    space: Arc<DiskSpace>,
    /// After an I/O error redb refuses every call until it is opened again.
    open: Option<redb::Database>,
    /// Dropped last, so that the folder stays locked while redb closes the file.
    _lock: Arc<FolderLock>,
}

impl Database {
    pub(super) fn new(file: File, space: Arc<DiskSpace>, lock: Arc<FolderLock>) -> Self {
        Self { file: file.into(), space, open: None, _lock: lock }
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

    /// Runs `act` on the open database. On a full disk it spends the reserve and tries again.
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
                Err(redb::Error::Io(error)) if self.space.spend_reserve_on(&error) => {}
                Err(redb::Error::Io(error)) => return Err(error),
                Err(error) => return Err(io::Error::other(error)),
            }
        }
    }
}

/// The catalog's file, on which a failed sync ends the process. redb would report it as an ordinary
/// error. The broker would then refuse the change, and find it committed when it reopens the file.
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
        exit_if_sync_failed(self.0.sync_data(), "the catalog");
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
