//! The free space of the data folder's file system, and the reserve.
//!
//! The reserve is a file that only takes up room. When the disk is full, the broker shrinks it, so
//! that the journals can still record acknowledgements and consumers can drain the queues.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;

use super::files::private_file;
use crate::store::is_disk_full;

pub(super) const RESERVE_FILE: &str = "reserve";
/// The program that filled the disk takes whatever is freed, so the reserve is freed in pieces.
const RESERVE_PIECE_BYTES: u64 = 256 << 10;
/// A write that finds no room while this much is said to be free has met a quota.
const CONTRADICTING_FREE_BYTES: u64 = 8 << 20;

pub(super) struct DiskSpace {
    folder: File,
    reserve: PathBuf,
    /// Held while the reserve changes its size.
    resizing: Mutex<()>,
    /// The room that a user's quota has been found to leave. The file system's figures do not show it.
    quota_room_bytes: AtomicU64,
}

impl DiskSpace {
    pub(super) fn of(root: &Path) -> io::Result<Self> {
        let (folder, reserve) = (File::open(root)?, root.join(RESERVE_FILE));
        Ok(Self { folder, reserve, resizing: Mutex::new(()), quota_room_bytes: u64::MAX.into() })
    }

    pub(super) fn capacity_bytes(&self) -> io::Result<u64> {
        let stats = fstatvfs(&self.folder)?;
        Ok(if stats.f_blocks == 0 { u64::MAX } else { stats.f_blocks * stats.f_frsize })
    }

    /// A file system that does not tell is taken to have room, until a write fails.
    pub(super) fn free_bytes(&self) -> u64 {
        self.reported_free_bytes().min(self.quota_room_bytes.load(Relaxed))
    }

    fn reported_free_bytes(&self) -> u64 {
        let stats = fstatvfs(&self.folder).ok().filter(|stats| stats.f_blocks > 0);
        stats.map_or(u64::MAX, |stats| stats.f_bavail * stats.f_frsize)
    }

    /// Takes note of a write that has failed.
    pub(super) fn note_failure(&self, error: &io::Error) {
        if is_disk_full(error) && self.reported_free_bytes() > CONTRADICTING_FREE_BYTES {
            self.quota_room_bytes.store(0, Relaxed);
        }
    }

    pub(super) fn has_reserve(&self) -> bool {
        self.reserve.exists()
    }

    /// Makes the reserve or tops it up, if there is room to spare. The reserve is less than spills
    /// need to go on, so segments never use it.
    pub(super) fn keep_reserve(&self, floor_bytes: u64) {
        let _resizing = self.resizing.lock();
        let (path, bytes) = (&self.reserve, floor_bytes / 6);
        if self.quota_room_bytes.load(Relaxed) < u64::MAX {
            self.quota_room_bytes.store(self.measure_quota(floor_bytes), Relaxed);
        }
        if !path.metadata().is_ok_and(|it| it.len() >= bytes)
            && self.free_bytes() > floor_bytes / 2
            && let Err(error) = private_file().open(path).and_then(|file| take_room(&file, bytes))
        {
            self.note_failure(&error);
            tracing::warn!("cannot set room aside in {path:?}: {error}");
        }
    }

    /// Tries how much can be written, as far as that matters to the store.
    fn measure_quota(&self, floor_bytes: u64) -> u64 {
        let root = self.reserve.parent().expect("the reserve is in a folder");
        let fits = |&bytes: &u64| {
            tempfile::tempfile_in(root).and_then(|file| take_room(&file, bytes)).is_ok()
        };
        match [2, 3, 4, 6]
            .map(|quarters| floor_bytes / 4 * quarters)
            .into_iter()
            .take_while(fits)
            .last()
        {
            Some(bytes) if bytes > floor_bytes => u64::MAX,
            bytes => bytes.unwrap_or(0),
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
        self.note_failure(error);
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

/// Makes a file take `bytes` of the disk. Where `fallocate` takes none, as on ZFS, it is filled with
/// what no compression shrinks.
fn take_room(file: &File, bytes: u64) -> io::Result<()> {
    let held_bytes = file.metadata()?.len();
    match fallocate(file, FallocateFlags::empty(), 0, bytes) {
        Ok(()) if file.metadata()?.blocks() * 512 >= bytes => return Ok(()),
        Ok(()) | Err(Errno::OPNOTSUPP) => file.set_len(held_bytes)?,
        Err(error) => return Err(error.into()),
    }
    let mut piece = vec![0; RESERVE_PIECE_BYTES as usize];
    for offset in (held_bytes..bytes).step_by(piece.len()) {
        fastrand::fill(&mut piece);
        file.write_all_at(&piece[..RESERVE_PIECE_BYTES.min(bytes - offset) as usize], offset)?;
    }
    file.sync_data()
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
