//! The copy of the catalog that is a redb database.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use redb::{BackendError, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition};

use super::commit::{Commit, Contents, Stamp};
use crate::base::limits::MIB;
use crate::runtime::files::exit_if_sync_failed;

pub(super) const FILE: &str = "catalog.redb";

const ENTITIES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("entities");
/// This table's one entry is the latest reading of the broker's time.
const CLOCK: TableDefinition<(), &[u8]> = TableDefinition::new("clock");
/// This table's one entry is the [`Stamp`]. A catalog of format 1 has none.
const STAMP: TableDefinition<(), (u64, u64)> = TableDefinition::new("stamp");

pub(super) struct Tables {
    file: Arc<File>,
    /// After an I/O error redb refuses every call until it is opened again.
    open: Option<redb::Database>,
}

/// redb writes its file's first bytes last, so a file without them was never complete.
pub(super) fn is_begun(file: &File) -> io::Result<bool> {
    let mut magic = [0; 4];
    file.read_at(&mut magic, 0)?;
    Ok(magic != [0; 4])
}

impl Tables {
    /// An empty file becomes a new database.
    pub(super) fn in_file(file: Arc<File>) -> Self {
        Self { file, open: None }
    }

    /// Leaves the file as it is. After a crash redb cannot open one without writing to it.
    pub(super) fn in_memory(file: Arc<File>) -> io::Result<Self> {
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let backend = redb::backends::InMemoryBackend::new();
        backend.set_len(bytes.len() as u64).map_err(to_io)?;
        backend.write(0, &bytes).map_err(to_io)?;
        Ok(Self { file, open: Some(builder().create_with_backend(backend).map_err(to_io)?) })
    }

    pub(super) fn stamp(&mut self) -> io::Result<Option<Stamp>> {
        self.with(|database| {
            let Some(table) = table(database, STAMP)? else { return Ok(None) };
            Ok(table
                .get(())?
                .map(|it| it.value())
                .map(|(catalog, commits)| Stamp { catalog, commits }))
        })
    }

    pub(super) fn clock_reading(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.with(|database| {
            let Some(table) = table(database, CLOCK)? else { return Ok(None) };
            Ok(table.get(())?.map(|it| it.value().to_vec()))
        })
    }

    pub(super) fn scan(
        &mut self,
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.with(|database| {
            let Some(table) = table(database, ENTITIES)? else { return Ok(()) };
            for entry in table.iter()? {
                let (key, value) = entry?;
                visit(key.value(), value.value())?;
            }
            Ok(())
        })
    }

    pub(super) fn contents(&mut self) -> io::Result<Contents> {
        let mut contents = Contents { clock: self.clock_reading()?, ..Contents::default() };
        self.scan(|key, value| {
            contents.entries.insert(key.into(), value.into());
            Ok(())
        })?;
        Ok(contents)
    }

    /// The next call opens the file again. redb verifies its checksums only then.
    pub(super) fn close(&mut self) {
        self.open = None;
    }

    pub(super) fn commit(&mut self, commit: &Commit) -> io::Result<()> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            let Stamp { catalog, commits } = commit.stamp;
            transaction.open_table(STAMP)?.insert((), (catalog, commits))?;
            if let Some(reading) = commit.clock {
                transaction.open_table(CLOCK)?.insert((), reading)?;
            }
            let mut table = transaction.open_table(ENTITIES)?;
            for &(key, value) in &commit.writes {
                match value {
                    Some(value) => table.insert(key, value)?,
                    None => table.remove(key)?,
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        })
    }

    fn with<T>(
        &mut self,
        act: impl FnOnce(&redb::Database) -> Result<T, redb::Error>,
    ) -> io::Result<T> {
        let database = match self.open.take() {
            Some(database) => database,
            None => builder().create_with_backend(CatalogFile(self.file.clone())).map_err(to_io)?,
        };
        let value = act(&database).map_err(to_io)?;
        self.open = Some(database);
        Ok(value)
    }
}

fn to_io(error: impl Into<redb::Error>) -> io::Error {
    match error.into() {
        redb::Error::Io(error) => error,
        error => io::Error::new(io::ErrorKind::InvalidData, error),
    }
}

/// A table exists from the first write to it.
fn table<K: redb::Key, V: redb::Value>(
    database: &redb::Database,
    definition: TableDefinition<K, V>,
) -> Result<Option<redb::ReadOnlyTable<K, V>>, redb::Error> {
    match database.begin_read()?.open_table(definition) {
        Err(redb::TableError::TableDoesNotExist(_)) => Ok(None),
        table => Ok(Some(table?)),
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
