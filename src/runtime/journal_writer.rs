//! Writing a journal past the page cache, which saves a copy of every message and a part of each sync.

use std::io;
use std::path::Path;

use bytes::Bytes;
use rustix::fs::{FsWord, statfs};

use super::file_io::{BLOCK_BYTES, DirectFile, FileIo};
use super::files::Gather;
use crate::base::limits::{KIB, MIB};
use crate::store::is_disk_full;

const PIECE_BYTES: usize = MIB;
/// A write of no more than this that makes the file longer puts zeros behind its end, so that the next
/// ones go over old blocks.
const SMALL_WRITE_BYTES: usize = 128 * KIB;
/// Those zeros are no more than the file has already, nor than this.
pub(super) const ZEROS_MAX_BYTES: usize = MIB - SMALL_WRITE_BYTES;

/// These sync a direct write that asks for it. FUSE, for one, leaves that to a server that may not.
const SYNCING_FILE_SYSTEMS: [FsWord; 2] = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC];

pub(super) struct JournalWriter {
    file: DirectFile,
    /// The same with `O_DSYNC`, for a write of one piece. That takes one operation instead of
    /// two, and on the ring it wakes no worker thread.
    syncing_file: Option<DirectFile>,
    /// The outcome of the next [`Self::sync`], if the last write went there. Any error but a full disk
    /// may be that of the sync.
    synced: Option<io::Result<()>>,
    length: u64,
    /// Where the last write ended, and what lies before that in the same block.
    end: u64,
    last_block: Vec<u8>,
}

impl JournalWriter {
    /// For a file that is written from its start. `None` if the file system has no direct I/O.
    pub(super) async fn open(io: &FileIo, path: &Path) -> io::Result<Option<Self>> {
        let Some(file) = io.open_direct(path.into(), 0).await? else { return Ok(None) };
        let syncing_file = match SYNCING_FILE_SYSTEMS.contains(&statfs(path)?.f_type) {
            true => io.open_direct(path.into(), libc::O_DSYNC).await?,
            false => None,
        };
        let length = file.length().await?;
        Ok(Some(Self { file, syncing_file, synced: None, length, end: 0, last_block: Vec::new() }))
    }

    /// Continues the file, with at most `zeros_max_bytes` of zeros behind the last block. After a failure
    /// the same may be written again. Otherwise [`Self::sync`] must follow.
    pub(super) async fn write(
        &mut self,
        offset: u64,
        parts: &[Bytes],
        zeros_max_bytes: usize,
    ) -> io::Result<()> {
        assert_eq!(offset, self.end, "a journal is written in order");
        let mut bytes = Gather::new(&self.last_block, parts);
        let mut at = offset - self.last_block.len() as u64;
        let end = at + bytes.len() as u64;
        let zeros_bytes = match end > self.length && bytes.len() <= SMALL_WRITE_BYTES {
            true => zeros_max_bytes.min(self.length as usize),
            false => 0,
        };
        let syncing_file = self.syncing_file.as_ref().filter(|_| bytes.len() <= PIECE_BYTES);
        let mut last_block = Vec::new();
        while bytes.len() > 0 {
            let count = bytes.len().min(PIECE_BYTES);
            let fill = |buffer: &mut [u8]| {
                let (filled, padding) = buffer.split_at_mut(count);
                bytes.take(count, |at, part| filled[at..][..part.len()].copy_from_slice(part));
                padding.fill(0);
                last_block = filled[count - count % BLOCK_BYTES..].to_vec();
            };
            let padded_bytes = (count + zeros_bytes).next_multiple_of(BLOCK_BYTES);
            // On a disk that is filling up, a write first succeeds in part.
            let file = syncing_file.unwrap_or(&self.file);
            let written = match file.write_at(at, padded_bytes, fill).await {
                Err(error) if syncing_file.is_some() && !is_disk_full(&error) => {
                    self.synced = Some(Err(error));
                    return Ok(());
                }
                written => written?,
            };
            self.length = self.length.max(at + written as u64);
            if written < count {
                return Err(io::ErrorKind::StorageFull.into());
            }
            at += count as u64;
        }
        (self.end, self.last_block) = (end, last_block);
        self.synced = syncing_file.map(|_| Ok(()));
        Ok(())
    }

    pub(super) async fn sync(&mut self) -> io::Result<()> {
        match self.synced.take() {
            Some(outcome) => outcome,
            None => self.file.sync().await,
        }
    }

    pub(super) async fn close(self) -> io::Result<()> {
        for file in self.syncing_file.into_iter().chain([self.file]) {
            file.close().await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::file_io::in_each_form;

    #[test]
    fn writes_of_any_size_follow_each_other_and_only_zeros_follow_them() {
        in_each_form(async |io| {
            let root = tempfile::tempdir().unwrap();
            let (path, mut rng) = (root.path().join("journal"), fastrand::Rng::with_seed(1));
            let mut written = Vec::new();
            let Some(mut writer) = JournalWriter::open(&io, &path).await.unwrap() else { return };
            for bytes in [1, BLOCK_BYTES - 1, 5000, 30, 2 * PIECE_BYTES + 7, 9000] {
                let new = Bytes::from_iter(std::iter::repeat_with(|| rng.u8(1..)).take(bytes));
                let parts = [new.slice(..bytes / 3), new.slice(bytes / 3..)];
                writer.write(written.len() as u64, &parts, ZEROS_MAX_BYTES).await.unwrap();
                written.extend(new);
            }
            writer.close().await.unwrap();
            let found = std::fs::read(path).unwrap();
            let (records, rest) = found.split_at(written.len());
            assert!(records == written && rest.iter().all(|&byte| byte == 0));
        });
    }
}
