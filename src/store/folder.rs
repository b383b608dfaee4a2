//! The message folder, as recovery and checks use it: by plain calls, before the broker serves.

use std::io;

use bytes::Bytes;

use super::disk::FileName;

/// The `bytes` from `offset` on, as far as `whole` has them.
pub(super) fn part_of(whole: &Bytes, offset: u64, bytes: usize) -> Bytes {
    let start = whole.len().min(offset as usize);
    whole.slice(start..start + bytes.min(whole.len() - start))
}

pub trait Folder {
    /// The store's files and their lengths.
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>>;
    fn read(&mut self, file: FileName) -> io::Result<Bytes>;
    /// Gives fewer than `bytes` only if the file ends.
    fn read_part(&mut self, file: FileName, offset: u64, bytes: usize) -> io::Result<Bytes> {
        Ok(part_of(&self.read(file)?, offset, bytes))
    }
    /// Has the next reads of the file come from the disk. After a failed sync, the page cache can
    /// hold as clean what never got there.
    fn forget_cached(&mut self, _: FileName) -> io::Result<()> {
        Ok(())
    }
    /// Creates the file if need be. It must leave the reserve alone.
    fn write(&mut self, file: FileName, offset: u64, parts: &[Bytes]) -> io::Result<()>;
    /// Creates the file if need be, gives it this length and syncs it.
    fn set_length(&mut self, file: FileName, bytes: u64) -> io::Result<()>;
    /// Succeeds if the file is not there.
    fn remove(&mut self, file: FileName) -> io::Result<()>;
    fn sync(&mut self) -> io::Result<()>;
}

/// A view of a folder in which changes are only pretended.
pub struct DryRun<'a, F> {
    folder: &'a mut F,
    free_bytes: u64,
}

impl<'a, F> DryRun<'a, F> {
    /// Writes fail once they have taken `free_bytes`.
    pub fn new(folder: &'a mut F, free_bytes: u64) -> Self {
        Self { folder, free_bytes }
    }
}

impl<F: Folder> Folder for DryRun<'_, F> {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        self.folder.list()
    }

    fn read(&mut self, file: FileName) -> io::Result<Bytes> {
        self.folder.read(file)
    }

    fn read_part(&mut self, file: FileName, offset: u64, bytes: usize) -> io::Result<Bytes> {
        self.folder.read_part(file, offset, bytes)
    }

    fn forget_cached(&mut self, file: FileName) -> io::Result<()> {
        self.folder.forget_cached(file)
    }

    fn write(&mut self, _: FileName, _: u64, parts: &[Bytes]) -> io::Result<()> {
        let bytes = parts.iter().map(|part| part.len() as u64).sum();
        self.free_bytes = self.free_bytes.checked_sub(bytes).ok_or(io::ErrorKind::StorageFull)?;
        Ok(())
    }

    fn set_length(&mut self, _: FileName, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn remove(&mut self, _: FileName) -> io::Result<()> {
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}
