//! A data folder in memory.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use leveret::catalog::{Storage, Write};
use leveret::store::{DiskOp, FileName, Folder, Repairable};

#[derive(Clone, Default)]
pub struct Disk {
    pub catalog: BTreeMap<Vec<u8>, Vec<u8>>,
    pub files: BTreeMap<FileName, Vec<u8>>,
    pub is_full: bool,
}

impl Disk {
    pub fn take(&mut self, step: &DiskOp) -> io::Result<Bytes> {
        match *step {
            DiskOp::Write { file, offset, ref parts } => self.write(file, offset, parts)?,
            DiskOp::Rename { from, to } => {
                let bytes = self.files.remove(&from).expect("a retired journal is there");
                self.files.insert(to, bytes);
            }
            DiskOp::Sync(file) => _ = self.file(file)?,
            DiskOp::SyncFolder | DiskOp::Close(_) => {}
            DiskOp::Remove(file) => _ = self.files.remove(&file),
            DiskOp::Read { file, offset, bytes } => {
                let rest = self.file(file)?.get(offset as usize..).unwrap_or_default();
                return Ok(Bytes::copy_from_slice(&rest[..bytes.min(rest.len())]));
            }
        }
        Ok(Bytes::new())
    }

    fn file(&self, name: FileName) -> io::Result<&Vec<u8>> {
        self.files.get(&name).ok_or(io::ErrorKind::NotFound.into())
    }

    fn ensure_room(&self) -> io::Result<()> {
        if self.is_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

impl Folder for Disk {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        Ok(self.files.iter().map(|(&name, bytes)| (name, bytes.len() as u64)).collect())
    }

    fn read(&mut self, file: FileName) -> io::Result<Bytes> {
        Ok(self.file(file)?.clone().into())
    }

    fn write(&mut self, file: FileName, offset: u64, parts: &[Bytes]) -> io::Result<()> {
        let (bytes, offset) = (parts.concat(), offset as usize);
        if !bytes.is_empty() {
            self.ensure_room()?;
        }
        let file = self.files.entry(file).or_default();
        file.resize(file.len().max(offset + bytes.len()), 0);
        file[offset..][..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    }

    fn set_length(&mut self, file: FileName, bytes: u64) -> io::Result<()> {
        self.files.entry(file).or_default().resize(bytes as usize, 0);
        Ok(())
    }

    fn remove(&mut self, file: FileName) -> io::Result<()> {
        self.take(&DiskOp::Remove(file)).map(drop)
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Repairable for Disk {
    fn set_aside(&mut self, _: &str, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn add(&mut self, file: FileName, bytes: &[u8]) -> io::Result<()> {
        assert!(self.files.insert(file, bytes.into()).is_none(), "a repair changes no file");
        Ok(())
    }
}

impl Storage for Disk {
    fn scan(&mut self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.catalog.iter().try_for_each(|(key, value)| visit(key, value))
    }

    fn commit(&mut self, writes: &[Write]) -> io::Result<()> {
        self.ensure_room()?;
        for Write { key, value } in writes {
            self.catalog.remove(key);
            self.catalog.extend(value.clone().map(|value| (key.clone(), value)));
        }
        Ok(())
    }
}
