//! The free space of the data folder's file system, and the reserve.
//!
//! The reserve is a file that only takes up room. When the disk is full, the broker shrinks it, so
//! that the journals can still record acknowledgements and consumers can drain the queues.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;

use super::files::private_file;

const RESERVE_FILE: &str = "reserve";
/// The program that filled the disk takes whatever is freed, so the reserve is freed in pieces.
const RESERVE_PIECE_BYTES: u64 = 256 << 10;

pub(super) struct DiskSpace {
    folder: File,
    reserve: PathBuf,
    /// Held while the reserve changes its size.
    resizing: Mutex<()>,
}

pub(super) fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl DiskSpace {
    pub(super) fn of(root: &Path) -> io::Result<Self> {
        let (folder, reserve) = (File::open(root)?, root.join(RESERVE_FILE));
        Ok(Self { folder, reserve, resizing: Mutex::new(()) })
    }

    pub(super) fn capacity_bytes(&self) -> io::Result<u64> {
        let stats = fstatvfs(&self.folder)?;
        Ok(if stats.f_blocks == 0 { u64::MAX } else { stats.f_blocks * stats.f_frsize })
    }

    /// A file system that does not tell is taken to have room, until a write fails.
    pub(super) fn free_bytes(&self) -> u64 {
        let stats = fstatvfs(&self.folder).ok().filter(|stats| stats.f_blocks > 0);
        stats.map_or(u64::MAX, |stats| stats.f_bavail * stats.f_frsize)
    }

    pub(super) fn has_reserve(&self) -> bool {
        self.reserve.exists()
    }

    /// Makes the reserve or tops it up, if there is room to spare. The reserve is less than spills
    /// need to go on, so segments never use it.
    pub(super) fn keep_reserve(&self, floor_bytes: u64) {
        let _resizing = self.resizing.lock();
        let (path, bytes) = (&self.reserve, floor_bytes / 6);
        if !path.metadata().is_ok_and(|it| it.len() >= bytes) && self.free_bytes() > floor_bytes / 2
        {
            let file = private_file().open(path);
            // Without `fallocate` the file holds no room. Its length only stops further tries.
            let kept =
                file.and_then(|file| match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
                    Err(Errno::OPNOTSUPP) => file.set_len(bytes),
                    kept => Ok(kept?),
                });
            if let Err(error) = kept {
                tracing::warn!("cannot set room aside in {path:?}: {error}");
            }
        }
    }

    /// Frees a piece of the reserve if `error` says that the disk is full. Returns whether the
    /// call that failed is worth another try.
    pub(super) fn spend_reserve_on(&self, error: &io::Error) -> bool {
        let spend = || {
            let (_resizing, path) = (self.resizing.lock(), &self.reserve);
            match path.metadata()?.len().checked_sub(RESERVE_PIECE_BYTES) {
                Some(left_bytes) => File::options().write(true).open(path)?.set_len(left_bytes),
                None => fs::remove_file(path),
            }
        };
        is_disk_full(error) && spend().is_ok()
    }

    /// Repeats `call` while it finds the disk full and some of the reserve is left to free.
    pub(super) fn with_reserve<T>(&self, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match call() {
                Err(error) if self.spend_reserve_on(&error) => {}
                outcome => return outcome,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_full_disk_spends_the_reserve_and_a_piece_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let space = DiskSpace::of(root.path()).unwrap();
        space.keep_reserve(6 * 2 * RESERVE_PIECE_BYTES);
        let pieces_at_each_try = |kind: io::ErrorKind| {
            let mut pieces = Vec::new();
            let outcome = space.with_reserve::<()>(|| {
                pieces.push(space.reserve.metadata().ok().map(|it| it.len() / RESERVE_PIECE_BYTES));
                Err(kind.into())
            });
            assert_eq!(outcome.unwrap_err().kind(), kind);
            pieces
        };
        assert_eq!(pieces_at_each_try(io::ErrorKind::PermissionDenied), [Some(2)]);
        let pieces = pieces_at_each_try(io::ErrorKind::StorageFull);
        assert_eq!(pieces, [Some(2), Some(1), Some(0), None]);
    }
}
