//! The copy of the catalog that is a log of commits. It shares no code and no file with redb.
//!
//! A record is its body's length, a checksum of the body, and the body. The file has a header
//! twice, then one commit that holds the whole catalog, then each later commit.
//!
//! While the log is open, zeros follow its last commit. A commit is written over them, since a file
//! that grows makes its sync wait for the file system's own journal.
//!
//! The header vouches for the last commit that both copies have synced. So a log that ends before
//! that commit is damaged, and whatever is unreadable after it is a write that a crash cut short.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use postcard::ser_flavors::Flavor;
use rustix::fs::{Advice, fadvise};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::commit::{Commit, Contents, Stamp};
use crate::runtime::files::exit_if_sync_failed;

pub(in crate::runtime) const FILE: &str = "catalog.log";

const HEADER_BYTES: usize = 32;
/// A record's length and checksum.
const RECORD_HEAD_BYTES: usize = 16;
/// A whole log is written in pieces of this size.
const WRITE_BYTES: usize = 64 << 10;
/// A log is rewritten when it has doubled and grown by this much, so that the cost for each
/// commit does not depend on the size of the catalog, and a small one is seldom rewritten.
const GROWTH_MIN_BYTES: u64 = 256 << 10;

/// So many zeros are added at a time. Several hundred declares fit.
const PADDING_BYTES: usize = 32 << 10;

pub(super) struct Log {
    file: Arc<File>,
    /// Where the last whole commit ends.
    length_bytes: u64,
    /// Where the zeros end that this process has added, if that is later.
    padded_bytes: u64,
    rewrite_at_bytes: u64,
}

/// What a file holds.
pub(super) struct Reading {
    /// What the header says, if either of the two is sound.
    pub(super) vouched: Option<Stamp>,
    /// The log with the stamp of its last commit, or the damage.
    pub(super) log: io::Result<(Log, Stamp)>,
}

fn record(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u64).to_le_bytes(), &xxh3_64(body).to_le_bytes(), body].concat()
}

/// The body of the record with which `bytes` begin, and what follows it.
fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = split_number(bytes)?;
    let (checksum, rest) = split_number(rest)?;
    rest.split_at_checked(length.try_into().ok()?).filter(|(body, _)| xxh3_64(body) == checksum)
}

fn split_number(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(number, rest)| (u64::from_le_bytes(*number), rest))
}

fn headers(stamp: Stamp) -> Vec<u8> {
    record([stamp.catalog, stamp.commits].map(u64::to_le_bytes).as_flattened()).repeat(2)
}

fn read_header(bytes: &[u8], index: usize) -> Option<Stamp> {
    let (body, _) = split_record(bytes.get(index * HEADER_BYTES..)?)?;
    let (catalog, rest) = split_number(body)?;
    Some(Stamp { catalog, commits: split_number(rest)?.0 })
}

fn encode(commit: &Commit) -> Vec<u8> {
    record(&postcard::to_stdvec(commit).expect("a commit is plain data"))
}

/// The bytes of a log that has only this commit.
pub(super) fn file_of(all: &Commit) -> Vec<u8> {
    [headers(all.stamp), encode(all)].concat()
}

/// The commits up to the first that is unreadable, each with the offset at which it ends.
fn commits(bytes: &[u8]) -> impl Iterator<Item = (Commit<'_>, u64)> {
    let (mut rest, mut last) = (bytes.get(2 * HEADER_BYTES..).unwrap_or_default(), None::<Stamp>);
    std::iter::from_fn(move || {
        let (body, after) = split_record(rest)?;
        let commit: Commit = postcard::from_bytes(body).ok()?;
        let follows = last.replace(commit.stamp).is_none_or(|it| it.next() == commit.stamp);
        rest = after;
        follows.then(|| (commit, (bytes.len() - rest.len()) as u64))
    })
}

fn read_all(file: &File) -> io::Result<Vec<u8>> {
    // After a failed sync, the page cache can hold as clean what never reached the disk.
    fadvise(file, 0, None, Advice::DontNeed)?;
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

fn damage_at(offset: u64) -> io::Error {
    let reason = format!("the record at offset {offset} is cut off or fails its checksum");
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

/// Writes the body of a record as it is encoded, and gives its end and its checksum. postcard's own
/// writer would drop the cause of a failure, which tells a full disk from others.
struct BodyWriter<'a> {
    file: &'a File,
    offset: u64,
    buffer: Vec<u8>,
    hasher: Xxh3,
    outcome: io::Result<()>,
}

impl BodyWriter<'_> {
    fn flush(&mut self) {
        if self.outcome.is_ok() {
            self.outcome = self.file.write_all_at(&self.buffer, self.offset);
        }
        self.hasher.update(&self.buffer);
        self.offset += self.buffer.len() as u64;
        self.buffer.clear();
    }
}

impl Flavor for BodyWriter<'_> {
    type Output = io::Result<(u64, u64)>;

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= WRITE_BYTES {
            self.flush();
        }
        Ok(())
    }

    fn finalize(mut self) -> postcard::Result<Self::Output> {
        self.flush();
        Ok(self.outcome.map(|()| (self.offset, self.hasher.digest())))
    }
}

impl Log {
    fn new(file: Arc<File>, first_bytes: u64, length_bytes: u64) -> Self {
        Self {
            file,
            length_bytes,
            padded_bytes: 0,
            rewrite_at_bytes: 2 * first_bytes + GROWTH_MIN_BYTES,
        }
    }

    /// Fills an empty file, and does not sync it.
    pub(super) fn create(file: Arc<File>, all: &Commit) -> io::Result<Self> {
        let offset = (2 * HEADER_BYTES + RECORD_HEAD_BYTES) as u64;
        let body = BodyWriter {
            file: &file,
            offset,
            buffer: Vec::new(),
            hasher: Xxh3::new(),
            outcome: Ok(()),
        };
        let (end, checksum) =
            postcard::serialize_with_flavor(all, body).expect("a commit is plain data")?;
        let head = [end - offset, checksum].map(u64::to_le_bytes);
        file.write_all_at(&[&headers(all.stamp), head.as_flattened()].concat(), 0)?;
        Ok(Self::new(file, end, end))
    }

    /// Verifies the file, and writes nothing.
    pub(super) fn read(file: Arc<File>) -> Reading {
        let bytes = match read_all(&file) {
            Ok(bytes) => bytes,
            Err(error) => return Reading { vouched: None, log: Err(error) },
        };
        let headers = [0, 1].map(|index| read_header(&bytes, index));
        let mut ends = commits(&bytes).map(|(commit, end)| (commit.stamp, end));
        let log = match (headers, ends.next()) {
            ([None, _], _) => Err(damage_at(0)),
            ([_, None], _) => Err(damage_at(HEADER_BYTES as u64)),
            (_, None) => Err(damage_at(2 * HEADER_BYTES as u64)),
            ([Some(vouched), _], Some(first)) => match ends.last().unwrap_or(first) {
                (stamp, end) if stamp.commits < vouched.commits => Err(damage_at(end)),
                (stamp, end) => Ok((Self::new(file, first.1, end), stamp)),
            },
        };
        Reading { vouched: headers[0].or(headers[1]), log }
    }

    pub(super) fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// Fails if the file has been damaged since it was verified.
    pub(super) fn contents(&self) -> io::Result<Contents> {
        self.condense(Stamp { catalog: 0, commits: 0 }, Contents::of)
    }

    /// The file's bytes, whose last commit has `stamp`. Fails as [`Self::contents`] does.
    pub(super) fn bytes(&self, stamp: Stamp) -> io::Result<Vec<u8>> {
        let mut bytes = read_all(&self.file)?;
        match commits(&bytes).last().map_or(0, |(_, end)| end) {
            end if end == self.length_bytes => {
                bytes[..2 * HEADER_BYTES].copy_from_slice(&headers(stamp));
                bytes.truncate(end as usize);
                Ok(bytes)
            }
            end => Err(damage_at(end)),
        }
    }

    /// Hands `use_all` the one commit that leads from nothing to the log's contents. It borrows
    /// from the file's bytes, as copies would take several times the catalog's size. Fails as
    /// [`Self::contents`] does.
    pub(super) fn condense<T>(
        &self,
        stamp: Stamp,
        use_all: impl FnOnce(&Commit) -> T,
    ) -> io::Result<T> {
        let (bytes, mut read_bytes) = (read_all(&self.file)?, 2 * HEADER_BYTES as u64);
        let mut all = Commit { stamp, clock: None, writes: Vec::new() };
        for (mut commit, end) in commits(&bytes) {
            all.writes.append(&mut commit.writes);
            (all.clock, read_bytes) = (commit.clock.or(all.clock), end);
        }
        if read_bytes != self.length_bytes {
            return Err(damage_at(read_bytes));
        }
        // Of the writes to one key the latest lies last in the file. It is sorted first, and kept.
        all.writes.sort_unstable_by_key(|&(key, _)| (key, Reverse(key.as_ptr())));
        all.writes.dedup_by_key(|(key, _)| *key);
        all.writes.retain(|(_, value)| value.is_some());
        Ok(use_all(&all))
    }

    /// Writes a commit, which [`Self::keep`] or [`Self::cut_off`] must follow, even after an error.
    /// Returns its length.
    pub(super) fn append(&mut self, commit: &Commit) -> io::Result<u64> {
        let record = encode(commit);
        self.file.write_all_at(&record, self.length_bytes)?;
        let end = self.length_bytes + record.len() as u64;
        // The zeros only save time, so a disk that has no room for them is no failure.
        if end > self.padded_bytes && self.file.write_all_at(&[0; PADDING_BYTES], end).is_ok() {
            self.padded_bytes = end + PADDING_BYTES as u64;
        }
        Ok(record.len() as u64)
    }

    /// Vouches for the appended commit, once both copies have synced it. The header needs no sync
    /// of its own, because an old one only vouches for less.
    pub(super) fn keep(&mut self, stamp: Stamp, appended_bytes: u64) {
        self.length_bytes += appended_bytes;
        if let Err(error) = self.file.write_all_at(&headers(stamp), 0) {
            tracing::warn!("cannot write the header of {FILE}: {error}");
        }
    }

    /// Removes what follows the last commit, and syncs the rest. A failure ends the process, as
    /// the next start could find a commit that the broker has refused.
    pub(super) fn cut_off(&mut self) {
        self.padded_bytes = 0;
        let cut = self.file.set_len(self.length_bytes).and_then(|()| self.file.sync_data());
        exit_if_sync_failed(cut, "the catalog");
    }

    /// Whether it is time for a rewrite. If that fails, the next is due after more growth.
    pub(super) fn take_due_rewrite(&mut self) -> bool {
        let is_due = self.length_bytes >= self.rewrite_at_bytes;
        if is_due {
            self.rewrite_at_bytes = self.length_bytes + self.length_bytes / 4;
        }
        is_due
    }
}

impl Drop for Log {
    /// Takes the zeros off, unless something else has changed the file. Left on, they do no harm.
    fn drop(&mut self) {
        if self.padded_bytes > self.length_bytes
            && self.file.metadata().is_ok_and(|it| it.len() == self.padded_bytes)
        {
            _ = self.file.set_len(self.length_bytes);
        }
    }
}
