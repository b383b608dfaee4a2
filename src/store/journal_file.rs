//! Reading a journal file a window at a time, and what it says about the other files.

use std::io;

use bytes::Bytes;

use super::disk::{Damage, FileName, Folder};
use super::record::{self, DecodedRecord, HEAD_BYTES, Record};
use crate::base::limits::MIB;

/// How much is read at a time, unless a record is larger.
const WINDOW_BYTES: usize = MIB;

/// Visits the records in a file's first `length` bytes, up to the first that `read` or `visit`
/// refuses. Each record's `end` is its offset in the file.
pub(super) fn visit_records(
    folder: &mut impl Folder,
    file: FileName,
    length: u64,
    read: fn(&Bytes, usize) -> Result<DecodedRecord, &'static str>,
    mut visit: impl FnMut(DecodedRecord) -> Result<(), &'static str>,
) -> io::Result<Result<(), Damage>> {
    let (length, mut base, mut window, mut at) = (length as usize, 0, Bytes::new(), 0);
    while base + at < length {
        let (offset, held_bytes) = (base + at, window.len() - at);
        let record_bytes = match held_bytes < HEAD_BYTES {
            true => HEAD_BYTES,
            false => record::declared_end(&window, at).map_or(0, |end| end - at),
        };
        if held_bytes < record_bytes.min(length - offset) {
            let wanted_bytes = record_bytes.max(WINDOW_BYTES).min(length - offset);
            (base, at, window) = (offset, 0, folder.read_part(file, offset as u64, wanted_bytes)?);
            if window.len() < wanted_bytes {
                return Err(io::Error::other(format!("{file} has shrunk while it was read")));
            }
            continue;
        }
        let visited = read(&window, at).and_then(|decoded| {
            at = decoded.end;
            visit(DecodedRecord { end: base + at, ..decoded })
        });
        if let Err(cause) = visited {
            return Ok(Err(Damage { file, offset: offset as u64, cause }));
        }
    }
    Ok(Ok(()))
}

/// What a journal file's sound records say about the files.
pub(super) struct JournalFile {
    pub name: FileName,
    pub sound_bytes: u64,
    /// How many shards its `Opened` record names, and each of its `Closed` records.
    pub opened_shards: Option<u16>,
    pub closed_shards: Vec<u16>,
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
    pub(super) fn empty(name: FileName) -> Self {
        Self {
            name,
            sound_bytes: 0,
            opened_shards: None,
            closed_shards: Vec::new(),
            checkpoint_end: None,
            retires_epochs: false,
            is_sealed: false,
            flaw: None,
        }
    }

    pub(super) fn read(folder: &mut impl Folder, name: FileName, length: u64) -> io::Result<Self> {
        let mut this = Self::empty(name);
        folder.forget_cached(name)?;
        let visited = visit_records(folder, name, length, record::read_unchecked_messages, |it| {
            this.note(&it);
            Ok(())
        })?;
        if let Err(damage) = visited {
            let rest = folder.read_part(name, damage.offset, (length - damage.offset) as usize)?;
            let cannot_be_torn = cannot_be_torn(name, damage.offset as usize, &rest);
            this.flaw = Some(Flaw { damage, cannot_be_torn });
        }
        Ok(this)
    }

    pub(super) fn note(&mut self, decoded: &DecodedRecord) {
        self.sound_bytes = decoded.end as u64;
        match decoded.record {
            Record::Opened { shards } => _ = self.opened_shards.get_or_insert(shards),
            Record::Closed { shards } => self.closed_shards.push(shards),
            Record::Checkpointed => _ = self.checkpoint_end.get_or_insert(self.sound_bytes),
            Record::EpochsRetired => self.retires_epochs = true,
            Record::Sealed => self.is_sealed = true,
            _ => {}
        }
    }
}

/// Whether the flawed record at `base`, with which `rest` begins, is known not to be torn: it is
/// whole, or a write follows.
fn cannot_be_torn(name: FileName, base: usize, rest: &Bytes) -> bool {
    if record::is_whole(rest, 0) {
        return true;
    }
    // While record heads are intact their bodies are skipped, as a message may imitate a marker.
    let mut offset = 0;
    while let Some(end) = record::declared_end(rest, offset) {
        if record::is_sync_marker(name, base, rest, offset) {
            return true;
        }
        offset = end.min(rest.len());
    }
    (offset..rest.len()).any(|at| record::is_sync_marker(name, base, rest, at))
}
