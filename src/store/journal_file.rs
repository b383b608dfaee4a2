//! Reading a journal file a window at a time: where its records end, and what they say about the
//! other files.

use std::io;

use bytes::Bytes;

use super::disk::{Damage, FileName};
use super::entry_parts::Entries;
use super::folder::Folder;
use super::framing::{DecodedRecord, HEAD_BYTES, SYNC_MARKER_MAX_BYTES, Salt};
use super::record::Record;
use crate::base::limits::KIB;

/// How much is read at a time, unless a record is larger.
const WINDOW_BYTES: usize = 512 * KIB;
const MARKER_BYTES: usize = HEAD_BYTES + SYNC_MARKER_MAX_BYTES;

struct Reader<'a, F> {
    folder: &'a mut F,
    name: FileName,
    length: usize,
    /// Where `window` begins in the file.
    base: usize,
    window: Bytes,
}

impl<'a, F: Folder> Reader<'a, F> {
    fn new(folder: &'a mut F, name: FileName, length: u64) -> Self {
        Self { folder, name, length: length as usize, base: 0, window: Bytes::new() }
    }

    /// What the file has from `offset` on: at least `bytes`, unless it ends before.
    fn bytes_at(&mut self, offset: usize, bytes: usize) -> io::Result<Bytes> {
        let (name, left_bytes) = (self.name, self.length - offset);
        if offset < self.base || offset + bytes.min(left_bytes) > self.base + self.window.len() {
            let wanted_bytes = bytes.max(WINDOW_BYTES).min(left_bytes);
            (self.base, self.window) = (offset, Bytes::new());
            self.window = self.folder.read_part(name, offset as u64, wanted_bytes)?;
            if self.window.len() < wanted_bytes {
                return Err(io::Error::other(format!("{name} has shrunk while it was read")));
            }
        }
        Ok(self.window.slice(offset - self.base..))
    }

    /// The same, with all of the record that begins there.
    fn record_at(&mut self, offset: usize, salt: Salt) -> io::Result<Bytes> {
        let bytes = self.bytes_at(offset, HEAD_BYTES)?;
        match salt.declared_end(&bytes, 0) {
            Some(end) if end > bytes.len() => self.bytes_at(offset, end),
            _ => Ok(bytes),
        }
    }

    /// The file and the offset that a sync marker at `offset` names, and its salt. It takes constant
    /// time, whatever a message that lies there pretends to be.
    fn marker_at(&mut self, offset: usize) -> io::Result<Option<(FileName, u64, Salt)>> {
        let mut bytes = self.bytes_at(offset, MARKER_BYTES)?;
        bytes.truncate(MARKER_BYTES);
        Ok(Salt::of_record(&bytes).and_then(|salt| match salt.read(&bytes, 0).ok()?.record {
            Record::Synced { file, offset } => Some((file, offset, salt)),
            _ => None,
        }))
    }

    /// The salt of the first of the file's own sync markers from `offset` on that `is_wanted`.
    fn find_marker(
        &mut self,
        mut offset: usize,
        is_wanted: impl Fn(Salt) -> bool,
    ) -> io::Result<Option<Salt>> {
        // The bodies of a file's markers differ only in the offset that they end with.
        let mut prefix = Vec::new();
        Salt::NONE.write(&Record::Synced { file: self.name, offset: 0 }, &[], &mut prefix);
        let finder = memchr::memmem::Finder::new(&prefix[HEAD_BYTES..prefix.len() - 1]);
        while offset + prefix.len() <= self.length {
            let bytes = self.bytes_at(offset, 2 * MARKER_BYTES)?;
            let Some(found) = finder.find(&bytes[HEAD_BYTES..]) else {
                offset += bytes.len() - prefix.len() + 1;
                continue;
            };
            offset += found;
            if let Some((file, named, salt)) = self.marker_at(offset)?
                && (file, named) == (self.name, offset as u64)
                && is_wanted(salt)
            {
                return Ok(Some(salt));
            }
            offset += 1;
        }
        Ok(None)
    }

    /// `None` for a spare, which still begins as one of the shard's earlier files did.
    fn salt(&mut self) -> io::Result<Option<Salt>> {
        let name = self.name;
        Ok(match self.marker_at(0)? {
            Some((file, ..))
                if (FileName { number: name.number, ..file }) == name && file < name =>
            {
                None
            }
            Some((.., salt)) => Some(salt),
            None => Some(self.find_marker(0, |_| true)?.unwrap_or(Salt::NONE)),
        })
    }

    /// Whether the flawed record at `offset` is known not to be torn: it is whole, or a write follows.
    fn cannot_be_torn(&mut self, mut offset: usize, salt: Salt) -> io::Result<bool> {
        if salt.is_whole(&self.record_at(offset, salt)?, 0) {
            return Ok(true);
        }
        // While heads are intact their bodies are skipped. Without a salt, a message may imitate a
        // marker.
        while let Some(end) = salt.declared_end(&self.bytes_at(offset, HEAD_BYTES)?, 0) {
            if self.marker_at(offset)? == Some((self.name, offset as u64, salt)) {
                return Ok(true);
            }
            offset = self.length.min(offset + end);
        }
        Ok(self.find_marker(offset, |found| found == salt)?.is_some())
    }
}

/// What a journal file's sound records say about the files.
pub(super) struct JournalFile {
    pub name: FileName,
    pub salt: Salt,
    pub sound_bytes: u64,
    /// How many shards its `Opened` record names, and its `Closed` record.
    pub opened_shards: Option<u16>,
    pub closed_shards: Option<u16>,
    /// Where its `Checkpointed` record ends.
    pub checkpoint_end: Option<u64>,
    pub retires_epochs: bool,
    pub is_sealed: bool,
    pub flaw: Option<Flaw>,
}

/// The first record of a journal file that cannot be read.
pub(super) struct Flaw {
    pub damage: Damage,
    /// Whether the file itself shows that no crash can have torn the record.
    pub cannot_be_torn: bool,
}

impl JournalFile {
    pub(super) fn empty(name: FileName, salt: Salt) -> Self {
        Self {
            name,
            salt,
            sound_bytes: 0,
            opened_shards: None,
            closed_shards: None,
            checkpoint_end: None,
            retires_epochs: false,
            is_sealed: false,
            flaw: None,
        }
    }

    /// `None` for a spare that has not been begun.
    pub(super) fn read(
        folder: &mut impl Folder,
        name: FileName,
        length: u64,
    ) -> io::Result<Option<Self>> {
        folder.forget_cached(name)?;
        let mut reader = Reader::new(folder, name, length);
        let Some(salt) = reader.salt()? else { return Ok(None) };
        let mut this = Self::empty(name, salt);
        while this.sound_bytes < length && !this.is_sealed {
            let offset = this.sound_bytes as usize;
            match salt.read_unchecked_messages(&reader.record_at(offset, salt)?, 0) {
                Ok(decoded) => this.note(&decoded.record, offset + decoded.end),
                Err(cause) => {
                    let damage = Damage { file: name, offset: offset as u64, cause };
                    let cannot_be_torn = reader.cannot_be_torn(offset, salt)?;
                    this.flaw = (cannot_be_torn || !this.may_end())
                        .then_some(Flaw { damage, cannot_be_torn });
                    break;
                }
            }
        }
        Ok(Some(this))
    }

    /// Whether padding, or what is left of an older journal, may follow. So may records, as a message that
    /// was on its way to another queue can be settled after a stop's `Closed`.
    pub(super) fn may_end(&self) -> bool {
        self.closed_shards.is_some()
    }

    /// Takes the next sound record, which ends at `end`.
    pub(super) fn note(&mut self, record: &Record, end: usize) {
        self.sound_bytes = end as u64;
        match *record {
            Record::Opened { shards } => _ = self.opened_shards.get_or_insert(shards),
            Record::Closed { shards } => self.closed_shards = Some(shards),
            Record::Checkpointed => _ = self.checkpoint_end.get_or_insert(self.sound_bytes),
            Record::EpochsRetired => self.retires_epochs = true,
            Record::Sealed => self.is_sealed = true,
            _ => {}
        }
    }

    /// Visits the sound records in order. `visit` is given each one's offset too.
    pub(super) fn visit<E: From<io::Error> + From<Damage>, F: Folder>(
        &self,
        folder: &mut F,
        mut visit: impl FnMut(DecodedRecord, u64, &mut F) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut reader, mut offset) = (Reader::new(folder, self.name, self.sound_bytes), 0);
        let mut entries = Entries::default();
        while offset < self.sound_bytes {
            let bytes = reader.record_at(offset as usize, self.salt)?;
            let decoded = self.salt.read(&bytes, 0).and_then(|it| entries.resolve(it));
            let decoded = decoded.map_err(|cause| Damage { file: self.name, offset, cause })?;
            let end = offset + decoded.end as u64;
            decoded.expanded().try_for_each(|it| visit(it, offset, reader.folder))?;
            offset = end;
        }
        Ok(())
    }
}
